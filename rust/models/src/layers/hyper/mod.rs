//! Hyper-connections: several residual streams side by side, `[rows, streams * width]`.
//!
//! For each token, a projection of all streams decides how much of each a layer reads, how much
//! of the layer's output each gains, and how the streams mix on their way round the layer.

mod sinkhorn;

use std::cell::OnceCell;
use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::{Array, Dtype, fast, ops};

use self::sinkhorn::{Metal, Sinkhorn};
use super::Linear;
use super::matrix::Matrix;
use super::shaders::{Compile, on_metal};
use crate::config::Config;
use crate::ffi::{self, dim, narrow};
use crate::weights::Weights;
use crate::{Backend, Error, Result};

/// A GPU thread holds a square of this size, and each pass is in every step's graph.
const MOST_STREAMS: usize = 16;
const MOST_ROUNDS: usize = 100;

/// See [`crate::MetalKernel::check`].
pub(crate) fn check_metal(compile: Compile) -> Result<()> {
    Metal::checked(Sinkhorn { size: 4, passes: 39, floor: 1e-6 }, compile).map(drop)
}

#[derive(Clone, Copy)]
struct Shape {
    streams: usize,
    width: usize,
    epsilon: f32,
    sinkhorn: Sinkhorn,
}

/// What all of a model's connections share.
pub(crate) struct Streams {
    shape: Shape,
    metal: OnceCell<Option<Rc<Metal>>>,
}

impl Streams {
    pub(crate) fn new(config: Config, width: usize, epsilon: f32) -> Result<Self> {
        let bounded = |key, most| match config.size(key)? {
            size if size > most => Err(Error::Config(format!("{key} must be at most {most}"))),
            size => Ok(size),
        };
        let (streams, rounds) =
            (bounded("hc_mult", MOST_STREAMS)?, bounded("hc_sinkhorn_iters", MOST_ROUNDS)?);
        let sinkhorn =
            Sinkhorn { size: streams, passes: 2 * rounds - 1, floor: config.or("hc_eps", 1e-6)? };
        Ok(Self { shape: Shape { streams, width, epsilon, sinkhorn }, metal: OnceCell::new() })
    }

    /// `site` is `attn` or `ffn`.
    pub(crate) fn around_layer(&self, weights: &Weights, site: &str) -> Result<Connection> {
        let streams = self.shape.streams;
        self.load(
            weights,
            &[format!("hc_{site}_"), format!("{site}_hc."), format!("hc_{site}.")],
            &[streams, streams, streams * streams],
        )
    }

    /// A connection that only reads.
    pub(crate) fn before_head(&self, weights: &Weights) -> Result<Connection> {
        self.load(weights, &["hc_head_".into(), "hc_head.".into()], &[self.shape.streams])
    }

    /// `stems` start the publisher's names, then those of MLX's conversions, which differ. Each of
    /// `sections` of the logits has a scale.
    fn load(&self, weights: &Weights, stems: &[String], sections: &[usize]) -> Result<Connection> {
        let stem = stems.iter().find(|stem| weights.has(&format!("{stem}fn"))).unwrap_or(&stems[0]);
        let read = |name, shape: &[usize]| weights.floats(&format!("{stem}{name}"), shape, None);
        let (shape, logits) = (self.shape, sections.iter().sum());
        let scales = ffi::to_floats(&read("scale", &[sections.len()])?)?;
        let scales = scales.iter().zip(sections).flat_map(|(&scale, &count)| vec![scale; count]);
        let scales = Array::from_slice(&scales.collect::<Vec<_>>(), &[dim(logits), 1]);
        let matrix = read("fn", &[logits, shape.streams * shape.width])?.multiply(scales)?;
        let bias = ffi::to_floats(&read("base", &[logits])?)?;
        ffi::evaluate([&matrix])?;
        let matrix = Matrix::Dense(matrix);
        let (matrix, core) = match weights.backend() {
            Backend::Kernels(cpu) => (
                Matrix::Packed(Arc::clone(cpu), matrix.pack(cpu, weights)?),
                Core::Kernels(bias.into()),
            ),
            Backend::Mlx { .. } => {
                let checked = |compile: Compile| Metal::checked(shape.sinkhorn, compile);
                let metal =
                    self.metal.get_or_init(|| on_metal(weights, "hyper-connections", checked));
                (matrix, Core::Mlx(Array::from_slice(&bias, &[dim(logits)]), metal.clone()))
            }
        };
        Ok(Connection { shape, projection: Linear::sharing(&Rc::new(matrix)), core })
    }
}

pub(crate) struct Connection {
    shape: Shape,
    /// Onto the logits of what is read, of what is gained, and of the mixing, `[from][to]`.
    projection: Linear,
    core: Core,
}

/// Each holds the logits' bias.
enum Core {
    Kernels(Arc<[f32]>),
    Mlx(Array, Option<Rc<Metal>>),
}

impl Connection {
    /// Copies a hidden state into every stream.
    pub(crate) fn spread(&self, hidden: &Array) -> Result<Array> {
        Ok(ops::concatenate(&vec![hidden; self.shape.streams], 1)?)
    }

    /// `[rows, width]`.
    pub(crate) fn read(&self, streams: &Array) -> Result<Array> {
        Ok(self.read_with_logits(streams)?.0)
    }

