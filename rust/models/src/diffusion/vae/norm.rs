//! The norms, which a convolution applies as it reads its input.

use exo_checkpoint::diffusion::VaeKind;
use mlx_rs::Array;

use crate::error::Result;
use crate::layers::Weights;
use crate::mlx::ffi;
use crate::ops::InputNorm;

const GROUP_NORM_EPS: f64 = 1e-6;
/// The square of the length below which Qwen's norm no longer stretches a pixel.
const LEAST_SQUARED_LENGTH: f32 = 1e-24;

pub(super) enum Norm {
    /// Over all pixels of each group of channels.
    Group { groups: usize, weight: Vec<f32>, bias: Vec<f32> },
    /// Over the channels of each pixel.
    Rms { gamma: Vec<f32> },
}

/// Of one band.
pub(super) struct Moments {
    pub(super) pixels: usize,
    /// Each channel's mean, and then each one's variance.
    pub(super) by_channel: Array,
}

impl Norm {
    pub(super) fn load(weights: &Weights, kind: VaeKind, channels: usize) -> Result<Self> {
        let read = |name: &str| ffi::to_floats(&weights.floats(name, &[channels], None)?);
        Ok(match kind {
            VaeKind::Kl { norm_groups } => {
                Self::Group { groups: norm_groups, weight: read("weight")?, bias: read("bias")? }
            }
            VaeKind::QwenImage => Self::Rms { gamma: read("gamma")? },
        })
    }

    pub(super) fn needs_moments(&self) -> bool {
        matches!(self, Self::Group { .. })
    }

    /// For the map whose bands have these moments.
    pub(super) fn fitted(&self, moments: &[Moments], silu: bool) -> Result<InputNorm> {
        let vector = |values: &[f32]| Array::from_slice(values, &[ffi::dim(values.len())]);
        match self {
            Self::Rms { gamma } => Ok(InputNorm {
                rms_eps: Some(LEAST_SQUARED_LENGTH / gamma.len() as f32),
                scale: vector(gamma),
                shift: vector(&vec![0.0; gamma.len()]),
                silu,
            }),
            Self::Group { groups, weight, bias } => {
                let (statistics, size) = (pooled(moments, *groups)?, weight.len() / groups);
                let (mut scale, mut shift) = (Vec::new(), Vec::new());
                for (channel, (&weight, &bias)) in weight.iter().zip(bias).enumerate() {
                    let (mean, variance) = statistics[channel / size];
                    let factor = f64::from(weight) / (variance + GROUP_NORM_EPS).sqrt();
                    scale.push(factor as f32);
                    shift.push((f64::from(bias) - mean * factor) as f32);
                }
                Ok(InputNorm { rms_eps: None, scale: vector(&scale), shift: vector(&shift), silu })
            }
        }
    }
}

/// Each group's mean and variance over all bands. float64 bears the difference of squares.
fn pooled(moments: &[Moments], groups: usize) -> Result<Vec<(f64, f64)>> {
    let pixels: usize = moments.iter().map(|band| band.pixels).sum();
    let mut averages = vec![(0.0, 0.0); groups];
    for band in moments {
        let values = ffi::to_floats(&band.by_channel)?;
        let (means, variances) = values.split_at(values.len() / 2);
        let size = means.len() / groups;
        let share = band.pixels as f64 / (pixels * size) as f64;
        for (channel, (&mean, &variance)) in means.iter().zip(variances).enumerate() {
            let (of_values, of_squares) = &mut averages[channel / size];
            *of_values += share * f64::from(mean);
            *of_squares += share * (f64::from(variance) + f64::from(mean).powi(2));
        }
    }
    Ok(averages.into_iter().map(|(mean, square)| (mean, (square - mean * mean).abs())).collect())
}
