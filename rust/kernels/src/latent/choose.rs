//! The indexer of sparse attention: a cheap score for every token, of which the best are kept.

use super::Visible;
use super::tile::{Lanes, Queries, SPAN};
use crate::Cpu;
use crate::simd::{Kernel, LANES, Simd};

/// A token's score is the sum over the heads of `weight * max(0, query . key)`.
#[derive(Clone, Copy)]
pub struct Indexer {
    pub heads: usize,
    pub head_dim: usize,
    /// How many tokens a row keeps.
    pub top_k: usize,
}

impl Cpu {
    /// The positions of each row's best tokens in the order of `visible`. Of two with equal scores
    /// the later one wins. `queries` is `[row][head][dimension]`, and `weights` is `[row][head]`.
    pub fn choose_tokens(
        &self,
        indexer: &Indexer,
        queries: &[f32],
        weights: &[f32],
        visible: &[Visible],
    ) -> Vec<Vec<u32>> {
        let Indexer { heads, head_dim, top_k } = *indexer;
        let needs_top_k = |row: &usize| visible[*row].len() > top_k;
        let rows: Vec<_> = (0..visible.len()).filter(needs_top_k).collect();
        let mut scores: Vec<_> = rows.iter().map(|&row| vec![0.0; visible[row].len()]).collect();
        let mut spans = Vec::new();
        for (slot, scores) in scores.iter_mut().enumerate() {
            let numbered = scores.chunks_mut(SPAN).enumerate();
            spans.extend(numbered.map(|(span, scores)| (slot, span * SPAN, scores)));
        }
        let query =
            |slot: usize, head| [&queries[(rows[slot] * heads + head) * head_dim..][..head_dim]];
        Queries::with(self, [rows.len(), heads, head_dim], 1.0, query, |queries| {
            self.pool.for_chunks(&mut spans, 1, |_, spans| {
                let (slot, start, sums) = &mut spans[0];
                let (row, indices) = (rows[*slot], *start..*start + sums.len());
                let weights = &weights[row * heads..][..heads];
                queries.score(self, *slot, visible[row], indices, |span| {
                    self.run(Weigh { scores: span.scores, weights, sums });
                });
            });
        });

        let mut chosen = vec![Vec::new(); visible.len()];
        self.pool.for_chunks(&mut chosen, 1, |row, chosen| {
            let indices = match rows.binary_search(&row) {
                Ok(slot) => best(&scores[slot], top_k),
                Err(_) => (0..visible[row].len()).collect(),
            };
            chosen[0].extend(indices.into_iter().map(|index| visible[row].position(index) as u32));
        });
        chosen
    }
}

/// The indices of the `top_k` largest of more scores than that, ascending.
fn best(scores: &[f32], top_k: usize) -> Vec<usize> {
    // Integers that sort as the scores do, and then by index, so that no two are equal.
    let rank = |index: usize| {
        let bits = scores[index].to_bits();
        let ordered = if bits >> 31 == 0 { bits | 1 << 31 } else { !bits };
        u64::from(ordered) << 32 | index as u64
    };
    let mut ranks: Vec<_> = (0..scores.len()).map(rank).collect();
    let best_dropped = *ranks.select_nth_unstable(scores.len() - top_k - 1).1;
    (0..scores.len()).filter(|&index| rank(index) > best_dropped).collect()
}

struct Weigh<'a> {
    /// `[token][head]`.
    scores: &'a [Lanes],
    weights: &'a [f32],
    sums: &'a mut [f32],
}

impl Kernel for Weigh<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let tokens = self.scores.chunks_exact(self.weights.len().div_ceil(LANES));
        for (sum, scores) in self.sums.iter_mut().zip(tokens) {
            let mut sums = simd.splat(0.0);
            for (scores, weights) in scores.iter().zip(self.weights.chunks(LANES)) {
                let positive = simd.max(simd.splat(0.0), simd.load(scores));
                sums = simd.fma(positive, simd.load_some(weights), sums);
            }
            *sum = simd.sum(sums);
        }
    }
}
