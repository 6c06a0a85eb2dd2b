//! Image generation and edits, on one rank or several.
//!
//! Rank 0 encodes the prompts, steps the sampler and decodes. Each prediction that the sampler needs
//! is a pass, which goes once round the ring: the ranks that hold its prompt's blocks compute on it,
//! and the rest pass it on. Every rank takes its passes in the order that they come, so the two
//! prompts of CFG, and the patches of a picture, overlap without a schedule.
//!
//! | Module | Job |
//! |---|---|
//! | `leader`, `follower` | Rank 0's service, and the loop of every other rank |
//! | `preprocessor`, `courier` | Before and after, on other threads: reading requests, and writing files |
//! | `rank` | One rank's queue of passes |
//! | `sampler` | The latents, and the passes that are due |
//! | `memory`, `layout` | Whether a picture fits, and which rank does what |

mod courier;
mod follower;
mod layout;
mod leader;
mod memory;
mod preprocessor;
mod rank;
mod sampler;
#[cfg(test)]
mod tests;

pub(crate) use self::follower::{Follower, Input};
pub(crate) use self::leader::Leader;
