use std::arch::aarch64::*;
use std::arch::asm;

use super::{Kernel, LANES, Line, Simd, intrinsics, reinterpret};

type Floats = [float32x4_t; 4];
type Words = [uint32x4_t; 4];
type Dots = [int32x4_t; 4];

/// NEON, with the dot-product extension or without.
#[derive(Clone, Copy)]
pub(crate) struct Neon<const DOTPROD: bool>(());

#[inline(never)]
#[target_feature(enable = "dotprod")]
fn run_with_dotprod<S: Simd, K: Kernel>(simd: S, kernel: K) -> K::Output {
    kernel.run(simd)
}

#[inline(never)]
fn run_plain<S: Simd, K: Kernel>(simd: S, kernel: K) -> K::Output {
    kernel.run(simd)
}

#[cfg(target_os = "linux")]
impl Neon<true> {
    #[inline(never)]
    #[target_feature(enable = "dotprod,bf16")]
    pub(crate) fn run_with_bf16<K: Kernel>(self, kernel: K) -> K::Output {
        kernel.run(self)
    }
}

/// Evaluates an expression for the four registers of a vector.
macro_rules! each {
    ($index:ident => $value:expr) => {
        [
            {
                let $index = 0;
                $value
            },
            {
                let $index = 1;
                $value
            },
            {
                let $index = 2;
                $value
            },
            {
                let $index = 3;
                $value
            },
        ]
    };
}

/// Stable Rust has no intrinsic for this instruction, nor for `bfdot` or the conversions below.
#[inline]
#[target_feature(enable = "dotprod")]
fn sdot(mut dots: int32x4_t, weights: uint32x4_t, inputs: uint32x4_t) -> int32x4_t {
    // SAFETY: the instruction uses only the registers named, and `dotprod` is enabled.
    unsafe {
        asm!("sdot {0:v}.4s, {1:v}.16b, {2:v}.16b", inout(vreg) dots, in(vreg) weights, in(vreg) inputs,
            options(pure, nomem, nostack));
    }
    dots
}

#[inline]
#[target_feature(enable = "bf16")]
fn bfdot(mut sums: float32x4_t, weights: uint32x4_t, inputs: uint32x4_t) -> float32x4_t {
    // SAFETY: the instruction uses only the registers named, and `bf16` is enabled.
    unsafe {
        asm!("bfdot {0:v}.4s, {1:v}.8h, {2:v}.8h", inout(vreg) sums, in(vreg) weights, in(vreg) inputs,
            options(pure, nomem, nostack));
    }
    sums
}

/// What [`sdot`] gives, by widening products. No input is -128, so a pair of them fits 16 bits.
#[inline]
#[target_feature(enable = "neon")]
fn widening_dot(dots: int32x4_t, weights: uint32x4_t, inputs: uint32x4_t) -> int32x4_t {
    let (weights, inputs) = (vreinterpretq_s8_u32(weights), vreinterpretq_s8_u32(inputs));
    let low = vmull_s8(vget_low_s8(weights), vget_low_s8(inputs));
    vpadalq_s16(dots, vpaddq_s16(low, vmull_high_s8(weights, inputs)))
}

impl<const DOTPROD: bool> Simd for Neon<DOTPROD> {
    type Floats = Floats;
    type Words = Words;
    type Dots = Dots;

    const ROOMY: bool = false;
    const WIDE_OFFSET: f32 = 128.0;

    unsafe fn assume() -> Self {
        Self(())
    }

    #[inline(always)]
    fn run<K: Kernel>(self, kernel: K) -> K::Output {
        if !DOTPROD {
            return run_plain(self, kernel);
        }
        // SAFETY: `self` proves that the CPU has the instructions.
        unsafe { run_with_dotprod(self, kernel) }
    }

