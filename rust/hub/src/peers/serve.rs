//! Answers peers. They name a model and one of its files, never a path, and nothing is written.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use exo_types::ModelId;
use tokio::sync::mpsc::Sender;

use super::{ClaimState, DATA_FRAME, KEEP_ALIVE_PERIOD, Question, REPLY_FRAME, Reply, Request};
use crate::download::{Job, Plan};
use crate::hash::Hasher;
use crate::manifest::{FileEntry, MANIFEST_FILE, Manifest, file_size, is_model_file, partial_path};
use crate::{Hub, Located, blocking, gguf};

const MAX_REQUEST_BYTES: usize = 4096;
const CHUNK_BYTES: u64 = 512 << 10;
/// How often to look for more of something that is still arriving from the Hub.
const FOLLOW_POLL: Duration = Duration::from_millis(25);

impl Hub {
    /// Answers one request from a peer, and stops early if `frames` is closed.
    pub async fn serve(&self, request: &[u8], frames: Sender<Bytes>) {
        let keep_alive = async {
            loop {
                tokio::time::sleep(KEEP_ALIVE_PERIOD).await;
                // A full queue says the same.
                let _ = frames.try_send(Bytes::from_static(&[DATA_FRAME]));
            }
        };
        let reply = tokio::select! {
            reply = self.answer(request, &frames) => reply.unwrap_or(Reply::Refused),
            () = frames.closed() => return,
            () = keep_alive => return,
        };
        let mut frame = vec![REPLY_FRAME];
        serde_json::to_writer(&mut frame, &reply).expect("a reply is plain data");
        // The peer may have all it wanted and be gone.
        let _ = frames.send(frame.into()).await;
    }

    async fn answer(&self, request: &[u8], frames: &Sender<Bytes>) -> Option<Reply> {
        if request.len() > MAX_REQUEST_BYTES {
            return None;
        }
        let Request { model, question } = serde_json::from_slice(request).ok()?;
        match question {
            Question::Card => {
                let hub = self.clone();
                let card = blocking(move || hub.describe_local(&model)).await.ok()??;
                Some(Reply::Card(Box::new(card)))
            }
            Question::Encoder => {
                let hub = self.clone();
                blocking(move || hub.offered_encoder(&model)).await.map(Reply::Encoder)
            }
            Question::Manifest => loop {
                let claim_state = self.claim_on(&model, MANIFEST_FILE);
                match self.offered_manifest(&model).await {
                    None if claim_state == ClaimState::Fetching => {
                        tokio::time::sleep(FOLLOW_POLL).await
                    }
                    manifest => return manifest.map(Reply::Manifest),
                }
            },
            // A claim ends only after its file is in place, so the claim is read first.
            Question::ClaimState(None) => {
                let claim_state = self.claim_on(&model, MANIFEST_FILE);
                match self.offered_manifest(&model).await {
                    Some(_) => Some(Reply::ClaimState(ClaimState::Has)),
                    None => Some(Reply::ClaimState(claim_state)),
                }
            }
            Question::ClaimState(Some(file)) => {
                Some(Reply::ClaimState(self.offer(&model, &file).await.0))
            }
            Question::Hash(file) => {
                let (ClaimState::Has, Some(path)) = self.offer(&model, &file).await else {
                    return None;
                };
                let hasher =
                    Hasher::new(&file).with_file(&File::open(path).ok()?, file.size).await.ok()?;
                Some(Reply::Hash(hasher.finish()))
            }
            Question::Read { file, offset } => self.send_file(&model, &file, offset, frames).await,
        }
    }

    fn claim_on(&self, model: &ModelId, name: &str) -> ClaimState {
        self.job(model).map_or(ClaimState::Lacks, |job| job.claim_state(name))
    }

    async fn offered_manifest(&self, model: &ModelId) -> Option<Manifest> {
        let (hub, model) = (self.clone(), model.clone());
        blocking(move || match hub.folders().find(&model) {
            // Someone may still be copying files into a folder that no download has verified.
            Some(Located { dir, .. }) => Manifest::of_folder(&dir)
                .ok()
                .filter(|own| own.revision.is_some() || hub.own_fault(&model).is_none()),
            None => hub.folders().begun(&model).map(|(_, manifest)| manifest),
        })
        .await
    }

