//! The layers before the blocks, which embed the time, the text and the latents.

use exo_checkpoint::diffusion::{Architecture, TransformerConfig};
use mlx_rs::{Array, Dtype, ops};

use super::block::Block;
use super::positions::{Kind, Positions};
use super::stream::projection;
use super::vectors::{self, SHARED_IMAGE, SHARED_SINGLE, SHARED_TEXT, silu};
use super::{StepInputs, fitted};
use crate::diffusion::Patch;
use crate::error::{Error, Result};
use crate::layers::{Linear, RmsNorm, Weights};
use crate::mlx::ffi;

const SINUSOID_WIDTH: usize = 256;
const MAX_PERIOD: f64 = 10_000.0;
const Z_IMAGE_TIME_INNER_WIDTH: usize = 1024;

pub(super) struct Input {
    time: Embedder,
    guidance: Option<Embedder>,
    pooled: Option<Embedder>,
    /// FLUX.2's, in the order of their rows among the vectors.
    shared_modulations: Vec<Linear>,
    latents: Linear,
    text_norm: Option<RmsNorm>,
    text: Linear,
    /// Z-Image's, for the text and for the picture.
    pad_tokens: Option<[Array; 2]>,
    context_refiners: Vec<Block>,
    dtype: Dtype,
}

/// Two projections with SiLU between them.
struct Embedder([Linear; 2]);

impl Embedder {
    fn forward(&self, input: &Array) -> Result<Array> {
        self.0[1].forward(&silu(&self.0[0].forward(input)?)?)
    }
}

impl Input {
    pub(super) fn load(root: &Weights, config: &TransformerConfig) -> Result<Self> {
        let (architecture, width) = (config.architecture, config.hidden_size);
        let linear = |name: &str, shape| projection(&root.at(name), config, shape);
        let (embedders, [first, second], inner) = match architecture {
            Architecture::ZImage => ("t_embedder", ["0", "2"], Z_IMAGE_TIME_INNER_WIDTH),
            Architecture::Flux2 => ("time_guidance_embed", ["linear_1", "linear_2"], width),
            _ => ("time_text_embed", ["linear_1", "linear_2"], width),
        };
        let embedder = |name: &str, inputs: usize| -> Result<_> {
            Ok(Embedder([
                linear(&format!("{embedders}.{name}.{first}"), [inner, inputs])?,
                linear(
                    &format!("{embedders}.{name}.{second}"),
                    [vectors::shape(config)[1], inner],
                )?,
            ]))
        };
        let (time, latents, text_norm, text) = match architecture {
            Architecture::ZImage => {
                ("mlp", "all_x_embedder.2-1", Some("cap_embedder.0"), "cap_embedder.1")
            }
            Architecture::QwenImage => ("timestep_embedder", "img_in", Some("txt_norm"), "txt_in"),
            _ => ("timestep_embedder", "x_embedder", None, "context_embedder"),
        };
        let norm = |name| RmsNorm::load(&root.at(name), config.text_width, config.norm_eps);
        let guidance =
            config.guidance_embeds.then(|| embedder("guidance_embedder", SINUSOID_WIDTH));
        let pooled = config.pooled_width.map(|inputs| embedder("text_embedder", inputs));
        let mut input = Self {
            time: embedder(time, SINUSOID_WIDTH)?,
            guidance: guidance.transpose()?,
            pooled: pooled.transpose()?,
            shared_modulations: Vec::new(),
            latents: linear(latents, [width, config.token_width])?,
            text_norm: text_norm.map(norm).transpose()?,
            text: linear(text, [width, config.text_width])?,
            pad_tokens: None,
            context_refiners: Vec::new(),
            dtype: root.dtype(),
        };
        if architecture == Architecture::Flux2 {
            for (name, rows) in [
                ("double_stream_modulation_img.linear", SHARED_IMAGE),
                ("double_stream_modulation_txt.linear", SHARED_TEXT),
                ("single_stream_modulation.linear", SHARED_SINGLE),
            ] {
                input.shared_modulations.push(linear(name, [rows.len() * width, width])?);
            }
        }
        if architecture == Architecture::ZImage {
            let token = |name| root.like_activations(&root.floats(name, &[1, width], None)?);
            input.pad_tokens = Some([token("cap_pad_token")?, token("x_pad_token")?]);
            for index in 0..config.num_first_blocks {
                let weights = root.at("context_refiner").at(index);
                input.context_refiners.push(Block::context_refiner(&weights, config)?);
            }
        }
        Ok(input)
    }

