//! Keeps the scheduler's limits in line with the budget of every rank.

use std::time::Instant;

use exo_types::runner::EngineSettings;

use super::Leader;
use crate::budget::BudgetChange;
use crate::error::{Error, Result};
use crate::executor::Executor;
use crate::protocol::{Capacity, RingMessage, longest_context};
use crate::ring::Ring;
use crate::scheduler::Limits;

/// The share of cache memory that the prefix cache may keep.
const PREFIX_CACHE_SHARE: f64 = 0.25;

/// A change of capacity that is in force, though the ranks may still hold more.
pub(super) struct PendingResize {
    /// They no longer do once this many plans have been recorded.
    freed_after: u64,
    origin: Origin,
}

enum Origin {
    OwnNode(BudgetChange),
    Follower { rank: usize },
}

impl Leader {
    pub(super) fn on_own_budget(&mut self, change: BudgetChange) {
        self.memory.budget = change.bytes;
        self.executor.unload_draft_head_if_needed(&mut self.memory);
        if let Some(draft) = &self.memory.draft_model
            && !self.memory.has_room_for_draft_model(draft.weight_bytes, &draft.cache)
        {
            tracing::warn!("the draft model is unloaded, since its memory is needed");
            self.memory.draft_model = None;
            self.drafter = None;
        }
        let allocation = self.memory.allocate();
        self.executor.set_padding(allocation.padding_tokens);
        if let Some(encoder) = &mut self.image_encoder {
            encoder.resize_feature_cache(allocation.feature_cache_bytes);
        }
        self.resize(0, allocation.capacity, Origin::OwnNode(change));
    }

    pub(super) fn on_resize(&mut self, rank: usize, capacity: Capacity) -> Result<()> {
        if !(1..self.scheduler.limits().capacities.len()).contains(&rank) {
            return Err(Error::ring(format!("there is no rank {rank} to resize")));
        }
        self.resize(rank, capacity, Origin::Follower { rank });
        Ok(())
    }

    fn resize(&mut self, rank: usize, capacity: Capacity, origin: Origin) {
        let mut limits = self.scheduler.limits().clone();
        limits.capacities[rank] = capacity;
        limits.prefill_chunk = prefill_chunk(&limits.capacities);
        limits.has_draft_model = self.drafter.is_some();
        let context_length = longest_context(&limits.capacities, self.memory.context_limit);
        if self.context_length.lock().current != context_length {
            self.context_length.lock().set(context_length, Instant::now());
            tracing::info!("the context is now {context_length} tokens");
        }
        self.scheduler.set_limits(limits);
        self.deliver_events();
        if let Some(encoder) = &mut self.image_encoder {
            encoder.retain(|slot| self.scheduler.job_in(slot).is_some());
            if self.scheduler.next_image().is_none() {
                encoder.abandon_view();
            }
        }
        let freed_after = self.scheduler.num_plans_until_freed();
        self.pending_resizes.push_back(PendingResize { freed_after, origin });
    }

    pub(super) fn confirm_resizes(&mut self) -> Result<()> {
        let num_recorded = self.scheduler.num_recorded_plans();
        while self.pending_resizes.front().is_some_and(|it| it.freed_after <= num_recorded) {
            match self.pending_resizes.pop_front().expect("it was just there").origin {
                Origin::OwnNode(mut change) => {
                    // Otherwise the next step does it.
                    if !self.first_stage.holds_step() {
                        self.executor.compact_caches()?;
                    }
                    self.memory.reclaim()?;
                    change.confirm();
                }
                Origin::Follower { rank } => {
                    let ring = self.ring.as_ref().expect("a follower is on a ring");
                    ring.send(&RingMessage::Resized { rank })?;
                }
            }
        }
        Ok(())
    }
}

pub(super) fn limits(
    executor: &Executor,
    has_draft_model: bool,
    ring: Option<&Ring>,
    capacities: Vec<Capacity>,
    settings: &EngineSettings,
) -> Limits {
    Limits {
        max_running: settings.max_concurrent_requests.max(1),
        pipeline_stages: ring.map_or(1, Ring::pipeline_stages),
        lookahead: executor.is_mlx_backend() && !executor.info().hashes_tokens,
        has_draft_model,
        draft_tokens: settings.draft_tokens,
        prefill_chunk: prefill_chunk(&capacities),
        capacities,
        prefix_cache_share: PREFIX_CACHE_SHARE,
    }
}

fn prefill_chunk(capacities: &[Capacity]) -> usize {
    capacities.iter().map(|capacity| capacity.prefill_chunk).min().expect("there is a rank")
}
