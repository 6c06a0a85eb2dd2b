//! AWQ and GPTQ. A weight is `(code - zero) * scale`, which is MLX's affine format with the same
//! codes. All their tensors have the inputs first, and so must be transposed.

use std::iter;
use std::ops::Range;

use exo_checkpoint::{Dtype as StoredType, MIN_GROUP, Packing, affine_group};

use super::grid::span;
use super::numbers::{self, scale_at};
use super::{Source, Tables, Target, Window, in_bands, scale_type};
use crate::error::Result;
use crate::load::{Tensors, float_type};

/// For each of the eight outputs that share a word of AWQ's, where its code starts.
const AWQ_SHIFTS: [usize; 8] = [0, 16, 4, 20, 8, 24, 12, 28];
/// So many outputs are turned together, which keeps their reads and writes in the CPU's cache.
const TILE_ROWS: usize = 32;

#[derive(Clone)]
pub(in crate::load) struct Integers<'a> {
    packing: Packing,
    bits: usize,
    /// `[outputs, inputs]`.
    shape: [usize; 2],
    /// The last of a row may be partial.
    group: usize,
    codes: Source<'a>,
    zeros: Source<'a>,
    scales: Source<'a>,
    /// GPTQ's `g_idx`: the group of each input.
    groups: Option<Source<'a>>,
}

impl<'a> Integers<'a> {
    pub(super) fn find(tensors: &Tensors<'a>, leading: &[usize], inputs: usize) -> Result<Self> {
        let (config, codes) = (&tensors.loader.quantization, Source::find(tensors, ".qweight")?);
        let refusal = |form| codes.fault(format!("is in {form}, which is not supported"));
        let packing = config.packing.map_err(refusal)?;
        let &[outputs] = leading else { return Err(refusal("a stack of packed integers")) };

        let lines = |source: &Source| source.info.shape.first().copied().unwrap_or(0);
        let bits = match packing {
            Packing::Awq => 4,
            Packing::GptqV1 | Packing::GptqV2 => lines(&codes).saturating_mul(32) / inputs,
        };
        if !matches!(bits, 2 | 3 | 4 | 8) || !inputs.is_multiple_of(MIN_GROUP) {
            let shape = &codes.info.shape;
            let fault = format!("has shape {shape:?}, which fits no packing of {inputs} columns");
            return Err(codes.fault(fault));
        }
        let output_words = (outputs * bits).div_ceil(32);
        let codes = codes.shaped(&match packing {
            Packing::Awq => [inputs, output_words],
            Packing::GptqV1 | Packing::GptqV2 => [inputs * bits / 32, outputs],
        })?;

        let scales = Source::find(tensors, ".scales")?;
        let count = lines(&scales);
        let Some(group) = config.group_of(inputs, count).filter(|it| it.is_multiple_of(MIN_GROUP))
        else {
            let fault =
                format!("has {count} groups, which fit no quantisation of {inputs} columns");
            return Err(scales.fault(fault));
        };
        let groups =
            tensors.has("g_idx").then(|| Source::find(tensors, ".g_idx")?.shaped(&[inputs]));
        Ok(Self {
            packing,
            bits,
            shape: [outputs, inputs],
            group,
            codes,
            scales: scales.shaped(&[count, outputs])?,
            zeros: Source::find(tensors, ".qzeros")?.shaped(&[count, output_words])?,
            groups: groups.transpose()?,
        })
    }

    pub(super) fn outputs(&self) -> usize {
        self.shape[0]
    }

    /// A stored group that is wider becomes several with the same scale.
    pub(super) fn widest_group(&self) -> usize {
        affine_group(&[self.group, self.shape[1]]).expect("both are multiples of the least")
    }

    pub(super) fn target(&self, window: &Window) -> Target {
        let stored = float_type(self.scales.info.dtype).expect("the encoding has float scales");
        let float = scale_type(&self.scales.tensors, stored);
        Target::Affine { bits: self.bits, group: window.group_within(self.widest_group()), float }
    }

