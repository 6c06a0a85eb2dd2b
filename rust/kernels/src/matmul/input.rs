//! Input rows in the form that a kernel multiplies fastest.
//!
//! They are stored `[span][row]`, so that a task reads each span's rows one after another.

use std::cell::RefCell;
use std::ops::Range;

use bytemuck::Pod;
use half::bf16;

use crate::Cpu;
use crate::matrix::codes::QUADS;
use crate::matrix::{BLOCK, Code, Groups, Layout, PAIRS, SPAN, int16};
use crate::pool::Disjoint;
use crate::simd::{Kernel, LANES, Line, ROUNDER, Simd, prefetch_to_write};

/// Encoding fewer values than this takes less time than handing them to another thread.
pub(super) const VALUES_PER_TASK: usize = 16 << 10;
/// How many rows ahead the places for a row are prefetched.
const ROWS_AHEAD: usize = 2;
/// Tile instructions read whole tiles, so this many rows follow the last.
pub(super) const SPARE_ROWS: usize = 32;

pub(super) type FloatRow = [f32; SPAN];
pub(super) type Bf16Row = [u32; PAIRS];
/// Its pairs, then what a step of one in them stands for, as a float.
pub(super) type Int16Row = [u32; PAIRS + 1];

/// A block of `Encoding::Bytes`: its quads, then three floats, at the indices below.
pub(super) type Block = [u32; QUADS + 3];
/// What a step of one in the block's bytes stands for. One scale for a whole group of 64 would
/// double the loss in perplexity, since an outlier coarsens everything that shares its scale.
pub(super) const SCALE: usize = QUADS;
/// The sum of the rounded values, from the start of the group to the end of this block.
pub(super) const SUM: usize = QUADS + 1;
/// The sum of this block's first 16 rounded values. Set only for weights whose groups are one block.
pub(super) const HALF_SUM: usize = QUADS + 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Encoding {
    F32,
    Bf16,
    /// Integers of 13 bits, with a scale for each span.
    Int16,
    /// Signed bytes with a scale for each block, for weights whose groups have this many blocks.
    /// Each block counts as a span.
    Bytes(usize),
}

impl Encoding {
    pub(crate) fn for_layout(layout: Layout) -> Self {
        match layout {
            Layout::Bf16Pairs => Self::Bf16,
            Layout::Int16 => Self::Int16,
            Layout::Grouped(Groups { code: Code::Nested(_), .. }) => Self::Bytes(1),
            Layout::Grouped(groups) if groups.code != Code::Mxfp8 => Self::Bytes(groups.blocks),
            Layout::Grouped(_) | Layout::Dense(_) => Self::F32,
        }
    }

    fn spans(self, columns: usize) -> usize {
        columns.div_ceil(if matches!(self, Self::Bytes(_)) { BLOCK } else { SPAN })
    }

    /// Of one row's span.
    fn words(self) -> usize {
        let bytes = match self {
            Self::F32 => size_of::<FloatRow>(),
            Self::Bf16 => size_of::<Bf16Row>(),
            Self::Int16 => size_of::<Int16Row>(),
            Self::Bytes(_) => size_of::<Block>(),
        };
        bytes / size_of::<u32>()
    }
}

pub(crate) struct Input<'a> {
    encoding: Encoding,
    /// From one span to the next, in rows.
    pitch: usize,
    words: &'a [u32],
}

thread_local! {
    static SCRATCH: RefCell<Vec<Vec<u32>>> = const { RefCell::new(Vec::new()) };
}

