//! Reads tensors by name and expected shape, so that a bad checkpoint fails at load and says where.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use exo_hub::checkpoint::{self, Checkpoint, CheckpointError, TensorInfo};
use exo_kernels::Arena;
use mlx_rs::{Array, Dtype};
use serde_json::Value;

use crate::cache::{CacheCosts, CachePlan, StateKey};
use crate::config::Config;
use crate::{Backend, Error, Partition, Result, ffi};

/// Everything that layers need while one model loads.
pub(crate) struct Loader {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) config: Value,
    pub(crate) backend: Backend,
    pub(crate) partition: Option<Partition>,
    pub(crate) compact_kv: bool,
    /// This rank's.
    pub(crate) layers: Range<usize>,
    pub(crate) arena: RefCell<Arena>,
    pub(crate) caches: RefCell<CachePlan>,
    /// Read so far, which is what this rank holds.
    pub(crate) bytes: Cell<u64>,
    /// Of activations on MLX's operations.
    pub(crate) dtype: Dtype,
}

/// The tensors under one prefix.
#[derive(Clone)]
pub(crate) struct Weights<'a> {
    pub(crate) loader: &'a Loader,
    pub(crate) prefix: String,
}

/// The part of a tensor that a rank holds: some ranges of one axis, joined.
#[derive(Clone, Debug)]
pub(crate) struct Slice {
    pub(crate) axis: usize,
    pub(crate) ranges: Vec<Range<usize>>,
}

impl Slice {
    pub(crate) fn new(axis: usize, range: Range<usize>) -> Self {
        Self { axis, ranges: vec![range] }
    }

    pub(crate) fn len(&self) -> usize {
        self.ranges.iter().map(Range::len).sum()
    }
}

impl<'a> Weights<'a> {
    pub(crate) fn at(&self, name: impl Display) -> Self {
        Self { loader: self.loader, prefix: self.path(name) }
    }

    fn path(&self, name: impl Display) -> String {
        if self.prefix.is_empty() { name.to_string() } else { format!("{}.{name}", self.prefix) }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.loader.checkpoint.contains(&self.path(name))
    }

    pub(crate) fn config(&self) -> Config<'a> {
        Config(&self.loader.config)
    }

    pub(crate) fn backend(&self) -> &'a Backend {
        &self.loader.backend
    }

    /// This rank's part of `units` things, which is all of them without tensor parallelism.
    pub(crate) fn part(&self, units: usize, what: &str) -> Result<Range<usize>> {
        self.loader.partition.as_ref().map_or(Ok(0..units), |partition| partition.part(units, what))
    }

    pub(crate) fn declare_state<T>(&self, costs: &CacheCosts) -> StateKey<T> {
        self.loader.caches.borrow_mut().declare(costs)
    }

    pub(crate) fn fault(&self, name: &str, fault: impl Display) -> Error {
        Error::Tensor { name: self.path(name), fault: fault.to_string() }
    }

    pub(crate) fn info(&self, name: &str) -> Result<&'a TensorInfo> {
        Ok(self.loader.checkpoint.tensor(&self.path(name))?)
    }

    /// A tensor of floats, in the type that it is stored in.
    pub(crate) fn floats(
        &self,
        name: &str,
        shape: &[usize],
        slice: Option<&Slice>,
    ) -> Result<Array> {
        let found = self.info(name)?.dtype;
        let dtype = float_type(found)
            .ok_or_else(|| self.fault(name, format!("has type {found:?}, not F32, F16 or BF16")))?;
        self.read(name, shape, slice, dtype)
    }

    /// A tensor of packed codes, which must have type `expected`.
    pub(crate) fn codes(
        &self,
        name: &str,
        shape: &[usize],
        slice: Option<&Slice>,
        expected: Dtype,
    ) -> Result<Array> {
        match (self.info(name)?.dtype, expected) {
            (checkpoint::Dtype::U32, Dtype::Uint32) | (checkpoint::Dtype::U8, Dtype::Uint8) => {
                self.read(name, shape, slice, expected)
            }
            (found, _) => Err(self.fault(name, format!("has type {found:?}, not {expected:?}"))),
        }
    }

    /// Reads straight into the array's buffer, and only the bytes that `slice` selects.
    fn read(
        &self,
        name: &str,
        shape: &[usize],
        slice: Option<&Slice>,
        dtype: Dtype,
    ) -> Result<Array> {
        let info = self.info(name)?;
        if info.shape != shape {
            return Err(self.fault(
                name,
                format!("has shape {:?}, where config.json implies {shape:?}", info.shape),
            ));
        }
        if shape.iter().any(|&size| i32::try_from(size).is_err()) {
            return Err(self.fault(name, "is too large for MLX"));
        }
        let whole = Slice::new(0, 0..shape[0]);
        let slice = slice
            .filter(|slice| slice.ranges != std::slice::from_ref(&(0..shape[slice.axis])))
            .unwrap_or(&whole);
        let inner = shape[slice.axis + 1..].iter().product::<usize>() * info.dtype.size();
        let mut kept = shape.to_vec();
        kept[slice.axis] = slice.len();

        let io = |source| CheckpointError::Io { path: info.path.to_path_buf(), source };
        let file = File::open(&info.path).map_err(io)?;
        let array = ffi::array_from(&kept, dtype, |mut bytes| {
            for outer in 0..shape[..slice.axis].iter().product() {
                for range in &slice.ranges {
                    let (run, rest) = std::mem::take(&mut bytes).split_at_mut(range.len() * inner);
                    let offset = (outer * shape[slice.axis] + range.start) * inner;
                    file.read_exact_at(run, info.bytes.start + offset as u64).map_err(io)?;
                    bytes = rest;
                }
            }
            Ok(())
        })?;
        self.loader.bytes.set(self.loader.bytes.get() + array.nbytes() as u64);
        Ok(array)
    }

    /// Converts a small tensor to the type of the activations, so that it does not widen them.
    pub(crate) fn like_activations(&self, array: &Array) -> Result<Array> {
        let array = array.as_dtype(self.loader.dtype)?;
        ffi::evaluate([&array])?;
        Ok(array)
    }
}

pub(crate) fn float_type(dtype: checkpoint::Dtype) -> Option<Dtype> {
    match dtype {
        checkpoint::Dtype::F32 => Some(Dtype::Float32),
        checkpoint::Dtype::F16 => Some(Dtype::Float16),
        checkpoint::Dtype::BF16 => Some(Dtype::Bfloat16),
        _ => None,
    }
}
