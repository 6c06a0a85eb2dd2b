//! One rank's part of a model.

use std::ops::Range;
use std::path::Path;

use exo_hub::checkpoint::{Checkpoint, EmbeddingSettings, Role, is_encoder, read_config};
use mlx_rs::{Array, Dtype};
use serde_json::Value;

use crate::architectures::{self, Block, Head};
use crate::config::Config;
use crate::layers::{Embedding, RmsNorm};
use crate::portable::Portables;
use crate::weights::{Loader, Weights, float_type, text_prefix};
use crate::{Backend, Cache, CacheCosts, CacheSpan, Error, Partition, Result, Step, ffi, seeing};

/// What to load. The default is everything.
#[derive(Clone, Default)]
pub struct Shard {
    /// A pipeline rank's layers. The first rank also embeds, and the last has the head.
    pub layers: Option<Range<usize>>,
    /// Under tensor parallelism only rank 0 has the head.
    pub partition: Option<Partition>,
    /// Whether attention caches keys and values in 8 bits.
    pub compact_kv: bool,
}

#[derive(Clone, Debug)]
pub struct ModelInfo {
    pub architecture: String,
    pub layers: usize,
    pub hidden_size: usize,
    pub vocab_size: usize,
    pub context_length: usize,
    /// Of this rank's weights.
    pub weight_bytes: u64,
    /// Of this rank's layers.
    pub cache: CacheCosts,
    /// Of the activations.
    pub dtype: Dtype,
    /// Set for a model that makes vectors rather than text. It has no head.
    pub embeds: Option<EmbeddingSettings>,
    /// Whether tokens see later ones, so that a sequence must go through in one step.
    pub is_encoder: bool,
}

pub struct Model {
    info: ModelInfo,
    embedding: Option<Embedding>,
    blocks: Vec<Box<dyn Block>>,
    head: Option<Head>,
    final_norm: Option<RmsNorm>,
    portables: Portables,
    partition: Option<Partition>,
    /// How many layers, from this rank's first on, add features of their own to an image.
    deep_layers: usize,
}

impl Model {
    /// Reads tensor by tensor, and calls `progress` with the layers loaded and their total.
    /// Every weight is evaluated by the time that this returns.
    pub fn load(
        folder: &Path,
        backend: &Backend,
        shard: Shard,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Self> {
        let config = read_config(folder)?;
        // Of an unknown model, that is what to say, whatever is wrong with its other files.
        architectures::find(&config)?;
        let embeds = EmbeddingSettings::in_folder(folder, &config)?;
        Self::from_checkpoint(
            config,
            Checkpoint::open(folder)?,
            embeds,
            backend,
            shard,
            &mut progress,
        )
    }

    /// As [`Self::load`], for a config from [`exo_hub::checkpoint::parse_config`].
    pub fn from_checkpoint(
        config: Value,
        checkpoint: Checkpoint,
        embeds: Option<EmbeddingSettings>,
        backend: &Backend,
        shard: Shard,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        let (name, build) = architectures::find(&config)?;
        let count = Config(&config).size("num_hidden_layers")?;
        let layers = shard.layers.unwrap_or(0..count);
        if layers.is_empty() || layers.end > count {
            return Err(Error::Split(format!(
                "it has {count} layers, and this rank was given {layers:?}"
            )));
        }
        if embeds.is_some() && (layers.len() < count || shard.partition.is_some()) {
            return Err(Error::Split("an embedding model runs on one node".into()));
        }
        let samples = shard.partition.as_ref().is_none_or(|partition| partition.rank == 0);
        let loader = Loader {
            dtype: match backend {
                Backend::Kernels(_) => Dtype::Float32,
                Backend::Mlx { .. } => stored_type(&checkpoint, layers.start),
            },
            text_prefix: text_prefix(&checkpoint),
            checkpoint,
            config,
            backend: backend.clone(),
            partition: shard.partition,
            compact_kv: shard.compact_kv,
            layers: layers.clone(),
            arena: Default::default(),
            caches: Default::default(),
            bytes: Default::default(),
        };
        let weights = Weights { loader: &loader, prefix: String::new() };
        let architecture = build(&weights)?;

        progress(0, layers.len());
        let embedding =
            (layers.start == 0).then(|| architecture.embedding(&weights)).transpose()?;
        // The largest tensors come first, since each is briefly held twice as it is repacked.
        let head = (layers.end == count && samples && embeds.is_none())
            .then(|| architecture.head(&weights, embedding.as_ref()))
            .transpose()?;
        let final_norm = embeds.map(|_| architecture.final_norm(&weights)).transpose()?.flatten();
        mlx_rs::memory::clear_cache()?;
        let mut blocks = Vec::new();
        for index in layers.clone() {
            blocks.push(architecture.block(&weights, index)?);
            progress(blocks.len(), layers.len());
        }
        mlx_rs::memory::clear_cache()?;

        let config = weights.config();
        let info = ModelInfo {
            architecture: name.into(),
            layers: count,
            hidden_size: config.size("hidden_size")?,
            vocab_size: config.size("vocab_size")?,
            context_length: architecture
                .context_length(&weights)?
                .min(embeds.and_then(|settings| settings.max_tokens).unwrap_or(usize::MAX)),
            weight_bytes: loader.bytes.get(),
            cache: loader.caches.borrow().costs.clone(),
            dtype: loader.dtype,
            embeds,
            is_encoder: is_encoder(&loader.config),
        };
        let deep_layers = seeing::tapped_layers(config).len().saturating_sub(layers.start);
        let (portables, partition) =
            (loader.caches.take().into_portables(), loader.partition.clone());
        Ok(Self { info, embedding, blocks, head, final_norm, portables, partition, deep_layers })
    }

    /// What [`ModelInfo::embeds`] will be, without loading anything.
    pub fn embedding_settings(folder: &Path) -> Result<Option<EmbeddingSettings>> {
        Ok(EmbeddingSettings::in_folder(folder, &read_config(folder)?)?)
    }

    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    pub fn has_head(&self) -> bool {
        self.head.is_some()
    }

    /// Only for a rank with layer 0.
    pub fn embed(&self, step: &Step) -> Result<Array> {
        self.embedding
            .as_ref()
            .ok_or_else(|| Error::Split("this rank has no embedding".into()))?
            .forward(&step.tokens)
    }

    /// Puts a tower's `features` in the step's image rows, in order. Only rank 0 has any.
    pub fn insert_images(&self, embedded: Array, step: &Step, features: &[Array]) -> Result<Array> {
        let runs = seeing::image_rows(step);
        if runs.is_empty() {
            return Ok(embedded);
        }
        let form = ((1 + self.deep_layers) * self.info.hidden_size, self.info.dtype);
        seeing::insert(&embedded, &runs, features, form, self.partition.as_ref())
    }

    /// Runs this rank's layers. The caches hold the step once the result has been evaluated.
    /// Between pipeline ranks, the hidden state may be wider than `hidden_size`.
    pub fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        // The rank before may compute in another type.
        let hidden = hidden.as_dtype(self.info.dtype)?;
        let deep_layers = if step.has_images() { self.deep_layers } else { 0 };
        self.blocks.iter().enumerate().try_fold(hidden, |hidden, (index, block)| {
            let mut layer = |hidden: &Array| block.forward(hidden, step);
            match index < deep_layers {
                true => seeing::adding_features(&hidden, self.info.hidden_size, layer),
                false => layer(&hidden),
            }
        })
    }

