//! What the encoders share: a table of tokens, and a pass through pre-norm layers with no cache.

use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

use crate::error::{Error, Result};
use crate::layers::{Embedding, Linear, Mlp, RmsNorm, Weights};
use crate::mlx::ffi;
use crate::ops::{BidirectionalAttentionOp, RopeTable};

pub(super) struct TokenTable {
    table: Embedding,
    name: String,
    rows: usize,
    /// Of the activations, which may be wider than the table.
    dtype: Dtype,
}

impl TokenTable {
    pub(super) fn load(weights: &Weights, rows: usize, width: usize) -> Result<Self> {
        let table = Embedding::load(weights, rows, width)?;
        Ok(Self { table, name: weights.path("weight"), rows, dtype: weights.dtype() })
    }

    /// MLX would read past the table's end.
    pub(super) fn check(&self, ids: &[u32]) -> Result<()> {
        let Some(id) = ids.iter().find(|&&id| id as usize >= self.rows) else { return Ok(()) };
        let fault = format!("has {} rows, so none for the tokenizer's token {id}", self.rows);
        Err(Error::Tensor { name: self.name.clone(), fault })
    }

    pub(super) fn forward(&self, ids: &[u32]) -> Result<Array> {
        let ids = Array::from_slice(ids, &[ffi::dim(ids.len())]);
        Ok(self.table.forward(&ids)?.as_dtype(self.dtype)?)
    }

    /// Its rows from the first on, as for positions.
    pub(super) fn first(&self, count: usize) -> Result<Array> {
        self.forward(&(0..count as u32).collect::<Vec<_>>())
    }
}

pub(super) type Norm = Box<dyn Fn(&Array) -> Result<Array>>;
/// Takes its input, and the residual that it adds.
pub(super) type FeedForward = Box<dyn Fn(&Array, &Array) -> Result<Array>>;

pub(super) fn rms_norm(weights: &Weights, width: usize, eps: f32) -> Result<Norm> {
    let norm = RmsNorm::load(weights, width, eps)?;
    Ok(Box::new(move |input| norm.forward(input)))
}

pub(super) fn feed_forward(mlp: Mlp) -> FeedForward {
    Box::new(move |input, residual| mlp.forward_onto(input, Some(residual)))
}

pub(super) struct Layer {
    pub(super) attention_norm: Norm,
    pub(super) qkv_proj: [Linear; 3],
    /// Of each head's queries, and of its keys.
    pub(super) qk_norm: Option<[Norm; 2]>,
    pub(super) o_proj: Linear,
    pub(super) mlp_norm: Norm,
    pub(super) mlp: FeedForward,
}

pub(super) struct Pass {
    /// `[tokens, hidden_size]`.
    pub(super) hidden: Array,
    pub(super) layers_done: usize,
    /// The states of earlier layers that are part of the result.
    pub(super) kept: Vec<Array>,
    attention: Box<dyn BidirectionalAttentionOp>,
    rope: Option<RopeTable>,
}

impl Pass {
    pub(super) fn new(
        hidden: Array,
        attention: Box<dyn BidirectionalAttentionOp>,
        rope: Option<RopeTable>,
    ) -> Self {
        Self { hidden, layers_done: 0, kept: Vec::new(), attention, rope }
    }

    /// Computes the next of `layers`. With `windows`, a row attends only within its own.
    pub(super) fn advance(
        &mut self,
        layers: &[Layer],
        windows: Option<&[Range<usize>]>,
    ) -> Result<()> {
        let Layer { attention_norm, qkv_proj, qk_norm, o_proj, mlp_norm, mlp } =
            &layers[self.layers_done];
        // In a block of its own, so that the projections are not held while the MLP runs.
        let hidden = {
            let normed = attention_norm(&self.hidden)?;
            let [mut queries, mut keys, values] =
                Linear::forward_all(qkv_proj.each_ref(), &normed)?;
            if let Some([q_norm, k_norm]) = qk_norm {
                (queries, keys) = (q_norm(&queries)?, k_norm(&keys)?);
            }
            let (inputs, rope) = ([&queries, &keys, &values], self.rope.as_ref());
            let attended = match windows {
                Some(windows) => self.attention.forward(inputs, windows, rope)?,
                None => self.attention.forward_one(inputs, rope)?,
            };
            o_proj.forward_onto(&attended, Some(&self.hidden))?
        };
        self.hidden = mlp(&mlp_norm(&hidden)?, &hidden)?;
        self.layers_done += 1;
        ffi::evaluate([&self.hidden])
    }
}

/// A bias of `[1, 1, tokens, tokens]` that hides later keys, and all from `unpadded` on.
pub(super) fn causal_mask(tokens: usize, unpadded: usize, dtype: Dtype) -> Result<Array> {
    assert!(unpadded > 0, "every query must see a key");
    let keys = ops::arange::<_, i32>(0, ffi::dim(tokens), None)?;
    let last_seen = ops::minimum(&keys, Array::from_int(ffi::dim(unpadded - 1)))?;
    let is_seen = keys.le(last_seen.reshape(&[1, 1, -1, 1])?)?;
    let [seen, hidden] = [0.0, f32::NEG_INFINITY].map(|it| Array::from_f32(it).as_dtype(dtype));
    evaluated(ops::select(is_seen, seen?, hidden?)?)
}

pub(super) fn evaluated(array: Array) -> Result<Array> {
    ffi::evaluate([&array])?;
    Ok(array)
}
