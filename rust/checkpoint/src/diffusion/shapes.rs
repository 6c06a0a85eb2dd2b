//! The configs that mflux leaves out, made from tensors' shapes. What those cannot tell is as
//! published.

use serde_json::{Value, json};

use super::component::{Component, Stored};
use super::family::Architecture;
use super::vae::LEVELS;
use crate::keys::Result;

/// Of mflux's quantisation.
const GROUP: usize = 64;

/// `name` is the model's, in lower case. A transformer's needs only one whole block to be here.
pub(super) fn config(
    stored: &Stored,
    architecture: Architecture,
    component: Component,
    name: &str,
) -> Result<Value> {
    let shapes = Shapes(stored);
    match (component, architecture) {
        (Component::Transformer, _) => shapes.transformer(architecture, name),
        (Component::TextEncoder, Architecture::Flux1) => shapes.clip(),
        (Component::TextEncoder, Architecture::QwenImage) => shapes.qwen_vl(),
        (Component::TextEncoder, _) => shapes.qwen3(),
        (Component::TextEncoder2, _) => shapes.t5(),
        (Component::Vae, _) => shapes.vae(architecture),
    }
}

struct Shapes<'a>(&'a Stored);

impl Shapes<'_> {
    /// Of the first tensor here whose name ends so.
    fn axis(&self, end: &str, axis: usize) -> Result<usize> {
        let mut named = self.0.tensors.iter().filter(|(name, _)| name.ends_with(end));
        let size = named.find_map(|(_, tensor)| tensor.entry.as_ref()?.shape.get(axis).copied());
        size.filter(|size| (1..1 << 28).contains(size))
            .ok_or_else(|| format!("it has no usable tensor {end}"))
    }

    fn rows(&self, module: &str) -> Result<usize> {
        self.axis(&format!("{module}.weight"), 0)
    }

    fn columns(&self, module: &str) -> Result<usize> {
        let weight = format!("{module}.weight");
        let scales = format!("{module}.scales");
        if self.0.tensors.keys().any(|name| name.ends_with(&scales)) {
            return Ok(self.axis(&scales, 1)? * GROUP);
        }
        self.axis(&weight, 1)
    }

    /// The length of a list of modules.
    fn count(&self, list: &str) -> usize {
        let index = |name: &String| {
            name.strip_prefix(list)?.strip_prefix('.')?.split('.').next()?.parse::<u16>().ok()
        };
        self.0.tensors.keys().filter_map(index).max().map_or(0, |last| usize::from(last) + 1)
    }

    fn transformer(&self, architecture: Architecture, name: &str) -> Result<Value> {
        let head_dim = self.rows("norm_q")?;
        let hidden_size = self.rows("to_q").or_else(|_| self.rows("attn.to_out"))?;
        let [first, single] = architecture.block_lists().map(|list| self.count(list));
        let axes = |sixteenths: &[usize]| -> Vec<usize> {
            sixteenths.iter().map(|share| share * head_dim / 16).collect()
        };
        // A later rank lacks the input layers, and has no use for what they tell.
        let columns = |module: &str| self.columns(module).ok();
        if architecture == Architecture::ZImage {
            return Ok(json!({
                "dim": hidden_size, "n_heads": hidden_size / head_dim, "n_refiner_layers": first,
                "n_layers": single, "axes_dims": axes(&[4, 6, 6]),
                "cap_feat_dim": columns("cap_embedder.1"),
            }));
        }
        let is_flux2 = architecture == Architecture::Flux2;
        Ok(json!({
            "num_layers": first, "num_single_layers": single, "attention_head_dim": head_dim,
            "num_attention_heads": hidden_size / head_dim,
            "axes_dims_rope": axes(if is_flux2 { &[4, 4, 4, 4] } else { &[2, 7, 7] }),
            "in_channels": columns("x_embedder").or(columns("img_in")),
            "joint_attention_dim": columns("context_embedder").or(columns("txt_in")),
            "pooled_projection_dim": columns("text_embedder.linear_1"),
            "guidance_embeds": self.0.tensors.keys().any(|name| name.contains("guidance_embedder")),
            "zero_cond_t": name.contains("2511"),
        }))
    }

    fn clip(&self) -> Result<Value> {
        let hidden_size = self.rows("final_layer_norm")?;
        Ok(json!({
            "vocab_size": self.rows("token_embedding")?, "hidden_size": hidden_size,
            "intermediate_size": self.rows("fc1")?, "num_attention_heads": hidden_size / 64,
            "num_hidden_layers": self.count("text_model.encoder.layers"),
        }))
    }

    fn t5(&self) -> Result<Value> {
        let num_heads = self.columns("relative_attention_bias")?;
        Ok(json!({
            "vocab_size": self.rows("shared")?, "d_model": self.rows("final_layer_norm")?,
            "d_ff": self.rows("wi_0")?, "d_kv": self.rows("SelfAttention.q")? / num_heads,
            "num_heads": num_heads, "num_layers": self.count("encoder.block"),
            "relative_attention_num_buckets": self.rows("relative_attention_bias")?,
            "feed_forward_proj": "gated-gelu",
        }))
    }

    fn decoder(&self, head_dim: usize) -> Result<Value> {
        Ok(json!({
            "vocab_size": self.rows("embed_tokens")?, "hidden_size": self.rows("input_layernorm")?,
            "intermediate_size": self.rows("model.layers.0.mlp.up_proj")?, "head_dim": head_dim,
            "num_attention_heads": self.rows("q_proj")? / head_dim,
            "num_key_value_heads": self.rows("k_proj")? / head_dim,
            "num_hidden_layers": self.count("model.layers"), "rope_theta": 1e6,
        }))
    }

    fn qwen3(&self) -> Result<Value> {
        self.decoder(self.rows("q_norm")?)
    }

    fn qwen_vl(&self) -> Result<Value> {
        let mut config = self.decoder(128)?;
        config["rope_scaling"] = json!({"type": "mrope", "mrope_section": [16, 24, 24]});
        if self.0.has_under("visual.") {
            let (hidden_size, depth) = (self.rows("ln_q")?, self.count("visual.blocks"));
            config["vision_config"] = json!({
                "depth": depth, "hidden_size": hidden_size, "num_heads": hidden_size / 80,
                "intermediate_size": self.rows("visual.blocks.0.mlp.up_proj")?,
                "fullatt_block_indexes": (7..depth).step_by(8).collect::<Vec<_>>(),
            });
        }
        Ok(config)
    }

    fn vae(&self, architecture: Architecture) -> Result<Value> {
        let layers = self.count("decoder.up_blocks.0.resnets").saturating_sub(1);
        let latent_channels = self.axis("decoder.conv_in.weight", 3);
        let decoder: Vec<usize> = (0..LEVELS)
            .rev()
            .map(|level| self.rows(&format!("decoder.up_blocks.{level}.resnets.0.conv1")))
            .collect::<Result<_>>()?;
        if architecture == Architecture::QwenImage {
            let multiples: Vec<_> = decoder.iter().map(|width| width / decoder[0]).collect();
            return Ok(json!({
                "base_dim": decoder[0], "dim_mult": multiples, "num_res_blocks": layers,
                "z_dim": self.axis("decoder.conv_in.weight", 4)?,
            }));
        }
        let encoder: Vec<usize> = (0..LEVELS)
            .map(|level| self.rows(&format!("encoder.down_blocks.{level}.resnets.0.conv1")))
            .collect::<Result<_>>()?;
        Ok(json!({
            "block_out_channels": encoder, "decoder_block_out_channels": decoder,
            "layers_per_block": layers, "latent_channels": latent_channels?,
            "use_quant_conv": self.0.has_under("quant_conv."),
            "use_post_quant_conv": self.0.has_under("post_quant_conv."),
            "scaling_factor": 0.3611, "shift_factor": 0.1159,
        }))
    }
}
