//! What an architecture has beyond its layers' mixers and feed-forward parts.

use crate::layers::MoeConfig;

/// How a model's layers are wired together. Architectures of one family share a loader.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Family {
    /// Llama's layout and tensor names: a norm before the mixer and before the feed-forward part,
    /// and a residual around each.
    Decoder,
    /// A `Decoder` whose publisher stores each norm's weight less one.
    Qwen3Next,
    /// The same, with names of its own for the experts.
    Step3p5,
    /// Each layer is one norm and one part.
    NemotronH,
    Gemma4(Gemma4Config),
    DeepseekV4(HyperConnectionConfig),
    DeepseekV41(HyperConnectionConfig),
    /// A sublayer's input is a weighted mean of what each block of so many layers has added.
    AttentionResiduals {
        block_size: usize,
    },
    Bert(BertConfig),
    Mpnet(MpnetConfig),
    NomicBert {
        type_vocab_size: usize,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Gemma4Config {
    /// Of the input that each layer gets from the token; 0 if there is none.
    pub hidden_size_per_layer_input: usize,
    /// Experts that every layer has beside its dense MLP.
    pub moe: Option<MoeConfig>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HyperConnectionConfig {
    /// The number of residual streams.
    pub hc_mult: usize,
    pub hc_sinkhorn_iters: usize,
    pub hc_eps: f32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BertConfig {
    /// The rows of the table of positions.
    pub max_position_embeddings: usize,
    /// The row that a text starts at.
    pub first_position: usize,
    pub type_vocab_size: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct MpnetConfig {
    /// As in [`BertConfig`].
    pub max_position_embeddings: usize,
    pub first_position: usize,
}

impl MpnetConfig {
    /// The ranges of distance that have a bias each. transformers uses no other number.
    pub const BUCKETS: usize = 32;
}
