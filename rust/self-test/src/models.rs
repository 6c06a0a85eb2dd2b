//! Runs a tiny model on the device as the engine would, against one pass in float32 on the CPU.

use std::ops::Range;

use exo_checkpoint::{Checkpoint, is_encoder};
use exo_models::{
    Backend, Cache, Device, EmbeddingSettings, Model, Partition, Pooling, Shard, Step, Tower, ffi,
};
use exo_vision::{Family, ImageSpan, Images, Layout, Pixels, Processor, Size, Span};
use mlx_rs::Array;
use serde_json::Value;

use crate::Result;
use crate::blueprint::Blueprint;
use crate::compare::Comparison;
use crate::formats::{Checkpoints, Float, Format};
use crate::noise::Noise;

/// Of a sequence that runs beside the long one.
const SHORT_TOKENS: usize = 20;
/// Of the long sequence: those that follow its prompt.
const REPLY_TOKENS: usize = 12;
/// In the long prompt of a model with a tower.
const IMAGE: Span = Span { start: 2, rows: 3, columns: 3 };

#[derive(Clone, Copy)]
pub(crate) struct Trial {
    pub(crate) blueprint: &'static Blueprint,
    pub(crate) format: Format,
    pub(crate) kv_8bit: bool,
}

/// The positions that each of the two sequences has in a step.
type Rows = [Range<usize>; 2];

/// What a model made of each step.
struct Outputs {
    /// Of its tower, if it has one.
    features: Option<(Vec<f32>, usize)>,
    /// For each sequence, row by row: logits, or else the last hidden state.
    rows: [Vec<f32>; 2],
}

impl Trial {
    pub(crate) fn new(blueprint: &'static Blueprint, format: Format) -> Self {
        Self { blueprint, format, kv_8bit: false }
    }

    /// With a `partition`, as one rank of a tensor split.
    pub(crate) fn run(&self, backend: &Backend, partition: Option<Partition>) -> Result<String> {
        self.run_altered(backend, partition, &|_| ())
    }

    /// `alter` changes the config on the device's side alone.
    pub(crate) fn run_altered(
        &self,
        backend: &Backend,
        partition: Option<Partition>,
        alter: &dyn Fn(&mut Value),
    ) -> Result<String> {
        let mut config = self.blueprint.config(self.is_float32());
        let Checkpoints { stored, float32 } = self.format.write(self.blueprint, &config);
        let long = self.blueprint.tokens;
        let has_head = partition.as_ref().is_none_or(|it| it.rank == 0);
        let expected = mlx_rs::with_device(mlx_rs::Device::cpu(), || {
            let cpu = Backend::Mlx { device: Device::Cpu };
            let alone = [[0..long, 0..0], [0..0, 0..SHORT_TOKENS]];
            self.compute(&config, float32, &cpu, Shard::default(), &alone)
        })?;

        alter(&mut config);
        let (phases, steps): (Vec<_>, Vec<_>) =
            schedule(long, is_encoder(&config)).into_iter().unzip();
        let shard = Shard { layers: None, partition, kv_8bit: self.kv_8bit };
        let found = self.compute(&config, stored, backend, shard, &steps)?;
        if !has_head {
            return Ok("the first rank has the logits".into());
        }

        let mut comparison = Comparison::new(self.limit(backend));
        if let (Some((found, width)), Some((expected, _))) = (&found.features, &expected.features) {
            comparison.add("the tower", found, expected, *width)?;
        }
        let width = expected.rows[0].len() / long;
        for (phase, rows) in phases.into_iter().zip(steps) {
            for (sequence, rows) in rows.into_iter().enumerate().filter(|(_, it)| !it.is_empty()) {
                let values = rows.start * width..rows.end * width;
                let [found, expected] =
                    [&found, &expected].map(|it| &it.rows[sequence][values.clone()]);
                comparison.add(phase, found, expected, width)?;
            }
        }
        Ok(comparison.summary())
    }

    fn is_float32(&self) -> bool {
        self.format == Format::dense(Float::Float32)
    }

    /// Above the worst that rounding gives, and under what the faults in `tests` give.
    fn limit(&self, backend: &Backend) -> f32 {
        match backend {
            Backend::Mlx { .. } if self.is_float32() => 2e-3,
            // They keep keys and values in float16.
            Backend::Kernels(_) if self.is_float32() => 1e-2,
            Backend::Mlx { .. } if self.format.float == Float::Float16 => 6e-2,
            _ => 0.15,
        }
    }

