//! Image models: text encoders, a transformer and a VAE, each of which loads alone.
//!
//! Arrays are `[tokens, width]`, with no batch axis. In every family a token of latents is a 2x2
//! cell, whose value `4 * channel + 2 * dy + dx` is that channel at that place, and a picture's
//! tokens go row by row.

mod loading;
mod text_encoder;
#[cfg(test)]
mod tiny;
mod transformer;
mod vae;

use std::ops::Range;

pub use exo_checkpoint::diffusion::Grid;
use mlx_rs::Array;

pub use self::text_encoder::{TextEncoder, TextEncoding, TowerProcessor, TowerView};
pub use self::transformer::{KeptKv, Positions, StepInputs, Transformer};
pub use self::vae::{Vae, VaeDecoding, VaeEncoding};

/// What the transformer knows of a prompt.
#[derive(Clone)]
pub struct Conditioning {
    /// `[text tokens, text_width]`.
    pub text: Array,
    /// `[1, pooled_width]`, for FLUX.1.
    pub pooled: Option<Array>,
}

/// Where one prompt's tokens are. Every rank works out their positions from this.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Geometry {
    /// The rows of [`Conditioning::text`].
    pub text_tokens: usize,
    pub grid: Grid,
    /// Of an edit's inputs, whose tokens follow the picture's.
    pub input_grids: Vec<Grid>,
}

impl Geometry {
    pub fn input_tokens(&self) -> usize {
        self.input_grids.iter().map(|grid| grid.tokens()).sum()
    }

    /// Of text, picture and inputs together.
    pub fn tokens(&self) -> usize {
        self.text_tokens + self.grid.tokens() + self.input_tokens()
    }
}

/// The tokens that go through the blocks together. The text's always do.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Patch {
    /// The picture's, and any input's.
    Whole,
    /// These of the picture's own.
    Tokens(Range<usize>),
}

/// What goes from block to block, and from rank to rank. Only the transformer knows what each is.
#[derive(Clone)]
pub struct States {
    pub arrays: Vec<Array>,
}
