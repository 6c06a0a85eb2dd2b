//! MoonViT, of Kimi K2.5 and later.

use exo_checkpoint::KimiVisionConfig;

use super::model::{Projector, TowerSource, VisionModel};
use super::positions::{Axis, Interpolation, PairLayout, PositionEmbedding, VisionRope};
use super::vit::{self, LayerNames, MlpProjector};
use crate::error::Result;
use crate::layers::{Embedding, LayerNorm};
use crate::load::StoredMatrix;
use crate::mlx::ffi;

const NAMES: LayerNames = LayerNames {
    norms: ["norm0", "norm1"],
    qkv: &["wqkv"],
    output: "wo",
    mlp: ["mlp.fc0", "mlp.fc1"],
};
const CONVERTED_NAMES: LayerNames = LayerNames { qkv: &["attn.wqkv"], output: "attn.wo", ..NAMES };

pub(super) fn build(source: &TowerSource, config: KimiVisionConfig) -> Result<VisionModel> {
    let hidden_size = config.vit.hidden_size;
    let tower = source.weights.at("vision_tower");
    let encoder = source.under(&["vision_tower.encoder", "vision_tower"]);
    let is_converted = StoredMatrix::exists(&encoder.at("blocks.0.attn.wqkv"));
    let names = if is_converted { CONVERTED_NAMES } else { NAMES };
    let side = config.pos_emb_height;
    let table = tower.floats("patch_embed.pos_emb.weight", &[side, side, hidden_size], None)?;
    let table = Embedding::from_array(&tower, table.reshape(&[-1, ffi::dim(hidden_size)])?)?;

    let mm_projector = source.weights.at("mm_projector");
    let final_norm = vit::norm(&encoder.at("final_layernorm"), config.vit)?;
    let pre_norm =
        LayerNorm::load(&mm_projector.at("pre_norm"), hidden_size, config.projector_ln_eps)?;
    let places = ["proj.0", "proj.2"].map(|name| mm_projector.at(name));
    let mlp = MlpProjector::load(source, places, hidden_size)?;
    let merged = source.patches_per_token();
    let projector: Projector = Box::new(move |patches| {
        let normed = pre_norm.forward(&final_norm.forward(patches)?)?;
        mlp.forward(&vit::merge(&normed, merged)?)
    });
    let head_dim = config.vit.head_dim();
    Ok(VisionModel {
        patch_embed: vit::patch_embed(source, &tower.at("patch_embed.proj"), hidden_size, None)?,
        positions: PositionEmbedding::Interpolated(table, side, Interpolation::Bicubic),
        rope: Some(VisionRope::new(
            head_dim,
            config.rope_theta,
            Axis::Column,
            PairLayout::Interleaved,
        )),
        sublayers: vit::sublayers(&encoder.at("blocks"), config.vit, &names)?,
        projectors: vec![(2 * config.vit.num_layers, projector)],
        widths: config.vit.into(),
    })
}
