//! One rank's part of a model.

mod hidden_states;

use std::ops::Range;
use std::path::Path;
use std::rc::Rc;

use exo_checkpoint::{
    CacheFormat, Checkpoint, CheckpointError, EmbeddingSettings, ModelConfig, ONLY_GENERATORS,
    Role, Scorer, architecture, check_nothing_strays, check_purpose, is_adapter_folder,
    read_config,
};
use mlx_rs::{Array, Dtype};
use serde_json::Value;

use crate::architectures::{self, Block, FinalNorm, Head, Readout};
use crate::cache::{Batcher, Cache, CacheCodecs, CacheCosts, CacheSpan, Step};
use crate::error::{Error, Result};
use crate::info::ModelInfo;
use crate::layers::{Embedding, LoadContext};
use crate::load::{Loader, check_merged, float_type};
use crate::mlx::{Device, Partition, ffi};
use crate::ops::{AttentionOp, Backend, Ops};
use crate::vision::image_embeddings;

/// What to load. The default is everything.
#[derive(Clone, Default)]
pub struct Shard {
    /// A pipeline rank's layers. The first rank also embeds, and the last has the head.
    pub layers: Option<Range<usize>>,
    /// Under tensor parallelism only rank 0 has the head.
    pub partition: Option<Partition>,
    /// Whether attention caches keys and values in 8 bits.
    pub kv_8bit: bool,
}

pub struct Model {
    info: ModelInfo,
    pub(crate) config: ModelConfig,
    pub(crate) embedding: Option<Rc<Embedding>>,
    first_layer: usize,
    blocks: Vec<Box<dyn Block>>,
    pub(crate) head: Option<Rc<Head>>,
    final_norm: Option<FinalNorm>,
    readout: Vec<Readout>,
    codecs: CacheCodecs,
    batcher: Rc<Batcher>,
    partition: Option<Partition>,
    /// How many layers, from this rank's first on, add features of their own to an image.
    deepstack_layers: usize,
    lacks_adapted_tower: bool,
}

impl Model {
    /// Reads tensor by tensor, and calls `progress` with the layers loaded and their total.
    /// Every weight is evaluated by the time that this returns.
    pub fn load(
        folder: &Path,
        backend: &Backend,
        shard: Shard,
        progress: impl FnMut(usize, usize),
    ) -> Result<Self> {
        Self::load_adapted(folder, None, backend, shard, progress)
    }

    /// As [`Self::load`], with the LoRA adapter in the folder `adapter`.
    pub fn load_adapted(
        folder: &Path,
        adapter: Option<&Path>,
        backend: &Backend,
        shard: Shard,
        mut progress: impl FnMut(usize, usize),
    ) -> Result<Self> {
        if is_adapter_folder(folder) {
            let reason = "it is an adapter, and cannot be a base or a draft model".to_owned();
            return Err(CheckpointError::unsupported(folder)(reason).into());
        }
        let config = read_config(folder)?;
        // Of an unknown model, that is what to say, whatever is wrong with its other files.
        architecture(&config).map_err(Error::Config)?;
        check_purpose(folder, &config)?;
        let mut embeds = EmbeddingSettings::in_folder(folder, &config)?;
        let mut checkpoint = Checkpoint::open(folder)?;
        // A conversion's Dense modules count even if it has lost the file that lists them.
        if let Some(settings) = embeds.as_mut().filter(|it| it.dense[0].is_none())
            && let Some(modules) = exo_checkpoint::DenseConfig::of_converted(&config)
            && checkpoint.contains(&format!("{}.weight", modules[0].folder))
        {
            settings.dense = modules.map(Some);
        }
        let modules = embeds.iter().flat_map(|settings| settings.dense).flatten();
        // A GGUF file has them among its own tensors.
        let is_gguf = exo_checkpoint::is_gguf(folder);
        for dense in modules.filter(|dense| dense.has_own_file() && !is_gguf) {
            checkpoint.add_module(dense.folder, exo_checkpoint::DENSE_WEIGHTS)?;
        }
        let mut config = ModelConfig::parse(&config).map_err(Error::Config)?;
        // Naming a model's own folder as its adapter says that the weights do not hold that yet.
        if adapter.is_none_or(|adapter| adapter.canonicalize().ok() != folder.canonicalize().ok()) {
            let layers = shard.layers.clone().unwrap_or(0..config.layers.len());
            check_merged(&checkpoint, &config, &layers, backend.device())?;
        }
        if let Some(adapter) = adapter {
            if embeds.is_some() {
                return Err(CheckpointError::unsupported(adapter)(ONLY_GENERATORS.into()).into());
            }
            checkpoint = checkpoint.adapted(&config, adapter)?;
            config = checkpoint.adaptation().map_or(config, |it| it.config.clone());
        }
        Self::on_backend(&config, checkpoint, embeds, backend, shard, &mut progress)
    }

