//! The configs of the encoders that read a prompt.

use serde::Deserialize;
use serde_json::{Value, json};

use super::transformer::completed;
use crate::json::parse_config;
use crate::keys::{Keys, Result, Size, missing};
use crate::layers::MixerConfig;
use crate::model::{MAX_LAYERS, ModelConfig};

/// The states that FLUX.2 klein reads.
const KLEIN_LAYERS: [usize; 3] = [9, 18, 27];

#[derive(Clone, Debug, PartialEq)]
pub enum TextEncoderConfig {
    /// In `text_encoder` and `text_encoder_2`.
    ClipAndT5 { clip: ClipConfig, t5: T5Config },
    /// Read after the final norm. `decoder` is a `qwen2` whose RoPE has an `mrope_section`.
    Qwen25Vl { decoder: Box<ModelConfig>, tower: Option<TowerConfig> },
    /// The states after each of `output_layers` layers, side by side and with no final norm.
    /// `decoder` ends with the last of those.
    Qwen3 { decoder: Box<ModelConfig>, output_layers: Vec<usize> },
}

/// Its activation is quick GELU, and its vector the state at the first of the highest id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ClipConfig {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_layers: usize,
    pub num_heads: usize,
    pub max_positions: usize,
    pub norm_eps: f32,
}

/// Its MLPs are gated, with the tanh GELU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct T5Config {
    pub vocab_size: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_layers: usize,
    pub num_heads: usize,
    /// The heads together need not be `hidden_size` wide.
    pub head_dim: usize,
    pub num_buckets: usize,
    pub max_distance: usize,
    pub norm_eps: f32,
}

/// Qwen2.5-VL's vision tower, and how its processor prepares pixels. Its norms' epsilon is 1e-6.
#[derive(Clone, Debug, PartialEq)]
pub struct TowerConfig {
    pub depth: usize,
    pub hidden_size: usize,
    pub intermediate_size: usize,
    pub num_heads: usize,
    pub patch_size: usize,
    pub temporal_patch_size: usize,
    pub merge_size: usize,
    /// In pixels: a whole number of merged patches.
    pub window_size: usize,
    /// The blocks that attend beyond a window.
    pub full_attention: Vec<usize>,
    pub rope_theta: f64,
    pub image_mean: [f32; 3],
    pub image_std: [f32; 3],
    pub min_pixels: usize,
    pub max_pixels: usize,
}

#[derive(Deserialize)]
struct ClipKeys {
    vocab_size: Size,
    hidden_size: Size,
    intermediate_size: Size,
    num_hidden_layers: Size,
    num_attention_heads: Size,
    layer_norm_eps: f32,
    eos_token_id: usize,
}

#[derive(Deserialize)]
struct T5Keys {
    vocab_size: Size,
    d_model: Size,
    d_ff: Size,
    d_kv: Size,
    num_layers: Size,
    num_heads: Size,
    relative_attention_num_buckets: Size,
    relative_attention_max_distance: Size,
    layer_norm_epsilon: f32,
}

#[derive(Deserialize)]
struct TowerKeys {
    depth: Size,
    hidden_size: Size,
    intermediate_size: Size,
    num_heads: Size,
    window_size: Size,
    fullatt_block_indexes: Vec<usize>,
}

#[derive(Deserialize)]
struct ProcessorKeys {
    image_mean: [f32; 3],
    image_std: [f32; 3],
    min_pixels: Size,
    max_pixels: Size,
}

