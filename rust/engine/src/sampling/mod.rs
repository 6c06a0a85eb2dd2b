//! Draws the next token from logits.
//!
//! Biases and penalties come first, then the temperature, then top-k, top-p and min-p. The draw
//! is a pure function of the seed and the token's index in the reply, so a reply is the same
//! whether it is batched, split, speculated or resumed on another machine.

mod device;
mod host;

use exo_text::TokenSet;
use exo_types::sampling::Sampling;
use serde::{Deserialize, Serialize};

pub use self::device::DeviceDraw;

/// The bias that rules a token out. It is finite, because JSON has no infinity.
pub(crate) const BANNED: f32 = -1e9;

/// Dividing by less than this could overflow, and picks the likeliest token anyway.
const LEAST_TEMPERATURE: f32 = 1e-5;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sampler {
    temperature: f32,
    top_k: usize,
    top_p: f32,
    min_p: f32,
    repetition_penalty: f32,
    repetition_window: usize,
    presence_penalty: f32,
    frequency_penalty: f32,
    seed: u64,
    /// Every token is within the vocabulary.
    pub(crate) biases: Vec<(u32, f32)>,
    pub(crate) top_logprobs: Option<usize>,
    /// Set for a constrained reply. The leader fills it in for each draw.
    pub(crate) allowed: Option<TokenSet>,
}

impl Sampler {
    /// What `settings` leaves unset takes exo's default.
    pub fn new(settings: &Sampling) -> Self {
        let or = |value: Option<f64>, default| value.map_or(default, |value| value as f32);
        Self {
            temperature: or(settings.temperature, 0.7),
            top_k: settings.top_k.unwrap_or(0) as usize,
            top_p: or(settings.top_p, 1.0),
            min_p: or(settings.min_p, 0.05),
            repetition_penalty: or(settings.repetition_penalty, 1.0),
            repetition_window: match settings.repetition_context_size.unwrap_or(20) {
                0 => u32::MAX as usize,
                window => window as usize,
            },
            presence_penalty: or(settings.presence_penalty, 0.0),
            frequency_penalty: or(settings.frequency_penalty, 0.0),
            seed: settings.seed.unwrap_or_else(rand::random),
            biases: settings
                .logit_bias
                .iter()
                .map(|(&token, &bias)| (token, bias as f32))
                .collect(),
            top_logprobs: None,
            allowed: None,
        }
    }

    fn is_greedy(&self) -> bool {
        self.temperature < LEAST_TEMPERATURE
    }

    fn counts_reply(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    /// How many of a sequence's last tokens the penalties need, when `replied` are the reply's.
    pub(crate) fn history_needed(&self, replied: usize) -> usize {
        let repeated = if self.repetition_penalty == 1.0 { 0 } else { self.repetition_window };
        repeated.max(if self.counts_reply() { replied } else { 0 })
    }

    /// Whether a draw needs nothing from the host, and so can be queued a step ahead.
    pub(crate) fn runs_on_device(&self) -> bool {
        self.history_needed(1) == 0 && self.top_logprobs.is_none() && self.allowed.is_none()
    }

    /// Uniform on [0, 1), by SplitMix64's mixing function. It stays far enough under 1 that
    /// rounding cannot carry a draw past the last token.
    fn uniform(&self, index: usize) -> f32 {
        let mix = |mut bits: u64| {
            bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            bits ^ bits >> 31
        };
        let bits = mix(
            mix(self.seed).wrapping_add((index as u64 + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15))
        );
        (bits >> 44) as f32 / (1 << 20) as f32
    }
}

#[cfg(test)]
mod tests;