    /// As [`Self::load`], for a config from [`exo_checkpoint::parse_config`].
    pub fn from_checkpoint(
        config: Value,
        checkpoint: Checkpoint,
        embeds: Option<EmbeddingSettings>,
        backend: &Backend,
        shard: Shard,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        let config = ModelConfig::parse(&config).map_err(Error::Config)?;
        Self::on_backend(&config, checkpoint, embeds, backend, shard, progress)
    }

    fn on_backend(
        config: &ModelConfig,
        checkpoint: Checkpoint,
        embeds: Option<EmbeddingSettings>,
        backend: &Backend,
        shard: Shard,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        // Encoders are published in float32, and their vectors need far less.
        let target = (backend.device(), backend.ops(config.is_encoder()));
        Self::build(config, checkpoint, embeds, target, shard, progress)
    }

    pub(crate) fn build(
        config: &ModelConfig,
        checkpoint: Checkpoint,
        embeds: Option<EmbeddingSettings>,
        (device, ops): (Device, Box<dyn Ops>),
        shard: Shard,
        progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self> {
        let num_layers = config.layers.len();
        let layers = shard.layers.unwrap_or(0..num_layers);
        if layers.is_empty() || layers.end > num_layers {
            return Err(Error::Split(format!(
                "it has {num_layers} layers, and this rank was given {layers:?}"
            )));
        }
        if embeds.is_some() && (layers.len() < num_layers || shard.partition.is_some()) {
            return Err(Error::Split("an embedding model or a reranker runs on one node".into()));
        }
        check_nothing_strays(config, &checkpoint.names().collect::<Vec<_>>())
            .map_err(CheckpointError::unsupported(checkpoint.dir()))?;
        let architecture = architectures::build(config, &checkpoint);
        let dtype = ops.dtype(stored_type(&checkpoint, layers.start));
        let mut loader = Loader::new(checkpoint, config, device, dtype);
        loader.partition = shard.partition.clone();
        loader.kv_8bit = shard.kv_8bit;
        loader.layers = layers.clone();
        let context = LoadContext::new(loader, ops);
        let weights = &context.root();

        progress(0, layers.len());
        let embedding = (layers.start == 0).then(|| architecture.embedding(weights)).transpose()?;
        let embedding = embedding.map(Rc::new);
        // The largest tensors come first, since each is briefly held twice as it is repacked.
        let has_head = layers.end == num_layers && weights.is_first_rank() && embeds.is_none();
        let head = has_head.then(|| architecture.head(weights, embedding.as_ref())).transpose()?;
        let (final_norm, readout) = match embeds.map(|settings| (settings.scorer, settings.dense)) {
            None => (None, Vec::new()),
            Some((None, dense)) => {
                let readout = Readout::dense(weights, config.hidden_size, dense.iter().flatten())?;
                (architecture.final_norm(weights)?, readout)
            }
            Some((Some(Scorer::Classifier), _)) => {
                (architecture.final_norm(weights)?, architecture.classifier(weights)?)
            }
            Some((Some(Scorer::NextToken { yes, no }), _)) => {
                let head = architecture.head(weights, embedding.as_ref())?;
                (None, vec![Readout::NextToken { head, yes, no }])
            }
        };
        mlx_rs::memory::clear_cache()?;

        let mut blocks = Vec::new();
        let mut cache = CacheCosts::default();
        for index in layers.clone() {
            blocks.push(architecture.block(weights, index)?);
            context.loader.read_log.borrow_mut().check(
                &context.loader.checkpoint,
                config,
                index,
            )?;
            // Placement and admission go by the config, so it must be what the layers allocate.
            cache.add(&configured_cache_costs(config, index, &context));
            assert_eq!(context.loader.caches.borrow().costs, cache, "the cache of layer {index}");
            progress(blocks.len(), layers.len());
        }
        mlx_rs::memory::clear_cache()?;
        let adaptation = context.loader.checkpoint.adaptation();
        if let Some(adaptation) = adaptation {
            context.loader.read_log.borrow().check_updates(adaptation, |role| match role {
                Role::Layer(layer) => layers.contains(&layer),
                Role::Head | Role::FinalNorm => has_head,
                _ => layers.start == 0,
            })?;
        }

        let max_tokens = embeds.and_then(|settings| settings.max_tokens).unwrap_or(usize::MAX);
        let experts = (0..num_layers).find_map(|layer| config.moe(layer));
        let info = ModelInfo {
            architecture: config.model_type.into(),
            layers: num_layers,
            hidden_size: config.hidden_size,
            vocab_size: config.vocab_size,
            context_length: config.context_length.min(max_tokens),
            expert_sparsity: experts.map(|moe| moe.router.num_experts.div_ceil(moe.router.top_k)),
            weight_bytes: context.loader.bytes.get(),
            cache,
            dtype,
            embeds,
            is_encoder: config.is_encoder(),
            hashes_tokens: config.has_engram(),
        };
        let batcher = Rc::clone(&context.loader.caches.borrow().batcher);
        Ok(Self {
            info,
            config: config.clone(),
            embedding,
            first_layer: layers.start,
            blocks,
            head: head.map(Rc::new),
            final_norm,
            readout,
            codecs: context.loader.caches.take().codecs,
            batcher,
            partition: shard.partition,
            deepstack_layers: config.deepstack_visual_indexes.len().saturating_sub(layers.start),
            lacks_adapted_tower: adaptation.is_some_and(|it| it.changes_tower),
        })
    }

    /// What [`ModelInfo::embeds`] will be, without loading anything.
    pub fn embedding_settings(folder: &Path) -> Result<Option<EmbeddingSettings>> {
        Ok(EmbeddingSettings::in_folder(folder, &read_config(folder)?)?)
    }

    /// About what [`ModelInfo::weight_bytes`] will be for the whole model, without loading it.
    pub fn stored_bytes(folder: &Path) -> Result<u64> {
        let checkpoint = Checkpoint::open(folder)?;
        Ok(checkpoint.tensors().map(|(_, info)| info.bytes.end - info.bytes.start).sum())
    }

    pub fn info(&self) -> &ModelInfo {
        &self.info
    }

    /// Whether its adapter changes the vision tower too, which is not supported.
    pub fn lacks_adapted_tower(&self) -> bool {
        self.lacks_adapted_tower
    }

    pub fn has_head(&self) -> bool {
        self.head.is_some()
    }

    /// The attention of a layer whose cache a draft head may read, if this rank has all of it.
    pub(crate) fn shared_attention(&self, layer: usize) -> Option<Rc<dyn AttentionOp>> {
        let block = self.blocks.get(layer.checked_sub(self.first_layer)?)?;
        block.shared_attention().filter(|_| self.partition.is_none())
    }

    /// Only for a rank with layer 0.
    pub fn embed(&self, step: &Step) -> Result<Array> {
        match &self.embedding {
            Some(embedding) => embedding.forward(&step.tokens),
            None => Err(Error::Split("this rank has no embedding".into())),
        }
    }

    /// Puts a tower's `features` in the step's image rows, in order. Only rank 0 has any.
    pub fn insert_images(&self, embedded: Array, step: &Step, features: &[Array]) -> Result<Array> {
        let runs = image_embeddings::image_rows(step);
        if runs.is_empty() {
            return Ok(embedded);
        }
        let width = (1 + self.deepstack_layers) * self.info.hidden_size;
        let partition = self.partition.as_ref();
        image_embeddings::insert(&embedded, &runs, features, width, self.info.dtype, partition)
    }

    /// Runs this rank's layers. The caches hold the step once the result has been evaluated.
    /// Between pipeline ranks, the hidden state may be wider than `hidden_size`.
    pub fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        // The rank before may compute in another type.
        let mut hidden = hidden.as_dtype(self.info.dtype)?;
        let deepstack_layers = if step.has_images() { self.deepstack_layers } else { 0 };
        for (index, block) in self.blocks.iter().enumerate() {
            let mut layer = |hidden: &Array| block.forward(hidden, step);
            hidden = if index < deepstack_layers {
                image_embeddings::with_deepstack(&hidden, self.info.hidden_size, layer)?
            } else {
                layer(&hidden)?
            };
        }
        Ok(hidden)
    }

