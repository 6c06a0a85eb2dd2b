//! The same arbitrary numbers on every machine.

/// SplitMix64.
pub(crate) struct Noise(u64);

impl Noise {
    pub(crate) fn new(seed: &str) -> Self {
        Self(
            seed.bytes()
                .fold(0, |state: u64, byte| state.wrapping_mul(131).wrapping_add(byte.into())),
        )
    }

    pub(crate) fn below(&mut self, bound: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let bits = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        ((bits ^ bits >> 31) % bound as u64) as usize
    }

    /// Uniform, with a mean of 0 and a standard deviation of 1.
    pub(crate) fn standard(&mut self) -> f32 {
        const STEPS: usize = 1 << 20;
        (self.below(STEPS) as f32 / STEPS as f32 - 0.5) * 12f32.sqrt()
    }

    pub(crate) fn tokens(&mut self, count: usize, vocab_size: usize) -> Vec<u32> {
        (0..count).map(|_| self.below(vocab_size) as u32).collect()
    }
}
