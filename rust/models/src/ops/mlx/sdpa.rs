//! Causal attention through MLX's `scaled_dot_product_attention`, in bounded memory.
//!
//! MLX has fused kernels for some head sizes only; 256 and 512 are not among them. For the rest
//! it holds every score of a call in memory, which for a chunk late in a long prompt is gigabytes.

use std::ops::Range;

use mlx_rs::fast::{self, ScaledDotProductAttentionMask as Mask};
use mlx_rs::{Array, ops};

use super::blocks::{column, in_blocks};
use crate::error::Result;
use crate::mlx::Device;
use crate::mlx::ffi::{self, dim, narrow};

/// The axes of `[1, heads, tokens, head_dim]`.
const HEADS: usize = 1;
const TOKENS: usize = 2;

/// A block's scores may be this many times the step's queries. The scratch that a step reserves is
/// a multiple of its hidden states too, so the two stay in proportion.
const SCORES_PER_QUERY_VALUE: usize = 2;
/// Smaller blocks would save no memory worth their launches.
const FEWEST_SCORES: usize = 1 << 21;

/// From this many keys on, MLX on CUDA gives an unmasked query to cuDNN with the whole buffer that
/// the keys are a view of, and takes the view to begin where that buffer does.
const CUDNN_DECODE_KEYS: usize = 256;

/// How many scores one call may hold, in a step with these queries.
pub(super) fn score_budget(queries: &Array) -> usize {
    (SCORES_PER_QUERY_VALUE * queries.size()).max(FEWEST_SCORES)
}

/// The queries are those of the last tokens among the keys.
#[derive(Clone, Copy)]
pub(super) struct Causal<'a> {
    pub(super) device: Device,
    pub(super) scale: f32,
    /// How many tokens a query sees, its own included.
    pub(super) window: Option<usize>,
    /// One logit for each head.
    pub(super) sinks: Option<&'a Array>,
    /// For each query, how many later keys it sees too.
    pub(super) lookahead: Option<&'a [usize]>,
    pub(super) max_scores: usize,
}

