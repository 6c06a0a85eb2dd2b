//! Attention span by span, so that even one row keeps every thread busy.

use std::cell::RefCell;
use std::f32::consts::LOG2_E;

use super::Visible;
use super::tile::{Lanes, Multiply, Queries, ROWS, SPAN, Scratch, Span};
use crate::Cpu;
use crate::pool::Disjoint;
use crate::simd::{Kernel, LANES, Simd};

/// Spans for each thread that are computed before their results are merged and forgotten.
const WAVE: usize = 4;

thread_local! {
    static PARTIALS: RefCell<Scratch> = const { RefCell::new(Scratch::new()) };
}

/// A cached token is a latent, which is both key and value, and then a positional key.
#[derive(Clone, Copy)]
pub struct LatentAttention {
    pub heads: usize,
    pub kv_lora_rank: usize,
    pub qk_rope_head_dim: usize,
    pub scale: f32,
}

/// A span's partial result is each head's largest score, the sum of its weights, and the
/// weighted sum of the latents. These are the sizes of those parts.
impl LatentAttention {
    fn head_vectors(&self) -> usize {
        self.heads.div_ceil(LANES)
    }

    fn latent_vectors(&self) -> usize {
        self.kv_lora_rank.div_ceil(LANES)
    }

    fn partial_vectors(&self) -> usize {
        2 * self.head_vectors() + self.heads.next_multiple_of(ROWS) * self.latent_vectors()
    }
}

impl Cpu {
    /// `visible` has an entry for each row, with at least one token. The queries' latent and
    /// positional parts and `output` are all `[head][row][dimension]`.
    pub fn attend_latents(
        &self,
        attention: &LatentAttention,
        [latent, positional]: [&[f32]; 2],
        visible: &[Visible],
        output: &mut [f32],
    ) {
        let LatentAttention { heads, kv_lora_rank, qk_rope_head_dim, scale } = *attention;
        let rows = visible.len();
        assert!(output.len() == heads * rows * kv_lora_rank && latent.len() == output.len());
        assert!(visible.iter().all(|visible| visible.len() > 0));
        let query = |row: usize, head: usize| {
            let at = head * rows + row;
            [
                &latent[at * kv_lora_rank..][..kv_lora_rank],
                &positional[at * qk_rope_head_dim..][..qk_rope_head_dim],
            ]
        };
        let shape = [rows, heads, kv_lora_rank + qk_rope_head_dim];
        // Scores are kept in base 2, whose exponential is cheaper.
        Queries::with(self, shape, scale * LOG2_E, query, |queries| {
            PARTIALS.with_borrow_mut(|partials| {
                self.attend_in_waves(attention, queries, visible, partials, output);
            });
        });
    }

    fn attend_in_waves(
        &self,
        attention: &LatentAttention,
        queries: &Queries,
        visible: &[Visible],
        partials: &mut Scratch,
        output: &mut [f32],
    ) {
        let starts = |row: usize| (0..visible[row].len()).step_by(SPAN).map(move |at| (row, at));
        let spans: Vec<_> = (0..visible.len()).flat_map(starts).collect();
        let (size, per_head) = (attention.partial_vectors(), output.len() / attention.heads);
        // A row's spans follow each other, so each head has one softmax under way.
        let mut softmaxes = vec![Softmax::default(); attention.heads];
        let output = &Disjoint::new(output);
        for spans in spans.chunks(WAVE * self.threads()) {
            let partials = partials.vectors(spans.len() * size);
            self.pool.for_chunks(partials, size, |index, partial| {
                let (row, start) = spans[index];
                let indices = start..visible[row].len().min(start + SPAN);
                queries.score(self, row, visible[row], indices, |span| {
                    self.run(Mix { attention, span, partial });
                });
            });
            let partials = &*partials;
            self.pool.for_chunks(&mut softmaxes, ROWS, |task, softmaxes| {
                for (head, softmax) in (task * ROWS..).zip(softmaxes) {
                    // SAFETY: each head belongs to one task.
                    let output = unsafe { output.slice(head * per_head..(head + 1) * per_head) };
                    self.run(Merge { attention, visible, spans, partials, head, softmax, output });
                }
            });
        }
    }
}

/// Turns a span's scores into its partial result.
struct Mix<'a> {
    attention: &'a LatentAttention,
    span: Span<'a>,
    partial: &'a mut [Lanes],
}

impl Kernel for Mix<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { attention, span: Span { tokens, scores }, partial } = self;
        let head_vectors = attention.head_vectors();
        let (statistics, totals) = partial.split_at_mut(2 * head_vectors);
        for vector in 0..head_vectors {
            let mut largest = simd.load(&scores[vector]);
            for token in scores.chunks_exact(head_vectors) {
                largest = simd.max(largest, simd.load(&token[vector]));
            }
            let mut sums = simd.splat(0.0);
            for token in scores.chunks_exact_mut(head_vectors) {
                let weights = simd.exp2(simd.sub(simd.load(&token[vector]), largest));
                // Rounds the tiniest weights to zero, as subnormal products are very slow.
                let floor = simd.splat(1.0 / (1u64 << 36) as f32);
                let weights = simd.sub(simd.add(weights, floor), floor);
                sums = simd.add(sums, weights);
                token[vector] = simd.lanes(weights);
            }
            statistics[vector] = simd.lanes(largest);
            statistics[head_vectors + vector] = simd.lanes(sums);
        }
        simd.run(Multiply::<true> {
            factors: scores.as_flattened(),
            factor_stride: head_vectors * LANES,
            matrix: tokens,
            matrix_stride: (attention.kv_lora_rank + attention.qk_rope_head_dim).div_ceil(LANES),
            depth: scores.len() / head_vectors,
            width: attention.latent_vectors(),
            output: totals,
        });
    }
}

#[derive(Clone, Copy, Default)]
struct Softmax {
    maximum: f32,
    sum: f32,
}

/// Adds one head's partial results to its output, in order.
struct Merge<'a> {
    attention: &'a LatentAttention,
    visible: &'a [Visible<'a>],
    /// The row of each, and the index of its first token.
    spans: &'a [(usize, usize)],
    partials: &'a [Lanes],
    head: usize,
    softmax: &'a mut Softmax,
    output: &'a mut [f32],
}

impl Kernel for Merge<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        let Self { attention, visible, spans, partials, head, softmax, output } = self;
        let (width, head_vectors) = (attention.kv_lora_rank, attention.head_vectors());
        for (&(row, start), partial) in
            spans.iter().zip(partials.chunks_exact(attention.partial_vectors()))
        {
            let (statistics, totals) = partial.split_at(2 * head_vectors);
            let statistics = statistics.as_flattened();
            let (maximum, sum) = (statistics[head], statistics[head_vectors * LANES + head]);
            let totals = &totals[head * attention.latent_vectors()..].as_flattened()[..width];
            let output = &mut output[row * width..][..width];
            if start == 0 {
                *softmax = Softmax { maximum, sum };
                output.copy_from_slice(totals);
            } else {
                let larger = softmax.maximum.max(maximum);
                let (old, new) = ((softmax.maximum - larger).exp2(), (maximum - larger).exp2());
                *softmax = Softmax { maximum: larger, sum: softmax.sum * old + sum * new };
                for (output, total) in output.iter_mut().zip(totals) {
                    *output = *output * old + total * new;
                }
            }
            if start + SPAN >= visible[row].len() {
                let factor = softmax.sum.recip();
                for output in output {
                    *output *= factor;
                }
            }
        }
    }
}