    pub(super) fn convert(
        &self,
        window: &Window,
        target: Target,
        bytes: &mut [u8],
        tables: &mut Tables,
    ) -> Result<()> {
        let Target::Affine { group, float, .. } = target else {
            unreachable!("integers keep their own format")
        };
        self.check_order()?;
        self.read_codes(window, bytes)?;

        let (outputs, count) = (self.shape[0], self.scales.info.shape[0]);
        let zero_words = self.zeros.info.shape[1];
        let scales = self.scales.read(iter::once(0..count * outputs))?;
        let zeros = words(&self.zeros.read(iter::once(0..count * zero_words))?);
        let lines: Vec<_> = window.column_list(group).iter().map(|it| it / self.group).collect();
        for row in window.row_list() {
            for line in &lines {
                let stored = scale_at(self.scales.info.dtype, &scales, line * outputs + row);
                if !stored.is_finite() {
                    return Err(self
                        .scales
                        .fault("is damaged: it has a value that is no valid scale"));
                }
                let scale = numbers::round(float, stored);
                let zero = self.zero(&zeros[line * zero_words..][..zero_words], row);
                numbers::push(float, scale, &mut tables.scales);
                numbers::push(float, -scale * zero as f32, &mut tables.biases);
            }
        }
        Ok(())
    }

    /// With act-order, a group's inputs lie all over the row.
    fn check_order(&self) -> Result<()> {
        let Some(groups) = &self.groups else { return Ok(()) };
        if groups.info.dtype != StoredType::I32 {
            return Err(groups.fault(format!("has type {}, not I32", groups.info.dtype)));
        }
        let found = words(&groups.read(iter::once(0..self.shape[1]))?);
        match (0..found.len()).find(|&input| found[input] as usize != input / self.group) {
            None => Ok(()),
            Some(input) => Err(groups.fault(format!(
                "puts column {input} in group {}, not {}: it is damaged, or in act-order, which is \
                 not supported",
                found[input].cast_signed(),
                input / self.group
            ))),
        }
    }

    /// `line` has one group's zero points for all outputs.
    fn zero(&self, line: &[u32], output: usize) -> u32 {
        let (mask, at, shift) =
            ((1 << self.bits) - 1, output * self.bits / 32, output * self.bits % 32);
        let field = || {
            let next = line.get(at + 1).copied().unwrap_or(0);
            ((u64::from(next) << 32 | u64::from(line[at])) >> shift) as u32
        };
        mask & match self.packing {
            Packing::Awq => line[at] >> AWQ_SHIFTS[output % 8],
            Packing::GptqV2 => field(),
            Packing::GptqV1 if self.bits == 3 => field().wrapping_add(1),
            // GPTQModel subtracts the ones from a whole word, so a zero borrows from its neighbour.
            Packing::GptqV1 => line[at].wrapping_add(u32::MAX / mask) >> shift,
        }
    }

    fn read_codes(&self, window: &Window, bytes: &mut [u8]) -> Result<()> {
        let (is_awq, bits, rows) = (self.packing == Packing::Awq, self.bits, span(&window.rows));
        let kept = if is_awq { rows.start / 8..rows.end.div_ceil(8) } else { rows };
        let lines_of = |columns: &Range<usize>| {
            if is_awq {
                columns.clone()
            } else {
                columns.start * bits / 32..columns.end * bits / 32
            }
        };
        let starts = window.columns.ranges.iter().flat_map(lines_of);
        let starts = starts.map(|line| line * self.codes.info.shape[1]);
        let stored = self.codes.read(starts.map(|start| start + kept.start..start + kept.end))?;
        let stored = stored.as_chunks::<4>().0;
        let word = |line: usize, at: usize| stored[line * kept.len() + at - kept.start];
        let of_awq = |index: usize, row: usize| {
            let code =
                |input| u32::from_le_bytes(word(input, row / 8)) >> AWQ_SHIFTS[row % 8] & 0xf;
            (0..8).fold(0, |all, at| all | code(8 * index + at) << (4 * at)).to_le_bytes()
        };
        let row_words = window.columns.len() * bits / 32;
        in_bands(&window.row_list(), bytes, |rows, bytes| {
            let tiles = bytes.as_chunks_mut::<4>().0.chunks_mut(TILE_ROWS * row_words);
            for (rows, tile) in rows.chunks(TILE_ROWS).zip(tiles) {
                for index in 0..row_words {
                    for (at, &row) in rows.iter().enumerate() {
                        // GPTQ's words of one output are MLX's stream of bits already.
                        tile[at * row_words + index] =
                            if is_awq { of_awq(index, row) } else { word(index, row) };
                    }
                }
            }
        });
        Ok(())
    }
}

fn words(bytes: &[u8]) -> Vec<u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}
