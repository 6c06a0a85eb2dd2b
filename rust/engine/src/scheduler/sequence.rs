//! The progress of a job that has a place in the batch.

use exo_vision::ImageSpan;

use super::content::Content;
use super::job::{Job, Link};
use super::limits::{Demand, Limits};
use super::prompt_lookup::{AcceptanceRate, PromptLookup};
use crate::protocol::{Entry, InputTokens, SampleRequest, SamplerStart, ScoreRequest, Slot};

/// The draft model's token is worth its cost if it is more likely than this to be accepted.
const MIN_DRAFT_ACCEPTANCE: f32 = 0.4;
const FIRST_DRAFT_ACCEPTANCE: f32 = 0.7;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Status {
    /// Its first `total` tokens are coming from a linked instance.
    Importing {
        total: usize,
    },
    /// An exported prompt stays here until its cache has gone.
    Prefilling,
    Decoding,
}

pub(super) struct Sequence {
    pub(super) job: Job,
    pub(super) slot: Slot,
    pub(super) status: Status,
    /// Tokens that the cache holds once every plan made so far has run.
    pub(super) num_computed: usize,
    /// Whether it began from another sequence's cache.
    pub(super) is_forked: bool,
    /// The shortest length to which the cache can still be truncated.
    pub(super) min_truncate_len: usize,
    /// The end of the last image that has its features.
    pub(super) encoded_until: usize,
    /// Orders the sequences that compete for a step.
    pub(super) last_turn: u64,
    /// The chunks in a row that have gone to others while this was the oldest prompt.
    pub(super) num_missed_chunks: usize,
    /// Samples that are planned but not recorded.
    num_pending_samples: usize,
    prompt_lookup: Option<PromptLookup>,
    /// Of the draft tokens that have been verified.
    acceptance: AcceptanceRate,
}

impl Sequence {
    pub(super) fn new(job: Job, slot: Slot) -> Self {
        Self {
            job,
            slot,
            status: Status::Prefilling,
            num_computed: 0,
            is_forked: false,
            min_truncate_len: 0,
            encoded_until: 0,
            last_turn: 0,
            num_missed_chunks: 0,
            num_pending_samples: 0,
            prompt_lookup: None,
            acceptance: AcceptanceRate::new(FIRST_DRAFT_ACCEPTANCE),
        }
    }

    pub(super) fn demand(&self) -> Demand {
        match self.job.images.views.last() {
            Some(image) if image.span.end() > self.num_computed => self.job.demand(),
            _ => Demand::of_cache(self.job.reserved_length()),
        }
    }

    pub(super) fn num_remaining(&self) -> usize {
        self.job.tokens.len().saturating_sub(self.num_computed)
    }

