//! Qwen3-VL, and Qwen3.5 and 3.6. The first also has DeepStack: it projects some middle layers too,
//! whose features the language model's first layers add to the image's tokens.

use exo_checkpoint::{QwenVisionConfig, VitConfig};

use super::model::{Projector, TowerSource, VisionModel};
use super::positions::{Axis, Interpolation, PairLayout, PositionEmbedding, VisionRope};
use super::vit::{self, LayerNames, MlpProjector};
use crate::error::Result;
use crate::layers::{Embedding, LayerNorm, Weights};

const NAMES: LayerNames = LayerNames {
    norms: ["norm1", "norm2"],
    qkv: &["attn.qkv"],
    output: "attn.proj",
    mlp: ["mlp.linear_fc1", "mlp.linear_fc2"],
};

/// What a merger normalises together.
enum NormOf {
    EachPatch,
    EachToken,
}

pub(super) fn build(source: &TowerSource, config: QwenVisionConfig) -> Result<VisionModel> {
    let VitConfig { num_layers, hidden_size, .. } = config.vit;
    let tower = source.under(&["model.visual", "vision_tower", "visual"]);
    let entries = config.num_position_embeddings;
    let table = Embedding::load(&tower.at("pos_embed"), entries, hidden_size)?;

    let last = merger(source, &tower.at("merger"), config.vit, NormOf::EachPatch)?;
    let mut projectors = vec![(2 * num_layers, last)];
    for (index, layer) in config.deepstack_visual_indexes.iter().enumerate() {
        let weights = tower.at("deepstack_merger_list").at(index);
        projectors
            .push((2 * (layer + 1), merger(source, &weights, config.vit, NormOf::EachToken)?));
    }
    let frames = Some(config.temporal_patch_size);
    let head_dim = config.vit.head_dim();
    Ok(VisionModel {
        patch_embed: vit::patch_embed(source, &tower.at("patch_embed.proj"), hidden_size, frames)?,
        positions: PositionEmbedding::Interpolated(table, entries.isqrt(), Interpolation::Bilinear),
        rope: Some(VisionRope::new(head_dim, config.rope_theta, Axis::Row, PairLayout::Halves)),
        sublayers: vit::sublayers(&tower.at("blocks"), config.vit, &NAMES)?,
        projectors,
        widths: config.vit.into(),
    })
}

fn merger(
    source: &TowerSource,
    weights: &Weights,
    config: VitConfig,
    norm_of: NormOf,
) -> Result<Projector> {
    // How many patches are merged before the norm, and how many after it.
    let (before, after) = match norm_of {
        NormOf::EachPatch => (1, source.patches_per_token()),
        NormOf::EachToken => (source.patches_per_token(), 1),
    };
    let norm = LayerNorm::load(&weights.at("norm"), before * config.hidden_size, config.norm_eps)?;
    let places = ["linear_fc1", "linear_fc2"].map(|name| weights.at(name));
    let mlp = MlpProjector::load(source, places, config.hidden_size)?;
    Ok(Box::new(move |patches| {
        let normed = norm.forward(&vit::merge(patches, before)?)?;
        mlp.forward(&vit::merge(&normed, after)?)
    }))
}
