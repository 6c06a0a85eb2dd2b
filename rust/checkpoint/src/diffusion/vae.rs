//! The config of the VAE between pixels and latents.

use serde::Deserialize;
use serde_json::{Value, json};

use super::family::Architecture;
use super::transformer::completed;
use crate::keys::{Keys, Result, Size};

/// Three halvings give latents an eighth of the picture's size.
pub(super) const LEVELS: usize = 4;
const MAX_LAYERS_PER_BLOCK: usize = 64;

#[derive(Clone, Debug, PartialEq)]
pub struct VaeConfig {
    pub kind: VaeKind,
    /// From the pixels' end to the latents'.
    pub encoder_widths: [usize; LEVELS],
    /// In the same order. Qwen's upsamplers halve the width that they are given.
    pub decoder_widths: [usize; LEVELS],
    /// Residual blocks in a level of the encoder. The decoder has one more.
    pub layers_per_block: usize,
    /// A token has four times as many values.
    pub latent_channels: usize,
    pub use_quant_conv: bool,
    pub use_post_quant_conv: bool,
    pub scaling: LatentScaling,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum VaeKind {
    /// `AutoencoderKL` or `AutoencoderKLFlux2`. Its norms' groups divide every width.
    Kl { norm_groups: usize },
    /// A causal video VAE, whose kernels mostly have an axis for time.
    QwenImage,
}

/// From the transformer's latents `z` to the decoder's. Encoding ends with the inverse.
#[derive(Clone, Debug, PartialEq)]
pub enum LatentScaling {
    /// `z / scaling_factor + shift_factor`.
    Uniform { scaling_factor: f32, shift_factor: f32 },
    /// `z * std + mean`, for each channel.
    PerChannel { mean: Vec<f32>, std: Vec<f32> },
    /// `z * sqrt(bn.running_var + eps) + bn.running_mean`, for each of a token's values.
    BatchNorm { eps: f32 },
}

#[derive(Deserialize)]
struct KlKeys {
    block_out_channels: Vec<Size>,
    decoder_block_out_channels: Option<Vec<Size>>,
    layers_per_block: Size,
    latent_channels: Size,
    norm_num_groups: Size,
    use_quant_conv: bool,
    use_post_quant_conv: bool,
    scaling_factor: f32,
    shift_factor: f32,
    batch_norm_eps: f32,
}

#[derive(Deserialize)]
struct QwenKeys {
    base_dim: Size,
    dim_mult: Vec<Size>,
    num_res_blocks: Size,
    z_dim: Size,
    latents_mean: Vec<f32>,
    latents_std: Vec<f32>,
}

fn levels(key: &str, sizes: &[Size]) -> Result<[usize; LEVELS]> {
    let sizes: [Size; LEVELS] =
        sizes.try_into().map_err(|_| format!("{key} must have {LEVELS} entries"))?;
    Ok(sizes.map(Size::get))
}

impl VaeConfig {
    pub(super) fn parse(config: &Value, architecture: Architecture) -> Result<Self> {
        match architecture {
            Architecture::QwenImage => Self::qwen(config),
            _ => Self::kl(config, architecture == Architecture::Flux2),
        }
    }

