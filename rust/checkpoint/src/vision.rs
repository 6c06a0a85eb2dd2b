//! The configs of vision towers. Each is parsed from a model's `vision_config`.

use serde::Deserialize;
use serde_json::Value;

use crate::keys::{Keys, Result, Size, missing, require};
use crate::layers::rope::{BaseKeys, RopeKeys};
use crate::layers::{Activation, AttentionConfig};

/// A plain vision transformer, which most towers are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct VitConfig {
    pub num_layers: usize,
    /// A multiple of `num_heads`.
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_heads: usize,
    pub norm_eps: f32,
    pub activation: Activation,
}

impl VitConfig {
    pub fn head_dim(&self) -> usize {
        self.hidden_size / self.num_heads
    }

    fn validated(self) -> Result<Self> {
        let Self { hidden_size, num_heads, .. } = self;
        if !hidden_size.is_multiple_of(num_heads) {
            return Err(format!("{num_heads} heads cannot share a width of {hidden_size}"));
        }
        Ok(self)
    }
}

/// The base of a RoPE over rows and columns, which needs a `head_dim` that 4 divides.
fn rope_theta(keys: Keys, head_dim: usize, default: f64) -> Result<f64> {
    if !head_dim.is_multiple_of(4) {
        return Err(format!("{head_dim} dimensions cannot turn on two axes"));
    }
    let base: BaseKeys = keys.section("rope_parameters").unwrap_or(keys).read()?;
    Ok(base.rope_theta.unwrap_or(default))
}

/// From a whole model's config. Each of the language model's layers takes at most one.
pub(crate) fn deepstack_visual_indexes(config: &Value) -> Vec<usize> {
    let listed = config["vision_config"]["deepstack_visual_indexes"].as_array();
    let layers = listed.into_iter().flatten().filter_map(Value::as_u64);
    let most = config["num_hidden_layers"].as_u64().unwrap_or(0);
    layers.take(most as usize).map(|layer| layer as usize).collect()
}

/// Qwen3-VL, and Qwen3.5 and 3.6.
#[derive(Clone, Debug, PartialEq)]
pub struct QwenVisionConfig {
    pub vit: VitConfig,
    pub num_position_embeddings: usize,
    pub temporal_patch_size: usize,
    pub rope_theta: f64,
    /// As [`crate::ModelConfig::deepstack_visual_indexes`]; each is one of the tower's layers.
    pub deepstack_visual_indexes: Vec<usize>,
}

#[derive(Deserialize)]
struct QwenKeys {
    depth: Option<Size>,
    hidden_size: Option<Size>,
    intermediate_size: Option<Size>,
    num_heads: Option<Size>,
    hidden_act: Option<String>,
    num_position_embeddings: Option<Size>,
    temporal_patch_size: Option<Size>,
}

impl QwenVisionConfig {
    /// `model` is the whole model's config.
    pub fn parse(vision_config: &Value, model: &Value) -> Result<Self> {
        if RopeKeys::read(Keys(model))?.mrope_section()?.is_none() {
            return Err(missing("mrope_section"));
        }
        let keys: QwenKeys = Keys(vision_config).read()?;
        let vit = VitConfig {
            num_layers: keys.depth.map_or(27, Size::get),
            hidden_size: keys.hidden_size.map_or(1152, Size::get),
            intermediate_size: keys.intermediate_size.map_or(4304, Size::get),
            num_heads: keys.num_heads.map_or(16, Size::get),
            norm_eps: 1e-6,
            activation: Activation::gelu(&keys.hidden_act, Activation::GeluTanh)?,
        }
        .validated()?;
        let deepstack_visual_indexes = deepstack_visual_indexes(model);
        if let Some(layer) = deepstack_visual_indexes.iter().find(|&&it| it >= vit.num_layers) {
            return Err(format!("deepstack_visual_indexes: no layer is {layer}"));
        }
        Ok(Self {
            vit,
            num_position_embeddings: keys.num_position_embeddings.map_or(2304, Size::get),
            temporal_patch_size: keys.temporal_patch_size.map_or(2, Size::get),
            rope_theta: rope_theta(Keys(vision_config), vit.head_dim(), 10_000.0)?,
            deepstack_visual_indexes,
        })
    }
}

/// MoonViT, of Kimi K2.5 and later.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct KimiVisionConfig {
    pub vit: VitConfig,
    /// The side of the square table of positions.
    pub pos_emb_height: usize,
    pub projector_ln_eps: f32,
    pub rope_theta: f64,
}

/// The publisher's spellings start with `vt_` or `init_`; converters use the others.
#[derive(Deserialize)]
struct KimiKeys {
    vt_num_hidden_layers: Option<Size>,
    num_hidden_layers: Option<Size>,
    depth: Option<Size>,
    vt_hidden_size: Option<Size>,
    hidden_size: Option<Size>,
    vt_intermediate_size: Option<Size>,
    intermediate_size: Option<Size>,
    vt_num_attention_heads: Option<Size>,
    num_attention_heads: Option<Size>,
    num_heads: Option<Size>,
    init_pos_emb_height: Option<Size>,
    pos_emb_height: Option<Size>,
    hidden_act: Option<String>,
    projector_ln_eps: Option<f32>,
}

