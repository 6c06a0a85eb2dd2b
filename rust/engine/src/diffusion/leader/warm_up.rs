//! The smallest picture that passes through every rank. It skips the text encoders, since a padded
//! prompt alone would take a CPU minutes.

use std::ops::ControlFlow;

use exo_checkpoint::diffusion::{Cfg, Plan, TransformerConfig};
use exo_types::generation::{GenerationEvent, IMAGE_SIDES, ImageFormat, ImageSize};
use exo_types::runner::RequestId;

use super::running::Running;
use crate::diffusion::courier::Reply;
use crate::diffusion::layout::Layout;
use crate::diffusion::preprocessor::{Job, extent_of};
use crate::executor::diffusion::{Prompts, blank_conditions};

const TEXT_TOKENS: usize = 8;

pub(super) fn job(config: &TransformerConfig, layout: Layout) -> Job {
    let cfg = Cfg { scale: 2.0, rescales: false, negative_prompt: String::new() };
    let plan = Plan {
        size: ImageSize::new(*IMAGE_SIDES.start(), *IMAGE_SIDES.start()),
        steps: 1,
        sigmas: vec![1.0, 0.0],
        sync_steps: 1,
        preview_steps: Vec::new(),
        embedded_guidance: config.guidance_embeds.then_some(1.0),
        cfg: layout.has_halves.then_some(cfg),
        inputs: Vec::new(),
    };
    let sink = |event| {
        if let GenerationEvent::Failed(error) = event {
            tracing::warn!("the warm-up failed: {error}");
        }
        ControlFlow::Continue(())
    };
    Job {
        id: RequestId::MAX,
        extent: extent_of(&plan, vec![TEXT_TOKENS; 1 + usize::from(layout.has_halves)]),
        plan,
        prompts: Prompts::default(),
        seed: 0,
        num_pictures: 1,
        remaining: [0].into(),
        format: ImageFormat::default(),
        compression: None,
        reply: Reply::new(Box::new(sink)),
        recording: None,
    }
}

pub(super) fn start(config: &TransformerConfig, layout: Layout) -> Running {
    let job = job(config, layout);
    let conditions = vec![blank_conditions(config, TEXT_TOKENS); job.extent.text_tokens.len()];
    Running::encoded(job, conditions)
}
