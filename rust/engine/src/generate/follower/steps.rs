//! A follower's share of a step.

use std::time::{Duration, Instant};

use super::Follower;
use super::inbox::Computed;
use crate::error::{Error, Result};
use crate::executor::{HiddenStates, ImageFeatures, IncomingStates, StepInput};
use crate::generate::step_message::{send_hidden_states, send_pipeline_plan, send_tensor_plan};
use crate::protocol::{Activations, RingMessage, StepOutput, StepPlan};
use crate::trace::Stopwatch;

/// How long a tensor rank with a step queued waits for the next plan, before it waits for the step.
/// The watchdog times only the latter. Rank 0 sends a plan at once if it runs ahead at all.
const NEXT_PLAN_WAIT: Duration = Duration::from_millis(100);

/// MLX spins a core while it receives. For a step with more rows than this, that would be long, so
/// it begins only when our link says that they have been sent. That delay is small beside the step.
const MAX_ROWS_RECEIVED_EARLY: usize = 32;

/// What a rank of a pipeline passes on.
enum Outcome {
    Hidden(Option<HiddenStates>),
    Sampled(StepOutput),
}

impl Follower {
    /// The ranks compute together, so the plan goes on first. Rank 0 samples.
    pub(super) fn tensor_step(&mut self, plan: &StepPlan, arrived: Instant) -> Result<()> {
        let stopwatch = Stopwatch::start(arrived, plan.traced);
        if !self.ring.is_last() {
            send_tensor_plan(&self.ring, plan)?;
        }
        let input = self.ring.group.map(StepInput::SharedTokens);
        if let Some(hidden) = self.executor.forward(plan, input, &ImageFeatures::default())? {
            if self.executor.is_mlx_backend() {
                hidden.queue()?;
                self.finish_queued_step()?;
                self.queued_step = Some(hidden);
            } else {
                hidden.evaluate()?;
            }
        }
        self.timing = stopwatch.stop();
        Ok(())
    }

    pub(super) fn finish_queued_step(&mut self) -> Result<()> {
        self.queued_step.take().map_or(Ok(()), |hidden| hidden.evaluate())
    }

    /// So that a collective with a frozen rank never spins unwatched.
    pub(super) fn finish_queued_step_if_idle(&mut self) -> Result<()> {
        if self.queued_step.is_some() && !self.inbox.has_work_within(NEXT_PLAN_WAIT)? {
            self.finish_queued_step()?;
        }
        Ok(())
    }

    /// Builds the graph while the rank before computes. The last rank samples.
    pub(super) fn pipeline_step(
        &mut self,
        mut plan: StepPlan,
        activations: Option<Activations>,
    ) -> Result<()> {
        let began = Instant::now();
        let incoming = activations.map(|it| self.incoming_states(it, &plan)).transpose()?;
        let rows = self.skip_void_runs(&mut plan)?;
        let input = match &incoming {
            Some(incoming) if !rows.is_empty() => Some(StepInput::Hidden(incoming.select(&rows)?)),
            _ => None,
        };
        let hidden = self.executor.forward(&plan, input, &ImageFeatures::default())?;
        if !self.ring.is_last() {
            send_pipeline_plan(&self.ring, plan.clone(), hidden.as_ref())?;
        }
        let building = began.elapsed();

        let is_received_early = self.ring.group.is_some()
            && activations.is_some_and(|it| it.shape[0] <= MAX_ROWS_RECEIVED_EARLY);
        let computed = if is_received_early { None } else { Some(self.wait_for_rank_before()?) };
        let packet = computed.as_ref().map(|computed| &computed.packet);
        if let Some(incoming) = incoming {
            incoming.receive(packet.map_or(Ok(&[][..]), |packet| packet.payload())?)?;
        }
        let arrived = packet.filter(|_| self.ring.group.is_none()).map(|packet| packet.arrived);
        let stopwatch = Stopwatch::start(arrived.unwrap_or_else(Instant::now), false);

        let outcome = self.compute(plan, hidden)?;
        self.timing = stopwatch.stop();

        let computed = computed.map_or_else(|| self.wait_for_rank_before(), Ok)?;
        let mut stage_seconds = computed.stage_seconds;
        stage_seconds.push((building + self.timing.duration()).as_secs_f32());
        match outcome {
            Outcome::Sampled(output) => {
                self.ring.send(&RingMessage::Output(StepOutput { stage_seconds, ..output }))
            }
            Outcome::Hidden(hidden) => {
                send_hidden_states(&self.ring, hidden.as_ref(), stage_seconds)
            }
        }
    }

    fn compute(&mut self, plan: StepPlan, hidden: Option<HiddenStates>) -> Result<Outcome> {
        if self.ring.is_last() {
            let pending = self.executor.start_sampling(plan.clone(), hidden)?;
            let output = self.executor.finish(pending)?;
            self.verdicts.record(&plan, &output);
            return Ok(Outcome::Sampled(output));
        }
        if let Some(hidden) = &hidden {
            hidden.evaluate()?;
        }
        Ok(Outcome::Hidden(hidden))
    }

    fn incoming_states(&self, activations: Activations, plan: &StepPlan) -> Result<IncomingStates> {
        let rows: usize = plan.entries.iter().map(|entry| entry.rows()).sum();
        if activations.shape[0] != rows {
            return Err(Error::ring("the activations do not match their plan"));
        }
        match self.ring.group {
            Some(group) => IncomingStates::over_group(activations, group, self.ring.rank - 1),
            None => IncomingStates::over_link(activations),
        }
    }

    /// Takes them out of the plan, and returns the rows that are left.
    fn skip_void_runs(&mut self, plan: &mut StepPlan) -> Result<Vec<u32>> {
        let later_plans = self.inbox.later_plans()?;
        let mut kept_rows = Vec::new();
        let mut end = 0;
        plan.entries.retain(|entry| {
            let rows = end..end + entry.rows() as u32;
            end = rows.end;
            let is_void = if self.ring.is_last() {
                self.verdicts.is_void(entry)
            } else {
                later_plans.iter().any(|later| entry.is_replaced_by(later))
            };
            if !is_void {
                kept_rows.extend(rows);
            }
            !is_void
        });
        Ok(kept_rows)
    }

    /// Rank 0's watchdog times this wait, as part of its own for the step's output.
    fn wait_for_rank_before(&mut self) -> Result<Computed> {
        self.progress.idle();
        let computed = self.inbox.next_computed();
        self.progress.begin_work();
        computed
    }
}
