//! Attention over paged keys and values, with rotary positions applied on the way in.

mod bidirectional;
mod blocks;
mod pages;
mod scan;

use std::ops::Range;

pub use self::bidirectional::PackedHead;
pub use self::blocks::{BlockIndexer, ChosenBlocks};
use self::pages::Append;
pub use self::pages::KvPages;
pub(crate) use self::pages::PageVector;
use self::scan::{MAX_QUERIES, Scan};
use crate::Cpu;
use crate::pool::Disjoint;

/// Appending fewer values than this takes less time than handing them to another thread.
const VALUES_PER_TASK: usize = 1 << 10;

#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub heads: usize,
    /// Divides `heads`.
    pub kv_heads: usize,
    pub head_dim: usize,
    pub v_head_dim: usize,
    pub scale: f32,
    /// How many tokens a query sees, its own included.
    pub window: Option<usize>,
    /// Whether the window starts at a multiple of its size, rather than sliding.
    pub is_chunked: bool,
    /// Set if a query sees only some blocks of its keys.
    pub blocks: Option<ChosenBlocks<'a>>,
    /// For each row of the batch, how many later rows of its sequence it sees too. A row sees at
    /// least as far as the one before it. Unset means none, which is causal attention.
    pub lookahead: Option<&'a [usize]>,
    /// For each head, a logit that takes part in the softmax but has no value.
    pub sinks: Option<&'a [f32]>,
    pub rotation: Option<Rotation<'a>>,
}

/// Rotary position embedding of the first `2 * pairs` dimensions of each head.
#[derive(Clone, Copy)]
pub struct Rotation<'a> {
    pub pairs: usize,
    /// Whether a pair is two neighbours, rather than one dimension from each half.
    pub interleaved: bool,
    /// For each row of the batch, `pairs` cosines and then `pairs` sines.
    pub table: &'a [f32],
}

impl Rotation<'_> {
    /// Copies one head of a row, and rotates the copy.
    #[inline(always)]
    pub fn copy(rotation: Option<Self>, row: usize, from: &[f32], to: &mut [f32]) {
        to.copy_from_slice(from);
        let Some(Self { pairs, interleaved, table }) = rotation else { return };
        let (cosines, sines) = table[row * 2 * pairs..][..2 * pairs].split_at(pairs);
        let angles = cosines.iter().zip(sines);
        let rotate = |a: &mut f32, b: &mut f32, (cos, sin): (&f32, &f32)| {
            (*a, *b) = (*a * cos - *b * sin, *a * sin + *b * cos);
        };
        if interleaved {
            for ([a, b], angle) in to.as_chunks_mut().0.iter_mut().zip(angles) {
                rotate(a, b, angle);
            }
        } else {
            let (low, high) = to.split_at_mut(pairs);
            for ((a, b), angle) in low.iter_mut().zip(high).zip(angles) {
                rotate(a, b, angle);
            }
        }
    }
}

/// The rows of a batch that continue one sequence.
pub struct Sequence<'a> {
    pub rows: Range<usize>,
    pub pages: &'a mut KvPages,
}

impl Cpu {
    /// Adds each sequence's rows of `keys` and `values`, both `[row][kv head][dimension]`.
    pub fn append(
        &self,
        attention: &Attention,
        keys: &[f32],
        values: &[f32],
        sequences: &mut [Sequence],
    ) {
        let mut heads = Vec::with_capacity(sequences.len() * attention.kv_heads);
        for Sequence { rows, pages } in sequences {
            let (position, is_8bit) = (pages.tokens, pages.is_8bit);
            pages.tokens += rows.len();
            pages.heads.resize_with(attention.kv_heads, Default::default);
            heads.extend(
                pages
                    .heads
                    .iter_mut()
                    .enumerate()
                    .map(|(head, pages)| (head, rows.clone(), position, is_8bit, pages)),
            );
        }
        let per_task = (VALUES_PER_TASK * heads.len()).div_ceil(keys.len().max(1)).max(1);
        self.pool.for_chunks(&mut heads, per_task, |_, heads| {
            let key = &mut vec![0.0; attention.head_dim];
            for (head, rows, position, is_8bit, pages) in heads {
                let (head, rows, position, is_8bit) = (*head, rows.clone(), *position, *is_8bit);
                self.run(Append {
                    attention,
                    keys,
                    values,
                    head,
                    rows,
                    position,
                    is_8bit,
                    pages,
                    key,
                });
            }
        });
    }

    /// Attends from `queries`, whose rows are the last tokens appended to their sequences.
    /// `queries` and `output` are `[row][head][dimension]`.
    pub fn attend(
        &self,
        attention: &Attention,
        queries: &[f32],
        sequences: &[Sequence],
        output: &mut [f32],
    ) {
        assert!(sequences.windows(2).all(|pair| pair[0].rows.end <= pair[1].rows.start));
        // Heads that share keys and values go together, so that those are read once for all.
        let group = attention.heads / attention.kv_heads;
        let scans_per_head =
            |sequence: &Sequence| (sequence.rows.len() * group).div_ceil(MAX_QUERIES);
        let ends: Vec<_> = sequences
            .iter()
            .scan(0, |count, sequence| {
                *count += scans_per_head(sequence) * attention.kv_heads;
                Some(*count)
            })
            .collect();
        let output = &Disjoint::new(output);
        self.pool.run_by_thread(ends.last().copied().unwrap_or(0), &|claims| {
            let scratch = &mut scan::Scratch::new(attention);
            for item in claims.flatten() {
                let index = ends.partition_point(|&end| end <= item);
                let sequence = &sequences[index];
                // Counted from the end, so that a head's longest scans are claimed first.
                let (remaining, scans) = (ends[index] - 1 - item, scans_per_head(sequence));
                let first = remaining % scans * MAX_QUERIES;
                let members = first..(first + MAX_QUERIES).min(sequence.rows.len() * group);
                self.run(Scan {
                    attention,
                    queries,
                    sequence,
                    // In the order of `append`, whose pages are then in the same core's cache.
                    kv_head: attention.kv_heads - 1 - remaining / scans,
                    members,
                    scratch,
                    output,
                });
            }
        });
    }
}
