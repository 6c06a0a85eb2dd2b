//! Divides time between prompts and the replies that are streaming. It is a function of the times
//! that it is given.
//!
//! Two things are decided apart. **When** a chunk may run follows from a debt: what prompts have
//! taken past their share of the time, which decode-only steps then repay. That keeps the streams'
//! speed whatever a chunk turns out to cost. **How large** it is follows from the chunks before it.
//! On a CPU, a few prompt tokens in every step are nearly free, since the step reads the weights
//! anyway. A GPU or a mixture of experts does better with large chunks and decode-only steps between
//! them. So a chunk starts small, and doubles while that measurably speeds the prompt up.

use std::collections::{BTreeSet, VecDeque};
use std::iter::successors;
use std::time::Instant;

use super::chunk_times::{Chunk, ChunkTimes};
use super::limits::Limits;
use super::recent::median;

/// The share of their speed that streams keep while prompts are prefilled.
const STREAM_SHARE: f64 = 0.45;
/// A second of decode-only steps repays this many seconds of debt.
const REPAYMENT_RATE: f64 = 1.0 / STREAM_SHARE - 1.0;
/// So that a process which was frozen in the middle of a chunk does not starve its prompts.
const MAX_DEBT_SECONDS: f64 = 10.0;
/// Debt is repaid in whole steps, and this many steps' excess counts towards the next chunk.
const MAX_CREDIT_STEPS: f64 = 3.0;

/// The longest chunk beside a stream, which is the gap between two of its tokens.
const MAX_GAP: TimeLimit = TimeLimit { seconds: 0.25, decode_steps: 4.0 };
/// With no stream, a chunk is what a new request waits for. It takes up to this long,
const LONE_CHUNK_SECONDS: f64 = 0.5;
/// or up to this, where smaller chunks would slow the prompt.
const MAX_LONE_CHUNK: TimeLimit = TimeLimit { seconds: 1.0, decode_steps: 64.0 };
/// How much faster a chunk of twice the size must make the prompt.
const MIN_GAIN: f64 = 1.1;
/// Each doubling gains about half as much as the one before, which must then have gained this.
const MIN_EARLIER_GAIN: f64 = 1.2;

/// Of the warm-up's sequence. With lookahead, a shorter one has no decode step that can be timed,
/// and an instance that only prefills or scores would never learn how slow its model is.
pub(crate) const WARM_UP_LENGTH: usize = 8;
/// The median of this many is the time of a decode step.
const DECODE_MEASUREMENTS: usize = 5;
/// After this many steps beside chunks, that time is measured again.
const MAX_UNMEASURED_STEPS: usize = 32;

/// The longer of the two, so that it grows with a model that is slow at everything.
struct TimeLimit {
    seconds: f64,
    decode_steps: f64,
}

/// The sequences that will decode again.
#[derive(Clone, Copy, Default)]
pub(super) struct Streams {
    pub(super) count: usize,
    /// Differs between any two sets of them, near enough.
    pub(super) fingerprint: u64,
    /// Whether any has had its first token. Until then it has no speed to keep.
    pub(super) have_begun: bool,
}

struct StepInFlight {
    streams: Streams,
    /// How many of the streams it decodes.
    num_decoded: usize,
    chunk: Option<Chunk>,
    /// Whether any step, and any chunk, was in flight when it was planned.
    is_behind_step: bool,
    is_behind_chunk: bool,
    follows_chunk: bool,
}

impl StepInFlight {
    fn is_delayed(&self) -> bool {
        self.chunk.is_some() || self.is_behind_chunk
    }
}

#[derive(Default)]
pub(super) struct Pacer {
    streams: Streams,
    /// Oldest first.
    in_flight: VecDeque<StepInFlight>,
    /// How many of the latest steps had a chunk.
    num_chunks_in_row: usize,
    /// The most rows in a step since no chunk was last in flight.
    largest_chunk: usize,
    /// In seconds, as of `now`.
    debt: f64,
    now: Option<Instant>,
    chunk_times: ChunkTimes,
    /// Of steps that no chunk delayed, in seconds, newest first.
    decode_times: VecDeque<f64>,
    /// The fingerprint of the streams in those steps.
    measured_streams: u64,
    num_unmeasured_steps: usize,
    /// The sizes of step that have run, where a new one must be compiled.
    compiled_rows: BTreeSet<usize>,
}

impl Pacer {
    /// To be called before each plan is made.
    pub(super) fn update(&mut self, now: Instant, streams: Streams) {
        self.advance(now);
        self.streams = streams;
        if !streams.have_begun {
            self.debt = 0.0;
        }
    }

    pub(super) fn has_streams(&self) -> bool {
        self.streams.count > 0
    }

    pub(super) fn is_in_debt(&self) -> bool {
        self.debt > 0.0
    }

