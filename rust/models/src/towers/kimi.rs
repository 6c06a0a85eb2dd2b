//! MoonViT, of Kimi K2.5 and later.

use super::parts::{Names, Projector, Shape, merge, patch_projection};
use super::places::{Blend, Positions, Turning};
use super::{Exit, Network, Plan};
use crate::layers::{Activation, Embedding, Gate, LayerNorm, Stored};
use crate::{Result, ffi};

const NAMES: Names = Names {
    norms: ["norm0", "norm1"],
    inputs: &["wqkv"],
    output: "wo",
    mlp: ["mlp.fc0", "mlp.fc1"],
};
const CONVERTED_NAMES: Names = Names { inputs: &["attn.wqkv"], output: "attn.wo", ..NAMES };

pub(super) fn build(plan: &Plan) -> Result<Network> {
    let shape @ Shape { width, .. } = Shape {
        width: plan.size(["vt_hidden_size", "hidden_size"], 1152)?,
        inner: plan.size(["vt_intermediate_size", "intermediate_size"], 4304)?,
        heads: plan.size(["vt_num_attention_heads", "num_attention_heads", "num_heads"], 16)?,
        epsilon: 1e-5,
        gate: Activation::gelu_of(plan.config, Gate::TanhGelu)?,
    };
    let tower = plan.weights.at("vision_tower");
    let encoder = plan.under(&["vision_tower.encoder", "vision_tower"]);
    let is_converted = Stored::exists(&encoder.at("blocks.0.attn.wqkv"));
    let names = if is_converted { CONVERTED_NAMES } else { NAMES };
    let side = plan.size(["init_pos_emb_height", "pos_emb_height"], 64)?;
    let table = tower.floats("patch_embed.pos_emb.weight", &[side, side, width], None)?;
    let table = Embedding::from_array(&tower, table.reshape(&[-1, ffi::dim(width)])?)?;
    let count = plan.size(["vt_num_hidden_layers", "num_hidden_layers", "depth"], 27)?;

    let (bridge, merged) = (plan.weights.at("mm_projector"), plan.merged());
    let last = shape.norm(&encoder.at("final_layernorm"))?;
    let epsilon = plan.config.or("projector_ln_eps", 1e-5)?;
    let first = LayerNorm::load(&bridge.at("pre_norm"), width, epsilon)?;
    let projector = Projector::load(plan, ["proj.0", "proj.2"].map(|it| bridge.at(it)), width)?;
    let exit: Exit =
        Box::new(move |it| projector.forward(&merge(&first.forward(&last.forward(it)?)?, merged)?));
    Ok(Network {
        patches: patch_projection(plan, &tower.at("patch_embed.proj"), width, None)?,
        positions: Positions::Stretched(table, side, Blend::Cubic),
        turning: Some(Turning::new(plan.config, shape.head_width()?, 10_000.0, 1, true)?),
        halves: shape.layers(&encoder.at("blocks"), count, &names)?,
        exits: vec![(2 * count, exit)],
    })
}
