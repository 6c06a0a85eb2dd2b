//! The states of a batch stay stacked in one set of arrays from step to step.
//!
//! A step writes a new stack and never changes an old one, so a fork only shares a row of it.

use std::cell::{Cell, RefCell};
use std::rc::{Rc, Weak};

use mlx_rs::Array;

use super::arrays::StateArrays;
use crate::error::Result;
use crate::mlx::ffi;

struct Stack {
    arrays: StateArrays,
    /// The [`StackedState::index`] of each row, for as long as any cache has that state.
    indices: Vec<Weak<Cell<usize>>>,
}

/// One sequence's state.
#[derive(Clone)]
pub(crate) struct StackedState {
    stack: Rc<RefCell<Stack>>,
    index: Rc<Cell<usize>>,
}

impl StackedState {
    pub(crate) fn alone(arrays: StateArrays) -> Self {
        Self::split(arrays).remove(0)
    }

    fn split(arrays: StateArrays) -> Vec<Self> {
        let indices: Vec<_> = (0..arrays.len()).map(|index| Rc::new(Cell::new(index))).collect();
        let stack = Stack { arrays, indices: indices.iter().map(Rc::downgrade).collect() };
        let stack = Rc::new(RefCell::new(stack));
        indices.into_iter().map(|index| Self { stack: Rc::clone(&stack), index }).collect()
    }

    /// Adds nothing to the graph if `states` are all of one stack, in its order.
    pub(crate) fn gather(states: &[Self]) -> Result<StateArrays> {
        let follows = |before: &Self, after: &Self| {
            Rc::ptr_eq(&before.stack, &after.stack) && before.index.get() + 1 == after.index.get()
        };
        let select = |run: &[Self]| {
            let first = run[0].index.get();
            run[0].stack.borrow().arrays.select(first..first + run.len())
        };
        StateArrays::concatenate(states.chunk_by(follows).map(select).collect::<Result<_>>()?)
    }
}

/// One layer's stacks of several states.
#[derive(Default)]
pub(crate) struct Stacks(RefCell<Vec<Weak<RefCell<Stack>>>>);

impl Stacks {
    /// A state for each sequence of `arrays`.
    pub(crate) fn add(&self, arrays: StateArrays) -> Vec<StackedState> {
        let states = StackedState::split(arrays);
        if states.len() > 1 {
            self.0.borrow_mut().push(Rc::downgrade(&states[0].stack));
        }
        states
    }

    /// Drops the rows that no cache has any more. Otherwise one cached prefix could keep a whole
    /// batch's memory. The rest are copied when the result, which equals `output`, is evaluated.
    pub(crate) fn compact(&self, mut output: Array) -> Result<Array> {
        let mut stacks = self.0.borrow_mut();
        stacks.retain(|stack| stack.strong_count() > 0);
        for stack in stacks.iter().filter_map(Weak::upgrade) {
            let stack = &mut *stack.borrow_mut();
            if stack.has_unused_rows() {
                stack.compact()?;
                output = stack.arrays.evaluated_with(&output)?;
            }
        }
        Ok(output)
    }

    /// [`Self::compact`] between steps. It waits only if there is something to copy.
    pub(crate) fn compact_now(&self) -> Result<()> {
        let stacks: Vec<_> = self.0.borrow().iter().filter_map(Weak::upgrade).collect();
        if stacks.iter().any(|stack| stack.borrow().has_unused_rows()) {
            ffi::evaluate([&self.compact(Array::from_f32(0.0))?])?;
        }
        Ok(())
    }
}

impl Stack {
    fn has_unused_rows(&self) -> bool {
        self.indices.iter().any(|index| index.strong_count() == 0)
    }

    fn compact(&mut self) -> Result<()> {
        let used: Vec<_> = self.indices.iter().filter_map(Weak::upgrade).collect();
        let runs = used.chunk_by(|before, after| before.get() + 1 == after.get());
        let runs = runs.map(|run| run[0].get()..run[0].get() + run.len());
        let parts = runs.map(|run| self.arrays.select(run)).collect::<Result<_>>()?;
        self.arrays = StateArrays::concatenate(parts)?.contiguous()?;
        for (row, index) in used.iter().enumerate() {
            index.set(row);
        }
        self.indices = used.iter().map(Rc::downgrade).collect();
        Ok(())
    }
}
