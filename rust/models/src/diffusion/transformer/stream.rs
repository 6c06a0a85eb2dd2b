//! The weights that one kind of token meets in a block, before its attention and after.

use std::ops::Range;

use exo_checkpoint::diffusion::{Architecture, TransformerConfig};
use exo_checkpoint::{Activation as Named, MlpConfig};
use mlx_rs::{Array, ops};

use super::vectors::{self, CLEAN_TIME, SHARED_IMAGE, SHARED_SINGLE, SHARED_TEXT, TIME, one_plus};
use crate::error::Result;
use crate::layers::{Linear, Mlp, RmsNorm, Split, Weights};
use crate::load::{LinearShard, MlpParts};
use crate::mlx::ffi;
use crate::ops::{Activation, ModulationOp};

const Z_IMAGE_HEAD_EPS: f32 = 1e-5;

/// Of the queries', keys', values' and output's projections, and of the queries' and keys' norms.
const IMAGE_NAMES: [&str; 6] = ["to_q", "to_k", "to_v", "to_out.0", "norm_q", "norm_k"];
const TEXT_NAMES: [&str; 6] =
    ["add_q_proj", "add_k_proj", "add_v_proj", "to_add_out", "norm_added_q", "norm_added_k"];

pub(super) struct Stream {
    source: Source,
    form: Form,
    attention: Projections,
    mlp: Mlp,
    modulate: Box<dyn ModulationOp>,
    width: usize,
}

/// Where its modulation comes from.
enum Source {
    /// A projection of the time.
    Own(Linear),
    /// These of the step's vectors.
    Shared(Range<usize>),
    Unmodulated,
}

enum Form {
    /// Attention and then the MLP, each with a shift, a scale and a gate.
    Sequential,
    /// Both on the same input, with one of each.
    Parallel,
    /// Z-Image's: as `Sequential` without shifts, and with RMS norms on both sides of each.
    Sandwich { before: [Array; 2], after: [RmsNorm; 2] },
}

struct Projections {
    qkv: [Linear; 3],
    output: Linear,
    head_norms: [RmsNorm; 2],
}

/// What one step makes of a sublayer's norm and of its residual connection. Each is `[width]`.
pub(super) struct Modulation {
    weight: Array,
    /// Set for a layer norm.
    bias: Option<Array>,
    gate: Array,
}

/// Of the blocks' projections.
fn has_biases(config: &TransformerConfig) -> bool {
    matches!(config.architecture, Architecture::Flux1 | Architecture::QwenImage)
}

/// Of those before and after the blocks, and of the modulations.
pub(super) fn projection(
    weights: &Weights,
    config: &TransformerConfig,
    shape: [usize; 2],
) -> Result<Linear> {
    Linear::load(weights, shape, config.architecture != Architecture::Flux2, Split::Replicated)
}

fn mlp(weights: &Weights, config: &TransformerConfig) -> Result<Mlp> {
    let (names, activation) = match config.architecture {
        Architecture::Flux2 => (["linear_in", "linear_in", "linear_out"], Named::SwiGlu),
        Architecture::ZImage => (["w1", "w3", "w2"], Named::SwiGlu),
        _ => (["net.0.proj", "net.0.proj", "net.2"], Named::GeluTanh),
    };
    let (intermediate_size, bias) = (config.intermediate_size, has_biases(config));
    Mlp::named(
        weights,
        names,
        config.hidden_size,
        MlpConfig { intermediate_size, bias, activation },
    )
}

fn head_norms(
    weights: &Weights,
    config: &TransformerConfig,
    names: [&str; 2],
) -> Result<[RmsNorm; 2]> {
    let is_z_image = config.architecture == Architecture::ZImage;
    let eps = if is_z_image { Z_IMAGE_HEAD_EPS } else { config.norm_eps };
    let [queries, keys] = names.map(|name| RmsNorm::load(&weights.at(name), config.head_dim, eps));
    Ok([queries?, keys?])
}

fn square(weights: &Weights, config: &TransformerConfig) -> Result<Linear> {
    Linear::load(weights, [config.hidden_size; 2], has_biases(config), Split::Replicated)
}

impl Projections {
    fn load(weights: &Weights, config: &TransformerConfig, names: [&str; 6]) -> Result<Self> {
        let [q, k, v, output, q_norm, k_norm] = names;
        let square = |name| square(&weights.at(name), config);
        Ok(Self {
            qkv: [square(q)?, square(k)?, square(v)?],
            output: square(output)?,
            head_norms: head_norms(weights, config, [q_norm, k_norm])?,
        })
    }
}

