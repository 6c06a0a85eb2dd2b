//! The memory that a share of a model takes, and the work that it is for each step.

use std::ops::Range;
use std::sync::Arc;

use exo_types::{
    DraftHeadProfile, ImageProfile, InstanceMeta, LayerProfile, ModelCard, ModelProfile, Shard,
    ShardKind, Sharding,
};

use super::diffusion::Stage;
use super::speed::{Work, bytes_per_weight};
use super::{PlacementError, Refusal};

/// The context that ranks keep room for, when they have it.
pub(super) const ROOMY_CONTEXT: u32 = 8192;
/// A model is spread over more nodes rather than given less context than this.
const WORKING_CONTEXT: u32 = 2048;
/// With less than this, a model does not fit.
const LEAST_CONTEXT: u32 = 256;
/// For a model that states no limit.
const LONGEST_CONTEXT: u32 = 1 << 24;
/// An image model has no context. This stands for the room to keep keys and values, without which
/// a pipeline makes its pictures exactly, but no faster than one node.
pub(super) const ROOM_TO_PATCH: u32 = 1;

/// Prompts are processed in chunks of about this many tokens.
const SCRATCH_TOKENS: u32 = 512;
/// A cache grows by this many tokens at most.
const CACHE_BLOCK_TOKENS: u32 = 256;
/// About sixteen 32-bit copies of a token's hidden state are alive at once.
const SCRATCH_BYTES_PER_VALUE: u64 = 64;
/// Past this many units, only equal tensor shares are tried.
const MAX_UNEVEN_UNITS: u32 = 1024;

/// What one rank holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Share {
    Layers(Range<usize>),
    /// `units` of every layer's `of`, and both ends of the model.
    Tensor {
        units: u32,
        of: u32,
    },
    /// Of an image model.
    Blocks(Stage),
}

impl Share {
    pub fn sharding(&self) -> Sharding {
        match self {
            Self::Layers(_) | Self::Blocks(_) => Sharding::Pipeline,
            Self::Tensor { .. } => Sharding::Tensor,
        }
    }

    /// This rank's part of some bytes of its layers, which tensor ranks divide.
    fn portion(&self, bytes: u64) -> u64 {
        match *self {
            Self::Layers(_) | Self::Blocks(_) => bytes,
            Self::Tensor { units, of } => bytes.div_ceil(of.into()) * u64::from(units),
        }
    }
}

pub(super) struct Model {
    pub card: Arc<ModelCard>,
    pub profile: Arc<ModelProfile>,
    /// Set if it makes images.
    pub image: Option<ImageProfile>,
    /// Where a rank's layers may start or end: 0, the legal cuts, and the layer count.
    pub bounds: Vec<usize>,
    /// The contexts to keep room for, best first.
    pub tiers: Vec<u32>,
    /// Estimates, and profiles stored by earlier releases, do not mark every such cache.
    replicates_every_cache: bool,
    weights: Sums,
    active: Sums,
    /// The part of both that tensor ranks do not divide.
    replicated: Sums,
    bytes_per_weight: f64,
    /// For each of the contexts that a search asks about again and again.
    caches: Vec<(u32, CacheSums)>,
}

/// Running totals over the layers.
struct Sums(Vec<u64>);

impl Sums {
    fn new(profile: &ModelProfile, bytes: impl Fn(&LayerProfile) -> u64) -> Self {
        let totals = profile.layers.iter().scan(0, |total, layer| {
            *total += bytes(layer);
            Some(*total)
        });
        Self(std::iter::once(0).chain(totals).collect())
    }

    fn of(&self, layers: &Range<usize>) -> u64 {
        self.0[layers.end] - self.0[layers.start]
    }
}

/// The caches of one context, by what a tensor split does with them.
struct CacheSums {
    sharded: Sums,
    replicated: Sums,
}

/// A context of 0 stands for the weights alone.
pub(super) fn cache_bytes(layer: &LayerProfile, context: u32) -> u64 {
    if context == 0 {
        return 0;
    }
    let in_window = u64::from(layer.window.unwrap_or(context).min(context));
    let for_tokens = match layer.windowed_bytes_per_token {
        0 => layer.kv_bytes_per_token * in_window,
        windowed => windowed * in_window + layer.kv_bytes_per_token * u64::from(context),
    };
    for_tokens + layer.fixed_cache_bytes
}

