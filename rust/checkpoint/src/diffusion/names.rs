//! From the names that a file has to those of diffusers' published checkpoints.

use super::component::{Component, Layout};
use super::family::Architecture;

/// Each replaces the first match, in a name that has been given a leading dot. `^` anchors it.
type Renames = &'static [(&'static str, &'static str)];

const FLUX1: Renames = &[(".linear1.", ".net.0.proj."), (".linear2.", ".net.2.")];
const FLUX2: Renames = &[
    ("^.time_guidance_embed.linear_", ".time_guidance_embed.timestep_embedder.linear_"),
    ("^.time_guidance_embed.guidance_", ".time_guidance_embed.guidance_embedder."),
];
const QWEN_IMAGE: Renames = &[
    ("_mod_linear.", "_mod.1."),
    ("_ff.mlp_in.", "_mlp.net.0.proj."),
    ("_ff.mlp_out.", "_mlp.net.2."),
    (".attn_to_out.", ".to_out."),
];
const Z_IMAGE: Renames = &[
    ("^.t_embedder.linear1.", ".t_embedder.mlp.0."),
    ("^.t_embedder.linear2.", ".t_embedder.mlp.2."),
    (".2-1.adaLN_modulation.0.", ".2-1.adaLN_modulation.1."),
];
const T5: Renames = &[
    ("^.t5_blocks.", ".encoder.block."),
    (".attention.", ".layer.0."),
    (".ff.", ".layer.1."),
    ("^.final_layer_norm.", ".encoder.final_layer_norm."),
];
/// This and the next two also cover what transformers 5 saves, and a model without its head.
const CLIP: Renames = &[("^.text_model.", "."), ("^.", ".text_model.")];
const QWEN_VL: Renames = &[
    ("^.encoder.", ".model."),
    ("^.model.visual.", ".visual."),
    ("^.model.language_model.", ".model."),
    (".merger.mlp_0.", ".merger.mlp.0."),
    (".merger.mlp_1.", ".merger.mlp.2."),
];
const QWEN3: Renames = &[("^.model.", "."), ("^.", ".model."), ("^.model.lm_head.", ".lm_head.")];
const KL_VAE: Renames = &[
    (".conv2d.", "."),
    (".conv_in.conv.", ".conv_in."),
    (".conv_out.conv.", ".conv_out."),
    (".conv_norm_out.norm.", ".conv_norm_out."),
];
const QWEN_VAE: Renames = &[
    (".conv3d.", "."),
    (".skip_conv.", ".conv_shortcut."),
    (".resample_conv.", ".resample.1."),
    ("^.decoder.up_block", ".decoder.up_blocks."),
    (".norm.weight", ".norm.gamma"),
    (".norm1.weight", ".norm1.gamma"),
    (".norm2.weight", ".norm2.gamma"),
    (".norm_out.weight", ".norm_out.gamma"),
];

pub(super) fn published(
    name: &str,
    architecture: Architecture,
    component: Component,
    layout: Layout,
) -> String {
    use Architecture::{Flux1, Flux2, QwenImage, ZImage};
    match (component, architecture, layout) {
        (Component::TextEncoder, Flux1, _) => renamed(name, CLIP),
        (Component::TextEncoder, QwenImage, _) => renamed(name, QWEN_VL),
        (Component::TextEncoder, ZImage | Flux2, _) => renamed(name, QWEN3),
        (_, _, Layout::Diffusers) => name.to_owned(),
        (Component::TextEncoder2, ..) => renamed(name, T5),
        (Component::Transformer, Flux1, _) => renamed(name, FLUX1),
        (Component::Transformer, QwenImage, _) => renamed(name, QWEN_IMAGE),
        (Component::Transformer, ZImage, _) => renamed(name, Z_IMAGE),
        (Component::Transformer, Flux2, _) if name.starts_with("transformer_blocks.") => {
            renamed(name, &[(".to_out.", ".to_out.0.")])
        }
        (Component::Transformer, Flux2, _) => renamed(name, FLUX2),
        (Component::Vae, Flux1 | ZImage, _) => renamed(name, KL_VAE),
        (Component::Vae, Flux2, _) => renamed(name, &[(".to_out.", ".to_out.0.")]),
        (Component::Vae, QwenImage, _) => {
            let name = renamed(name, QWEN_VAE);
            flattened(&name).unwrap_or(name)
        }
    }
}

fn renamed(name: &str, renames: Renames) -> String {
    let mut name = format!(".{name}");
    for (from, to) in renames {
        name = match from.strip_prefix('^') {
            Some(start) if !name.starts_with(start) => continue,
            start => name.replacen(start.unwrap_or(from), to, 1),
        };
    }
    name.split_off(1)
}

/// Qwen's encoder is one list, in which each level has two residual blocks and a downsampler.
fn flattened(name: &str) -> Option<String> {
    let mut path = name.strip_prefix("encoder.down_blocks.")?.splitn(4, '.');
    let level: u16 = path.next()?.parse().ok()?;
    let place = match (path.next()?, path.next()?) {
        ("resnets", "0") => 0,
        ("resnets", "1") => 1,
        ("downsamplers", "0") => 2,
        _ => return None,
    };
    Some(format!("encoder.down_blocks.{}.{}", 3 * u32::from(level) + place, path.next()?))
}
