//! Idefics3 and SmolVLM: SigLIP on square tiles, then one projection of each token's patches.

use exo_checkpoint::Idefics3VisionConfig;

use super::model::{Projector, TowerSource, VisionModel};
use super::positions::{Interpolation, PositionEmbedding};
use super::vit::{self, LayerNames};
use crate::error::Result;
use crate::layers::{Embedding, Linear};

const NAMES: LayerNames = LayerNames {
    norms: ["layer_norm1", "layer_norm2"],
    qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    output: "self_attn.out_proj",
    mlp: ["mlp.fc1", "mlp.fc2"],
};

pub(super) fn build(source: &TowerSource, config: Idefics3VisionConfig) -> Result<VisionModel> {
    let hidden_size = config.vit.hidden_size;
    let tower = source.under(&["model.vision_model", "vision_model"]);
    let side = config.image_size / source.processor.patch;
    let table =
        Embedding::load(&tower.at("embeddings.position_embedding"), side * side, hidden_size)?;

    let norm = vit::norm(&tower.at("post_layernorm"), config.vit)?;
    let merged = source.patches_per_token();
    let connector = source.under(&["model.connector", "connector"]).at("modality_projection.proj");
    let connector =
        Linear::replicated(&connector, [source.text_hidden_size, merged * hidden_size])?;
    let projector: Projector =
        Box::new(move |patches| connector.forward(&vit::merge(&norm.forward(patches)?, merged)?));
    Ok(VisionModel {
        patch_embed: vit::patch_embed(
            source,
            &tower.at("embeddings.patch_embedding"),
            hidden_size,
            None,
        )?,
        positions: PositionEmbedding::Interpolated(table, side, Interpolation::Bilinear),
        rope: None,
        sublayers: vit::sublayers(&tower.at("encoder.layers"), config.vit, &NAMES)?,
        projectors: vec![(2 * config.vit.num_layers, projector)],
        widths: config.vit.into(),
    })
}
