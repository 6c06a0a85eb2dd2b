//! The whole layer as one graph node, which takes its tokens one by one.

use std::sync::Arc;

use exo_kernels::{Cpu, LatentPages, RowPages, Visible};
use mlx_rs::Array;

use super::portable::{self, Stored};
use super::{CompressedShape, Inputs, Pooling};
use crate::cache::{KernelState, Shared, StateKey};
use crate::weights::Weights;
use crate::{Result, Step, ffi};

pub(super) struct OnKernels {
    layer: Arc<Layer>,
    cache: StateKey<Shared<Pages>>,
}

struct Layer {
    cpu: Arc<Cpu>,
    shape: CompressedShape,
    poolings: Vec<Pooling<Vec<f32>>>,
    sinks: Vec<f32>,
}

#[derive(Clone, Default)]
pub(super) struct Pages {
    pub(super) recent: RowPages,
    pub(super) pool: RowPages,
    pub(super) index_keys: LatentPages,
    pub(super) ratio: Option<usize>,
}

impl KernelState for Pages {
    fn keep_first(&mut self, tokens: usize) -> Result<()> {
        let entries = self.ratio.map_or(0, |ratio| tokens / ratio);
        self.recent.truncate(tokens);
        self.pool.truncate(entries);
        self.index_keys.truncate(entries);
        Ok(())
    }
}

impl OnKernels {
    pub(super) fn new(
        weights: &Weights,
        cpu: &Arc<Cpu>,
        shape: CompressedShape,
        poolings: &[Pooling<Array>],
        sinks: &Array,
    ) -> Result<Self> {
        let on_host = |Pooling { width, columns, bias, norm }: &Pooling<Array>| {
            let (bias, norm) = (ffi::to_floats(bias)?, ffi::to_floats(norm)?);
            Ok(Pooling { width: *width, columns: columns.clone(), bias, norm })
        };
        let cache = weights.declare_state(&shape.costs(size_of::<f32>(), LatentPages::PAGE, false));
        portable::declare(weights, &shape, Stored::Pages(Arc::clone(cpu), cache.clone()));
        Ok(Self {
            cache,
            layer: Arc::new(Layer {
                cpu: Arc::clone(cpu),
                shape,
                poolings: poolings.iter().map(on_host).collect::<Result<_>>()?,
                sinks: ffi::to_floats(sinks)?,
            }),
        })
    }

    pub(super) fn forward(&self, inputs: &Inputs, step: &mut Step) -> Result<Array> {
        let (layer, rows, parts) = (Arc::clone(&self.layer), step.rows(), inputs.recent.len());
        let states = step.lend(&self.cache);
        let arrays: Vec<_> = [&inputs.queries]
            .into_iter()
            .chain(&inputs.recent)
            .chain(inputs.index.iter().flatten())
            .collect();
        let width = layer.shape.heads * layer.shape.head_width;
        ffi::single_kernel(&arrays, [rows, width], move |inputs, output| {
            for (range, pages) in &mut states.lock() {
                for (row, position) in range.clone().zip(pages.recent.rows()..) {
                    let values = inputs.iter().map(|input| {
                        let width = input.len() / rows;
                        &input[row * width..][..width]
                    });
                    let values: Vec<_> = values.collect();
                    let (recent, index) = values[1..].split_at(parts);
                    layer.remember(pages, position, recent.concat());
                    let output = &mut output[row * width..][..width];
                    layer.attend(pages, position, values[0], index, output);
                }
            }
        })
    }
}

impl Layer {
    fn remember(&self, pages: &mut Pages, position: usize, mut row: Vec<f32>) {
        let shape = &self.shape;
        self.rotate(&mut row[..shape.head_width], shape.head_width, position as f64);
        pages.ratio = shape.ratio;
        pages.recent.forget_before(shape.first_kept(position));
        pages.recent.push(&row);
        let Some(ratio) = shape.ratio.filter(|&ratio| (position + 1).is_multiple_of(ratio)) else {
            return;
        };
        let pool = |pooling| self.pool(pooling, &pages.recent, ratio, position / ratio);
        pages.pool.push(&pool(&self.poolings[0]));
        if let Some(keys) = self.poolings.get(1) {
            self.cpu.append_latent(&mut pages.index_keys, &pool(keys));
        }
    }

