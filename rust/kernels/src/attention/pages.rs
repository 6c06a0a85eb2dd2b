//! One sequence's keys and values for one layer, in half precision.

use std::sync::Arc;

use super::{Attention, Rotation};
use crate::simd::{Kernel, LANES, Simd};

/// Tokens in a page.
pub(super) const PAGE: usize = 64;

/// Sixteen half-precision values.
pub(super) type Halves = [u16; LANES];

/// One head's pages. In a page the keys come first, `[dimension][token]`, then the values,
/// `[token][dimension]`, so that neither product needs a sum across lanes.
#[derive(Clone, Default)]
pub(super) struct HeadPages {
    /// Pages before this one have left a sliding window.
    first: usize,
    pages: Vec<Arc<[Halves]>>,
}

impl HeadPages {
    #[inline(always)]
    pub(super) fn page(&self, index: usize) -> Option<&[Halves]> {
        self.pages.get(index.checked_sub(self.first)?).map(|page| &**page)
    }
}

/// A clone shares every page until one side writes to it, so a cached prefix costs no copy.
#[derive(Clone, Default)]
pub struct KvPages {
    pub(super) heads: Vec<HeadPages>,
    pub(super) tokens: usize,
}

impl KvPages {
    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// Keeps the first `tokens` tokens.
    pub fn truncate(&mut self, tokens: usize) {
        self.tokens = self.tokens.min(tokens);
        for head in &mut self.heads {
            head.first = head.first.min(self.tokens / PAGE);
            head.pages.truncate(self.tokens.div_ceil(PAGE) - head.first);
        }
    }

    /// Frees whole pages before `position`, which no later query may look at.
    pub fn forget_before(&mut self, position: usize) {
        for head in &mut self.heads {
            let dropped = (position.min(self.tokens) / PAGE).saturating_sub(head.first);
            head.pages.drain(..dropped);
            head.first += dropped;
        }
    }
}

impl Attention<'_> {
    pub(super) fn key_vectors(&self) -> usize {
        self.key_width * PAGE / LANES
    }

    pub(super) fn vectors_per_value(&self) -> usize {
        self.value_width.div_ceil(LANES)
    }
}

/// Stores one head of the rows from `first_row` on, at the positions from `position` on.
pub(super) struct Append<'a> {
    pub(super) attention: &'a Attention<'a>,
    pub(super) keys: &'a [f32],
    pub(super) values: &'a [f32],
    pub(super) head: usize,
    pub(super) rows: std::ops::Range<usize>,
    pub(super) position: usize,
    pub(super) pages: &'a mut HeadPages,
    pub(super) key: &'a mut [f32],
}

impl Kernel for Append<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Self { attention, keys, values, head, rows, position, pages, key } = self;
        let Attention { kv_heads, key_width, value_width, rotation, .. } = *attention;
        let per_value = attention.vectors_per_value();
        for (row, position) in rows.zip(position..) {
            let (index, slot) = (position / PAGE - pages.first, position % PAGE);
            if index == pages.pages.len() {
                let length = attention.key_vectors() + PAGE * per_value;
                pages.pages.push(std::iter::repeat_n([0; LANES], length).collect());
            }
            let page = Arc::make_mut(&mut pages.pages[index]);
            let (page_keys, page_values) = page.split_at_mut(attention.key_vectors());

            Rotation::copy(
                rotation,
                row,
                &keys[(row * kv_heads + head) * key_width..][..key_width],
                key,
            );
            let dimensions = page_keys.as_flattened_mut().as_chunks_mut::<PAGE>().0;
            for (dimensions, lanes) in dimensions.chunks_mut(LANES).zip(key.chunks(LANES)) {
                for (dimension, half) in dimensions.iter_mut().zip(narrow(simd, lanes)) {
                    dimension[slot] = half;
                }
            }
            let value = &values[(row * kv_heads + head) * value_width..][..value_width];
            for (halves, lanes) in
                page_values[slot * per_value..].iter_mut().zip(value.chunks(LANES))
            {
                *halves = narrow(simd, lanes);
            }
        }
    }
}

/// Saturates, because a masked infinity would still turn a sum into NaN.
#[inline(always)]
fn narrow<S: Simd>(simd: S, lanes: &[f32]) -> Halves {
    const LARGEST: f32 = 65504.0;
    simd.to_f16(
        simd.min(simd.splat(LARGEST), simd.max(simd.splat(-LARGEST), simd.load_some(lanes))),
    )
}
