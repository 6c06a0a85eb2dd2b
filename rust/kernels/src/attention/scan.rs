//! A few queries' pass over one head's pages, with a running softmax. Pages start at fixed
//! positions, so a query's result does not depend on which others it is scanned with.

// Indices keep the fixed-size tiles in registers, and several arrays share each index.
#![expect(clippy::needless_range_loop)]

use std::array::from_fn;
use std::f32::consts::LOG2_E;
use std::ops::Range;

use super::pages::{Bytes, Halves, PAGE, PageVector, Scales};
use super::{Attention, Rotation, Sequence};
use crate::pool::Disjoint;
use crate::simd::{Kernel, LANES, Simd};

pub(super) const MAX_QUERIES: usize = 6;

/// Vectors in a row of a page's scores.
pub(super) const SCORES: usize = PAGE / LANES;

/// The running maximum before any score. It is finite, so that differences are never NaN.
pub(super) const NO_SCORE: f32 = -1e30;

type Lanes = [f32; LANES];

pub(super) struct Scratch {
    queries: Vec<f32>,
    totals: Vec<Lanes>,
}

impl Scratch {
    pub(super) fn new(attention: &Attention) -> Self {
        Self {
            queries: vec![0.0; MAX_QUERIES * attention.head_dim],
            totals: vec![[0.0; LANES]; MAX_QUERIES * attention.vectors_per_value()],
        }
    }
}

pub(super) struct Scan<'a> {
    pub(super) attention: &'a Attention<'a>,
    pub(super) queries: &'a [f32],
    pub(super) sequence: &'a Sequence<'a>,
    pub(super) kv_head: usize,
    /// Among the sequence's queries for this key head, which count by token, then by head.
    pub(super) members: Range<usize>,
    pub(super) scratch: &'a mut Scratch,
    pub(super) output: &'a Disjoint<'a, f32>,
}

struct Query {
    row: usize,
    head: usize,
    /// The positions that it sees.
    visible: Range<usize>,
}

impl Kernel for Scan<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        if self.sequence.pages.is_8bit {
            self.stored_as::<S, Bytes>(simd)
        } else {
            self.stored_as::<S, Halves>(simd)
        }
    }
}

