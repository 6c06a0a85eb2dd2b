//! Which layers an encoder and a decoder have, and what each kind of VAE calls their tensors.

use exo_checkpoint::diffusion::{VaeConfig, VaeKind};
use mlx_rs::{Array, Dtype, ops};

use super::COLOURS;
use super::network::{Attention, Conv, Layer, Network, Skip};
use super::norm::Norm;
use crate::diffusion::loading::ComponentContext;
use crate::error::Result;
use crate::layers::Weights;
use crate::load::{Matrix, StoredMatrix};
use crate::mlx::ffi::{self, dims};
use crate::ops::{Backend, ConvKind, ConvSpec};

/// Adds layers one after another.
pub(super) struct Wiring<'a> {
    context: &'a ComponentContext<'a>,
    config: &'a VaeConfig,
    network: Network,
    /// Of the last layer's output.
    channels: usize,
}

impl<'a> Wiring<'a> {
    pub(super) fn new(
        context: &'a ComponentContext<'a>,
        config: &'a VaeConfig,
        backend: &Backend,
    ) -> Self {
        let moments = context.root().ops.channel_moments();
        let network = Network { layers: Vec::new(), moments, looks_ahead: backend.is_gpu() };
        Self { context, config, network, channels: 0 }
    }

    pub(super) fn encoder(mut self) -> Result<Network> {
        let (root, config) = (self.context.root(), self.config);
        let (encoder, blocks) = (root.at("encoder"), config.layers_per_block);
        let (list, is_qwen) = (encoder.at("down_blocks"), self.is_qwen());
        self.channels = COLOURS;
        self.add(&encoder.at("conv_in"), ConvKind::Same, config.encoder_widths[0])?;
        for (level, width) in config.encoder_widths.into_iter().enumerate() {
            // Qwen's levels are one flat list.
            let flat = |index: usize| list.at(level * (blocks + 1) + index);
            for index in 0..blocks {
                let block =
                    if is_qwen { flat(index) } else { list.at(level).at("resnets").at(index) };
                self.add_residual_block(&block, width)?;
            }
            if level + 1 < config.encoder_widths.len() {
                let downsampler = if is_qwen {
                    flat(blocks).at("resample.1")
                } else {
                    list.at(level).at("downsamplers.0.conv")
                };
                self.add(&downsampler, ConvKind::Halving, width)?;
            }
        }
        self.add_middle(&encoder.at("mid_block"))?;
        self.add_end(&encoder, 2 * config.latent_channels)?;
        if config.use_quant_conv {
            self.add(&root.at("quant_conv"), ConvKind::Pointwise, self.channels)?;
        }
        Ok(self.network)
    }

    pub(super) fn decoder(mut self) -> Result<Network> {
        let (root, config) = (self.context.root(), self.config);
        let (decoder, levels) = (root.at("decoder"), config.decoder_widths.len());
        self.channels = config.latent_channels;
        if config.use_post_quant_conv {
            self.add(&root.at("post_quant_conv"), ConvKind::Pointwise, self.channels)?;
        }
        self.add(&decoder.at("conv_in"), ConvKind::Same, config.decoder_widths[levels - 1])?;
        self.add_middle(&decoder.at("mid_block"))?;
        for (level, width) in config.decoder_widths.into_iter().rev().enumerate() {
            let block = decoder.at("up_blocks").at(level);
            for index in 0..=config.layers_per_block {
                self.add_residual_block(&block.at("resnets").at(index), width)?;
            }
            if level + 1 < levels {
                let (name, width) =
                    if self.is_qwen() { ("resample.1", width / 2) } else { ("conv", width) };
                self.add(&block.at("upsamplers.0").at(name), ConvKind::Doubling, width)?;
            }
        }
        self.add_end(&decoder, COLOURS)?;
        Ok(self.network)
    }

    fn is_qwen(&self) -> bool {
        self.config.kind == VaeKind::QwenImage
    }

    fn add(&mut self, weights: &Weights, kind: ConvKind, outputs: usize) -> Result<()> {
        let conv = self.conv(weights, kind, outputs)?;
        self.network.layers.push(Layer::Conv { norm: None, conv, skip: Skip::None });
        self.channels = outputs;
        Ok(())
    }

    fn add_normed(&mut self, [norm, conv]: [Weights; 2], outputs: usize, skip: Skip) -> Result<()> {
        let norm = Some(Norm::load(&norm, self.config.kind, self.channels)?);
        let conv = self.conv(&conv, ConvKind::Same, outputs)?;
        self.network.layers.push(Layer::Conv { norm, conv, skip });
        self.channels = outputs;
        Ok(())
    }