    fn pool(
        &self,
        pooling: &Pooling<Vec<f32>>,
        recent: &RowPages,
        ratio: usize,
        entry: usize,
    ) -> Vec<f32> {
        let (width, runs, offered) = (pooling.width, self.shape.runs(), pooling.columns.len());
        let tokens = (entry + 1).saturating_sub(runs) * ratio..(entry + 1) * ratio;
        let offers = tokens.map(|token| {
            let half = (token / ratio + runs - 1 - entry) * width;
            let row = &recent.row(token)[pooling.columns.start + half..];
            let bias = &pooling.bias[token % ratio * offered + half..];
            let scores = row[offered..][..width].iter().zip(bias).map(|(score, bias)| score + bias);
            (&row[..width], scores)
        });
        let mut largest = vec![f32::MIN; width];
        for (_, scores) in offers.clone() {
            largest.iter_mut().zip(scores).for_each(|(most, score)| *most = most.max(score));
        }
        let (mut means, mut totals) = (vec![0.0; width], vec![0.0; width]);
        for (values, scores) in offers {
            for (at, score) in scores.enumerate() {
                let weight = (score - largest[at]).exp();
                means[at] += weight * values[at];
                totals[at] += weight;
            }
        }
        means.iter_mut().zip(totals).for_each(|(mean, total)| *mean /= total);
        let mut pooled = vec![0.0; width];
        self.cpu.rms_norm(&means, &pooling.norm, self.shape.epsilon, &mut pooled);
        self.rotate(&mut pooled, width, (entry * ratio) as f64);
        pooled
    }

    fn attend(
        &self,
        pages: &Pages,
        position: usize,
        queries: &[f32],
        index: &[&[f32]],
        output: &mut [f32],
    ) {
        let (shape, entries) = (&self.shape, self.shape.entries(position + 1));
        let rotated = |heads: &[f32], width| {
            let mut heads = heads.to_vec();
            self.rotate(&mut heads, width, position as f64);
            heads
        };
        let window = shape.first_visible(position)..=position;
        let mut rows: Vec<_> =
            window.map(|token| &pages.recent.row(token)[..shape.head_width]).collect();
        match (&shape.indexer, index) {
            (Some(indexer), [queries, weights]) if entries > indexer.keep => {
                let (queries, keys) =
                    (rotated(queries, indexer.width), Visible::First(&pages.index_keys, entries));
                let chosen = self.cpu.choose_tokens(indexer, &queries, weights, &[keys]);
                rows.extend(chosen[0].iter().map(|&entry| pages.pool.row(entry as usize)));
            }
            _ => rows.extend((0..entries).map(|entry| pages.pool.row(entry))),
        }
        let queries = rotated(queries, shape.head_width);
        self.cpu.attend_to_rows(&queries, &rows, &self.sinks, shape.scale(), output);
        // The values were rotated as keys. Turning back leaves only their relative positions.
        self.rotate(output, shape.head_width, -(position as f64));
    }

    fn rotate(&self, heads: &mut [f32], width: usize, position: f64) {
        let periods = &self.shape.periods;
        for (pair, &period) in periods.iter().enumerate() {
            let (sine, cosine) = (position / f64::from(period)).sin_cos();
            let (sine, cosine, at) =
                (sine as f32, cosine as f32, width - 2 * (periods.len() - pair));
            for head in heads.chunks_exact_mut(width) {
                let (a, b) = (head[at], head[at + 1]);
                (head[at], head[at + 1]) = (a * cosine - b * sine, a * sine + b * cosine);
            }
        }
    }
}
