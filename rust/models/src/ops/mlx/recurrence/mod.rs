//! One sequence's recurrence on arrays: in MLX's own operations, or in our Metal kernels.

mod arrays;
mod metal;
pub(super) mod plain;
#[cfg(test)]
mod tests;

pub(super) use arrays::{ArrayParams, StateArrays};
pub(super) use metal::MetalRecurrence;
