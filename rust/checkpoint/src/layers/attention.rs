//! Grouped-query attention.

use serde::Deserialize;

use super::rope::RopeConfig;
use crate::keys::{Keys, PerLayer, Result, Size, SizeIfUsed};

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionConfig {
    pub num_heads: usize,
    /// Divides `num_heads`.
    pub num_kv_heads: usize,
    pub head_dim: usize,
    /// Of values, where it may differ from `head_dim`.
    pub v_head_dim: Option<usize>,
    /// Multiplies the values.
    pub value_scale: Option<f32>,
    pub scale: f32,
    /// How many tokens a query sees, its own included.
    pub sliding_window: Option<usize>,
    /// Whether the window does not slide: the sequence is cut into chunks of that size, and a query
    /// sees only its own.
    pub is_chunked: bool,
    /// Only without a window.
    pub block_indexer: Option<BlockIndexerConfig>,
    pub rope: Option<RopeConfig>,
    pub query_scaling: Option<QueryScaling>,
    pub qkv_bias: bool,
    pub output_bias: bool,
    pub qk_norm: Option<QkNorm>,
    pub output_gate: Option<OutputGate>,
    /// Whether each head has a logit that takes part in the softmax but has no value.
    pub sinks: bool,
    /// Whether `k_proj` gives the values too.
    pub k_eq_v: bool,
    /// Whether the tokens of an image see its later ones too.
    pub bidirectional_images: bool,
    /// The earlier layer whose cache this one reads, in place of having its own.
    pub kv_source_layer: Option<usize>,
    pub names: &'static AttentionNames,
}

/// The names of those of attention's tensors that architectures disagree on.
#[derive(Debug, PartialEq, Eq)]
pub struct AttentionNames {
    /// One matrix with the rows of `q_proj`, `k_proj` and `v_proj`, in that order.
    pub qkv: Option<&'static str>,
    pub output: &'static str,
    /// Of queries, and of keys.
    pub norms: [&'static str; 2],
}

impl AttentionNames {
    pub(crate) const LLAMA: Self =
        Self { qkv: None, output: "o_proj", norms: ["q_norm", "k_norm"] };
}

/// Chooses the blocks of keys that a query attends to. Each KV head has an index query, all share
/// one index key for each token, and a block's score is that of its best key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockIndexerConfig {
    /// Of index queries and keys, which rotate as attention's own do.
    pub head_dim: usize,
    /// In tokens.
    pub block_size: usize,
    pub top_k: usize,
    /// So many of the `top_k` are the query's own block and those just before it. Not 0.
    pub local_blocks: usize,
}

/// Keeps attention sharp in a long context, by scaling up the later tokens' queries.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct QueryScaling {
    pub beta: f32,
    /// The factor rises once in this many tokens. Not 0.
    pub period: usize,
    /// The number that the first token counts as.
    pub first: usize,
}

impl QueryScaling {
    pub fn factor(&self, position: usize) -> f32 {
        1.0 + self.beta * (((self.first + position) / self.period) as f32).ln_1p()
    }
}

/// An RMS norm of queries and keys, with the model's `norm_eps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QkNorm {
    PerHead,
    /// Per head, and with no tensors.
    Unweighted,
    /// Over all heads at once.
    Joint,
}

/// Where the logits come from whose sigmoid multiplies the heads' output.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputGate {
    /// One for each value, after each head's query in `q_proj`.
    InQuery,
    /// One for each head, from `g_proj`.
    PerHead,
}

#[derive(Deserialize)]
struct HeadKeys {
    hidden_size: Size,
    num_attention_heads: Size,
    num_key_value_heads: Option<Size>,
    head_dim: Option<Size>,
}

impl AttentionConfig {
    /// With the usual scale, and nothing optional.
    pub(crate) fn new(num_heads: usize, num_kv_heads: usize, head_dim: usize) -> Result<Self> {
        if !num_heads.is_multiple_of(num_kv_heads) {
            return Err(format!(
                "{num_heads} attention heads cannot share {num_kv_heads} key heads"
            ));
        }
        Ok(Self {
            num_heads,
            num_kv_heads,
            head_dim,
            v_head_dim: None,
            value_scale: None,
            scale: (head_dim as f32).sqrt().recip(),
            sliding_window: None,
            is_chunked: false,
            block_indexer: None,
            rope: None,
            query_scaling: None,
            qkv_bias: false,
            output_bias: false,
            qk_norm: None,
            output_gate: None,
            sinks: false,
            k_eq_v: false,
            bidirectional_images: false,
            kv_source_layer: None,
            names: &AttentionNames::LLAMA,
        })
    }

    pub fn v_head_dim(&self) -> usize {
        self.v_head_dim.unwrap_or(self.head_dim)
    }

    /// As [`Self::new`], from Llama's keys.
    pub(crate) fn read(keys: Keys) -> Result<Self> {
        let keys: HeadKeys = keys.read()?;
        let num_heads = keys.num_attention_heads.get();
        let num_kv_heads = keys.num_key_value_heads.map_or(num_heads, Size::get);
        let head_dim = keys.head_dim.map_or(keys.hidden_size.get() / num_heads, Size::get);
        Self::new(num_heads, num_kv_heads, head_dim)
    }
}

#[derive(Deserialize)]
pub(crate) struct WindowKeys {
    layer_types: PerLayer<String>,
    pub(crate) sliding_window: SizeIfUsed,
}

impl WindowKeys {
    /// What `layer_types` says of a layer, if the config has that list.
    pub(crate) fn is_sliding(&self, layer: usize) -> Result<Option<bool>> {
        match self.layer_types.get("layer_types", layer)?.map(String::as_str) {
            None => Ok(None),
            Some("sliding_attention") => Ok(Some(true)),
            Some("full_attention") => Ok(Some(false)),
            Some(kind) => Err(format!("layer_types: {kind:?} is not supported")),
        }
    }

    /// A layer's window. `slides_by_default` holds where there is no `layer_types`.
    pub(crate) fn window(&self, layer: usize, slides_by_default: bool) -> Result<Option<usize>> {
        if self.is_sliding(layer)?.unwrap_or(slides_by_default) {
            self.sliding_window.optional("sliding_window")
        } else {
            Ok(None)
        }
    }
}
