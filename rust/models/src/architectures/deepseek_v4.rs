//! DeepSeek V4: compressed attention and experts, each inside a hyper-connection. The first
//! layers find a token's experts in a table.

use mlx_rs::Array;
use serde_json::json;

use super::decoder::Norms;
use super::{Architecture, Block, Head};
use crate::config::Config;
use crate::layers::{
    CompressedAttention, CompressedShape, Connection, Embedding, Experts, Gate, Linear, Mlp,
    MlpShape, RmsNorm, Rope, Router, Routing, Score, Split, Stored, Streams, read_indexer,
};
use crate::weights::Weights;
use crate::{Error, Result, Step};

/// Layers that pool runs of this many tokens have an indexer.
const INDEXED_RATIO: usize = 4;

struct DeepseekV4 {
    norms: Norms,
    streams: Streams,
}

pub(super) fn build(weights: &Weights) -> Result<Box<dyn Architecture>> {
    let config = weights.config();
    config.require("hidden_act", "silu")?;
    config.require("scoring_func", "sqrtsoftplus")?;
    let norms = Norms::new(config, 1e-6)?;
    Ok(Box::new(DeepseekV4 { norms, streams: Streams::new(config, norms.width, norms.epsilon)? }))
}

/// The first of `places` that holds a matrix, or else the first.
fn either<'a, const N: usize>(places: [Weights<'a>; N]) -> Weights<'a> {
    places.iter().find(|place| Stored::exists(place)).unwrap_or(&places[0]).clone()
}

impl DeepseekV4 {
    fn attention(&self, config: Config, index: usize) -> Result<CompressedShape> {
        let ratio: u16 = config
            .of_layer("compress_ratios", index)?
            .map_or_else(|| config.get("compress_ratios"), Ok)?;
        let ratio = Some(usize::from(ratio)).filter(|&ratio| ratio > 0);
        let indexer = (ratio == Some(INDEXED_RATIO)).then(|| read_indexer(config)).transpose()?;
        let (head_width, rotated) = (config.size("head_dim")?, config.size("qk_rope_head_dim")?);
        let mut widths = [head_width].into_iter().chain(indexer.map(|indexer| indexer.width));
        if widths.any(|width| width < rotated || !width.is_multiple_of(2)) {
            let fault = "head_dim and index_head_dim must be even, and at least qk_rope_head_dim";
            return Err(Error::Config(fault.into()));
        }
        // Only layers with a pool see far, so only theirs are stretched.
        let rope = match ratio {
            None => json!({"rope_theta": config.or("rope_theta", 10_000.0)?}),
            Some(_) => {
                let base: f64 = config.get("compress_rope_theta")?;
                json!({"rope_theta": base, "rope_scaling": config.0["rope_scaling"]})
            }
        };
        Ok(CompressedShape {
            heads: config.size("num_attention_heads")?,
            head_width,
            window: config.size("sliding_window")?,
            ratio,
            indexer,
            periods: Rope::new(Config(&rope), rotated, true)?.into_periods(),
            epsilon: self.norms.epsilon,
        })
    }

    fn sparse(&self, weights: &Weights, index: usize) -> Result<(Router, Experts)> {
        let (config, gate, width) = (weights.config(), weights.at("gate"), self.norms.width);
        let (count, chosen) =
            (config.size("n_routed_experts")?, config.size("num_experts_per_tok")?);
        let routing = Routing {
            scale: config.get("routed_scaling_factor")?,
            ..Routing::new(count, chosen, Score::SqrtSoftplus)
        };
        let router = Router::load(&gate, width, routing)?;
        let router = if index < config.or("num_hash_layers", 3)? {
            router.with_table(&gate, "tid2eid")?
        } else {
            router.with_correction(
                &gate,
                if gate.has("bias") { "bias" } else { "e_score_correction_bias" },
            )?
        };
        let limit = Some(config.or("swiglu_limit", 10.0)?).filter(|&limit| limit > 0.0);
        let shape = MlpShape {
            gate: limit.map_or(Gate::Silu, |limit| Gate::ClampedSilu { limit }),
            ..MlpShape::new(width, config.size("moe_intermediate_size")?)
        };
        let shared = Mlp::with(&weights.at("shared_experts"), shape)?;
        Ok((router, Experts::load(weights, count, shape)?.with_shared(shared, None)))
    }
}

impl Architecture for DeepseekV4 {
    fn norms(&self) -> Norms {
        self.norms
    }

    fn block(&self, weights: &Weights, index: usize) -> Result<Box<dyn Block>> {
        let (config, layer) = (weights.config(), weights.layer(index));
        let half = |site| -> Result<_> {
            let norm = self.norms.load(&layer.at(format_args!("{site}_norm")))?;
            Ok((self.streams.around_layer(&layer, site)?, norm))
        };
        let attention = self.attention(config, index)?;
        let attention = CompressedAttention::load(&layer.at("attn"), self.norms.width, attention)?;
        let (router, experts) = self.sparse(&layer.at("ffn"), index)?;
        let is_last = index + 1 == config.size("num_hidden_layers")?;
        Ok(Box::new(Layer {
            is_first: index == 0,
            halves: [half("attn")?, half("ffn")?],
            attention,
            router,
            experts,
            exit: is_last.then(|| self.streams.before_head(&weights.text())).transpose()?,
        }))
    }

    fn embedding(&self, weights: &Weights) -> Result<Embedding> {
        let table = either(["embed_tokens", "embed"].map(|name| weights.text().at(name)));
        Embedding::load(&table, weights.config().size("vocab_size")?, self.norms.width)
    }

    fn head(&self, weights: &Weights, _: Option<&Embedding>) -> Result<Head> {
        let place =
            either(["lm_head", "language_model.lm_head", "head"].map(|name| weights.at(name)));
        let shape = [weights.config().size("vocab_size")?, self.norms.width];
        let projection = Linear::load(&place, shape, false, Split::Whole)?;
        Ok(Head::new(self.norms.load(&weights.text().at("norm"))?, projection))
    }
}

/// Between layers, the hidden state is all of the streams.
struct Layer {
    is_first: bool,
    /// What goes round the attention, and what goes round the experts.
    halves: [(Connection, RmsNorm); 2],
    attention: CompressedAttention,
    router: Router,
    experts: Experts,
    /// The last layer merges the streams.
    exit: Option<Connection>,
}

impl Block for Layer {
    fn forward(&self, hidden: &Array, step: &mut Step) -> Result<Array> {
        let [(first, first_norm), (second, second_norm)] = &self.halves;
        let streams = if self.is_first { first.spread(hidden)? } else { hidden.clone() };
        let streams = first
            .around(&streams, |input| self.attention.forward(&first_norm.forward(input)?, step))?;
        let streams = second.around(&streams, |input| {
            let input = &second_norm.forward(input)?;
            self.experts.forward_onto(input, &self.router.choose_for(input, &step.tokens)?, None)
        })?;
        self.exit.iter().try_fold(streams, |streams, exit| exit.read(&streams))
    }
}
