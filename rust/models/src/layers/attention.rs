//! Causal attention from projected queries, keys and values: rotation, cache and softmax.

use std::rc::Rc;
use std::sync::Arc;

use exo_kernels::{Cpu, Sequence};
use mlx_rs::Array;

use super::kv::{ArrayKv, PagedKv};
use super::portable_kv::PortableKv;
use super::sdpa::{Causal, score_budget};
use super::{Angles, Heads, Rope};
use crate::cache::{CacheCosts, Segment, StateKey};
use crate::config::Config;
use crate::weights::Weights;
use crate::{Backend, Device, Result, Step, ffi};

/// Tokens that a sliding cache keeps beyond its window, so that it can be cut back by as many.
pub(super) const REWIND: usize = 256;

/// The most tokens that one step adds to a sequence, which a sliding cache holds on top.
pub(super) const LONGEST_CHUNK: usize = 2048;

#[derive(Clone, Copy)]
pub(crate) struct AttentionShape {
    pub(crate) heads: usize,
    pub(crate) kv_heads: usize,
    pub(crate) key_width: usize,
    pub(crate) value_width: usize,
    pub(crate) scale: f32,
    /// How many tokens a query sees, its own included.
    pub(crate) window: Option<usize>,
}

pub(crate) struct Attention {
    shape: AttentionShape,
    rope: Option<Rc<Rope>>,
    cache: Kv,
    device: Device,
    /// Set when keys and values are cached in 8 bits: how many share a scale on MLX's operations.
    compact: Option<usize>,
    /// For either back end.
    sinks: Option<(Array, Arc<[f32]>)>,
    /// Whether the tokens of an image see its later ones too.
    mutual_images: bool,
}

#[derive(Clone)]
pub(super) enum Kv {
    Paged(Arc<Cpu>, StateKey<PagedKv>),
    Arrays(StateKey<ArrayKv>),
}

impl AttentionShape {
    /// With the usual scale, and no window.
    pub(crate) fn new(heads: usize, kv_heads: usize, width: usize) -> Self {
        let scale = (width as f32).sqrt().recip();
        Self { heads, kv_heads, key_width: width, value_width: width, scale, window: None }
    }

    pub(crate) fn from_config(config: Config) -> Result<Self> {
        let heads = config.size("num_attention_heads")?;
        let width =
            config.optional_size("head_dim")?.unwrap_or(config.size("hidden_size")? / heads);
        Ok(Self::new(heads, config.optional_size("num_key_value_heads")?.unwrap_or(heads), width))
    }

    /// With the config's window, if the layer `slides`.
    pub(crate) fn sliding(self, config: Config, slides: bool) -> Result<Self> {
        let window = if slides { config.optional_size("sliding_window")? } else { None };
        Ok(Self { window, ..self })
    }

    /// Causal, with no rotation or sinks.
    pub(super) fn for_kernels(self) -> exo_kernels::Attention<'static> {
        let Self { heads, kv_heads, key_width, value_width, scale, window } = self;
        exo_kernels::Attention {
            heads,
            kv_heads,
            key_width,
            value_width,
            scale,
            window,
            ahead: None,
            sinks: None,
            rotation: None,
        }
    }

    /// The first position that the query at `position` sees.
    fn first_visible(&self, position: usize) -> usize {
        self.window.map_or(0, |window| (position + 1).saturating_sub(window))
    }

    fn first_kept(&self, position: usize) -> usize {
        self.first_visible(position.saturating_sub(REWIND))
    }

    fn costs(&self, value_bits: usize, block: usize) -> CacheCosts {
        let bytes = (self.kv_heads * (self.key_width + self.value_width) * value_bits / 8) as u64;
        match self.window {
            None => CacheCosts { bytes_per_token: bytes, block, ..Default::default() },
            Some(window) => CacheCosts {
                windowed_bytes_per_token: bytes,
                window: window + REWIND + LONGEST_CHUNK + block,
                rewind: Some(REWIND),
                block,
                ..Default::default()
            },
        }
    }
}

