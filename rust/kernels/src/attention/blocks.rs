//! Block-sparse attention: chooses, for each query and KV head, the blocks of keys that it sees.

use std::array::from_fn;
use std::ops::Range;

use super::pages::{Halves, HeadPages, PAGE};
use super::scan::{Accumulate, SCORES};
use super::{Attention, Rotation, Sequence};
use crate::Cpu;
use crate::simd::{Kernel, LANES, Simd};

/// Heads that pass over a page together.
const HEADS: usize = 4;
const BLOCKS_PER_TASK: usize = 16;
/// Fills the list of a query that has fewer blocks than it may choose.
const NO_BLOCK: u32 = u32::MAX;

#[derive(Clone, Copy)]
pub struct BlockIndexer {
    /// In tokens.
    pub block_size: usize,
    pub top_k: usize,
    /// So many of the `top_k` are the query's own block and those just before it. Not 0.
    pub local_blocks: usize,
}

/// What [`Cpu::choose_blocks`] chose.
#[derive(Clone, Copy)]
pub struct ChosenBlocks<'a> {
    pub indexer: BlockIndexer,
    pub kv_heads: usize,
    /// `[row][kv head][top_k]`, ascending, in the bits of floats.
    pub blocks: &'a [f32],
}

impl ChosenBlocks<'_> {
    /// The positions that each block covers.
    fn spans(&self, row: usize, kv_head: usize) -> impl Iterator<Item = Range<usize>> {
        let BlockIndexer { block_size, top_k, .. } = self.indexer;
        let blocks = self.blocks[(row * self.kv_heads + kv_head) * top_k..][..top_k].iter();
        let blocks = blocks.map(|block| block.to_bits()).take_while(|&block| block != NO_BLOCK);
        blocks.map(move |block| block as usize * block_size..(block as usize + 1) * block_size)
    }

    /// The first page from this one on that has a chosen key.
    pub(super) fn next_page(&self, row: usize, kv_head: usize, page: usize) -> Option<usize> {
        let span = self.spans(row, kv_head).find(|span| span.end > page * PAGE)?;
        Some(page.max(span.start / PAGE))
    }

    /// Hides the `scores` of a page that lie in no chosen block.
    pub(super) fn mask(&self, row: usize, kv_head: usize, page: usize, scores: &mut [f32]) {
        let mut hidden_from = 0;
        for span in self.spans(row, kv_head) {
            let slots = slots_of(page, &span);
            scores[hidden_from..slots.start].fill(f32::NEG_INFINITY);
            hidden_from = slots.end;
        }
        scores[hidden_from..].fill(f32::NEG_INFINITY);
    }
}

/// Where these positions lie in a page. Empty at its start or end, if they lie before or after it.
fn slots_of(page: usize, positions: &Range<usize>) -> Range<usize> {
    let slot = |position: usize| position.saturating_sub(page * PAGE).min(PAGE);
    slot(positions.start)..slot(positions.end)
}

impl BlockIndexer {
    /// How many blocks the query at `position` must score. They are complete, and come first.
    fn candidates(&self, position: usize) -> usize {
        let blocks = position / self.block_size + 1;
        if blocks > self.top_k { blocks - self.local_blocks } else { 0 }
    }

    /// Takes the candidates' scores. Of equal ones, the earlier block wins.
    fn choose(&self, position: usize, scores: impl Iterator<Item = f32>, chosen: &mut [f32]) {
        let mut best: Vec<(f32, usize)> = scores.zip(0..).collect();
        let unscored = best.len()..position / self.block_size + 1;
        if !best.is_empty() {
            let kept = self.top_k - self.local_blocks;
            best.select_nth_unstable_by(kept, |a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
            best.truncate(kept);
            best.sort_unstable_by_key(|&(_, block)| block);
        }
        let mut blocks = best.into_iter().map(|(_, block)| block).chain(unscored);
        chosen.fill_with(|| f32::from_bits(blocks.next().map_or(NO_BLOCK, |block| block as u32)));
    }
}

impl Cpu {
    /// Fills `chosen` as [`ChosenBlocks::blocks`] is, for `queries` of `[row][head][dimension]`.
    /// `index` describes those, and pages in half precision that have one head of keys. The rows
    /// are the last tokens appended to their sequences.
    pub fn choose_blocks(
        &self,
        indexer: BlockIndexer,
        index: &Attention,
        queries: &[f32],
        sequences: &[Sequence],
        chosen: &mut [f32],
    ) {
        let Attention { heads, head_dim, rotation, .. } = *index;
        let mut rotated = vec![0.0; queries.len()];
        let pairs = queries.chunks(head_dim).zip(rotated.chunks_mut(head_dim));
        for (at, (from, to)) in pairs.enumerate() {
            Rotation::copy(rotation, at / heads, from, to);
        }
        // Each row's position and pages, and its scores as `[block][head]`.
        let mut rows = Vec::new();
        for Sequence { rows: own, pages } in sequences {
            assert!(!pages.is_8bit && own.start == rows.len());
            for position in pages.tokens - own.len()..pages.tokens {
                let scores = vec![f32::NEG_INFINITY; indexer.candidates(position) * heads];
                rows.push((position, &pages.heads[0], scores));
            }
        }
        let mut tasks = Vec::new();
        for ((_, pages, scores), queries) in rows.iter_mut().zip(rotated.chunks(heads * head_dim)) {
            let runs =
                (0..).step_by(BLOCKS_PER_TASK).zip(scores.chunks_mut(BLOCKS_PER_TASK * heads));
            tasks.extend(runs.map(|(first_block, scores)| (*pages, queries, first_block, scores)));
        }
        self.pool.for_chunks(&mut tasks, 1, |_, tasks| {
            for (pages, queries, first_block, scores) in tasks {
                for (block, scores) in (*first_block..).zip(scores.chunks_mut(heads)) {
                    let positions = block * indexer.block_size..(block + 1) * indexer.block_size;
                    self.run(BestScores { head_dim, queries, pages, positions, scores });
                }
            }
        });
        for (at, chosen) in chosen.chunks_mut(indexer.top_k).enumerate() {
            let (position, _, scores) = &rows[at / heads];
            let scores = scores.iter().skip(at % heads).step_by(heads);
            indexer.choose(*position, scores.copied(), chosen);
        }
    }
}

/// Raises each head's score to its query's largest product with the keys at `positions`.
struct BestScores<'a> {
    head_dim: usize,
    queries: &'a [f32],
    pages: &'a HeadPages,
    positions: Range<usize>,
    scores: &'a mut [f32],
}

impl Kernel for BestScores<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { head_dim, queries, pages, positions, scores } = self;
        for index in positions.start / PAGE..positions.end.div_ceil(PAGE) {
            let page = pages.page(index).expect("index keys are all kept");
            let next = pages.page(index + 1).unwrap_or(page);
            for (queries, scores) in queries.chunks(HEADS * head_dim).zip(scores.chunks_mut(HEADS))
            {
                let mut products = [[[0.0; LANES]; SCORES]; HEADS];
                // Spare slots repeat the last head.
                let query =
                    |slot: usize| &queries[slot.min(scores.len() - 1) * head_dim..][..head_dim];
                simd.run(Accumulate::<Halves, HEADS> {
                    factors: from_fn(query),
                    matrix: page,
                    next,
                    sums: products.as_flattened_mut(),
                });
                for (score, products) in scores.iter_mut().zip(&products) {
                    let products = &products.as_flattened()[slots_of(index, &positions)];
                    *score = products.iter().copied().fold(*score, f32::max);
                }
            }
        }
    }
}