impl<'a> Input<'a> {
    /// Encodes `values` in each of the `encodings`: on all threads, or on this one alone if there
    /// are no more than [`VALUES_PER_TASK`].
    pub(super) fn with(
        cpu: &Cpu,
        values: &[f32],
        columns: usize,
        encodings: &[Encoding],
        then: impl FnOnce(&[Input]),
    ) {
        let rows = values.len() / columns;
        // Longer runs leave room to prefetch in, if there are rows enough for every thread.
        let long_run = (rows / (4 * cpu.threads())).min(16 * ROWS_AHEAD);
        let task_rows = VALUES_PER_TASK.div_ceil(columns).max(long_run);
        SCRATCH.with_borrow_mut(|buffers| {
            buffers.resize_with(buffers.len().max(encodings.len()), Vec::new);
            let inputs = encodings.iter().zip(buffers).map(|(&encoding, buffer)| {
                Input::written(encoding, [rows, columns], buffer, |writer| {
                    cpu.pool.run(rows.div_ceil(task_rows), &|tasks| {
                        let rows = tasks.start * task_rows..rows.min(tasks.end * task_rows);
                        cpu.run(Encode { writer, values, columns, rows });
                    });
                })
            });
            then(&inputs.collect::<Vec<_>>());
        });
    }

    /// Encodes `values` on the calling thread.
    pub(crate) fn new(
        cpu: &Cpu,
        values: &[f32],
        columns: usize,
        encoding: Encoding,
        buffer: &'a mut Vec<u32>,
    ) -> Self {
        let rows = values.len() / columns;
        Self::written(encoding, [rows, columns], buffer, |writer| {
            cpu.run(Encode { writer, values, columns, rows: 0..rows });
        })
    }

    fn written(
        encoding: Encoding,
        [rows, columns]: [usize; 2],
        buffer: &'a mut Vec<u32>,
        write: impl FnOnce(&Writer),
    ) -> Self {
        // Odd, so that a row's spans do not all fall into the same cache sets.
        let pitch = rows | 1;
        let length = (encoding.spans(columns) * pitch + SPARE_ROWS) * encoding.words();
        buffer.resize(buffer.len().max(length + LANES), 0);
        let start = buffer.as_ptr().align_offset(size_of::<Line>());
        let words = &mut buffer[start..start + length];
        write(&Writer { encoding, pitch, words: Disjoint::new(words) });
        Self { encoding, pitch, words }
    }

    #[inline(always)]
    pub(super) fn span<T: Pod, const WORDS: usize>(
        &self,
        span: usize,
        rows: &Range<usize>,
    ) -> &[[T; WORDS]] {
        &self.span_from(span, rows.start)[..rows.len()]
    }

    /// Goes on past the last row by at least [`SPARE_ROWS`], whose values mean nothing.
    #[inline(always)]
    pub(super) fn span_from<T: Pod, const WORDS: usize>(
        &self,
        span: usize,
        row: usize,
    ) -> &[[T; WORDS]] {
        debug_assert_eq!(WORDS, self.encoding.words());
        &bytemuck::cast_slice(self.words).as_chunks().0[span * self.pitch + row..]
    }
}

struct Writer<'a> {
    encoding: Encoding,
    pitch: usize,
    words: Disjoint<'a, u32>,
}

/// No two of these for one `writer` share a row.
struct Encode<'a> {
    writer: &'a Writer<'a>,
    values: &'a [f32],
    columns: usize,
    rows: Range<usize>,
}

impl Encode<'_> {
    #[inline(always)]
    fn place<const WORDS: usize>(&mut self, span: usize, row: usize) -> &mut [u32; WORDS] {
        let start = (span * self.writer.pitch + row) * WORDS;
        // Each span is a stream of stores of its own, to lines that other cores have read.
        if row + ROWS_AHEAD < self.rows.end {
            let ahead = self.writer.words.as_ptr().wrapping_add(start + ROWS_AHEAD * WORDS);
            for word in (0..WORDS).step_by(LANES) {
                prefetch_to_write(ahead.wrapping_add(word).cast());
            }
        }
        // SAFETY: the row is this kernel's alone, and it holds one place at a time.
        let words = unsafe { self.writer.words.slice(start..start + WORDS) };
        words.first_chunk_mut().expect("the slice has that length")
    }
}

