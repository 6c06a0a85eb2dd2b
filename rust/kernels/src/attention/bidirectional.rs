//! An encoder's attention, where every row of a sequence sees all the others and nothing is cached.
//!
//! Keys and values are packed like weights, a block of tokens at a time, so both products run on
//! the fastest matrix kernels. A running softmax joins the blocks, and bounds the scores' memory.

mod one_head;

use std::f32::consts::LOG2_E;
use std::ops::Range;

pub use self::one_head::PackedHead;
use super::scan::{NO_SCORE, weights_of};
use super::{Attention, Rotation};
use crate::matmul::{Encoding, Input, Sums, Task};
use crate::matrix::{Layout, PANEL_ROWS, Transient};
use crate::pool::Disjoint;
use crate::simd::{Kernel, LANES, Simd};
use crate::{Cpu, Float};

/// Tokens in a block of keys.
const KEYS: usize = 256;
/// The most queries in a task. Their scores for a block stay in the L2 cache.
const QUERIES: usize = 144;

struct Block {
    tokens: usize,
    /// A row for each token.
    keys: Transient,
    /// A column for each token.
    values: Transient,
}

#[derive(Default)]
struct Scratch {
    floats: Vec<f32>,
    queries: Vec<u32>,
    weights: Vec<u32>,
    /// `[panel][query]`, as are `totals`.
    products: Vec<Sums>,
    totals: Vec<Sums>,
    softmaxes: Vec<Softmax>,
}

#[derive(Clone, Copy)]
struct Softmax {
    maximum: f32,
    sum: f32,
    /// What the last block made of the earlier ones' weights.
    decay: f32,
}

impl Cpu {
    /// All three inputs and `output` are `[row][head][dimension]`, and `sequences` has the rows of
    /// each sequence in order. `weights` is the type of the model's own weights; unless it is
    /// float32, the operands of both products may be rounded to 16 bits.
    pub fn attend_bidirectionally(
        &self,
        attention: &Attention,
        weights: Float,
        [queries, keys, values]: [&[f32]; 3],
        sequences: &[Range<usize>],
        output: &mut [f32],
    ) {
        let Attention { heads, kv_heads, .. } = *attention;
        assert!(sequences.windows(2).all(|pair| pair[0].end <= pair[1].start));
        let layout = self.operand_layout(attention, weights);

        let mut packed = Vec::new();
        packed.resize_with(sequences.len() * kv_heads, Vec::new);
        self.pool.for_chunks(&mut packed, 1, |index, blocks| {
            let (rows, head) = (&sequences[index / kv_heads], index % kv_heads);
            let pack = |rows| self.pack_block(attention, layout, [keys, values], head, rows);
            blocks[0] = pieces(rows, KEYS).map(pack).collect();
        });

        let mut tasks = Vec::new();
        for (rows, packed) in sequences.iter().zip(packed.chunks(kv_heads)) {
            for head in 0..heads {
                let blocks = &packed[head / (heads / kv_heads)];
                tasks.extend(pieces(rows, QUERIES).map(|rows| (head, rows, blocks)));
            }
        }
        let output = &Disjoint::new(output);
        self.pool.run_by_thread(tasks.len(), &|claims| {
            let scratch = &mut Scratch::default();
            for (head, rows, blocks) in claims.flat_map(|claimed| &tasks[claimed]) {
                scratch.take_head(attention, queries, [heads, *head], rows.clone());
                self.scan_blocks(attention, layout, blocks, scratch);
                scratch.write(attention, *head, rows.clone(), output);
            }
        });
    }

