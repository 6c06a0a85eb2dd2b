//! DeepSeek V4's head. Its state is all of the streams, to each of which it adds the token.

use exo_checkpoint::{HyperConnectionConfig, ModelConfig};
use mlx_rs::Array;

use crate::architectures::architecture::{Architecture, FinalNorm, Head};
use crate::architectures::deepseek_v4::{DeepseekV4, DeepseekV4Layer};
use crate::architectures::draft_layer::{DraftLayer, Prediction};
use crate::cache::Step;
use crate::error::Result;
use crate::layers::{Linear, RmsNorm, Weights};
use crate::mlx::ffi;

pub(super) struct DeepseekV4Head {
    enorm: RmsNorm,
    hnorm: RmsNorm,
    e_proj: Linear,
    h_proj: Linear,
    layer: DeepseekV4Layer,
    final_norm: FinalNorm,
}

impl DeepseekV4Head {
    pub(super) fn load(
        head: &Weights,
        model: &ModelConfig,
        hyper: HyperConnectionConfig,
    ) -> Result<Self> {
        let architecture = DeepseekV4::new(model, hyper);
        let config = model.draft_layer.as_ref().expect("the model takes a head");
        // mlx-vlm's conversion puts the layer in `decoder`.
        let is_nested = head.has("decoder.attn_norm.weight");
        let layer = if is_nested { head.at("decoder") } else { head.clone() };
        let norm = |name| architecture.norms().load(&head.at(name));
        let project = |name| Linear::replicated(&head.at(name), [model.hidden_size; 2]);
        Ok(Self {
            enorm: norm("enorm")?,
            hnorm: norm("hnorm")?,
            e_proj: project("e_proj")?,
            h_proj: project("h_proj")?,
            layer: architecture.layer(&layer, config)?,
            final_norm: architecture.final_norm_in(head)?,
        })
    }
}

impl DraftLayer for DeepseekV4Head {
    fn states(&self, hidden: &Array, _: &Head) -> Result<Array> {
        Ok(hidden.clone())
    }

    fn attend(&self, embedded: &Array, states: &Array, step: &mut Step) -> Result<Array> {
        let [rows, hidden_size] = ffi::dims(ffi::matrix_shape(embedded));
        let token = self.e_proj.forward(&self.enorm.forward(embedded)?)?;
        let streams = self.hnorm.forward(&states.reshape(&[-1, hidden_size])?)?;
        let streams = self.h_proj.forward(&streams)?.reshape(&[rows, -1, hidden_size])?;
        let streams = streams.add(token.reshape(&[rows, 1, hidden_size])?)?;
        self.layer.attend(&streams.reshape(&[rows, -1])?, step)
    }

    fn predict(&self, attended: &Array, output: &Head, step: &Step) -> Result<Prediction> {
        let states = self.layer.feed_forward(attended, step)?;
        let logits = output.lm_head.forward(&self.final_norm.forward(&states)?)?;
        Ok(Prediction { logits, states })
    }
}