    /// What the cache holds, without draft tokens that are yet to be verified.
    pub(super) fn cached(&self) -> Content<'_> {
        self.job.prefix(self.num_computed.min(self.job.tokens.len()))
    }

    pub(super) fn can_prefill(&self, limits: &Limits) -> bool {
        self.status == Status::Prefilling
            && self.num_remaining() > 0
            && self.next_unencoded_image(limits.prefill_chunk).is_none()
    }

    pub(super) fn has_pending_sample(&self) -> bool {
        self.num_pending_samples > 0
    }

    pub(super) fn is_sampling_its_last_token(&self) -> bool {
        self.job.tokens.len() + self.num_pending_samples >= self.job.max_length
    }

    /// Whether its next step can be planned now. One that could speculate does better by waiting.
    pub(super) fn can_run_ahead(&self, max_drafts: usize) -> bool {
        match self.num_pending_samples {
            0 => true,
            1 => {
                self.num_computed == self.job.tokens.len()
                    && !self.job.is_constrained
                    && self.looked_up_drafts(max_drafts).is_empty()
            }
            _ => false,
        }
    }

    /// The first image without features that the next `chunk` tokens touch.
    pub(super) fn next_unencoded_image(&self, chunk: usize) -> Option<ImageSpan> {
        let done = self.encoded_until.max(self.num_computed);
        let next = self.job.images.views.iter().find(|image| image.span.end() > done);
        next.copied().filter(|image| image.span.start < self.num_computed + chunk)
    }

    /// Plans up to `max_tokens` tokens of the prompt, and stops at a snapshot point.
    pub(super) fn prefill(&mut self, max_tokens: usize, limits: &Limits) -> Entry {
        let start = self.num_computed;
        let points = self.job.snapshot_points.iter().copied().filter(|&point| point > start);
        let end = points.fold((start + max_tokens).min(self.job.tokens.len()), usize::min);
        let end = self.avoid_dividing_an_image(end);
        let input = InputTokens::Known(self.job.tokens[start..end].to_vec());
        let (mut sampler_start, mut sample) = (None, None);
        if end == self.job.tokens.len() && self.job.link != Link::Export && !self.job.is_complete()
        {
            self.status = Status::Decoding;
            let Job { sampler, tokens, prompt_length, .. } = &self.job;
            sampler_start =
                Some(Box::new(SamplerStart::new(sampler, tokens, *prompt_length, start)));
            sample = Some(self.request_sample());
        }
        Entry {
            score: self.request_scores(start, end),
            start: sampler_start,
            ..self.entry(input, sample, limits)
        }
    }

    fn request_scores(&self, start: usize, end: usize) -> Option<ScoreRequest> {
        let first_row = self.job.first_unscored_row()?.max(start);
        let end_row = end.min(self.job.prompt_length - 1);
        let top_logprobs = self.job.scoring?.top_logprobs;
        (first_row < end_row).then(|| ScoreRequest {
            offset: first_row - start,
            tokens: self.job.tokens[first_row + 1..=end_row].to_vec(),
            top_logprobs,
        })
    }

    /// Where a chunk that would stop at `end` does stop.
    fn avoid_dividing_an_image(&self, end: usize) -> usize {
        let images = &self.job.images;
        let divided = images.views.iter().find(|image| image.span.straddles(end));
        match divided.filter(|_| images.indivisible) {
            Some(image) if image.span.start > self.num_computed => image.span.start,
            Some(image) => image.span.end(),
            None => end,
        }
    }

    /// Plans the latest token, whether or not it is known yet, and up to `max_drafts` draft tokens.
    pub(super) fn decode(&mut self, max_drafts: usize, limits: &Limits) -> Entry {
        if self.has_pending_sample() {
            let sample = self.request_sample();
            return self.entry(InputTokens::Pending, Some(sample), limits);
        }
        let mut drafts = self.looked_up_drafts(max_drafts).to_vec();
        let uses_draft_model = limits.has_draft_model && self.job.speculate && drafts.is_empty();
        if uses_draft_model {
            let room = self.room_for_drafts(max_drafts);
            let count = self.acceptance.draft_length(room, MIN_DRAFT_ACCEPTANCE);
            // Always one, or a poor rate could never recover.
            drafts = vec![0; count.max(1).min(room)];
        }
        let input = InputTokens::Known([&self.job.tokens[self.num_computed..], &drafts].concat());
        let num_draft_tokens = drafts.len();
        let sample = SampleRequest { num_draft_tokens, uses_draft_model, ..self.request_sample() };
        self.entry(input, Some(sample), limits)
    }

    fn room_for_drafts(&self, max_drafts: usize) -> usize {
        max_drafts.min(self.job.max_length.saturating_sub(self.job.tokens.len() + 1))
    }

    fn looked_up_drafts(&self, max_drafts: usize) -> &[u32] {
        match &self.prompt_lookup {
            Some(lookup) => lookup.propose(&self.job.tokens, self.room_for_drafts(max_drafts)),
            None => &[],
        }
    }

    fn request_sample(&mut self) -> SampleRequest {
        self.num_pending_samples += 1;
        SampleRequest::default()
    }

    fn entry(
        &mut self,
        input: InputTokens,
        sample: Option<SampleRequest>,
        limits: &Limits,
    ) -> Entry {
        let position = self.num_computed;
        self.num_computed += input.rows();
        if let Some(max_rewind) = limits.max_rewind() {
            let shortest = self.num_computed.saturating_sub(max_rewind);
            self.min_truncate_len = self.min_truncate_len.max(shortest);
        }
        let images = self.job.images.layout(position..self.num_computed);
        let num_drafts = sample.as_ref().map_or(0, |request| request.num_draft_tokens);
        let settled = self.num_computed - num_drafts;
        Entry {
            slot: self.slot,
            position,
            input,
            settled,
            images,
            score: None,
            start: None,
            sample,
        }
    }

    /// The oldest pending sample has come back. The rejected draft tokens leave the cache.
    pub(super) fn record_verdict(&mut self, num_draft_tokens: usize, num_accepted: usize) {
        assert!(self.has_pending_sample() && num_accepted <= num_draft_tokens);
        self.num_pending_samples -= 1;
        self.num_computed -= num_draft_tokens - num_accepted;
        for _ in 0..num_accepted {
            self.acceptance.record(true);
        }
        // Those after the first rejection say nothing.
        if num_accepted < num_draft_tokens {
            self.acceptance.record(false);
        }
    }

    pub(super) fn append(&mut self, token: u32) {
        if self.job.speculate && self.prompt_lookup.is_none() {
            self.prompt_lookup = Some(PromptLookup::new(&self.job.tokens));
        }
        self.job.tokens.push(token);
        if let Some(lookup) = &mut self.prompt_lookup {
            lookup.advance(&self.job.tokens);
        }
    }
}