    fn compute(
        &self,
        config: &Value,
        checkpoint: Checkpoint,
        backend: &Backend,
        shard: Shard,
        steps: &[Rows],
    ) -> Result<Outputs> {
        let pooled =
            EmbeddingSettings { pooling: Pooling::Mean, max_tokens: None, lowercase: false };
        let embeds = is_encoder(config).then_some(pooled);
        let model = Model::from_checkpoint(
            config.clone(),
            checkpoint.clone(),
            embeds,
            backend,
            shard,
            &mut |_, _| (),
        )?;
        let features = match &self.blueprint.processor {
            Some(settings) => Some(encode_image(config, settings, checkpoint, backend, &model)?),
            None => None,
        };
        let noise = &mut Noise::new("tokens");
        let tokens = [self.blueprint.tokens, SHORT_TOKENS]
            .map(|count| noise.tokens(count, model.info().vocab_size));

        let (mut caches, mut outputs) = (<[Cache; 2]>::default(), [Vec::new(), Vec::new()]);
        for rows in steps {
            let step_tokens = [&tokens[0][rows[0].clone()], &tokens[1][rows[1].clone()]].concat();
            let mut step =
                Step::new(Array::from_slice(&step_tokens, &[ffi::dim(step_tokens.len())]));
            let image = features.as_ref().filter(|_| rows[0].contains(&IMAGE.start));
            for (sequence, cache) in
                caches.iter_mut().enumerate().filter(|(at, _)| !rows[*at].is_empty())
            {
                let layout = match &features {
                    Some(_) if sequence == 0 => image_layout(rows[0].clone()),
                    _ => Layout::default(),
                };
                step.push_with_images(cache, rows[sequence].len(), layout);
            }
            let images: Vec<Array> = image.into_iter().cloned().collect();
            let embedded = model.insert_images(model.embed(&step)?, &step, &images)?;
            let hidden = model.forward(&embedded, &mut step)?;
            let output = if model.has_head() {
                model.logits(&hidden, &(0..step_tokens.len() as u32).collect::<Vec<_>>())?
            } else {
                model.last_hidden_state(hidden)?
            };
            let values = ffi::to_floats(&output)?;
            let (first, second) = values.split_at(values.len() / step_tokens.len() * rows[0].len());
            outputs[0].extend_from_slice(first);
            outputs[1].extend_from_slice(second);
        }
        let as_rows = |features: Array| Ok((ffi::to_floats(&features)?, features.dim(1) as usize));
        let features: Result<_> = features.map(as_rows).transpose();
        Ok(Outputs { features: features?, rows: outputs })
    }
}

/// Each kind of step that the scheduler makes, for a long sequence and a short one.
fn schedule(long: usize, is_encoder: bool) -> Vec<(&'static str, Rows)> {
    if is_encoder {
        return vec![("a batch", [0..long, 0..SHORT_TOKENS])];
    }
    let (prompt, short) = (long - REPLY_TOKENS, SHORT_TOKENS - 3);
    let reply = |tokens: Range<usize>| prompt + tokens.start..prompt + tokens.end;
    let mut steps = vec![
        ("prefill", [0..long / 3, 0..0]),
        ("a later chunk of prefill", [long / 3..prompt, 0..0]),
        ("cached decode", [reply(0..1), 0..0]),
        ("decode beside a prefill", [reply(1..2), 0..short]),
    ];
    steps.extend(
        (0..3).map(|at| ("batched decode", [reply(2 + at..3 + at), short + at..short + at + 1])),
    );
    steps.push(("a step with draft tokens", [reply(5..10), 0..0]));
    steps.extend((10..REPLY_TOKENS).map(|at| ("cached decode", [reply(at..at + 1), 0..0])));
    steps
}

fn image_layout(positions: Range<usize>) -> Layout {
    let views = vec![ImageSpan { span: IMAGE, digest: [0; 32], view: 0 }];
    Images { views, ..Images::default() }.layout(positions)
}

/// The features of a picture of noise that fills [`IMAGE`].
fn encode_image(
    config: &Value,
    settings: &Value,
    checkpoint: Checkpoint,
    backend: &Backend,
    model: &Model,
) -> Result<Array> {
    let family = Family::of(config).expect("a blueprint with a processor has a tower");
    let processor = Processor::new(family, config, settings).map_err(exo_models::Error::Config)?;
    let cell = processor.patch * processor.merge;
    let size = Size { width: IMAGE.columns * cell, height: IMAGE.rows * cell };
    let noise = &mut Noise::new("pixels");
    let values = (0..3 * size.width * size.height).map(|_| noise.below(256) as u8).collect();
    let own = &config["vision_config"];
    let tower =
        Tower::from_checkpoint(config.clone(), own, checkpoint, processor, backend, model.info())?;
    let mut encoding = tower.start(&Pixels { size, values })?;
    loop {
        if let Some(features) = tower.advance(&mut encoding)? {
            return Ok(features);
        }
    }
}