impl Model {
    pub fn new(card: &Arc<ModelCard>) -> Result<Self, PlacementError> {
        card.validate().map_err(|error| Refusal::Invalid.because(error.to_string()))?;
        if !card.can_run() {
            let id = &card.model_id;
            return Err(Refusal::Unsupported.because(format!("the card of {id} lists no task")));
        }
        let profile = card.profile_or_estimate();
        let image = card.makes_images().then(|| profile.image.unwrap_or_default());
        let cuts = profile.cuts.clone().filter(|_| image.is_none());
        let cuts = cuts.unwrap_or_else(|| (1..card.n_layers).collect());
        let mut model = Self {
            bounds: [vec![0], cuts, vec![card.n_layers]].concat(),
            image,
            tiers: vec![ROOM_TO_PATCH, 0],
            replicates_every_cache: card.num_key_value_heads == Some(1)
                || card.names_a_latent_model(),
            weights: Sums::new(&profile, |layer| layer.bytes),
            active: Sums::new(&profile, |layer| layer.active_bytes),
            replicated: Sums::new(&profile, |layer| layer.replicated_bytes),
            bytes_per_weight: bytes_per_weight(card),
            caches: Vec::new(),
            card: Arc::clone(card),
            profile,
        };
        if image.is_some() {
            return Ok(model);
        }
        model.tiers = [WORKING_CONTEXT, LEAST_CONTEXT].map(|n| model.context_up_to(n)).into();
        if card.profile.is_none() {
            // The cache's size is then a guess, which is no ground for a refusal.
            model.tiers.push(0);
        }
        model.tiers.dedup();
        let contexts = model.tiers.iter().copied().chain([model.context_up_to(ROOMY_CONTEXT)]);
        model.caches = contexts.map(|context| (context, model.cache_sums(context))).collect();
        Ok(model)
    }

    fn cache_sums(&self, context: u32) -> CacheSums {
        CacheSums {
            sharded: Sums::new(&self.profile, |layer| self.layer_cache(layer, context).0),
            replicated: Sums::new(&self.profile, |layer| self.layer_cache(layer, context).1),
        }
    }

    /// The bytes that tensor ranks divide, and the bytes that each of them keeps.
    fn layer_cache(&self, layer: &LayerProfile, context: u32) -> (u64, u64) {
        let bytes = cache_bytes(layer, context);
        if layer.is_cache_replicated || self.replicates_every_cache {
            (0, bytes)
        } else {
            let replicated = layer.replicated_bytes_per_token.saturating_mul(u64::from(context));
            (bytes.saturating_sub(replicated), replicated.min(bytes))
        }
    }

    pub fn check_split(
        &self,
        sharding: Sharding,
        meta: InstanceMeta,
    ) -> Result<(), PlacementError> {
        let id = &self.card.model_id;
        let has_heads =
            self.card.supports_tensor && self.profile.tensor_units > 0 && self.image.is_none();
        if sharding == Sharding::Tensor && !has_heads {
            let message = format!("{id} does not support tensor parallelism; use Pipeline");
            return Err(Refusal::Unsupported.because(message));
        }
        if meta == InstanceMeta::MlxJaccl && self.image.is_some() {
            let message = format!("{id} is an image model, and does not use RDMA; use MlxRing");
            return Err(Refusal::Unsupported.because(message));
        }
        Ok(())
    }

    pub fn whole(&self) -> Share {
        match self.image {
            Some(_) => Share::Blocks(Stage::whole(self)),
            None => Share::Layers(0..self.card.n_layers),
        }
    }

    /// Less if the model takes less, or if less memory gives all that the card's limit allows.
    pub fn context_up_to(&self, tokens: u32) -> u32 {
        if self.image.is_some() {
            return tokens.min(ROOM_TO_PATCH);
        }
        // A runner allocates whole blocks, and a whole chunk's scratch however short the context.
        let for_limit = self.card.context_limit.map(|limit| {
            limit.clamp(SCRATCH_TOKENS, LONGEST_CONTEXT).next_multiple_of(CACHE_BLOCK_TOKENS)
        });
        self.card.model_context().into_iter().chain(for_limit).fold(tokens, u32::min)
    }

