//! An encoder or a decoder, as a list of layers that run a band at a time.

use std::mem;
use std::ops::Range;

use mlx_rs::{Array, transforms};

use super::feature_map::FeatureMap;
use super::norm::{Moments, Norm};
use crate::error::Result;
use crate::mlx::ffi;
use crate::ops::{ConvKind, ConvOp, InputNorm, MapRows, OneHeadAttentionOp, UnaryOp};

/// A band of attention has this many scores for each value of another band, and takes about as long.
const SCORES_PER_BAND_VALUE: usize = 16;

pub(super) struct Network {
    pub(super) layers: Vec<Layer>,
    pub(super) moments: Box<dyn UnaryOp>,
    /// Whether a band is queued before the last one is waited for, so that a GPU never idles.
    pub(super) looks_ahead: bool,
}

pub(super) enum Layer {
    /// SiLU follows the norm.
    Conv {
        norm: Option<Norm>,
        conv: Conv,
        skip: Skip,
    },
    Attention(Box<Attention>),
}

pub(super) struct Conv {
    pub(super) op: Box<dyn ConvOp>,
    pub(super) kind: ConvKind,
    /// The channels of its input or of its output, whichever are more.
    pub(super) widest: usize,
}

/// A layer's part in the connection around a residual block.
pub(super) enum Skip {
    None,
    /// Keeps its input.
    Keep,
    /// Keeps a projection of its input, which can then be freed as it is read.
    Project(Conv),
    /// Adds what was kept to its output.
    Add,
}

/// Of every pixel to all others, which is added to the input.
pub(super) struct Attention {
    pub(super) norm: Norm,
    pub(super) to_qkv: [Conv; 3],
    pub(super) op: Box<dyn OneHeadAttentionOp>,
    pub(super) to_out: Conv,
}

/// One picture's way through a network.
pub(super) struct Run {
    band_values: usize,
    layer: usize,
    /// Unset between layers.
    pass: Option<Pass>,
    input: FeatureMap,
    skip: FeatureMap,
    /// Of the bands of the newest map, if the layer that reads it needs them.
    moments: Vec<Moments>,
    /// What the device may still be computing.
    queued: Vec<Array>,
}

/// One layer's way down the picture.
struct Pass {
    /// The input's next.
    row: usize,
    norm: Option<InputNorm>,
    /// From queries to what they find among the keys of the whole input.
    attend: Option<Box<dyn UnaryOp>>,
    output: FeatureMap,
}

impl Network {
    /// Computes one band of one layer. After the last, it gives the last layer's output.
    pub(super) fn advance(&self, run: &mut Run) -> Result<Option<FeatureMap>> {
        let layer = self.layers.get(run.layer).expect("a finished run is not advanced");
        let mut pass = match run.pass.take() {
            Some(pass) => pass,
            None => layer.start(run)?,
        };
        let rows = pass.row..run.input.height().min(pass.row + layer.band_rows(run));
        let mut computed = Vec::new();
        let band = layer.band(run, &pass, rows.clone(), &mut computed)?;
        let next = self.layers.get(run.layer + 1);
        if next.and_then(Layer::norm).is_some_and(Norm::needs_moments) {
            let by_channel = self.moments.forward(&band)?;
            computed.push(by_channel.clone());
            run.moments.push(Moments { pixels: band.dim(0) as usize, by_channel });
        }
        computed.push(band.clone());
        pass.output.push(band);
        // The next band's halo is a row at most.
        run.input.free_above(rows.end - 1);

        if self.looks_ahead {
            transforms::async_eval(&computed)?;
            mem::swap(&mut computed, &mut run.queued);
        }
        ffi::evaluate(&computed)?;

        if rows.end < run.input.height() {
            run.pass = Some(Pass { row: rows.end, ..pass });
            return Ok(None);
        }
        run.layer += 1;
        run.input = pass.output;
        Ok(next.is_none().then(|| run.input.clone()))
    }
}

impl Run {
    /// No band of a map will have more than `band_values`, unless two rows do.
    pub(super) fn new(input: FeatureMap, band_values: usize) -> Self {
        let (skip, moments, queued) = (FeatureMap::new(input.width()), Vec::new(), Vec::new());
        Self { band_values, layer: 0, pass: None, input, skip, moments, queued }
    }
}

impl Layer {
    fn norm(&self) -> Option<&Norm> {
        match self {
            Self::Conv { norm, .. } => norm.as_ref(),
            Self::Attention(attention) => Some(&attention.norm),
        }
    }

    fn start(&self, run: &mut Run) -> Result<Pass> {
        let (moments, silu) = (mem::take(&mut run.moments), matches!(self, Self::Conv { .. }));
        let norm = self.norm().map(|norm| norm.fitted(&moments, silu)).transpose()?;
        let width = run.input.width();
        let (attend, width) = match self {
            Self::Conv { conv, skip, .. } => {
                match skip {
                    Skip::Keep => run.skip = run.input.clone(),
                    Skip::Project(_) => run.skip = FeatureMap::new(width),
                    Skip::None | Skip::Add => {}
                }
                (None, conv.kind.scaled(width))
            }
            Self::Attention(attention) => {
                // At the latents' size, whole maps are small.
                let whole = run.input.rows(0..run.input.height(), [0, 0]);
                let project = |conv: &Conv| conv.op.forward(&whole, norm.as_ref(), None);
                let [_, to_k, to_v] = &attention.to_qkv;
                (Some(attention.op.over(&project(to_k)?, &project(to_v)?)?), width)
            }
        };
        Ok(Pass { row: 0, norm, attend, output: FeatureMap::new(width) })
    }

    /// Of the input.
    fn band_rows(&self, run: &Run) -> usize {
        let (width, height) = (run.input.width(), run.input.height());
        match self {
            Self::Conv { conv, .. } => {
                let growth = if conv.kind == ConvKind::Doubling { 4 } else { 1 };
                // Even, so that they can be halved.
                (run.band_values / (2 * growth * width * conv.widest)).max(1) * 2
            }
            Self::Attention(_) => {
                (SCORES_PER_BAND_VALUE * run.band_values / (width * width * height)).max(1)
            }
        }
    }

    /// The output for these rows of the input. Whatever else it keeps goes in `computed` too.
    fn band(
        &self,
        run: &mut Run,
        pass: &Pass,
        rows: Range<usize>,
        computed: &mut Vec<Array>,
    ) -> Result<Array> {
        let (norm, own) = (pass.norm.as_ref(), run.input.rows(rows.clone(), [0, 0]));
        match self {
            Self::Conv { conv, skip, .. } => {
                let mut residual = None;
                match skip {
                    Skip::Project(shortcut) => {
                        let projected = shortcut.op.forward(&own, None, None)?;
                        computed.push(projected.clone());
                        run.skip.push(projected);
                    }
                    Skip::Add => {
                        residual = Some(run.skip.rows(rows.clone(), [0, 0]));
                        run.skip.free_above(rows.end);
                    }
                    Skip::None | Skip::Keep => {}
                }
                conv.op.forward(&run.input.rows(rows, conv.kind.halo()), norm, residual.as_ref())
            }
            Self::Attention(attention) => {
                let attend = pass.attend.as_ref().expect("a pass of attention has its keys");
                let found = attend.forward(&attention.to_qkv[0].op.forward(&own, norm, None)?)?;
                attention.to_out.op.forward(&MapRows::of(found, own.width), None, Some(&own))
            }
        }
    }
}
