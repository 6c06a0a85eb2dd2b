//! Takes chunks of caches out of the ranks and into them, between steps.

use exo_models::CacheSpan;
use exo_types::prefill::Frame;
use exo_types::runner::RequestId;

use super::{Attempt, Leader};
use crate::error::Result;
use crate::executor::Import;
use crate::kv_transfer::{Closed, Direction, KvChunkOp};
use crate::protocol::{RingMessage, Slot};

impl Leader {
    pub(super) fn transfer_kv(&mut self) -> Result<Attempt> {
        let Some((id, next)) = self.transfers.poll(|id| self.scheduler.transfer_state(id)) else {
            return Ok(Attempt::NothingToDo);
        };
        match next {
            Ok(KvChunkOp::Export { slot, span }) => self.export_chunk(id, slot, span)?,
            Ok(KvChunkOp::Import { slot, span, bytes }) => {
                self.import_chunk(id, slot, span, &bytes)?;
            }
            Err(reason) => self.close_transfer(id, reason),
        }
        Ok(Attempt::Worked)
    }

    pub(super) fn on_kv_frame(&mut self, id: RequestId, frame: Frame) {
        if let Err(reason) = self.transfers.on_frame(id, frame) {
            self.close_transfer(id, reason);
        }
    }

    fn close_transfer(&mut self, id: RequestId, reason: Closed) {
        if matches!(reason, Closed::BadFrame(_) | Closed::Rejected) {
            tracing::warn!("a transfer of a KV cache ended: {reason}");
        }
        match self.transfers.close(id) {
            Some(Direction::Export) => self.finish(id),
            Some(Direction::Import) => self.scheduler.stop_importing(id),
            None => {}
        }
    }

    fn export_chunk(&mut self, id: RequestId, slot: Slot, span: CacheSpan) -> Result<()> {
        self.progress.begin_work();
        let mut own_part = Vec::new();
        self.executor.export_kv(slot, &span, &mut own_part)?;
        self.chunks_in_ring.push_back((id, own_part));
        if span.tokens.end == span.total {
            // Its cache is freed by a later plan, which no rank sees before this export.
            self.scheduler.finish(id);
        }
        match &self.ring {
            Some(ring) => ring.send(&RingMessage::Export { slot, span })?,
            None => self.on_exported(&span, &[]),
        }
        Ok(())
    }

    fn import_chunk(
        &mut self,
        id: RequestId,
        slot: Slot,
        span: CacheSpan,
        bytes: &[u8],
    ) -> Result<()> {
        self.progress.begin_work();
        let fits = self.executor.import_kv(slot, &span, bytes)? == Import::Stored;
        self.chunks_in_ring.push_back((id, Vec::new()));
        match &self.ring {
            Some(ring) => {
                ring.send_with_payload(&RingMessage::Import { slot, span, fits }, bytes)?
            }
            None => self.on_imported(&span, fits),
        }
        Ok(())
    }

    /// The oldest chunk in the ring is back, with the other ranks' parts.
    pub(super) fn on_exported(&mut self, span: &CacheSpan, other_parts: &[u8]) {
        self.progress.advance();
        let (id, mut chunk) = self.chunks_in_ring.pop_front().expect("rank 0 sent the chunk");
        chunk.extend_from_slice(other_parts);
        self.transfers.send_chunk(id, span.tokens.end, &chunk);
    }

    /// The oldest chunk in the ring is back. It `fits` if every rank stored its part.
    pub(super) fn on_imported(&mut self, span: &CacheSpan, fits: bool) {
        self.progress.advance();
        let (id, _) = self.chunks_in_ring.pop_front().expect("rank 0 sent the chunk");
        if !fits {
            return self.close_transfer(id, Closed::Rejected);
        }
        self.tracer.on_imported(id, span.tokens.len());
        self.transfers.acknowledge_chunk(id);
        self.scheduler.record_import(id, span.tokens.end);
        self.deliver_events();
    }
}
