//! Causal attention through MLX's `scaled_dot_product_attention`, in bounded memory.
//!
//! MLX has fused kernels for some head sizes only; 256 and 512 are not among them. For the rest
//! it holds every score of a call in memory, which for a chunk late in a long prompt is gigabytes.
//!
//! A batch has a mask. Metal's fused kernel takes that and skips what it hides. CUDA's do not take
//! one in a decode step, so there a batch uses [`products`], as 8-bit caches do everywhere.

use std::ops::Range;

use mlx_rs::fast::{self, ScaledDotProductAttentionMask as Mask};
use mlx_rs::{Array, ops};

use super::blocks::{column, in_blocks};
use super::products::{self, size};
use crate::error::Result;
use crate::load::Matrix;
use crate::mlx::ffi::{self, dim, narrow};
use crate::mlx::{Device, Memo};

/// The axes of `[sequences, heads, tokens, head_dim]`.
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

/// Metal's fused kernel for decoding takes this many rows,
const METAL_DECODE_ROWS: usize = 8;
/// and this many queries for each KV head.
const METAL_DECODE_QUERIES: usize = 32;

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
    /// Keeps a mask for the later layers of the step.
    pub(super) bands: Option<&'a Memo<(Option<usize>, bool), Array>>,
}

impl Causal<'_> {
    /// Takes and gives `[1, heads, tokens, head_dim]`.
    pub(super) fn attend(self, queries: &Array, [keys, values]: [&Matrix; 2]) -> Result<Array> {
        let (heads, kv_heads) = (queries.shape()[HEADS] as usize, size(keys, HEADS));
        let (rows, tokens) = (queries.shape()[TOKENS] as usize, size(keys, TOKENS));
        let first = tokens - rows;
        let whole = || self.call(queries, [keys, values], first..tokens);
        if rows == 1 || heads * rows * tokens <= self.max_scores {
            return whole();
        }
        // Building a graph computes nothing, and only MLX knows what it fuses on this device.
        if matches!(keys, Matrix::Dense(_)) && !self.needs_mask(rows, tokens) {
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
            let of_heads = |it| products::narrow(it, HEADS, heads.start / group..heads.end / group);
            let (keys, values) = (of_heads(keys)?, of_heads(values)?);
            let sinks = self.sinks.map(|sinks| narrow(sinks, 0, heads.clone())).transpose()?;
            in_blocks(&queries, TOKENS, block_rows, |queries, rows| {
                let lookahead = self.lookahead.map(|lookahead| &lookahead[rows.clone()]);
                let block = Causal { sinks: sinks.as_ref(), lookahead, bands: None, ..self };
                let positions = first + rows.start..first + rows.end;
                let seen = block.visible(positions.clone());
                let [keys, values] =
                    [&keys, &values].map(|it| products::narrow(it, TOKENS, seen.clone()));
                let positions = positions.start - seen.start..positions.end - seen.start;
                block.call(&queries, [&keys?, &values?], positions)
            })
        })
    }

    /// As [`Self::attend`], where a query sees only its own chunk. The keys begin with a chunk, and
    /// `first` of them come before the queries.
    pub(super) fn attend_in_chunks(
        self,
        queries: &Array,
        kv: [&Matrix; 2],
        first: usize,
        chunk: usize,
    ) -> Result<Array> {
        let (tokens, mut outputs) = (size(kv[0], TOKENS), Vec::new());
        for start in (0..tokens).step_by(chunk) {
            let seen = start..tokens.min(start + chunk);
            let queries = narrow(queries, TOKENS, start.max(first) - first..seen.end - first)?;
            let [keys, values] = kv.map(|it| products::narrow(it, TOKENS, seen.clone()));
            // Like a full window, a chunk may begin inside its buffer.
            let causal = Causal { window: Some(seen.len()), bands: None, ..self };
            outputs.push(causal.attend(&queries, [&keys?, &values?])?);
        }
        Ok(ops::concatenate(&outputs, dim(TOKENS))?)
    }

    /// For a batch, whose `mask` says all about what a query sees.
    pub(super) fn attend_masked(
        self,
        queries: &Array,
        kv: [&Matrix; 2],
        mask: &Array,
    ) -> Result<Array> {
        let [sequences, heads] = [0, HEADS].map(|axis| queries.shape()[axis] as usize);
        let fused_rows = METAL_DECODE_QUERIES * size(kv[0], HEADS) / heads;
        let fitting_rows = self.max_scores / (sequences * heads * size(kv[0], TOKENS));
        let block_rows = fused_rows.min(fitting_rows).clamp(1, METAL_DECODE_ROWS);
        in_blocks(queries, TOKENS, block_rows, |queries, rows| {
            let mask = narrow(mask, TOKENS, rows)?;
            match kv {
                [Matrix::Dense(keys), Matrix::Dense(values)] if self.device != Device::Cuda => {
                    self.fused([&queries, keys, values], Some(Mask::Array(&mask)))
                }
                _ => self.unfused(&queries, kv, Some(&mask)),
            }
        })
    }

    fn fused(&self, [queries, keys, values]: [&Array; 3], mask: Option<Mask>) -> Result<Array> {
        Ok(fast::scaled_dot_product_attention(queries, keys, values, self.scale, mask, self.sinks)?)
    }

    fn unfused(&self, queries: &Array, kv: [&Matrix; 2], mask: Option<&Array>) -> Result<Array> {
        let queries = queries.multiply(Array::from_f32(self.scale).as_dtype(queries.dtype())?)?;
        products::attend(self.device, &queries, kv, mask, self.sinks)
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
    fn call(&self, queries: &Array, kv: [&Matrix; 2], positions: Range<usize>) -> Result<Array> {
        let (rows, tokens) = (positions.len(), size(kv[0], TOKENS));
        let make_band = || self.band(positions, tokens);
        let band = || match self.bands {
            Some(bands) => bands.get((self.window, self.lookahead.is_some()), make_band),
            None => make_band(),
        };
        let [Matrix::Dense(keys), Matrix::Dense(values)] = kv else {
            return self.unfused(queries, kv, (rows > 1).then(band).transpose()?.as_ref());
        };
        let band = self.needs_mask(rows, tokens).then(band).transpose()?;
        let mask = band.as_ref().map(Mask::Array).or((rows > 1).then_some(Mask::Causal));
        self.fused([queries, keys, values], mask)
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
mod tests;
