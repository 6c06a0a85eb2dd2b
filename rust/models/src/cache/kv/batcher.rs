//! Decides which sequences share a batch.
//!
//! A batch gives each member the room of its longest. Admission counts what a sequence would take
//! alone, so the rest is padding, and all batches together keep that within an allowance.

use std::cell::{Cell, Ref, RefCell};
use std::rc::{Rc, Weak};

use super::rebuild::{Copies, Target, rebuild};
use super::sequence::{Batch, Place, SequenceKv, Shared};
use super::shape::ListShape;
use crate::error::Result;

/// A batch is copied for a change of members at most once in this many of its steps. Meanwhile a
/// newcomer runs beside it, and a member that is not in the step is given a query for nothing.
pub(super) const MIN_AGE: usize = 8;
/// A batch that has missed this many steps holds cached prefixes, which need no padding.
pub(super) const MAX_IDLE_STEPS: usize = 64;
/// Members times capacity. So a batch's scores and copies are no larger than one long sequence's.
const MAX_BATCH_TOKENS: usize = 1 << 17;
/// Reading this many tokens of padding takes about as long as launching one more batch's kernels.
const MAX_MERGE_PADDING: usize = 8192;

type Compaction = Box<dyn Fn() -> Result<()>>;

/// One for each loaded model.
#[derive(Default)]
pub(crate) struct Batcher {
    /// Of every list that the layers have declared.
    shapes: RefCell<Vec<ListShape>>,
    /// In tokens. With none, only sequences of the same number of blocks share a batch.
    allowance: Cell<usize>,
    batches: RefCell<Vec<Weak<Batch>>>,
    /// Forks of a batch's members, which hold the whole batch until they are evaluated.
    forks: RefCell<Vec<Weak<Shared>>>,
    num_steps: Cell<usize>,
    compactions: RefCell<Vec<Compaction>>,
}

/// Where a layer finds one of its lists in any cache.
#[derive(Clone)]
pub(crate) struct ListKey {
    pub(super) batcher: Rc<Batcher>,
    pub(super) index: usize,
    pub(super) shape: ListShape,
}

/// A sequence of a step.
pub(super) struct Entrant {
    pub(super) kv: SequenceKv,
    pub(super) can_batch: bool,
}

/// Sequences that are to share a batch, or one that is to be alone.
struct Unit {
    /// Indices among the step's sequences, which any others follow.
    members: Vec<usize>,
    capacity: usize,
    /// Whether they already lie so.
    is_built: bool,
    can_merge: bool,
}

impl Batcher {
    /// Of the [`SequenceKv`] among a cache's states.
    pub(in crate::cache) const STATE_INDEX: usize = 0;

    pub(crate) fn declare(self: &Rc<Self>, shape: ListShape) -> ListKey {
        let mut shapes = self.shapes.borrow_mut();
        shapes.push(shape);
        ListKey { batcher: Rc::clone(self), index: shapes.len() - 1, shape }
    }

