//! Qwen3-VL, and Qwen3.5 and 3.6. The first also taps some middle layers, whose features the
//! language model's first layers add to the image's tokens.

use super::parts::{Names, Projector, Shape, merge, patch_projection};
use super::places::{Blend, Positions, Turning};
use super::{Exit, Network, Plan};
use crate::layers::{Activation, Embedding, Gate, LayerNorm, Rope};
use crate::seeing::tapped_layers;
use crate::weights::Weights;
use crate::{Error, Result};

const EPSILON: f32 = 1e-6;
const NAMES: Names = Names {
    norms: ["norm1", "norm2"],
    inputs: &["attn.qkv"],
    output: "attn.proj",
    mlp: ["mlp.linear_fc1", "mlp.linear_fc2"],
};

pub(super) fn build(plan: &Plan) -> Result<Network> {
    if Rope::sections(plan.weights.config())?.is_none() {
        return Err(Error::Config("mrope_section is missing".into()));
    }
    let shape @ Shape { width, .. } = Shape {
        width: plan.size(["hidden_size"], 1152)?,
        inner: plan.size(["intermediate_size"], 4304)?,
        heads: plan.size(["num_heads"], 16)?,
        epsilon: EPSILON,
        gate: Activation::gelu_of(plan.config, Gate::TanhGelu)?,
    };
    let tower = plan.under(&["model.visual", "vision_tower", "visual"]);
    let entries = plan.size(["num_position_embeddings"], 2304)?;
    let table = Embedding::load(&tower.at("pos_embed"), entries, width)?;
    let (count, frames) = (plan.size(["depth"], 27)?, plan.size(["temporal_patch_size"], 2)?);

    let mut exits = vec![(2 * count, merger(plan, &tower.at("merger"), width, false)?)];
    for (index, layer) in tapped_layers(plan.weights.config()).into_iter().enumerate() {
        if layer >= count {
            return Err(Error::Config(format!("deepstack_visual_indexes: no layer is {layer}")));
        }
        let weights = tower.at("deepstack_merger_list").at(index);
        exits.push((2 * (layer + 1), merger(plan, &weights, width, true)?));
    }
    Ok(Network {
        patches: patch_projection(plan, &tower.at("patch_embed.proj"), width, Some(frames))?,
        positions: Positions::Stretched(table, entries.isqrt(), Blend::Linear),
        turning: Some(Turning::new(plan.config, shape.head_width()?, 10_000.0, 0, false)?),
        halves: shape.layers(&tower.at("blocks"), count, &NAMES)?,
        exits,
    })
}

/// A tap normalises a token's patches together, and the last merger each alone.
fn merger(plan: &Plan, weights: &Weights, width: usize, is_tap: bool) -> Result<Exit> {
    let (before, after) = if is_tap { (plan.merged(), 1) } else { (1, plan.merged()) };
    let norm = LayerNorm::load(&weights.at("norm"), before * width, EPSILON)?;
    let projector =
        Projector::load(plan, ["linear_fc1", "linear_fc2"].map(|it| weights.at(it)), width)?;
    Ok(Box::new(move |it| projector.forward(&merge(&norm.forward(&merge(it, before)?)?, after)?)))
}
