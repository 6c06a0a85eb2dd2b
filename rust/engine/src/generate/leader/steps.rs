//! Starts steps, and records their output.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use exo_types::trace::Category;

use super::{Attempt, Leader};
use crate::error::Result;
use crate::executor::{ImageFeatures, StepInput};
use crate::generate::step_message::send_tensor_plan;
use crate::protocol::{Entry, RingMessage, StepOutput, StepPlan, StepTiming};
use crate::scheduler::Scheduler;
use crate::trace::{Participant, Stopwatch};

/// How long commands may wait while the only work left is a grammar's mask.
const MASK_POLL_PERIOD: Duration = Duration::from_millis(2);

impl Leader {
    pub(super) fn start_step(&mut self) -> Result<Attempt> {
        if self.first_stage.holds_step() {
            return self.run_first_stage();
        }
        self.find_late_masks();
        let plan = self.scheduler.schedule(Instant::now());
        self.deliver_events();
        self.progress.set_stats(self.scheduler.stats());
        let Some(mut plan) = plan else { return Ok(Attempt::NothingToDo) };
        self.progress.begin_work();
        self.fill_grammar_masks(&mut plan);

        let participants = plan.entries.iter().filter_map(|it| participant(it, &self.scheduler));
        plan.traced = self.tracer.on_step(participants);
        if let Some(drafter) = &mut self.drafter {
            drafter.propose(&mut plan)?;
        }
        self.execute(plan)?;
        Ok(Attempt::Worked)
    }

    /// Masks are computed on other threads, and the other replies do not wait for a costly one.
    fn find_late_masks(&mut self) {
        let replies = self.replies.iter_mut();
        let late = replies.filter_map(|(&id, reply)| reply.awaits_mask().then_some(id));
        self.scheduler.set_awaiting_mask(late.collect());
    }

    pub(super) fn wait_for_mask(&mut self) -> Attempt {
        let Some(id) = self.scheduler.awaiting_mask().first() else { return Attempt::NothingToDo };
        if let Some(reply) = self.replies.get_mut(id) {
            reply.wait_for_mask(MASK_POLL_PERIOD);
        }
        // The grammar has its own deadline, and this is no step for the watchdog to time.
        self.progress.idle();
        Attempt::Worked
    }

    /// A constrained reply never runs ahead, so its grammar has seen every token before this one.
    fn fill_grammar_masks(&mut self, plan: &mut StepPlan) {
        for entry in &mut plan.entries {
            let Some(request) = &mut entry.sample else { continue };
            let id = match self.scheduler.job_in(entry.slot) {
                Some(job) if job.is_constrained => job.id,
                _ => continue,
            };
            let reply = self.replies.get_mut(&id).expect("a constrained job has a reply");
            match reply.allowed_tokens() {
                ControlFlow::Continue(mask) => request.masks.extend(mask),
                ControlFlow::Break(()) => self.finish(id),
            }
        }
    }

    /// Starts this rank's share of the step, and passes it on.
    fn execute(&mut self, plan: StepPlan) -> Result<()> {
        let features = match &mut self.image_encoder {
            Some(encoder) => encoder.features_for(&plan)?,
            None => ImageFeatures::default(),
        };
        if self.ring.as_ref().is_some_and(|ring| !ring.is_tensor_parallel) {
            self.first_stage.build(&mut self.executor, plan, &features)?;
            self.run_first_stage()?;
            return Ok(());
        }
        let is_traced = plan.traced;
        let stopwatch = Stopwatch::start(Instant::now(), is_traced && self.ring.is_some());
        let mut input = None;
        if let Some(ring) = &self.ring {
            send_tensor_plan(ring, &plan)?;
            input = ring.group.map(StepInput::SharedTokens);
        }
        let hidden = self.executor.forward(&plan, input, &features)?;
        self.pending_steps.push_back(self.executor.start_sampling(plan, hidden)?);
        if is_traced {
            self.trace(stopwatch.stop())?;
        }
        Ok(())
    }

    fn run_first_stage(&mut self) -> Result<Attempt> {
        let ring = self.ring.as_ref().expect("a pipeline has a ring");
        let Some((timing, is_traced)) = self.first_stage.run(ring)? else {
            return Ok(Attempt::NothingToDo);
        };
        if is_traced {
            self.trace(timing)?;
        }
        Ok(Attempt::Worked)
    }

    /// Records this rank's part in the latest step, and asks for the others'.
    fn trace(&mut self, timing: StepTiming) -> Result<()> {
        self.tracer.on_own_timing(timing);
        match &self.ring {
            Some(ring) => ring.send(&RingMessage::Timings(Vec::new())),
            None => Ok(()),
        }
    }

    pub(super) fn finish_step(&mut self) -> Result<Attempt> {
        let Some(pending) = self.pending_steps.pop_front() else {
            return Ok(Attempt::NothingToDo);
        };
        let output = self.executor.finish(pending)?;
        self.record_output(output, Instant::now());
        Ok(Attempt::Worked)
    }

    pub(super) fn record_output(&mut self, output: StepOutput, arrived: Instant) {
        self.progress.advance();
        self.tracer.on_output(arrived);
        self.scheduler.record(output, arrived);
        self.deliver_events();
    }
}

fn participant(entry: &Entry, scheduler: &Scheduler) -> Option<Participant> {
    let job = scheduler.job_in(entry.slot)?;
    let is_prompt = entry.position < job.prompt_length;
    let category = if is_prompt { Category::Prefill } else { Category::Decode };
    Some(Participant { id: job.id, category, rows: entry.rows() })
}
