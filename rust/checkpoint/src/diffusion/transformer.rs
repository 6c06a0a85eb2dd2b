//! The config of the transformer that predicts a step.

use serde::Deserialize;
use serde_json::{Value, json};

use super::costs::Part;
use super::family::Architecture;
use crate::keys::{Keys, MAX_SIZE, Result, Size};
use crate::model::MAX_LAYERS;

#[derive(Clone, Debug, PartialEq)]
pub struct TransformerConfig {
    pub architecture: Architecture,
    /// `num_heads * head_dim`.
    pub hidden_size: usize,
    pub num_heads: usize,
    pub head_dim: usize,
    /// Of the MLPs, after any gate.
    pub intermediate_size: usize,
    /// The values in one token of latents, going in and coming out.
    pub token_width: usize,
    /// Of the text encoder's states.
    pub text_width: usize,
    /// Of CLIP's vector, for FLUX.1.
    pub pooled_width: Option<usize>,
    pub guidance_embeds: bool,
    /// How a head's values are divided among a position's numbers. Each is even.
    pub axes_dims: Vec<usize>,
    pub rope_theta: f64,
    /// Z-Image's is for the RMS norms of states; its heads' norms use 1e-5 and its last norm 1e-6.
    pub norm_eps: f32,
    /// The time embedding is of this times sigma, or for Z-Image times one less sigma.
    pub time_scale: f32,
    /// Whether an edit's input tokens are modulated as if sigma were 0.
    pub zero_cond_t: bool,
    /// Joint blocks, or Z-Image's noise refiners. It has as many context refiners.
    pub num_first_blocks: usize,
    pub num_single_blocks: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BlockKind {
    /// Image and text have their own weights, and attend together.
    Joint,
    /// Z-Image's, on the image alone. Its context refiners count as input layers.
    NoiseRefiner,
    /// One set of weights for image and text.
    Single,
}

/// Of FLUX.1, FLUX.2 and Qwen-Image.
#[derive(Deserialize)]
struct JointKeys {
    num_layers: Size,
    num_single_layers: Option<usize>,
    num_attention_heads: Size,
    attention_head_dim: Size,
    joint_attention_dim: Size,
    pooled_projection_dim: Option<Size>,
    axes_dims_rope: Vec<Size>,
    #[serde(default)]
    guidance_embeds: bool,
    #[serde(default)]
    zero_cond_t: bool,
}

#[derive(Deserialize)]
struct Flux2Keys {
    mlp_ratio: f64,
    rope_theta: f64,
    eps: f32,
}

#[derive(Deserialize)]
struct ZImageKeys {
    dim: Size,
    n_layers: Size,
    n_refiner_layers: usize,
    n_heads: Size,
    cap_feat_dim: Size,
    axes_dims: Vec<Size>,
    rope_theta: f64,
    norm_eps: f32,
    t_scale: f32,
}

impl Architecture {
    /// The defaults of diffusers' class, and the keys of which only one value is implemented.
    fn transformer_keys(self) -> (Value, Value) {
        match self {
            Self::Flux1 => (
                json!({
                    "num_layers": 19, "num_single_layers": 38, "num_attention_heads": 24,
                    "attention_head_dim": 128, "joint_attention_dim": 4096,
                    "pooled_projection_dim": 768, "axes_dims_rope": [16, 56, 56],
                }),
                json!({
                    "_class_name": "FluxTransformer2DModel", "patch_size": 1, "in_channels": 64,
                    "out_channels": 64,
                }),
            ),
            Self::QwenImage => (
                json!({
                    "num_layers": 60, "num_attention_heads": 24, "attention_head_dim": 128,
                    "joint_attention_dim": 3584, "axes_dims_rope": [16, 56, 56],
                }),
                json!({
                    "_class_name": "QwenImageTransformer2DModel", "patch_size": 2,
                    "in_channels": 64, "out_channels": 16, "guidance_embeds": false,
                    "use_additional_t_cond": false, "use_layer3d_rope": false,
                }),
            ),
            Self::Flux2 => (
                json!({
                    "num_layers": 8, "num_single_layers": 48, "num_attention_heads": 48,
                    "attention_head_dim": 128, "joint_attention_dim": 15360, "mlp_ratio": 3.0,
                    "axes_dims_rope": [32, 32, 32, 32], "rope_theta": 2000, "eps": 1e-6,
                    "guidance_embeds": true,
                }),
                json!({
                    "_class_name": "Flux2Transformer2DModel", "patch_size": 1, "in_channels": 128,
                    "out_channels": 128, "timestep_guidance_channels": 256,
                    "guidance_embeds": false,
                }),
            ),
            Self::ZImage => (
                json!({
                    "dim": 3840, "n_layers": 30, "n_refiner_layers": 2, "n_heads": 30,
                    "cap_feat_dim": 2560, "axes_dims": [32, 48, 48], "rope_theta": 256,
                    "norm_eps": 1e-5, "t_scale": 1000,
                }),
                json!({
                    "_class_name": "ZImageTransformer2DModel", "all_patch_size": [2],
                    "all_f_patch_size": [1], "in_channels": 16, "qk_norm": true,
                    "siglip_feat_dim": null,
                }),
            ),
        }
    }