    /// Whether the next step, which has `decode_rows` already, may have a chunk.
    pub(super) fn allows_chunk(&self, decode_rows: usize, limits: &Limits) -> bool {
        if self.has_chunk_in_flight() {
            // The chunks that fill a pipeline behind the first add only one stage's time each.
            !self.is_in_debt() || (1..limits.pipeline_stages).contains(&self.num_chunks_in_row)
        } else {
            // The first goes with a token, which would otherwise wait for all of them.
            let is_between_tokens = self.has_streams() && !self.in_flight.is_empty();
            !self.is_in_debt() && (decode_rows > 0 || !is_between_tokens)
        }
    }

    pub(super) fn has_chunk_in_flight(&self) -> bool {
        self.in_flight.iter().any(|step| step.chunk.is_some())
    }

    /// Whether so large a step is quick enough to be worth not dividing a prompt for.
    pub(super) fn is_quick(&self, chunk: Chunk) -> bool {
        self.chunk_times.estimate(chunk) <= self.preferred_seconds().max(MAX_GAP.seconds)
    }

    /// The prompt tokens of the next step, which has `decoding`'s rows already. The running
    /// prompts had `backlog` tokens to compute when they began.
    ///
    /// A step's rows are a power of two, so that measurements recur, a GPU's tiles are full, and
    /// there are few shapes to compile.
    pub(super) fn chunk_size(&self, decoding: Chunk, backlog: usize, limits: &Limits) -> usize {
        let smallest = limits.min_prefill_chunk().max(2 * decoding.rows).next_power_of_two();
        let doubled = |chunk: &Chunk| {
            Some(Chunk { rows: 2 * chunk.rows, ..*chunk })
                .filter(|larger| larger.rows <= limits.prefill_chunk)
        };
        // A pipeline idles for one chunk at every rank but one, while it fills and drains.
        let idle_chunks = if self.has_streams() { 0 } else { limits.pipeline_stages - 1 };
        let fixed_rows = limits.assumed_fixed_rows();
        let fills_pipeline = |rows: usize| idle_chunks * rows * rows <= backlog * fixed_rows;
        let smallest = Chunk { rows: smallest, ..decoding };
        let times = &self.chunk_times;
        let mut chunk = successors(Some(smallest), doubled)
            .filter(|&chunk| times.estimate(chunk) <= self.preferred_seconds())
            .filter(|chunk| fills_pipeline(chunk.rows))
            .last()
            .unwrap_or(smallest);

        let max_seconds = self.seconds(if self.has_streams() { MAX_GAP } else { MAX_LONE_CHUNK });
        let largest = self.largest_in_pipeline();
        let measured_speed = |chunk: Chunk| {
            let idling = 1.0 + (idle_chunks * chunk.rows.max(largest)) as f64 / backlog as f64;
            let seconds = idling * self.with_repayment(times.measured(chunk)?);
            Some((chunk.rows - decoding.rows) as f64 / seconds)
        };
        while let Some(speed) = measured_speed(chunk)
            && let Some(larger) = doubled(&chunk)
            && times.estimate_by_trend(larger) <= max_seconds
        {
            if measured_speed(larger).is_some_and(|faster| faster < MIN_GAIN * speed) {
                break;
            }
            // A size that has not been measured is tried, where that can do little harm. Otherwise
            // the last doubling must have gained too, even at its slowest.
            let half = Chunk { rows: chunk.rows / 2, ..chunk };
            let slowest = times.slowest(chunk);
            let is_short = 2.0 * slowest <= MAX_LONE_CHUNK.seconds;
            if !self.has_streams() && half.rows >= smallest.rows {
                let best_gain = times.best_gain_over_half(chunk);
                if best_gain.is_some_and(|gain| gain < MIN_EARLIER_GAIN) {
                    break;
                }
                if !is_short || (idle_chunks > 0 && best_gain.is_none()) {
                    let Some(half_seconds) = times.measured(half) else {
                        return half.rows - decoding.rows;
                    };
                    if !times.is_repeated(chunk) || 2.0 * half_seconds < MIN_EARLIER_GAIN * slowest
                    {
                        break;
                    }
                }
            }
            chunk = larger;
        }
        (chunk.rows - decoding.rows).min(limits.prefill_chunk)
    }

    fn largest_in_pipeline(&self) -> usize {
        if self.has_chunk_in_flight() { self.largest_chunk } else { 0 }
    }

