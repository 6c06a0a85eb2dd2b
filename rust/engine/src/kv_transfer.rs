//! Rank 0's end of each transfer of a KV cache between linked instances: which chunk of which cache
//! moves next. It handles bytes and no tensors.

use std::collections::{BTreeMap, VecDeque};

use exo_models::CacheSpan;
use exo_types::prefill::{Ask, CHUNKS_IN_FLIGHT, Frame};
use exo_types::runner::{FromRunner, RequestId};

use crate::output::Outbox;
use crate::protocol::{Capacity, Slot, TransferState};

/// A chunk holds up the decoding instance's streams while it is stored, so it is about this small.
const CHUNK_BYTES: u64 = 8 << 20;
/// Bounds the time for which a chunk holds up the steps.
const MAX_CHUNK_TOKENS: usize = 512;
/// A transfer's last chunk also has the recurrent states. It must fit one message of the ring.
const MAX_CHUNK_BYTES: usize = 1000 << 20;

/// Why a transfer ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(crate) enum Closed {
    #[error("the request needs no more of it")]
    NotNeeded,
    #[error("the other instance closed it")]
    ByPeer,
    #[error("the other instance sent {0}")]
    BadFrame(&'static str),
    #[error("the cache does not fit this model")]
    Rejected,
}

/// What the ranks are to do next.
pub(crate) enum KvChunkOp {
    Export { slot: Slot, span: CacheSpan },
    Import { slot: Slot, span: CacheSpan, bytes: Vec<u8> },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Direction {
    Import,
    Export,
}

pub(crate) struct KvTransfer {
    id: RequestId,
    outbox: Outbox,
    state: State,
}

enum State {
    /// An import that the other instance has not heard of. `trace` names that side's trace.
    Unasked {
        trace: Option<String>,
    },
    Importing(Importing),
    Exporting(Exporting),
}

#[derive(Default)]
struct Importing {
    /// The token at which each ends, and its bytes.
    chunks: VecDeque<(usize, Vec<u8>)>,
    partial_chunk: Vec<u8>,
    /// Whether a chunk is going round the ranks.
    is_storing: bool,
}

struct Exporting {
    num_sent: usize,
    /// Chunks that may be sent before one is acknowledged.
    credit: usize,
    is_done: bool,
}

impl KvTransfer {
    /// `trace` names the request's own trace.
    pub(crate) fn importing(id: RequestId, outbox: Outbox, trace: Option<&str>) -> Self {
        let trace = trace.map(|name| format!("{name}-prefill"));
        Self { id, outbox, state: State::Unasked { trace } }
    }

    /// The other instance has the first `num_cached_tokens` already.
    pub(crate) fn exporting(id: RequestId, outbox: Outbox, num_cached_tokens: usize) -> Self {
        let state =
            Exporting { num_sent: num_cached_tokens, credit: CHUNKS_IN_FLIGHT, is_done: false };
        Self { id, outbox, state: State::Exporting(state) }
    }

    fn send(&self, frame: Frame) {
        self.outbox.send(FromRunner::Prefill { id: self.id, frame });
    }

    /// Tells the other instance, if it has heard of this.
    pub(crate) fn close(self) -> Direction {
        if !matches!(self.state, State::Unasked { .. }) {
            self.send(Frame::Closed);
        }
        match self.state {
            State::Unasked { .. } | State::Importing(_) => Direction::Import,
            State::Exporting(_) => Direction::Export,
        }
    }

    fn poll(
        &mut self,
        progress: TransferState<'_>,
        chunk_tokens: usize,
    ) -> Result<Option<KvChunkOp>, Closed> {
        if matches!(self.state, State::Exporting(Exporting { is_done: true, .. })) {
            // The other instance closes it once it has everything.
            return Ok(None);
        }
        let (slot, num_computed, tokens, use_prefix_cache) = match progress {
            TransferState::NotYet => return Ok(None),
            TransferState::Over => return Err(Closed::NotNeeded),
            TransferState::Ready { slot, num_computed, tokens, use_prefix_cache } => {
                (slot, num_computed, tokens, use_prefix_cache)
            }
        };
        match &mut self.state {
            State::Unasked { trace } => {
                let trace = trace.take();
                let tokens = tokens.to_vec();
                self.send(Frame::Ask(Ask { tokens, from: num_computed, use_prefix_cache, trace }));
                self.state = State::Importing(Importing::default());
                Ok(None)
            }
            State::Importing(import) => import.next_chunk(slot, num_computed, tokens.len()),
            State::Exporting(export) => {
                let span = export.next_chunk(num_computed, tokens.len(), chunk_tokens);
                Ok(span.map(|span| KvChunkOp::Export { slot, span }))
            }
        }
    }

