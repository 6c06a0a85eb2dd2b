//! One sequence's keys and values for one layer, in half precision or in bytes.

use std::ops::Range;
use std::sync::Arc;

use bytemuck::Pod;
use half::{bf16, f16};

use super::{Attention, Rotation};
use crate::simd::{Kernel, LANES, Line, ROUNDER, Simd};

/// Tokens in a page.
pub(super) const PAGE: usize = 64;

/// Sixteen half-precision values.
pub(super) type Halves = [u16; LANES];

/// Sixteen values in the form that a page holds them.
pub(crate) trait PageVector: Pod {
    /// Whether each token's key, and its value, has a scale.
    const SCALED: bool;
    fn load<S: Simd>(&self, simd: S) -> S::Floats;
    fn store<S: Simd>(simd: S, values: S::Floats) -> Self;
    /// Copies one lane of `self` to a lane of `other`.
    fn copy_lane(&self, from: usize, other: &mut Self, to: usize);
}

impl PageVector for Halves {
    const SCALED: bool = false;

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S) -> S::Floats {
        simd.load_f16(self)
    }

    /// Saturates, because a masked infinity would still turn a sum into NaN. A value that is
    /// infinite already comes from a broken weight, and becomes NaN so that the logits show it.
    #[inline(always)]
    fn store<S: Simd>(simd: S, values: S::Floats) -> Self {
        const LARGEST: f32 = 65504.0;
        let clamped = simd.min(simd.splat(LARGEST), simd.max(simd.splat(-LARGEST), values));
        simd.to_f16(simd.fma(values, simd.splat(0.0), clamped))
    }

    #[inline(always)]
    fn copy_lane(&self, from: usize, other: &mut Self, to: usize) {
        other[to] = self[from];
    }
}

pub(super) type Bytes = [i8; LANES];

impl PageVector for Bytes {
    const SCALED: bool = true;

    #[inline(always)]
    fn load<S: Simd>(&self, simd: S) -> S::Floats {
        let mut lanes = [0.0; LANES];
        for (lane, &byte) in lanes.iter_mut().zip(self) {
            *lane = f32::from(byte);
        }
        simd.load(&lanes)
    }

    #[inline(always)]
    fn store<S: Simd>(simd: S, values: S::Floats) -> Self {
        simd.lanes(simd.add(values, simd.splat(ROUNDER))).map(|lane| lane.to_bits() as i8)
    }

    #[inline(always)]
    fn copy_lane(&self, from: usize, other: &mut Self, to: usize) {
        other[to] = self[from];
    }
}

/// The bfloat16 scales of a page's keys, then those of its values.
pub(super) type Scales = [[Halves; PAGE / LANES]; 2];

/// One head's pages. In a page the keys come first, `[dimension][token]`, then the values,
/// `[token][dimension]`, so that neither product needs a sum across lanes. Any scales come last.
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
    pub(super) is_8bit: bool,
}

impl KvPages {
    /// Makes pages that hold nothing yet store 8 bits a value, with a scale for each head.
    pub fn use_8bit(&mut self) {
        self.is_8bit |= self.heads.is_empty();
    }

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

    /// Forgets everything, and goes on at `position`, before which no query may look.
    pub fn restart_at(&mut self, position: usize, heads: usize) {
        self.tokens = position;
        self.heads = vec![HeadPages { first: position / PAGE, pages: Vec::new() }; heads];
    }

    /// One head's rotated keys and its values at these positions, both `[token][dimension]`.
    pub fn read(&self, shape: &Attention, head: usize, positions: Range<usize>) -> [Vec<f32>; 2] {
        assert!(positions.end <= self.tokens);
        let Attention { head_dim, v_head_dim, .. } = *shape;
        let [mut keys, mut values] =
            [head_dim, v_head_dim].map(|width| Vec::with_capacity(positions.len() * width));
        for position in positions {
            let page = self.heads[head].page(position / PAGE).expect("the page is still kept");
            let slot = position % PAGE;
            let in_keys = (0..head_dim).map(|dimension| dimension * PAGE + slot);
            let value = (shape.key_vectors() + slot * shape.vectors_per_value()) * LANES;
            let in_values = value..value + v_head_dim;
            if self.is_8bit {
                let (stored, scales) = page.split_at(shape.stored_halves::<Bytes>());
                let bytes: &[i8] = bytemuck::cast_slice(stored);
                let [key_scale, value_scale] = [slot, PAGE + slot]
                    .map(|at| bf16::from_bits(scales.as_flattened()[at]).to_f32());
                keys.extend(in_keys.map(|at| f32::from(bytes[at]) * key_scale));
                values.extend(in_values.map(|at| f32::from(bytes[at]) * value_scale));
            } else {
                let widen = |at: usize| f16::from_bits(page.as_flattened()[at]).to_f32_const();
                keys.extend(in_keys.map(widen));
                values.extend(in_values.map(widen));
            }
        }
        [keys, values]
    }

    /// The scales of one head's keys and of its values at these positions, in 8-bit pages.
    pub fn read_scales(
        &self,
        shape: &Attention,
        head: usize,
        positions: Range<usize>,
    ) -> [Vec<f32>; 2] {
        assert!(self.is_8bit && positions.end <= self.tokens);
        [0, PAGE].map(|first| {
            let scale = |position: usize| {
                let page = self.heads[head].page(position / PAGE).expect("the page is still kept");
                let scales = page[shape.stored_halves::<Bytes>()..].as_flattened();
                bf16::from_bits(scales[first + position % PAGE]).to_f32()
            };
            positions.clone().map(scale).collect()
        })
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
        self.head_dim * PAGE / LANES
    }