    pub fn least_context(&self) -> u32 {
        self.tiers.last().copied().unwrap_or(0)
    }

    /// Into how many parts each layer is cut for this many ranks, if it can be.
    pub fn tensor_units(&self, ranks: usize) -> Option<u32> {
        let ranks = u32::try_from(ranks).ok()?;
        let units = self.profile.tensor_units;
        if self.card.profile.is_none() && units == 1 {
            // The card gives no heads to count, or one KV head that all ranks share.
            self.card.hidden_size.is_multiple_of(ranks).then_some(ranks)
        } else if units > MAX_UNEVEN_UNITS {
            units.is_multiple_of(ranks).then_some(ranks)
        } else {
            (units >= ranks).then_some(units)
        }
    }

    pub fn can_split(&self, sharding: Sharding, ranks: usize) -> bool {
        match sharding {
            Sharding::Pipeline => ranks < self.bounds.len(),
            Sharding::Tensor => self.tensor_units(ranks).is_some(),
        }
    }

    pub fn weights(&self, share: &Share) -> u64 {
        let ModelProfile { embedding_bytes, head_bytes, tied_bytes, .. } = *self.profile;
        let (first, last) = self.ends(share);
        let ends = u64::from(first) * embedding_bytes + u64::from(last) * head_bytes;
        let held_twice = u64::from(first && last) * tied_bytes;
        let others = self.stage(share).map_or(0, |(stage, image)| stage.ends_bytes(image));
        self.held(share, &self.weights) + ends - held_twice + others
    }

    /// [`Self::weights`] in memory, where a GPU rounds a float32 transformer to bfloat16.
    pub fn loaded_weights(&self, share: &Share) -> u64 {
        let stored = self.weights(share);
        match self.stage(share) {
            Some((stage, image)) if image.is_float32 && !stage.is_on_cpu => {
                stored - (stored - stage.ends_bytes(image)) / 2
            }
            _ => stored,
        }
    }

