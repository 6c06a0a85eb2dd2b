//! The frequencies of rotary position embeddings, under each kind of scaling.

use std::cell::RefCell;
use std::f64::consts::TAU;
use std::rc::Rc;

use exo_checkpoint::{RopeConfig, RopeScaling, YarnScaling};

use crate::error::{Error, Result};
use crate::ops::Rope;

#[derive(Default)]
pub(super) struct RopeCache(RefCell<Vec<(RopeConfig, Rc<Rope>)>>);

impl RopeCache {
    pub(super) fn get(&self, config: RopeConfig) -> Result<Rc<Rope>> {
        let mut ropes = self.0.borrow_mut();
        if let Some((_, rope)) = ropes.iter().find(|(known, _)| *known == config) {
            return Ok(Rc::clone(rope));
        }
        let RopeConfig { interleaved, theta, scaling, mrope_section, .. } = config;
        let base = (scaling == RopeScaling::None).then_some(theta as f32);
        let attention_factor = match scaling {
            RopeScaling::Yarn(yarn) => yarn.attention_factor as f32,
            RopeScaling::LongRope(long) => long.attention_factor as f32,
            _ => 1.0,
        };
        let rope = Rope::new(freqs(&config)?, base, interleaved, attention_factor, mrope_section);
        let rope = Rc::new(rope);
        ropes.push((config, Rc::clone(&rope)));
        Ok(rope)
    }
}

/// For each pair, the tokens over which it turns by one radian: MLX's `freqs`, and one over the
/// `inv_freq` of transformers.
pub(super) fn freqs(config: &RopeConfig) -> Result<Vec<f32>> {
    let dims = config.dims as f64;
    let mut freqs = Vec::new();
    for pair in 0..config.dims / 2 {
        let freq = config.theta.powf(2.0 * pair as f64 / dims);
        let scaled = match config.scaling {
            RopeScaling::None => freq,
            RopeScaling::Linear { factor } => freq * factor,
            RopeScaling::LongRope(long) => freq * f64::from(long.factors[pair]),
            // The slow pairs do not rotate.
            RopeScaling::Proportional { factor, partial_rotary_factor } => {
                let rotating = (partial_rotary_factor * dims / 2.0) as usize;
                if pair < rotating { freq * factor } else { f64::INFINITY }
            }
            // Pairs that turn often within the original context stay; slow ones are interpolated.
            RopeScaling::Llama3 {
                factor,
                original_max_position_embeddings: context,
                low_freq_factor: low,
                high_freq_factor: high,
            } => {
                let turns = context / (TAU * freq);
                interpolate(freq, factor, (turns - low) / (high - low).max(1e-9))
            }
            // The same, but the blend is linear in the pair's index.
            RopeScaling::Yarn(yarn) => {
                let (first, last) = yarn_correction_range(config, &yarn);
                let ramp = (pair as f64 - first) / (last - first).max(1e-3);
                interpolate(freq, yarn.factor, 1.0 - ramp)
            }
        };
        if scaled.is_nan() || scaled <= 0.0 {
            return Err(Error::Config("rope_theta and the RoPE scaling must be positive".into()));
        }
        freqs.push(scaled as f32);
    }
    Ok(freqs)
}

/// Blends `freq` with `freq * factor`, by their inverses. `unscaled` is clamped to between 0 and 1.
fn interpolate(freq: f64, factor: f64, unscaled: f64) -> f64 {
    let unscaled = unscaled.clamp(0.0, 1.0);
    freq / (unscaled + (1.0 - unscaled) / factor)
}

/// The pairs between which YaRN blends.
fn yarn_correction_range(config: &RopeConfig, yarn: &YarnScaling) -> (f64, f64) {
    let pairs = (config.dims / 2) as f64;
    let context = yarn.original_max_position_embeddings;
    let pair_with_turns = |turns: f64| pairs * (context / (turns * TAU)).log(config.theta);
    let mut first = pair_with_turns(yarn.beta_fast);
    let mut last = pair_with_turns(yarn.beta_slow);
    if yarn.truncate {
        first = first.floor();
        last = last.ceil();
    }
    (first.max(0.0), last.min(2.0 * pairs - 1.0))
}
