//! Runs the sampler on given logits, with no model, for the self-test.

use exo_text::TokenSet;
use exo_types::sampling::Sampling;
use exo_vision::Layout;
use mlx_rs::{Array, transforms};

use super::{Sampler, SamplingPath};
use crate::error::Result;
use crate::protocol::{Entry, InputTokens, SampleRequest, SamplerParams, SamplerStart, Slot};

#[derive(Clone)]
pub struct TrialRequest {
    pub settings: Sampling,
    /// Not empty.
    pub prompt: Vec<u32>,
    pub top_logprobs: Option<usize>,
    /// The same for every token.
    pub mask: Option<TokenSet>,
}

#[derive(Debug)]
pub struct TrialSample {
    pub token: u32,
    /// The token's own, then the likeliest tokens'.
    pub logprobs: Vec<(u32, f32)>,
}

/// Each of `logits` is one step's, `[requests, vocab_size]`, and no token is read before the next
/// step is queued. Gives each step's samples, with `None` where the logits were not numbers.
pub fn sample_replies(
    path: SamplingPath,
    requests: &[TrialRequest],
    logits: &[Array],
) -> Result<Vec<Vec<Option<TrialSample>>>> {
    let mut sampler = Sampler::on(path);
    let mut outputs = Vec::new();
    for (index, logits) in logits.iter().enumerate() {
        let entries = (0..).zip(requests).map(|(slot, request)| request.entry(slot, index));
        let output = sampler.sample(&entries.collect::<Vec<_>>(), Some(logits))?;
        transforms::async_eval(output.arrays())?;
        outputs.push(output);
    }
    let mut steps = Vec::new();
    for output in outputs {
        let samples = output.wait()?.into_iter().map(|mut samples| samples.pop());
        let samples =
            samples.map(|it| it.map(|it| TrialSample { token: it.token, logprobs: it.logprobs }));
        steps.push(samples.collect());
    }
    Ok(steps)
}

impl TrialRequest {
    /// For the reply's token number `index`.
    fn entry(&self, slot: Slot, index: usize) -> Entry {
        let masks = Vec::from_iter(self.mask.clone());
        let request = SampleRequest { masks, ..SampleRequest::default() };
        if index > 0 {
            let position = self.prompt.len() + index - 1;
            return sampled_entry(slot, position, InputTokens::Pending, request);
        }
        let params =
            SamplerParams { top_logprobs: self.top_logprobs, ..SamplerParams::new(&self.settings) };
        let start = Some(Box::new(SamplerStart::new(&params, &self.prompt, self.prompt.len(), 0)));
        Entry { start, ..sampled_entry(slot, 0, InputTokens::Known(self.prompt.clone()), request) }
    }
}

pub(super) fn sampled_entry(
    slot: Slot,
    position: usize,
    input: InputTokens,
    request: SampleRequest,
) -> Entry {
    let images = Layout::default();
    let settled = position + input.rows() - request.num_draft_tokens;
    Entry {
        slot,
        position,
        input,
        settled,
        images,
        score: None,
        start: None,
        sample: Some(request),
    }
}
