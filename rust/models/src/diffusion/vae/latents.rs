//! Between the VAE's own latents and the transformer's tokens, which are scaled 2x2 cells of them.

use exo_checkpoint::diffusion::{LatentScaling, VaeConfig};

use crate::diffusion::Grid;
use crate::error::Result;
use crate::layers::Weights;
use crate::mlx::ffi;

const CELL: usize = 4;

/// The VAE's latent is `value * scale + shift`, with one of each for each of a token's values.
pub(super) struct Packing {
    scales: Vec<f32>,
    shifts: Vec<f32>,
}

impl Packing {
    pub(super) fn load(root: &Weights, config: &VaeConfig) -> Result<Self> {
        let width = CELL * config.latent_channels;
        let by_value = |channels: &[f32]| channels.iter().flat_map(|&it| [it; CELL]).collect();
        let (scales, shifts) = match &config.scaling {
            LatentScaling::Uniform { scaling_factor, shift_factor } => {
                (vec![scaling_factor.recip(); width], vec![*shift_factor; width])
            }
            LatentScaling::PerChannel { mean, std } => (by_value(std), by_value(mean)),
            LatentScaling::BatchNorm { eps } => {
                let read =
                    |name: &str| ffi::to_floats(&root.at("bn").floats(name, &[width], None)?);
                let deviations = read("running_var")?.iter().map(|it| (it + eps).sqrt()).collect();
                (deviations, read("running_mean")?)
            }
        };
        Ok(Self { scales, shifts })
    }

    /// Of a token.
    pub(super) fn width(&self) -> usize {
        self.scales.len()
    }

    /// From `[token][value]` to `[y][x][channel]`.
    pub(super) fn unpack(&self, tokens: &[f32], grid: Grid) -> Vec<f32> {
        let mut map = vec![0.0; tokens.len()];
        for ((value, place), token) in self.places(grid, self.width() / CELL).zip(tokens) {
            map[place] = token * self.scales[value] + self.shifts[value];
        }
        map
    }

    /// The inverse, of the encoder's means. Its other channels are variances, for sampling.
    pub(super) fn pack(&self, map: &[f32], grid: Grid) -> Vec<f32> {
        let places = self.places(grid, map.len() / (CELL * grid.tokens()));
        places
            .map(|(value, place)| (map[place] - self.shifts[value]) / self.scales[value])
            .collect()
    }

    /// Each of each token's values, and where it is in a map of so many channels.
    fn places(&self, grid: Grid, channels: usize) -> impl Iterator<Item = (usize, usize)> {
        let width = self.width();
        (0..grid.tokens()).flat_map(move |token| {
            let (top, left) = (2 * (token / grid.columns), 2 * (token % grid.columns));
            (0..width).map(move |value| {
                let pixel = (top + value / 2 % 2) * 2 * grid.columns + left + value % 2;
                (value, pixel * channels + value / CELL)
            })
        })
    }
}
