//! Gets the next plan from the scheduler, and does for it what it cannot: masks and drafting.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use exo_text::TokenSet;
use exo_types::runner::RequestId;

use super::{Attempt, Leader};
use crate::error::Result;
use crate::generate::reply_stream::{MaskState, ReplyStream};
use crate::protocol::StepPlan;
use crate::scheduler::{Grammars, Work};

/// How long commands may wait while the only work left is a grammar's mask.
const MASK_POLL_PERIOD: Duration = Duration::from_millis(2);
/// How long a step that was queued ahead waits for its masks. The device is busy for some of it.
const QUEUED_MASK_PATIENCE: Duration = Duration::from_millis(100);
/// The same with no other request to hold up. Giving up may cost the reply its whole prefill.
const LONE_MASK_PATIENCE: Duration = Duration::from_secs(1);

pub(super) enum Planned {
    Step(StepPlan),
    /// The draft model has run. A verdict may have come meanwhile, so messages are read first.
    Drafted,
    Nothing,
}

impl Leader {
    pub(super) fn plan_step(&mut self) -> Result<Planned> {
        self.find_late_masks();
        let planned = match self.scheduler.schedule(Instant::now(), &mut self.replies) {
            Some(Work::Step(plan)) => Planned::Step(plan),
            Some(Work::Draft(plans)) => {
                self.run_draft_model(plans)?;
                Planned::Drafted
            }
            None => Planned::Nothing,
        };
        self.deliver_events();
        self.progress.set_stats(self.scheduler.stats());
        Ok(planned)
    }

    fn run_draft_model(&mut self, plans: Vec<StepPlan>) -> Result<()> {
        let drafter = self.drafter.as_mut().expect("the limits say whether there is one");
        self.progress.begin_work();
        let began = Instant::now();
        let outputs = drafter.run(plans)?;
        self.scheduler.record_drafts(outputs, began.elapsed());
        Ok(())
    }

    /// Masks are computed on other threads, and the other replies do not wait for a costly one.
    fn find_late_masks(&mut self) {
        let (mut late, mut failed) = (Vec::new(), Vec::new());
        for (&id, reply) in &mut self.replies {
            match reply.mask_state() {
                ControlFlow::Continue(MaskState::Ready) => {}
                ControlFlow::Continue(MaskState::Late) => late.push(id),
                ControlFlow::Break(()) => failed.push(id),
            }
        }
        failed.into_iter().for_each(|id| self.finish(id));
        self.scheduler.set_awaiting_mask(late);
    }

    /// For a plan whose forward pass has been queued. Its masks follow from the tokens before it.
    pub(super) fn add_missing_masks(&mut self, plan: &mut StepPlan) -> Result<()> {
        while self.finish_step()? == Attempt::Worked {}
        let is_alone = self.replies.len() == 1;
        let patience = if is_alone { LONE_MASK_PATIENCE } else { QUEUED_MASK_PATIENCE };
        let deadline = Instant::now() + patience;
        for id in self.scheduler.missing_masks(plan) {
            if let Some(grammar) = self.replies.get_mut(&id).and_then(ReplyStream::grammar_mut)
                && !grammar.is_ready()
            {
                grammar.wait(deadline.saturating_duration_since(Instant::now()));
            }
        }
        self.scheduler.add_missing_masks(plan, &mut self.replies);
        Ok(())
    }

    pub(super) fn wait_for_mask(&mut self) -> Attempt {
        let Some(id) = self.scheduler.awaiting_mask().first() else { return Attempt::NothingToDo };
        if let Some(grammar) = self.replies.get_mut(id).and_then(ReplyStream::grammar_mut) {
            grammar.wait(MASK_POLL_PERIOD);
        }
        // The grammar has its own deadline, and this is no step for the watchdog to time.
        self.progress.idle();
        Attempt::Worked
    }
}

impl Grammars for HashMap<RequestId, ReplyStream> {
    fn mask_after(&mut self, id: RequestId, drafts: &[u32]) -> Option<(&TokenSet, Option<u32>)> {
        let mask = self.get_mut(&id)?.grammar_mut()?.mask_after(drafts, exo_text::MASK_GRACE)?;
        Some((&mask.allowed, mask.forced))
    }

    fn is_quick(&self, id: RequestId) -> bool {
        self.get(&id).is_some_and(ReplyStream::has_quick_masks)
    }
}
