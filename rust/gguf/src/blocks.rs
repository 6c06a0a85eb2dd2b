//! One function for each type of block, which gives the block's `index`th 32 weights.
//!
//! Q2_K, Q3_K and Q6_K have a scale for every 16 weights, which MLX does not take. For MLX, their
//! two halves are put on one grid with two more bits, and that alone changes a code.

use std::array::from_fn;

use half::f16;

use crate::tensor_type::{GROUP, TensorType};

const HALF: usize = GROUP / 2;
/// What IQ4's codes stand for. They fit in 8 bits as they are.
const IQ4_LEVELS: [i8; 16] =
    [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Each weight is `(code - zero) * scale + offset`.
pub(crate) struct Group {
    pub(crate) codes: [u8; GROUP],
    pub(crate) zero: u8,
    pub(crate) scale: f32,
    pub(crate) offset: f32,
}

impl Group {
    #[inline(always)]
    fn symmetric(codes: [u8; GROUP], zero: u8, scale: f32) -> Self {
        Self { codes, zero, scale, offset: 0.0 }
    }

    #[inline(always)]
    fn affine(codes: [u8; GROUP], scale: f32, offset: f32) -> Self {
        Self { codes, zero: 0, scale, offset }
    }

    /// The half with the larger scale keeps its values, on every fourth step of the new grid.
    #[inline(always)]
    fn of_symmetric_halves(codes: [u8; GROUP], zero: u8, scales: [f32; 2]) -> Self {
        let larger = if scales[0].abs() >= scales[1].abs() { scales[0] } else { scales[1] };
        let steps = scales.map(|scale| if larger == 0.0 { 0.0 } else { 4.0 * scale / larger });
        let (old_zero, new_zero) = (f32::from(zero), 4.0 * f32::from(zero));
        let code = |at: usize| (f32::from(codes[at]) - old_zero) * steps[at / HALF] + new_zero;
        let codes = from_fn(|at| nearest(code(at), 2.0 * new_zero - 1.0));
        Self::symmetric(codes, 4 * zero, larger / 4.0)
    }

    /// From codes of 2 bits to codes of 4.
    #[inline(always)]
    fn of_affine_halves(codes: [u8; GROUP], scales: [f32; 2], offsets: [f32; 2]) -> Self {
        let ends =
            [offsets[0], offsets[1], offsets[0] + 3.0 * scales[0], offsets[1] + 3.0 * scales[1]];
        // Unlike `min`, this order keeps a NaN for the caller to find.
        let lowest = ends.into_iter().min_by(f32::total_cmp).expect("four ends");
        let highest = ends.into_iter().max_by(f32::total_cmp).expect("four ends");
        let scale = (highest - lowest) / 15.0;
        let inverse = if scale == 0.0 { 0.0 } else { scale.recip() };
        let value = |at: usize| f32::from(codes[at]) * scales[at / HALF] + offsets[at / HALF];
        Self::affine(from_fn(|at| nearest((value(at) - lowest) * inverse, 15.0)), scale, lowest)
    }
}

/// A group of a block of 256 weights, as the file has it.
pub(crate) struct Nested {
    pub(crate) codes: [u8; GROUP],
    /// The block's scale and offset, in float16.
    floats: [u8; 4],
    /// For each half, the integers that multiply those two. A signed one is stored from zero up.
    multiples: [[u8; 2]; 2],
}

impl Nested {
    #[inline(always)]
    fn new(codes: [u8; GROUP], given: &[u8], multiples: [[u8; 2]; 2]) -> Self {
        let mut floats = [0; 4];
        floats[..given.len()].copy_from_slice(given);
        Self { codes, floats, multiples }
    }

    /// As [`crate::Part::NestedFactors`] has them. False if a float is not finite.
    #[inline(always)]
    pub(crate) fn write_factors(&self, bytes: &mut [u8; 8]) -> bool {
        bytes[..4].copy_from_slice(&self.floats);
        bytes[4..].copy_from_slice(self.multiples.as_flattened());
        self.floats.as_chunks().0.iter().all(|&float| f16::from_le_bytes(float).is_finite())
    }

    /// With one scale and one offset, as MLX takes it.
    #[inline(always)]
    pub(crate) fn flattened(self, kind: TensorType) -> Group {
        let Self { codes, floats, multiples } = self;
        let scales = |zero: f32| multiples.map(|it| float(&floats, 0) * (f32::from(it[0]) - zero));
        let offsets = || multiples.map(|it| -float(&floats, 2) * f32::from(it[1]));
        match kind {
            TensorType::Q2_K => Group::of_affine_halves(codes, scales(0.0), offsets()),
            TensorType::Q3_K => Group::of_symmetric_halves(codes, 4, scales(32.0)),
            TensorType::Q6_K => Group::of_symmetric_halves(codes, 32, scales(128.0)),
            TensorType::IQ4_XS => of_levels(codes, scales(32.0)[0]),
            _ => Group::affine(codes, scales(0.0)[0], offsets()[0]),
        }
    }
}

/// The integer from 0 to `highest` that is nearest. Adding 2^23 leaves it in the low bits, which
/// vectorises where a cast does not.
#[inline(always)]
fn nearest(value: f32, highest: f32) -> u8 {
    (value.clamp(0.0, highest) + 8_388_608.0).to_bits() as u8
}

#[inline(always)]
fn float(block: &[u8], at: usize) -> f32 {
    f16::from_le_bytes([block[at], block[at + 1]]).to_f32()
}

/// 16 bytes, whose low nibbles come first.
#[inline(always)]
pub(crate) fn nibbles(bytes: &[u8]) -> [u8; GROUP] {
    let bytes = &bytes[..HALF];
    from_fn(|at| if at < HALF { bytes[at] & 15 } else { bytes[at - HALF] >> 4 })
}

/// The `index`th plane of `width` bits. Each 32 bytes hold as many planes as fit in a byte.
#[inline(always)]
fn plane(bytes: &[u8], width: usize, index: usize) -> [u8; GROUP] {
    let bytes = &bytes[index * width / 8 * GROUP..][..GROUP];
    from_fn(|at| (bytes[at] >> (index * width % 8)) & ((1 << width) - 1))
}

#[inline(always)]
fn joined(low: [u8; GROUP], low_bits: usize, high: [u8; GROUP]) -> [u8; GROUP] {
    from_fn(|at| low[at] | (high[at] << low_bits))
}

/// Four bytes of fifth bits, and then the nibbles.
#[inline(always)]
fn five_bits(bytes: &[u8]) -> [u8; GROUP] {
    joined(nibbles(&bytes[4..]), 4, from_fn(|at| (bytes[at / 8] >> (at % 8)) & 1))
}

#[inline(always)]
pub(crate) fn q4_0(block: &[u8], _: usize) -> Group {
    Group::symmetric(nibbles(&block[2..]), 8, float(block, 0))
}

#[inline(always)]
pub(crate) fn q4_1(block: &[u8], _: usize) -> Group {
    Group::affine(nibbles(&block[4..]), float(block, 0), float(block, 2))
}

#[inline(always)]
pub(crate) fn q5_0(block: &[u8], _: usize) -> Group {
    Group::symmetric(five_bits(&block[2..]), 16, float(block, 0))
}

#[inline(always)]
pub(crate) fn q5_1(block: &[u8], _: usize) -> Group {
    Group::affine(five_bits(&block[4..]), float(block, 0), float(block, 2))
}

#[inline(always)]
pub(crate) fn q8_0(block: &[u8], _: usize) -> Group {
    let signed = &block[2..][..GROUP];
    Group::symmetric(from_fn(|at| signed[at] ^ 0x80), 128, float(block, 0))
}

#[inline(always)]
pub(crate) fn q2_k(block: &[u8], index: usize) -> Nested {
    let multiples = [0, 1].map(|half| block[2 * index + half]).map(|both| [both & 15, both >> 4]);
    Nested::new(plane(&block[16..], 2, index), &block[80..84], multiples)
}

#[inline(always)]
pub(crate) fn q3_k(block: &[u8], index: usize) -> Nested {
    let multiple = |half: usize| {
        let low = (block[96 + half % 8] >> (half / 8 * 4)) & 15;
        let high = (block[104 + half % 4] >> (half / 4 * 2)) & 3;
        [low | (high << 4), 0]
    };
    let codes = joined(plane(&block[32..], 2, index), 2, plane(block, 1, index));
    Nested::new(codes, &block[108..110], [multiple(2 * index), multiple(2 * index + 1)])
}

/// Q4_K and Q5_K start alike: two floats, and 6-bit multiples of each for every group.
#[inline(always)]
fn with_six_bit_factors(block: &[u8], index: usize, codes: [u8; GROUP]) -> Nested {
    let multiple = |which: usize| {
        let first = block[4 + 4 * which + index % 4];
        let low = (block[12 + index % 4] >> (4 * which)) & 15;
        if index < 4 { first & 63 } else { low | (first >> 6 << 4) }
    };
    Nested::new(codes, &block[..4], [[multiple(0), multiple(1)]; 2])
}

#[inline(always)]
pub(crate) fn q4_k(block: &[u8], index: usize) -> Nested {
    with_six_bit_factors(block, index, plane(&block[16..], 4, index))
}

#[inline(always)]
pub(crate) fn q5_k(block: &[u8], index: usize) -> Nested {
    let codes = joined(plane(&block[48..], 4, index), 4, plane(&block[16..], 1, index));
    with_six_bit_factors(block, index, codes)
}

#[inline(always)]
pub(crate) fn q6_k(block: &[u8], index: usize) -> Nested {
    // Of each four groups, the first shares its bytes with the third.
    let low_plane = index / 4 * 4 + [0, 2, 1, 3][index % 4];
    let codes = joined(plane(block, 4, low_plane), 4, plane(&block[128..], 2, index));
    let multiples = [0, 1].map(|half| [block[192 + 2 * index + half] ^ 0x80, 0]);
    Nested::new(codes, &block[208..210], multiples)
}

#[inline(always)]
fn of_levels(codes: [u8; GROUP], scale: f32) -> Group {
    let level = |code: u8| IQ4_LEVELS[usize::from(code)].cast_unsigned() ^ 0x80;
    Group::symmetric(codes.map(level), 128, scale)
}

#[inline(always)]
pub(crate) fn iq4_nl(block: &[u8], _: usize) -> Group {
    of_levels(nibbles(&block[2..]), float(block, 0))
}

#[inline(always)]
pub(crate) fn iq4_xs(block: &[u8], index: usize) -> Nested {
    let low = (block[4 + index / 2] >> (index % 2 * 4)) & 15;
    let high = (block[2 + index / 4] >> (index % 4 * 2)) & 3;
    Nested::new(nibbles(&block[8 + index * HALF..]), &block[..2], [[low | (high << 4), 0]; 2])
}
