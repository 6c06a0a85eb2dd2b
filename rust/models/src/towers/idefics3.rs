//! Idefics3 and SmolVLM: SigLIP on square tiles, then one projection of each token's patches.

use super::parts::{Names, Shape, merge, patch_projection};
use super::places::{Blend, Positions};
use super::{Exit, Network, Plan};
use crate::Result;
use crate::layers::{Activation, Embedding, Gate, Linear, Split};

const NAMES: Names = Names {
    norms: ["layer_norm1", "layer_norm2"],
    inputs: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    output: "self_attn.out_proj",
    mlp: ["mlp.fc1", "mlp.fc2"],
};

pub(super) fn build(plan: &Plan) -> Result<Network> {
    let shape @ Shape { width, .. } = Shape {
        width: plan.size(["hidden_size"], 1152)?,
        inner: plan.size(["intermediate_size"], 3072)?,
        heads: plan.size(["num_attention_heads"], 16)?,
        epsilon: plan.config.or("layer_norm_eps", 1e-6)?,
        gate: Activation::gelu_of(plan.config, Gate::TanhGelu)?,
    };
    let tower = plan.under(&["model.vision_model", "vision_model"]);
    let side = plan.size(["image_size"], 224)? / plan.processor.patch;
    let table = Embedding::load(&tower.at("embeddings.position_embedding"), side * side, width)?;
    let count = plan.size(["num_hidden_layers"], 12)?;

    let (norm, merged) = (shape.norm(&tower.at("post_layernorm"))?, plan.merged());
    let connector = plan.under(&["model.connector", "connector"]).at("modality_projection.proj");
    let connector = Linear::load(&connector, [plan.output, merged * width], false, Split::Whole)?;
    let exit: Exit = Box::new(move |it| connector.forward(&merge(&norm.forward(it)?, merged)?));
    Ok(Network {
        patches: patch_projection(plan, &tower.at("embeddings.patch_embedding"), width, None)?,
        positions: Positions::Stretched(table, side, Blend::Linear),
        turning: None,
        halves: shape.layers(&tower.at("encoder.layers"), count, &NAMES)?,
        exits: vec![(2 * count, exit)],
    })
}