    /// On MLX's operations, sequences that decode together share buffers as long as the longest
    /// of them. This many tokens may be spent on that, beyond what [`ModelInfo::cache`] counts.
    pub fn set_padding(&self, tokens: usize) {
        self.batcher.set_allowance(tokens);
    }

    /// Brings those buffers within the padding, as a step does, after caches have been dropped or
    /// the padding has been lowered. It may evaluate earlier steps.
    pub fn compact_caches(&self) -> Result<()> {
        self.batcher.compact()
    }

    /// Appends this rank's part of `span`, which `cache` holds, for another instance to import.
    pub fn export_cache(
        &self,
        cache: &mut Cache,
        span: &CacheSpan,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        self.codecs.export(cache, span, bytes)
    }

    /// Extends `cache`, which ends where `span` starts, with this rank's part of what all ranks of
    /// another instance exported. If it has a `rewind`, it is of no use until the last span.
    pub fn import_cache(&self, cache: &mut Cache, span: &CacheSpan, bytes: &[u8]) -> Result<()> {
        self.codecs.import(cache, span, bytes)
    }

    /// What an embedding model pools, from the result of [`Self::forward`].
    pub fn last_hidden_state(&self, hidden: Array) -> Result<Array> {
        match &self.final_norm {
            Some(norm) => norm.forward(&hidden),
            None => Ok(hidden),
        }
    }