    /// This node's claim on a file, and where the file is if it is here or arriving.
    async fn offer(&self, model: &ModelId, file: &FileEntry) -> (ClaimState, Option<PathBuf>) {
        if !is_model_file(&file.name) {
            return (ClaimState::Lacks, None);
        }
        let job = self.job_for(model, file);
        let claim_state = job.as_ref().map_or(ClaimState::Lacks, |it| it.claim_state(&file.name));
        let upgrade = self.upgrade_job(model);
        let staged = upgrade.as_ref().and_then(|job| Some(job.plan.get()?.dir.clone()));
        // Without a manifest, only the size would tell the old revision's file from the new one's.
        let needs_manifest = upgrade.is_some() && file.hash.is_some();
        let (hub, id, wanted) = (self.clone(), model.clone(), file.clone());
        let whole = blocking(move || {
            let dirs = hub.folders().existing(&id).into_iter().map(|folder| folder.dir);
            let path_in = |dir: &Path| gguf::file_of(dir, &wanted.name);
            let mut dirs = dirs
                .chain(staged)
                .filter(|dir| path_in(dir).and_then(|it| file_size(&it)) == Some(wanted.size));
            let differs = |own: &FileEntry| own.size == wanted.size && !own.may_equal(&wanted);
            let dir = dirs.find(|dir| match Manifest::stored(dir) {
                Some(own) => !own.file(&wanted.name).is_some_and(differs),
                None => !needs_manifest,
            });
            path_in(&dir?)
        });
        if let Some(path) = whole.await {
            return (ClaimState::Has, Some(path));
        }
        match job.as_ref().and_then(|job| job.plan.get()) {
            Some(plan) if is_planned(plan, file) => {
                let is_arriving = claim_state == ClaimState::Fetching;
                (claim_state, is_arriving.then(|| partial_path(&plan.dir, &file.name)))
            }
            Some(_) => (ClaimState::Lacks, None),
            None => (claim_state, None),
        }
    }

    /// The upgrade or the download that has this file in its plan, or else one that has no plan yet.
    fn job_for(&self, model: &ModelId, file: &FileEntry) -> Option<Arc<Job>> {
        let jobs = [self.upgrade_job(model), self.job(model)];
        let mut jobs = jobs.iter().flatten();
        let planned =
            jobs.clone().find(|job| job.plan.get().is_some_and(|it| is_planned(it, file)));
        planned.or_else(|| jobs.find(|job| job.plan.get().is_none())).cloned()
    }

    async fn send_file(
        &self,
        model: &ModelId,
        entry: &FileEntry,
        mut offset: u64,
        frames: &Sender<Bytes>,
    ) -> Option<Reply> {
        // The handle stays good when a file that is arriving gets its final name.
        let file = Arc::new(File::open(self.offer(model, entry).await.1?).ok()?);
        while offset < entry.size {
            let job = self.job_for(model, entry);
            let growing = job.is_some_and(|it| it.claim_state(&entry.name) == ClaimState::Fetching);
            let file = Arc::clone(&file);
            let length = CHUNK_BYTES.min(entry.size - offset) as usize;
            let read = move || {
                let mut frame = vec![DATA_FRAME; 1 + length];
                let count = file.read_at(&mut frame[1..], offset).ok()?;
                frame.truncate(1 + count);
                Some(frame)
            };
            match blocking(read).await? {
                frame if frame.len() > 1 => {
                    offset += frame.len() as u64 - 1;
                    frames.send(frame.into()).await.ok()?;
                }
                _ if growing => tokio::time::sleep(FOLLOW_POLL).await,
                _ => return None,
            }
        }
        Some(Reply::Sent)
    }
}

fn is_planned(plan: &Plan, file: &FileEntry) -> bool {
    plan.manifest.file(&file.name).is_some_and(|own| own.may_equal(file))
}
