//! The multi-token prediction head that drafts for a model. The rank that samples holds all of it,
//! so it needs no other rank.

use std::path::Path;
use std::rc::Rc;

use exo_checkpoint::{
    AssistantConfig, CacheCosts, CacheFormat, Checkpoint, DRAFT_HEAD_FILE, DraftHeadTensors,
    Family, ModelConfig, Role, read_config,
};
use mlx_rs::Array;

use crate::architectures::{self, Assistant, DraftLayer, Head, Prediction, mtp};
use crate::cache::{Batcher, Step};
use crate::error::{Error, Result};
use crate::layers::{Embedding, LoadContext};
use crate::load::Loader;
use crate::model::Model;
use crate::ops::Backend;

/// A head whose tensors have been found, and not yet read.
pub struct StoredMtpHead<'a> {
    model: &'a Model,
    backend: &'a Backend,
    kv_8bit: bool,
    checkpoint: Checkpoint,
    tensors: DraftHeadTensors,
    embedding: EmbeddingSource,
}

enum EmbeddingSource {
    Loaded(Rc<Embedding>),
    /// The model's checkpoint, on a pipeline's last rank.
    Stored(Checkpoint),
}

impl<'a> StoredMtpHead<'a> {
    /// Looks in `head_folder` if there is one, and otherwise in the model's `folder`. A rank that
    /// does not sample finds none.
    pub fn find(
        model: &'a Model,
        backend: &'a Backend,
        folder: &Path,
        head_folder: Option<&Path>,
        kv_8bit: bool,
    ) -> Result<Option<Self>> {
        let Some(output) = &model.head else { return Ok(None) };
        let found = match head_folder {
            Some(folder) => Some(find_in(folder, &model.config)?.ok_or_else(|| no_head(folder))?),
            None if model.config.takes_draft_head() => find_in(folder, &model.config)?,
            None => None,
        };
        let Some((checkpoint, tensors)) = found else { return Ok(None) };
        let embedding = match model.embedding.as_ref().or(output.tied.as_ref()) {
            Some(embedding) => EmbeddingSource::Loaded(Rc::clone(embedding)),
            None => EmbeddingSource::Stored(Checkpoint::open(folder)?),
        };
        Ok(Some(Self { model, backend, kv_8bit, checkpoint, tensors, embedding }))
    }

    /// What loading it adds to the rank's weights.
    pub fn weight_bytes(&self) -> u64 {
        let own = bytes_of(&self.checkpoint, |name| self.tensors.contains(name));
        match &self.embedding {
            EmbeddingSource::Loaded(_) => own,
            EmbeddingSource::Stored(model) => {
                own + bytes_of(model, |name| Role::of(name) == Role::Embedding)
            }
        }
    }

    pub fn cache_costs(&self) -> CacheCosts {
        let storage = self.backend.ops(false).cache_storage(self.model.info().dtype);
        let format = CacheFormat { storage, kv_8bit: self.kv_8bit };
        let layer = self.model.config.draft_layer.as_ref();
        layer.map(|layer| layer.cache_costs(format, |units| units)).unwrap_or_default()
    }

    /// Every weight is evaluated by the time that this returns.
    pub fn load(self) -> Result<MtpHead> {
        let cache = self.cache_costs();
        let Self { model, backend, kv_8bit, checkpoint, tensors, embedding } = self;
        let config = &model.config;
        let context_for = |checkpoint| {
            let mut loader = Loader::new(checkpoint, config, backend.device(), model.info().dtype);
            loader.kv_8bit = kv_8bit;
            LoadContext::new(loader, backend.ops(false))
        };
        let context = context_for(checkpoint);
        let reads_model_cache = matches!(config.family, Family::Gemma4(_));
        let layer = if reads_model_cache {
            load_assistant(&context, model)?
        } else {
            mtp::load(&context.root().at(&tensors.prefix), config)?
        };
        assert_eq!(context.loader.caches.borrow().costs, cache, "the cache of the draft head");
        let batcher = Rc::clone(&context.loader.caches.borrow().batcher);
        let embedding = match embedding {
            EmbeddingSource::Loaded(embedding) => embedding,
            EmbeddingSource::Stored(checkpoint) => {
                let architecture = architectures::build(config, &checkpoint);
                Rc::new(architecture.embedding(&context_for(checkpoint).root())?)
            }
        };
        mlx_rs::memory::clear_cache()?;
        let output = model.head.clone().expect("this rank samples");
        Ok(MtpHead { embedding, layer, output, batcher, rewind: cache.rewind, reads_model_cache })
    }
}

