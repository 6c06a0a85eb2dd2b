//! The layer after the blocks, which gives the velocity.

use exo_checkpoint::diffusion::{Architecture, TransformerConfig};
use mlx_rs::{Array, Dtype, ops};

use super::stream::projection;
use super::vectors::{self, TIME, one_plus, silu};
use crate::error::Result;
use crate::layers::{Linear, Weights};
use crate::mlx::ffi;
use crate::ops::ModulationOp;

const Z_IMAGE_EPS: f32 = 1e-6;

pub(super) struct Output {
    /// Gives a scale, and then, except in Z-Image, a shift.
    modulation: Linear,
    modulate: Box<dyn ModulationOp>,
    projection: Linear,
    is_z_image: bool,
}

impl Output {
    pub(super) fn load(root: &Weights, config: &TransformerConfig) -> Result<Self> {
        let (width, is_z_image) = (config.hidden_size, config.architecture == Architecture::ZImage);
        let (modulation, last, eps) = if is_z_image {
            let (layer, shape) =
                (root.at("all_final_layer.2-1"), [width, vectors::shape(config)[1]]);
            let modulation = projection(&layer.at("adaLN_modulation.1"), config, shape)?;
            (modulation, layer.at("linear"), Z_IMAGE_EPS)
        } else {
            // Older saves of mflux lack its bias.
            let modulation = Linear::replicated(&root.at("norm_out.linear"), [2 * width, width])?;
            (modulation, root.at("proj_out"), config.norm_eps)
        };
        Ok(Self {
            modulation,
            modulate: root.ops.modulation(root, eps),
            projection: projection(&last, config, [config.token_width, width])?,
            is_z_image,
        })
    }

    pub(super) fn forward(&self, vectors: &Array, picture: &Array) -> Result<Array> {
        let time = ffi::narrow(vectors, 0, TIME)?;
        let time = if self.is_z_image { silu(&time)? } else { time };
        let parts = vectors::split(&self.modulation.forward(&time)?, picture.dim(1) as usize)?;
        let shift = parts.get(1).cloned().map_or_else(|| ops::zeros_like(&parts[0]), Ok)?;
        let normed = self.modulate.layer_norm(picture, &one_plus(&parts[0])?, &shift)?;
        let output = self.projection.forward(&normed)?.as_dtype(Dtype::Float32)?;
        if !self.is_z_image {
            return Ok(output);
        }
        // Its time runs the other way, and it has a cell's channels last.
        let cells = output.reshape(&[output.dim(0), 4, -1])?.swap_axes(1, 2)?;
        Ok(cells.reshape(output.shape())?.negative()?)
    }
}
