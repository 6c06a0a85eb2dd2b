//! Starts steps, and records their output.

use std::ops::ControlFlow;
use std::time::{Duration, Instant};

use exo_types::trace::Category;

use super::{Attempt, Leader};
use crate::error::Result;
use crate::executor::ImageFeatures;
use crate::generate::step_message::send_step;
use crate::protocol::{Entry, RingMessage, StepOutput, StepPlan, StepTiming};
use crate::scheduler::Scheduler;
use crate::trace::{Participant, Stopwatch};

/// How long commands may wait while the only work left is a grammar's mask.
const MASK_POLL_PERIOD: Duration = Duration::from_millis(2);

impl Leader {
    pub(super) fn start_step(&mut self) -> Result<Attempt> {
        self.find_late_masks();
        let plan = self.scheduler.schedule(Instant::now());
        self.deliver_events();
        self.progress.set_stats(self.scheduler.stats());
        let Some(mut plan) = plan else { return Ok(Attempt::NothingToDo) };
        self.progress.begin_work();
        self.fill_grammar_masks(&mut plan);

        let participants = plan.entries.iter().filter_map(|it| participant(it, &self.scheduler));
        let is_traced = self.tracer.on_step(participants);
        plan.traced = is_traced;
        let timing = self.execute(plan)?;
        if is_traced {
            self.tracer.on_own_timing(timing);
            if let Some(ring) = &self.ring {
                ring.send(&RingMessage::Timings(Vec::new()))?;
            }
        }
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

    /// Runs this rank's share of the step, and passes it on.
    fn execute(&mut self, mut plan: StepPlan) -> Result<StepTiming> {
        let tensor_ring = self.ring.as_ref().filter(|ring| ring.is_tensor_parallel);
        let pipeline_ring = self.ring.as_ref().filter(|ring| !ring.is_tensor_parallel);
        let stopwatch = Stopwatch::start(Instant::now(), plan.traced && tensor_ring.is_some());
        if let Some(drafter) = &mut self.drafter {
            drafter.propose(&mut plan)?;
        }
        if let Some(ring) = tensor_ring {
            send_step(ring, plan.clone(), None)?;
        }
        let features = match &mut self.image_encoder {
            Some(encoder) => encoder.features_for(&plan)?,
            None => ImageFeatures::default(),
        };
        let hidden = self.executor.forward(&plan, None, &features)?;

        let Some(ring) = pipeline_ring else {
            self.pending_outputs.push_back(self.executor.start_sampling(plan, hidden)?);
            return Ok(stopwatch.stop());
        };
        if let Some(hidden) = &hidden {
            hidden.evaluate()?;
        }
        let timing = stopwatch.stop();
        send_step(ring, plan, hidden.as_ref())?;
        Ok(timing)
    }

    pub(super) fn finish_step(&mut self) -> Result<Attempt> {
        let Some(pending) = self.pending_outputs.pop_front() else {
            return Ok(Attempt::NothingToDo);
        };
        let output = pending.wait()?;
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