impl KimiVisionConfig {
    pub fn parse(vision_config: &Value) -> Result<Self> {
        let keys: KimiKeys = Keys(vision_config).read()?;
        let num_layers = keys.vt_num_hidden_layers.or(keys.num_hidden_layers).or(keys.depth);
        let intermediate_size = keys.vt_intermediate_size.or(keys.intermediate_size);
        let num_heads = keys.vt_num_attention_heads.or(keys.num_attention_heads).or(keys.num_heads);
        let vit = VitConfig {
            num_layers: num_layers.map_or(27, Size::get),
            hidden_size: keys.vt_hidden_size.or(keys.hidden_size).map_or(1152, Size::get),
            intermediate_size: intermediate_size.map_or(4304, Size::get),
            num_heads: num_heads.map_or(16, Size::get),
            norm_eps: 1e-5,
            activation: Activation::gelu(&keys.hidden_act, Activation::GeluTanh)?,
        }
        .validated()?;
        Ok(Self {
            vit,
            pos_emb_height: keys.init_pos_emb_height.or(keys.pos_emb_height).map_or(64, Size::get),
            projector_ln_eps: keys.projector_ln_eps.unwrap_or(1e-5),
            rope_theta: rope_theta(Keys(vision_config), vit.head_dim(), 10_000.0)?,
        })
    }
}

/// SigLIP, of Idefics3 and SmolVLM.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Idefics3VisionConfig {
    pub vit: VitConfig,
    pub image_size: usize,
}

#[derive(Deserialize)]
struct Idefics3Keys {
    num_hidden_layers: Option<Size>,
    hidden_size: Option<Size>,
    intermediate_size: Option<Size>,
    num_attention_heads: Option<Size>,
    layer_norm_eps: Option<f32>,
    hidden_act: Option<String>,
    image_size: Option<Size>,
}

impl Idefics3VisionConfig {
    pub fn parse(vision_config: &Value) -> Result<Self> {
        let keys: Idefics3Keys = Keys(vision_config).read()?;
        let vit = VitConfig {
            num_layers: keys.num_hidden_layers.map_or(12, Size::get),
            hidden_size: keys.hidden_size.map_or(1152, Size::get),
            intermediate_size: keys.intermediate_size.map_or(3072, Size::get),
            num_heads: keys.num_attention_heads.map_or(16, Size::get),
            norm_eps: keys.layer_norm_eps.unwrap_or(1e-6),
            activation: Activation::gelu(&keys.hidden_act, Activation::GeluTanh)?,
        };
        Ok(Self { vit: vit.validated()?, image_size: keys.image_size.map_or(224, Size::get) })
    }
}

/// Gemma 4's tower, whose layers are like those of its language model.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemma4VisionConfig {
    pub num_layers: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub attention: AttentionConfig,
    pub norm_eps: f32,
    pub position_embedding_size: usize,
    pub rope_theta: f64,
    /// Whether projections hold their inputs and outputs within learned bounds.
    pub use_clipped_linears: bool,
    /// Whether the pooled features get `std_bias` and `std_scale`.
    pub standardize: bool,
}

#[derive(Deserialize)]
struct Gemma4Keys {
    num_hidden_layers: Option<Size>,
    hidden_size: Option<Size>,
    intermediate_size: Option<Size>,
    num_attention_heads: Option<Size>,
    num_key_value_heads: Option<Size>,
    head_dim: Option<Size>,
    hidden_activation: Option<String>,
    rms_norm_eps: Option<f32>,
    position_embedding_size: Option<Size>,
    #[serde(default)]
    use_clipped_linears: bool,
    #[serde(default)]
    standardize: bool,
}

impl Gemma4VisionConfig {
    pub fn parse(vision_config: &Value) -> Result<Self> {
        let keys: Gemma4Keys = Keys(vision_config).read()?;
        require("hidden_activation", &keys.hidden_activation, "gelu_pytorch_tanh")?;
        let num_heads = keys.num_attention_heads.map_or(12, Size::get);
        let num_kv_heads = keys.num_key_value_heads.map_or(num_heads, Size::get);
        let head_dim = keys.head_dim.map_or(64, Size::get);
        let heads = AttentionConfig::new(num_heads, num_kv_heads, head_dim)?;
        Ok(Self {
            num_layers: keys.num_hidden_layers.map_or(16, Size::get),
            hidden_size: keys.hidden_size.map_or(768, Size::get),
            intermediate_size: keys.intermediate_size.map_or(3072, Size::get),
            attention: AttentionConfig { scale: 1.0, ..heads },
            norm_eps: keys.rms_norm_eps.unwrap_or(1e-6),
            position_embedding_size: keys.position_embedding_size.map_or(10_240, Size::get),
            rope_theta: rope_theta(Keys(vision_config), head_dim, 100.0)?,
            use_clipped_linears: keys.use_clipped_linears,
            standardize: keys.standardize,
        })
    }
}
