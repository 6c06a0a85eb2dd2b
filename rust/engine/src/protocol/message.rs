//! What ranks say to each other. Every message goes to the next rank, and the last rank's to 0.

use std::time::Duration;

use exo_models::CacheSpan;
use serde::{Deserialize, Serialize};

use super::capacity::Capacity;
use super::disk::DiskMessage;
use super::plan::{Slot, StepOutput, StepPlan};

#[derive(Serialize, Deserialize)]
pub(crate) enum RingMessage {
    /// Goes round once, and each rank adds its own when it has loaded.
    Capacities(Vec<Capacity>),
    /// The warm-up is over.
    Ready,
    /// In a pipeline it goes ahead of the `activations`, which a plan without entries lacks.
    Step {
        plan: StepPlan,
        activations: Option<Activations>,
    },
    /// Follows each `Step` of a pipeline. The payload is the activations, unless MLX carries them.
    Computed {
        /// [`StepOutput::stage_seconds`], for the ranks so far.
        stage_seconds: Vec<f32>,
    },
    Output(StepOutput),
    /// Goes round once, and each rank adds its part of a cache to the payload.
    Export {
        slot: Slot,
        span: CacheSpan,
    },
    /// Goes round once, and each rank takes its part of a cache from the payload.
    Import {
        slot: Slot,
        span: CacheSpan,
        /// Whether every rank so far found its part.
        fits: bool,
    },
    /// Goes round once after a traced step, and each rank adds how it spent it.
    Timings(Vec<StepTiming>),
    /// From a follower whose budget has changed, on to rank 0.
    Resize {
        rank: usize,
        capacity: Capacity,
    },
    /// The answer, as far as that rank. The plans before it have freed what no longer fits.
    Resized {
        rank: usize,
    },
    Disk(DiskMessage),
}

/// Describes the hidden states that a rank will send.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Activations {
    /// `[rows, width]`.
    pub(crate) shape: [usize; 2],
    /// MLX's number for the type.
    pub(crate) dtype: u32,
}

/// One rank's part in one step, in microseconds on its own clock.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct StepTiming {
    pub(crate) arrived: i64,
    pub(crate) began: i64,
    pub(crate) done: i64,
    /// The part of that which it spent computing, where it may also have waited for the others.
    pub(crate) busy: Option<i64>,
}

impl StepTiming {
    pub(crate) fn duration(&self) -> Duration {
        Duration::from_micros(self.done.abs_diff(self.began))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    /// A change that fails this needs a new protocol version, or mixed clusters fail every split.
    #[test]
    fn the_names_on_the_wire_are_those_of_the_protocol_version() {
        assert_eq!(exo_net::PROTOCOL_VERSION, 4);
        let params = json!({
            "temperature": 0.5, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0,
            "repetition_window": 20, "presence_penalty": 0.0, "frequency_penalty": 0.0, "seed": 1,
            "logit_bias": [[3, 2.0]], "min_tokens": 0, "early_bans": [], "top_logprobs": 2,
        });
        let first = json!({
            "slot": 2, "position": 3, "input": {"Known": [7, 8]}, "settled": 4,
            "start": {"params": params, "prompt_length": 4, "history": [7]},
            "sample": {"num_draft_tokens": 1, "num_head_drafts": 1},
        });
        let second =
            json!({"slot": 4, "position": 9, "input": "Pending", "settled": 10, "sample": null});
        let plan = json!({
            "changes": [{"Fork": {"from": 1, "to": 2, "tokens": 3}}, {"Free": 1}],
            "entries": [first, second],
            "traced": false,
        });
        let costs = json!({
            "bytes_per_token": 1, "windowed_bytes_per_token": 2, "window": 3, "fixed_bytes": 4,
            "block": 5, "rewind": 6, "max_unsettled": 7,
        });
        let capacity = json!({
            "costs": costs, "bytes": 7, "prefill_chunk": 8, "min_prefill_chunk": 8,
            "compiles_shapes": false, "model_context": 9, "has_draft_head": true,
        });
        let samples = json!([{"token": 8, "logprobs": [[8, -0.5]]}]);
        let entries = json!([{"slot": 2, "samples": samples, "head_drafts": [5]}]);
        let span = json!({"tokens": {"start": 0, "end": 8}, "total": 9});
        for message in [
            json!("Ready"),
            json!({"Capacities": [capacity]}),
            json!({"Step": {"plan": plan, "activations": {"shape": [3, 64], "dtype": 10}}}),
            json!({"Computed": {"stage_seconds": [0.5]}}),
            json!({"Output": {"entries": entries, "stage_seconds": [0.5], "head_seconds": 0.25}}),
            json!({"Export": {"slot": 1, "span": span}}),
            json!({"Import": {"slot": 1, "span": span, "fits": true}}),
            json!({"Timings": [{"arrived": 1, "began": 2, "done": 3, "busy": 1}]}),
            json!({"Resized": {"rank": 1}}),
        ] {
            let read: RingMessage = serde_json::from_value(message.clone()).unwrap();
            let written: Value = serde_json::to_value(read).unwrap();
            assert_eq!(written, message);
        }
    }
}