    /// Whether [`Self::read_out`] changes anything.
    pub fn has_readout(&self) -> bool {
        !self.readout.is_empty()
    }

    /// From `[texts, hidden_size]` of pooled hidden states to each text's vector or score.
    pub fn read_out(&self, pooled: &Array) -> Result<Array> {
        let pooled = pooled.as_dtype(self.info.dtype)?;
        self.readout.iter().try_fold(pooled, |input, stage| stage.forward(&input))
    }

    /// `[rows.len(), vocab_size]` for the given rows of `hidden`, which ascend.
    pub fn logits(&self, hidden: &Array, rows: &[u32]) -> Result<Array> {
        let head =
            self.head.as_ref().ok_or_else(|| Error::Split("this rank has no head".into()))?;
        let (first, last) = (rows[0] as usize, rows[rows.len() - 1] as usize);
        let selected = if last - first + 1 == rows.len() {
            ffi::narrow(hidden, 0, first..last + 1)?
        } else {
            hidden.take_axis(Array::from_slice(rows, &[ffi::dim(rows.len())]), 0)?
        };
        head.forward(&selected)
    }
}

/// What the config says that this rank's part of a layer's cache takes.
fn configured_cache_costs(config: &ModelConfig, layer: usize, context: &LoadContext) -> CacheCosts {
    let Loader { dtype, kv_8bit, partition, .. } = &context.loader;
    let format = CacheFormat { storage: context.ops.cache_storage(*dtype), kv_8bit: *kv_8bit };
    let own_share = |units| match partition {
        None => units,
        Some(partition) if partition.replicas(units).is_some() => 1,
        Some(partition) => partition.part(units, "heads").expect("the layer has loaded").len(),
    };
    config.layers[layer].cache_costs(format, own_share)
}

/// The type of a layer's largest float tensor. Half-precision models keep some in float32.
fn stored_type(checkpoint: &Checkpoint, layer: usize) -> Dtype {
    let floats = checkpoint.tensors().filter(|(name, _)| Role::of(name) == Role::Layer(layer));
    // GPTQ's and AWQ's scales are float16 whatever the model's type.
    let is_packed = |matrix: &str| checkpoint.contains(&format!("{matrix}.qweight"));
    let floats = floats.filter(|(name, _)| !name.strip_suffix(".scales").is_some_and(is_packed));
    let is_own = |name: &str| checkpoint.adaptation().is_none_or(|it| !it.replaced.contains(name));
    let floats = floats.filter(|(name, _)| is_own(name)).filter_map(|(_, info)| {
        Some((info.shape.iter().product::<usize>(), float_type(info.dtype)?))
    });
    let largest = floats.max_by_key(|&(size, dtype)| (dtype != Dtype::Float32, size));
    largest.map_or(Dtype::Bfloat16, |(_, dtype)| dtype)
}
