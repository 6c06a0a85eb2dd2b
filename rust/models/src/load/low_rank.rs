//! Reads an adapter's updates, and this rank's part of each.

use std::collections::HashMap;

use exo_checkpoint::{Adaptation, Factor, HeaderEntry, Update, module_key};
use mlx_rs::{Array, Dtype};

use super::matrix::Matrix;
use super::stored::StoredMatrix;
use super::tensors::{Slice, Tensors, float_type};
use crate::error::{Error, Result};
use crate::mlx::ffi;

/// So many rows of a matrix are held in float32 at a time.
pub(super) const BLOCK_ROWS: usize = 1024;

/// `up * down` is what a matrix gains, or each of a stack.
pub(crate) struct LowRank {
    /// `[rank, inputs]`.
    pub(crate) down: Array,
    /// `[outputs, rank]`, with the adapter's scale.
    pub(crate) up: Array,
}

impl LowRank {
    /// In the type of the activations, to be held from now on.
    pub(crate) fn kept(self, tensors: &Tensors) -> Result<Self> {
        Ok(Self { down: tensors.keep(&self.down)?, up: tensors.keep(&self.up)? })
    }
}

/// The update of one matrix, whose shape has been checked.
#[derive(Clone)]
pub(crate) struct StoredUpdate<'a> {
    tensors: Tensors<'a>,
    update: &'a Update,
}

impl<'a> Tensors<'a> {
    /// What the adapter adds to the matrix under this prefix, if anything.
    pub(crate) fn update(&self, shape: [usize; 2]) -> Result<Option<StoredUpdate<'a>>> {
        let Some(adaptation) = self.loader.checkpoint.adaptation() else { return Ok(None) };
        let key = module_key(&self.prefix);
        let Some(update) = adaptation.updates.get(&key) else { return Ok(None) };
        if update.shape != shape {
            let fault =
                format!("adapts a matrix of {:?}, where the base has {shape:?}", update.shape);
            return Err(Error::Tensor { name: update.down.tensor.name.clone(), fault });
        }
        self.loader.read_log.borrow_mut().note_update(key);
        Ok(Some(StoredUpdate { tensors: self.clone(), update }))
    }

    /// A matrix that the adapter has trained in full is often float32, and would widen the
    /// activations.
    pub(crate) fn no_wider(&self, matrix: Matrix) -> Result<Matrix> {
        let adaptation = self.loader.checkpoint.adaptation();
        let is_replaced = adaptation.is_some_and(|it| it.replaced.contains(&self.path("weight")));
        match matrix {
            Matrix::Dense(array) if is_replaced && self.dtype() != Dtype::Float32 => {
                self.loader.bytes.set(self.loader.bytes.get() - array.nbytes() as u64);
                self.keep(&array).map(Matrix::Dense)
            }
            matrix => Ok(matrix),
        }
    }

    /// A computed weight in the type of the activations, which counts among this rank's.
    pub(crate) fn keep(&self, array: &Array) -> Result<Array> {
        let array = self.like_activations(&array.contiguous()?)?;
        self.count_bytes(array.nbytes());
        Ok(array)
    }

    /// For what is read only to compute a weight from it.
    pub(crate) fn uncounted<T>(&self, read: impl FnOnce() -> Result<T>) -> Result<T> {
        let held = self.loader.bytes.get();
        let result = read();
        self.loader.bytes.set(held);
        result
    }

    fn adaptation(&self) -> &'a Adaptation {
        self.loader.checkpoint.adaptation().expect("an update comes from an adapter")
    }

    /// All values of one of the adapter's tensors.
    fn adapter_floats(&self, tensor: &HeaderEntry) -> Result<Vec<f32>> {
        let info = self.adaptation().locate(tensor);
        let dtype = float_type(info.dtype).expect("an adapter has only floats");
        let count: usize = info.shape.iter().product();
        let all = std::iter::once(0..count * info.dtype.size());
        let read = || ffi::array_from(&[count], dtype, |bytes| self.copy(&info, all, bytes));
        ffi::to_floats(&self.uncounted(read)?)
    }
}

impl<'a> StoredUpdate<'a> {
    pub(crate) fn is_dora(&self) -> bool {
        self.update.magnitude.is_some()
    }

    /// For `slice` of the matrix, in float32.
    pub(crate) fn read(&self, slice: Option<&Slice>) -> Result<LowRank> {
        let stack = Self::read_all(&[Some(self.clone())], slice)?.expect("there is an update");
        Ok(LowRank { down: stack.down.squeeze_axes(&[0])?, up: stack.up.squeeze_axes(&[0])? })
    }

