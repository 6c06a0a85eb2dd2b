//! Log-probabilities of given tokens and of the likeliest. The host reads only those few.

use exo_models::ffi;
use mlx_rs::Array;

use super::{shape, top, vector};
use crate::error::Result;
use crate::executor::sampling::host::MIN_LOGPROB;
use crate::protocol::Sample;

pub(super) struct Logprobs {
    /// `[rows, 1]`: the given token's logit.
    own: Array,
    /// `[rows, 1]`. It is not finite if any logit is NaN or the largest is infinite.
    log_totals: Array,
    /// The likeliest tokens and their logits, each `[rows, count]`, unless `count` is 0.
    likeliest: Option<(Array, Array)>,
}

impl Logprobs {
    /// `logits` are `[rows, vocab_size]` in float32, and `tokens` are `[rows]`.
    pub(super) fn new(logits: &Array, tokens: &Array, count: usize) -> Result<Self> {
        let count = count.min(shape(logits)[1]);
        Ok(Self {
            own: logits.take_along_axis(tokens.expand_dims(1)?, 1)?,
            log_totals: logits.logsumexp_axis(1, true)?,
            likeliest: (count > 0).then(|| top::likeliest(logits, count)).transpose()?,
        })
    }

    pub(super) fn arrays(&self) -> impl Iterator<Item = &Array> {
        let likeliest = self.likeliest.iter().flat_map(|(tokens, logits)| [tokens, logits]);
        [&self.own, &self.log_totals].into_iter().chain(likeliest)
    }

    /// Takes each row's token and how many of the likeliest it wants. Gives what
    /// [`Sample::logprobs`] holds, or `None` if the row's logits were not numbers. Its arrays must
    /// have been evaluated.
    pub(super) fn read(
        &self,
        rows: impl Iterator<Item = (u32, usize)>,
    ) -> impl Iterator<Item = Option<Vec<(u32, f32)>>> {
        let (own, log_totals) = (self.own.as_slice::<f32>(), self.log_totals.as_slice::<f32>());
        let (tokens, logits): (&[u32], &[f32]) = match &self.likeliest {
            Some((tokens, logits)) => (tokens.as_slice(), logits.as_slice()),
            None => (&[], &[]),
        };
        let width = tokens.len() / own.len();
        rows.enumerate().map(move |(row, (token, count))| {
            let log_total = Some(log_totals[row]).filter(|total| total.is_finite())?;
            let places = row * width..row * width + count.min(width);
            let likeliest = places.map(|place| (tokens[place], logits[place]));
            let all = [(token, own[row])].into_iter().chain(likeliest);
            Some(all.map(|(token, logit)| (token, (logit - log_total).max(MIN_LOGPROB))).collect())
        })
    }
}

/// How likely each row of `logits`, in float32, makes its token. `None` if any are not numbers.
pub(in crate::executor::sampling) fn score(
    logits: &Array,
    tokens: &[u32],
    top_logprobs: usize,
) -> Result<Option<Vec<Sample>>> {
    let logprobs = Logprobs::new(logits, &vector(tokens), top_logprobs)?;
    let num_likelier = logits.gt(&logprobs.own)?.sum_axis(1, true)?;
    ffi::evaluate(logprobs.arrays().chain([&num_likelier]))?;
    let rows = logprobs.read(tokens.iter().map(|&token| (token, top_logprobs)));
    let ranks = num_likelier.as_slice::<i32>().iter().map(|&count| Some(count as u32 + 1));
    let sample = |((logprobs, &token), rank): ((Option<_>, _), _)| {
        Some(Sample { token, logprobs: logprobs?, rank })
    };
    Ok(rows.zip(tokens).zip(ranks).map(sample).collect())
}