    /// The lists of blocks, in the order in which they run.
    pub(super) fn block_lists(self) -> [&'static str; 2] {
        match self {
            Self::ZImage => ["noise_refiner", "layers"],
            _ => ["transformer_blocks", "single_transformer_blocks"],
        }
    }

    /// The modules before the blocks, and those after them.
    pub(super) fn end_modules(self) -> [&'static [&'static str]; 2] {
        const OUTPUT: &[&str] = &["norm_out", "proj_out"];
        match self {
            Self::Flux1 => [&["x_embedder", "context_embedder", "time_text_embed"], OUTPUT],
            Self::QwenImage => [&["img_in", "txt_in", "txt_norm", "time_text_embed"], OUTPUT],
            Self::Flux2 => [
                &[
                    "x_embedder",
                    "context_embedder",
                    "time_guidance_embed",
                    "double_stream_modulation_img",
                    "double_stream_modulation_txt",
                    "single_stream_modulation",
                ],
                OUTPUT,
            ],
            Self::ZImage => [
                &[
                    "all_x_embedder",
                    "cap_embedder",
                    "t_embedder",
                    "x_pad_token",
                    "cap_pad_token",
                    "context_refiner",
                ],
                &["all_final_layer"],
            ],
        }
    }
}

/// `config` over `defaults`, if it has no other value for a key of `fixed`.
pub(super) fn completed(config: &Value, mut defaults: Value, fixed: &Value) -> Result<Value> {
    let given = config.as_object().ok_or("it is not a JSON object")?;
    for (key, value) in given.iter().filter(|(_, value)| !value.is_null()) {
        defaults[key] = value.clone();
    }
    for (key, supported) in fixed.as_object().into_iter().flatten() {
        if let Some(other) = defaults.get(key).filter(|value| *value != supported) {
            let other = other.to_string();
            return Err(format!("{key} {other:.100} is not supported, only {supported}"));
        }
    }
    Ok(defaults)
}

impl TransformerConfig {
    pub(super) fn parse(config: &Value, architecture: Architecture) -> Result<Self> {
        let (defaults, fixed) = architecture.transformer_keys();
        let config = completed(config, defaults, &fixed)?;
        let keys = Keys(&config);
        match architecture {
            Architecture::ZImage => Self::z_image(keys.read()?),
            _ => Self::joint(keys, architecture)?,
        }
        .validated()
    }

    fn joint(config: Keys, architecture: Architecture) -> Result<Self> {
        let keys: JointKeys = config.read()?;
        let (num_heads, head_dim) = (keys.num_attention_heads.get(), keys.attention_head_dim.get());
        let hidden_size = num_heads * head_dim;
        let common = Self {
            architecture,
            hidden_size,
            num_heads,
            head_dim,
            intermediate_size: 4 * hidden_size,
            token_width: 64,
            text_width: keys.joint_attention_dim.get(),
            pooled_width: None,
            guidance_embeds: keys.guidance_embeds,
            axes_dims: keys.axes_dims_rope.iter().map(|size| size.get()).collect(),
            rope_theta: 10_000.0,
            norm_eps: 1e-6,
            time_scale: 1000.0,
            zero_cond_t: false,
            num_first_blocks: keys.num_layers.get(),
            num_single_blocks: keys.num_single_layers.unwrap_or(0),
        };
        Ok(match architecture {
            Architecture::QwenImage => {
                Self { zero_cond_t: keys.zero_cond_t, num_single_blocks: 0, ..common }
            }
            Architecture::Flux2 => {
                let Flux2Keys { mlp_ratio, rope_theta, eps } = config.read()?;
                let intermediate_size = (hidden_size as f64 * mlp_ratio) as usize;
                Self { intermediate_size, token_width: 128, rope_theta, norm_eps: eps, ..common }
            }
            _ => Self { pooled_width: keys.pooled_projection_dim.map(Size::get), ..common },
        })
    }

