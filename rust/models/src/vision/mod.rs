//! Vision towers, with one file for each family, and how their features enter a language model.

mod costs;
mod gemma4;
mod idefics3;
pub(crate) mod image_embeddings;
mod kimi;
mod model;
mod positions;
mod qwen;
mod tower;
mod vit;

pub use costs::EncodingCosts;
pub(crate) use model::TowerSource;
pub(crate) use positions::{Axis, PairLayout, VisionRope};
pub use tower::{Encoding, Tower};
pub(crate) use vit::MlpProjector;
