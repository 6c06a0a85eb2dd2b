//! What the ranks of an image model say to each other. As ever, each speaks only to the next.

use std::ops::Range;
use std::time::Duration;

use exo_models::diffusion::{Geometry, Grid, Patch};
use serde::{Deserialize, Serialize};

use super::message::{Activations, StepTiming};

#[derive(Serialize, Deserialize)]
pub(crate) enum Message {
    /// Goes round once, and each rank adds its own when it has loaded.
    Rooms(Vec<Room>),
    /// The warm-up is over.
    Ready,
    /// Passes of this picture follow. As far as the first stage of a second half, the payload is
    /// the negative prompt's conditions.
    Open { picture: PictureSpec, conditions: Vec<Activations> },
    /// Goes round once. Each rank computes on the payload, or else passes it on.
    Pass { trip: Trip, arrays: Vec<Activations> },
    /// The picture is denoised or cancelled. Its passes and kept keys are dropped.
    Close,
    /// From a follower that is starting a block, on to rank 0, whose wait is then no hang.
    Working { expected: Duration },
    /// From a follower whose budget has changed, on to rank 0.
    Resize { rank: usize, budget: u64 },
    /// The answer, as far as that rank. A picture that no longer fits has been closed.
    Resized { rank: usize },
}

/// What a rank holds, and the memory that it may use.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Room {
    pub(crate) blocks: Range<usize>,
    /// Covers the weights too.
    pub(crate) budget: u64,
    pub(crate) weight_bytes: u64,
    /// The size of an activation.
    pub(crate) value_bytes: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct PictureSpec {
    pub(crate) extent: Extent,
    pub(crate) embedded_guidance: Option<f32>,
    /// By rank, what the picture leaves of the budget.
    pub(crate) spare_bytes: Vec<u64>,
}

/// How many tokens a picture involves. Grids are rows and columns.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Extent {
    /// Of the prompt, and with CFG of the negative one.
    pub(crate) text_tokens: Vec<usize>,
    pub(crate) grid: [usize; 2],
    pub(crate) input_grids: Vec<[usize; 2]>,
}

impl Extent {
    /// One for each prompt.
    pub(crate) fn geometries(&self) -> impl Iterator<Item = Geometry> {
        let grid = |&[rows, columns]: &[usize; 2]| Grid { rows, columns };
        self.text_tokens.iter().map(move |&text_tokens| Geometry {
            text_tokens,
            grid: grid(&self.grid),
            input_grids: self.input_grids.iter().map(grid).collect(),
        })
    }

    /// Of the longer prompt, the picture and the inputs together.
    pub(crate) fn tokens(&self) -> usize {
        self.geometries().map(|geometry| geometry.tokens()).max().unwrap_or(0)
    }
}

/// One prediction of the transformer: for one step, one prompt and one patch.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Pass {
    pub(crate) step: u32,
    pub(crate) sigma: f32,
    /// 1 for the negative prompt.
    pub(crate) prompt: usize,
    /// Unset for the whole picture.
    pub(crate) tokens: Option<Range<usize>>,
    /// Whether its blocks keep their keys and values.
    pub(crate) keeps: bool,
}

impl Pass {
    pub(crate) fn patch(&self) -> Patch {
        self.tokens.clone().map_or(Patch::Whole, Patch::Tokens)
    }
}

/// A pass on its way round the ring.
#[derive(Serialize, Deserialize)]
pub(crate) struct Trip {
    /// Tells rank 0 a late prediction for a cancelled picture from one that it waits for.
    pub(crate) picture: u64,
    pub(crate) pass: Pass,
    pub(crate) cargo: Cargo,
    /// Of the ranks so far.
    pub(crate) timings: Vec<StepTiming>,
}

/// What a pass's arrays are by now.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Cargo {
    Latents,
    States,
    Velocity,
}