    fn z_image(keys: ZImageKeys) -> Self {
        let (hidden_size, num_heads) = (keys.dim.get(), keys.n_heads.get());
        Self {
            architecture: Architecture::ZImage,
            hidden_size,
            num_heads,
            head_dim: hidden_size / num_heads,
            intermediate_size: hidden_size * 8 / 3,
            token_width: 64,
            text_width: keys.cap_feat_dim.get(),
            pooled_width: None,
            guidance_embeds: false,
            axes_dims: keys.axes_dims.iter().map(|size| size.get()).collect(),
            rope_theta: keys.rope_theta,
            norm_eps: keys.norm_eps,
            time_scale: keys.t_scale,
            zero_cond_t: false,
            num_first_blocks: keys.n_refiner_layers,
            num_single_blocks: keys.n_layers.get(),
        }
    }

    fn validated(self) -> Result<Self> {
        let Self { hidden_size, num_heads, head_dim, ref axes_dims, .. } = self;
        let axes = if self.architecture == Architecture::Flux2 { 4 } else { 3 };
        if self.num_first_blocks.saturating_add(self.num_single_blocks) > MAX_LAYERS {
            Err(format!("it has more than {MAX_LAYERS} blocks"))
        } else if hidden_size > MAX_SIZE || num_heads * head_dim != hidden_size {
            Err(format!("{num_heads} heads cannot share a width of {hidden_size}"))
        } else if !(1..=MAX_SIZE).contains(&self.intermediate_size) {
            Err(format!("its MLPs cannot be {} wide", self.intermediate_size))
        } else if axes_dims.len() != axes
            || axes_dims.iter().sum::<usize>() != head_dim
            || axes_dims.iter().any(|size| size % 2 == 1)
        {
            Err(format!("RoPE's axes must be {axes} even sizes that add up to {head_dim}"))
        } else if self.rope_theta <= 0.0 || self.norm_eps < 0.0 {
            Err("rope_theta and the norms' epsilon must be positive".into())
        } else {
            Ok(self)
        }
    }

    pub fn num_blocks(&self) -> usize {
        self.num_first_blocks + self.num_single_blocks
    }

    /// What a block is, and the prefix of its tensors.
    pub fn block(&self, index: usize) -> (BlockKind, String) {
        assert!(index < self.num_blocks(), "there is no block {index}");
        let [first, single] = self.architecture.block_lists();
        match (index.checked_sub(self.num_first_blocks), self.architecture) {
            (Some(index), _) => (BlockKind::Single, format!("{single}.{index}")),
            (None, Architecture::ZImage) => (BlockKind::NoiseRefiner, format!("{first}.{index}")),
            (None, _) => (BlockKind::Joint, format!("{first}.{index}")),
        }
    }

    /// Unset for a tensor that this transformer has no place for.
    pub fn part_of(&self, tensor: &str) -> Option<Part> {
        let mut path = tensor.split('.');
        let module = path.next()?;
        let [first, single] = self.architecture.block_lists();
        let [input, output] = self.architecture.end_modules();
        let mut block = |start: usize, count: usize| {
            let index = path.next()?.parse::<usize>().ok().filter(|&index| index < count)?;
            Some(Part::Block(start + index))
        };
        match module {
            _ if module == first => block(0, self.num_first_blocks),
            _ if module == single => block(self.num_first_blocks, self.num_single_blocks),
            _ if input.contains(&module) => Some(Part::Input),
            _ => output.contains(&module).then_some(Part::Output),
        }
    }
}
