//! DeepSeek's encoder script, which has the passages that V3.2 and later were trained with. It
//! is data, and never run. Conversions leave it out, so it comes from the publisher's repository.
//!
//! It is in no manifest: a model is complete without it, and runs on a prompt of exo's own.

use std::path::Path;
use std::time::Duration;

use exo_checkpoint::{architecture, read_config, read_text};
use exo_types::{ModelCard, ModelId};

use super::partial::Staging;
use crate::retry::RetryPolicy;
use crate::{Hub, HubError, Result, blocking, tokenizer};

/// Ten times a real one, and within one message between peers.
const MAX_SCRIPT_BYTES: usize = 256 << 10;
/// A load waits for this.
const TIME_LIMIT: Duration = Duration::from_secs(15);
const FOLDER: &str = "encoding";

struct Wanted {
    repo: ModelId,
    /// In the repository, and in the model's folder.
    name: String,
}

impl Hub {
    /// Adds the script to the model's folder `dir`, if the card names a source and the folder lacks
    /// it. A failure is only logged, and the next call tries again.
    pub async fn add_encoder(&self, card: &ModelCard, dir: &Path) {
        let (hub, owned_card, folder) = (self.clone(), card.clone(), dir.to_owned());
        let Some(wanted) = blocking(move || hub.wanted_encoder(&owned_card, &folder)).await else {
            return;
        };
        let model = card.weights_id();
        let fetch = tokio::time::timeout(TIME_LIMIT, self.fetch_encoder(model, dir, &wanted));
        let timed_out = |_| Err(HubError::unavailable("it took too long"));
        if let Err(error) = fetch.await.unwrap_or_else(timed_out) {
            let Wanted { repo, name } = wanted;
            tracing::warn!(
                "cannot add {name} of {repo} to {}: {error}. Until it is there, {model} may be \
                 told about tools in other words than it was trained with",
                dir.display()
            );
        }
    }

    /// The script of this machine's copy, for a peer. Blocks.
    pub(crate) fn offered_encoder(&self, model: &ModelId) -> Option<String> {
        let mut folders = self.folders().existing(model).into_iter();
        let script = folders.find_map(|folder| script_in(&folder.dir));
        script.filter(|script| script.len() <= MAX_SCRIPT_BYTES)
    }

    /// Blocks.
    fn wanted_encoder(&self, card: &ModelCard, dir: &Path) -> Option<Wanted> {
        let file = script_name(dir).filter(|_| script_in(dir).is_none())?;
        // A card that an earlier release stored with its instance names no source.
        let repo = card.encoder_repo.clone().or_else(|| {
            self.all_cards(&[])
                .into_iter()
                .find(|it| it.model_id == *card.weights_id())?
                .encoder_repo
        })?;
        Some(Wanted { repo, name: format!("{FOLDER}/{file}") })
    }

    async fn fetch_encoder(&self, model: &ModelId, dir: &Path, wanted: &Wanted) -> Result<()> {
        let is_own = self.folders().existing(model).iter().any(|it| it.dir == dir && !it.read_only);
        if !is_own && !tokenizer::is_cached(dir) {
            return Err(HubError::invalid("exo only reads that folder, so copy the file there"));
        }
        let script = match self.encoder_of_peers(model).await {
            Some(script) => script.into_bytes(),
            None => self.encoder_of_publisher(wanted).await?,
        };
        match Staging::lock(dir, &wanted.name, || script_in(dir).is_some(), drop).await? {
            Some(staging) => staging.put(script).await,
            None => Ok(()),
        }
    }

    async fn encoder_of_peers(&self, model: &ModelId) -> Option<String> {
        let peers = self.peers();
        let scripts = futures::future::join_all(peers.iter().map(|peer| peer.encoder(model))).await;
        scripts.into_iter().flatten().find(|script| (1..=MAX_SCRIPT_BYTES).contains(&script.len()))
    }

    async fn encoder_of_publisher(&self, Wanted { repo, name }: &Wanted) -> Result<Vec<u8>> {
        let client = self.client("ask the Hub").await?;
        let listing = client.list(repo, RetryPolicy::Interactive).await?;
        let file = listing.files.iter().find(|file| file.name == *name);
        let file = file.ok_or_else(|| HubError::not_found("the repository has no such file"))?;
        if !(1..=MAX_SCRIPT_BYTES as u64).contains(&file.size) {
            return Err(HubError::invalid(format!("it has {} bytes", file.size)));
        }
        client.read(repo, &listing.commit, file, 0..file.size, RetryPolicy::Interactive).await
    }
}

fn script_name(dir: &Path) -> Option<&'static str> {
    match architecture(&read_config(dir).ok()?).ok()? {
        "deepseek_v32" => Some("encoding_dsv32.py"),
        "deepseek_v4" => Some("encoding_dsv4.py"),
        "deepseek_v41" => Some("encoding.py"),
        _ => None,
    }
}

fn script_in(dir: &Path) -> Option<String> {
    let name = script_name(dir)?;
    [dir.join(FOLDER), dir.to_owned()].iter().find_map(|place| read_text(&place.join(name)).ok()?)
}
