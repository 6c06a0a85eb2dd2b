//! Whether a picture fits every rank's memory, with kept keys and values or only without.

use exo_checkpoint::diffusion::Plan;
use exo_checkpoint::diffusion::{Pipeline, TextEncoderConfig, TransformerConfig, VaeConfig};
use exo_net::link::MAX_LINK_MESSAGE_BYTES;
use exo_types::generation::{ErrorKind, GenerationError};

use super::layout::Layout;
use crate::error::Result;
use crate::protocol::diffusion::{Extent, Room};

/// Of a message, for what is not the tokens' states.
const MESSAGE_MARGIN_BYTES: u64 = 16 << 20;
/// One that has arrived, and one that is being sent.
const STATES_IN_TRANSIT: u64 = 2;

pub(super) struct Memory {
    layout: Layout,
    /// By rank.
    rooms: Vec<Room>,
    pub(super) transformer: TransformerConfig,
    text_encoder: TextEncoderConfig,
    vae: VaeConfig,
}

/// How a picture will be made.
pub(super) struct Grant {
    /// Whether the steps after the synchronous ones are patched.
    pub(super) is_patched: bool,
    /// By rank.
    pub(super) spare_bytes: Vec<u64>,
}

impl Memory {
    pub(super) fn new(pipeline: &Pipeline, layout: Layout, rooms: Vec<Room>) -> Result<Self> {
        let transformer = pipeline.config.transformer.clone();
        layout.check(&rooms, transformer.num_blocks())?;
        let text_encoder = pipeline.text_encoder().map_err(exo_models::Error::from)?.clone();
        let vae = pipeline.vae().map_err(exo_models::Error::from)?.clone();
        Ok(Self { layout, rooms, transformer, text_encoder, vae })
    }

    pub(super) fn budget(&self, rank: usize) -> u64 {
        self.rooms[rank].budget
    }

    pub(super) fn set_budget(&mut self, rank: usize, budget: u64) {
        self.rooms[rank].budget = budget;
    }

    /// Patches save time and cost memory, so a picture that has no room for them is made exactly.
    pub(super) fn grant(&self, plan: &Plan, extent: &Extent) -> Result<Grant, GenerationError> {
        self.check_messages(extent)?;
        let may_patch = self.layout.stages() > 1 && plan.sync_steps < plan.steps;
        if may_patch && let Ok(spare_bytes) = self.spare_bytes(plan, extent, true) {
            return Ok(Grant { is_patched: true, spare_bytes });
        }
        Ok(Grant { is_patched: false, spare_bytes: self.spare_bytes(plan, extent, false)? })
    }

    fn check_messages(&self, extent: &Extent) -> Result<(), GenerationError> {
        let value_bytes = self.rooms.iter().map(|room| room.value_bytes).max().unwrap_or(0);
        let tokens = extent.tokens();
        let bytes = value_bytes * self.transformer.state_values(tokens) + MESSAGE_MARGIN_BYTES;
        if self.layout.world_size > 1 && bytes > MAX_LINK_MESSAGE_BYTES as u64 {
            let message = format!(
                "the prompt, the images and the picture make {tokens} tokens, whose states are too \
                 large to send between nodes; shorten the prompt, or ask for a smaller size"
            );
            return Err(GenerationError::invalid("size", message));
        }
        Ok(())
    }

    fn spare_bytes(
        &self,
        plan: &Plan,
        extent: &Extent,
        is_patched: bool,
    ) -> Result<Vec<u64>, GenerationError> {
        let ranks = 0..self.rooms.len();
        ranks.map(|rank| self.spare_bytes_of(rank, plan, extent, is_patched)).collect()
    }

    pub(super) fn spare_bytes_of(
        &self,
        rank: usize,
        plan: &Plan,
        extent: &Extent,
        is_patched: bool,
    ) -> Result<u64, GenerationError> {
        let room = &self.rooms[rank];
        let scratch = room.value_bytes * self.peak_values(rank, plan, extent, is_patched);
        let needed = room.weight_bytes + scratch;
        room.budget.checked_sub(needed).ok_or_else(|| {
            let (needed, budget) = (needed.div_ceil(1_000_000), room.budget / 1_000_000);
            let message = format!(
                "not enough memory: a picture of {} needs {needed} MB on rank {rank}, which may \
                 use {budget} MB; stop another model or program on its node, or ask for a smaller \
                 size",
                plan.size
            );
            GenerationError::new(ErrorKind::Unavailable, message)
        })
    }

    /// The most activations that are alive at once on `rank`.
    fn peak_values(&self, rank: usize, plan: &Plan, extent: &Extent, is_patched: bool) -> u64 {
        let (mut block, mut kept) = (0, 0);
        for (prompt, geometry) in extent.geometries().enumerate() {
            if self.layout.ranks_of(prompt).contains(&rank) {
                block = block.max(self.transformer.scratch_values(geometry.tokens()));
                if is_patched {
                    let tokens = geometry.tokens() - geometry.text_tokens;
                    let blocks = self.rooms[rank].blocks.len() as u64;
                    kept += blocks * self.transformer.kept_kv_values(tokens);
                }
            }
        }
        if self.layout.world_size > 1 {
            block += STATES_IN_TRANSIT * self.transformer.state_values(extent.tokens());
        }
        if rank > 0 {
            return kept + block;
        }
        let texts = extent.text_tokens.iter().map(|&it| self.text_encoder.scratch_values(it));
        let inputs = plan.inputs.iter().map(|input| self.vae.scratch_values(input.cropped));
        // Only a preview is decoded while keys are kept.
        let beside_decoding = if plan.preview_steps.is_empty() { 0 } else { kept };
        let decoding = beside_decoding + self.vae.scratch_values(plan.size);
        texts.chain(inputs).fold(decoding.max(kept + block), u64::max)
    }
}