impl Stream {
    /// A joint block's for the text, and for everything else.
    pub(super) fn joint(weights: &Weights, config: &TransformerConfig) -> Result<[Self; 2]> {
        let width = config.hidden_size;
        let load = |[modulation, feed_forward]: [&str; 2], names, shared| {
            let source = match config.architecture {
                Architecture::Flux2 => Source::Shared(shared),
                _ => Source::Own(projection(&weights.at(modulation), config, [6 * width, width])?),
            };
            let attention = Projections::load(&weights.at("attn"), config, names)?;
            let mlp = mlp(&weights.at(feed_forward), config)?;
            Result::<_>::Ok(Self::new(weights, config, source, Form::Sequential, attention, mlp))
        };
        let [text, image] = match config.architecture {
            Architecture::QwenImage => [["txt_mod.1", "txt_mlp"], ["img_mod.1", "img_mlp"]],
            _ => [["norm1_context.linear", "ff_context"], ["norm1.linear", "ff"]],
        };
        Ok([load(text, TEXT_NAMES, SHARED_TEXT)?, load(image, IMAGE_NAMES, SHARED_IMAGE)?])
    }

    /// A single block's, of FLUX.1 or FLUX.2. Its one output projection takes the attention's result
    /// beside the MLP's. Read as two, it spares joining them, and the MLP is an ordinary one.
    pub(super) fn parallel(weights: &Weights, config: &TransformerConfig) -> Result<Self> {
        let (width, inner, attn) =
            (config.hidden_size, config.intermediate_size, weights.at("attn"));
        let is_flux2 = config.architecture == Architecture::Flux2;
        let last = weights.at(if is_flux2 { "attn.to_out" } else { "proj_out" });
        let last_shape = [width, width + inner];
        let down_proj = Split::RowParallel(width..width + inner).find(&last, last_shape, false)?;
        let down_proj = LinearShard { with_bias: false, ..down_proj };
        let (source, [q, k, v], mlp) = if is_flux2 {
            let (fused, shape) = (attn.at("to_qkv_mlp_proj"), [3 * width + 2 * inner, width]);
            let qkv = [0, width, 2 * width].map(|first| {
                Linear::load(&fused, shape, false, Split::ColumnParallel(first..first + width))
            });
            let half =
                |first| Split::ColumnParallel(first..first + inner).find(&fused, shape, false);
            let (gate_proj, up_proj) = (Some(half(3 * width)?), half(3 * width + inner)?);
            let shards = MlpParts { gate_proj, up_proj, down_proj };
            (
                Source::Shared(SHARED_SINGLE),
                qkv,
                Mlp::from_shards(weights, &shards, Activation::SwiGlu)?,
            )
        } else {
            let modulation = projection(&weights.at("norm.linear"), config, [3 * width, width])?;
            let qkv = ["to_q", "to_k", "to_v"].map(|name| square(&attn.at(name), config));
            let up_proj = Split::Replicated.find(&weights.at("proj_mlp"), [inner, width], true)?;
            let shards = MlpParts { gate_proj: None, up_proj, down_proj };
            (
                Source::Own(modulation),
                qkv,
                Mlp::from_shards(weights, &shards, Activation::GeluTanh)?,
            )
        };
        let attention = Projections {
            qkv: [q?, k?, v?],
            output: Linear::load(&last, last_shape, !is_flux2, Split::RowParallel(0..width))?,
            head_norms: head_norms(&attn, config, ["norm_q", "norm_k"])?,
        };
        Ok(Self::new(weights, config, source, Form::Parallel, attention, mlp))
    }

    /// Any block's of Z-Image. Only its context refiners are not modulated.
    pub(super) fn sandwich(
        weights: &Weights,
        config: &TransformerConfig,
        is_modulated: bool,
    ) -> Result<Self> {
        let width = config.hidden_size;
        let source = if is_modulated {
            let shape = [4 * width, vectors::shape(config)[1]];
            Source::Own(projection(&weights.at("adaLN_modulation.0"), config, shape)?)
        } else {
            Source::Unmodulated
        };
        let before = |name| weights.like_activations(&weights.floats(name, &[width], None)?);
        let after = |name| RmsNorm::load(&weights.at(name), width, config.norm_eps);
        let form = Form::Sandwich {
            before: [before("attention_norm1.weight")?, before("ffn_norm1.weight")?],
            after: [after("attention_norm2")?, after("ffn_norm2")?],
        };
        let attention = Projections::load(&weights.at("attention"), config, IMAGE_NAMES)?;
        let mlp = mlp(&weights.at("feed_forward"), config)?;
        Ok(Self::new(weights, config, source, form, attention, mlp))
    }

