//! Finds a matrix in the checkpoint, under any of the names and formats that are published.

use std::ffi::CStr;
use std::ops::Range;
use std::rc::Rc;

use exo_checkpoint::{Dtype as StoredType, Encoding, FOREIGN_FORMATS, TensorInfo};
use mlx_rs::{Array, Dtype};

use super::foreign::Foreign;
use super::low_rank::StoredUpdate;
use super::matrix::{LinearWeights, Matrix, NESTED_MODES};
use super::tensors::{Slice, Tensors, float_type};
use super::transposed::copy_transposed;
use crate::error::{Error, Result};
use crate::mlx::ffi::{self, Quantized};

/// What follows a matrix's own name in those of its tensors.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Suffixes {
    values: &'static str,
    scales: &'static str,
    bias: &'static str,
}

const USUAL: Suffixes = Suffixes { values: ".weight", scales: ".scales", bias: ".bias" };
/// Integer codes stand for signed values here, and have no table of biases.
const COMPRESSED_TENSORS: Suffixes =
    Suffixes { values: ".weight_packed", scales: ".weight_scale", bias: ".bias" };
/// gpt-oss's experts, whose codes have an axis for the groups of a row.
const BLOCKS: Suffixes = Suffixes { values: "_blocks", scales: "_scales", bias: "_bias" };
/// Experts that transformers keeps as one parameter.
const BARE: Suffixes = Suffixes { values: "", scales: "_scales", bias: "_bias" };

#[derive(Clone, Copy, PartialEq, Eq)]
struct Quantization {
    mode: &'static CStr,
    group: usize,
    bits: usize,
}

/// Rows of one tensor: all of them, or those of one entry of a stack.
#[derive(Clone, Copy)]
struct Table<'a> {
    info: &'a TensorInfo,
    dtype: Dtype,
    /// In values of `dtype`.
    row_length: usize,
    first_row: usize,
    /// Whether the tensor is a stack of floats whose last two axes are swapped.
    is_transposed: bool,
}

/// One matrix, whose tensors have been checked and not yet read.
#[derive(Clone)]
pub(crate) struct StoredMatrix<'a> {
    pub(crate) tensors: Tensors<'a>,
    /// `[outputs, inputs]`.
    shape: [usize; 2],
    /// The tables may hold rows of another matrix in between.
    row_step: usize,
    quantization: Option<Quantization>,
    values: Table<'a>,
    scales: Option<Table<'a>>,
    /// Of affine groups.
    biases: Option<Table<'a>>,
    /// What the projection adds to its outputs.
    bias: Option<Table<'a>>,
    /// Set for a format that MLX lacks. `values` then says only which rows are this matrix's.
    foreign: Option<Rc<Foreign<'a>>>,
}

/// This rank's part of a projection, not yet read.
pub(crate) struct LinearShard<'a> {
    pub(crate) stored: StoredMatrix<'a>,
    pub(crate) slice: Option<Slice>,
    /// A bias that the checkpoint has is then used, even if `config.json` does not announce it.
    pub(crate) with_bias: bool,
    /// An adapter's, which [`Self::read`] leaves out.
    pub(crate) update: Option<StoredUpdate<'a>>,
}

impl LinearShard<'_> {
    pub(crate) fn read(&self) -> Result<LinearWeights> {
        let slice = self.slice.as_ref();
        let matrix = self.stored.read(slice)?;
        let bias = if self.with_bias {
            StoredMatrix::read_biases(std::slice::from_ref(&self.stored), slice)?
        } else {
            None
        };
        Ok(LinearWeights { matrix, bias })
    }
}

/// Looks up the tensors of one matrix, or of one stack of them.
struct Finder<'a, 'b> {
    tensors: &'b Tensors<'a>,
    /// The axes before the columns.
    leading: &'b [usize],
}

