//! Where a sequence's lists are: in buffers of its own, or in a batch.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::{Rc, Weak};

use mlx_rs::Array;

use super::MAX_BATCHED_ROWS;
use super::batch_list::BatchKv;
use super::batcher::{Batcher, ListKey};
use super::list::ArrayKv;
use crate::cache::records::RecordReader;
use crate::cache::state::{Cache, State, StateKey};
use crate::error::Result;

/// The lists of all layers, since they join and leave a batch together. A clone is another handle
/// to the same sequence, with which a batch moves one that is not in the step.
#[derive(Clone, Default)]
pub(super) struct SequenceKv(Rc<Shared>);

#[derive(Default)]
pub(super) struct Shared {
    /// Set by the first step or import.
    batcher: RefCell<Option<Rc<Batcher>>>,
    /// Its length, counting draft tokens that were just taken back.
    tokens: Cell<usize>,
    place: RefCell<Place>,
}

pub(super) enum Place {
    /// By [`ListKey::index`].
    Alone(Vec<ArrayKv>),
    /// As this one of the batch's sequences.
    In(Rc<Batch>, usize),
}

impl Default for Place {
    fn default() -> Self {
        Self::Alone(Vec::new())
    }
}

/// Sequences that share their buffers. It lasts until the last of them has left or is dropped.
pub(super) struct Batch {
    /// One that has been dropped leaves its place unused.
    pub(super) members: Vec<Weak<Shared>>,
    /// The most tokens that each may have.
    pub(super) capacity: usize,
    /// By [`ListKey::index`].
    pub(super) lists: Vec<RefCell<BatchKv>>,
    /// Counts its steps.
    pub(super) age: Cell<usize>,
    /// The number of the latest, among the steps of all batches.
    pub(super) last_step: Cell<usize>,
}

impl Batch {
    pub(super) fn members(&self) -> impl Iterator<Item = SequenceKv> {
        self.members.iter().filter_map(SequenceKv::upgrade)
    }

    /// The tokens that it has room for beyond what its members would take alone.
    pub(super) fn padding(&self) -> usize {
        let used: usize = self.members().map(|member| member.size().min(self.capacity)).sum();
        self.members.len() * self.capacity - used
    }
}

impl SequenceKv {
    pub(super) fn of(cache: &mut Cache, batcher: &Rc<Batcher>) -> Self {
        let tokens = cache.tokens();
        let this: &Self = cache.state(&StateKey::new(Batcher::STATE_INDEX));
        this.0.batcher.borrow_mut().get_or_insert_with(|| Rc::clone(batcher));
        this.0.tokens.set(this.0.tokens.get().max(tokens));
        this.clone()
    }

    pub(super) fn downgrade(&self) -> Weak<Shared> {
        Rc::downgrade(&self.0)
    }

    pub(super) fn upgrade(weak: &Weak<Shared>) -> Option<Self> {
        weak.upgrade().map(Self)
    }

    pub(super) fn is(&self, other: &Self) -> bool {
        Rc::ptr_eq(&self.0, &other.0)
    }

    /// The tokens that it would have room for alone, and that admission has counted.
    pub(super) fn size(&self) -> usize {
        self.0.tokens.get().max(1).next_multiple_of(ArrayKv::BLOCK)
    }

    pub(super) fn place(&self) -> &RefCell<Place> {
        &self.0.place
    }

    /// Its batch, and which of the batch's sequences it is.
    pub(super) fn batch(&self) -> Option<(Rc<Batch>, usize)> {
        match &*self.0.place.borrow() {
            Place::Alone(_) => None,
            Place::In(batch, sequence) => Some((Rc::clone(batch), *sequence)),
        }
    }

    /// Only for a sequence that is in no batch.
    pub(super) fn with_list<T>(&self, key: &ListKey, act: impl FnOnce(&mut ArrayKv) -> T) -> T {
        let Place::Alone(lists) = &mut *self.0.place.borrow_mut() else {
            unreachable!("the sequence is in a batch")
        };
        if lists.len() <= key.index {
            lists.resize_with(key.index + 1, ArrayKv::default);
        }
        act(&mut lists[key.index])
    }
}

impl State for SequenceKv {
    fn fork(&self) -> Box<dyn State> {
        let Shared { batcher, tokens, place } = &*self.0;
        let fork = Self(Rc::new(Shared {
            batcher: batcher.clone(),
            tokens: tokens.clone(),
            place: RefCell::default(),
        }));
        let lists = match &*place.borrow() {
            Place::Alone(lists) => lists.clone(),
            Place::In(batch, sequence) => {
                batcher.borrow().as_ref().expect("a step made the batch").copy_soon(&fork);
                let lists = batch.lists.iter().map(|list| list.borrow().extract(*sequence));
                lists.collect::<Result<_>>().expect("a batch's rows are within its buffers")
            }
        };
        fork.0.place.replace(Place::Alone(lists));
        Box::new(fork)
    }

    fn truncate(&mut self, tokens: usize) -> Result<()> {
        let Some(batcher) = &*self.0.batcher.borrow() else { return Ok(()) };
        // Rejected drafts do not shrink it, or it would change batches back and forth.
        if self.0.tokens.get() > tokens + MAX_BATCHED_ROWS {
            self.0.tokens.set(tokens);
        }
        let shapes = batcher.shapes();
        let ends = shapes.iter().map(|shape| shape.length(tokens));
        match &mut *self.0.place.borrow_mut() {
            Place::Alone(lists) => {
                lists.iter_mut().zip(ends).try_for_each(|(list, end)| list.truncate(end))
            }
            Place::In(batch, sequence) => {
                for (list, end) in batch.lists.iter().zip(ends) {
                    list.borrow_mut().truncate(*sequence, end);
                }
                Ok(())
            }
        }
    }
}

impl ListKey {
    /// `[1, heads, rows, width]` of each buffer, for a transfer. `rows` is not empty.
    pub(crate) fn export(&self, cache: &mut Cache, rows: &Range<usize>) -> Result<Vec<Array>> {
        let kv = SequenceKv::of(cache, &self.batcher);
        match kv.batch() {
            Some((batch, sequence)) => batch.lists[self.index].borrow().rows(sequence, rows),
            None => kv.with_list(self, |list| list.rows(rows)),
        }
    }

    /// Stores `new` from row `start` on, in a transfer that will end at row `total`.
    pub(crate) fn import(
        &self,
        cache: &mut Cache,
        new: &[Array],
        [start, total]: [usize; 2],
        from: &RecordReader,
    ) -> Result<()> {
        let kv = SequenceKv::of(cache, &self.batcher);
        if let Some((batch, _)) = kv.batch() {
            self.batcher.dissolve(&batch)?;
        }
        kv.with_list(self, |list| {
            list.import(new, start, total, self.shape.first_kept(total))?;
            from.evaluate_later(list.buffers());
            Ok(())
        })
    }
}
