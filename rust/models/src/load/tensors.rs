//! Reads tensors by name and expected shape, so that a bad checkpoint fails at load and says where.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::io::{self, BufReader, Read};
use std::ops::Range;

use exo_checkpoint::{
    self as checkpoint, Checkpoint, CheckpointError, ModelConfig, QuantConfig, TensorInfo,
};
use mlx_rs::{Array, Dtype};

use super::unread::ReadLog;
use crate::cache::{CacheCodec, CacheCosts, CacheRegistry, ListKey, ListShape, StateKey};
use crate::error::{Error, Result};
use crate::mlx::{Device, Partition, ffi};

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

/// A checkpoint, and what holds for all of its layers while one rank loads them.
pub(crate) struct Loader {
    pub(crate) checkpoint: Checkpoint,
    /// See [`text_prefix`].
    text_prefix: &'static str,
    /// What `config.json` calls the quantisation, for the error if we cannot read it.
    pub(crate) quant_method: Option<String>,
    pub(crate) quantization: QuantConfig,
    pub(crate) device: Device,
    /// Of the activations.
    pub(crate) dtype: Dtype,
    pub(crate) partition: Option<Partition>,
    pub(crate) kv_8bit: bool,
    /// Whether dense matrices take the activations' type as they are read.
    pub(crate) converts_matrices: bool,
    /// Whether the back end takes the [`super::NESTED_MODES`].
    pub(crate) takes_nested: bool,
    /// This rank's.
    pub(crate) layers: Range<usize>,
    pub(crate) caches: RefCell<CacheRegistry>,
    /// Read so far, which is what this rank holds.
    pub(crate) bytes: Cell<u64>,
    /// Has every tensor that [`Tensors::info`] has given.
    pub(crate) read_log: RefCell<ReadLog>,
}

impl Loader {
    /// With no layers and no split.
    pub(crate) fn new(
        checkpoint: Checkpoint,
        config: &ModelConfig,
        device: Device,
        dtype: Dtype,
    ) -> Self {
        Self {
            quant_method: config.quant_method.clone(),
            quantization: config.quantization.clone(),
            ..Self::plain(checkpoint, device, dtype)
        }
    }

    /// For what is no language model.
    pub(crate) fn plain(checkpoint: Checkpoint, device: Device, dtype: Dtype) -> Self {
        Self {
            text_prefix: text_prefix(&checkpoint),
            checkpoint,
            quant_method: None,
            quantization: QuantConfig::default(),
            device,
            dtype,
            partition: None,
            kv_8bit: false,
            converts_matrices: false,
            takes_nested: false,
            layers: 0..0,
            caches: RefCell::default(),
            bytes: Cell::default(),
            read_log: RefCell::default(),
        }
    }

    pub(crate) fn root(&self) -> Tensors<'_> {
        Tensors { loader: self, prefix: String::new() }
    }
}

/// The tensors under one prefix.
#[derive(Clone)]
pub(crate) struct Tensors<'a> {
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

impl<'a> Tensors<'a> {
    pub(crate) fn at(&self, name: impl Display) -> Self {
        Self { loader: self.loader, prefix: self.path(name) }
    }

    pub(crate) fn root(&self) -> Self {
        self.loader.root()
    }

    /// The language model, without its head.
    pub(crate) fn text(&self) -> Self {
        self.root().at(self.loader.text_prefix)
    }

    pub(crate) fn path(&self, name: impl Display) -> String {
        if self.prefix.is_empty() { name.to_string() } else { format!("{}.{name}", self.prefix) }
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.loader.checkpoint.contains(&self.path(name))
    }

    pub(crate) fn device(&self) -> Device {
        self.loader.device
    }

    /// Of the activations.
    pub(crate) fn dtype(&self) -> Dtype {
        self.loader.dtype
    }

    /// This rank's part of `units` things, which is all of them without tensor parallelism.
    pub(crate) fn part(&self, units: usize, what: &str) -> Result<Range<usize>> {
        self.loader.partition.as_ref().map_or(Ok(0..units), |partition| partition.part(units, what))
    }

    /// Gives the layer with this prefix a place in every cache. The prefix also names its records
    /// in a transfer, which `codec` writes and reads.
    pub(crate) fn declare_state<T, C: CacheCodec + 'static>(
        &self,
        costs: &CacheCosts,
        codec: impl FnOnce(StateKey<T>) -> C,
    ) -> StateKey<T> {
        self.loader.caches.borrow_mut().declare(&self.prefix, costs, codec)
    }

    /// Gives the layer a list of rows in every cache, on MLX's operations.
    pub(crate) fn declare_list(&self, shape: ListShape) -> ListKey {
        self.loader.caches.borrow().batcher.declare(shape)
    }

    /// As [`Self::declare_state`], for a layer that keeps nothing but such lists.
    pub(crate) fn declare_codec(&self, costs: &CacheCosts, codec: impl CacheCodec + 'static) {
        self.declare_state::<(), _>(costs, |_| codec);
    }

    /// Of the ranks that each hold all of a state, only this one exports it.
    pub(crate) fn is_first_rank(&self) -> bool {
        self.loader.partition.as_ref().is_none_or(|partition| partition.rank == 0)
    }

    pub(crate) fn fault(&self, name: &str, fault: impl Display) -> Error {
        Error::Tensor { name: self.path(name), fault: fault.to_string() }
    }

    pub(crate) fn info(&self, name: &str) -> Result<&'a TensorInfo> {
        let name = self.path(name);
        let info = self.loader.checkpoint.tensor(&name)?;
        self.loader.read_log.borrow_mut().note(name);
        Ok(info)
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
        self.device().weight_from(&kept, dtype, |bytes| self.copy(info, runs, bytes))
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

    /// A dense matrix that has been read, in the type that it is to be held in.
    pub(super) fn held(&self, matrix: Array) -> Result<Array> {
        if !self.loader.converts_matrices {
            return Ok(matrix);
        }
        let converted = self.like_activations(&matrix)?;
        let bytes = &self.loader.bytes;
        bytes.set(bytes.get() + converted.nbytes() as u64 - matrix.nbytes() as u64);
        Ok(converted)
    }

    /// Converts a small tensor to the type of the activations, so that it does not widen them.
    pub(crate) fn like_activations(&self, array: &Array) -> Result<Array> {
        let array = array.as_dtype(self.loader.dtype)?;
        ffi::evaluate([&array])?;
        Ok(array)
    }
}

fn text_prefix(checkpoint: &Checkpoint) -> &'static str {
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
