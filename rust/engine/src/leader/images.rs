//! Runs the vision tower between steps.

use std::time::Instant;

use super::Leader;
use crate::Result;

impl Leader {
    /// Does a slice of the tower's work. Returns whether there was any.
    pub(super) fn look(&mut self) -> Result<bool> {
        let Some(sight) = &mut self.sight else { return Ok(false) };
        let wanted = self.scheduler.wanted_view();
        sight.tidy(wanted.is_some(), |slot| self.scheduler.request_in(slot).is_some());
        let Some((slot, mark)) = wanted else { return Ok(false) };
        self.pulse.expect();
        let began = Instant::now();
        if sight.work(slot, mark, self.scheduler.picture(mark))? {
            self.scheduler.saw(mark);
        }
        self.pulse.progress();
        if let Some(id) = self.scheduler.request_in(slot) {
            self.tracer.looked(id, began);
        }
        Ok(true)
    }
}
