//! The random number for each token of a reply.

/// Uniform on [0, 1), by SplitMix64's mixing function. It stays far enough under 1 that rounding
/// cannot carry a sample past the last token.
pub(super) fn uniform(seed: u64, index: usize) -> f32 {
    let offset = (index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let bits = mix(mix(seed).wrapping_add(offset));
    (bits >> 44) as f32 / (1 << 20) as f32
}

fn mix(mut bits: u64) -> u64 {
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