/// Among a folder's weights, or else in the file that is beside them.
fn find_in(folder: &Path, config: &ModelConfig) -> Result<Option<(Checkpoint, DraftHeadTensors)>> {
    let checkpoint = Checkpoint::open(folder)?;
    if let Some(tensors) = DraftHeadTensors::find(config, checkpoint.names()) {
        return Ok(Some((checkpoint, tensors)));
    }
    let Some(checkpoint) = Checkpoint::open_draft_head_file(folder)? else { return Ok(None) };
    let tensors = DraftHeadTensors::find(config, checkpoint.names());
    let tensors = tensors.ok_or_else(|| no_head(&folder.join(DRAFT_HEAD_FILE)))?;
    Ok(Some((checkpoint, tensors)))
}

fn no_head(path: &Path) -> Error {
    Error::DraftHead(format!("{} has no head for this model", path.display()))
}

fn bytes_of(checkpoint: &Checkpoint, is_counted: impl Fn(&str) -> bool) -> u64 {
    let tensors = checkpoint.tensors().filter(|(name, _)| is_counted(name));
    tensors.map(|(_, info)| info.bytes.end - info.bytes.start).sum()
}

fn load_assistant(context: &LoadContext, model: &Model) -> Result<Box<dyn DraftLayer>> {
    let config = read_config(context.loader.checkpoint.dir())?;
    let config = AssistantConfig::parse(&config, &model.config).map_err(Error::Config)?;
    let mut sources = config.layers.iter().map(|layer| layer.source_layer);
    if let Some(layer) = sources.find(|&layer| model.shared_attention(layer).is_none()) {
        return Err(Error::DraftHead(format!(
            "the assistant reads the cache of layer {layer}, of which other ranks hold some or all"
        )));
    }
    let attention_of = |layer| model.shared_attention(layer).expect("this rank has it");
    Ok(Box::new(Assistant::load(&context.root(), &config, &model.config, attention_of)?))
}

/// A row of its input is a state and the token that follows it, and predicts the token after that.
pub struct MtpHead {
    embedding: Rc<Embedding>,
    layer: Box<dyn DraftLayer>,
    output: Rc<Head>,
    /// Of its own caches. It is allowed no padding, which the budget has only for the model's.
    batcher: Rc<Batcher>,
    /// The [`CacheCosts::rewind`] of its own cache.
    pub rewind: Option<usize>,
    /// If so it has no cache, and a step's rows come from [`Step::push_reading`] on the model's.
    pub reads_model_cache: bool,
}

impl MtpHead {
    /// As [`Model::compact_caches`].
    pub fn compact_caches(&self) -> Result<()> {
        self.batcher.compact()
    }

    /// The states for rows of the result of [`Model::forward`].
    pub fn states(&self, hidden: &Array) -> Result<Array> {
        self.layer.states(hidden, &self.output)
    }

    /// The part that every row must go through. The caches hold the step once the result has been
    /// evaluated.
    pub fn attend(&self, states: &Array, step: &mut Step) -> Result<Array> {
        self.layer.attend(&self.embedding.forward(&step.tokens)?, states, step)
    }

    /// The rest, for any rows of that result.
    pub fn predict(&self, attended: &Array, step: &Step) -> Result<Prediction> {
        self.layer.predict(attended, &self.output, step)
    }
}