    /// Appends this rank's part of `span`, which `cache` holds, for another instance to import.
    pub fn export_cache(
        &self,
        cache: &mut Cache,
        span: &CacheSpan,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        self.portables.export(cache, span, bytes)
    }

    /// Extends `cache`, which ends where `span` starts, with this rank's part of what all ranks of
    /// another instance exported. If it has a `rewind`, it is of no use until the last span.
    pub fn import_cache(&self, cache: &mut Cache, span: &CacheSpan, bytes: &[u8]) -> Result<()> {
        self.portables.import(cache, span, bytes)
    }

    /// What an embedding model pools, from the result of [`Self::forward`].
    pub fn last_hidden_state(&self, hidden: Array) -> Result<Array> {
        self.final_norm.iter().try_fold(hidden, |hidden, norm| norm.forward(&hidden))
    }

    /// `[rows.len(), vocabulary]` for the given rows of `hidden`, which ascend.
    pub fn logits(&self, hidden: &Array, rows: &[u32]) -> Result<Array> {
        let head =
            self.head.as_ref().ok_or_else(|| Error::Split("this rank has no head".into()))?;
        let (first, last) = (rows[0] as usize, rows[rows.len() - 1] as usize);
        let chosen = if last - first + 1 == rows.len() {
            ffi::narrow(hidden, 0, first..last + 1)?
        } else {
            hidden.take_axis(Array::from_slice(rows, &[ffi::dim(rows.len())]), 0)?
        };
        head.forward(&chosen)
    }
}

/// The type of a layer's largest float tensor. Half-precision models keep some in float32.
fn stored_type(checkpoint: &Checkpoint, layer: usize) -> Dtype {
    let floats = checkpoint.tensors().filter(|(name, _)| Role::of(name) == Role::Layer(layer));
    let floats = floats.filter_map(|(_, info)| {
        Some((info.shape.iter().product::<usize>(), float_type(info.dtype)?))
    });
    let largest = floats.max_by_key(|&(size, dtype)| (dtype != Dtype::Float32, size));
    largest.map_or(Dtype::Bfloat16, |(_, dtype)| dtype)
}
