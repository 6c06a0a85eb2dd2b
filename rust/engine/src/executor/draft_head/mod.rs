//! Drafts with the model's own multi-token prediction head, on the rank that samples.
//!
//! A bad draft costs time only: the model samples every token itself.

mod backlog;
mod logits;
mod sequences;
mod states;
mod step;

use std::cmp::Reverse;
use std::collections::HashMap;
use std::rc::Rc;
use std::slice;
use std::time::Instant;

use exo_models::{Backend, Cache, Model, MtpHead, Prediction, Step, StoredMtpHead, ffi};
use mlx_rs::{Array, transforms};

use self::sequences::{Sequences, in_order};
use self::states::{take_rows, u32_array};
use self::step::{Sampled, SampledEntry};
use super::load::LoadSpec;
use super::memory::{DraftHeadCosts, MemoryPlan};
use super::sampling::{DraftRow, Sampler};
use crate::error::{Error, Result};
use crate::protocol::{CacheChange, Slot, StepOutput, StepPlan};

pub(super) struct DraftHead {
    head: Rc<MtpHead>,
    /// Empty for a head that reads the model's caches.
    sequences: Sequences,
    is_mlx_backend: bool,
}

/// A step that has been sampled.
struct SampledStep<'a> {
    changes: &'a [CacheChange],
    /// Those that were computed, in the order of the rows of `hidden`.
    entries: &'a [SampledEntry<'a>],
    /// The result of the model's last layer, if there are entries.
    hidden: Option<&'a Array>,
}

/// A sequence that wants drafts.
struct Request {
    /// Its index among the step's entries.
    entry: usize,
    /// The step's row that `sampled` came from.
    row: usize,
    sampled: Sampled,
}

impl DraftHead {
    /// Adds it to `memory`. A model runs without a head that cannot be had.
    pub(super) fn load(
        spec: &LoadSpec<'_>,
        model: &Model,
        memory: &mut MemoryPlan,
    ) -> Option<Self> {
        if !spec.settings.speculation {
            return None;
        }
        let loaded = load_head(spec, model, memory);
        let head = loaded.inspect_err(|error| tracing::warn!("no draft head: {error}")).ok()??;
        tracing::info!("drafts come from the model's multi-token prediction head");
        let is_mlx_backend = matches!(spec.backend, Backend::Mlx { .. });
        Some(Self { head: Rc::new(head), sequences: Sequences::default(), is_mlx_backend })
    }

    /// To be called for every plan, in order. Adds the drafts that it asks for to its `output`, and
    /// waits for the device once if there are any. `hidden` and `caches` are the model's.
    pub(super) fn finish_step(
        &mut self,
        plan: &StepPlan,
        hidden: Option<&Array>,
        output: &mut StepOutput,
        caches: &mut HashMap<Slot, Cache>,
        sampler: &mut Sampler,
    ) -> Result<()> {
        let started = Instant::now();
        let entries = plan.entries.iter().zip(&output.entries);
        let entries: Vec<_> =
            entries.map(|(entry, output)| SampledEntry::new(entry, output)).collect();
        let step = SampledStep { changes: &plan.changes, entries: &entries, hidden };
        let drafts = self.run(&step, caches, |drafting, num_unread, logits| {
            let rows = drafting.iter().map(|Sampled { slot, position, token, .. }| DraftRow {
                slot: *slot,
                position: *position,
                tokens: slice::from_ref(token),
                num_unread,
            });
            sampler.draft(&rows.collect::<Vec<_>>(), logits)
        })?;
        if drafts.iter().any(|drafts| !drafts.is_empty()) {
            output.head_seconds = started.elapsed().as_secs_f32();
        }
        for (entry, drafts) in output.entries.iter_mut().zip(drafts) {
            entry.head_drafts = drafts;
        }
        Ok(())
    }

    /// Gives each entry's drafts.
    ///
    /// `draw` takes some of the sampled tokens, how many drafts follow each so far, and a row of
    /// logits for each. It gives the next drafts, which need not be evaluated.
    fn run(
        &mut self,
        step: &SampledStep,
        caches: &mut HashMap<Slot, Cache>,
        draw: impl FnMut(&[Sampled], usize, &Array) -> Result<Array>,
    ) -> Result<Vec<Vec<u32>>> {
        for &change in step.changes {
            self.sequences.apply(&self.head, change)?;
        }
        let mut drafts = vec![Vec::new(); step.entries.len()];
        let Some(hidden) = step.hidden else {
            self.head.compact_caches()?;
            return Ok(drafts);
        };
        let requests = self.follow(step.entries, hidden, caches);
        if !requests.is_empty() {
            let rounds = self.draft(&requests, hidden, caches, draw)?;
            ffi::evaluate(&rounds)?;
            for round in &rounds {
                for (request, &token) in requests.iter().zip(round.as_slice::<u32>()) {
                    drafts[request.entry].push(token);
                }
            }
        }
        let unfinished = self.sequences.catch_up_if_due(&self.head)?;
        match (unfinished.is_empty(), self.is_mlx_backend) {
            (true, _) => {}
            (false, true) => transforms::async_eval(&unfinished)?,
            (false, false) => ffi::evaluate(&unfinished)?,
        }
        Ok(drafts)
    }

