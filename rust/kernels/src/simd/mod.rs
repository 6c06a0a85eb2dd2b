//! The few vector operations that the kernels are written in.
//!
//! A vector always has 16 lanes of 32 bits: one register with AVX-512, two with AVX2, four with
//! NEON. So weights have one layout, and a kernel one source, for every instruction set.
//!
//! Code that takes an `S: Simd` must be `#[inline(always)]` and keep vectors out of closures.
//! Otherwise it is compiled apart from [`Simd::run`], without the instruction set.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

#[cfg(target_arch = "aarch64")]
pub(crate) use neon::Neon;
pub(crate) use portable::Portable;
#[cfg(target_arch = "x86_64")]
pub(crate) use {avx2::Avx2, avx512::Avx512};

pub(crate) const LANES: usize = 16;

/// One cache line of weights: a 32-bit word for each lane.
pub(crate) type Line = [u32; LANES];

/// Keeps a value's lines from straddling cache lines.
#[derive(Clone, Copy)]
#[repr(C, align(64))]
pub(crate) struct Aligned<T>(pub(crate) T);

// SAFETY: it is integers with no padding, since their size is the alignment.
unsafe impl bytemuck::Zeroable for Aligned<Line> {}
// SAFETY: as above.
unsafe impl bytemuck::Pod for Aligned<Line> {}

/// Adding this to a float of small magnitude rounds it, and leaves the integer in the low bits.
pub(crate) const ROUNDER: f32 = 12_582_912.0;

/// Work that is generic over the instruction set.
pub(crate) trait Kernel {
    type Output;
    fn run<S: Simd>(self, simd: S) -> Self::Output;
}

/// A value of an implementing type proves that the CPU has the instruction set.
pub(crate) trait Simd: Copy {
    type Floats: Copy;
    type Words: Copy;
    /// Sums of products of bytes, in whatever form is fastest to add to.
    type Dots: Copy;

    /// Whether the registers hold 32 vectors rather than 8, which decides tile sizes.
    const ROOMY: bool;
    /// What [`Simd::dot`] subtracts from weights of more than 7 bits.
    const WIDE_OFFSET: f32;

    /// # Safety
    /// The CPU must have the instruction set.
    unsafe fn assume() -> Self;

