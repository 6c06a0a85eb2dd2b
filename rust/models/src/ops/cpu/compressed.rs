//! Compressed attention. The whole batch is one node, which takes its tokens one by one.

use std::sync::Arc;

use exo_kernels::{Cpu, LatentPages, RowPages, Visible};
use mlx_rs::{Array, Dtype};

use super::state::{BatchStates, KernelState, SharedState};
use crate::cache::{Cache, CacheCodec, CacheSpan, RecordReader, RecordWriter, StateKey, Step};
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::ffi;
use crate::ops::spec::fields::{POOL, RECENT};
use crate::ops::spec::{
    CompressedAttentionOp, CompressedInputs, CompressedShape, CompressedSpec, Compressor,
};

pub(super) struct CpuCompressedAttention {
    layer: Arc<CompressedLayer>,
    cache: StateKey<SharedState<CompressedPages>>,
}

struct CompressedLayer {
    cpu: Arc<Cpu>,
    shape: CompressedShape,
    compressors: Vec<Compressor<Vec<f32>>>,
    sinks: Vec<f32>,
}

#[derive(Clone, Default)]
struct CompressedPages {
    recent: RowPages,
    pool: RowPages,
    indexer_keys: LatentPages,
    ratio: Option<usize>,
}

impl KernelState for CompressedPages {
    fn keep_first(&mut self, tokens: usize) -> Result<()> {
        let entries = self.ratio.map_or(0, |ratio| tokens / ratio);
        self.recent.truncate(tokens);
        self.pool.truncate(entries);
        self.indexer_keys.truncate(entries);
        Ok(())
    }
}

impl CpuCompressedAttention {
    pub(super) fn new(cpu: Arc<Cpu>, tensors: &Tensors, spec: CompressedSpec) -> Result<Self> {
        let CompressedSpec { shape, compressors, sinks } = spec;
        let on_host = |Compressor { width, columns, bias, norm }: Compressor<Array>| {
            let (bias, norm) = (ffi::to_floats(&bias)?, ffi::to_floats(&norm)?);
            Ok(Compressor { width, columns, bias, norm })
        };
        let compressors = compressors.into_iter().map(on_host).collect::<Result<_>>()?;
        let exports = tensors.is_first_rank();
        let codec = |cache| PagedCompressedCodec {
            cpu: Arc::clone(&cpu),
            shape: shape.clone(),
            exports,
            cache,
        };
        // Rows leave `recent` token by token, so it keeps no chunk.
        let costs = shape.costs(size_of::<f32>(), LatentPages::PAGE, 0);
        let cache = tensors.declare_state(&costs, codec);
        let layer = CompressedLayer { cpu, shape, compressors, sinks: ffi::to_floats(&sinks)? };
        Ok(Self { layer: Arc::new(layer), cache })
    }
}

impl CompressedAttentionOp for CpuCompressedAttention {
    fn forward(&self, inputs: &CompressedInputs, step: &mut Step) -> Result<Array> {
        let layer = Arc::clone(&self.layer);
        let (rows, parts) = (step.rows(), inputs.recent.len());
        let states = BatchStates::new(step, &self.cache);
        let arrays: Vec<_> = [&inputs.queries]
            .into_iter()
            .chain(&inputs.recent)
            .chain(inputs.indexer_inputs.iter().flatten())
            .collect();
        let width = layer.shape.heads * layer.shape.head_dim;
        ffi::single_kernel(&arrays, [rows, width], move |inputs, output| {
            for (range, pages) in &mut states.lock() {
                for (row, position) in range.clone().zip(pages.recent.rows()..) {
                    let values = inputs.iter().map(|input| {
                        let width = input.len() / rows;
                        &input[row * width..][..width]
                    });
                    let values: Vec<_> = values.collect();
                    let (recent, indexer_inputs) = values[1..].split_at(parts);
                    layer.append(pages, position, recent.concat());
                    let output = &mut output[row * width..][..width];
                    layer.attend(pages, position, values[0], indexer_inputs, output);
                }
            }
        })
    }
}

impl CompressedLayer {
    fn append(&self, pages: &mut CompressedPages, position: usize, mut row: Vec<f32>) {
        let shape = &self.shape;
        self.rotate(&mut row[..shape.head_dim], shape.head_dim, position as f64);
        pages.ratio = shape.ratio;
        pages.recent.forget_before(shape.first_kept(position));
        pages.recent.push(&row);
        let Some(ratio) = shape.ratio.filter(|&ratio| (position + 1).is_multiple_of(ratio)) else {
            return;
        };
        let pool = |compressor| self.pool(compressor, &pages.recent, ratio, position / ratio);
        pages.pool.push(&pool(&self.compressors[0]));
        if let Some(keys) = self.compressors.get(1) {
            self.cpu.append_latent(&mut pages.indexer_keys, &pool(keys));
        }
    }

