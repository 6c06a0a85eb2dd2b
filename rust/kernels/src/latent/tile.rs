//! The product that scores a span of tokens, and that also mixes their values.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use super::Visible;
use crate::Cpu;
use crate::simd::{Kernel, LANES, Simd};

/// Tokens that are scored together. Spans start at fixed places among a row's tokens, so its
/// result depends neither on its batch nor on the number of threads.
pub(super) const SPAN: usize = 128;

/// Products come in multiples of this many rows.
pub(super) const ROWS: usize = 8;

pub(super) type Lanes = [f32; LANES];

/// Memory that is kept between calls, and that starts on a cache line.
pub(super) struct Scratch(Vec<f32>);

impl Scratch {
    pub(super) const fn new() -> Self {
        Self(Vec::new())
    }

    /// The values are whatever the last use left.
    pub(super) fn vectors(&mut self, count: usize) -> &mut [Lanes] {
        self.0.resize(self.0.len().max((count + 1) * LANES), 0.0);
        let start = self.0.as_ptr().addr().wrapping_neg() % size_of::<Lanes>() / size_of::<f32>();
        &mut self.0[start..].as_chunks_mut().0[..count]
    }
}

thread_local! {
    static QUERIES: RefCell<Scratch> = const { RefCell::new(Scratch::new()) };
    static SPANS: RefCell<Scratch> = const { RefCell::new(Scratch::new()) };
}

/// The queries of some rows, each `[dimension][head]`, with zeros that fill the last heads' vector.
pub(super) struct Queries<'a> {
    width: usize,
    head_vectors: usize,
    values: &'a [Lanes],
}

impl Queries<'_> {
    /// `query` gives the values of a row's head in parts, which are joined and multiplied by `scale`.
    pub(super) fn with<'a, const N: usize, T>(
        cpu: &Cpu,
        [rows, heads, width]: [usize; 3],
        scale: f32,
        query: impl Fn(usize, usize) -> [&'a [f32]; N] + Sync,
        then: impl FnOnce(&Queries) -> T,
    ) -> T {
        let head_vectors = heads.div_ceil(LANES);
        QUERIES.with_borrow_mut(|scratch| {
            let values = scratch.vectors(rows * head_vectors * width);
            cpu.pool.for_chunks(values, head_vectors * width, |row, values| {
                values.fill([0.0; LANES]);
                for head in 0..heads {
                    let mut dimensions = values.chunks_exact_mut(head_vectors);
                    for part in query(row, head) {
                        for (value, vectors) in part.iter().zip(&mut dimensions) {
                            vectors[head / LANES][head % LANES] = value * scale;
                        }
                    }
                }
            });
            then(&Queries { width, head_vectors, values })
        })
    }

    /// Scores a row's tokens at `indices`, which are at most [`SPAN`], and lends out the result.
    pub(super) fn score<T>(
        &self,
        cpu: &Cpu,
        row: usize,
        visible: Visible,
        indices: Range<usize>,
        then: impl FnOnce(Span) -> T,
    ) -> T {
        let (vectors, count) = (self.width.div_ceil(LANES), indices.len());
        let rows = count.next_multiple_of(ROWS);
        SPANS.with_borrow_mut(|scratch| {
            let scratch = scratch.vectors(rows * (vectors + self.head_vectors));
            let (tokens, scores) = scratch.split_at_mut(rows * vectors);
            tokens[count * vectors..].fill([0.0; LANES]);
            cpu.run(Widen { visible, indices, vectors, tokens });
            cpu.run(Multiply::<false> {
                factors: tokens.as_flattened(),
                factor_stride: vectors * LANES,
                matrix: &self.values[row * self.width * self.head_vectors..],
                matrix_stride: self.head_vectors,
                depth: self.width,
                width: self.head_vectors,
                output: scores,
            });
            then(Span { tokens, scores: &mut scores[..count * self.head_vectors] })
        })
    }
}

pub(super) struct Span<'a> {
    /// `[token][dimension]`.
    pub(super) tokens: &'a [Lanes],
    /// `[token][head]`.
    pub(super) scores: &'a mut [Lanes],
}

struct Widen<'a> {
    visible: Visible<'a>,
    indices: Range<usize>,
    vectors: usize,
    tokens: &'a mut [Lanes],
}

impl Kernel for Widen<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        self.visible.widen(simd, self.indices, self.vectors, self.tokens);
    }
}

/// `output = factors * matrix`, or with the factors transposed.
pub(super) struct Multiply<'a, const TRANSPOSED: bool> {
    pub(super) factors: &'a [f32],
    pub(super) factor_stride: usize,
    pub(super) matrix: &'a [Lanes],
    pub(super) matrix_stride: usize,
    pub(super) depth: usize,
    /// Vectors in a row of `output`.
    pub(super) width: usize,
    pub(super) output: &'a mut [Lanes],
}

impl<const TRANSPOSED: bool> Kernel for Multiply<'_, TRANSPOSED> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let mut column = 0;
        while S::ROOMY && column + 2 <= self.width {
            self.columns::<S, ROWS, 2>(simd, column);
            column += 2;
        }
        for column in column..self.width {
            if const { S::ROOMY } {
                self.columns::<S, ROWS, 1>(simd, column);
            } else {
                self.columns::<S, { ROWS / 2 }, 1>(simd, column);
            }
        }
    }
}

impl<const TRANSPOSED: bool> Multiply<'_, TRANSPOSED> {
    #[inline(always)]
    fn columns<S: Simd, const N: usize, const W: usize>(&mut self, simd: S, column: usize) {
        let Self { factors, factor_stride, matrix, matrix_stride, depth, width, .. } = *self;
        for (block, output) in self.output.chunks_exact_mut(N * width).enumerate() {
            let first = block * N;
            let rows: [&[f32]; N] = from_fn(|row| {
                if TRANSPOSED { &[] } else { &factors[(first + row) * factor_stride..][..depth] }
            });
            let mut sums = [[simd.splat(0.0); W]; N];
            for step in 0..depth {
                let lanes = &matrix[step * matrix_stride + column..][..W];
                let mut vectors = [simd.splat(0.0); W];
                for at in 0..W {
                    vectors[at] = simd.load(&lanes[at]);
                }
                let across =
                    if TRANSPOSED { &factors[step * factor_stride + first..][..N] } else { &[] };
                for row in 0..N {
                    let factor = simd.splat(if TRANSPOSED { across[row] } else { rows[row][step] });
                    for at in 0..W {
                        sums[row][at] = simd.fma(factor, vectors[at], sums[row][at]);
                    }
                }
            }
            for row in 0..N {
                for at in 0..W {
                    output[row * width + column + at] = simd.lanes(sums[row][at]);
                }
            }
        }
    }
}