    /// Gives the requests for the most drafts first, so that every round is for the first few.
    fn follow(
        &mut self,
        entries: &[SampledEntry],
        hidden: &Array,
        caches: &HashMap<Slot, Cache>,
    ) -> Vec<Request> {
        let hidden = Rc::new(hidden.clone());
        let mut requests = Vec::new();
        let mut first_row = 0;
        for (index, entry) in entries.iter().enumerate() {
            if !self.head.reads_model_cache {
                self.sequences.follow(entry, &hidden, first_row);
            }
            // A later plan, which is already queued, may have ended the sequence.
            if let Some(sampled) = entry.sampled.filter(|sampled| sampled.num_drafts > 0)
                && caches.get(&entry.slot).is_some_and(|cache| cache.tokens() >= sampled.position)
            {
                let row = first_row + sampled.position - 1 - entry.position;
                requests.push(Request { entry: index, row, sampled });
            }
            first_row += entry.rows();
        }
        requests.sort_by_key(|request| Reverse(request.sampled.num_drafts));
        requests
    }

    /// One array of tokens for each round, all in one graph.
    fn draft(
        &mut self,
        requests: &[Request],
        hidden: &Array,
        caches: &mut HashMap<Slot, Cache>,
        mut draw: impl FnMut(&[Sampled], usize, &Array) -> Result<Array>,
    ) -> Result<Vec<Array>> {
        let sampled: Vec<Sampled> = requests.iter().map(|request| request.sampled).collect();
        let mut tokens = u32_array(sampled.iter().map(|sampled| sampled.token));
        let mut attended = if self.head.reads_model_cache {
            let rows: Vec<usize> = requests.iter().map(|request| request.row).collect();
            let states = self.head.states(&take_rows(hidden, &rows)?)?;
            self.attend(&sampled, &tokens, &states, caches)?
        } else {
            self.sequences.catch_up(&self.head, &slots(&sampled))?
        };
        let mut rounds = Vec::new();
        let mut drafting = &sampled[..];
        loop {
            let Prediction { logits, states } = self.head.predict(&attended, &Step::new(tokens))?;
            let drawn = draw(drafting, rounds.len(), &logits)?;
            rounds.push(drawn.clone());
            let count = drafting.partition_point(|sampled| sampled.num_drafts > rounds.len());
            if count == 0 {
                return Ok(rounds);
            }
            drafting = &drafting[..count];
            tokens = ffi::narrow(&drawn, 0, 0..count)?;
            attended =
                self.attend(drafting, &tokens, &ffi::narrow(&states, 0, 0..count)?, caches)?;
        }
    }

    /// One row for each sequence.
    fn attend(
        &mut self,
        drafting: &[Sampled],
        tokens: &Array,
        states: &Array,
        caches: &mut HashMap<Slot, Cache>,
    ) -> Result<Array> {
        let mut step = Step::new(tokens.clone());
        if self.head.reads_model_cache {
            for (cache, sampled) in in_order(caches, &slots(drafting)).into_iter().zip(drafting) {
                step.push_reading(cache, sampled.position - 1);
            }
        } else {
            self.sequences.push_drafts(&slots(drafting), &mut step);
        }
        Ok(self.head.attend(states, &mut step)?)
    }
}

fn slots(sampled: &[Sampled]) -> Vec<Slot> {
    sampled.iter().map(|sampled| sampled.slot).collect()
}

fn load_head(
    spec: &LoadSpec<'_>,
    model: &Model,
    memory: &mut MemoryPlan,
) -> Result<Option<MtpHead>> {
    let (head_folder, kv_8bit) = (spec.settings.draft_head_dir.as_deref(), spec.settings.kv_8bit);
    let Some(stored) = StoredMtpHead::find(model, spec.backend, spec.folder, head_folder, kv_8bit)?
    else {
        return Ok(None);
    };
    memory.commit(spec);
    let costs = DraftHeadCosts { weight_bytes: stored.weight_bytes(), cache: stored.cache_costs() };
    if !memory.has_room_for_draft_head(&costs) {
        let megabytes = costs.weight_bytes.div_ceil(1_000_000);
        return Err(Error::Draft(format!("there is too little memory for its {megabytes} MB")));
    }
    let head = stored.load()?;
    memory.draft_head = Some(costs);
    Ok(Some(head))
}
