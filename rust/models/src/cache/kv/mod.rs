//! What attention keeps of earlier tokens on MLX's operations: for each layer, lists with a row
//! for each token.
//!
//! A sequence that runs alone has buffers of its own. Sequences that decode together are the rows
//! of a [`batch`](sequence::Batch), whose buffers one operation writes in place and one reads.
//! Joining or leaving copies the batch, so the [`Batcher`] does that seldom. A step sees both
//! kinds as [`Group`]s.

mod batch_list;
mod batcher;
mod group;
mod grouping;
mod list;
mod rebuild;
mod rows;
mod sequence;
mod shape;
#[cfg(test)]
mod tests;

use mlx_rs::Array;

pub(crate) use self::batcher::{Batcher, ListKey};
pub(crate) use self::group::{Group, Keys, SharedPool, SharedTopK};
pub(super) use self::grouping::Groups;
pub(crate) use self::list::ArrayKv;
pub(crate) use self::rows::Rows;
pub(crate) use self::shape::ListShape;
use crate::mlx::ffi;

/// The axis of tokens in `[sequences, heads, tokens, width]`.
const TOKENS: usize = 2;

/// A sequence with more rows than this in a step is being prefilled, and runs alone.
const MAX_BATCHED_ROWS: usize = 16;

/// `[count]` of `i32`.
pub(crate) fn index_array(values: impl IntoIterator<Item = usize>) -> Array {
    let values: Vec<_> = values.into_iter().map(ffi::dim).collect();
    Array::from_slice(&values, &[ffi::dim(values.len())])
}