    pub(crate) fn around(
        &self,
        streams: &Array,
        layer: impl FnOnce(&Array) -> Result<Array>,
    ) -> Result<Array> {
        let (shape, (input, logits)) = (self.shape, self.read_with_logits(streams)?);
        let (output, count) = (layer(&input)?, shape.streams);
        let Core::Mlx(_, metal) = &self.core else {
            let size = [streams.dim(0) as usize, count * shape.width];
            return ffi::single_kernel(&[streams, &output, &logits], size, move |inputs, next| {
                for (row, next) in next.chunks_exact_mut(size[1]).enumerate() {
                    shape.write([0, 1, 2].map(|at| row_of(inputs[at], row, size[0])), next);
                }
            });
        };
        let gains =
            ops::sigmoid(narrow(&logits, 1, count..2 * count)?)?.multiply(Array::from_f32(2.0))?;
        let mixing = narrow(&logits, 1, 2 * count..(2 + count) * count)?;
        let mixing = match metal {
            Some(metal) => metal.run(&mixing)?,
            None => shape.sinkhorn.plain(&mixing)?,
        };
        let mixing = mixing.reshape(&[-1, dim(count), dim(count)])?.swap_axes(1, 2)?;
        let gained = gains.expand_dims(2)?.multiply(output.expand_dims(1)?)?;
        let next = mixing.matmul(shape.apart(streams)?)?.add(gained)?;
        Ok(next.reshape(streams.shape())?.as_dtype(streams.dtype())?)
    }

    /// The logits are in float32.
    fn read_with_logits(&self, streams: &Array) -> Result<(Array, Array)> {
        let (shape, rows) = (self.shape, streams.dim(0) as usize);
        match &self.core {
            Core::Kernels(bias) => {
                let (bias, raw) = (Arc::clone(bias), self.projection.forward(streams)?);
                let sizes = [[rows, shape.width], [rows, bias.len()]];
                let mut outputs = ffi::kernel(&[streams, &raw], &sizes, move |inputs, outputs| {
                    outputs[1].copy_from_slice(inputs[1]);
                    for row in 0..rows {
                        let (streams, logits) =
                            (row_of(inputs[0], row, rows), &mut outputs[1][row * bias.len()..]);
                        let factor = (mean_square(streams) + shape.epsilon).sqrt().recip();
                        logits
                            .iter_mut()
                            .zip(&*bias)
                            .for_each(|(logit, bias)| *logit = *logit * factor + bias);
                        let shares = logits[..shape.streams]
                            .iter()
                            .map(|&logit| sigmoid(logit) + shape.sinkhorn.floor);
                        let shares: Vec<_> = shares.collect();
                        let input = &mut outputs[0][row * shape.width..][..shape.width];
                        weigh(shares.into_iter().zip(streams.chunks_exact(shape.width)), input);
                    }
                })?;
                Ok((outputs.remove(0), outputs.remove(0)))
            }
            Core::Mlx(bias, _) => {
                let wide = streams.as_dtype(Dtype::Float32)?;
                let logits = self
                    .projection
                    .forward(&fast::rms_norm(&wide, None, shape.epsilon)?)?
                    .add(bias)?;
                let shares = ops::sigmoid(narrow(&logits, 1, 0..shape.streams)?)?;
                let shares = shares.add(Array::from_f32(shape.sinkhorn.floor))?.expand_dims(1)?;
                let input = shares.matmul(shape.apart(&wide)?)?.squeeze_axes(&[1])?;
                Ok((input.as_dtype(streams.dtype())?, logits))
            }
        }
    }
}

impl Shape {
    fn apart(self, streams: &Array) -> Result<Array> {
        Ok(streams.reshape(&[-1, dim(self.streams), dim(self.width)])?)
    }

    /// One token's streams after a layer.
    fn write(self, [streams, output, logits]: [&[f32]; 3], next: &mut [f32]) {
        let mut mixing = logits[2 * self.streams..].to_vec();
        self.sinkhorn.in_place(&mut mixing);
        for (to, next) in next.chunks_exact_mut(self.width).enumerate() {
            let shares = mixing[to..].iter().step_by(self.streams).copied();
            let gained = (2.0 * sigmoid(logits[self.streams + to]), output);
            weigh(shares.zip(streams.chunks_exact(self.width)).chain([gained]), next);
        }
    }
}

fn row_of(values: &[f32], row: usize, rows: usize) -> &[f32] {
    let width = values.len() / rows;
    &values[row * width..][..width]
}

fn sigmoid(logit: f32) -> f32 {
    (1.0 + (-logit).exp()).recip()
}

fn mean_square(values: &[f32]) -> f32 {
    // Independent sums, which the compiler can keep in vectors.
    let mut sums = [0.0; 16];
    for values in values.chunks(sums.len()) {
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += value * value);
    }
    sums.iter().sum::<f32>() / values.len() as f32
}

fn weigh<'a>(terms: impl Iterator<Item = (f32, &'a [f32])>, sums: &mut [f32]) {
    sums.fill(0.0);
    for (share, values) in terms {
        sums.iter_mut().zip(values).for_each(|(sum, value)| *sum += share * value);
    }
}