impl Attention {
    /// `shape` counts this rank's heads.
    pub(crate) fn new(weights: &Weights, shape: AttentionShape, rope: Option<Rc<Rope>>) -> Self {
        let divides = |group: &usize| {
            shape.key_width.is_multiple_of(*group) && shape.value_width.is_multiple_of(*group)
        };
        let compact = [64, 32].into_iter().find(divides).filter(|_| weights.loader.compact_kv);
        let cache = match weights.backend() {
            Backend::Kernels(cpu) => {
                let bits = if compact.is_some() { 9 } else { 16 };
                Kv::Paged(
                    Arc::clone(cpu),
                    weights.declare_state(&shape.costs(bits, PagedKv::BLOCK)),
                )
            }
            Backend::Mlx { .. } => {
                let wide: usize =
                    if weights.loader.dtype == mlx_rs::Dtype::Float32 { 32 } else { 16 };
                let bits = compact.map_or(wide, |group| 8 + (2 * wide).div_ceil(group));
                Kv::Arrays(weights.declare_state(&shape.costs(bits, ArrayKv::BLOCK)))
            }
        };
        let device = weights.backend().device();
        Self { shape, rope, cache, device, compact, sinks: None, mutual_images: false }
    }

    pub(crate) fn with_mutual_images(self, mutual_images: bool) -> Self {
        Self { mutual_images, ..self }
    }

    /// Lets the cache move to another instance. `keys` are this rank's key heads.
    pub(crate) fn portable(self, weights: &Weights, keys: &Heads) -> Self {
        weights.declare_portable(PortableKv {
            shape: self.shape,
            heads: keys.part.clone(),
            cache: self.cache.clone(),
            compact: self.compact,
            dtype: weights.loader.dtype,
        });
        self
    }

    /// Gives each head a logit that takes part in the softmax but has no value.
    pub(super) fn with_sinks(self, weights: &Weights, sinks: &Array) -> Result<Self> {
        let sinks = Some((weights.like_activations(sinks)?, ffi::to_floats(sinks)?.into()));
        Ok(Self { sinks, ..self })
    }

    /// Takes `[queries, keys, values]`, and returns `[rows, heads * value_width]`.
    pub(crate) fn forward(&self, inputs: [&Array; 3], step: &mut Step) -> Result<Array> {
        self.attend(&inputs, step)
    }

    /// Attends to the keys and values that `forward` has already cached for this step. The
    /// `queries` must depend on its result, which is what makes them be evaluated later.
    pub(crate) fn reread(&self, queries: &Array, step: &mut Step) -> Result<Array> {
        self.attend(&[queries], step)
    }

    fn attend(&self, inputs: &[&Array], step: &mut Step) -> Result<Array> {
        match &self.cache {
            Kv::Paged(cpu, key) => self.with_kernels(Arc::clone(cpu), key, inputs, step),
            Kv::Arrays(key) => {
                let rope = self.rope.as_ref().filter(|rope| rope.needs_table(step));
                let angles = rope.map(|rope| rope.angles(step));
                step.by_sequence(|segment| self.with_mlx(key, inputs, angles.as_ref(), segment))
            }
        }
    }