    pub(super) fn on_planned(&mut self, num_decoded: usize, chunk: Option<Chunk>) {
        self.largest_chunk = self.largest_in_pipeline().max(chunk.map_or(0, |chunk| chunk.rows));
        self.in_flight.push_back(StepInFlight {
            streams: self.streams,
            num_decoded,
            chunk,
            is_behind_step: !self.in_flight.is_empty(),
            is_behind_chunk: self.has_chunk_in_flight(),
            follows_chunk: self.num_chunks_in_row > 0,
        });
        self.num_chunks_in_row = if chunk.is_some() { self.num_chunks_in_row + 1 } else { 0 };
    }

    /// The oldest step in flight has ended after `seconds`, of which `unqueued_seconds` were not
    /// spent behind others. Returns whether it decoded as it would with no prompt about.
    pub(super) fn on_recorded(
        &mut self,
        now: Instant,
        seconds: f64,
        unqueued_seconds: f64,
        limits: &Limits,
    ) -> bool {
        self.advance(now);
        let step = self.in_flight.pop_front().expect("an output follows its plan");
        if let Some(chunk) = step.chunk {
            let was_compiled = limits.compiles_shapes() && self.compiled_rows.insert(chunk.rows);
            if !was_compiled {
                // A stream's token waits for the chunks ahead too.
                let seconds = if step.streams.count > 0 { seconds } else { unqueued_seconds };
                self.chunk_times.record(chunk, seconds);
            }
        }
        if step.num_decoded == 0 {
            return false;
        }
        if step.is_delayed() {
            self.credit_tokens(&step);
        } else if !limits.shares_device() || self.is_typical(&step) {
            self.record_decode_time(step.streams, seconds);
            return true;
        } else if step.streams.fingerprint == self.measured_streams {
            // Its time has repaid debt as if the streams had run at their full speed.
            self.add_debt((seconds - self.decode_seconds()) / STREAM_SHARE);
        }
        false
    }

    /// Whether a step that has just ended, with lookahead, took what it would with no prompt about.
    /// A step's end is seen only once the next is queued, so the first of a run seems long and the
    /// last short. And a single step between two chunks hides none of the host's work.
    fn is_typical(&self, step: &StepInFlight) -> bool {
        match (step.is_behind_step, !self.in_flight.is_empty()) {
            (true, true) => true,
            (false, false) => !step.follows_chunk,
            _ => false,
        }
    }

    fn advance(&mut self, now: Instant) {
        // An output may be recorded with the earlier time at which it arrived.
        let earlier = self.now.unwrap_or(now);
        self.now = Some(earlier.max(now));
        let seconds = now.saturating_duration_since(earlier).as_secs_f64();
        if self.in_flight.iter().any(StepInFlight::is_delayed) {
            self.add_debt(seconds);
        } else {
            self.add_debt(-REPAYMENT_RATE * seconds);
        }
    }

    fn add_debt(&mut self, seconds: f64) {
        if self.streams.have_begun {
            let max_credit = MAX_CREDIT_STEPS * self.decode_seconds();
            self.debt = (self.debt + seconds).clamp(-max_credit, MAX_DEBT_SECONDS);
        }
    }

    /// Tokens that came beside a chunk count for the time that their streams allow a token. If that
    /// is not known they count for nothing, and the debt brings the steps that measure it.
    fn credit_tokens(&mut self, step: &StepInFlight) {
        self.num_unmeasured_steps += 1;
        if step.streams.fingerprint == self.measured_streams
            && self.num_unmeasured_steps <= MAX_UNMEASURED_STEPS
        {
            let share_of_streams = step.num_decoded as f64 / step.streams.count as f64;
            self.add_debt(-share_of_streams * self.seconds_for_token());
        }
    }

    fn record_decode_time(&mut self, streams: Streams, seconds: f64) {
        if self.measured_streams != streams.fingerprint {
            self.measured_streams = streams.fingerprint;
            self.decode_times.clear();
        }
        self.decode_times.push_front(seconds);
        self.decode_times.truncate(DECODE_MEASUREMENTS);
        self.num_unmeasured_steps = 0;
    }

    /// Of the latest streams that were measured, or 0 if none has been.
    fn decode_seconds(&self) -> f64 {
        median(self.decode_times.iter().copied().collect()).unwrap_or(0.0)
    }

    /// The longest step that leaves no debt.
    fn seconds_for_token(&self) -> f64 {
        self.decode_seconds() / STREAM_SHARE
    }

    fn preferred_seconds(&self) -> f64 {
        if self.has_streams() { self.seconds_for_token() } else { LONE_CHUNK_SECONDS }
    }

    /// From the start of a chunk that takes this long to the start of the next.
    fn with_repayment(&self, seconds: f64) -> f64 {
        let debt = if self.has_streams() { seconds - self.seconds_for_token() } else { 0.0 };
        seconds + debt.max(0.0) / REPAYMENT_RATE
    }

    fn seconds(&self, limit: TimeLimit) -> f64 {
        limit.seconds.max(limit.decode_steps * self.decode_seconds())
    }
}
