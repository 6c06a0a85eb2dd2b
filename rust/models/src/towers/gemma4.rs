//! Gemma 4's tower, whose layers are like those of its language model. A token is the mean of
//! its patches.

use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

use super::places::{Positions, Turning};
use super::{Exit, Half, Network, Plan};
use crate::layers::{
    Activation, AttentionShape, Embedding, Gate, Linear, MutualAttention, RmsNorm, Split,
};
use crate::weights::{Slice, Weights};
use crate::{Error, Result, ffi};

#[derive(Clone, Copy)]
struct Gemma {
    width: usize,
    inner: usize,
    attention: AttentionShape,
    epsilon: f32,
    clips: bool,
}

pub(super) fn build(plan: &Plan) -> Result<Network> {
    plan.config.require("hidden_activation", "gelu_pytorch_tanh")?;
    let (heads, head_width) =
        (plan.size(["num_attention_heads"], 12)?, plan.size(["head_dim"], 64)?);
    let kv_heads = plan.size(["num_key_value_heads"], heads)?;
    if !heads.is_multiple_of(kv_heads) {
        return Err(Error::Config(format!("{heads} heads cannot share {kv_heads} key heads")));
    }
    let turning = Turning::new(plan.config, head_width, 100.0, 1, false)?;
    let gemma @ Gemma { width, .. } = Gemma {
        width: plan.size(["hidden_size"], 768)?,
        inner: plan.size(["intermediate_size"], 3072)?,
        attention: AttentionShape {
            scale: 1.0,
            ..AttentionShape::new(heads, kv_heads, head_width)
        },
        epsilon: plan.config.or("rms_norm_eps", 1e-6)?,
        clips: plan.config.or("use_clipped_linears", false)?,
    };
    let tower = plan.under(&["model.vision_tower", "vision_tower"]);
    let (entrance, side) =
        (tower.at("patch_embedder"), plan.size(["position_embedding_size"], 10_240)?);
    let table = entrance.floats("position_embedding_table", &[2, side, width], None)?;
    let table = Embedding::from_array(&tower, table.reshape(&[-1, ffi::dim(width)])?)?;
    let mut halves = Vec::new();
    for index in 0..plan.size(["num_hidden_layers"], 16)? {
        let layer = tower.at("encoder.layers").at(index);
        halves.extend([gemma.attention(&layer)?, gemma.feed_forward(&layer)?]);
    }
    let shape = [width, 3 * plan.processor.patch.pow(2)];
    Ok(Network {
        patches: Linear::load(&entrance.at("input_proj"), shape, false, Split::Whole)?,
        positions: Positions::ByAxis(table, side),
        turning: Some(turning),
        exits: vec![(halves.len(), gemma.exit(plan, &tower)?)],
        halves,
    })
}

/// A projection whose inputs and outputs the smaller models hold within learned bounds.
struct Clipped {
    linear: Linear,
    bounds: Option<[Array; 4]>,
}

impl Clipped {
    fn forward(&self, input: &Array) -> Result<Array> {
        let Some([input_min, input_max, output_min, output_max]) = &self.bounds else {
            return self.linear.forward(input);
        };
        let output =
            self.linear.forward(&ops::minimum(ops::maximum(input, input_min)?, input_max)?)?;
        Ok(ops::minimum(ops::maximum(output, output_min)?, output_max)?)
    }
}

impl Gemma {
    fn linear(self, weights: &Weights, shape: [usize; 2], split: Split) -> Result<Clipped> {
        let bound = |name| weights.like_activations(&weights.scalar(name)?);
        let bounds = || -> Result<_> {
            Ok([
                bound("input_min")?,
                bound("input_max")?,
                bound("output_min")?,
                bound("output_max")?,
            ])
        };
        let linear = Linear::load(&weights.at("linear"), shape, false, split)?;
        Ok(Clipped { linear, bounds: self.clips.then(bounds).transpose()? })
    }

    /// `inner` between the norms that are called `names`, added to its input.
    fn half(self, layer: &Weights, names: [&str; 2], inner: Half) -> Result<Half> {
        let norm = |at: usize| RmsNorm::load(&layer.at(names[at]), self.width, self.epsilon);
        let (before, after) = (norm(0)?, norm(1)?);
        Ok(Box::new(move |hidden, angles| {
            Ok(hidden.add(after.forward(&inner(&before.forward(hidden)?, angles)?)?)?)
        }))
    }