    /// The same for one sequence that lies in pieces, each with its rows of the rotation's table.
    /// Every query sees all of `keys_and_values`, and `outputs` has a piece for each of `queries`.
    pub fn attend_in_pieces(
        &self,
        attention: &Attention,
        weights: Float,
        queries: &[(Range<usize>, &[f32])],
        keys_and_values: &[(Range<usize>, [&[f32]; 2])],
        outputs: &mut [&mut [f32]],
    ) {
        let Attention { heads, kv_heads, .. } = *attention;
        assert_eq!(queries.len(), outputs.len());
        let layout = self.operand_layout(attention, weights);

        let mut packed = Vec::new();
        packed.resize_with(kv_heads, Vec::new);
        self.pool.for_chunks(&mut packed, 1, |head, blocks| {
            for (rows, arrays) in keys_and_values {
                let attention = &from_row(attention, rows.start);
                let pack = |rows| self.pack_block(attention, layout, *arrays, head, rows);
                blocks[0].extend(pieces(&(0..rows.len()), KEYS).map(pack));
            }
        });

        let mut tasks = Vec::new();
        for head in 0..heads {
            for (piece, (rows, _)) in queries.iter().enumerate() {
                tasks.extend(pieces(&(0..rows.len()), QUERIES).map(|rows| (head, piece, rows)));
            }
        }
        let outputs: Vec<_> = outputs.iter_mut().map(|output| Disjoint::new(output)).collect();
        self.pool.run_by_thread(tasks.len(), &|claims| {
            let scratch = &mut Scratch::default();
            for (head, piece, rows) in claims.flat_map(|claimed| &tasks[claimed]) {
                let (place, queries) = &queries[*piece];
                let attention = &from_row(attention, place.start);
                scratch.take_head(attention, queries, [heads, *head], rows.clone());
                self.scan_blocks(attention, layout, &packed[head / (heads / kv_heads)], scratch);
                scratch.write(attention, *head, rows.clone(), &outputs[*piece]);
            }
        });
    }

    fn operand_layout(&self, attention: &Attention, weights: Float) -> Layout {
        let Attention { window, blocks, lookahead, sinks, .. } = *attention;
        assert!(window.is_none() && blocks.is_none() && lookahead.is_none() && sinks.is_none());
        match self.rounded_layout(weights) {
            rounded @ (Layout::Int16 | Layout::Bf16Pairs) if weights != Float::F32 => rounded,
            _ => Layout::Dense(Float::F32),
        }
    }

    fn pack_block(
        &self,
        attention: &Attention,
        layout: Layout,
        [keys, values]: [&[f32]; 2],
        head: usize,
        rows: Range<usize>,
    ) -> Block {
        let Attention { kv_heads, head_dim, v_head_dim, .. } = *attention;
        let (tokens, scratch) = (rows.len(), &mut Scratch::default());
        let values = &values[(rows.start * kv_heads + head) * v_head_dim..];
        scratch.take_head(attention, keys, [kv_heads, head], rows);
        Block {
            tokens,
            keys: Transient::new(self, layout, [tokens, head_dim], &scratch.floats, [head_dim, 1]),
            values: Transient::new(
                self,
                layout,
                [v_head_dim, tokens],
                values,
                [1, kv_heads * v_head_dim],
            ),
        }
    }

    /// From the queries in `scratch.floats` to `totals` and `softmaxes`.
    fn scan_blocks(
        &self,
        attention: &Attention,
        layout: Layout,
        blocks: &[Block],
        scratch: &mut Scratch,
    ) {
        let Scratch { floats, queries, weights, products, totals, softmaxes } = scratch;
        let (count, encoding) = (floats.len() / attention.head_dim, Encoding::for_layout(layout));
        let queries = &Input::new(self, floats, attention.head_dim, encoding, queries);
        *softmaxes = vec![Softmax { maximum: NO_SCORE, sum: 0.0, decay: 0.0 }; count];
        totals.clear();
        totals.resize(attention.v_head_dim.div_ceil(PANEL_ROWS) * count, Sums::default());
        let multiply = |input: &Input, matrix: &Transient, sums: &mut Vec<Sums>| {
            sums.clear();
            sums.resize(matrix.panels() * count, Sums::default());
            for (panel, sums) in sums.chunks_mut(count).enumerate() {
                let (matrix, panels) = (matrix.view(), (panel..panel + 1).step_by(1));
                self.accumulate(Task { matrix, panels, input, rows: 0..count, sums });
            }
        };
        for Block { tokens, keys, values } in blocks {
            multiply(queries, keys, products);
            floats.resize(count * tokens, 0.0);
            // Scores are kept in base 2, whose exponential is cheaper.
            let scale = attention.scale * LOG2_E;
            self.run(Weigh { scores: products, scale, softmaxes, weights: floats });
            multiply(&Input::new(self, floats, *tokens, encoding, weights), values, products);
            self.run(Merge { products, softmaxes, totals });
        }
    }
}

