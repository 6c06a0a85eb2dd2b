//! One end of a stream. Frames and time go in, and frames come out.
//!
//! Frames are rarely lost, and a busy peer is slow to answer, so nothing is sent again on a
//! timer. A sender that hears nothing asks, and goes back only if the answer shows a gap.

use std::collections::VecDeque;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use crate::MAX_MESSAGE_BYTES;
use crate::error::{Error, Result};
use crate::outbox::Traffic;

const FRAGMENT_BYTES: usize = if cfg!(test) { 16 } else { 128 << 10 };
const BUFFER_FRAGMENTS: usize = 32;
/// What each end holds for its reader, and again for the network, before the writer waits.
const BUFFER_BYTES: usize = BUFFER_FRAGMENTS * FRAGMENT_BYTES;
const ITEM_OVERHEAD_BYTES: usize = size_of::<Bytes>();
/// A stream slows down when its frames queue for longer than this, because tokens and
/// heartbeats share its connection.
const TARGET_QUEUE_DELAY: Duration = Duration::from_millis(25);
pub(super) const POLL_PERIOD: Duration = Duration::from_millis(200);
/// An idle stream asks too, to learn whether the other end still exists.
const IDLE_POLL_PERIOD: Duration = Duration::from_secs(2);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Frame {
    Open {
        service: String,
        traffic: Traffic,
    },
    Data {
        seq: u64,
        #[serde(rename = "piece")]
        fragment: Fragment,
    },
    /// Follows the first `sent` data frames down the same path.
    Poll {
        sent: u64,
        epoch: u64,
    },
    Ack {
        /// The first data frame not yet received.
        next: u64,
        /// The first data frame for which there is no room.
        limit: u64,
        reader_gone: bool,
        /// The epoch of a poll that overtook its data.
        gap: Option<u64>,
    },
    Refuse {
        reason: String,
    },
    /// The sender knows no such stream.
    Reset,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Fragment {
    /// More of the same message follows.
    Part,
    LastPart,
    /// The writer has sent everything.
    Finish,
    /// The writer was dropped without finishing.
    Abandon,
}

pub(super) struct Channel {
    /// The `Open` frame, until it is answered.
    opening: Option<Frame>,
    failure: Option<Error>,
    writing: SendState,
    reading: RecvState,
    last_progress: Instant,
    pub outgoing: Vec<(Frame, Bytes)>,
}

#[derive(Default)]
struct SendState {
    /// From frame `acked` on. Those before `next` are in flight.
    queue: VecDeque<(Fragment, Bytes)>,
    queued_bytes: usize,
    acked: u64,
    next: u64,
    limit: u64,
    /// Counts the times we went back, so that two answers about one gap cost one resend.
    epoch: u64,
    window: CongestionWindow,
    ended: bool,
    reader_gone: bool,
}

#[derive(Default)]
struct RecvState {
    next: u64,
    limit: u64,
    partial: Vec<u8>,
    ready: VecDeque<Bytes>,
    ready_bytes: usize,
    end: Option<Fragment>,
    gone: bool,
}

/// How many bytes may be in flight, steered by timing one frame in each round trip.
struct CongestionWindow {
    bytes: usize,
    min_rtt: Duration,
    /// The frame that is being timed, and when it was sent.
    rtt_probe: Option<(u64, Instant)>,
}

impl Default for CongestionWindow {
    fn default() -> Self {
        Self { bytes: 2 * FRAGMENT_BYTES, min_rtt: Duration::MAX, rtt_probe: None }
    }
}

impl CongestionWindow {
    fn on_ack(&mut self, next: u64, now: Instant) {
        let Some((_, sent)) = self.rtt_probe.take_if(|(seq, _)| *seq < next) else { return };
        let rtt = now - sent;
        self.min_rtt = self.min_rtt.min(rtt);
        let is_queueing = rtt > self.min_rtt + TARGET_QUEUE_DELAY;
        let bytes = if is_queueing { self.bytes / 2 } else { self.bytes + self.bytes / 4 };
        self.bytes = bytes.clamp(FRAGMENT_BYTES, BUFFER_BYTES);
    }
}

impl Channel {
    /// The opener passes its `Open` frame.
    pub fn new(opening: Option<Frame>, now: Instant) -> Self {
        let limit = BUFFER_FRAGMENTS as u64;
        Self {
            outgoing: opening.iter().map(|open| (open.clone(), Bytes::new())).collect(),
            opening,
            failure: None,
            writing: SendState { limit, ..SendState::default() },
            reading: RecvState { limit, ..RecvState::default() },
            last_progress: now,
        }
    }

    pub fn failure(&self) -> Option<&Error> {
        self.failure.as_ref()
    }

    pub fn poll_opened(&self) -> Poll<Result<()>> {
        match (&self.opening, &self.failure) {
            (None, _) => Poll::Ready(Ok(())),
            (Some(_), Some(error)) => Poll::Ready(Err(error.clone())),
            (Some(_), None) => Poll::Pending,
        }
    }

    pub fn write_error(&self) -> Option<Error> {
        if self.writing.reader_gone {
            return Some(Error::StreamClosed);
        }
        self.failure.clone()
    }

    /// Queues the whole message, or none of it while the buffer is full.
    pub fn poll_write(&mut self, message: &Bytes, now: Instant) -> Poll<Result<()>> {
        if let Some(error) = self.write_error() {
            return Poll::Ready(Err(error));
        }
        if self.writing.queued_bytes >= BUFFER_BYTES {
            return Poll::Pending;
        }
        let mut rest = message.clone();
        while rest.len() > FRAGMENT_BYTES {
            self.enqueue(Fragment::Part, rest.split_to(FRAGMENT_BYTES), now);
        }
        self.enqueue(Fragment::LastPart, rest, now);
        self.transmit(now);
        Poll::Ready(Ok(()))
    }

    pub fn end_writing(&mut self, fragment: Fragment, now: Instant) {
        let was_ended = std::mem::replace(&mut self.writing.ended, true);
        if !was_ended && self.opening.is_none() && self.write_error().is_none() {
            self.enqueue(fragment, Bytes::new(), now);
            self.transmit(now);
        }
    }

    /// The next message, or `None` once the writer has finished.
    pub fn poll_read(&mut self) -> Poll<Result<Option<Bytes>>> {
        let reading = &mut self.reading;
        let Some(message) = reading.ready.pop_front() else {
            return match (reading.end, &self.failure) {
                (Some(Fragment::Finish), _) => Poll::Ready(Ok(None)),
                (Some(_), _) => Poll::Ready(Err(Error::StreamClosed)),
                (None, Some(error)) => Poll::Ready(Err(error.clone())),
                (None, None) => Poll::Pending,
            };
        };
        reading.ready_bytes -= message.len() + ITEM_OVERHEAD_BYTES;
        let is_short_of_room = reading.limit - reading.next < BUFFER_FRAGMENTS as u64 / 2;
        if is_short_of_room && reading.possible_limit() > reading.limit {
            self.acknowledge(None);
        }
        Poll::Ready(Ok(Some(message)))
    }

    pub fn end_reading(&mut self) {
        let RecvState { next, limit, .. } = self.reading;
        self.reading = RecvState { next, limit, gone: true, ..RecvState::default() };
        self.acknowledge(None);
    }

    pub fn fail(&mut self, error: Error) {
        self.failure.get_or_insert(error);
        self.writing.discard();
    }

    /// Nothing more will be sent, so the channel need not be kept.
    pub fn is_done(&self) -> bool {
        let is_flushed = self.writing.ended && self.writing.queue.is_empty();
        self.failure.is_some() || (is_flushed && self.reading.gone)
    }

    pub fn tick(&mut self, now: Instant) {
        let is_waiting = self.opening.is_some() || !self.writing.queue.is_empty();
        let period = if is_waiting { POLL_PERIOD } else { IDLE_POLL_PERIOD };
        if now - self.last_progress < period {
            return;
        }
        self.last_progress = now;
        let frame = match &self.opening {
            Some(open) => open.clone(),
            None => Frame::Poll { sent: self.writing.next, epoch: self.writing.epoch },
        };
        self.outgoing.push((frame, Bytes::new()));
    }

    pub fn receive(&mut self, peer: &str, frame: Frame, body: Bytes, now: Instant) {
        if self.failure.is_some() {
            return;
        }
        match frame {
            Frame::Reset => return self.fail(Error::StreamClosed),
            Frame::Refuse { reason } if self.opening.is_some() => {
                return self.fail(Error::Refused { node: peer.to_owned(), reason });
            }
            Frame::Refuse { .. } => {}
            Frame::Open { .. } => self.acknowledge(None),
            Frame::Data { seq, fragment } => self.on_data(seq, fragment, body),
            Frame::Poll { sent, epoch } => {
                let has_gap = self.reading.next < sent;
                self.acknowledge(has_gap.then_some(epoch));
            }
            Frame::Ack { next, limit, reader_gone, gap } => {
                let acked_before = self.writing.acked;
                self.writing.on_ack(next, limit, gap, now);
                if self.writing.acked > acked_before {
                    self.last_progress = now;
                }
                if reader_gone {
                    self.writing.reader_gone = true;
                    self.writing.discard();
                }
                self.transmit(now);
            }
        }
        self.opening = None;
    }

    fn on_data(&mut self, seq: u64, fragment: Fragment, body: Bytes) {
        let reading = &mut self.reading;
        if seq != reading.next || seq >= reading.limit || reading.end.is_some() {
            return;
        }
        if body.len() > FRAGMENT_BYTES || reading.partial.len() + body.len() > MAX_MESSAGE_BYTES {
            return self.fail(Error::Invalid("the peer sent an oversized message".to_owned()));
        }
        reading.next += 1;
        match fragment {
            _ if reading.gone => {}
            Fragment::Part => reading.partial.extend_from_slice(&body),
            Fragment::LastPart if reading.partial.is_empty() => reading.push(body),
            Fragment::LastPart => {
                reading.partial.extend_from_slice(&body);
                let message = std::mem::take(&mut reading.partial);
                reading.push(message.into());
            }
            Fragment::Finish | Fragment::Abandon => reading.end = Some(fragment),
        }
        self.acknowledge(None);
    }

    fn acknowledge(&mut self, gap: Option<u64>) {
        self.reading.limit = self.reading.limit.max(self.reading.possible_limit());
        let RecvState { next, limit, gone: reader_gone, .. } = self.reading;
        self.outgoing.push((Frame::Ack { next, limit, reader_gone, gap }, Bytes::new()));
    }

    fn enqueue(&mut self, fragment: Fragment, body: Bytes, now: Instant) {
        if self.writing.queue.is_empty() {
            self.last_progress = now;
        }
        self.writing.queued_bytes += body.len() + ITEM_OVERHEAD_BYTES;
        self.writing.queue.push_back((fragment, body));
    }

    fn transmit(&mut self, now: Instant) {
        let SendState { queue, acked, next, limit, window, .. } = &mut self.writing;
        // `on_ack` keeps this true whatever the peer sends.
        assert!(
            (*acked..=*acked + queue.len() as u64).contains(next),
            "a sent frame is not queued"
        );
        let sent = (*next - *acked) as usize;
        let mut in_flight: usize = queue.iter().take(sent).map(|(_, body)| body.len()).sum();
        for (fragment, body) in queue.iter().skip(sent) {
            if *next >= *limit || in_flight >= window.bytes {
                break;
            }
            self.outgoing.push((Frame::Data { seq: *next, fragment: *fragment }, body.clone()));
            window.rtt_probe.get_or_insert((*next, now));
            in_flight += body.len();
            *next += 1;
        }
    }
}

impl SendState {
    fn on_ack(&mut self, next: u64, limit: u64, gap: Option<u64>, now: Instant) {
        let count = next.saturating_sub(self.acked).min(self.queue.len() as u64);
        for (_, body) in self.queue.drain(..count as usize) {
            self.queued_bytes -= body.len() + ITEM_OVERHEAD_BYTES;
        }
        self.acked += count;
        self.next = self.next.max(self.acked);
        self.limit = self.limit.max(limit);
        self.window.on_ack(self.acked, now);
        // Go back to the first frame that is missing.
        if gap == Some(self.epoch) {
            self.epoch += 1;
            self.next = self.acked;
            self.window.rtt_probe = None;
        }
    }

    fn discard(&mut self) {
        self.queue.clear();
        self.queued_bytes = 0;
        self.next = self.acked;
    }
}

impl RecvState {
    /// An unfinished message is not counted, since the reader cannot make room by taking it.
    fn possible_limit(&self) -> u64 {
        self.next + (BUFFER_BYTES.saturating_sub(self.ready_bytes) / FRAGMENT_BYTES) as u64
    }

    fn push(&mut self, message: Bytes) {
        self.ready_bytes += message.len() + ITEM_OVERHEAD_BYTES;
        self.ready.push_back(message);
    }
}

#[cfg(test)]
mod tests;