    pub(super) fn shapes(&self) -> Ref<'_, Vec<ListShape>> {
        self.shapes.borrow()
    }

    /// It holds from the next step or compaction on.
    pub(crate) fn set_allowance(&self, tokens: usize) {
        self.allowance.set(tokens);
    }

    /// Brings the padding within the allowance, now that sequences may have been dropped.
    pub(crate) fn compact(&self) -> Result<()> {
        self.regroup(&[])?;
        self.compactions.borrow().iter().try_for_each(|compact| compact())
    }

    /// Adds to [`Self::compact`], for a layer that batches its states by itself.
    pub(crate) fn on_compact(&self, compact: impl Fn() -> Result<()> + 'static) {
        self.compactions.borrow_mut().push(Box::new(compact));
    }

    pub(super) fn copy_soon(&self, fork: &SequenceKv) {
        self.forks.borrow_mut().push(fork.downgrade());
    }

    pub(super) fn dissolve(&self, batch: &Batch) -> Result<()> {
        let alone = |kv: SequenceKv| Target { capacity: kv.size(), members: vec![kv] };
        rebuild(self, batch.members().map(alone).collect(), 0)
    }

    pub(super) fn add(&self, batch: &Rc<Batch>) {
        batch.last_step.set(self.num_steps.get());
        self.batches.borrow_mut().push(Rc::downgrade(batch));
    }

    pub(super) fn batches(&self) -> Vec<Rc<Batch>> {
        let mut batches = self.batches.borrow_mut();
        batches.retain(|batch| batch.strong_count() > 0);
        batches.iter().filter_map(Weak::upgrade).collect()
    }

    /// Afterwards each of `step` is alone, or in a batch with room for its new tokens.
    pub(super) fn regroup(&self, step: &[Entrant]) -> Result<()> {
        self.copy_forks()?;
        let now = self.num_steps.get() + usize::from(!step.is_empty());
        self.num_steps.set(now);
        let mut sequences: Vec<_> = step.iter().map(|entrant| entrant.kv.clone()).collect();
        let homes: Vec<_> = sequences.iter().map(|kv| kv.batch().map(|(it, _)| it)).collect();
        let mut units = Vec::new();
        for (at, Entrant { kv, can_batch }) in step.iter().enumerate() {
            if homes[at].is_none() && *can_batch {
                units.push(Unit { is_built: true, ..Unit::alone(at, kv.size(), true) });
            }
        }

        let batches = self.batches();
        let mut allowance = self.allowance.get();
        let is_over = batches.iter().map(|batch| batch.padding()).sum::<usize>() > allowance;
        // New batches come of age with the step's others, so that they can merge at once.
        let mut age = 0;
        for batch in &batches {
            let is_home = |at: &usize| homes[*at].as_ref().is_some_and(|it| Rc::ptr_eq(it, batch));
            let present: Vec<_> = (0..step.len()).filter(is_home).collect();
            if !present.is_empty() {
                batch.age.set(batch.age.get() + 1);
                batch.last_step.set(now);
            }
            let is_idle = now - batch.last_step.get() > MAX_IDLE_STEPS;
            let must_leave =
                |&at: &usize| !step[at].can_batch || step[at].kv.size() > batch.capacity;
            let must_change = is_idle || present.iter().any(must_leave);
            let may_change = (!present.is_empty() && batch.age.get() >= MIN_AGE)
                || (is_over && batch.padding() > 0);
            if !must_change && !may_change {
                allowance = allowance.saturating_sub(batch.padding());
                if !present.is_empty() {
                    age = age.max(batch.age.get());
                }
                continue;
            }

            let first_absent = sequences.len();
            let is_absent = |kv: &SequenceKv| !present.iter().any(|&at| step[at].kv.is(kv));
            sequences.extend(batch.members().filter(is_absent));
            let absent: Vec<_> = (first_absent..sequences.len()).collect();
            let (staying, mut leaving): (Vec<_>, Vec<_>) =
                present.iter().partition(|&&at| step[at].can_batch);
            // A few that are absent have most likely ended. Many have another turn in a pipeline.
            if absent.len() > staying.len() && !is_idle {
                units.push(Unit::part_of(batch, absent, &sequences, false));
            } else {
                leaving.extend(absent);
            }
            if !staying.is_empty() {
                units.push(Unit::part_of(batch, staying, &sequences, true));
            }
            units.extend(leaving.iter().map(|&at| Unit::alone(at, sequences[at].size(), false)));
        }
        drop((homes, batches));

        let sizes: Vec<_> = sequences.iter().map(SequenceKv::size).collect();
        let units = merge(split(units, &sizes, allowance), &sizes, allowance);
        let targets = units.into_iter().filter(|unit| !unit.is_built).map(|mut unit| {
            // In the step's order, its rows need no gathering.
            unit.members.sort_unstable();
            let members = unit.members.iter().map(|&at| sequences[at].clone()).collect();
            Target { members, capacity: unit.capacity }
        });
        rebuild(self, targets.collect(), age)
    }

    fn copy_forks(&self) -> Result<()> {
        let mut copies = Copies::default();
        for fork in self.forks.take().iter().filter_map(SequenceKv::upgrade) {
            if let Place::Alone(lists) = &*fork.place().borrow() {
                lists.iter().try_for_each(|list| copies.add(list.buffers()))?;
            }
        }
        copies.finish()
    }
}

impl Unit {
    fn alone(member: usize, capacity: usize, can_merge: bool) -> Self {
        Self { members: vec![member], capacity, is_built: false, can_merge }
    }

    fn part_of(batch: &Batch, members: Vec<usize>, all: &[SequenceKv], can_merge: bool) -> Self {
        let longest = members.iter().map(|&at| all[at].size()).fold(0, usize::max);
        let is_built = members.len() == batch.members.len() && longest <= batch.capacity;
        let capacity = if is_built { batch.capacity } else { longest };
        Self { members, capacity, is_built, can_merge }
    }

    fn tokens(&self) -> usize {
        self.members.len() * self.capacity
    }

    fn padding(&self, sizes: &[usize]) -> usize {
        self.tokens() - self.members.iter().map(|&at| sizes[at]).sum::<usize>()
    }
}

fn total_padding(units: &[Unit], sizes: &[usize]) -> usize {
    units.iter().map(|unit| unit.padding(sizes)).sum()
}

/// Takes apart the units that are too large, and then the most padded until the rest fit.
fn split(mut units: Vec<Unit>, sizes: &[usize], allowance: usize) -> Vec<Unit> {
    loop {
        let is_too_large = |unit: &Unit| unit.members.len() > 1 && unit.tokens() > MAX_BATCH_TOKENS;
        let mut worst = units.iter().position(is_too_large);
        if worst.is_none() && total_padding(&units, sizes) > allowance {
            worst = (0..units.len()).max_by_key(|&at| units[at].padding(sizes));
        }
        let Some(worst) = worst else { return units };
        let Unit { members, can_merge, .. } = units.swap_remove(worst);
        units.extend(members.into_iter().map(|at| Unit::alone(at, sizes[at], can_merge)));
    }
}

/// Joins units of neighbouring capacities, those that add the least padding first.
fn merge(units: Vec<Unit>, sizes: &[usize], allowance: usize) -> Vec<Unit> {
    let mut spare = allowance - total_padding(&units, sizes);
    let (mut units, others): (Vec<_>, Vec<_>) = units.into_iter().partition(|unit| unit.can_merge);
    units.sort_by_key(|unit| unit.capacity);
    loop {
        let options = units.windows(2).enumerate().filter_map(|(at, pair)| {
            let raised = pair[0].members.len() * pair[1].capacity;
            let added = raised - pair[0].tokens();
            let fits = raised + pair[1].tokens() <= MAX_BATCH_TOKENS;
            (fits && added <= spare.min(MAX_MERGE_PADDING)).then_some((added, at))
        });
        let Some((added, at)) = options.min() else { break };
        spare -= added;
        let shorter = units.remove(at);
        units[at].members.extend(shorter.members);
        units[at].is_built = false;
    }
    units.extend(others);
    units
}