    /// Runs `kernel` in a function of its own, compiled for this instruction set.
    fn run<K: Kernel>(self, kernel: K) -> K::Output;

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// A NaN in `b` is passed on.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// A NaN in `b` is passed on.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `a * b + c`.
    fn fma(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;

    fn load_f16(self, bits: &[u16; LANES]) -> Self::Floats;
    fn load_bf16(self, bits: &[u16; LANES]) -> Self::Floats;
    fn to_f16(self, a: Self::Floats) -> [u16; LANES];

    fn and(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn or(self, a: Self::Words, b: Self::Words) -> Self::Words;
    fn shift_left(self, a: Self::Words, bits: u32) -> Self::Words;
    fn shift_right(self, a: Self::Words, bits: u32) -> Self::Words;
    /// Replaces each byte, which must be under 16, with its entry in `table`.
    fn lookup(self, table: &[u8; 16], a: Self::Words) -> Self::Words;

    fn no_dots(self) -> Self::Dots;
    /// Adds to each lane the dot product of its four unsigned weights, each at most `largest`,
    /// with the four signed bytes of `inputs`, none of them -128.
    fn dot(self, dots: Self::Dots, weights: Self::Words, inputs: u32, largest: u32) -> Self::Dots;
    /// Must follow at least every `129 / largest` calls of `dot`, and come before `total`.
    #[inline(always)]
    fn carry(self, dots: Self::Dots) -> Self::Dots {
        dots
    }
    fn total(self, dots: Self::Dots) -> Self::Floats;

    /// Adds to each lane the dot product of its two signed 16-bit weights with those of `inputs`.
    #[inline(always)]
    fn dot_int16(self, dots: Self::Words, weights: Self::Words, inputs: u32) -> Self::Words {
        let (mut dots, weights): (Line, Line) = (reinterpret(&dots), reinterpret(&weights));
        let halves = |word: u32| [i32::from(word as i16), i32::from((word >> 16) as i16)];
        for (dot, weights) in dots.iter_mut().zip(weights) {
            let ([a, b], [x, y]) = (halves(weights), halves(inputs));
            *dot = dot.wrapping_add_signed(a * x + b * y);
        }
        reinterpret(&dots)
    }

    /// The same for bfloat16.
    ///
    /// # Safety
    /// The CPU must have the extension for it, as in a kernel that `Cpu::run_with_bf16` runs.
    #[inline(always)]
    unsafe fn dot_bf16(
        self,
        sums: Self::Floats,
        weights: Self::Words,
        inputs: u32,
    ) -> Self::Floats {
        let first = self.with_bits(self.shift_left(weights, 16));
        let second = self.with_bits(self.mask(weights, 0xffff_0000));
        let sums = self.fma(first, self.splat(f32::from_bits(inputs << 16)), sums);
        self.fma(second, self.splat(f32::from_bits(inputs & 0xffff_0000)), sums)
    }

    /// Of signed integers.
    #[inline(always)]
    fn to_floats(self, a: Self::Words) -> Self::Floats {
        let mut lanes = [0.0; LANES];
        for (lane, word) in lanes.iter_mut().zip(self.words(a)) {
            *lane = word as i32 as f32;
        }
        self.load(&lanes)
    }

    #[inline(always)]
    fn low_halves(self, a: Self::Words) -> [u16; LANES] {
        let mut halves = [0; LANES];
        for (half, word) in halves.iter_mut().zip(self.words(a)) {
            *half = word as u16;
        }
        halves
    }

    #[inline(always)]
    fn low_bytes(self, a: Self::Words) -> [u8; LANES] {
        let mut bytes = [0; LANES];
        for (byte, word) in bytes.iter_mut().zip(self.words(a)) {
            *byte = word as u8;
        }
        bytes
    }

    fn prefetch(self, _line: *const Line) {}

    #[inline(always)]
    fn load(self, lanes: &[f32; LANES]) -> Self::Floats {
        reinterpret(lanes)
    }
    #[inline(always)]
    fn splat(self, value: f32) -> Self::Floats {
        self.load(&[value; LANES])
    }
    #[inline(always)]
    fn lanes(self, a: Self::Floats) -> [f32; LANES] {
        reinterpret(&a)
    }
    #[inline(always)]
    fn load_words(self, line: &Line) -> Self::Words {
        reinterpret(line)
    }
    #[inline(always)]
    fn words(self, a: Self::Words) -> Line {
        reinterpret(&a)
    }
    #[inline(always)]
    fn mask(self, a: Self::Words, mask: u32) -> Self::Words {
        self.and(a, self.load_words(&[mask; LANES]))
    }
    #[inline(always)]
    fn to_bits(self, a: Self::Floats) -> Self::Words {
        reinterpret(&a)
    }
    #[inline(always)]
    fn with_bits(self, a: Self::Words) -> Self::Floats {
        reinterpret(&a)
    }

    /// Loads up to 16 values, with zeros after them.
    #[inline(always)]
    fn load_some(self, values: &[f32]) -> Self::Floats {
        if let Some(lanes) = values.first_chunk() {
            return self.load(lanes);
        }
        let mut lanes = [0.0; LANES];
        lanes[..values.len()].copy_from_slice(values);
        self.load(&lanes)
    }

    /// Stores as many lanes as `values` has room for.
    #[inline(always)]
    fn store_some(self, values: &mut [f32], a: Self::Floats) {
        match values.first_chunk_mut() {
            Some(lanes) => *lanes = self.lanes(a),
            None => values.copy_from_slice(&self.lanes(a)[..values.len()]),
        }
    }

    #[inline(always)]
    fn sum(self, a: Self::Floats) -> f32 {
        fold(self.lanes(a), |a, b| a + b)
    }

    #[inline(always)]
    fn largest(self, a: Self::Floats) -> f32 {
        fold(self.lanes(a), |a, b| if a > b { a } else { b })
    }

    /// Two to the power of `a`, to a relative 3e-7. Exactly 1 at 0, and exactly 0 below -127.
    #[inline(always)]
    fn exp2(self, a: Self::Floats) -> Self::Floats {
        // The Taylor series of 2^x, which on [-0.5, 0.5] needs no better fit.
        const SERIES: [f32; 6] =
            [1.333_355_8e-3, 9.618_129e-3, 5.550_411e-2, 0.240_226_5, std::f32::consts::LN_2, 1.0];
        let a = self.min(self.splat(127.0), self.max(self.splat(-127.0), a));
        let biased = self.add(a, self.splat(ROUNDER + 127.0));
        let fraction = self.sub(a, self.sub(biased, self.splat(ROUNDER + 127.0)));
        let mut power = self.splat(1.540_353e-4);
        for coefficient in SERIES {
            power = self.fma(power, fraction, self.splat(coefficient));
        }
        self.mul(power, self.with_bits(self.shift_left(self.to_bits(biased), 23)))
    }
}

/// Fetches a line as far as the L2 cache, where the CPU can tell them apart.
#[inline(always)]
pub(crate) fn prefetch_far(#[allow(unused_variables)] line: *const Line) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: every x86-64 CPU has the instruction, and it cannot fault.
    unsafe {
        std::arch::x86_64::_mm_prefetch::<{ std::arch::x86_64::_MM_HINT_T1 }>(line.cast());
    }
}

/// Takes a line from any other core's cache, before it is written.
#[inline(always)]
pub(crate) fn prefetch_to_write(#[allow(unused_variables)] line: *const Line) {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: it cannot fault, and the x86-64 CPUs that do not prefetch with it ignore it.
    unsafe {
        std::arch::asm!("prefetchw [{0}]", in(reg) line, options(readonly, nostack, preserves_flags));
    }
}

/// Combines lanes pairwise, an order that the compiler turns into shuffles. The steps are written
/// out, since it does not always unroll a loop over their widths.
#[inline(always)]
fn fold(lanes: [f32; LANES], combine: impl Fn(f32, f32) -> f32 + Copy) -> f32 {
    let eight = halve::<8>(&lanes, combine);
    let four = halve::<4>(&eight, combine);
    let [first, second] = halve::<2>(&four, combine);
    combine(first, second)
}

#[inline(always)]
fn halve<const HALF: usize>(lanes: &[f32], combine: impl Fn(f32, f32) -> f32) -> [f32; HALF] {
    let mut half = [0.0; HALF];
    for lane in 0..HALF {
        half[lane] = combine(lanes[lane], lanes[lane + HALF]);
    }
    half
}

#[inline(always)]
fn reinterpret<A: Copy, B: Copy>(value: &A) -> B {
    const { assert!(size_of::<A>() == size_of::<B>()) };
    // SAFETY: this module uses it on vectors and arrays of numbers only, for which any bits
    // are valid, and the sizes are equal.
    unsafe { std::mem::transmute_copy(value) }
}

/// Defines methods whose bodies use intrinsics.
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) $(-> $result:ty)? $body:block)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) $(-> $result)? {
            // SAFETY: `self` proves that the CPU has the instructions, and none of them
            // reads or writes memory.
            unsafe { $body }
        }
    )*};
}
use intrinsics;
