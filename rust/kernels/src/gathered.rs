//! Attention from one token to rows that lie anywhere, each of them both key and value.

// Indices keep the fixed-size tiles in registers, and several arrays share each index.
#![expect(clippy::needless_range_loop)]

use std::array::from_fn;
use std::f32::consts::LOG2_E;
use std::sync::Arc;

use crate::Cpu;
use crate::simd::{Kernel, LANES, Simd};

/// Rows in a page.
const PAGE: usize = 16;

/// Heads that pass over the rows together.
const HEADS: usize = 4;

/// A list of equally wide rows. A clone shares every page until one side writes to it.
#[derive(Clone, Default)]
pub struct RowPages {
    /// Pages before this one have been forgotten.
    first: usize,
    pages: Vec<Arc<[f32]>>,
    count: usize,
}

impl RowPages {
    /// Counts the forgotten ones too.
    pub fn rows(&self) -> usize {
        self.count
    }

    /// A list whose first `count` rows have been forgotten.
    pub fn starting_at(count: usize) -> Self {
        Self { first: count / PAGE, pages: Vec::new(), count }
    }

    pub fn push(&mut self, row: &[f32]) {
        let index = self.count / PAGE - self.first;
        if index == self.pages.len() {
            self.pages.push(std::iter::repeat_n(0.0, PAGE * row.len()).collect());
        }
        Arc::make_mut(&mut self.pages[index])[self.count % PAGE * row.len()..][..row.len()]
            .copy_from_slice(row);
        self.count += 1;
    }

    pub fn row(&self, index: usize) -> &[f32] {
        let page = &self.pages[index / PAGE - self.first];
        let width = page.len() / PAGE;
        &page[index % PAGE * width..][..width]
    }

    /// Keeps the first `count` rows.
    pub fn truncate(&mut self, count: usize) {
        self.count = self.count.min(count);
        self.first = self.first.min(self.count / PAGE);
        self.pages.truncate(self.count.div_ceil(PAGE) - self.first);
    }

    /// Frees whole pages before row `index`.
    pub fn forget_before(&mut self, index: usize) {
        let dropped = (index.min(self.count) / PAGE).saturating_sub(self.first);
        self.pages.drain(..dropped);
        self.first += dropped;
    }
}

impl Cpu {
    /// `queries` and `output` are `[head][dimension]`, and every head sees all of `rows`. Each
    /// head has one of `sinks`, a logit that takes part in the softmax but has no value.
    pub fn attend_to_rows(
        &self,
        queries: &[f32],
        rows: &[&[f32]],
        sinks: &[f32],
        scale: f32,
        output: &mut [f32],
    ) {
        let width = queries.len() / sinks.len();
        assert!(queries.len() == output.len() && rows.iter().all(|row| row.len() == width));
        self.pool.for_chunks(output, HEADS * width, |task, output| {
            // Spare slots repeat the last head.
            let heads = from_fn(|slot| (task * HEADS + slot).min(sinks.len() - 1));
            let queries = heads.map(|head| &queries[head * width..][..width]);
            let sinks = heads.map(|head| sinks[head]);
            self.run(Attend { queries, rows, sinks, scale, output });
        });
    }
}

struct Dots<'a> {
    queries: [&'a [f32]; HEADS],
    keys: &'a [&'a [f32]],
    products: &'a mut [[f32; HEADS]],
}

impl Kernel for Dots<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let mut first = 0;
        while S::ROOMY && first + 4 <= self.keys.len() {
            self.tile::<S, 4>(simd, first);
            first += 4;
        }
        for first in first..self.keys.len() {
            self.tile::<S, 1>(simd, first);
        }
    }
}

impl Dots<'_> {
    #[inline(always)]
    fn tile<S: Simd, const K: usize>(&mut self, simd: S, first: usize) {
        let width = self.queries[0].len();
        let queries = self.queries.map(|query| &query[..width]);
        let keys: [&[f32]; K] = from_fn(|key| &self.keys[first + key][..width]);
        let mut sums = [[simd.splat(0.0); HEADS]; K];
        for at in (0..width).step_by(LANES) {
            let mut vectors = [simd.splat(0.0); K];
            for key in 0..K {
                vectors[key] = simd.load_some(&keys[key][at..]);
            }
            for head in 0..HEADS {
                let query = simd.load_some(&queries[head][at..]);
                for key in 0..K {
                    sums[key][head] = simd.fma(query, vectors[key], sums[key][head]);
                }
            }
        }
        for key in 0..K {
            for head in 0..HEADS {
                self.products[first + key][head] = simd.sum(sums[key][head]);
            }
        }
    }
}

struct Attend<'a> {
    queries: [&'a [f32]; HEADS],
    rows: &'a [&'a [f32]],
    sinks: [f32; HEADS],
    scale: f32,
    output: &'a mut [f32],
}

impl Kernel for Attend<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let mut weights = vec![[0.0; HEADS]; self.rows.len() + 1];
        simd.run(Dots { queries: self.queries, keys: self.rows, products: &mut weights });
        weights.as_flattened_mut().iter_mut().for_each(|score| *score *= self.scale);
        weights[self.rows.len()] = self.sinks;
        softmax(simd, &mut weights);

        let (width, mut first) = (self.queries[0].len(), 0);
        while S::ROOMY && first + 4 * LANES <= width {
            self.columns::<S, 4>(simd, &weights, first);
            first += 4 * LANES;
        }
        for first in (first..width).step_by(LANES) {
            self.columns::<S, 1>(simd, &weights, first);
        }
    }
}

impl Attend<'_> {
    #[inline(always)]
    fn columns<S: Simd, const W: usize>(
        &mut self,
        simd: S,
        weights: &[[f32; HEADS]],
        first: usize,
    ) {
        let mut sums = [[simd.splat(0.0); W]; HEADS];
        for (row, weights) in self.rows.iter().zip(weights) {
            for column in 0..W {
                let values = simd.load_some(&row[first + column * LANES..]);
                for head in 0..HEADS {
                    sums[head][column] =
                        simd.fma(simd.splat(weights[head]), values, sums[head][column]);
                }
            }
        }
        for (output, sums) in self.output.chunks_exact_mut(self.queries[0].len()).zip(sums) {
            for column in 0..W {
                simd.store_some(&mut output[first + column * LANES..], sums[column]);
            }
        }
    }
}

/// Down each head's column.
#[inline(always)]
fn softmax<S: Simd>(simd: S, scores: &mut [[f32; HEADS]]) {
    let largest = scores
        .iter()
        .fold([f32::MIN; HEADS], |largest, scores| from_fn(|head| largest[head].max(scores[head])));
    let largest = simd.load(&from_fn(|lane| largest[lane % HEADS]));
    for lanes in scores.as_flattened_mut().chunks_mut(LANES) {
        let exponent = simd.mul(simd.sub(simd.load_some(lanes), largest), simd.splat(LOG2_E));
        // Smaller weights count for nothing, and their products could be subnormal and slow.
        simd.store_some(lanes, simd.exp2(simd.max(simd.splat(-60.0), exponent)));
    }
    let totals = scores
        .iter()
        .fold([0.0; HEADS], |totals, weights| from_fn(|head| totals[head] + weights[head]));
    for weights in scores {
        *weights = from_fn(|head| weights[head] / totals[head]);
    }
}
