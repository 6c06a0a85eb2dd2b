//! Copies sequences into new batches, and out of old ones.

use std::cell::{Cell, Ref, RefCell};
use std::rc::Rc;

use mlx_rs::{Array, transforms};

use super::batch_list::{BatchKv, Source};
use super::batcher::Batcher;
use super::list::ArrayKv;
use super::sequence::{Batch, Place, SequenceKv};
use super::shape::ListShape;
use crate::error::Result;
use crate::mlx::ffi;

/// About the scratch space of a step, which has not begun while the copies are made.
const MAX_UNFINISHED_BYTES: usize = 128 << 20;

/// A batch to be built. With one member, that leaves its batch and is alone.
pub(super) struct Target {
    pub(super) members: Vec<SequenceKv>,
    pub(super) capacity: usize,
}

/// Evaluates copies a few layers at a time, since each holds its source until it is done.
#[derive(Default)]
pub(super) struct Copies(Vec<Array>);

impl Copies {
    pub(super) fn add(&mut self, copies: &[Array]) -> Result<()> {
        self.0.extend_from_slice(copies);
        if self.0.iter().map(Array::nbytes).sum::<usize>() > MAX_UNFINISHED_BYTES {
            ffi::evaluate(&std::mem::take(&mut self.0))?;
        }
        Ok(())
    }

    pub(super) fn finish(self) -> Result<()> {
        if !self.0.is_empty() {
            transforms::async_eval(&self.0)?;
        }
        Ok(())
    }
}

/// A target on its way.
struct Move {
    from: Vec<Place>,
    capacity: usize,
    /// The lists so far, of one kind or the other.
    alone: Vec<ArrayKv>,
    batched: Vec<RefCell<BatchKv>>,
}

/// Every member of a batch that any of `targets` leaves must be among them. New batches
/// start at this `age`.
pub(super) fn rebuild(batcher: &Batcher, targets: Vec<Target>, age: usize) -> Result<()> {
    if targets.is_empty() {
        return Ok(());
    }
    let begin = |target: &Target| Move {
        from: target.members.iter().map(|kv| kv.place().take()).collect(),
        capacity: target.capacity,
        alone: Vec::new(),
        batched: Vec::new(),
    };
    let mut moves: Vec<_> = targets.iter().map(begin).collect();
    let mut old: Vec<Rc<Batch>> = Vec::new();
    for place in moves.iter().flat_map(|it| &it.from) {
        if let Place::In(batch, _) = place
            && !old.iter().any(|known| Rc::ptr_eq(known, batch))
        {
            old.push(Rc::clone(batch));
        }
    }

    let mut copies = Copies::default();
    for (index, &shape) in batcher.shapes().iter().enumerate() {
        for batch in &old {
            batch.lists[index].borrow_mut().clear_stale()?;
        }
        let mut buffers = Vec::new();
        for one in &mut moves {
            buffers.extend(one.copy_list(index, shape)?);
        }
        for batch in &old {
            batch.lists[index].take();
        }
        copies.add(&buffers)?;
    }

    for (Target { members, capacity }, Move { alone, batched, .. }) in
        targets.into_iter().zip(moves)
    {
        if let [only] = &members[..] {
            only.place().replace(Place::Alone(alone));
            continue;
        }
        let batch = Rc::new(Batch {
            members: members.iter().map(SequenceKv::downgrade).collect(),
            capacity,
            lists: batched,
            age: Cell::new(age),
            last_step: Cell::new(0),
        });
        for (sequence, member) in members.iter().enumerate() {
            member.place().replace(Place::In(Rc::clone(&batch), sequence));
        }
        batcher.add(&batch);
    }
    copies.finish()
}

impl Move {
    /// Takes the list from the members that were alone, and returns its new buffers.
    fn copy_list(&mut self, index: usize, shape: ListShape) -> Result<Vec<Array>> {
        enum Old<'a> {
            Alone(ArrayKv),
            Batch(Ref<'a, BatchKv>, usize),
        }
        let mut lists = Vec::new();
        for place in &mut self.from {
            lists.push(match place {
                Place::Alone(own) => {
                    Old::Alone(own.get_mut(index).map(std::mem::take).unwrap_or_default())
                }
                Place::In(batch, sequence) => Old::Batch(batch.lists[index].borrow(), *sequence),
            });
        }
        if let [only] = &lists[..] {
            let list = match only {
                Old::Alone(list) => list.clone(),
                Old::Batch(list, sequence) => list.extract(*sequence)?,
            };
            let buffers = list.buffers().to_vec();
            self.alone.push(list);
            return Ok(buffers);
        }

        let mut sources = Vec::new();
        for old in &lists {
            match (old, sources.last_mut()) {
                (Old::Alone(list), _) => sources.push(Source::Alone(list)),
                // Neighbours that stay neighbours are copied by one operation.
                (Old::Batch(list, sequence), Some(Source::Batch(last, run)))
                    if std::ptr::eq::<BatchKv>(&**list, *last) && run.end == *sequence =>
                {
                    run.end += 1;
                }
                (Old::Batch(list, sequence), _) => {
                    sources.push(Source::Batch(list, *sequence..*sequence + 1));
                }
            }
        }
        let list = BatchKv::assemble(&sources, lists.len(), shape.columns(self.capacity))?;
        let buffers = list.buffers().to_vec();
        self.batched.push(RefCell::new(list));
        Ok(buffers)
    }
}