impl Causal<'_> {
    /// Takes and gives `[1, heads, tokens, head_dim]`.
    pub(super) fn attend(self, queries: &Array, keys: &Array, values: &Array) -> Result<Array> {
        let size = |array: &Array, axis: usize| array.shape()[axis] as usize;
        let (heads, kv_heads) = (size(queries, HEADS), size(keys, HEADS));
        let (rows, tokens) = (size(queries, TOKENS), size(keys, TOKENS));
        let first = tokens - rows;
        let whole = || self.call([queries, keys, values], first..tokens);
        if rows == 1 || heads * rows * tokens <= self.max_scores {
            return whole();
        }
        // Building a graph computes nothing, and only MLX knows what it fuses on this device.
        if !self.needs_mask(rows, tokens) {
            let output = whole()?;
            if ffi::is_fused_attention(&output) {
                return Ok(output);
            }
        }
        // Heads are divided before rows, since a product with few rows is slow.
        let group = heads / kv_heads;
        let block_rows = (self.max_scores / (group * tokens)).clamp(1, rows);
        let block_heads = group * (self.max_scores / (group * rows * tokens)).max(1);
        in_blocks(queries, HEADS, block_heads, |queries, heads| {
            let of_heads = |array| narrow(array, HEADS, heads.start / group..heads.end / group);
            let (keys, values) = (of_heads(keys)?, of_heads(values)?);
            let sinks = self.sinks.map(|sinks| narrow(sinks, 0, heads.clone())).transpose()?;
            in_blocks(&queries, TOKENS, block_rows, |queries, rows| {
                let lookahead = self.lookahead.map(|lookahead| &lookahead[rows.clone()]);
                let block = Causal { sinks: sinks.as_ref(), lookahead, ..self };
                let positions = first + rows.start..first + rows.end;
                let seen = block.visible(positions.clone());
                let [keys, values] = [&keys, &values].map(|it| narrow(it, TOKENS, seen.clone()));
                let positions = positions.start - seen.start..positions.end - seen.start;
                block.call([&queries, &keys?, &values?], positions)
            })
        })
    }

    /// The keys that any of the queries at `positions` sees.
    fn visible(&self, positions: Range<usize>) -> Range<usize> {
        let start = self.window.map_or(0, |window| (positions.start + 1).saturating_sub(window));
        let reaches = positions.clone().zip(self.lookahead.unwrap_or_default());
        start
            ..reaches
                .map(|(position, lookahead)| position + lookahead + 1)
                .fold(positions.end, usize::max)
    }

    /// Whether MLX's own causal mask would not do, for this many queries and keys.
    fn needs_mask(&self, rows: usize, tokens: usize) -> bool {
        let Some(window) = self.window else { return self.lookahead.is_some() };
        // A full window may be a view that begins inside its buffer.
        let misleads_cudnn = self.device == Device::Cuda
            && rows == 1
            && tokens >= window
            && tokens >= CUDNN_DECODE_KEYS;
        self.lookahead.is_some() || tokens > window || misleads_cudnn
    }

    /// `positions` are those of the queries among the keys.
    fn call(&self, [queries, keys, values]: [&Array; 3], positions: Range<usize>) -> Result<Array> {
        let (rows, tokens) = (positions.len(), keys.shape()[TOKENS] as usize);
        let band =
            self.needs_mask(rows, tokens).then(|| self.band(positions, tokens)).transpose()?;
        let mask = band.as_ref().map(Mask::Array).or((rows > 1).then_some(Mask::Causal));
        Ok(fast::scaled_dot_product_attention(queries, keys, values, self.scale, mask, self.sinks)?)
    }

    /// `[rows, tokens]`: whether each query sees each key.
    fn band(&self, positions: Range<usize>, tokens: usize) -> Result<Array> {
        let range =
            |range: Range<usize>| ops::arange::<_, i32>(dim(range.start), dim(range.end), None);
        let distance = range(positions)?.expand_dims(1)?.subtract(range(0..tokens)?)?;
        let nearest = match self.lookahead {
            Some(lookahead) => column(lookahead.iter().copied()).negative()?,
            None => Array::from_int(0),
        };
        let window = Array::from_int(dim(self.window.unwrap_or(tokens)));
        Ok(distance.ge(nearest)?.logical_and(distance.lt(window)?)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::mlx::shaders::Noise;
    use crate::mlx::shaders::emulator::start;

    const PLAIN: Causal = Causal {
        device: Device::Cpu,
        scale: 0.5,
        window: None,
        sinks: None,
        lookahead: None,
        max_scores: usize::MAX,
    };

    #[test]
    fn blocks_of_any_size_give_what_one_call_does() {
        let _turn = start();
        let mut noise = Noise::default();
        let mut heads = |heads, tokens| {
            noise.array([heads, tokens * 8]).reshape(&ffi::dims([1, heads, tokens, 8])).unwrap()
        };
        let (queries, keys, values) = (heads(6, 11), heads(3, 20), heads(3, 20));
        let sinks = Array::from_slice(&[0.0f32, 1.0, 2.0, 3.0, -1.0, 0.5], &[6]);
        let lookahead = [0, 0, 4, 3, 2, 1, 0, 0, 2, 1, 0];
        for whole in [
            PLAIN,
            Causal { window: Some(5), sinks: Some(&sinks), ..PLAIN },
            Causal { window: Some(14), ..PLAIN },
            Causal { lookahead: Some(&lookahead), ..PLAIN },
            Causal { lookahead: Some(&lookahead), window: Some(5), ..PLAIN },
        ] {
            let run = |causal: Causal| {
                ffi::to_floats(&causal.attend(&queries, &keys, &values).unwrap()).unwrap()
            };
            let expected = run(whole);
            for max_scores in [1, 80, 130, 440, 900] {
                let found = run(Causal { max_scores, ..whole });
                assert_eq!(found.len(), expected.len());
                let errors = found.iter().zip(&expected).map(|(a, b)| (a - b).abs());
                // Some GPUs multiply float32 matrices with a 10-bit mantissa.
                let limit = if ffi::metal::is_available() { 1e-2 } else { 1e-5 };
                assert!(errors.fold(0.0, f32::max) < limit, "{:?} {max_scores}", whole.window);
            }
        }
    }

    #[test]
    fn on_cuda_a_lone_query_has_a_mask_or_keys_that_begin_their_buffer() {
        for window in [CUDNN_DECODE_KEYS, 512] {
            let on = |device| Causal { device, window: Some(window), ..PLAIN };
            for position in 0..3 * window {
                let seen = on(Device::Cuda).visible(position..position + 1);
                assert!(seen.start == 0 || on(Device::Cuda).needs_mask(1, seen.len()));
                assert!(!on(Device::Metal).needs_mask(1, seen.len()));
            }
        }
    }
}