impl Scan<'_> {
    #[inline(always)]
    fn stored_as<S: Simd, T: PageVector>(self, simd: S) {
        match self.members.len() {
            1 => self.scan::<S, T, 1>(simd),
            2 => self.scan::<S, T, 2>(simd),
            3 | 4 => self.scan::<S, T, 4>(simd),
            _ => self.scan::<S, T, MAX_QUERIES>(simd),
        }
    }

    /// Spare slots repeat the last query.
    fn query(&self, slot: usize) -> Query {
        let Sequence { rows, pages } = self.sequence;
        let group = self.attention.heads / self.attention.kv_heads;
        let member = (self.members.start + slot).min(self.members.end - 1);
        let end = pages.tokens - rows.len() + member / group + 1;
        let start = match self.attention.window {
            None => 0,
            Some(chunk) if self.attention.is_chunked => (end - 1) / chunk * chunk,
            Some(window) => end.saturating_sub(window),
        };
        let row = rows.start + member / group;
        let lookahead = self.attention.lookahead.map_or(0, |lookahead| lookahead[row]);
        Query { row, head: self.kv_head * group + member % group, visible: start..end + lookahead }
    }

    #[inline(always)]
    fn scan<S: Simd, T: PageVector, const N: usize>(self, simd: S) {
        let Attention { heads, head_dim, v_head_dim, scale, sinks, rotation, .. } = *self.attention;
        let per_value = self.attention.vectors_per_value();
        let members: [Query; N] = from_fn(|slot| self.query(slot));
        let Scratch { queries, totals } = self.scratch;
        let mut softmaxes = [Softmax { maximum: NO_SCORE, sums: [0.0; LANES] }; N];
        for ((member, query), softmax) in
            members.iter().zip(queries.chunks_exact_mut(head_dim)).zip(&mut softmaxes)
        {
            let from = &self.queries[(member.row * heads + member.head) * head_dim..][..head_dim];
            Rotation::copy(rotation, member.row, from, query);
            // Scores are kept in base 2, whose exponential is cheaper.
            query.iter_mut().for_each(|value| *value *= scale * LOG2_E);
            if let Some(sinks) = sinks {
                (softmax.maximum, softmax.sums[0]) = (sinks[member.head] * LOG2_E, 1.0);
            }
        }
        let queries: [&[f32]; N] = from_fn(|slot| &queries[slot * head_dim..][..head_dim]);
        totals.fill([0.0; LANES]);

        let pages = &self.sequence.pages.heads[self.kv_head];
        let end = members[N - 1].visible.end;
        let first_page = members[0].visible.start / PAGE;
        let next_head = self.sequence.pages.heads.get(self.kv_head + 1);
        let afterwards = next_head.and_then(|pages| pages.page(first_page));
        let (blocks, kv_head) = (self.attention.blocks, self.kv_head);
        let seen_from = |page: usize| match blocks {
            None => Some(page),
            Some(it) => members.iter().filter_map(|one| it.next_page(one.row, kv_head, page)).min(),
        };
        let mut upcoming = seen_from(first_page);
        while let Some(index) = upcoming.filter(|&index| index < end.div_ceil(PAGE)) {
            upcoming = seen_from(index + 1);
            let page = pages.page(index).expect("a page in the window is kept");
            let (stored, scales) = page.split_at(self.attention.stored_halves::<T>());
            let scales: Option<&Scales> =
                bytemuck::cast_slice(scales).first().filter(|_| T::SCALED);
            let (keys, values) =
                bytemuck::cast_slice::<_, T>(stored).split_at(self.attention.key_vectors());
            let next = upcoming.and_then(|index| pages.page(index));
            let next = bytemuck::cast_slice(next.or(afterwards).unwrap_or(page));
            let (next_keys, next_values) = next.split_at(keys.len());
            let mut scores = [[[0.0; LANES]; SCORES]; N];
            simd.run(Accumulate {
                factors: queries,
                matrix: keys,
                next: next_keys,
                sums: scores.as_flattened_mut(),
            });
            for slot in 0..N {
                rescale(simd, &mut scores[slot], scales, 0);
                mask(scores[slot].as_flattened_mut(), index * PAGE, &members[slot].visible);
                if let Some(blocks) = blocks {
                    blocks.mask(members[slot].row, kv_head, index, scores[slot].as_flattened_mut());
                }
                softmaxes[slot].add(
                    simd,
                    &mut scores[slot],
                    &mut totals[slot * per_value..][..per_value],
                );
                rescale(simd, &mut scores[slot], scales, 1);
            }
            let tokens = PAGE.min(end - index * PAGE);
            let factors: [&[f32]; N] = from_fn(|slot| &scores[slot].as_flattened()[..tokens]);
            simd.run(Accumulate {
                factors,
                matrix: values,
                next: next_values,
                sums: &mut totals[..N * per_value],
            });
        }

        for slot in 0..self.members.len() {
            let start = (members[slot].row * heads + members[slot].head) * v_head_dim;
            // SAFETY: rows belong to one sequence each, and each of its queries to one scan.
            let output = unsafe { self.output.slice(start..start + v_head_dim) };
            let factor = simd.sum(simd.load(&softmaxes[slot].sums)).recip();
            for (output, total) in output.iter_mut().zip(totals[slot * per_value..].as_flattened())
            {
                *output = total * factor;
            }
        }
    }
}

/// Applies the scales of the keys (0) to scores, or those of the values (1) to weights.
#[inline(always)]
fn rescale<S: Simd>(simd: S, scores: &mut [Lanes; SCORES], scales: Option<&Scales>, which: usize) {
    let Some(scales) = scales else { return };
    for (lanes, scales) in scores.iter_mut().zip(&scales[which]) {
        *lanes = simd.lanes(simd.mul(simd.load(lanes), simd.load_bf16(scales)));
    }
}

#[inline(always)]
fn mask(scores: &mut [f32], first: usize, visible: &Range<usize>) {
    if first < visible.start || first + PAGE > visible.end {
        scores[..visible.start.saturating_sub(first).min(PAGE)].fill(f32::NEG_INFINITY);
        scores[visible.end.saturating_sub(first).min(PAGE)..].fill(f32::NEG_INFINITY);
    }
}

