//! Refuses a model that cannot run, by its small files and its tensors' names and types.

use exo_checkpoint::{
    DRAFT_HEAD_FILE, HeaderEntry, ModelConfig, PREFIX_BYTES, TensorTypes, check_formats, check_job,
    check_nothing_lacks, check_nothing_strays, header_length, parse_header,
};
use exo_types::ModelId;
use futures::{StreamExt, TryStreamExt, stream};
use serde_json::Value;

use crate::catalog::other_copy;
use crate::manifest::{FileEntry, Manifest};
use crate::retry::RetryPolicy;
use crate::{Hub, HubError, Result};

pub(crate) const PARALLEL_HEADERS: usize = 16;

/// A model whose config has passed.
pub(crate) struct Candidate<'a> {
    model: &'a ModelId,
    pub config: ModelConfig,
}

impl<'a> Candidate<'a> {
    pub fn new(model: &'a ModelId, config: &Value, manifest: &Manifest) -> Result<Self> {
        let parsed = ModelConfig::parse(config)
            .map_err(|reason| refusal(model, &format!("config.json: {reason}")))?;
        check_job(config, manifest.files.iter().map(|file| file.name.as_str()))
            .map_err(|reason| refusal(model, &reason))?;
        Ok(Self { model, config: parsed })
    }

    /// `generates` is false for a model that needs no head.
    pub fn check_tensors(&self, hub: &Hub, generates: bool, tensors: &TensorTypes) -> Result<()> {
        let Self { model, config } = self;
        let names: Vec<&str> = tensors.keys().copied().collect();
        check_nothing_strays(config, &names)
            .and_then(|()| check_nothing_lacks(config, generates, &names))
            .map_err(|reason| refusal(model, &reason))?;
        check_formats(config, tensors).map_err(|reason| {
            let cards = hub.all_cards(&[]);
            let example = other_copy(model, &cards).map(|copy| format!(", such as {copy}"));
            refusal(model, &(reason + &example.unwrap_or_default()))
        })
    }
}

pub(crate) fn refusal(model: &ModelId, reason: &str) -> HubError {
    HubError::invalid(format!("cannot run {model}: {reason}"))
}

pub(crate) fn types_of(tensors: &[HeaderEntry]) -> TensorTypes<'_> {
    tensors.iter().map(|tensor| (tensor.name.as_str(), Some(tensor.dtype))).collect()
}

impl Hub {
    /// The tensors of the model's own weight files on the Hub.
    pub(crate) async fn remote_tensors(
        &self,
        model: &ModelId,
        revision: &str,
        manifest: &Manifest,
    ) -> Result<Vec<HeaderEntry>> {
        let files = manifest.files.iter();
        let weights =
            files.filter(|file| manifest.is_own_weights(file) && file.name != DRAFT_HEAD_FILE);
        let read = |file| self.remote_header(model, revision, file, RetryPolicy::Interactive);
        let headers: Vec<_> = weights.map(read).collect();
        stream::iter(headers).buffer_unordered(PARALLEL_HEADERS).try_concat().await
    }

    pub(crate) async fn remote_header(
        &self,
        model: &ModelId,
        revision: &str,
        file: &FileEntry,
        policy: RetryPolicy,
    ) -> Result<Vec<HeaderEntry>> {
        let client = self.client(&format!("look {model} up")).await?;
        let read = |bytes| client.read(model, revision, file, bytes, policy);
        let broken =
            |reason| HubError::invalid(format!("{} of {model} is broken: {reason}", file.name));
        let prefix = read(0..PREFIX_BYTES.min(file.size)).await?;
        let length = header_length(&prefix, file.size).map_err(broken)?;
        let json = read(PREFIX_BYTES..PREFIX_BYTES + length).await?;
        parse_header(&json, file.size).map_err(broken)
    }
}
