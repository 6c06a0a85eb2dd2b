//! Starts steps, and records their output.

use std::time::Instant;

use exo_types::trace::Category;

use super::planning::Planned;
use super::{Attempt, Leader};
use crate::error::Result;
use crate::executor::{ImageFeatures, StepInput};
use crate::generate::step_message::send_tensor_plan;
use crate::protocol::{Entry, RingMessage, StepOutput, StepPlan, StepTiming};
use crate::scheduler::Scheduler;
use crate::trace::{Participant, Stopwatch};

impl Leader {
    pub(super) fn start_step(&mut self) -> Result<Attempt> {
        if self.first_stage.holds_step() {
            return self.run_first_stage();
        }
        let mut plan = match self.plan_step()? {
            Planned::Step(plan) => plan,
            Planned::Drafted => return Ok(Attempt::Worked),
            Planned::Nothing => return Ok(Attempt::NothingToDo),
        };
        self.progress.begin_work();

        let participants = plan.entries.iter().filter_map(|it| participant(it, &self.scheduler));
        plan.traced = self.tracer.on_step(participants);
        self.execute(plan)?;
        Ok(Attempt::Worked)
    }

    /// Starts this rank's share of the step, and passes it on.
    fn execute(&mut self, mut plan: StepPlan) -> Result<()> {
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
        if let Some(hidden) = &hidden
            && !self.scheduler.missing_masks(&plan).is_empty()
        {
            hidden.queue()?;
            self.add_missing_masks(&mut plan)?;
        }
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