impl Kernel for Encode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        for row in self.rows.clone() {
            let values = &self.values[row * self.columns..][..self.columns];
            // Other cores have just written them.
            for lanes in values.chunks(LANES) {
                simd.prefetch(lanes.as_ptr().cast());
            }
            if let Encoding::Bytes(blocks) = self.writer.encoding {
                let mut sum = 0.0;
                for (index, halves) in values.as_chunks().0.as_chunks().0.iter().enumerate() {
                    let starts_group = blocks == 1 || index % 2 == 0;
                    let before = if starts_group { 0.0 } else { sum };
                    sum = round_block(simd, halves, before, blocks == 1, self.place(index, row));
                }
                continue;
            }
            for (span, values) in values.chunks(SPAN).enumerate() {
                let mut padded;
                let values = match values.first_chunk() {
                    Some(whole) => whole,
                    None => {
                        padded = [0.0; SPAN];
                        padded[..values.len()].copy_from_slice(values);
                        &padded
                    }
                };
                match self.writer.encoding {
                    Encoding::Bf16 => round_to_bf16(values, self.place(span, row)),
                    Encoding::Int16 => round_to_int16(simd, values, self.place(span, row)),
                    _ => *self.place::<SPAN>(span, row) = bytemuck::cast(*values),
                }
            }
        }
    }
}

#[inline(always)]
fn round_to_bf16(values: &FloatRow, row: &mut Bf16Row) {
    for (rounded, value) in bytemuck::cast_slice_mut::<_, bf16>(row).iter_mut().zip(values) {
        *rounded = bf16::from_f32(*value);
    }
}

#[inline(always)]
fn round_to_int16<S: Simd>(simd: S, values: &FloatRow, row: &mut Int16Row) {
    let vectors = values.as_chunks::<LANES>().0;
    let mut powers = simd.splat(int16::LEAST_POWER);
    for lanes in vectors {
        powers = simd.max(powers, int16::power_below(simd, simd.load(lanes)));
    }
    let step = simd.largest(powers) / int16::INPUT_STEPS;
    let (inverse, rounder) = (simd.splat(step.recip()), simd.splat(ROUNDER));
    let integers = bytemuck::cast_slice_mut::<_, u16>(&mut row[..PAIRS]).as_chunks_mut().0;
    for (integers, lanes) in integers.iter_mut().zip(vectors) {
        *integers = simd.low_halves(simd.to_bits(simd.fma(simd.load(lanes), inverse, rounder)));
    }
    row[PAIRS] = step.to_bits();
}

/// Returns the block's [`SUM`], given that of the group's blocks `before` it.
#[inline(always)]
fn round_block<S: Simd>(
    simd: S,
    halves: &[[f32; LANES]; 2],
    before: f32,
    wants_half_sum: bool,
    block: &mut Block,
) -> f32 {
    let mut magnitudes = simd.splat(f32::MIN_POSITIVE * 256.0);
    for lanes in halves {
        let magnitude = simd.with_bits(simd.mask(simd.to_bits(simd.load(lanes)), !(1 << 31)));
        magnitudes = simd.max(magnitudes, magnitude);
    }
    let scale = simd.largest(magnitudes) / 127.0;
    let (inverse, rounder) = (simd.splat(scale.recip()), simd.splat(ROUNDER));
    let first = simd.fma(simd.load(&halves[0]), inverse, rounder);
    let second = simd.fma(simd.load(&halves[1]), inverse, rounder);
    let bytes = [simd.low_bytes(simd.to_bits(first)), simd.low_bytes(simd.to_bits(second))];
    block[..QUADS].copy_from_slice(&bytemuck::cast::<_, [u32; QUADS]>(bytes));
    let (first, second) = (simd.sub(first, rounder), simd.sub(second, rounder));
    let sum = before + simd.sum(simd.add(first, second)) * scale;
    block[SCALE] = scale.to_bits();
    block[SUM] = sum.to_bits();
    if wants_half_sum {
        block[HALF_SUM] = (simd.sum(first) * scale).to_bits();
    }
    sum
}
