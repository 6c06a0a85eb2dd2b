//! A table of embeddings that stays in its file. Rows are read as they are needed, and only the
//! system's file cache keeps any.

use std::ffi::CStr;
use std::path::PathBuf;
use std::{io, thread};

use exo_checkpoint::{CheckpointError, Dtype as StoredType, TensorData};
use mlx_rs::{Array, Dtype};

use super::matrix::Matrix;
use super::stored::StoredMatrix;
use super::tensors::Tensors;
use crate::cache::index_array;
use crate::error::Result;
use crate::mlx::ffi::{self, Quantized};

/// Each read waits for the disk, which serves many at once in about the same time.
const MAX_THREADS: usize = 16;
const MIN_ROWS_PER_THREAD: usize = 4;
const MXFP8_GROUP: usize = 32;

pub(crate) struct DiskTable {
    values: Rows,
    quantization: Option<Quantization>,
    /// Of the activations.
    dtype: Dtype,
}

struct Quantization {
    scales: Rows,
    biases: Option<Rows>,
    mode: &'static CStr,
    group: usize,
    bits: usize,
}

impl DiskTable {
    pub(crate) fn open(tensors: &Tensors, shape @ [count, width]: [usize; 2]) -> Result<Self> {
        let dtype = tensors.dtype();
        // FP8 with a power of two for each group of a row is MLX's mxfp8, byte for byte.
        if tensors.info("weight")?.dtype == StoredType::F8E4M3 {
            let name = if tensors.has("scales") { "scales" } else { "scale" };
            tensors.shaped("weight", &shape)?;
            let found = tensors.shaped(name, &[count, width / MXFP8_GROUP])?.dtype;
            if !matches!(found, StoredType::F8E8M0 | StoredType::U8) || width % MXFP8_GROUP != 0 {
                let fault = format!("must have an F8_E8M0 for every {MXFP8_GROUP} values");
                return Err(tensors.fault(name, fault));
            }
            let scales = Rows::open(tensors, name, [count, width / MXFP8_GROUP], Dtype::Uint8)?;
            let quantization =
                Quantization { scales, biases: None, mode: c"mxfp8", group: MXFP8_GROUP, bits: 8 };
            let values = Rows::open(tensors, "weight", [count, width / 4], Dtype::Uint32)?;
            return Ok(Self { values, quantization: Some(quantization), dtype });
        }
        // The first row shows what all are like.
        let like = |name, row: &Array| Rows::open(tensors, name, [count, row.size()], row.dtype());
        Ok(match StoredMatrix::find(tensors, shape)?.rows(0, 1, 1).read(None)? {
            Matrix::Dense(row) => Self { values: like("weight", &row)?, quantization: None, dtype },
            Matrix::Quantized(Quantized { codes, scales, biases, mode, group, bits, .. }) => {
                let scales = like("scales", &scales)?;
                let biases = biases.map(|biases| like("biases", &biases)).transpose()?;
                let quantization = Some(Quantization { scales, biases, mode, group, bits });
                Self { values: like("weight", &codes)?, quantization, dtype }
            }
        })
    }

    /// `[rows.len(), width]`, in the type of the activations.
    pub(crate) fn read(&self, rows: &[usize]) -> Result<Array> {
        let codes = self.values.read(rows)?;
        let Some(Quantization { scales, biases, mode, group, bits }) = &self.quantization else {
            return Ok(codes.as_dtype(self.dtype)?);
        };
        let scales = scales.read(rows)?;
        let biases = biases.as_ref().map(|biases| biases.read(rows)).transpose()?;
        let read =
            Quantized { codes, scales, biases, factors: None, mode, group: *group, bits: *bits };
        read.rows(&index_array(0..rows.len()), self.dtype)
    }
}

/// Those of one tensor.
struct Rows {
    data: TensorData,
    path: PathBuf,
    /// In values of `dtype`.
    length: usize,
    dtype: Dtype,
}

impl Rows {
    fn open(
        tensors: &Tensors,
        name: &str,
        [count, length]: [usize; 2],
        dtype: Dtype,
    ) -> Result<Self> {
        let info = tensors.info(name)?;
        if info.bytes.end - info.bytes.start != (count * length * ffi::size_of(dtype)) as u64 {
            return Err(tensors.fault(name, "is in a format that cannot be read row by row"));
        }
        let path = info.path.to_path_buf();
        match tensors.loader.checkpoint.data_of(info) {
            Ok(data) => Ok(Self { data, path, length, dtype }),
            Err(source) => Err(CheckpointError::Io { path, source }.into()),
        }
    }

    fn read(&self, rows: &[usize]) -> Result<Array> {
        let row_bytes = self.length * ffi::size_of(self.dtype);
        let share = rows.len().div_ceil(MAX_THREADS).max(MIN_ROWS_PER_THREAD);
        let read_share = |(rows, bytes): (&[usize], &mut [u8])| {
            let mut places = rows.iter().zip(bytes.chunks_exact_mut(row_bytes));
            places.try_for_each(|(row, bytes)| self.data.read_at((row * row_bytes) as u64, bytes))
        };
        ffi::array_from(&[rows.len(), self.length], self.dtype, |bytes| {
            let outcome = thread::scope(|scope| -> io::Result<()> {
                let mut shares = rows.chunks(share).zip(bytes.chunks_mut(share * row_bytes));
                let own = shares.next();
                let spawn = |it| thread::Builder::new().spawn_scoped(scope, move || read_share(it));
                let others = shares.map(spawn).collect::<io::Result<Vec<_>>>()?;
                own.map_or(Ok(()), read_share)?;
                others.into_iter().try_for_each(|it| it.join().expect("a read does not panic"))
            });
            Ok(outcome.map_err(|source| CheckpointError::Io { path: self.path.clone(), source })?)
        })
    }
}
