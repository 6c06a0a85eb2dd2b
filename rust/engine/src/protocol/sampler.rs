//! What the rank that samples is told: a reply's settings once, and a request in each step.

use exo_text::TokenSet;
use exo_types::sampling::Sampling;
use serde::{Deserialize, Serialize};

/// The bias that rules a token out. It is finite, because JSON has no infinity.
const BANNED: f32 = -1e9;

/// Dividing by less than this could overflow, and picks the likeliest token anyway.
const MIN_TEMPERATURE: f32 = 1e-5;

/// A request's sampling settings, with the defaults filled in.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SamplerParams {
    pub(crate) temperature: f32,
    pub(crate) top_k: usize,
    pub(crate) top_p: f32,
    pub(crate) min_p: f32,
    pub(crate) repetition_penalty: f32,
    pub(crate) repetition_window: usize,
    pub(crate) presence_penalty: f32,
    pub(crate) frequency_penalty: f32,
    pub(crate) seed: u64,
    /// Every token is within the vocabulary.
    pub(crate) logit_bias: Vec<(u32, f32)>,
    /// Until the reply has this many tokens, `early_bans` are ruled out.
    pub(crate) min_tokens: usize,
    pub(crate) early_bans: Vec<u32>,
    pub(crate) top_logprobs: Option<usize>,
}

impl SamplerParams {
    /// What `settings` leaves unset takes exo's default.
    pub(crate) fn new(settings: &Sampling) -> Self {
        let or = |value: Option<f64>, default| value.map_or(default, |value| value as f32);
        let logit_bias = settings.logit_bias.iter().map(|(&token, &bias)| (token, bias as f32));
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
            logit_bias: logit_bias.collect(),
            min_tokens: 0,
            early_bans: Vec::new(),
            top_logprobs: None,
        }
    }

    pub(crate) fn ban(&mut self, token: u32) {
        self.logit_bias.retain(|&(biased, _)| biased != token);
        self.logit_bias.push((token, BANNED));
    }

    /// The biases for the reply's token number `index`. No token has two.
    pub(crate) fn biases(&self, index: usize) -> impl Iterator<Item = (u32, f32)> {
        let banned = if index < self.min_tokens { &self.early_bans[..] } else { &[] };
        let others = self.logit_bias.iter().copied().filter(|(token, _)| !banned.contains(token));
        others.chain(banned.iter().map(|&token| (token, BANNED)))
    }

    pub(crate) fn is_greedy(&self) -> bool {
        self.temperature < MIN_TEMPERATURE
    }

    /// Whether the presence or the frequency penalty is on. Both count the reply's tokens alone.
    pub(crate) fn penalizes_reply(&self) -> bool {
        self.presence_penalty != 0.0 || self.frequency_penalty != 0.0
    }

    pub(crate) fn penalizes_repetition(&self) -> bool {
        self.repetition_penalty != 1.0
    }

    /// What a token's logit loses for being in the reply `count` times, which is at least once.
    pub(crate) fn reply_penalty(&self, count: u32) -> f32 {
        self.presence_penalty + self.frequency_penalty * count as f32
    }
}

/// Comes with the entry that ends a slot's prefill. From then on the sampler takes the sequence's
/// tokens from the entries themselves, so no later plan grows with the reply.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct SamplerStart {
    pub(crate) params: SamplerParams,
    pub(crate) prompt_length: usize,
    /// The last tokens before the entry, as far back as the penalties look.
    pub(crate) history: Vec<u32>,
}

impl SamplerStart {
    /// For an entry at `position` that computes the rest of `tokens`.
    pub(crate) fn new(
        params: &SamplerParams,
        tokens: &[u32],
        prompt_length: usize,
        position: usize,
    ) -> Self {
        let mut first = position;
        if params.penalizes_repetition() {
            first = first.min(tokens.len().saturating_sub(params.repetition_window));
        }
        if params.penalizes_reply() {
            first = first.min(prompt_length);
        }
        Self { params: params.clone(), prompt_length, history: tokens[first..position].to_vec() }
    }
}

/// Asks for the token after an entry's rows.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct SampleRequest {
    /// How many of the entry's last tokens are draft tokens. One that equals the token sampled
    /// before it is accepted, and then the next row is sampled too.
    pub(crate) num_draft_tokens: usize,
    /// How many draft tokens the model's own head is to propose after the verdict.
    pub(crate) num_head_drafts: usize,
    /// For a constrained reply, the tokens that its grammar allows in each sampled row. Rows past
    /// the last mask are not sampled.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(crate) masks: Vec<TokenSet>,
}

impl SampleRequest {
    pub(crate) fn num_sampled_rows(&self) -> usize {
        let rows = self.num_draft_tokens + 1;
        if self.masks.is_empty() { rows } else { rows.min(self.masks.len()) }
    }
}