    fn on_frame(&mut self, frame: Frame) -> Result<(), Closed> {
        match (&mut self.state, frame) {
            (_, Frame::Closed) => Err(Closed::ByPeer),
            (State::Importing(import), Frame::Part { bytes, end, .. }) => {
                import.on_part(bytes, end)
            }
            (State::Exporting(export), Frame::Taken) if export.credit < CHUNKS_IN_FLIGHT => {
                export.credit += 1;
                Ok(())
            }
            _ => Err(Closed::BadFrame("a frame that has no place in the transfer")),
        }
    }
}

impl Importing {
    /// A chunk's last part has its `end`.
    fn on_part(&mut self, bytes: Vec<u8>, end: Option<usize>) -> Result<(), Closed> {
        if self.partial_chunk.len() + bytes.len() > MAX_CHUNK_BYTES {
            return Err(Closed::BadFrame("too large a chunk"));
        }
        if self.chunks.len() == CHUNKS_IN_FLIGHT {
            return Err(Closed::BadFrame("too many chunks at once"));
        }
        self.partial_chunk.extend(bytes);
        if let Some(end) = end {
            self.chunks.push_back((end, std::mem::take(&mut self.partial_chunk)));
        }
        Ok(())
    }

    fn next_chunk(
        &mut self,
        slot: Slot,
        start: usize,
        total: usize,
    ) -> Result<Option<KvChunkOp>, Closed> {
        if self.is_storing {
            return Ok(None);
        }
        let Some((end, bytes)) = self.chunks.pop_front() else { return Ok(None) };
        if end <= start || end > total.min(start + MAX_CHUNK_TOKENS) {
            return Err(Closed::BadFrame("a chunk out of order"));
        }
        self.is_storing = true;
        let span = CacheSpan::whole(start..end, total);
        Ok(Some(KvChunkOp::Import { slot, span, bytes }))
    }
}

impl Exporting {
    fn next_chunk(
        &mut self,
        num_computed: usize,
        total: usize,
        chunk_tokens: usize,
    ) -> Option<CacheSpan> {
        if self.credit == 0 || num_computed <= self.num_sent {
            return None;
        }
        let tokens = self.num_sent..num_computed.min(self.num_sent + chunk_tokens);
        self.num_sent = tokens.end;
        self.credit -= 1;
        self.is_done = tokens.end == total;
        Some(CacheSpan::whole(tokens, total))
    }
}

pub(crate) struct KvTransfers {
    open: BTreeMap<RequestId, KvTransfer>,
    chunk_tokens: usize,
}

impl KvTransfers {
    pub(crate) fn new(capacities: &[Capacity]) -> Self {
        let costs = capacities.iter().map(|capacity| &capacity.costs);
        let per_token: u64 = costs.map(|it| it.bytes_per_token + it.windowed_bytes_per_token).sum();
        let chunk_tokens = (CHUNK_BYTES / per_token.max(1)) as usize;
        Self { open: BTreeMap::new(), chunk_tokens: chunk_tokens.clamp(1, MAX_CHUNK_TOKENS) }
    }

    pub(crate) fn open(&mut self, transfer: KvTransfer) {
        self.open.insert(transfer.id, transfer);
    }

    /// Unset if the request has no open transfer.
    pub(crate) fn close(&mut self, id: RequestId) -> Option<Direction> {
        self.open.remove(&id).map(KvTransfer::close)
    }

    /// A frame may still arrive for a transfer that has been closed, and is dropped.
    pub(crate) fn on_frame(&mut self, id: RequestId, frame: Frame) -> Result<(), Closed> {
        self.open.get_mut(&id).map_or(Ok(()), |transfer| transfer.on_frame(frame))
    }

    /// The first transfer that has a chunk to move, or that must be closed.
    pub(crate) fn poll<'a>(
        &mut self,
        state_of: impl Fn(RequestId) -> TransferState<'a>,
    ) -> Option<(RequestId, Result<KvChunkOp, Closed>)> {
        self.open.iter_mut().find_map(|(&id, transfer)| {
            let next = transfer.poll(state_of(id), self.chunk_tokens).transpose()?;
            Some((id, next))
        })
    }

    /// Every rank has added its part of a chunk.
    pub(crate) fn send_chunk(&self, id: RequestId, end: usize, chunk: &[u8]) {
        let Some(transfer) = self.open.get(&id) else { return };
        for part in Frame::parts(chunk, end) {
            transfer.send(part);
        }
    }

    /// Every rank has stored its part of a chunk.
    pub(crate) fn acknowledge_chunk(&mut self, id: RequestId) {
        if let Some(transfer) = self.open.get_mut(&id)
            && let State::Importing(import) = &mut transfer.state
        {
            import.is_storing = false;
            transfer.send(Frame::Taken);
        }
    }
}
