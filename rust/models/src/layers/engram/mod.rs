//! Engram: adds to the residual streams what a table has for the n-grams that end at each token.
//!
//! The table is far too large to load, so a step hashes its tokens on the host and reads its rows
//! from the disk while its graph is built. Every tensor rank does all of that.

mod hash;
mod history;

use exo_checkpoint::EngramConfig;
use mlx_rs::{Array, Dtype, fast, ops};

use self::hash::NgramHashes;
use self::history::History;
use super::linear::Linear;
use super::weights::Weights;
use crate::cache::Step;
use crate::error::Result;
use crate::load::{DiskTable, TokenClasses};
use crate::mlx::ffi::{self, dim, dims, narrow};
use crate::ops::HyperShape;

/// A smaller match counts as this, under the square root.
const LEAST_MATCH: f32 = 1e-6;

pub(crate) struct Engram {
    shape: HyperShape,
    classes: TokenClasses,
    history: History,
    hashes: NgramHashes,
    embed: DiskTable,
    /// Onto a key for each stream, and then one value for all.
    wkv: Linear,
    /// `[streams, hidden_size]`: those of both norms, and the scale of the product.
    match_weights: Array,
}

impl Engram {
    pub(crate) fn load(
        weights: &Weights,
        shape: HyperShape,
        config: &EngramConfig,
        classes: TokenClasses,
    ) -> Result<Self> {
        let HyperShape { streams, hidden_size, .. } = shape;
        let read = |name| -> Result<Array> {
            Ok(weights.floats(name, &[streams, hidden_size], None)?.as_dtype(Dtype::Float32)?)
        };
        let scale = Array::from_f32((hidden_size as f32).sqrt().recip());
        let match_weights = read("q_weight")?.multiply(read("k_weight")?)?.multiply(scale)?;
        ffi::evaluate([&match_weights])?;
        let wkv_shape = [(streams + 1) * hidden_size, config.num_hashes() * config.head_dim];
        let padding = classes.of(config.pad_token_id as u32);
        Ok(Self {
            shape,
            classes,
            history: History::declare(weights, config.max_ngram_size, padding),
            hashes: NgramHashes::new(config),
            embed: DiskTable::open(&weights.at("embed"), [config.num_embeddings, config.head_dim])?,
            wkv: Linear::replicated(&weights.at("wkv"), wkv_shape)?,
            match_weights,
        })
    }

    /// Takes and gives `[rows, streams * hidden_size]`. It evaluates the step's tokens.
    pub(crate) fn forward(&self, streams: &Array, step: &mut Step) -> Result<Array> {
        let HyperShape { streams: count, hidden_size, epsilon, .. } = self.shape;
        let rows = step.rows();
        let embedded = self.embed.read(&self.table_rows(step)?)?.reshape(&[dim(rows), -1])?;
        let projected = self.wkv.forward(&embedded)?.as_dtype(Dtype::Float32)?;
        let projected = projected.reshape(&dims([rows, count + 1, hidden_size]))?;
        let (keys, value) =
            (narrow(&projected, 1, 0..count)?, narrow(&projected, 1, count..count + 1)?);
        let wide = streams.as_dtype(Dtype::Float32)?.reshape(&dims([rows, count, hidden_size]))?;

        let normed = |array: &Array| fast::rms_norm(array, None, epsilon);
        let products = normed(&wide)?.multiply(normed(&keys)?)?.multiply(&self.match_weights)?;
        let matches = products.sum_axis(2, true)?;
        let roots = ops::maximum(matches.abs()?, Array::from_f32(LEAST_MATCH))?.sqrt()?;
        let gates = ops::sigmoid(ops::sign(&matches)?.multiply(roots)?)?;
        let next = wide.add(gates.multiply(value)?)?;
        Ok(next.reshape(streams.shape())?.as_dtype(streams.dtype())?)
    }

    /// For each of the step's rows, one for each hash.
    fn table_rows(&self, step: &mut Step) -> Result<Vec<usize>> {
        let classes: Vec<u32> = ffi::with_bytes(&step.tokens, |bytes| {
            let tokens = bytes.as_chunks().0.iter();
            tokens.map(|&token| self.classes.of(u32::from_ne_bytes(token))).collect()
        })?;
        let mut rows = Vec::new();
        for segment in &mut step.segments {
            let own = &classes[segment.rows.clone()];
            let text = self.history.extend(segment, own)?;
            self.hashes.push_rows(&text, &mut rows);
        }
        Ok(rows)
    }
}
