//! Image models: a folder with a subfolder for each component, as diffusers or mflux writes it.
//!
//! [`Pipeline`] reads one, from disk or from what a hub tells of it, and presents either layout
//! under diffusers' names. [`FAMILIES`] has what the files do not say.

mod card;
mod component;
mod costs;
mod family;
mod files;
mod holdings;
mod names;
mod pipeline;
mod plan;
mod scheduler;
mod shapes;
mod text_encoder;
mod transformer;
mod vae;

pub use component::{Component, Layout};
pub use costs::Part;
pub use family::{
    Architecture, Edits, FAMILIES, Family, Guidance, InputSizing, PictureLabels, PromptFormat,
};
pub use files::{Listing, SUBFOLDERS, TOKENIZERS, is_config_file, is_pipeline, is_pipeline_folder};
pub use pipeline::{DiffusionConfig, Pipeline};
pub use plan::{Cfg, Grid, InputPlan, Plan, TokenizedPrompt};
pub use scheduler::{SchedulerConfig, Shift};
pub use text_encoder::{ClipConfig, T5Config, TextEncoderConfig, TowerConfig};
pub use transformer::{BlockKind, TransformerConfig};
pub use vae::{LatentScaling, VaeConfig, VaeKind};
