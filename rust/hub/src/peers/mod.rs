//! How nodes ask each other for models. A request is one JSON message, and its answer a stream of
//! frames that each start with a tag byte. Nothing that a peer says is trusted.

mod serve;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use exo_types::{ModelCard, ModelId};
use futures::stream::{self, BoxStream, FuturesUnordered, StreamExt, TryStreamExt};
use serde::{Deserialize, Serialize};

use crate::client::Body;
use crate::hash::FileHash;
use crate::manifest::{FileEntry, Manifest};
use crate::{Hub, HubError, Result};

/// A [`Reply`] in JSON, which ends the answer.
const REPLY_FRAME: u8 = b'R';
/// Bytes of a file. An empty one shows that the peer is still at work.
const DATA_FRAME: u8 = b'D';
const KEEP_ALIVE_PERIOD: Duration = Duration::from_secs(1);
const SILENCE_LIMIT: Duration = Duration::from_secs(20);
/// For a question that a peer can answer at once.
const QUICK_LIMIT: Duration = Duration::from_secs(5);
/// How long a peer may be at work without a result: longer than its own waits for the Hub.
const WORK_LIMIT: Duration = Duration::from_secs(1800);

/// The link to the other nodes.
pub trait Peers: Send + Sync + 'static {
    fn own_id(&self) -> &str;

    /// The other nodes that are up now.
    fn ids(&self) -> Vec<String>;

    /// What the node is called in messages.
    fn name(&self, peer: &str) -> String {
        peer.to_owned()
    }

    /// Hands `request` to that node's [`Hub::serve`], and yields its frames in order.
    fn request(&self, peer: &str, request: Bytes) -> BoxStream<'static, io::Result<Bytes>>;
}

#[derive(Serialize, Deserialize)]
struct Request {
    model: ModelId,
    question: Question,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Question {
    Card,
    Manifest,
    Encoder,
    /// About a file, or about the manifest.
    #[serde(rename = "stance")]
    ClaimState(Option<FileEntry>),
    Hash(FileEntry),
    Read {
        file: FileEntry,
        offset: u64,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Reply {
    Card(Box<ModelCard>),
    Manifest(Manifest),
    Encoder(String),
    #[serde(rename = "stance")]
    ClaimState(ClaimState),
    Hash(FileHash),
    Sent,
    /// It gives no reason, which could reveal something about the peer's disk.
    Refused,
}

/// Whether a node has a file, or means to fetch it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum ClaimState {
    Has,
    /// It is taking the file from the Hub, and passes it on as it arrives.
    Fetching,
    /// It will, unless another node goes first.
    Claiming,
    /// It is downloading this model, and may get to the file.
    #[serde(rename = "later")]
    Queued,
    Lacks,
}

impl Hub {
    /// Lets downloads copy from other nodes, or with `None` lets go of the link.
    pub fn set_peers(&self, peers: Option<Arc<dyn Peers>>) {
        *self.0.peers.lock() = peers;
    }

    pub(crate) fn peers(&self) -> Vec<Peer> {
        let Some(link) = self.0.peers.lock().clone() else { return Vec::new() };
        link.ids().into_iter().map(|id| Peer { id, link: link.clone() }).collect()
    }

    /// The first sound answer from a peer that has the model.
    pub(crate) async fn describe_by_peers(&self, model: &ModelId) -> Option<ModelCard> {
        let ask = |peer: Peer| async move { peer.ask(model, Question::Card, QUICK_LIMIT).await };
        let mut replies: FuturesUnordered<_> = self.peers().into_iter().map(ask).collect();
        while let Some(reply) = replies.next().await {
            if let Some(Reply::Card(card)) = reply
                && card.model_id == *model
                && card.validate().is_ok()
            {
                return Some(*card);
            }
        }
        None
    }
}

#[derive(Clone)]
pub(crate) struct Peer {
    pub id: String,
    link: Arc<dyn Peers>,
}

impl Peer {
    pub fn name(&self) -> String {
        self.link.name(&self.id)
    }

    /// Whether its claim on a file beats ours.
    pub fn has_priority(&self) -> bool {
        self.id.as_str() < self.link.own_id()
    }

    pub async fn claim_state(&self, model: &ModelId, file: Option<&FileEntry>) -> ClaimState {
        match self.ask(model, Question::ClaimState(file.cloned()), QUICK_LIMIT).await {
            Some(Reply::ClaimState(claim_state)) => claim_state,
            _ => ClaimState::Lacks,
        }
    }

    pub async fn manifest(&self, model: &ModelId) -> Result<Manifest> {
        match self.ask(model, Question::Manifest, WORK_LIMIT).await {
            Some(Reply::Manifest(manifest)) if manifest.check().is_ok() => Ok(manifest),
            _ => Err(self.failure()),
        }
    }

    /// The encoder script that it has added to the model's folder.
    pub async fn encoder(&self, model: &ModelId) -> Option<String> {
        match self.ask(model, Question::Encoder, QUICK_LIMIT).await {
            Some(Reply::Encoder(script)) => Some(script),
            _ => None,
        }
    }

    /// The SHA-256 of its copy.
    pub async fn hash(&self, model: &ModelId, file: &FileEntry) -> Result<FileHash> {
        match self.ask(model, Question::Hash(file.clone()), WORK_LIMIT).await {
            Some(Reply::Hash(hash)) => Ok(hash),
            _ => Err(self.failure()),
        }
    }

    pub fn read(&self, model: &ModelId, file: &FileEntry, offset: u64) -> Body {
        let frames = self.send(model, Question::Read { file: file.clone(), offset });
        let failure = self.failure();
        let chunks = stream::try_unfold(frames, |mut frames| async move {
            match next_frame(&mut frames, WORK_LIMIT).await {
                Some(frame) if frame[0] == DATA_FRAME => Ok(Some((frame.slice(1..), frames))),
                _ => Err(()),
            }
        });
        chunks.map_err(move |()| failure.clone()).boxed()
    }

    async fn ask(&self, model: &ModelId, question: Question, limit: Duration) -> Option<Reply> {
        let frame = next_frame(&mut self.send(model, question), limit).await?;
        serde_json::from_slice(frame.strip_prefix(&[REPLY_FRAME])?).ok()
    }

    fn send(&self, model: &ModelId, question: Question) -> BoxStream<'static, io::Result<Bytes>> {
        let request = serde_json::to_vec(&Request { model: model.clone(), question });
        self.link.request(&self.id, request.expect("a request is plain data").into())
    }

    fn failure(&self) -> HubError {
        HubError::unavailable(format!("node {} stopped sending", self.name()))
    }
}

/// The next frame that has more than a tag, unless the peer fails or takes longer than `limit`.
async fn next_frame(
    frames: &mut BoxStream<'static, io::Result<Bytes>>,
    limit: Duration,
) -> Option<Bytes> {
    let wait = async {
        loop {
            let frame = tokio::time::timeout(SILENCE_LIMIT, frames.next()).await.ok()??.ok()?;
            if frame.len() > 1 {
                return Some(frame);
            }
        }
    };
    tokio::time::timeout(limit, wait).await.ok()?
}
