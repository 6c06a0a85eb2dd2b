//! A short convolution between two gates, with its projections, split between ranks by channel.

use exo_checkpoint::ShortConvConfig;
use mlx_rs::Array;

use super::linear::{Linear, Split};
use super::mixer::Mixer;
use super::taps::read_taps;
use super::weights::Weights;
use crate::cache::Step;
use crate::error::Result;
use crate::load::Slice;
use crate::ops::{ShortConvOp, ShortConvSpec};

pub(crate) struct ShortConv {
    /// The thirds of `in_proj`: the input's gate (`B`), the output's (`C`), and the values.
    in_proj: [Linear; 3],
    conv: Box<dyn ShortConvOp>,
    out_proj: Linear,
}

impl ShortConv {
    pub(crate) fn load(
        weights: &Weights,
        hidden_size: usize,
        config: &ShortConvConfig,
    ) -> Result<Self> {
        let ShortConvConfig { num_groups, group_channels, kernel, bias } = *config;
        let channels = config.channels();
        let groups = weights.part(num_groups, "groups of convolved channels")?;
        let own = groups.start * group_channels..groups.end * group_channels;
        let third = |index: usize| {
            let first = index * channels;
            let split = Split::ColumnParallel(first + own.start..first + own.end);
            Linear::load(&weights.at("in_proj"), [3 * channels, hidden_size], bias, split)
        };
        let in_proj = [third(0)?, third(1)?, third(2)?];

        let slice = Slice::new(0, own.clone());
        let weight = read_taps(&weights.at("conv"), channels, kernel, &slice)?;
        let read_bias = || weights.floats("conv.bias", &[channels], Some(&slice));
        let conv_bias = (bias || weights.has("conv.bias")).then(read_bias).transpose()?;
        let spec = ShortConvSpec { weight, bias: conv_bias, groups };

        let split = Split::RowParallel(own);
        Ok(Self {
            in_proj,
            conv: weights.ops.short_conv(weights, spec),
            out_proj: Linear::load(&weights.at("out_proj"), [hidden_size, channels], bias, split)?,
        })
    }
}

impl Mixer for ShortConv {
    fn forward_onto(
        &self,
        input: &Array,
        residual: Option<&Array>,
        step: &mut Step,
    ) -> Result<Array> {
        let [input_gate, output_gate, values] =
            Linear::forward_all(self.in_proj.each_ref(), input)?;
        let convolved = self.conv.forward(&values.multiply(input_gate)?, step)?;
        self.out_proj.forward_onto(&convolved.multiply(output_gate)?, residual)
    }
}