    fn add_residual_block(&mut self, block: &Weights, outputs: usize) -> Result<()> {
        let skip = if outputs == self.channels {
            Skip::Keep
        } else {
            Skip::Project(self.conv(&block.at("conv_shortcut"), ConvKind::Pointwise, outputs)?)
        };
        self.add_normed([block.at("norm1"), block.at("conv1")], outputs, skip)?;
        self.add_normed([block.at("norm2"), block.at("conv2")], outputs, Skip::Add)
    }

    fn add_middle(&mut self, middle: &Weights) -> Result<()> {
        self.add_residual_block(&middle.at("resnets.0"), self.channels)?;
        let attention = self.attention(&middle.at("attentions.0"))?;
        self.network.layers.push(Layer::Attention(Box::new(attention)));
        self.add_residual_block(&middle.at("resnets.1"), self.channels)
    }

    fn add_end(&mut self, weights: &Weights, outputs: usize) -> Result<()> {
        let norm = weights.at(if self.is_qwen() { "norm_out" } else { "conv_norm_out" });
        self.add_normed([norm, weights.at("conv_out")], outputs, Skip::None)
    }

    fn conv(&self, weights: &Weights, kind: ConvKind, outputs: usize) -> Result<Conv> {
        let side = kind.side();
        let shape = [outputs, side, side, self.channels];
        let kernel = if self.is_qwen() && matches!(kind, ConvKind::Same | ConvKind::Pointwise) {
            // It is causal in time, so a lone frame meets only its last slice.
            let video =
                self.context.kernel(weights, &[outputs, side, side, side, self.channels])?;
            ffi::narrow(&video, 1, side - 1..side)?.squeeze_axes(&[1])?
        } else {
            self.context.kernel(weights, &shape)?
        };
        made(weights, ConvSpec { kind, kernel, bias: weights.floats("bias", &[outputs], None)? })
    }

    fn attention(&self, weights: &Weights) -> Result<Attention> {
        let (width, kind) = (self.channels, ConvKind::Pointwise);
        let (norm, to_qkv, to_out) = if self.is_qwen() {
            let read = |name: &str, outputs: usize| -> Result<_> {
                let kernel = self.context.kernel(&weights.at(name), &[outputs, 1, 1, width])?;
                Ok((kernel, weights.at(name).floats("bias", &[outputs], None)?))
            };
            let part = |(kernel, bias): &(Array, Array), index: usize| {
                let own = |array: &Array| ffi::narrow(array, 0, index * width..(index + 1) * width);
                made(weights, ConvSpec { kind, kernel: own(kernel)?, bias: own(bias)? })
            };
            let all = read("to_qkv", 3 * width)?;
            let to_qkv = [part(&all, 0)?, part(&all, 1)?, part(&all, 2)?];
            ("norm", to_qkv, part(&read("proj", width)?, 0)?)
        } else {
            let read = |name: &str| projection(&weights.at(name), width);
            ("group_norm", [read("to_q")?, read("to_k")?, read("to_v")?], read("to_out.0")?)
        };
        let stored = self.context.root().at("decoder.conv_in").float_type("weight")?;
        Ok(Attention {
            norm: Norm::load(&weights.at(norm), self.config.kind, width)?,
            to_qkv,
            op: weights.ops.one_head_attention(width, stored),
            to_out,
        })
    }
}

/// A square matrix as a convolution. It is small, and a quantised one is widened, since a quantised
/// product on our kernels would round the activations to 8 bits.
fn projection(weights: &Weights, width: usize) -> Result<Conv> {
    let matrix = match StoredMatrix::find(weights, [width, width])?.read_for_mlx(None)? {
        Matrix::Dense(matrix) => matrix,
        Matrix::Quantized(matrix) => {
            matrix.rows(&ops::arange::<_, i32>(0, ffi::dim(width), None)?, Dtype::Float32)?
        }
    };
    let kernel = matrix.reshape(&dims([width, 1, 1, width]))?;
    let bias = weights.floats("bias", &[width], None)?;
    made(weights, ConvSpec { kind: ConvKind::Pointwise, kernel, bias })
}

fn made(weights: &Weights, spec: ConvSpec) -> Result<Conv> {
    let (kind, widest) = (spec.kind, spec.kernel.dim(0).max(spec.kernel.dim(3)) as usize);
    Ok(Conv { op: weights.ops.conv(weights, spec)?, kind, widest })
}
