//! A batch's recurrence on arrays: in MLX's own operations, or in our Metal kernels.

mod arrays;
mod metal;
mod padding;
pub(super) mod plain;
mod stack;
#[cfg(test)]
mod tests;

pub(super) use arrays::{ArrayParams, StateArrays, Tokens, split_unsettled};
pub(super) use metal::MetalRecurrence;
pub(super) use stack::{StackedState, Stacks};