impl<'a> Finder<'a, '_> {
    fn name(&self, suffix: &str) -> String {
        format!("{}{suffix}", self.tensors.prefix)
    }

    fn has(&self, suffix: &str) -> bool {
        self.tensors.root().has(&self.name(suffix))
    }

    fn info(&self, suffix: &str) -> Result<&'a TensorInfo> {
        self.tensors.root().info(&self.name(suffix))
    }

    fn fault(&self, suffix: &str, fault: String) -> Error {
        self.tensors.root().fault(&self.name(suffix), fault)
    }

    /// `row` is the shape after the leading axes.
    fn table(&self, suffix: &str, row: &[usize], dtype: Dtype) -> Result<Table<'a>> {
        let info = self.tensors.root().shaped(&self.name(suffix), &[self.leading, row].concat())?;
        let row_length = row.iter().product::<usize>() * info.dtype.size() / ffi::size_of(dtype);
        Ok(Table { info, dtype, row_length, first_row: 0, is_transposed: false })
    }

    fn floats(&self, suffix: &str, row: &[usize]) -> Result<Table<'a>> {
        self.table(suffix, row, self.tensors.root().float_type(&self.name(suffix))?)
    }

    /// Shapes tell the bits and the group, and the scales' type the mode. That holds for every
    /// per-layer override too, whatever name `config.json` lists it under.
    fn quantization(&self, suffixes: Suffixes, inputs: usize) -> Result<Quantization> {
        let (values, scales) = (self.info(suffixes.values)?, self.info(suffixes.scales)?);
        let per_row = |info: &TensorInfo| {
            info.shape
                .iter()
                .skip(self.leading.len())
                .fold(1, |all, &size| size.saturating_mul(all))
        };
        let words = per_row(values) / (4 / values.dtype.size()).max(1);
        let groups = per_row(scales);
        let bits = words.saturating_mul(32) / inputs;
        let group = inputs.checked_div(groups).unwrap_or(0);
        let mode = match (float_type(scales.dtype), scales.dtype.size(), bits, group) {
            (None, 1, 4, 32) => c"mxfp4",
            (None, 1, 4, 16) => c"nvfp4",
            (None, 1, 8, 32) => c"mxfp8",
            // Only MLX lets a code straddle two words.
            (Some(_), _, 3 | 5 | 6, 32 | 64 | 128) if suffixes == USUAL => c"affine",
            (Some(_), _, 2 | 4 | 8, 32 | 64 | 128) => c"affine",
            _ => {
                let fault = format!(
                    "has {words} words and {groups} scales a row, which fits no quantisation of {inputs} columns"
                );
                return Err(self.fault(suffixes.values, fault));
            }
        };
        if !inputs.is_multiple_of(group.max(32)) {
            let fault = format!("cannot end at column {inputs}, inside a group of {group}");
            return Err(self.fault(suffixes.values, fault));
        }
        Ok(Quantization { mode, group, bits })
    }

    fn codes(&self, suffixes: Suffixes, inputs: usize, bits: usize) -> Result<Table<'a>> {
        let row = match self.info(suffixes.values)?.dtype {
            StoredType::U8 if suffixes == BLOCKS => vec![inputs / 32, 4 * bits],
            StoredType::U8 => vec![inputs * bits / 8],
            StoredType::U32 | StoredType::I32 => vec![inputs * bits / 32],
            found => {
                return Err(self.fault(suffixes.values, format!("has type {found:?}, not U32")));
            }
        };
        self.table(suffixes.values, &row, Dtype::Uint32)
    }

    /// The first matrix.
    fn find(&self, shape @ [_, inputs]: [usize; 2]) -> Result<StoredMatrix<'a>> {
        let named =
            [COMPRESSED_TENSORS, BLOCKS, BARE].into_iter().find(|names| self.has(names.values));
        let suffixes = named.unwrap_or(USUAL);
        let encoding = self.encoding().filter(|_| suffixes != BLOCKS);
        self.refuse_foreign(&encoding.map_or(vec![suffixes.scales], Encoding::suffixes))?;
        let (mut quantization, mut scales, mut biases, mut foreign) = (None, None, None, None);
        let values = if let Some(encoding) = encoding {
            foreign = Some(Rc::new(Foreign::find(self.tensors, encoding, self.leading, inputs)?));
            let info = self.info(encoding.suffixes()[0])?;
            Table { info, dtype: Dtype::Uint8, row_length: 0, first_row: 0, is_transposed: false }
        } else if self.has(suffixes.scales) {
            let found = self.quantization(suffixes, inputs)?;
            quantization = Some(found);
            let Quantization { mode, group, bits } = found;
            let row = &[inputs / group];
            if mode != c"affine" {
                scales = Some(self.table(suffixes.scales, row, Dtype::Uint8)?);
            } else {
                let scale_table = self.floats(suffixes.scales, row)?;
                scales = Some(scale_table);
                if suffixes != COMPRESSED_TENSORS {
                    let bias_table = self.floats(".biases", row)?;
                    if bias_table.dtype != scale_table.dtype {
                        let fault = "has another type than its scales";
                        return Err(self.fault(".biases", fault.into()));
                    }
                    biases = Some(bias_table);
                }
            }
            self.codes(suffixes, inputs, bits)?
        } else {
            self.floats(suffixes.values, &[inputs])?
        };
        let bias = self.has(suffixes.bias).then(|| self.floats(suffixes.bias, &[])).transpose()?;
        let tensors = self.tensors.clone();
        Ok(StoredMatrix {
            tensors,
            shape,
            row_step: 1,
            quantization,
            values,
            scales,
            biases,
            bias,
            foreign,
        })
    }

    fn encoding(&self) -> Option<Encoding> {
        let checkpoint = &self.tensors.loader.checkpoint;
        let stored = |suffix: &str| self.has(suffix).then(|| checkpoint.tensor(&self.name(suffix)));
        Encoding::of(|suffix| Some(stored(suffix)?.ok()?.dtype))
    }

    /// Says so, where a missing or misshapen tensor would only puzzle.
    fn refuse_foreign(&self, own: &[&str]) -> Result<()> {
        let is_foreign = |suffix: &&str| !own.contains(suffix) && self.has(suffix);
        let mut foreign = FOREIGN_FORMATS.into_iter().map(|(suffix, _)| suffix);
        let Some(suffix) = foreign.find(is_foreign) else { return Ok(()) };
        // Its shard may only be absent.
        self.info(suffix)?;
        let method = self.tensors.loader.quant_method.as_deref();
        let fault = format!(
            "belongs to a form of {} quantisation that is not supported; use an MLX or unquantised copy of the model",
            method.unwrap_or("weight")
        );
        Err(self.fault(suffix, fault))
    }
}