    fn pool(
        &self,
        compressor: &Compressor<Vec<f32>>,
        recent: &RowPages,
        ratio: usize,
        entry: usize,
    ) -> Vec<f32> {
        let (width, runs, stride) = (compressor.width, self.shape.runs(), compressor.columns.len());
        let tokens = (entry + 1).saturating_sub(runs) * ratio..(entry + 1) * ratio;
        let projected = tokens.map(|token| {
            let half = (token / ratio + runs - 1 - entry) * width;
            let row = &recent.row(token)[compressor.columns.start + half..];
            let bias = &compressor.bias[token % ratio * stride + half..];
            let scores = row[stride..][..width].iter().zip(bias).map(|(score, bias)| score + bias);
            (&row[..width], scores)
        });
        let mut largest = vec![f32::MIN; width];
        for (_, scores) in projected.clone() {
            largest.iter_mut().zip(scores).for_each(|(most, score)| *most = most.max(score));
        }
        let (mut means, mut totals) = (vec![0.0; width], vec![0.0; width]);
        for (values, scores) in projected {
            for (at, score) in scores.enumerate() {
                let weight = (score - largest[at]).exp();
                means[at] += weight * values[at];
                totals[at] += weight;
            }
        }
        means.iter_mut().zip(totals).for_each(|(mean, total)| *mean /= total);
        let mut pooled = vec![0.0; width];
        self.cpu.rms_norm(&means, &compressor.norm, self.shape.epsilon, &mut pooled);
        self.rotate(&mut pooled, width, (entry * ratio) as f64);
        pooled
    }

    fn attend(
        &self,
        pages: &CompressedPages,
        position: usize,
        queries: &[f32],
        indexer_inputs: &[&[f32]],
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
            window.map(|token| &pages.recent.row(token)[..shape.head_dim]).collect();
        match (&shape.indexer, indexer_inputs) {
            (Some(indexer), [queries, weights]) if entries > indexer.top_k => {
                let queries = rotated(queries, indexer.head_dim);
                let keys = Visible::First(&pages.indexer_keys, entries);
                let chosen = self.cpu.choose_tokens(indexer, &queries, weights, &[keys]);
                rows.extend(chosen[0].iter().map(|&entry| pages.pool.row(entry as usize)));
            }
            _ => rows.extend((0..entries).map(|entry| pages.pool.row(entry))),
        }
        let queries = rotated(queries, shape.head_dim);
        self.cpu.attend_to_rows(&queries, &rows, &self.sinks, shape.scale(), output);
        // The values were rotated as keys. Turning back leaves only their relative positions.
        self.rotate(output, shape.head_dim, -(position as f64));
    }

    fn rotate(&self, heads: &mut [f32], width: usize, position: f64) {
        let freqs = &self.shape.freqs;
        for (pair, &freq) in freqs.iter().enumerate() {
            let (sine, cosine) = (position / f64::from(freq)).sin_cos();
            let (sine, cosine) = (sine as f32, cosine as f32);
            let at = width - 2 * (freqs.len() - pair);
            for head in heads.chunks_exact_mut(width) {
                let (a, b) = (head[at], head[at + 1]);
                head[at] = a * cosine - b * sine;
                head[at + 1] = a * sine + b * cosine;
            }
        }
    }
}

struct PagedCompressedCodec {
    cpu: Arc<Cpu>,
    shape: CompressedShape,
    /// Every rank holds the whole cache, and one exports it.
    exports: bool,
    cache: StateKey<SharedState<CompressedPages>>,
}

impl CacheCodec for PagedCompressedCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        if !self.exports {
            return Ok(());
        }
        let [recent_rows, pool_rows] = self.shape.transferred_rows(span);
        let pages = cache.state(&self.cache).lock();
        if !recent_rows.is_empty() {
            let rows: Vec<_> = recent_rows.map(|row| pages.recent.row(row)).collect();
            out.write(RECENT, 0, &rows.concat(), Dtype::Float32);
        }
        if !pool_rows.is_empty() {
            let mut values = Vec::new();
            for entry in pool_rows {
                values.extend(pages.pool.row(entry));
                if let Some(indexer) = self.shape.indexer {
                    values.extend(pages.indexer_keys.read(entry, indexer.head_dim));
                }
            }
            out.write(POOL, 0, &values, Dtype::Float32);
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        let [recent_rows, pool_rows] = self.shape.transferred_rows(span);
        let pages = &mut *cache.state(&self.cache).lock();
        pages.ratio = self.shape.ratio;
        if !recent_rows.is_empty() {
            let width = self.shape.recent_width();
            let values = from.read(RECENT, 0, recent_rows.len() * width)?;
            if pages.recent.rows() != recent_rows.start {
                pages.recent = RowPages::starting_at(recent_rows.start);
            }
            for row in values.chunks(width) {
                pages.recent.push(row);
            }
        }
        if !pool_rows.is_empty() {
            let width = self.shape.entry_width();
            for row in from.read(POOL, 0, pool_rows.len() * width)?.chunks(width) {
                let (entry, indexer_key) = row.split_at(self.shape.head_dim);
                pages.pool.push(entry);
                if self.shape.indexer.is_some() {
                    self.cpu.append_latent(&mut pages.indexer_keys, indexer_key);
                }
            }
        }
        Ok(())
    }
}
