//! Which ranks compute each prompt.

use std::ops::Range;

use crate::error::{Error, Result};
use crate::protocol::diffusion::Room;
use crate::ring::Ring;

#[derive(Clone, Copy, Debug)]
pub(super) struct Layout {
    pub(super) world_size: usize,
    /// Whether each prompt has a pipeline of its own.
    pub(super) has_halves: bool,
}

impl Layout {
    pub(super) fn of(ring: Option<&Ring>) -> Result<Self> {
        let Some(&Ring { world_size, has_halves, is_tensor_parallel, .. }) = ring else {
            return Ok(Self { world_size: 1, has_halves: false });
        };
        if is_tensor_parallel {
            return Err(refusal("an image model is split by blocks, and not by tensors".into()));
        }
        if has_halves && !world_size.is_multiple_of(2) {
            return Err(refusal(format!("{world_size} ranks do not make two halves")));
        }
        Ok(Self { world_size, has_halves })
    }

    /// Of each pipeline.
    pub(super) fn stages(self) -> usize {
        if self.has_halves { self.world_size / 2 } else { self.world_size }
    }

    pub(super) fn ranks_of(self, prompt: usize) -> Range<usize> {
        let first = if self.has_halves { prompt * self.stages() } else { 0 };
        first..first + self.stages()
    }

    /// Each pipeline must hold every block once, in order. `rooms` are by rank.
    pub(super) fn check(self, rooms: &[Room], num_blocks: usize) -> Result<()> {
        for pipeline in rooms.chunks(self.stages()) {
            let follow = |end, room: &Room| (room.blocks.start == end).then_some(room.blocks.end);
            if pipeline.iter().try_fold(0, follow) != Some(num_blocks) {
                let held: Vec<_> = pipeline.iter().map(|room| &room.blocks).collect();
                return Err(refusal(format!("it has {num_blocks} blocks, and its ranks {held:?}")));
            }
        }
        Ok(())
    }
}

fn refusal(reason: String) -> Error {
    exo_models::Error::Split(reason).into()
}
