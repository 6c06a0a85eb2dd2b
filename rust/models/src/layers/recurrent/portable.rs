//! The state on its way between instances, group by group. It goes with a transfer's last span,
//! since it takes the place of the earlier state rather than adding to it.

use std::ops::Range;

use exo_kernels::{RecurrentShape, RecurrentState};
use mlx_rs::{Array, Dtype, ops};

use super::{ArrayState, Memory, RecurrentPlan};
use crate::cache::{Shared, StateKey};
use crate::portable::{Incoming, Outgoing, Portable};
use crate::weights::Weights;
use crate::{Cache, CacheSpan, Error, Result, ffi};

const HISTORY: u32 = 0;
const MATRICES: u32 = 1;

pub(super) enum Stored {
    Kernels(StateKey<Shared<RecurrentState>>),
    Arrays(StateKey<ArrayState>),
}

struct Groups {
    shape: RecurrentShape,
    /// This rank's, among the groups of all ranks.
    part: Range<usize>,
    stored: Stored,
}

pub(super) fn declare(weights: &Weights, plan: &RecurrentPlan, stored: Stored) {
    weights.declare_portable(Groups { shape: plan.shape(), part: plan.part.clone(), stored });
}

impl Groups {
    /// Of one group's history and matrices.
    fn shapes(&self) -> [[usize; 2]; 2] {
        Memory::shapes(&RecurrentShape { groups: 1, ..self.shape })
    }

    fn read(&self, cache: &mut Cache, own: usize) -> Result<[Vec<f32>; 2]> {
        match &self.stored {
            Stored::Kernels(key) => Ok(cache.state(key).lock().read(&self.shape, own)),
            Stored::Arrays(key) => {
                let memory = cache.state(key).0.as_ref();
                let memory = memory.ok_or_else(|| Error::Transfer("it has no tokens".into()))?;
                let part = |array, axis, size: usize| {
                    ffi::to_floats(&ffi::narrow(array, axis, own * size..(own + 1) * size)?)
                };
                let [[_, channels], [values, _]] = self.shapes();
                Ok([part(&memory.history, 1, channels)?, part(&memory.matrices, 0, values)?])
            }
        }
    }
}

impl Portable for Groups {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut Outgoing) -> Result<()> {
        for (own, group) in self.part.clone().enumerate().filter(|_| span.is_last()) {
            let [history, matrices] = self.read(cache, own)?;
            out.write(HISTORY, group, &history, Dtype::Float32);
            out.write(MATRICES, group, &matrices, Dtype::Float32);
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &Incoming) -> Result<()> {
        if !span.is_last() {
            return Ok(());
        }
        let shapes = self.shapes();
        let [history, matrices] = shapes.map(|[rows, columns]| rows * columns);
        let read = |group| {
            Ok([from.read(HISTORY, group, history)?, from.read(MATRICES, group, matrices)?])
        };
        let groups = self.part.clone().map(read).collect::<Result<Vec<_>>>()?;
        match &self.stored {
            Stored::Kernels(key) => {
                *cache.state(key).lock() = RecurrentState::new(&self.shape, groups)
            }
            Stored::Arrays(key) => {
                let join = |list: usize, axis| {
                    let array = |group: &[Vec<f32>; 2]| {
                        Array::from_slice(&group[list], &ffi::dims(shapes[list]))
                    };
                    ops::concatenate(&groups.iter().map(array).collect::<Vec<_>>(), axis)
                };
                let memory = Memory { history: join(0, 1)?, matrices: join(1, 0)? };
                ffi::evaluate([&memory.history, &memory.matrices])?;
                cache.state(key).0 = Some(memory);
            }
        }
        Ok(())
    }
}
