//! Rank 0's share of a pipeline's steps.
//!
//! A step whose tokens the last rank is still sampling is built at once, and held until they come.
//! The other ranks get its plan only then, with the tokens in it.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use crate::error::Result;
use crate::executor::{Executor, HiddenStates, ImageFeatures, LateTokens, StepInput};
use crate::generate::step_message::{send_hidden_states, send_pipeline_plan};
use crate::protocol::{InputTokens, Slot, StepOutput, StepPlan, StepTiming};
use crate::ring::Ring;
use crate::trace::Stopwatch;

#[derive(Default)]
pub(super) struct FirstStage {
    /// The slots of each step that has gone to the other ranks, oldest first.
    in_ring: VecDeque<Vec<Slot>>,
    built: Option<BuiltStep>,
}

struct BuiltStep {
    plan: StepPlan,
    late_tokens: Option<LateTokens>,
    hidden: Option<HiddenStates>,
    building: Duration,
}

impl FirstStage {
    /// While it does, nothing may read or change the caches, which hold that step's graph.
    pub(super) fn holds_step(&self) -> bool {
        self.built.is_some()
    }

    pub(super) fn build(
        &mut self,
        executor: &mut Executor,
        plan: StepPlan,
        features: &ImageFeatures,
    ) -> Result<()> {
        assert!(!self.holds_step(), "a step runs before the next is built");
        let mut pending = plan.entries.iter().filter(|it| it.input == InputTokens::Pending);
        assert!(pending.all(|it| is_in(&self.in_ring, it.slot)), "a pending token is on its way");
        let began = Instant::now();
        let late_tokens = plan.has_pending_tokens().then(|| LateTokens::of(&plan)).transpose()?;
        let input = late_tokens.as_ref().map(StepInput::LateTokens);
        let hidden = executor.forward(&plan, input, features)?;
        self.built = Some(BuiltStep { plan, late_tokens, hidden, building: began.elapsed() });
        Ok(())
    }

    /// Computes the step that was built and passes it on, unless it still lacks a token. Returns
    /// its timing, and whether it is traced.
    pub(super) fn run(&mut self, ring: &Ring) -> Result<Option<(StepTiming, bool)>> {
        let Some(step) = self.built.take_if(|step| !step.plan.has_pending_tokens()) else {
            return Ok(None);
        };
        let BuiltStep { plan, late_tokens, hidden, building } = step;
        let stopwatch = Stopwatch::start(Instant::now(), false);
        if let Some(tokens) = late_tokens {
            tokens.fill(&plan);
        }
        self.in_ring.push_back(plan.entries.iter().map(|entry| entry.slot).collect());
        let is_traced = plan.traced;
        send_pipeline_plan(ring, plan, hidden.as_ref())?;
        if let Some(hidden) = &hidden {
            hidden.evaluate()?;
        }
        let timing = stopwatch.stop();
        let seconds = (building + timing.duration()).as_secs_f32();
        send_hidden_states(ring, hidden.as_ref(), vec![seconds])?;
        Ok(Some((timing, is_traced)))
    }

    /// Gives the step that is held the tokens that it waits for.
    pub(super) fn on_output(&mut self, output: &StepOutput) {
        self.in_ring.pop_front();
        let Some(step) = &mut self.built else { return };
        for entry in &mut step.plan.entries {
            if entry.input == InputTokens::Pending && !is_in(&self.in_ring, entry.slot) {
                let before = output.entries.iter().find(|before| before.slot == entry.slot);
                // Logits that are not finite give no token. The scheduler then drops this cache.
                let sample = before.and_then(|before| before.samples.last());
                entry.input = InputTokens::Known(vec![sample.map_or(0, |sample| sample.token)]);
            }
        }
    }
}

fn is_in(steps: &VecDeque<Vec<Slot>>, slot: Slot) -> bool {
    steps.iter().any(|slots| slots.contains(&slot))
}