impl<'a> StoredMatrix<'a> {
    /// Whether the checkpoint has a matrix, or a stack of them, under this prefix.
    pub(crate) fn exists(tensors: &Tensors) -> bool {
        let finder = Finder { tensors, leading: &[] };
        [USUAL, COMPRESSED_TENSORS, BLOCKS, BARE].iter().any(|names| finder.has(names.values))
            || FOREIGN_FORMATS.iter().any(|(suffix, _)| finder.has(suffix))
    }

    /// `shape` is `[outputs, inputs]`.
    pub(crate) fn find(tensors: &Tensors<'a>, shape: [usize; 2]) -> Result<Self> {
        Finder { tensors, leading: &shape[..1] }.find(shape)
    }

    /// The entries of `[count, outputs, inputs]`.
    pub(crate) fn find_stack(
        tensors: &Tensors<'a>,
        count: usize,
        shape: [usize; 2],
    ) -> Result<Vec<Self>> {
        let first = Finder { tensors, leading: &[count, shape[0]] }.find(shape)?;
        Ok((0..count).map(|entry| first.rows(entry * shape[0], 1, shape[0])).collect())
    }

    /// As [`Self::find_stack`], for floats or FP8 that are stored as `[count, inputs, outputs]`.
    pub(crate) fn find_transposed_stack(
        tensors: &Tensors<'a>,
        count: usize,
        shape @ [outputs, inputs]: [usize; 2],
    ) -> Result<Vec<Self>> {
        let finder = Finder { tensors, leading: &[count, inputs] };
        let stored = finder.find([inputs, outputs])?;
        let foreign = stored.foreign.as_ref().and_then(|it| it.transposed()).map(Rc::new);
        let is_packed =
            stored.quantization.is_some() || foreign.is_some() != stored.foreign.is_some();
        if is_packed || stored.bias.is_some() {
            let fault = "is transposed, and so can be neither packed nor have a bias";
            return Err(finder.fault("", fault.into()));
        }
        let values = Table { row_length: inputs, is_transposed: true, ..stored.values };
        let first = Self { shape, values, foreign, ..stored };
        Ok((0..count).map(|entry| first.rows(entry * outputs, 1, outputs)).collect())
    }