    pub fn stage<'a>(&'a self, share: &'a Share) -> Option<(&'a Stage, &'a ImageProfile)> {
        let Share::Blocks(stage) = share else { return None };
        Some((stage, self.image.as_ref()?))
    }

    /// A rank's part of its layers' weights, or of their active ones.
    fn held(&self, share: &Share, weights: &Sums) -> u64 {
        let layers = self.layers(share);
        let replicated = self.replicated.of(&layers);
        share.portion(weights.of(&layers) - replicated) + replicated
    }

    pub fn cache(&self, share: &Share, context: u32) -> u64 {
        let layers = self.layers(share);
        let (sharded, replicated) = match self.caches.iter().find(|(known, _)| *known == context) {
            Some((_, sums)) => (sums.sharded.of(&layers), sums.replicated.of(&layers)),
            None => self.profile.layers[layers]
                .iter()
                .map(|layer| self.layer_cache(layer, context))
                .fold((0, 0), |sum, bytes| (sum.0 + bytes.0, sum.1 + bytes.1)),
        };
        share.portion(sharded) + replicated
    }

    pub fn scratch(&self, context: u32) -> u64 {
        let values = u64::from(context.min(SCRATCH_TOKENS)) * u64::from(self.card.hidden_size);
        values * SCRATCH_BYTES_PER_VALUE
    }

    pub fn need(&self, share: &Share, context: u32) -> u64 {
        let working = match self.stage(share) {
            Some((stage, image)) if context == 0 => stage.scratch_bytes(image),
            Some((stage, image)) => stage.kept_kv_bytes(self, image) + stage.scratch_bytes(image),
            None => self.cache(share, context) + self.scratch(context),
        };
        self.loaded_weights(share) + working
    }

    /// The longest context that `fits`.
    pub fn longest_context(&self, fits: impl Fn(u32) -> bool) -> u32 {
        let mut least = 0;
        let mut most = self.context_up_to(LONGEST_CONTEXT);
        while least < most {
            let middle = (least + most).div_ceil(2);
            if fits(middle) {
                least = middle;
            } else {
                most = middle - 1;
            }
        }
        least
    }

    pub fn layer_work(&self, share: &Share) -> Work {
        let layers = self.layers(share);
        let [bytes, active] = [&self.weights, &self.active].map(|it| self.held(share, it));
        self.work(layers.len(), bytes, active)
    }

    /// The output head's.
    pub fn head_work(&self) -> Work {
        self.work(0, self.profile.head_bytes, self.profile.head_bytes)
    }

    /// For one draft token, which goes through the output head too.
    pub fn draft_head_work(&self, head: &DraftHeadProfile) -> Work {
        self.work(1, head.layer.active_bytes, head.layer.active_bytes)
    }

    fn work(&self, layers: usize, bytes: u64, active_bytes: u64) -> Work {
        let (layers, bytes, active_bytes) = (layers as f64, bytes as f64, active_bytes as f64);
        Work { layers, bytes, active_bytes, multiply_adds: active_bytes / self.bytes_per_weight }
    }

    /// One token's hidden state, unrounded, or all of a picture's.
    pub fn activation_bytes(&self) -> f64 {
        self.image.map_or(f64::from(self.card.hidden_size) * 4.0, |image| image.state_bytes as f64)
    }

    fn ends(&self, share: &Share) -> (bool, bool) {
        let layers = self.layers(share);
        (layers.start == 0, layers.end == self.card.n_layers)
    }

    pub fn layers(&self, share: &Share) -> Range<usize> {
        match share {
            Share::Layers(layers) => layers.clone(),
            Share::Blocks(stage) => stage.blocks.clone(),
            Share::Tensor { .. } => 0..self.card.n_layers,
        }
    }

    pub fn shard(&self, shares: &[Share], rank: usize) -> Shard {
        let (layers, kind) = match &shares[rank] {
            Share::Layers(layers) => (layers.clone(), ShardKind::Pipeline),
            Share::Blocks(stage) => (stage.blocks.clone(), stage.kind(rank, shares.len())),
            own @ Share::Tensor { .. } => {
                let units = |share: &Share| match *share {
                    Share::Tensor { units, .. } => units,
                    Share::Layers(_) | Share::Blocks(_) => 0,
                };
                let is_uneven = shares.iter().any(|share| share != own);
                let tensor_shares = is_uneven.then(|| shares.iter().map(units).collect());
                (0..self.card.n_layers, ShardKind::Tensor { tensor_shares })
            }
        };
        Shard::new(Arc::clone(&self.card), rank, shares.len(), layers, kind)
    }

    /// The inverse of [`Self::shard`]; unset if the model cannot be cut like that.
    pub fn share_of(&self, shard: &Shard) -> Option<Share> {
        if self.image.is_some() {
            return Stage::of_shard(self, shard).map(Share::Blocks);
        }
        let layers = shard.layers();
        let tensor_shares = match &shard.kind {
            ShardKind::Pipeline => {
                let is_bound = |layer| self.bounds.binary_search(layer).is_ok();
                let is_legal = is_bound(&layers.start) && is_bound(&layers.end);
                return (is_legal && !layers.is_empty()).then_some(Share::Layers(layers));
            }
            ShardKind::Tensor { tensor_shares } if layers == (0..self.card.n_layers) => {
                tensor_shares
            }
            _ => return None,
        };
        let of = self.tensor_units(shard.world_size).filter(|_| shard.world_size > 0)?;
        let units = match tensor_shares {
            Some(shares) => {
                let total: u64 = shares.iter().copied().map(u64::from).sum();
                let is_whole = shares.len() == shard.world_size && total == u64::from(of);
                *shares.get(shard.device_rank).filter(|&&units| is_whole && units > 0)?
            }
            None => {
                let ranks = u32::try_from(shard.world_size).ok()?;
                of.is_multiple_of(ranks).then(|| of / ranks)?
            }
        };
        Some(Share::Tensor { units, of })
    }
}