/// For arrays that begin at row `first` of the rotation's table.
fn from_row<'a>(attention: &Attention<'a>, first: usize) -> Attention<'a> {
    let later = |it: Rotation<'a>| Rotation { table: &it.table[first * 2 * it.pairs..], ..it };
    Attention { rotation: attention.rotation.map(later), ..*attention }
}

fn pieces(rows: &Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> {
    rows.clone().step_by(size).map(move |first| first..rows.end.min(first + size))
}

impl Scratch {
    /// Puts one head of each row, rotated, in `floats`.
    fn take_head(
        &mut self,
        attention: &Attention,
        from: &[f32],
        [heads, head]: [usize; 2],
        rows: Range<usize>,
    ) {
        let width = attention.head_dim;
        self.floats.resize(rows.len() * width, 0.0);
        for (row, to) in rows.zip(self.floats.chunks_exact_mut(width)) {
            Rotation::copy(
                attention.rotation,
                row,
                &from[(row * heads + head) * width..][..width],
                to,
            );
        }
    }

    fn write(
        &self,
        attention: &Attention,
        head: usize,
        rows: Range<usize>,
        output: &Disjoint<f32>,
    ) {
        for (index, (row, softmax)) in rows.clone().zip(&self.softmaxes).enumerate() {
            let start = (row * attention.heads + head) * attention.v_head_dim;
            // SAFETY: rows belong to one sequence each, and each head of a row to one task.
            let output = unsafe { output.slice(start..start + attention.v_head_dim) };
            let (totals, factor) =
                (self.totals[index..].iter().step_by(rows.len()), softmax.sum.recip());
            for (output, totals) in output.chunks_mut(PANEL_ROWS).zip(totals) {
                for (output, total) in output.iter_mut().zip(totals.0.as_flattened()) {
                    *output = total * factor;
                }
            }
        }
    }
}

/// Turns a block's scores into `weights`, which are `[query][token]`.
struct Weigh<'a> {
    scores: &'a mut [Sums],
    scale: f32,
    softmaxes: &'a mut [Softmax],
    weights: &'a mut [f32],
}

impl Kernel for Weigh<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { scores, scale, softmaxes, weights } = self;
        let count = softmaxes.len();
        let tokens = weights.len() / count;
        if !tokens.is_multiple_of(PANEL_ROWS) {
            for last in &mut scores[tokens / PANEL_ROWS * count..] {
                last.0.as_flattened_mut()[tokens % PANEL_ROWS..].fill(f32::NEG_INFINITY);
            }
        }
        let rows = softmaxes.iter_mut().zip(weights.chunks_exact_mut(tokens));
        for (query, (softmax, weights)) in rows.enumerate() {
            let scores = scores[query..].iter().step_by(count);
            let mut largest = simd.splat(NO_SCORE);
            for Sums([first, second]) in scores.clone() {
                largest = simd.max(largest, simd.max(simd.load(first), simd.load(second)));
            }
            let maximum = softmax.maximum.max(simd.largest(largest) * scale);
            let mut sums = simd.splat(0.0);
            for (scores, weights) in scores.zip(weights.chunks_mut(PANEL_ROWS)) {
                for (scores, to) in scores.0.iter().zip(weights.chunks_mut(LANES)) {
                    let exponents =
                        simd.fma(simd.load(scores), simd.splat(scale), simd.splat(-maximum));
                    let weights = weights_of(simd, exponents);
                    sums = simd.add(sums, weights);
                    simd.store_some(to, weights);
                }
            }
            let decay = simd.lanes(weights_of(simd, simd.splat(softmax.maximum - maximum)))[0];
            *softmax = Softmax { maximum, sum: softmax.sum * decay + simd.sum(sums), decay };
        }
    }
}

/// Adds a block's weighted values to the totals.
struct Merge<'a> {
    products: &'a [Sums],
    softmaxes: &'a [Softmax],
    totals: &'a mut [Sums],
}

impl Kernel for Merge<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let pairs = self.totals.iter_mut().zip(self.products);
        for ((totals, products), softmax) in pairs.zip(self.softmaxes.iter().cycle()) {
            for (total, product) in totals.0.iter_mut().zip(&products.0) {
                let decay = simd.splat(softmax.decay);
                *total = simd.lanes(simd.fma(simd.load(total), decay, simd.load(product)));
            }
        }
    }
}