    fn with_kernels(
        &self,
        cpu: Arc<Cpu>,
        key: &StateKey<PagedKv>,
        inputs: &[&Array],
        step: &mut Step,
    ) -> Result<Array> {
        let sinks = self.sinks.as_ref().map(|(_, values)| Arc::clone(values));
        let shape @ AttentionShape { heads, value_width, window, .. } = self.shape;
        let angles = self.rope.as_ref().map(|rope| rope.angles(step));
        let ahead: Option<Vec<_>> = (self.mutual_images && step.has_images())
            .then(|| step.segments.iter().flat_map(Segment::ahead).collect());
        let caches = step
            .segments
            .iter_mut()
            .map(|segment| (segment.rows.clone(), Arc::clone(&segment.state(key).0)));
        let caches: Vec<_> = caches.collect();
        if self.compact.is_some() {
            caches.iter().for_each(|(_, pages)| pages.lock().make_compact());
        }
        ffi::single_kernel(inputs, [step.rows(), heads * value_width], move |inputs, output| {
            let attention = exo_kernels::Attention {
                ahead: ahead.as_deref(),
                sinks: sinks.as_deref(),
                rotation: angles.as_ref().map(Angles::for_kernels),
                ..shape.for_kernels()
            };
            let mut locked: Vec<_> =
                caches.iter().map(|(rows, pages)| (rows.clone(), pages.lock())).collect();
            let mut sequences: Vec<_> = locked
                .iter_mut()
                .map(|(rows, pages)| Sequence { rows: rows.clone(), pages })
                .collect();
            if let [_, keys, values] = inputs {
                for Sequence { pages, .. } in sequences.iter_mut().filter(|_| window.is_some()) {
                    pages.forget_before(shape.first_kept(pages.tokens()));
                }
                cpu.append(&attention, keys, values, &mut sequences);
            }
            cpu.attend(&attention, inputs[0], &sequences, output);
        })
    }

    /// One sequence at a time, so that nothing is padded and each keeps a cache of its own.
    fn with_mlx(
        &self,
        key: &StateKey<ArrayKv>,
        inputs: &[&Array],
        angles: Option<&Angles>,
        segment: &mut Segment,
    ) -> Result<Array> {
        let AttentionShape { heads, kv_heads, scale, window, .. } = self.shape;
        let (position, count) = (segment.position, segment.rows.len());
        let by_head = |input: &Array, heads: usize| -> Result<Array> {
            let rows = ffi::narrow(input, 0, segment.rows.clone())?;
            // One token needs no transposition, which spares a decode step four nodes a layer.
            if count == 1 {
                return Ok(rows.reshape(&[1, ffi::dim(heads), 1, -1])?);
            }
            Ok(rows.reshape(&[1, ffi::dim(count), ffi::dim(heads), -1])?.swap_axes(1, 2)?)
        };
        let has_images = !segment.layout.spans.is_empty();
        let rotate = |heads: Array| match (&self.rope, angles.filter(|_| has_images)) {
            (_, Some(angles)) => angles.apply(&heads, segment.rows.start),
            (Some(rope), None) => rope.apply(&heads, rope.coordinates(segment, position)[0]),
            (None, None) => Ok(heads),
        };
        let queries = rotate(by_head(inputs[0], heads)?)?;
        let new = match inputs {
            [_, keys, values] => {
                Some([rotate(by_head(keys, kv_heads)?)?, by_head(values, kv_heads)?])
            }
            _ => None,
        };
        let first = self.shape.first_visible(position);
        let (cache, kept) = (segment.state(key), self.shape.first_kept(position));
        let [keys, values] = match (new, self.compact) {
            (Some(new), Some(group)) => cache.append_compact(new, group, first, kept)?,
            (Some(new), None) => cache.append(new, first, kept)?,
            (None, Some(group)) => cache.visible_compact(group, first)?,
            (None, None) => cache.visible(first)?,
        };

        let ahead: Option<Vec<_>> =
            (self.mutual_images && has_images).then(|| segment.ahead().collect());
        let causal = Causal {
            device: self.device,
            scale,
            window,
            sinks: self.sinks.as_ref().map(|(array, _)| array),
            ahead: ahead.as_deref(),
            max_scores: score_budget(&queries),
        };
        let output = causal.attend(&queries, &keys, &values)?;
        let output = if count == 1 { output } else { output.swap_axes(1, 2)? };
        Ok(output.reshape(&[ffi::dim(count), -1])?)
    }
}