/// Two to the power of `exponents`, none of which is positive.
#[inline(always)]
pub(super) fn weights_of<S: Simd>(simd: S, exponents: S::Floats) -> S::Floats {
    // Weights under 2^-60 count for nothing, and their products could be subnormal, which is many
    // times slower. Adding and removing a larger number makes them zero.
    let floor = simd.splat(1.0 / (1u64 << 36) as f32);
    simd.sub(simd.add(simd.exp2(exponents), floor), floor)
}

#[derive(Clone, Copy)]
struct Softmax {
    maximum: f32,
    sums: Lanes,
}

impl Softmax {
    /// Turns a page's scores into weights, and rescales what came before to match.
    #[inline(always)]
    fn add<S: Simd>(&mut self, simd: S, scores: &mut [Lanes; SCORES], totals: &mut [Lanes]) {
        let mut largest = simd.splat(self.maximum);
        for lanes in scores.iter() {
            largest = simd.max(largest, simd.load(lanes));
        }
        let maximum = simd.largest(largest);
        let mut sums = simd.load(&self.sums);
        if maximum > self.maximum {
            let decay = simd.exp2(simd.splat(self.maximum - maximum));
            sums = simd.mul(sums, decay);
            for lanes in totals {
                *lanes = simd.lanes(simd.mul(simd.load(lanes), decay));
            }
            self.maximum = maximum;
        }
        for lanes in scores {
            let weights = weights_of(simd, simd.sub(simd.load(lanes), simd.splat(maximum)));
            sums = simd.add(sums, weights);
            *lanes = simd.lanes(weights);
        }
        self.sums = simd.lanes(sums);
    }
}

/// `sums += factors * matrix`, which is both the product with the keys and that with the values.
pub(super) struct Accumulate<'a, T, const N: usize> {
    pub(super) factors: [&'a [f32]; N],
    /// Has a row for each factor, as wide as a row of `sums`.
    pub(super) matrix: &'a [T],
    /// The same part of the next page, to prefetch.
    pub(super) next: &'a [T],
    pub(super) sums: &'a mut [Lanes],
}

impl<T: PageVector, const N: usize> Kernel for Accumulate<'_, T, N> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(mut self, simd: S) {
        let width = self.sums.len() / N;
        let mut first = 0;
        while (S::ROOMY || N == 1) && first + 4 <= width {
            self.columns::<S, 4>(simd, width, first);
            first += 4;
        }
        for first in first..width {
            self.columns::<S, 1>(simd, width, first);
        }
    }
}

impl<T: PageVector, const N: usize> Accumulate<'_, T, N> {
    #[inline(always)]
    fn columns<S: Simd, const W: usize>(&mut self, simd: S, width: usize, first: usize) {
        let mut sums = [[simd.splat(0.0); W]; N];
        for slot in 0..N {
            for column in 0..W {
                sums[slot][column] = simd.load(&self.sums[slot * width + first + column]);
            }
        }
        let depth = self.factors[0].len();
        // Of a known length, which spares a bounds check for each factor.
        let mut factors = self.factors;
        for slot in 0..N {
            factors[slot] = &factors[slot][..depth];
        }
        for row in 0..depth {
            let at = row * width + first;
            let stored = &self.matrix[at..at + W];
            let mut vectors = [simd.splat(0.0); W];
            for column in 0..W {
                if (column * size_of::<T>()).is_multiple_of(64) {
                    simd.prefetch(self.next.as_ptr().wrapping_add(at + column).cast());
                }
                vectors[column] = stored[column].load(simd);
            }
            for slot in 0..N {
                let factor = simd.splat(factors[slot][row]);
                for column in 0..W {
                    sums[slot][column] = simd.fma(factor, vectors[column], sums[slot][column]);
                }
            }
        }
        for slot in 0..N {
            for column in 0..W {
                self.sums[slot * width + first + column] = simd.lanes(sums[slot][column]);
            }
        }
    }
}