    fn kl(config: &Value, is_flux2: bool) -> Result<Self> {
        let defaults = json!({
            "block_out_channels": [128, 256, 512, 512], "norm_num_groups": 32,
            "layers_per_block": if is_flux2 { 2 } else { 1 },
            "latent_channels": if is_flux2 { 32 } else { 4 },
            "use_quant_conv": true, "use_post_quant_conv": true,
            "scaling_factor": 0.18215, "shift_factor": 0.0, "batch_norm_eps": 1e-4,
        });
        let fixed = json!({
            "_class_name": if is_flux2 { "AutoencoderKLFlux2" } else { "AutoencoderKL" },
            "in_channels": 3, "out_channels": 3, "act_fn": "silu", "patch_size": [2, 2],
            "down_block_types": vec!["DownEncoderBlock2D"; LEVELS],
            "up_block_types": vec!["UpDecoderBlock2D"; LEVELS],
            "mid_block_add_attention": true,
        });
        let keys: KlKeys = Keys(&completed(config, defaults, &fixed)?).read()?;
        let encoder_widths = levels("block_out_channels", &keys.block_out_channels)?;
        let decoder_widths = match &keys.decoder_block_out_channels {
            Some(widths) if is_flux2 => levels("decoder_block_out_channels", widths)?,
            _ => encoder_widths,
        };
        let norm_groups = keys.norm_num_groups.get();
        if encoder_widths.iter().chain(&decoder_widths).any(|width| width % norm_groups != 0) {
            return Err(format!("norm_num_groups, {norm_groups}, must divide every width"));
        }
        let KlKeys { scaling_factor, shift_factor, batch_norm_eps: eps, .. } = keys;
        if scaling_factor <= 0.0 || eps < 0.0 {
            return Err("scaling_factor and batch_norm_eps must be positive".into());
        }
        Ok(Self {
            kind: VaeKind::Kl { norm_groups },
            encoder_widths,
            decoder_widths,
            layers_per_block: keys
                .layers_per_block
                .at_most("layers_per_block", MAX_LAYERS_PER_BLOCK)?,
            latent_channels: keys.latent_channels.get(),
            use_quant_conv: keys.use_quant_conv,
            use_post_quant_conv: keys.use_post_quant_conv,
            scaling: if is_flux2 {
                LatentScaling::BatchNorm { eps }
            } else {
                LatentScaling::Uniform { scaling_factor, shift_factor }
            },
        })
    }

    fn qwen(config: &Value) -> Result<Self> {
        let defaults = json!({
            "base_dim": 96, "dim_mult": [1, 2, 4, 4], "num_res_blocks": 2, "z_dim": 16,
            "latents_mean": [
                -0.7571, -0.7089, -0.9113, 0.1075, -0.1745, 0.9653, -0.1517, 1.5508,
                0.4134, -0.0715, 0.5517, -0.3632, -0.1922, -0.9497, 0.2503, -0.2921,
            ],
            "latents_std": [
                2.8184, 1.4541, 2.3275, 2.6558, 1.2196, 1.7708, 2.6052, 2.0743,
                3.2687, 2.1526, 2.8652, 1.5579, 1.6382, 1.1253, 2.8251, 1.916,
            ],
        });
        let fixed = json!({
            "_class_name": "AutoencoderKLQwenImage", "attn_scales": [], "input_channels": 3,
        });
        let keys: QwenKeys = Keys(&completed(config, defaults, &fixed)?).read()?;
        let multiples = levels("dim_mult", &keys.dim_mult)?;
        // The decoder's levels take half of their neighbour's width, and the encoder starts at 1.
        if multiples[0] != 1 {
            return Err("dim_mult must start with 1".into());
        }
        let widths = multiples.map(|multiple| multiple * keys.base_dim.get());
        Size::new("base_dim", widths.into_iter().max().unwrap_or(0))?;
        let (mean, std, channels) = (keys.latents_mean, keys.latents_std, keys.z_dim.get());
        if mean.len() != channels || std.len() != channels || std.iter().any(|&it| it <= 0.0) {
            return Err(format!("latents_mean and a positive latents_std need {channels} values"));
        }
        Ok(Self {
            kind: VaeKind::QwenImage,
            encoder_widths: widths,
            decoder_widths: widths,
            layers_per_block: keys
                .num_res_blocks
                .at_most("num_res_blocks", MAX_LAYERS_PER_BLOCK)?,
            latent_channels: channels,
            use_quant_conv: true,
            use_post_quant_conv: true,
            scaling: LatentScaling::PerChannel { mean, std },
        })
    }
}