    /// Each half of a head is rotated on its own. With its middle quarters swapped, in queries and
    /// keys alike, the head turns as a whole and the scores stay the same.
    fn swapped_quarters(self, heads: usize) -> Vec<Range<usize>> {
        let size = self.attention.key_width / 4;
        let quarters = (0..heads).flat_map(|head| [0, 2, 1, 3].map(|at| 4 * head + at));
        quarters.map(|quarter| quarter * size..(quarter + 1) * size).collect()
    }

    fn attention(self, layer: &Weights) -> Result<Half> {
        let AttentionShape { heads, kv_heads, key_width, .. } = self.attention;
        let weights = layer.at("self_attn");
        let turned = |name: &str, heads: usize| -> Result<_> {
            let order = Slice { axis: 0, ranges: self.swapped_quarters(1) };
            let scales =
                weights.floats(&format!("{name}_norm.weight"), &[key_width], Some(&order))?;
            let (place, rows) = (weights.at(format!("{name}_proj")), self.swapped_quarters(heads));
            let linear = self.linear(&place, [heads * key_width, self.width], Split::Rows(rows))?;
            Ok((linear, RmsNorm::new(layer, &ffi::to_floats(&scales)?, self.epsilon)?))
        };
        let whole = |name, shape| self.linear(&weights.at(name), shape, Split::Whole);
        let value = whole("v_proj", [kv_heads * key_width, self.width])?;
        let value = (value, RmsNorm::new(layer, &vec![1.0; key_width], self.epsilon)?);
        let inputs = [turned("q", heads)?, turned("k", kv_heads)?, value];
        let output = whole("o_proj", [self.width, heads * key_width])?;
        let attention = MutualAttention::new(layer, self.attention);
        let inner: Half = Box::new(move |input, angles| {
            let [queries, keys, values] =
                inputs.each_ref().map(|(linear, norm)| norm.forward(&linear.forward(input)?));
            output.forward(&attention.among_all([&queries?, &keys?, &values?], angles)?)
        });
        self.half(layer, ["input_layernorm", "post_attention_layernorm"], inner)
    }

    fn feed_forward(self, layer: &Weights) -> Result<Half> {
        let linear = |name, shape| self.linear(&layer.at("mlp").at(name), shape, Split::Whole);
        let wide = [self.inner, self.width];
        let (gate, up) = (linear("gate_proj", wide)?, linear("up_proj", wide)?);
        let down = linear("down_proj", [self.width, self.inner])?;
        let activation = Activation::new(layer, Gate::Gelu);
        let inner: Half = Box::new(move |input, _| {
            down.forward(&activation.apply(&gate.forward(input)?, &up.forward(input)?)?)
        });
        self.half(layer, ["pre_feedforward_layernorm", "post_feedforward_layernorm"], inner)
    }

    fn exit(self, plan: &Plan, tower: &Weights) -> Result<Exit> {
        let (width, dtype) = (self.width, tower.loader.dtype);
        let vector = |name| tower.floats(name, &[width], None);
        let standard = || -> Result<_> { Ok((vector("std_bias")?, vector("std_scale")?)) };
        let standard = plan.config.or("standardize", false)?.then(standard).transpose()?;
        let norm = RmsNorm::new(tower, &vec![1.0; width], self.epsilon)?;
        let place = plan.under(&["model.embed_vision", "embed_vision"]).at("embedding_projection");
        let projection = Linear::load(&place, [plan.output, width], false, Split::Whole)?;
        // The language model's first layer multiplies by this, which is meant for text alone.
        let scale = tower.like_activations(&Array::from_f32((plan.output as f32).sqrt()))?;
        let (by_token, gain) = (ffi::dims([plan.merged(), width]), (width as f32).sqrt());
        Ok(Box::new(move |patches| {
            // The values can pass float16's range until they are normalised.
            let patches =
                patches.as_dtype(Dtype::Float32)?.reshape(&[-1, by_token[0], by_token[1]])?;
            let mut tokens = patches.mean_axis(1, false)?.multiply(Array::from_f32(gain))?;
            if let Some((bias, scale)) = &standard {
                tokens = tokens.subtract(bias)?.multiply(scale)?;
            }
            Ok(projection.forward(&norm.forward(&tokens)?.as_dtype(dtype)?)?.divide(&scale)?)
        }))
    }
}