impl ClipConfig {
    pub(super) fn parse(config: &Value) -> Result<Self> {
        let defaults = json!({
            "vocab_size": 49408, "hidden_size": 512, "intermediate_size": 2048,
            "num_hidden_layers": 12, "num_attention_heads": 8, "layer_norm_eps": 1e-5,
            "eos_token_id": 2,
        });
        let fixed = json!({
            "model_type": "clip_text_model", "hidden_act": "quick_gelu",
            "max_position_embeddings": 77,
        });
        let keys: ClipKeys = Keys(&completed(config, defaults, &fixed)?).read()?;
        let (hidden_size, num_heads) = (keys.hidden_size.get(), keys.num_attention_heads.get());
        if !hidden_size.is_multiple_of(num_heads) {
            return Err(format!("{num_heads} heads cannot share a width of {hidden_size}"));
        }
        // The published config says 2, which transformers takes to mean the highest.
        if ![2, keys.vocab_size.get() - 1].contains(&keys.eos_token_id) {
            return Err("eos_token_id must be the highest id".into());
        }
        Ok(Self {
            vocab_size: keys.vocab_size.get(),
            hidden_size,
            intermediate_size: keys.intermediate_size.get(),
            num_layers: keys.num_hidden_layers.at_most("num_hidden_layers", MAX_LAYERS)?,
            num_heads,
            max_positions: 77,
            norm_eps: keys.layer_norm_eps,
        })
    }
}

impl T5Config {
    pub(super) fn parse(config: &Value) -> Result<Self> {
        let defaults = json!({
            "vocab_size": 32128, "d_model": 512, "d_ff": 2048, "d_kv": 64, "num_layers": 6,
            "num_heads": 8, "relative_attention_num_buckets": 32, "layer_norm_epsilon": 1e-6,
            "relative_attention_max_distance": 128, "feed_forward_proj": "relu",
        });
        let fixed = json!({
            "model_type": "t5", "feed_forward_proj": "gated-gelu", "dense_act_fn": "gelu_new",
            "is_decoder": false,
        });
        let keys: T5Keys = Keys(&completed(config, defaults, &fixed)?).read()?;
        let num_buckets = keys.relative_attention_num_buckets.get();
        let max_distance = keys.relative_attention_max_distance.get();
        if !(1..max_distance).contains(&(num_buckets / 4)) {
            return Err(format!("{num_buckets} buckets cannot cover a distance of {max_distance}"));
        }
        Ok(Self {
            vocab_size: keys.vocab_size.get(),
            hidden_size: keys.d_model.get(),
            intermediate_size: keys.d_ff.get(),
            num_layers: keys.num_layers.at_most("num_layers", MAX_LAYERS)?,
            num_heads: keys.num_heads.get(),
            head_dim: keys.d_kv.get(),
            num_buckets,
            max_distance,
            norm_eps: keys.layer_norm_epsilon,
        })
    }
}

impl TowerConfig {
    /// `processor` is `preprocessor_config.json`, or an empty object.
    pub(super) fn parse(model: &Value, processor: &Value) -> Result<Self> {
        let config = model.get("vision_config").ok_or_else(|| missing("vision_config"))?;
        let defaults = json!({
            "depth": 32, "hidden_size": 3584, "intermediate_size": 3420, "num_heads": 16,
            "window_size": 112, "fullatt_block_indexes": [7, 15, 23, 31],
        });
        let fixed = json!({
            "hidden_act": "silu", "in_channels": 3, "patch_size": 14, "spatial_merge_size": 2,
            "temporal_patch_size": 2,
        });
        let keys: TowerKeys = Keys(&completed(config, defaults, &fixed)?).read()?;
        let (hidden_size, num_heads) = (keys.hidden_size.get(), keys.num_heads.get());
        if !hidden_size.is_multiple_of(4 * num_heads) {
            return Err(format!("{num_heads} heads of {hidden_size} cannot turn on two axes"));
        }
        if !keys.window_size.get().is_multiple_of(28) {
            return Err("window_size must be a multiple of 28".into());
        }
        let pixels = Self::processor(processor)
            .map_err(|reason| format!("its preprocessor_config.json: {reason}"))?;
        Ok(Self {
            depth: keys.depth.at_most("depth", MAX_LAYERS)?,
            hidden_size,
            intermediate_size: keys.intermediate_size.get(),
            num_heads,
            patch_size: 14,
            temporal_patch_size: 2,
            merge_size: 2,
            window_size: keys.window_size.get(),
            full_attention: keys.fullatt_block_indexes,
            rope_theta: config["rope_parameters"]["rope_theta"].as_f64().unwrap_or(10_000.0),
            image_mean: pixels.image_mean,
            image_std: pixels.image_std,
            min_pixels: pixels.min_pixels.get(),
            max_pixels: pixels.max_pixels.get(),
        })
    }

