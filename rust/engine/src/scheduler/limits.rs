//! What a scheduler may do, which follows from the ranks and the settings.

use crate::protocol::{Capacity, Entry};

#[derive(Clone, Debug)]
pub(crate) struct Limits {
    pub(crate) max_running: usize,
    /// Each can work on a different plan.
    pub(crate) pipeline_stages: usize,
    /// Whether a step may be queued before the tokens of the last one are known.
    pub(crate) lookahead: bool,
    pub(crate) has_draft_model: bool,
    /// If set, a run has this many wherever its source has them, whatever they cost.
    pub(crate) draft_tokens: Option<usize>,
    /// The most prompt tokens in a step.
    pub(crate) prefill_chunk: usize,
    /// By rank.
    pub(crate) capacities: Vec<Capacity>,
    /// The share of each capacity that the prefix cache may keep.
    pub(crate) prefix_cache_share: f64,
}

impl Limits {
    /// The fewest rows in a step that divides a prompt.
    pub(super) fn min_prefill_chunk(&self) -> usize {
        let chunks = self.capacities.iter().map(|rank| rank.min_prefill_chunk);
        chunks.max().expect("there is a rank").min(self.prefill_chunk)
    }

    /// A first guess at a step's fixed cost, in prompt tokens. On a CPU, computing hides most of the
    /// time that the weights take to read.
    pub(super) fn assumed_fixed_rows(&self) -> usize {
        match self.min_prefill_chunk() {
            cpu @ ..32 => cpu / 2,
            gpu => 2 * gpu,
        }
    }

    /// Whether steps queue for the same devices, so that one begins when the one before has ended.
    pub(super) fn shares_device(&self) -> bool {
        self.lookahead && self.pipeline_stages == 1
    }

    pub(super) fn has_draft_head(&self) -> bool {
        self.capacities.iter().any(|rank| rank.has_draft_head)
    }

    /// Whether any rank must compile each new shape of step.
    pub(super) fn compiles_shapes(&self) -> bool {
        self.capacities.iter().any(|rank| rank.compiles_shapes)
    }

    /// How many tokens every rank's cache can be truncated by. Unset means any number.
    pub(super) fn max_rewind(&self) -> Option<usize> {
        self.capacities.iter().filter_map(|capacity| capacity.costs.rewind).min()
    }

    /// How many draft tokens every rank's cache can take back. Unset means any number.
    pub(super) fn max_unsettled(&self) -> Option<usize> {
        self.capacities.iter().filter_map(|capacity| capacity.costs.max_unsettled).min()
    }

    /// The entry leaves a cache that cannot be truncated to less than this.
    pub(super) fn min_truncate_len(&self, entry: &Entry) -> usize {
        self.max_rewind().map_or(0, |rewind| entry.end().saturating_sub(rewind).min(entry.settled))
    }

    /// Whether these fit together on every rank.
    pub(super) fn fit(&self, demands: impl Iterator<Item = Demand> + Clone) -> bool {
        self.fit_in_share(demands, 1.0)
    }

    pub(super) fn fit_in_share(
        &self,
        demands: impl Iterator<Item = Demand> + Clone,
        share: f64,
    ) -> bool {
        self.capacities.iter().enumerate().all(|(rank, capacity)| {
            self.bytes_on(rank, demands.clone()) as f64 <= capacity.bytes as f64 * share
        })
    }

    pub(super) fn bytes_on(&self, rank: usize, demands: impl Iterator<Item = Demand>) -> u64 {
        let bytes_of = |Demand { length, image_bytes }| {
            self.capacities[rank].costs.bytes(length) + if rank == 0 { image_bytes } else { 0 }
        };
        demands.map(bytes_of).sum()
    }
}

/// The memory that is set aside for a sequence or a cached prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Demand {
    /// Of its cache, in tokens.
    pub(crate) length: usize,
    /// See [`super::Job::image_bytes`].
    pub(crate) image_bytes: u64,
}

impl Demand {
    pub(super) fn of_cache(length: usize) -> Self {
        Self { length, image_bytes: 0 }
    }
}
