//! Where the bits of 32 columns' codes sit.
//!
//! A dot-product instruction takes a *quad*: four neighbouring columns, a byte each. Codes are
//! split into planes of 8, 4, 2 or 1 bits, so that a plane fills bytes exactly, and a plane of
//! `n` bits takes `n` words a row. A quad then comes out with a shift and a mask for each plane.

use half::f16;

use super::{BLOCK, TILES};
use crate::simd::{LANES, Line};

pub(crate) const QUADS: usize = BLOCK / 4;

/// Twice each E2M1 value, plus [`E2M1_ZERO`], so that all are unsigned integers.
pub(crate) const E2M1_BYTES: [u8; 16] = [12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0];
pub(crate) const E2M1_ZERO: f32 = 12.0;

/// E4M3's bits, read with a half-precision exponent bias, give the value divided by this.
pub(crate) const E4M3_SCALE: f32 = 256.0;

/// Where one plane of one quad is.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) word: usize,
    /// The plane's offset in each byte of that word.
    pub(crate) shift: u32,
    /// The plane's bits in every byte, once shifted down.
    pub(crate) mask: u32,
    /// The plane's offset in the code.
    pub(crate) low_bit: u32,
}

/// The low plane and, unless `bits` is a power of two, the high one.
#[inline(always)]
pub(crate) const fn places(bits: usize, quad: usize) -> (Place, Option<Place>) {
    const fn place(low_bit: usize, width: usize, quad: usize) -> Place {
        Place {
            word: low_bit + quad * width / 8,
            shift: (quad * width % 8) as u32,
            mask: ((1 << width) - 1) * 0x0101_0101,
            low_bit: low_bit as u32,
        }
    }
    let low = 1 << bits.ilog2();
    (place(0, low, quad), if bits > low { Some(place(low, bits - low, quad)) } else { None })
}

/// Rearranges one row's 32 codes from MLX's bit stream into `BITS` words.
#[inline]
pub(crate) fn arrange<const BITS: usize>(packed: &[u8]) -> [u32; BITS] {
    let mut words = [0; BITS];
    // Eight codes, or two quads, take `BITS` bytes.
    for (pair, bytes) in packed[..4 * BITS].as_chunks::<BITS>().0.iter().enumerate() {
        let mut stream = [0; 8];
        stream[..BITS].copy_from_slice(bytes);
        for half in 0..2 {
            let codes = (u64::from_le_bytes(stream) >> (half * 4 * BITS)) as u32;
            let pairs = spread(codes, 2 * BITS, 16, 1);
            let quad = spread(pairs, BITS, 8, 0x0001_0001);
            let (low, high) = places(BITS, 2 * pair + half);
            for place in [Some(low), high].into_iter().flatten() {
                words[place.word] |= (quad >> place.low_bit & place.mask) << place.shift;
            }
        }
    }
    words
}

/// Moves the second field of `width` bits to bit `to`, in each part that `parts` marks.
#[inline(always)]
fn spread(fields: u32, width: usize, to: usize, parts: u32) -> u32 {
    let mask = ((1 << width) - 1) * parts;
    fields & mask | (fields >> width & mask) << to
}

pub(crate) fn read(bits: usize, block: &[Line], row: usize, column: usize) -> u8 {
    let plane = |place: Place| {
        let word = block[place.word * TILES + row / LANES][row % LANES];
        (word >> place.shift & place.mask) << place.low_bit
    };
    let (low, high) = places(bits, column / 4);
    (plane(low) | high.map_or(0, plane)).to_le_bytes()[column % 4]
}

pub(crate) fn e2m1(code: u8) -> f32 {
    (f32::from(E2M1_BYTES[usize::from(code)]) - E2M1_ZERO) / 2.0
}

pub(crate) fn e4m3(code: u8) -> f32 {
    f16::from_bits(u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7).to_f32() * E4M3_SCALE
}
