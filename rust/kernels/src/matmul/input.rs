//! Input rows in the form that a kernel multiplies fastest.

use std::cell::RefCell;

use half::bf16;

use crate::matrix::codes::QUADS;
use crate::matrix::{BLOCK, Code, Layout};
use crate::simd::{Kernel, LANES, ROUNDER, Simd};
use crate::{Cpu, Float, Isa};

/// Encoding fewer values than this takes less time than handing them to another thread.
const VALUES_PER_TASK: usize = 16 << 10;

/// A block of `Encoding::Bytes`: its quads, then three floats, at the indices below.
pub(super) type Block = [u32; QUADS + 3];
/// What a step of one in the block's bytes stands for. One scale for a whole group of 64 would
/// double the loss in perplexity, since an outlier coarsens everything that shares its scale.
pub(super) const SCALE: usize = QUADS;
/// The sum of the rounded values, from the start of the group to the end of this block.
pub(super) const SUM: usize = QUADS + 1;
/// The sum of this block's first 16 rounded values.
pub(super) const HALF_SUM: usize = QUADS + 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Encoding {
    F32,
    Bf16,
    /// Signed bytes, for weights whose groups have this many blocks.
    Bytes(usize),
}

impl Encoding {
    pub(super) fn for_layout(layout: Layout, isa: Isa) -> Self {
        match layout {
            Layout::Dense(Float::Bf16) if isa == Isa::Avx512Bf16 => Self::Bf16,
            Layout::Grouped(groups) if groups.code != Code::Mxfp8 => Self::Bytes(groups.blocks),
            _ => Self::F32,
        }
    }

    /// A spare line keeps rows of a power of two from falling into the same cache sets.
    fn row_words(self, columns: usize) -> usize {
        match self {
            Self::F32 => columns.next_multiple_of(LANES) + LANES,
            Self::Bf16 => columns.div_ceil(2).next_multiple_of(LANES) + LANES,
            Self::Bytes(_) => columns / BLOCK * (size_of::<Block>() / 4),
        }
    }
}

pub(super) struct Input<'a> {
    #[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
    encoding: Encoding,
    row_words: usize,
    words: &'a [u32],
}

thread_local! {
    static SCRATCH: RefCell<Vec<u32>> = const { RefCell::new(Vec::new()) };
}

impl Input<'_> {
    pub(super) fn with(
        cpu: &Cpu,
        values: &[f32],
        columns: usize,
        encoding: Encoding,
        then: impl FnOnce(&Input),
    ) {
        let row_words = encoding.row_words(columns);
        let length = values.len() / columns * row_words;
        let task_rows = VALUES_PER_TASK.div_ceil(columns);
        SCRATCH.with_borrow_mut(|scratch| {
            scratch.resize(length.max(scratch.len()), 0);
            let words = &mut scratch[..length];
            cpu.pool.for_chunks(words, task_rows * row_words, |task, words| {
                let rows = values[task * task_rows * columns..].chunks_exact(columns);
                for (values, words) in rows.zip(words.chunks_exact_mut(row_words)) {
                    cpu.run(Encode { encoding, values, words });
                }
            });
            then(&Input { encoding, row_words, words });
        });
    }

    #[cfg(target_arch = "x86_64")]
    pub(super) fn encoding(&self) -> Encoding {
        self.encoding
    }

    pub(super) fn row_bytes(&self) -> usize {
        self.row_words * 4
    }

    #[inline(always)]
    pub(super) fn row(&self, row: usize) -> &[u32] {
        &self.words[row * self.row_words..][..self.row_words]
    }
}

struct Encode<'a> {
    encoding: Encoding,
    values: &'a [f32],
    words: &'a mut [u32],
}

impl Kernel for Encode<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { encoding, values, words } = self;
        match encoding {
            Encoding::F32 => {
                let (used, spare) = words.split_at_mut(values.len());
                used.copy_from_slice(bytemuck::cast_slice(values));
                spare.fill(0);
            }
            Encoding::Bf16 => {
                let (used, spare) =
                    bytemuck::cast_slice_mut::<_, bf16>(words).split_at_mut(values.len());
                for (rounded, value) in used.iter_mut().zip(values) {
                    *rounded = bf16::from_f32(*value);
                }
                spare.fill(bf16::ZERO);
            }
            Encoding::Bytes(blocks) => {
                let groups = values.as_chunks().0.chunks_exact(2 * blocks);
                for (values, blocks) in groups.zip(words.as_chunks_mut().0.chunks_exact_mut(blocks))
                {
                    round_group(simd, values, blocks);
                }
            }
        }
    }
}

#[inline(always)]
fn round_group<S: Simd>(simd: S, values: &[[f32; LANES]], blocks: &mut [Block]) {
    let mut sum = 0.0f32;
    for (halves, block) in values.as_chunks::<2>().0.iter().zip(blocks) {
        let mut magnitudes = simd.splat(f32::MIN_POSITIVE * 256.0);
        for lanes in halves {
            let magnitude = simd.with_bits(simd.mask(simd.to_bits(simd.load(lanes)), !(1 << 31)));
            magnitudes = simd.max(magnitudes, magnitude);
        }
        let scale = simd.largest(magnitudes) / 127.0;
        let (inverse, rounder) = (simd.splat(scale.recip()), simd.splat(ROUNDER));
        let mut sums = [0.0; 2];
        for half in 0..2 {
            let shifted = simd.fma(simd.load(&halves[half]), inverse, rounder);
            sums[half] = simd.sum(simd.sub(shifted, rounder));
            let bytes: &mut [u8] = bytemuck::cast_slice_mut(&mut block[4 * half..4 * half + 4]);
            for (byte, lane) in bytes.iter_mut().zip(simd.lanes(shifted)) {
                *byte = lane.to_bits() as u8;
            }
        }
        sum += (sums[0] + sums[1]) * scale;
        block[SCALE] = scale.to_bits();
        block[SUM] = sum.to_bits();
        block[HALF_SUM] = (sums[0] * scale).to_bits();
    }
}
