//! Rank 0's end of each transfer between linked instances: which piece of which cache moves next.
//! It handles bytes and no tensors.

use std::collections::{BTreeMap, VecDeque};

use exo_models::CacheSpan;
use exo_types::prefill::{Ask, Frame, PIECES_IN_FLIGHT};
use exo_types::runner::{FromRunner, RequestId};

use crate::memory::Capacity;
use crate::plan::Slot;
use crate::runner::Outbox;
use crate::scheduler::{Scheduler, Standing};

/// A piece holds up the decoder's streams while it is stored, so it is about this small.
const PIECE_BYTES: u64 = 8 << 20;
/// A draft model reads a piece's tokens in one step.
const MAX_PIECE_TOKENS: usize = 512;
/// A transfer's last piece also has the recurrent states. It must fit one message of the ring.
const MAX_PIECE_BYTES: usize = 1000 << 20;

/// The way to the other instance.
pub(crate) struct Tunnel {
    outbox: Outbox,
    side: Side,
}

enum Side {
    Unasked { trace: Option<String> },
    Importing { pieces: VecDeque<(usize, Vec<u8>)>, partial: Vec<u8>, is_storing: bool },
    Exporting { sent: usize, credit: usize, is_done: bool },
}

/// What the ranks are to do next.
pub(crate) struct Move {
    pub(crate) id: RequestId,
    pub(crate) slot: Slot,
    pub(crate) span: CacheSpan,
    /// The span's tokens and their cache, to import. Unset asks for an export.
    pub(crate) incoming: Option<(Vec<u32>, Vec<u8>)>,
}

impl Tunnel {
    /// `trace` names the request's own trace.
    pub(crate) fn importing(outbox: Outbox, trace: Option<&str>) -> Self {
        Self { outbox, side: Side::Unasked { trace: trace.map(|name| format!("{name}-prefill")) } }
    }

    pub(crate) fn exporting(outbox: Outbox, from: usize) -> Self {
        Self {
            outbox,
            side: Side::Exporting { sent: from, credit: PIECES_IN_FLIGHT, is_done: false },
        }
    }

    fn send(&self, id: RequestId, frame: Frame) {
        self.outbox.send(FromRunner::Prefill { id, frame });
    }

    /// Tells the other instance, if it has heard of this.
    pub(crate) fn close(self, id: RequestId) {
        if !matches!(self.side, Side::Unasked { .. }) {
            self.send(id, Frame::Closed);
        }
    }

    /// An error if the transfer cannot go on.
    fn advance(
        &mut self,
        id: RequestId,
        scheduler: &Scheduler,
        most: usize,
    ) -> Result<Option<Move>, ()> {
        let (slot, held, tokens, use_prefix_cache) = match (scheduler.standing(id), &self.side) {
            // The decoder closes it once it has everything.
            (Standing::NotYet, _) | (_, Side::Exporting { is_done: true, .. }) => return Ok(None),
            (Standing::Over, _) => return Err(()),
            (Standing::Ready { slot, held, tokens, use_prefix_cache }, _) => {
                (slot, held, tokens, use_prefix_cache)
            }
        };
        let total = tokens.len();
        match &mut self.side {
            Side::Unasked { trace } => {
                let ask = Ask {
                    tokens: tokens.to_vec(),
                    from: held,
                    use_prefix_cache,
                    trace: trace.take(),
                };
                self.send(id, Frame::Ask(ask));
                self.side = Side::Importing {
                    pieces: VecDeque::new(),
                    partial: Vec::new(),
                    is_storing: false,
                };
                Ok(None)
            }
            Side::Importing { pieces, is_storing: is_storing @ false, .. } => {
                let Some((end, bytes)) = pieces.pop_front() else { return Ok(None) };
                if !(held + 1..=total.min(held + MAX_PIECE_TOKENS)).contains(&end) {
                    return Err(());
                }
                *is_storing = true;
                let incoming = Some((tokens[held..end].to_vec(), bytes));
                Ok(Some(Move { id, slot, span: CacheSpan { tokens: held..end, total }, incoming }))
            }
            Side::Exporting { sent, credit, is_done } if *credit > 0 && held > *sent => {
                let tokens = *sent..held.min(*sent + most);
                (*sent, *credit, *is_done) = (tokens.end, *credit - 1, tokens.end == total);
                Ok(Some(Move { id, slot, span: CacheSpan { tokens, total }, incoming: None }))
            }
            _ => Ok(None),
        }
    }

    /// False if the frame ends the transfer, or has no place in it.
    fn take(&mut self, frame: Frame) -> bool {
        match (&mut self.side, frame) {
            (Side::Importing { pieces, partial, .. }, Frame::Part { bytes, end, .. }) => {
                if partial.len() + bytes.len() > MAX_PIECE_BYTES || pieces.len() == PIECES_IN_FLIGHT
                {
                    return false;
                }
                partial.extend(bytes);
                pieces.extend(end.map(|end| (end, std::mem::take(partial))));
                true
            }
            (Side::Exporting { credit, .. }, Frame::Taken) => {
                *credit += 1;
                *credit <= PIECES_IN_FLIGHT
            }
            _ => false,
        }
    }
}

pub(crate) struct Tunnels {
    open: BTreeMap<RequestId, Tunnel>,
    piece_tokens: usize,
}

impl Tunnels {
    pub(crate) fn new(capacities: &[Capacity]) -> Self {
        let costs = capacities.iter().map(|capacity| &capacity.costs);
        let per_token: u64 = costs.map(|it| it.bytes_per_token + it.windowed_bytes_per_token).sum();
        let piece_tokens = (PIECE_BYTES / per_token.max(1)) as usize;
        Self { open: BTreeMap::new(), piece_tokens: piece_tokens.clamp(1, MAX_PIECE_TOKENS) }
    }

    pub(crate) fn open(&mut self, id: RequestId, tunnel: Tunnel) {
        self.open.insert(id, tunnel);
    }

    /// Returns whether this instance was prefilling for the other, and so has no more to do.
    pub(crate) fn close(&mut self, id: RequestId) -> bool {
        let Some(tunnel) = self.open.remove(&id) else { return false };
        let was_exporting = matches!(tunnel.side, Side::Exporting { .. });
        tunnel.close(id);
        was_exporting
    }

    /// False if the transfer must be closed.
    pub(crate) fn take(&mut self, id: RequestId, frame: Frame) -> bool {
        self.open.get_mut(&id).is_none_or(|tunnel| tunnel.take(frame))
    }

    /// The next move, or a transfer that must be closed.
    pub(crate) fn next(&mut self, scheduler: &Scheduler) -> Option<Result<Move, RequestId>> {
        self.open.iter_mut().find_map(|(&id, tunnel)| {
            tunnel.advance(id, scheduler, self.piece_tokens).map_err(|()| id).transpose()
        })
    }

    /// Every rank has added its part of a piece.
    pub(crate) fn exported(&self, id: RequestId, end: usize, piece: &[u8]) {
        if let Some(tunnel) = self.open.get(&id) {
            Frame::parts(piece, end).for_each(|part| tunnel.send(id, part));
        }
    }

    /// Every rank has stored its part of a piece.
    pub(crate) fn imported(&mut self, id: RequestId) {
        let Some(tunnel) = self.open.get_mut(&id) else { return };
        if let Side::Importing { is_storing, .. } = &mut tunnel.side {
            *is_storing = false;
            tunnel.send(id, Frame::Taken);
        }
    }
}
