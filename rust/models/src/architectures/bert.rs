//! BERT and RoBERTa: encoders with learned positions, and a norm after each residual half.

use mlx_rs::Array;

use super::decoder::Norms;
use super::{Architecture, Block};
use crate::layers::{
    Activation, AttentionShape, Embedding, Gate, LayerNorm, Linear, Mlp, MlpShape, MutualAttention,
    RmsNorm, Split,
};
use crate::weights::Weights;
use crate::{Error, Result, Step, ffi};

struct Bert {
    /// Empty, unless the checkpoint was saved with a head for some task.
    prefix: &'static str,
    norms: Norms,
    attention: AttentionShape,
    mlp: MlpShape,
    /// The rows of the table of positions, and the one that a text starts at.
    positions: usize,
    first_position: usize,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    Ok(Box::new(Bert::new(weights, 0)?))
}

/// RoBERTa counts positions from after its padding token's id.
pub(super) fn build_roberta(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let padding: u16 = weights.config().or("pad_token_id", 1)?;
    Ok(Box::new(Bert::new(weights, usize::from(padding) + 1)?))
}

impl Bert {
    fn new(weights: &Weights, first_position: usize) -> Result<Self> {
        let config = weights.config();
        config.require("position_embedding_type", "absolute")?;
        if config.or("is_decoder", false)? {
            return Err(Error::Config("is_decoder is not supported".into()));
        }
        let positions = config.size("max_position_embeddings")?;
        if positions <= first_position {
            return Err(Error::Config("pad_token_id leaves no positions".into()));
        }
        let (width, epsilon) = (config.size("hidden_size")?, config.or("layer_norm_eps", 1e-12)?);
        let is_used = |prefix: &&str| weights.at(prefix).has("embeddings.word_embeddings.weight");
        Ok(Self {
            prefix: ["bert", "roberta"].into_iter().find(is_used).unwrap_or_default(),
            norms: Norms { width, epsilon, offset: 0.0 },
            attention: AttentionShape::from_config(config)?,
            mlp: MlpShape {
                width,
                inner: config.size("intermediate_size")?,
                bias: true,
                gate: Activation::gelu_of(config, Gate::ExactGelu)?,
            },
            positions,
            first_position,
        })
    }

    fn norm(&self, weights: &Weights) -> Result<LayerNorm> {
        LayerNorm::load(&weights.at("LayerNorm"), self.norms.width, self.norms.epsilon)
    }

    fn entrance(&self, weights: &Weights) -> Result<Entrance> {
        let table = |name, rows| Embedding::load(&weights.at(name), rows, self.norms.width);
        let kinds = weights.config().optional_size("type_vocab_size")?.unwrap_or(2);
        Ok(Entrance {
            positions: table("position_embeddings", self.positions)?,
            first_position: self.first_position,
            kinds: table("token_type_embeddings", kinds)?,
            norm: self.norm(weights)?,
        })
    }
}

impl Architecture for Bert {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn context_length(&self, _: &Weights) -> Result<usize> {
        Ok(self.positions - self.first_position)
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        let table = weights.at(self.prefix).at("embeddings.word_embeddings");
        Embedding::load(&table, weights.config().size("vocab_size")?, self.norms.width)
    }

    fn final_norm(&self, _: &Weights) -> Result<Option<RmsNorm>> {
        Ok(None)
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let model = weights.at(self.prefix);
        let weights = model.at("encoder.layer").at(index);
        let (width, inner) = (self.norms.width, self.attention.heads * self.attention.key_width);
        let linear = |name, shape| Linear::load(&weights.at(name), shape, true, Split::Whole);
        Ok(Box::new(Layer {
            entrance: (index == 0).then(|| self.entrance(&model.at("embeddings"))).transpose()?,
            projections: [
                linear("attention.self.query", [inner, width])?,
                linear("attention.self.key", [inner, width])?,
                linear("attention.self.value", [inner, width])?,
            ],
            attention: MutualAttention::new(&weights, self.attention),
            output: linear("attention.output.dense", [width, inner])?,
            attention_norm: self.norm(&weights.at("attention.output"))?,
            mlp: Mlp::ungated(&weights, ["intermediate.dense", "output.dense"], self.mlp)?,
            mlp_norm: self.norm(&weights.at("output"))?,
        }))
    }
}

/// What is done to the tokens' embeddings before the first layer.
struct Entrance {
    positions: Embedding,
    first_position: usize,
    /// A lone text is all of the first kind.
    kinds: Embedding,
    norm: LayerNorm,
}

impl Entrance {
    fn forward(&self, words: &Array, step: &Step) -> Result<Array> {
        let rows: Vec<_> = step.positions().map(|at| (at + self.first_position) as u32).collect();
        let positions =
            self.positions.forward(&Array::from_slice(&rows, &[ffi::dim(rows.len())]))?;
        let kind = self.kinds.forward(&Array::from_slice(&[0u32], &[1]))?;
        self.norm.forward(&words.add(kind)?.add(positions)?)
    }
}

struct Layer {
    entrance: Option<Entrance>,
    projections: [Linear; 3],
    attention: MutualAttention,
    output: Linear,
    attention_norm: LayerNorm,
    mlp: Mlp,
    mlp_norm: LayerNorm,
}

impl Block for Layer {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let entered = self.entrance.as_ref().map(|it| it.forward(hidden, step)).transpose()?;
        let hidden = entered.as_ref().unwrap_or(hidden);
        let texts: Vec<_> = step.segments.iter().map(|segment| segment.rows.clone()).collect();
        let projected = Linear::forward_all(self.projections.each_ref(), hidden)?;
        let mixed = self.attention.forward(projected.each_ref(), &texts)?;
        let hidden =
            self.attention_norm.forward(&self.output.forward_onto(&mixed, Some(hidden))?)?;
        self.mlp_norm.forward(&self.mlp.forward_onto(&hidden, Some(&hidden))?)
    }
}