    /// The matrix of `count` rows that lie `step` apart, from `first` on.
    pub(crate) fn rows(&self, first: usize, step: usize, count: usize) -> Self {
        let skip = |table: Table<'a>| Table {
            first_row: table.first_row + first * self.row_step,
            ..table
        };
        Self {
            shape: [count, self.shape[1]],
            row_step: self.row_step * step,
            values: skip(self.values),
            scales: self.scales.map(skip),
            biases: self.biases.map(skip),
            bias: self.bias.map(skip),
            ..self.clone()
        }
    }

    /// For a projection that `config.json` says has a bias.
    pub(crate) fn require_bias(&self) -> Result<()> {
        if self.bias.is_none() {
            self.tensors.info("bias")?;
        }
        Ok(())
    }

    /// This rank's part of the columns, in whole groups.
    pub(crate) fn column_part(&self, what: &str) -> Result<Range<usize>> {
        let part_in = |step: usize| -> Result<_> {
            let part = self.tensors.part(self.shape[1] / step, what)?;
            Ok(part.start * step..part.end * step)
        };
        let [best, least] = self.column_steps();
        part_in(best).or_else(|_| part_in(least))
    }

    /// The columns that a split should keep together, and those that it must.
    fn column_steps(&self) -> [usize; 2] {
        match &self.foreign {
            Some(foreign) => foreign.column_steps(),
            None => [self.quantization.map_or(1, |quantization| quantization.group.max(32)); 2],
        }
    }

    /// The rows and the columns that `slice` keeps.
    fn kept(&self, slice: Option<&Slice>) -> [Slice; 2] {
        [0, 1].map(|axis| {
            let cut = slice.filter(|slice| slice.axis == axis).cloned();
            cut.unwrap_or(Slice::new(axis, 0..self.shape[axis]))
        })
    }

    /// `slice` of the matrix, as the back end takes it.
    pub(crate) fn read(&self, slice: Option<&Slice>) -> Result<Matrix> {
        let takes_nested = self.tensors.loader.takes_nested;
        let Some(nested) = self.values.info.nested().filter(|_| takes_nested) else {
            return self.read_for_mlx(slice);
        };
        let found = NESTED_MODES.into_iter().find(|(kind, ..)| *kind == nested.kind);
        let ((_, mode, _), bits) = found.zip(nested.kind.nested_bits()).expect("a K-quant");
        let [codes, factors] = [&nested.codes, &nested.factors].map(|info| Table {
            info,
            row_length: info.shape[info.shape.len() - 1],
            ..self.values
        });
        let stored = StoredMatrix {
            quantization: Some(Quantization { mode, group: 32, bits }),
            values: codes,
            scales: Some(factors),
            biases: None,
            ..self.clone()
        };
        StoredMatrix::read_all(&[stored], &[], slice)
    }

    /// The same, as MLX's operations take it.
    pub(crate) fn read_for_mlx(&self, slice: Option<&Slice>) -> Result<Matrix> {
        Self::read_all(std::slice::from_ref(self), &[], slice)
    }

    /// `slice` of each matrix, behind the axes `leading`. They go straight to their places, so
    /// stacking them takes no memory.
    pub(crate) fn read_all(
        all: &[Self],
        leading: &[usize],
        slice: Option<&Slice>,
    ) -> Result<Matrix> {
        let first = &all[0];
        first.check_alike(all)?;
        let cuts = slice.iter().filter(|slice| slice.axis == 1).flat_map(|slice| &slice.ranges);
        let mut edges = cuts.flat_map(|range| [range.start, range.end]);
        if let Some(edge) = edges.find(|edge| !edge.is_multiple_of(first.column_steps()[1])) {
            let fault = format!("cannot be split at column {edge}, inside a quantised group");
            return Err(first.tensors.fault("weight", fault));
        }
        if first.foreign.is_some() {
            let parts = all.iter().map(|stored| {
                assert_eq!(stored.row_step, 1, "only gpt-oss's blocks alternate their rows");
                let foreign = stored.foreign.as_deref().expect("all are stored alike");
                (foreign, foreign.window(stored.values.first_row, stored.kept(slice)))
            });
            return Foreign::read_all(&first.tensors, &parts.collect::<Vec<_>>(), leading);
        }
        let read = |table| Self::read_tables(all, leading, slice, table);
        let values = read(|stored| Some(stored.values))?.expect("every matrix has values");
        let (Some(Quantization { mode, group, bits }), Some(scales)) =
            (first.quantization, read(|stored| stored.scales)?)
        else {
            return Ok(Matrix::Dense(first.tensors.held(values)?));
        };
        let mut biases = read(|stored| stored.biases)?;
        if mode == c"affine" && biases.is_none() {
            let lowest = Array::from_f32(-f32::from(1u8 << (bits - 1))).as_dtype(scales.dtype())?;
            let implied = scales.multiply(lowest)?;
            ffi::evaluate([&implied])?;
            biases = Some(implied);
            first.tensors.count_bytes(scales.nbytes());
        }
        Ok(Matrix::Quantized(Quantized {
            codes: values,
            scales,
            biases,
            factors: None,
            mode,
            group,
            bits,
        }))
    }

    /// `[matrices, 1, outputs]`: the biases that go with `slice`, if there are any.
    pub(crate) fn read_biases(all: &[Self], slice: Option<&Slice>) -> Result<Option<Array>> {
        let rows = slice.filter(|slice| slice.axis == 0);
        let biases = Self::read_tables(all, &[all.len()], rows, |stored| stored.bias)?;
        Ok(biases.map(|biases| biases.reshape(&[ffi::dim(all.len()), 1, -1])).transpose()?)
    }

    pub(crate) fn check_alike(&self, others: &[Self]) -> Result<()> {
        let format = |stored: &Self| {
            let tables = [Some(stored.values), stored.scales, stored.biases, stored.bias];
            (
                stored.quantization,
                stored.foreign.is_some(),
                tables.map(|table| table.map(|table| table.dtype)),
            )
        };
        others.iter().find(|other| format(other) != format(self)).map_or(Ok(()), |other| {
            Err(other
                .tensors
                .fault("weight", format!("is not stored as {} is", self.tensors.prefix)))
        })
    }

    fn read_tables(
        all: &[Self],
        leading: &[usize],
        slice: Option<&Slice>,
        table: fn(&Self) -> Option<Table<'a>>,
    ) -> Result<Option<Array>> {
        let Some(Table { dtype, row_length, .. }) = table(&all[0]) else { return Ok(None) };
        let (shape, size) = (all[0].shape, ffi::size_of(dtype));
        let [rows, columns] = all[0].kept(slice);
        let entries = |columns: usize| columns * row_length / shape[1];
        let kept = [leading, &[rows.len(), entries(columns.len())]].concat();
        let array = all[0].tensors.device().weight_from(&kept, dtype, |bytes| {
            let each = bytes.len() / all.len();
            for (stored, bytes) in all.iter().zip(bytes.chunks_exact_mut(each)) {
                let Table { info, first_row, is_transposed, .. } =
                    table(stored).expect("all are stored alike");
                if is_transposed {
                    assert_eq!(stored.row_step, 1, "a transposed matrix has adjacent rows");
                    copy_transposed(&stored.tensors, info, first_row, [&rows, &columns], bytes)?;
                    continue;
                }
                let runs = rows.ranges.iter().cloned().flatten().flat_map(|row| {
                    let start = (first_row + row * stored.row_step) * row_length;
                    let byte = move |column| (start + entries(column)) * size;
                    columns.ranges.iter().map(move |range| byte(range.start)..byte(range.end))
                });
                stored.tensors.copy(info, runs, bytes)?;
            }
            Ok(())
        });
        array.map(Some)
    }
}
