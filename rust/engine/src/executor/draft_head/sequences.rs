//! The head's own caches, which follow the model's.
//!
//! Steps only leave their rows here. The head computes them when it is asked for drafts, or else
//! in bulk, and then only as far as its cache needs.

use std::collections::HashMap;
use std::rc::Rc;

use exo_models::{Cache, MtpHead, Step};
use mlx_rs::Array;

use super::backlog::Backlog;
use super::states::{HiddenRow, gather, take_rows, u32_array};
use super::step::SampledEntry;
use crate::error::Result;
use crate::protocol::{CacheChange, Slot};

/// Rows of steps that may wait for the head. With so many, reading its weights costs little a row.
const MAX_WAITING_ROWS: usize = 128;

#[derive(Default)]
struct Sequence {
    backlog: Backlog<HiddenRow>,
    cache: Cache,
    /// The greatest length that the cache has had, from which its `rewind` counts.
    longest: usize,
    last_sampled: u32,
}

impl Sequence {
    fn drop_void_rows(&mut self, head: &MtpHead) -> Result<()> {
        self.longest = self.longest.max(self.cache.tokens());
        let length = self.backlog.num_cached();
        if length == 0 || head.rewind.is_some_and(|rewind| self.longest - length > rewind) {
            self.backlog.forget_cached();
            (self.cache, self.longest) = (Cache::default(), 0);
        }
        Ok(self.cache.truncate(length)?)
    }
}

#[derive(Default)]
pub(super) struct Sequences {
    by_slot: HashMap<Slot, Sequence>,
    /// Of all steps since every sequence last caught up.
    waiting_rows: usize,
}

impl Sequences {
    pub(super) fn apply(&mut self, head: &MtpHead, change: CacheChange) -> Result<()> {
        match change {
            CacheChange::Free(slot) => drop(self.by_slot.remove(&slot)),
            CacheChange::Fork { from, to, tokens } => {
                // A cache that was imported, and never continued, has none here.
                let Some(from) = self.by_slot.get(&from) else { return Ok(()) };
                let (backlog, cache) = (from.backlog.clone(), from.cache.fork());
                let mut fork = Sequence { backlog, cache, ..*from };
                fork.backlog.truncate(tokens);
                fork.drop_void_rows(head)?;
                self.by_slot.insert(to, fork);
            }
        }
        Ok(())
    }

    /// The entry's rows are those of `hidden` from `first_row` on.
    pub(super) fn follow(&mut self, entry: &SampledEntry, hidden: &Rc<Array>, first_row: usize) {
        let sequence = self.by_slot.entry(entry.slot).or_default();
        let pending = [sequence.last_sampled];
        let tokens = entry.tokens.unwrap_or(&pending);
        let states = (first_row..).map(|index| HiddenRow { array: Rc::clone(hidden), index });
        sequence.backlog.extend(entry.position, tokens.iter().copied().zip(states), entry.settled);
        if let Some(sampled) = entry.sampled {
            sequence.backlog.set_token(sampled.position, sampled.token);
            sequence.last_sampled = sampled.token;
        }
        self.waiting_rows += tokens.len();
    }

    /// Computes the waiting rows of these sequences, which each have some, and gives each one's last.
    pub(super) fn catch_up(&mut self, head: &MtpHead, slots: &[Slot]) -> Result<Array> {
        let mut rows = Vec::new();
        let mut counts = Vec::new();
        let mut last_rows = Vec::new();
        for sequence in in_order(&mut self.by_slot, slots) {
            sequence.drop_void_rows(head)?;
            let waiting = sequence.backlog.take();
            counts.push(waiting.len());
            rows.extend(waiting);
            last_rows.push(rows.len() - 1);
        }
        let states = head.states(&gather(rows.iter().map(|(state, _)| state))?)?;
        let mut step = Step::new(u32_array(rows.iter().map(|&(_, token)| token)));
        for (sequence, count) in in_order(&mut self.by_slot, slots).into_iter().zip(counts) {
            step.push(&mut sequence.cache, count);
        }
        take_rows(&head.attend(&states, &mut step)?, &last_rows)
    }

    /// If enough rows wait, catches every sequence up, and copies the rows that stay out of their
    /// steps' arrays. Gives what must then be evaluated.
    pub(super) fn catch_up_if_due(&mut self, head: &MtpHead) -> Result<Vec<Array>> {
        let mut arrays = Vec::new();
        if self.waiting_rows < MAX_WAITING_ROWS {
            return Ok(arrays);
        }
        self.waiting_rows = 0;
        let behind = self.by_slot.iter().filter(|(_, sequence)| !sequence.backlog.is_empty());
        let mut behind: Vec<Slot> = behind.map(|(&slot, _)| slot).collect();
        if !behind.is_empty() {
            behind.sort_unstable();
            arrays.push(self.catch_up(head, &behind)?);
        }
        let kept = self.by_slot.values_mut().flat_map(|sequence| sequence.backlog.states_mut());
        let kept: Vec<&mut HiddenRow> = kept.collect();
        if !kept.is_empty() {
            let array = Rc::new(gather(kept.iter().map(|row| &**row))?);
            arrays.push(Array::clone(&array));
            for (index, row) in kept.into_iter().enumerate() {
                *row = HiddenRow { array: Rc::clone(&array), index };
            }
        }
        Ok(arrays)
    }

    /// Gives each of these sequences one more row of `step`, for a draft token.
    pub(super) fn push_drafts<'a>(&'a mut self, slots: &[Slot], step: &mut Step<'a>) {
        for sequence in in_order(&mut self.by_slot, slots) {
            step.push(&mut sequence.cache, 1);
        }
    }
}

/// The values of these slots, which `map` has.
pub(super) fn in_order<'a, T>(map: &'a mut HashMap<Slot, T>, slots: &[Slot]) -> Vec<&'a mut T> {
    let mut all: HashMap<Slot, &mut T> = map.iter_mut().map(|(&slot, it)| (slot, it)).collect();
    slots.iter().map(|slot| all.remove(slot).expect("a step has a slot once")).collect()
}
