//! One rank's blocks of the transformer, and what they hold for the picture that is open.

use exo_checkpoint::diffusion::Pipeline;
use exo_models::diffusion::{Conditioning, KeptKv, Positions, States, StepInputs, Transformer};
use exo_models::{Backend, CacheCosts, ModelInfo, ffi};
use mlx_rs::{Array, transforms};

use super::arrays::{Arrays, value_bytes};
use crate::error::{Error, Result};
use crate::executor::load::LoadSpec;
use crate::executor::memory::budget_after_load;
use crate::protocol::diffusion::{Pass, PictureSpec, Room};

pub(crate) struct Stage {
    transformer: Transformer,
    has_pooled_vector: bool,
    /// Our kernels run on the thread that evaluates them.
    can_queue: bool,
    guidance: Option<f32>,
    /// Empty unless a picture is open.
    prompts: Vec<Prompt>,
}

struct Prompt {
    positions: Positions,
    kept: KeptKv,
    /// With the inputs' latents. Set on the first stage of the prompt's pipeline.
    conditions: Option<(Conditioning, Vec<Array>)>,
}

impl Stage {
    /// `other_bytes` are the weights that the rank has loaded already.
    pub(crate) fn load(
        spec: &LoadSpec<'_>,
        pipeline: &Pipeline,
        other_bytes: u64,
    ) -> Result<(Self, Room, ModelInfo)> {
        let (family, config) = (pipeline.config.family, &pipeline.config.transformer);
        let blocks = spec.shard.layers.clone().unwrap_or(0..config.num_blocks());
        let transformer = Transformer::load(pipeline, blocks.clone(), spec.backend)?;
        let (weight_bytes, dtype) = (other_bytes + transformer.weight_bytes(), transformer.dtype());
        let room = Room {
            blocks,
            budget: budget_after_load(spec, weight_bytes),
            weight_bytes,
            value_bytes: value_bytes(dtype) as u64,
        };
        let info = ModelInfo {
            architecture: family.name.into(),
            layers: config.num_blocks(),
            hidden_size: config.hidden_size,
            vocab_size: 0,
            context_length: family.prompt.typical_tokens(),
            expert_sparsity: None,
            weight_bytes,
            cache: CacheCosts::default(),
            dtype,
            embeds: None,
            is_encoder: false,
            hashes_tokens: false,
        };
        let stage = Self {
            transformer,
            has_pooled_vector: config.pooled_width.is_some(),
            can_queue: matches!(spec.backend, Backend::Mlx { .. }),
            guidance: None,
            prompts: Vec::new(),
        };
        Ok((stage, room, info))
    }

    pub(crate) fn open(&mut self, picture: &PictureSpec) -> Result<()> {
        self.close();
        self.guidance = picture.embedded_guidance;
        for geometry in picture.extent.geometries() {
            let positions = self.transformer.positions(&geometry)?;
            self.prompts.push(Prompt { positions, kept: KeptKv::default(), conditions: None });
        }
        Ok(())
    }

    /// `conditions` are as [`super::Ends::encode`] gives them.
    pub(crate) fn condition(&mut self, prompt: usize, conditions: Arrays) -> Result<()> {
        let mut arrays = conditions.0.into_iter();
        let text = arrays.next().ok_or_else(|| Error::ring("a prompt came without its states"))?;
        let pooled = if self.has_pooled_vector { arrays.next() } else { None };
        let conditions = (Conditioning { text, pooled }, arrays.collect());
        self.prompts.get_mut(prompt).ok_or_else(not_open)?.conditions = Some(conditions);
        Ok(())
    }

    pub(crate) fn close(&mut self) {
        self.prompts.clear();
    }

    pub(crate) fn embed(&self, pass: &Pass, latents: &Arrays) -> Result<Arrays> {
        let prompt = self.prompts.get(pass.prompt).ok_or_else(not_open)?;
        let (conditioning, input_latents) = prompt.conditions.as_ref().ok_or_else(not_open)?;
        let [latents] = &latents.0[..] else { return Err(Error::ring("a pass lacks its latents")) };
        let (sigma, guidance) = (pass.sigma, self.guidance);
        let inputs = StepInputs { latents, input_latents, conditioning, sigma, guidance };
        let states = self.transformer.embed(inputs, &prompt.positions, &pass.patch())?;
        ffi::evaluate(&states.arrays)?;
        Ok(Arrays(states.arrays))
    }

    /// If it `runs_ahead`, it waits only for the block before, so that a GPU has work while the
    /// next graph is built. Two blocks' scratch is then alive at once.
    pub(crate) fn block(
        &mut self,
        index: usize,
        pass: &Pass,
        states: Arrays,
        runs_ahead: bool,
    ) -> Result<Arrays> {
        let Prompt { positions, kept, .. } =
            self.prompts.get_mut(pass.prompt).ok_or_else(not_open)?;
        let earlier = (runs_ahead && self.can_queue).then(|| states.clone());
        let (states, kept) = (States { arrays: states.0 }, pass.keeps.then_some(kept));
        let states = self.transformer.block(index, states, positions, &pass.patch(), kept)?;
        match earlier {
            Some(earlier) => {
                transforms::async_eval(&states.arrays)?;
                earlier.evaluate()?;
            }
            None => ffi::evaluate(&states.arrays)?,
        }
        Ok(Arrays(states.arrays))
    }

    /// The velocity, which is not evaluated.
    pub(crate) fn project(&self, states: Arrays) -> Result<Arrays> {
        Ok(Arrays(vec![self.transformer.project(States { arrays: states.0 })?]))
    }
}

fn not_open() -> Error {
    Error::ring("a pass came for a prompt that is not open")
}
