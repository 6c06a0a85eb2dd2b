//! Reads tensors by name and expected shape, so that a bad checkpoint fails at load and says where.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::io::{self, BufReader, Read};
use std::ops::Range;

use exo_hub::checkpoint::{self, Checkpoint, CheckpointError, TensorInfo};
use exo_kernels::Arena;
use mlx_rs::{Array, Dtype};
use serde_json::Value;

use crate::cache::{CacheCosts, CachePlan, StateKey};
use crate::config::Config;
use crate::portable::Portable;
use crate::{Backend, Error, Partition, Result, ffi};

/// Where checkpoints keep the language model: text-only ones, multimodal ones as published and
/// as converted for MLX, Nemotron's, and Idefics3's in both forms.
const TEXT_PREFIXES: [&str; 6] = [
    "model",
    "model.language_model",
    "language_model.model",
    "backbone",
    "model.text_model",
    "language_model",
];

/// Runs of a tensor that are shorter than this share a read, as a slice of columns has many.
const READ_BUFFER: usize = 64 << 10;

/// Everything that layers need while one model loads.
pub(crate) struct Loader {
    pub(crate) checkpoint: Checkpoint,
    pub(crate) config: Value,
    /// See [`text_prefix`].
    pub(crate) text_prefix: &'static str,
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

    pub(crate) fn root(&self) -> Self {
        Self { loader: self.loader, prefix: String::new() }
    }

    /// The language model, without its head.
    pub(crate) fn text(&self) -> Self {
        self.root().at(self.loader.text_prefix)
    }

    pub(crate) fn layer(&self, index: usize) -> Self {
        self.text().at("layers").at(index)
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

    /// Every layer that declares a state declares this too.
    pub(crate) fn declare_portable(&self, layer: impl Portable + 'static) {
        self.loader.caches.borrow_mut().portables.0.push((self.prefix.clone(), Box::new(layer)));
    }

    /// Of the ranks that each hold all of a state, this one speaks for the rest.
    pub(crate) fn is_first_rank(&self) -> bool {
        self.loader.partition.as_ref().is_none_or(|partition| partition.rank == 0)
    }

    pub(crate) fn fault(&self, name: &str, fault: impl Display) -> Error {
        Error::Tensor { name: self.path(name), fault: fault.to_string() }
    }

    pub(crate) fn info(&self, name: &str) -> Result<&'a TensorInfo> {
        Ok(self.loader.checkpoint.tensor(&self.path(name))?)
    }

    /// The tensor `name`, which must have this shape.
    pub(crate) fn shaped(&self, name: &str, shape: &[usize]) -> Result<&'a TensorInfo> {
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
        Ok(info)
    }

    pub(crate) fn float_type(&self, name: &str) -> Result<Dtype> {
        let found = self.info(name)?.dtype;
        float_type(found)
            .ok_or_else(|| self.fault(name, format!("has type {found:?}, not F32, F16 or BF16")))
    }

    /// A tensor of floats, in the type that it is stored in.
    pub(crate) fn floats(
        &self,
        name: &str,
        shape: &[usize],
        slice: Option<&Slice>,
    ) -> Result<Array> {
        self.read(name, shape, slice, self.float_type(name)?)
    }

    /// One float, which may be stored with no axes.
    pub(crate) fn scalar(&self, name: &str) -> Result<Array> {
        let info = if self.info(name)?.shape.is_empty() {
            self.info(name)
        } else {
            self.shaped(name, &[1])
        }?;
        let all = std::iter::once(0..info.dtype.size());
        ffi::array_from(&[1], self.float_type(name)?, |bytes| self.copy(info, all, bytes))
    }

    /// Reads straight into the array's buffer, and only the bytes that `slice` selects.
    pub(crate) fn read(
        &self,
        name: &str,
        shape: &[usize],
        slice: Option<&Slice>,
        dtype: Dtype,
    ) -> Result<Array> {
        let (info, whole) = (self.shaped(name, shape)?, Slice::new(0, 0..shape[0]));
        let slice @ &Slice { axis, .. } = slice.unwrap_or(&whole);
        let inner = shape[axis + 1..].iter().product::<usize>() * info.dtype.size();
        let runs = (0..shape[..axis].iter().product()).flat_map(|outer: usize| {
            let byte = move |index| (outer * shape[axis] + index) * inner;
            slice.ranges.iter().map(move |range| byte(range.start)..byte(range.end))
        });
        let mut kept = shape.to_vec();
        kept[axis] = slice.len();
        self.backend().device().weight_from(&kept, dtype, |bytes| self.copy(info, runs, bytes))
    }

    /// Fills `bytes` with these runs of a tensor's bytes, one after another.
    pub(crate) fn copy(
        &self,
        info: &TensorInfo,
        runs: impl Iterator<Item = Range<usize>>,
        mut bytes: &mut [u8],
    ) -> Result<()> {
        self.count_bytes(bytes.len());
        let copy = || -> io::Result<()> {
            let mut file =
                BufReader::with_capacity(READ_BUFFER, self.loader.checkpoint.file_of(info)?);
            file.seek_relative(info.bytes.start as i64)?;
            let (mut runs, mut position) = (runs.peekable(), 0);
            while let Some(mut run) = runs.next() {
                while let Some(next) = runs.next_if(|next| next.start == run.end) {
                    run.end = next.end;
                }
                file.seek_relative(run.start as i64 - position as i64)?;
                file.read_exact(bytes.split_off_mut(..run.len()).expect("room for every run"))?;
                position = run.end;
            }
            Ok(())
        };
        Ok(copy()
            .map_err(|source| CheckpointError::Io { path: info.path.to_path_buf(), source })?)
    }

    pub(crate) fn count_bytes(&self, bytes: usize) {
        self.loader.bytes.set(self.loader.bytes.get() + bytes as u64);
    }

    /// Converts a small tensor to the type of the activations, so that it does not widen them.
    pub(crate) fn like_activations(&self, array: &Array) -> Result<Array> {
        let array = array.as_dtype(self.loader.dtype)?;
        ffi::evaluate([&array])?;
        Ok(array)
    }
}

pub(crate) fn text_prefix(checkpoint: &Checkpoint) -> &'static str {
    let prefix_of = |name: &str| {
        // DeepSeek V4 is published with no prefix at all.
        if name.starts_with("layers.") {
            return Some("");
        }
        let (prefix, _) = name.split_once(".layers.")?;
        TEXT_PREFIXES.into_iter().find(|known| *known == prefix)
    };
    checkpoint.names().find_map(prefix_of).unwrap_or(TEXT_PREFIXES[0])
}

pub(crate) fn float_type(dtype: checkpoint::Dtype) -> Option<Dtype> {
    match dtype {
        checkpoint::Dtype::F32 => Some(Dtype::Float32),
        checkpoint::Dtype::F16 => Some(Dtype::Float16),
        checkpoint::Dtype::BF16 => Some(Dtype::Bfloat16),
        _ => None,
    }
}
