//! The progress of a job that has a place in the batch.

use exo_vision::ImageSpan;

use super::content::Content;
use super::job::{Job, Link, MAX_DRAFTS};
use super::limits::{Demand, Limits};
use super::speculation::Drafts;
use crate::protocol::{Entry, InputTokens, SampleRequest, SamplerStart, ScoreRequest, Slot};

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
    /// The tokens that were not cached when it got its place.
    pub(super) num_to_prefill: usize,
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
    pub(super) drafts: Drafts,
    /// Entries that sample and are not recorded, without the void ones.
    num_pending_samples: usize,
    /// Whether the latest of them asks the head for drafts.
    awaits_head: bool,
}

impl Sequence {
    pub(super) fn new(job: Job, slot: Slot) -> Self {
        Self {
            job,
            slot,
            status: Status::Prefilling,
            num_computed: 0,
            num_to_prefill: 0,
            is_forked: false,
            min_truncate_len: 0,
            encoded_until: 0,
            last_turn: 0,
            num_missed_chunks: 0,
            drafts: Drafts::default(),
            num_pending_samples: 0,
            awaits_head: false,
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

    /// Whether its next step can be planned now, on a token that may still be being sampled.
    pub(super) fn can_run_ahead(&self) -> bool {
        match self.num_pending_samples {
            0 => true,
            1 => self.num_computed == self.job.tokens.len() && !self.awaits_head,
            _ => false,
        }
    }

    /// Whether a run can follow the steps that it has in flight, since all their tokens are known.
    pub(super) fn can_overlap(&self) -> bool {
        self.has_pending_sample()
            && self.job.tokens.len() > self.job.prompt_length
            && self.num_computed == self.job.tokens.len() + self.drafts.num_sent()
    }

    /// How many draft tokens may follow its last token. The reply's very last needs no row.
    pub(super) fn max_drafts(&self, limits: &Limits) -> usize {
        let room = self.job.max_length.saturating_sub(self.job.tokens.len() + 1);
        let most = limits.max_unsettled().unwrap_or(MAX_DRAFTS).min(MAX_DRAFTS);
        if self.job.speculate { room.min(most) } else { 0 }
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
        let mut entry =
            Entry { score: self.request_scores(start, end), ..self.entry(input, limits) };
        let Job { tokens, sampler, prompt_length, .. } = &self.job;
        if end == tokens.len() && self.job.link != Link::Export && !self.job.is_complete() {
            entry.start = Some(Box::new(SamplerStart::new(sampler, tokens, *prompt_length, start)));
            entry.sample = Some(SampleRequest::default());
            self.num_pending_samples += 1;
            self.status = Status::Decoding;
        }
        entry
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

    /// Plans the latest token, whether or not it is known yet, and its next `num_drafts` drafts.
    /// If that token is in flight already and there are drafts, they are planned alone.
    pub(super) fn decode(
        &mut self,
        num_drafts: usize,
        num_head_drafts: usize,
        limits: &Limits,
    ) -> Entry {
        let latest = self.job.tokens.get(self.num_computed..).unwrap_or_default();
        let tokens = [latest, &self.drafts.send(num_drafts)].concat();
        let input =
            if tokens.is_empty() { InputTokens::Pending } else { InputTokens::Known(tokens) };
        let num_draft_tokens = input.rows() - 1;
        let sample = SampleRequest { num_draft_tokens, num_head_drafts, masks: Vec::new() };
        self.num_pending_samples += 1;
        self.awaits_head = num_head_drafts > 0;
        Entry { sample: Some(sample), ..self.entry(input, limits) }
    }

    fn entry(&mut self, input: InputTokens, limits: &Limits) -> Entry {
        let position = self.num_computed;
        self.num_computed += input.rows();
        let entry = Entry {
            slot: self.slot,
            position,
            input,
            settled: self.num_computed - self.drafts.num_sent(),
            images: self.job.images.layout(position..self.num_computed),
            score: None,
            start: None,
            sample: None,
        };
        self.min_truncate_len = self.min_truncate_len.max(limits.min_truncate_len(&entry));
        entry
    }

    /// The oldest pending sample has come back, and no draft in flight is known to be wrong.
    pub(super) fn on_verified(&mut self) {
        self.num_pending_samples -= 1;
    }

    /// A draft has been rejected. It leaves the cache with all that follow it.
    pub(super) fn roll_back(&mut self) {
        self.drafts.clear();
        self.num_pending_samples = 0;
        self.num_computed = self.job.tokens.len() - 1;
    }
}