    fn new(
        weights: &Weights,
        config: &TransformerConfig,
        source: Source,
        form: Form,
        attention: Projections,
        mlp: Mlp,
    ) -> Self {
        let modulate = weights.ops.modulation(weights, config.norm_eps);
        Self { source, form, attention, mlp, modulate, width: config.hidden_size }
    }

    /// For each sublayer. Tokens that are `clean` count as being at a sigma of 0.
    pub(super) fn modulation(&self, vectors: &Array, clean: bool) -> Result<Vec<Modulation>> {
        let parts = match &self.source {
            Source::Own(projection) => {
                let time = ffi::narrow(vectors, 0, if clean { CLEAN_TIME } else { TIME })?;
                vectors::split(&projection.forward(&time)?.as_dtype(time.dtype())?, self.width)?
            }
            Source::Shared(rows) => {
                vectors::split(&ffi::narrow(vectors, 0, rows.clone())?, self.width)?
            }
            Source::Unmodulated => Vec::new(),
        };
        let Form::Sandwich { before, .. } = &self.form else {
            let of_sublayer = |[shift, scale, gate]: &[Array; 3]| {
                Ok(Modulation {
                    weight: one_plus(scale)?,
                    bias: Some(shift.clone()),
                    gate: gate.clone(),
                })
            };
            return parts.as_chunks().0.iter().map(of_sublayer).collect();
        };
        let of_sublayer = |(index, weight): (usize, &Array)| {
            let (weight, gate) = match parts.as_chunks().0.get(index) {
                Some([scale, gate]) => (weight.multiply(one_plus(scale)?)?, ops::tanh(gate)?),
                None => (weight.clone(), ops::ones_like(weight)?),
            };
            Ok(Modulation { weight, bias: None, gate })
        };
        before.iter().enumerate().map(of_sublayer).collect()
    }

    /// The queries, keys and values, not yet rotated.
    pub(super) fn project(&self, hidden: &Array, modulation: &[Modulation]) -> Result<[Array; 3]> {
        let Projections { qkv, head_norms: [query_norm, key_norm], .. } = &self.attention;
        let input = self.normalized(hidden, &modulation[0])?;
        let [queries, keys, values] = Linear::forward_all(qkv.each_ref(), &input)?;
        Ok([query_norm.forward(&queries)?, key_norm.forward(&keys)?, values])
    }

    /// The rest of the block, given what the queries have `attended` to.
    pub(super) fn finish(
        &self,
        hidden: &Array,
        attended: &Array,
        modulation: &[Modulation],
    ) -> Result<Array> {
        let mut update = self.attention.output.forward(attended)?;
        let (mut hidden, last) = (hidden.clone(), modulation.len() - 1);
        if let Form::Parallel = self.form {
            // Normalising again takes less than holding the result through the attention.
            let input = self.normalized(&hidden, &modulation[0])?;
            update = self.mlp.forward_onto(&input, Some(&update))?;
        } else {
            hidden = self.add(&hidden, update, modulation, 0)?;
            update = self.mlp.forward_onto(&self.normalized(&hidden, &modulation[1])?, None)?;
        }
        self.add(&hidden, update, modulation, last)
    }

    fn normalized(&self, hidden: &Array, modulation: &Modulation) -> Result<Array> {
        match &modulation.bias {
            Some(bias) => self.modulate.layer_norm(hidden, &modulation.weight, bias),
            None => self.modulate.rms_norm(hidden, &modulation.weight),
        }
    }

    fn add(
        &self,
        hidden: &Array,
        mut update: Array,
        modulation: &[Modulation],
        sublayer: usize,
    ) -> Result<Array> {
        if let Form::Sandwich { after, .. } = &self.form {
            update = after[sublayer].forward(&update)?;
        }
        self.modulate.add_gated(hidden, &modulation[sublayer].gate, &update)
    }
}
