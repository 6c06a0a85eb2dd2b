//! Attention in which all heads share one cached vector a token, and the choice of tokens for it.
//!
//! A token's vector is kept in one piece, so any set of tokens is as cheap to read as a run of
//! them. Scores have a lane for each head, so a softmax needs no sum across lanes.

mod attend;
mod choose;
mod pages;
mod tile;

pub use self::attend::LatentAttention;
pub use self::choose::Indexer;
pub use self::pages::{LatentPages, Visible};
