//! Euler's method on one picture's latents, and the passes that it is ready for. It has no tensors.
//!
//! A synchronous step waits for the whole picture. In a patched one (PipeFusion, arXiv 2405.14430),
//! a band of rows is stepped as soon as its prediction returns, and sets out again at once, so the
//! next step begins while later bands are still in this one.

use std::collections::VecDeque;
use std::ops::Range;

use exo_checkpoint::diffusion::{Cfg, Grid, Plan};

use crate::protocol::diffusion::Pass;

pub(super) struct Sampler {
    /// `[tokens, width]`.
    latents: Vec<f32>,
    width: usize,
    sigmas: Vec<f32>,
    cfg: Option<Cfg>,
    steps: u32,
    sync_steps: u32,
    patches: Vec<Range<usize>>,
    /// By prompt, those that wait for the other prompt's. Each prompt's come in order.
    velocities: [VecDeque<Vec<f32>>; 2],
}

/// What a prediction has led to.
#[derive(Debug, Default)]
pub(super) struct Advance {
    /// To be run in this order.
    pub(super) passes: Vec<Pass>,
    /// Set if it ended that step. All the latents are then those after it.
    pub(super) ended_step: Option<u32>,
}

#[derive(Debug, PartialEq, Eq)]
pub(super) struct NotFinite;

impl Sampler {
    /// With one patch, every step is synchronous.
    pub(super) fn new(plan: &Plan, noise: Vec<f32>, num_patches: usize) -> Self {
        let grid = Grid::of(plan.size);
        let (tokens, band) = (grid.tokens(), grid.rows.div_ceil(num_patches) * grid.columns);
        Self {
            width: noise.len() / tokens,
            latents: noise,
            sigmas: plan.sigmas.clone(),
            cfg: plan.cfg.clone(),
            steps: plan.steps,
            sync_steps: if num_patches > 1 { plan.sync_steps } else { plan.steps },
            patches: (0..tokens).step_by(band).map(|at| at..tokens.min(at + band)).collect(),
            velocities: Default::default(),
        }
    }

    pub(super) fn first_passes(&self) -> Vec<Pass> {
        self.passes(0, None).collect()
    }

    pub(super) fn latents(&self) -> &[f32] {
        &self.latents
    }

    /// What the pass starts from, and the width of that.
    pub(super) fn latents_of(&self, pass: &Pass) -> (&[f32], usize) {
        (&self.latents[self.values_of(pass)], self.width)
    }

    fn values_of(&self, pass: &Pass) -> Range<usize> {
        match &pass.tokens {
            Some(tokens) => tokens.start * self.width..tokens.end * self.width,
            None => 0..self.latents.len(),
        }
    }

    /// One for each prompt.
    fn passes(&self, step: u32, tokens: Option<Range<usize>>) -> impl Iterator<Item = Pass> {
        let sigma = self.sigmas[step as usize];
        // Patches read only what the last synchronous step has kept.
        let keeps = self.sync_steps < self.steps && step + 1 >= self.sync_steps;
        let prompts = 0..=usize::from(self.cfg.is_some());
        prompts.map(move |prompt| Pass { step, sigma, prompt, tokens: tokens.clone(), keeps })
    }

    pub(super) fn on_velocity(
        &mut self,
        pass: &Pass,
        velocity: Vec<f32>,
    ) -> Result<Advance, NotFinite> {
        let values = self.values_of(pass);
        assert_eq!(velocity.len(), values.len(), "a velocity has the shape of its latents");
        let Some(velocity) = self.guided(pass.prompt, velocity) else {
            return Ok(Advance::default());
        };
        let next = pass.step + 1;
        let stride = self.sigmas[next as usize] - pass.sigma;
        let latents = &mut self.latents[values.clone()];
        for (latent, velocity) in latents.iter_mut().zip(velocity) {
            *latent += stride * velocity;
        }
        if !latents.iter().all(|latent| latent.is_finite()) {
            return Err(NotFinite);
        }
        let passes = if next == self.steps {
            Vec::new()
        } else if next == self.sync_steps {
            self.patches.iter().flat_map(|patch| self.passes(next, Some(patch.clone()))).collect()
        } else {
            self.passes(next, pass.tokens.clone()).collect()
        };
        Ok(Advance { passes, ended_step: (values.end == self.latents.len()).then_some(pass.step) })
    }

    /// Unset until both prompts' predictions have come.
    fn guided(&mut self, prompt: usize, velocity: Vec<f32>) -> Option<Vec<f32>> {
        let Some(Cfg { scale, rescales, .. }) = self.cfg else { return Some(velocity) };
        self.velocities[prompt].push_back(velocity);
        if self.velocities.iter().any(VecDeque::is_empty) {
            return None;
        }
        let (positive, mut guided) =
            (self.velocities[0].pop_front()?, self.velocities[1].pop_front()?);
        for (token, positive) in guided.chunks_mut(self.width).zip(positive.chunks(self.width)) {
            for (value, positive) in token.iter_mut().zip(positive) {
                *value += scale * (positive - *value);
            }
            let own_length = length(token);
            if rescales && own_length > 0.0 {
                let factor = (length(positive) / own_length) as f32;
                token.iter_mut().for_each(|value| *value *= factor);
            }
        }
        Some(guided)
    }
}

fn length(token: &[f32]) -> f64 {
    token.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}
