//! Finds tensors in a checkpoint, checks them, and reads this rank's part of each.

mod disk_table;
mod expert_layout;
mod foreign;
mod low_rank;
mod matrix;
mod merged;
mod stored;
mod tensors;
mod token_classes;
mod transposed;
mod unread;

pub(crate) use disk_table::DiskTable;
pub(crate) use expert_layout::{ExpertsShard, find_experts};
pub(crate) use low_rank::{LowRank, StoredUpdate};
pub(crate) use matrix::{
    FUSED_MLP_NAMES, LinearWeights, MLP_NAMES, Matrix, MlpParts, NESTED_MODES,
};
pub(crate) use merged::check_merged;
pub(crate) use stored::{LinearShard, StoredMatrix};
pub(crate) use tensors::{Loader, Slice, Tensors, float_type};
pub(crate) use token_classes::TokenClasses;
