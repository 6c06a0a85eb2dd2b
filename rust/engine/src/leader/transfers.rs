//! Takes pieces of caches out of the ranks and into them, between steps.

use exo_models::CacheSpan;
use exo_types::prefill::Frame;
use exo_types::runner::RequestId;

use super::Leader;
use crate::Result;
use crate::linked::Move;
use crate::ring::Message;

impl Leader {
    /// Returns whether there was anything to do.
    pub(super) fn transfer(&mut self) -> Result<bool> {
        match self.tunnels.next(&self.scheduler) {
            None => return Ok(false),
            Some(Err(id)) => self.close_tunnel(id),
            Some(Ok(next)) => self.carry_out(next)?,
        }
        Ok(true)
    }

    pub(super) fn take_frame(&mut self, id: RequestId, frame: Frame) {
        if !self.tunnels.take(id, frame) {
            self.close_tunnel(id);
        }
    }

    fn close_tunnel(&mut self, id: RequestId) {
        match self.tunnels.close(id) {
            true => self.end(id),
            false => self.scheduler.stop_importing(id),
        }
    }

    fn carry_out(&mut self, Move { id, slot, span, incoming }: Move) -> Result<()> {
        self.pulse.expect();
        let mut own = Vec::new();
        let Some((tokens, bytes)) = incoming else {
            self.stage.export(slot, &span, &mut own)?;
            self.circling.push_back((id, own));
            if span.tokens.end == span.total {
                // Its cache is freed by a later plan, which no rank sees before this export.
                self.scheduler.finish(id);
            }
            match &self.ring {
                Some(ring) => ring.send(&Message::Export { slot, span })?,
                None => self.exported(&span, &[]),
            }
            return Ok(());
        };
        let fits = self.stage.import(slot, &span, &bytes)?;
        if let Some(drafter) = &mut self.drafter {
            drafter.catch_up(slot, span.tokens.start, tokens)?;
        }
        self.circling.push_back((id, own));
        match &self.ring {
            Some(ring) => ring.send_with(&Message::Import { slot, span, fits }, &bytes)?,
            None => self.imported(&span, fits),
        }
        Ok(())
    }

    /// `others` has the other ranks' parts of the oldest piece that was going round.
    pub(super) fn exported(&mut self, span: &CacheSpan, others: &[u8]) {
        self.pulse.progress();
        let Some((id, mut piece)) = self.circling.pop_front() else { return };
        piece.extend_from_slice(others);
        self.tunnels.exported(id, span.tokens.end, &piece);
    }

    pub(super) fn imported(&mut self, span: &CacheSpan, fits: bool) {
        self.pulse.progress();
        let Some((id, _)) = self.circling.pop_front() else { return };
        if !fits {
            return self.close_tunnel(id);
        }
        self.tracer.imported(id, span.tokens.len());
        self.tunnels.imported(id);
        self.scheduler.imported(id, span.tokens.end);
        self.notify();
    }
}
