use std::array::from_fn;

use half::f16;

use super::{Kernel, LANES, Simd};

type Floats = [f32; LANES];
type Words = [u32; LANES];
type Dots = [i32; LANES];

/// Plain loops, which the compiler vectorises as far as the baseline instruction set allows.
#[derive(Clone, Copy)]
pub(crate) struct Portable;

macro_rules! lanewise {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty { |$lane:ident| $value:expr })*) => {$(
        #[inline]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$lane| $value)
        }
    )*};
}

impl Simd for Portable {
    type Floats = Floats;
    type Words = Words;
    type Dots = Dots;

    const ROOMY: bool = false;
    const WIDE_OFFSET: f32 = 0.0;

    unsafe fn assume() -> Self {
        Self
    }

    #[inline(never)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }

    lanewise! {
        fn add(a: Floats, b: Floats) -> Floats { |i| a[i] + b[i] }
        fn sub(a: Floats, b: Floats) -> Floats { |i| a[i] - b[i] }
        fn mul(a: Floats, b: Floats) -> Floats { |i| a[i] * b[i] }
        fn div(a: Floats, b: Floats) -> Floats { |i| a[i] / b[i] }
        fn max(a: Floats, b: Floats) -> Floats { |i| if a[i] > b[i] { a[i] } else { b[i] } }
        fn min(a: Floats, b: Floats) -> Floats { |i| if a[i] < b[i] { a[i] } else { b[i] } }
        fn fma(a: Floats, b: Floats, c: Floats) -> Floats { |i| a[i] * b[i] + c[i] }

        fn load_bf16(bits: &[u16; LANES]) -> Floats { |i| f32::from_bits(u32::from(bits[i]) << 16) }
        fn to_f16(a: Floats) -> [u16; LANES] { |i| f16::from_f32(a[i]).to_bits() }

        fn and(a: Words, b: Words) -> Words { |i| a[i] & b[i] }
        fn or(a: Words, b: Words) -> Words { |i| a[i] | b[i] }
        fn shift_left(a: Words, bits: u32) -> Words { |i| a[i] << bits }
        fn shift_right(a: Words, bits: u32) -> Words { |i| a[i] >> bits }
        fn total(dots: Dots) -> Floats { |i| dots[i] as f32 }
    }

    /// Finite values only, by moving the exponent; `half` would branch on every lane.
    #[inline]
    fn load_f16(self, bits: &[u16; LANES]) -> Floats {
        const REBIAS: f32 = (1u128 << 112) as f32;
        from_fn(|i| {
            let bits = u32::from(bits[i]);
            f32::from_bits((bits & 0x8000) << 16 | (bits & 0x7fff) << 13) * REBIAS
        })
    }

    #[inline(never)]
    fn lookup(self, table: &[u8; 16], a: Words) -> Words {
        a.map(|word| {
            u32::from_le_bytes(word.to_le_bytes().map(|code| table[usize::from(code & 15)]))
        })
    }

    fn no_dots(self) -> Dots {
        [0; LANES]
    }

    /// Not inlined: hundreds of copies would cost minutes of build time for a fallback.
    #[inline(never)]
    fn dot(self, mut dots: Dots, weights: Words, inputs: u32, _largest: u32) -> Dots {
        for (byte, input) in inputs.to_le_bytes().into_iter().enumerate() {
            for lane in 0..LANES {
                dots[lane] +=
                    i32::from((weights[lane] >> (8 * byte)) as u8) * i32::from(input as i8);
            }
        }
        dots
    }
}