    pub(super) fn vectors_per_value(&self) -> usize {
        self.v_head_dim.div_ceil(LANES)
    }

    /// The length of a page without its scales.
    pub(super) fn stored_halves<T>(&self) -> usize {
        (self.key_vectors() + PAGE * self.vectors_per_value()) * size_of::<T>()
            / size_of::<Halves>()
    }
}

/// Stores one head of the rows from `first_row` on, at the positions from `position` on.
pub(super) struct Append<'a> {
    pub(super) attention: &'a Attention<'a>,
    pub(super) keys: &'a [f32],
    pub(super) values: &'a [f32],
    pub(super) head: usize,
    pub(super) rows: Range<usize>,
    pub(super) position: usize,
    pub(super) is_8bit: bool,
    pub(super) pages: &'a mut HeadPages,
    pub(super) key: &'a mut [f32],
}

impl Kernel for Append<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        if self.is_8bit {
            self.store_as::<S, Bytes>(simd)
        } else {
            self.store_as::<S, Halves>(simd)
        }
    }
}

impl Append<'_> {
    #[inline(always)]
    fn store_as<S: Simd, T: PageVector>(self, simd: S) {
        let Self { attention, keys, values, head, rows, position, pages, key, .. } = self;
        let Attention { kv_heads, head_dim, v_head_dim, rotation, .. } = *attention;
        let (per_value, length) = (attention.vectors_per_value(), attention.stored_halves::<T>());
        // A key goes into a line for each dimension, and stores would wait for those one by one.
        // The scan that follows reads the rest of the keys, and the values so far.
        if let Some(page) = pages.page(position / PAGE) {
            let used = attention.key_vectors() + position % PAGE * per_value;
            let used = &bytemuck::cast_slice::<_, T>(page)[..used];
            for line in used.chunks(size_of::<Line>() / size_of::<T>()) {
                simd.prefetch(line.as_ptr().cast());
            }
        }
        for (row, position) in rows.zip(position..) {
            let (index, slot) = (position / PAGE - pages.first, position % PAGE);
            if index == pages.pages.len() {
                let scales = if T::SCALED { size_of::<Scales>() / size_of::<Halves>() } else { 0 };
                pages.pages.push(std::iter::repeat_n([0; LANES], length + scales).collect());
            }
            let (stored, scales) = Arc::make_mut(&mut pages.pages[index]).split_at_mut(length);
            let (page_keys, page_values) =
                bytemuck::cast_slice_mut::<_, T>(stored).split_at_mut(attention.key_vectors());

            Rotation::copy(
                rotation,
                row,
                &keys[(row * kv_heads + head) * head_dim..][..head_dim],
                key,
            );
            let factor = inverse_scale(simd, key, scales.as_flattened_mut().get_mut(slot));
            let dimensions = page_keys.as_chunks_mut::<{ PAGE / LANES }>().0;
            for (dimensions, lanes) in dimensions.chunks_mut(LANES).zip(key.chunks(LANES)) {
                let lanes = T::store(simd, simd.mul(simd.load_some(lanes), factor));
                for (lane, dimension) in dimensions.iter_mut().enumerate() {
                    lanes.copy_lane(lane, &mut dimension[slot / LANES], slot % LANES);
                }
            }
            let value = &values[(row * kv_heads + head) * v_head_dim..][..v_head_dim];
            let factor = inverse_scale(simd, value, scales.as_flattened_mut().get_mut(PAGE + slot));
            for (stored, lanes) in
                page_values[slot * per_value..].iter_mut().zip(value.chunks(LANES))
            {
                *stored = T::store(simd, simd.mul(simd.load_some(lanes), factor));
            }
        }
    }
}

/// Where there is a `scale`, sets it so that `values` fit in bytes. No byte stands for a NaN or an
/// infinity, so either makes the scale NaN.
#[inline(always)]
fn inverse_scale<S: Simd>(simd: S, values: &[f32], scale: Option<&mut u16>) -> S::Floats {
    let Some(scale) = scale else { return simd.splat(1.0) };
    let mut largest = simd.splat(1e-20);
    let mut zero_if_finite = simd.splat(0.0);
    for lanes in values.chunks(LANES) {
        let lanes = simd.load_some(lanes);
        let magnitudes = simd.mask(simd.to_bits(lanes), !(1 << 31));
        largest = simd.max(largest, simd.with_bits(magnitudes));
        zero_if_finite = simd.fma(lanes, simd.splat(0.0), zero_if_finite);
    }
    if simd.sum(zero_if_finite).is_nan() {
        *scale = bf16::NAN.to_bits();
        return simd.splat(0.0);
    }
    let [least, next] =
        [127.0, 126.0].map(|byte| (simd.largest(largest).min(1e30) / byte).to_bits());
    // Rounded up, so that no byte overflows. That leaves the largest byte at 127 or 126, by which
    // values that were read from a page are known, and get the same bytes again.
    let exact = [least, next].into_iter().find(|bits| bits & 0xffff == 0);
    *scale = exact.map_or((least >> 16) + 1, |bits| bits >> 16) as u16;
    simd.splat(f32::from_bits(u32::from(*scale) << 16).recip())
}