    /// As [`Self::read`], for a stack. Zeros make up for a lower rank, or for no update.
    pub(crate) fn read_all(all: &[Option<Self>], slice: Option<&Slice>) -> Result<Option<LowRank>> {
        let present = all.iter().flatten();
        let Some(Self { tensors, update }) = present.max_by_key(|it| it.update.rank) else {
            return Ok(None);
        };
        let [rows, columns] = [0, 1].map(|axis| indices(slice, axis, update.shape[axis]));
        let rank = update.rank;
        let mut down = vec![0.0; all.len() * rank * columns.len()];
        let mut up = vec![0.0; all.len() * rows.len() * rank];
        // The experts of a layer may share their tensors.
        let mut read = HashMap::new();
        let places = down.chunks_mut(rank * columns.len()).zip(up.chunks_mut(rows.len() * rank));
        for (stored, (down, up)) in all.iter().zip(places) {
            let Some(Self { update, .. }) = stored else { continue };
            for Factor { tensor, .. } in [&update.down, &update.up] {
                if !read.contains_key(&tensor.name) {
                    read.insert(&tensor.name, tensors.adapter_floats(tensor)?);
                }
            }
            let (a, b) = (&read[&update.down.tensor.name], &read[&update.up.tensor.name]);
            for line in 0..update.rank {
                for (at, &column) in columns.iter().enumerate() {
                    down[line * columns.len() + at] = a[update.down.index(line, column)];
                }
                for (at, &row) in rows.iter().enumerate() {
                    up[at * rank + line] =
                        update.scale * b[update.up.index(line, update.output_of(row))];
                }
            }
        }
        Ok(Some(LowRank {
            down: Array::from_slice(&down, &ffi::dims([all.len(), rank, columns.len()])),
            up: Array::from_slice(&up, &ffi::dims([all.len(), rows.len(), rank])),
        }))
    }

    /// The adapted matrix's `rows` in float32, given those of the base.
    pub(crate) fn merge(&self, base: &Array, rows: Option<&Slice>) -> Result<Array> {
        let LowRank { down, up } = self.read(rows)?;
        let merged = base.add(up.matmul(down)?)?;
        let Some(magnitudes) = self.magnitudes(rows)? else { return Ok(merged) };
        Ok(merged.multiply(magnitudes.divide(lengths(&merged)?)?.expand_dims(1)?)?)
    }

    /// `[outputs]`: what DoRA multiplies each output in `slice` by. That depends on whole rows.
    pub(crate) fn gains(
        &self,
        base: &StoredMatrix,
        slice: Option<&Slice>,
    ) -> Result<Option<Array>> {
        let Some(magnitudes) = self.magnitudes(slice)? else { return Ok(None) };
        let outputs = self.update.shape[0];
        let LowRank { down, up } = self.read(None)?;
        let mut all = Vec::with_capacity(outputs);
        for first in (0..outputs).step_by(BLOCK_ROWS) {
            let rows = first..outputs.min(first + BLOCK_ROWS);
            let gained = ffi::narrow(&up, 0, rows.clone())?.matmul(&down)?;
            let merged = base.to_floats(Some(&Slice::new(0, rows)))?.add(gained)?;
            all.extend(ffi::to_floats(&lengths(&merged)?)?);
        }
        Ok(Some(magnitudes.divide(of_rows(&all, slice))?))
    }

    fn magnitudes(&self, slice: Option<&Slice>) -> Result<Option<Array>> {
        let Some(tensor) = &self.update.magnitude else { return Ok(None) };
        let stored = self.tensors.adapter_floats(tensor)?;
        let by_row = (0..stored.len()).map(|row| stored[self.update.output_of(row)]);
        Ok(Some(of_rows(&by_row.collect::<Vec<_>>(), slice)))
    }
}

impl StoredMatrix<'_> {
    /// `slice` of the matrix in float32, which does not count as held.
    pub(crate) fn to_floats(&self, slice: Option<&Slice>) -> Result<Array> {
        match self.tensors.uncounted(|| self.read_for_mlx(slice))? {
            Matrix::Dense(matrix) => Ok(matrix.as_dtype(Dtype::Float32)?),
            Matrix::Quantized(matrix) => {
                let rows = mlx_rs::ops::arange::<_, i32>(0, matrix.codes.dim(0), None)?;
                matrix.rows(&rows, Dtype::Float32)
            }
        }
    }
}

/// What `slice` keeps of an axis of this size.
fn indices(slice: Option<&Slice>, axis: usize, size: usize) -> Vec<usize> {
    match slice.filter(|slice| slice.axis == axis) {
        Some(slice) => slice.ranges.iter().cloned().flatten().collect(),
        None => (0..size).collect(),
    }
}

fn of_rows(values: &[f32], slice: Option<&Slice>) -> Array {
    let kept: Vec<f32> =
        indices(slice, 0, values.len()).into_iter().map(|row| values[row]).collect();
    Array::from_slice(&kept, &[ffi::dim(kept.len())])
}

/// Of each row. One of zeros then stays so, where it would become NaN.
fn lengths(matrix: &Array) -> Result<Array> {
    let lengths = matrix.square()?.sum_axis(1, false)?.sqrt()?;
    Ok(mlx_rs::ops::maximum(lengths, Array::from_f32(1e-20))?)
}