    fn processor(config: &Value) -> Result<ProcessorKeys> {
        let edge = |key: &str, default: u64| config["size"][key].as_u64().unwrap_or(default);
        let defaults = json!({
            "image_mean": [0.481_454_66, 0.457_827_5, 0.408_210_73],
            "image_std": [0.268_629_54, 0.261_302_58, 0.275_777_11],
            "min_pixels": edge("shortest_edge", 3136),
            "max_pixels": edge("longest_edge", 12_845_056),
        });
        let fixed = json!({
            "do_resize": true, "do_rescale": true, "do_normalize": true, "resample": 3,
            "patch_size": 14, "merge_size": 2, "temporal_patch_size": 2,
        });
        Keys(&completed(config, defaults, &fixed)?).read()
    }
}

/// A language model of type `given`, read as the plain decoder `model_type`.
fn decoder(config: &Value, given: &str, model_type: &str) -> Result<Box<ModelConfig>> {
    completed(config, json!({}), &json!({"model_type": given}))?;
    let mut flat = parse_config(config.to_string().as_bytes())?;
    (flat["model_type"], flat["outer_model_type"]) = (model_type.into(), Value::Null);
    let decoder = ModelConfig::parse(&flat)?;
    let slides = |mixer: &MixerConfig| match mixer {
        MixerConfig::Attention(attention) => attention.sliding_window.is_some(),
        _ => false,
    };
    if decoder.layers.iter().filter_map(|layer| layer.mixer.as_ref()).any(slides) {
        return Err("use_sliding_window is not supported".into());
    }
    Ok(Box::new(decoder))
}

impl TextEncoderConfig {
    pub(super) fn qwen_vl(config: &Value, tower: Option<TowerConfig>) -> Result<Self> {
        let decoder = decoder(config, "qwen2_5_vl", "qwen2")?;
        let Some(MixerConfig::Attention(attention)) = &decoder.layers[0].mixer else {
            unreachable!("Qwen2's layers attend");
        };
        let section = attention.rope.and_then(|rope| rope.mrope_section);
        let pairs = section.map(|pairs| pairs.into_iter().fold(0, usize::saturating_add));
        if pairs != Some(attention.head_dim / 2) {
            return Err(format!("mrope_section must add up to {}", attention.head_dim / 2));
        }
        Ok(Self::Qwen25Vl { decoder, tower })
    }

    /// Z-Image reads the state before the last layer.
    pub(super) fn qwen3(config: &Value, is_klein: bool) -> Result<Self> {
        let mut decoder = decoder(config, "qwen3", "qwen3")?;
        let count = decoder.layers.len();
        let output_layers = if is_klein { KLEIN_LAYERS.to_vec() } else { vec![count.max(2) - 1] };
        let last = output_layers[output_layers.len() - 1];
        // transformers gives the very last state only after the final norm.
        if last >= count {
            return Err(format!("num_hidden_layers must be more than {last}"));
        }
        decoder.layers.truncate(last);
        Ok(Self::Qwen3 { decoder, output_layers })
    }

    /// Of what the transformer is given: the states, and any pooled vector.
    pub fn widths(&self) -> (usize, Option<usize>) {
        match self {
            Self::ClipAndT5 { clip, t5 } => (t5.hidden_size, Some(clip.hidden_size)),
            Self::Qwen25Vl { decoder, .. } => (decoder.hidden_size, None),
            Self::Qwen3 { decoder, output_layers } => {
                (decoder.hidden_size * output_layers.len(), None)
            }
        }
    }
}
