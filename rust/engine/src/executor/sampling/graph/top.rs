//! The largest values of each row, without sorting the row.
//!
//! On a GPU, MLX's `topk` and `partition` sort everything. But the `count` largest values lie in
//! the `count` blocks with the largest maxima, which leaves two sorts of a few thousand values.

use exo_models::ffi::{dims, narrow};
use mlx_rs::{Array, ops};

use super::{shape, vector};
use crate::error::Result;

/// It divides nearly every vocabulary, so rows seldom need padding.
const BLOCK: usize = 64;

/// `[rows, count]`, in ascending order.
pub(super) fn largest(values: &Array, count: usize) -> Result<Array> {
    let candidates = match Blocks::choose(values, count)? {
        Some(blocks) => blocks.values()?,
        None => values.clone(),
    };
    let [_, width] = shape(&candidates);
    Ok(narrow(&ops::sort_axis(candidates, 1)?, 1, width - count..width)?)
}

/// The tokens and their values, each `[rows, count]`, in descending order. Of equal values the
/// lowest token comes first, since MLX's sorts are stable.
pub(super) fn likeliest(values: &Array, count: usize) -> Result<(Array, Array)> {
    let Some(mut blocks) = Blocks::choose(values, count)? else {
        let tokens = first_descending(values, count)?.contiguous()?;
        let values = values.take_along_axis(&tokens, 1)?;
        return Ok((tokens, values));
    };
    blocks.chosen = ops::sort_axis(&blocks.chosen, 1)?;
    let candidates = blocks.values()?;
    let places = first_descending(&candidates, count)?;
    Ok((blocks.tokens()?.take_along_axis(&places, 1)?, candidates.take_along_axis(&places, 1)?))
}

fn first_descending(values: &Array, count: usize) -> Result<Array> {
    Ok(narrow(&ops::argsort_axis(values.negative()?, 1)?, 1, 0..count)?)
}

struct Blocks {
    /// `[rows, num_blocks, BLOCK]`.
    all: Array,
    /// `[rows, count]`: the numbers of those with the largest maxima.
    chosen: Array,
}

impl Blocks {
    /// `None` if `count` blocks would be most of a row.
    fn choose(values: &Array, count: usize) -> Result<Option<Self>> {
        let [rows, width] = shape(values);
        let num_blocks = width.div_ceil(BLOCK);
        if 2 * count > num_blocks {
            return Ok(None);
        }
        let mut padded = values.clone();
        if width < num_blocks * BLOCK {
            let padding = dims([rows, num_blocks * BLOCK - width]);
            let padding = ops::broadcast_to(Array::from_f32(f32::NEG_INFINITY), &padding)?;
            padded = ops::concatenate(&[values, &padding], 1)?;
        }
        let all = padded.reshape(&dims([rows, num_blocks, BLOCK]))?;
        let chosen = first_descending(&all.max_axis(2, false)?, count)?;
        Ok(Some(Self { all, chosen }))
    }

    /// `[rows, count * BLOCK]`.
    fn values(&self) -> Result<Array> {
        Ok(self.all.take_along_axis(self.chosen.expand_dims(2)?, 1)?.flatten(1, 2)?)
    }

    /// Of each of [`Self::values`].
    fn tokens(&self) -> Result<Array> {
        let firsts = self.chosen.expand_dims(2)?.multiply(vector(&[BLOCK as u32]))?;
        Ok(firsts.add(vector(&Vec::from_iter(0..BLOCK as u32)))?.flatten(1, 2)?)
    }
}