    #[inline(always)]
    unsafe fn dot_bf16(self, sums: Floats, weights: Words, inputs: u32) -> Floats {
        // SAFETY: the caller vouches for the instruction, which touches no memory.
        unsafe { each!(i => bfdot(sums[i], weights[i], vdupq_n_u32(inputs))) }
    }

    intrinsics! {
        fn add(a: Floats, b: Floats) -> Floats { each!(i => vaddq_f32(a[i], b[i])) }
        fn sub(a: Floats, b: Floats) -> Floats { each!(i => vsubq_f32(a[i], b[i])) }
        fn mul(a: Floats, b: Floats) -> Floats { each!(i => vmulq_f32(a[i], b[i])) }
        fn div(a: Floats, b: Floats) -> Floats { each!(i => vdivq_f32(a[i], b[i])) }
        fn max(a: Floats, b: Floats) -> Floats { each!(i => vmaxq_f32(a[i], b[i])) }
        fn min(a: Floats, b: Floats) -> Floats { each!(i => vminq_f32(a[i], b[i])) }
        fn fma(a: Floats, b: Floats, c: Floats) -> Floats { each!(i => vfmaq_f32(c[i], a[i], b[i])) }

        fn load_f16(bits: &[u16; LANES]) -> Floats {
            let halves: [uint16x4_t; 4] = reinterpret(bits);
            each!(i => {
                let floats: float32x4_t;
                asm!("fcvtl {0:v}.4s, {1:v}.4h", lateout(vreg) floats, in(vreg) halves[i],
                    options(pure, nomem, nostack));
                floats
            })
        }
        fn load_bf16(bits: &[u16; LANES]) -> Floats {
            let halves: [uint16x4_t; 4] = reinterpret(bits);
            each!(i => vreinterpretq_f32_u32(vshll_n_u16::<16>(halves[i])))
        }
        fn to_f16(a: Floats) -> [u16; LANES] {
            reinterpret(&each!(i => {
                let halves: uint16x4_t;
                asm!("fcvtn {0:v}.4h, {1:v}.4s", lateout(vreg) halves, in(vreg) a[i],
                    options(pure, nomem, nostack));
                halves
            }))
        }

        fn and(a: Words, b: Words) -> Words { each!(i => vandq_u32(a[i], b[i])) }
        fn or(a: Words, b: Words) -> Words { each!(i => vorrq_u32(a[i], b[i])) }
        fn shift_left(a: Words, bits: u32) -> Words {
            each!(i => vshlq_u32(a[i], vdupq_n_s32(bits as i32)))
        }
        fn shift_right(a: Words, bits: u32) -> Words {
            each!(i => vshlq_u32(a[i], vdupq_n_s32(-(bits as i32))))
        }
        fn lookup(table: &[u8; 16], a: Words) -> Words {
            each!(i => vreinterpretq_u32_u8(vqtbl1q_u8(reinterpret(table), vreinterpretq_u8_u32(a[i]))))
        }

        fn no_dots() -> Dots { [vdupq_n_s32(0); 4] }
        fn dot(dots: Dots, weights: Words, inputs: u32, largest: u32) -> Dots {
            // Both operands are signed, so full bytes are centred first.
            let centre = vdupq_n_u32(if largest < 128 { 0 } else { 0x8080_8080 });
            let inputs = vdupq_n_u32(inputs);
            if DOTPROD {
                each!(i => sdot(dots[i], veorq_u32(weights[i], centre), inputs))
            } else {
                each!(i => widening_dot(dots[i], veorq_u32(weights[i], centre), inputs))
            }
        }
        fn total(dots: Dots) -> Floats { each!(i => vcvtq_f32_s32(dots[i])) }
        fn to_floats(a: Words) -> Floats { each!(i => vcvtq_f32_s32(vreinterpretq_s32_u32(a[i]))) }

        fn prefetch(line: *const Line) {
            asm!("prfm pldl1keep, [{0}]", in(reg) line, options(readonly, nostack, preserves_flags))
        }
    }
}