    /// The arrays of the states.
    pub(super) fn forward(
        &self,
        config: &TransformerConfig,
        inputs: StepInputs,
        positions: &Positions,
        patch: &Patch,
    ) -> Result<Vec<Array>> {
        let (geometry, segments) = (&positions.geometry, positions.segments(patch)?);
        let embed = |latents: &Array, tokens: usize| {
            let latents = fitted(latents, [tokens, config.token_width], self.dtype, "latents")?;
            match config.architecture {
                Architecture::ZImage => self.latents.forward(&channels_last(&latents)?),
                _ => self.latents.forward(&latents),
            }
        };
        let vectors = self.vectors(config, inputs)?;
        let mut hidden = Vec::new();
        for segment in &segments {
            let rows = segment.rows.len();
            let parts = match segment.kind {
                Kind::Text => {
                    let shape = [geometry.text_tokens, config.text_width];
                    let text = fitted(&inputs.conditioning.text, shape, self.dtype, "text")?;
                    let normed = self.text_norm.as_ref().map(|norm| norm.forward(&text));
                    let mut parts = vec![self.text.forward(&normed.unwrap_or(Ok(text))?)?];
                    parts.extend(self.padding(0, rows - geometry.text_tokens));
                    parts
                }
                Kind::Picture => vec![embed(inputs.latents, rows)?],
                Kind::Inputs => {
                    let (count, grids) = (inputs.input_latents.len(), &geometry.input_grids);
                    if count != grids.len() {
                        let fault = format!("{count} inputs came, not {}", grids.len());
                        return Err(Error::Split(fault));
                    }
                    let all = inputs.input_latents.iter().zip(grids);
                    all.map(|(latents, grid)| embed(latents, grid.tokens()))
                        .collect::<Result<_>>()?
                }
                Kind::Padding => self.padding(1, rows),
            };
            hidden.push(ops::concatenate(&parts, 0)?.as_dtype(self.dtype)?);
        }
        for refiner in &self.context_refiners {
            refiner.forward(&vectors, &segments, &mut hidden, positions, None)?;
        }
        Ok([vec![vectors], hidden].concat())
    }

    fn padding(&self, token: usize, rows: usize) -> Vec<Array> {
        self.pad_tokens.iter().flat_map(|tokens| vec![tokens[token].clone(); rows]).collect()
    }

    fn vectors(&self, config: &TransformerConfig, inputs: StepInputs) -> Result<Array> {
        let lacks = |what: &str| Error::Split(format!("its transformer was given no {what}"));
        // In doubles, since bfloat16 would round a time near 1000 to a multiple of 4.
        let embed = |embedder: &Embedder, value: f64| {
            let sinusoid = sinusoid(value * f64::from(config.time_scale));
            embedder.forward(&sinusoid.as_dtype(self.dtype)?)
        };
        let sigma = f64::from(inputs.sigma);
        if config.architecture == Architecture::ZImage {
            return Ok(embed(&self.time, 1.0 - sigma)?.as_dtype(self.dtype)?);
        }
        let mut sum = embed(&self.time, sigma)?;
        if let Some(embedder) = &self.guidance {
            let guidance = inputs.guidance.ok_or_else(|| lacks("guidance"))?;
            sum = sum.add(embed(embedder, guidance.into())?)?;
        }
        if let Some((embedder, width)) = self.pooled.as_ref().zip(config.pooled_width) {
            let pooled = inputs.conditioning.pooled.as_ref().ok_or_else(|| lacks("pooled text"))?;
            sum = sum.add(embedder.forward(&fitted(pooled, [1, width], self.dtype, "text")?)?)?;
        }
        let time = silu(&sum)?;
        let mut rows = vec![time.clone()];
        if config.zero_cond_t {
            rows.push(silu(&embed(&self.time, 0.0)?)?);
        }
        for modulation in &self.shared_modulations {
            rows.push(modulation.forward(&time)?.reshape(&[-1, time.dim(1)])?);
        }
        Ok(ops::concatenate(&rows, 0)?.as_dtype(self.dtype)?)
    }
}

/// `[1, SINUSOID_WIDTH]`: cosines, and then sines.
fn sinusoid(time: f64) -> Array {
    let half = SINUSOID_WIDTH / 2;
    let angles = (0..half).map(|index| time * MAX_PERIOD.powf(-(index as f64) / half as f64));
    let values = angles.clone().map(f64::cos).chain(angles.map(f64::sin));
    let values: Vec<_> = values.map(|value| value as f32).collect();
    Array::from_slice(&values, &ffi::dims([1, SINUSOID_WIDTH]))
}

/// Z-Image's order of a token's values, in which the four places of a cell come one after another.
fn channels_last(latents: &Array) -> Result<Array> {
    Ok(latents.reshape(&[latents.dim(0), -1, 4])?.swap_axes(1, 2)?.reshape(latents.shape())?)
}
