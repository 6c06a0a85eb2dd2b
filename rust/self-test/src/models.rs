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
use crate::schedule::{self, Phase, SHORT_TOKENS};

/// In the long prompt of a model with a tower.
const IMAGE: Span = Span { start: 2, rows: 3, columns: 3 };

#[derive(Clone, Copy)]
pub(crate) struct Trial {
    pub(crate) blueprint: &'static Blueprint,
    pub(crate) format: Format,
    pub(crate) kv_8bit: bool,
}

/// What a model made of each step.
struct Outputs {
    /// Of its tower, if it has one.
    features: Option<(Vec<f32>, usize)>,
    /// For each step and sequence, row by row: logits, or else the last hidden state.
    steps: Vec<[Vec<f32>; 2]>,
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
            self.compute(&config, float32, &cpu, Shard::default(), &schedule::whole(long))
        })?;

        alter(&mut config);
        let phases = if is_encoder(&config) {
            schedule::of_encoder(long)
        } else {
            schedule::of_decoder(long)
        };
        let shard = Shard { layers: None, partition, kv_8bit: self.kv_8bit };
        let found = self.compute(&config, stored, backend, shard, &phases)?;
        if !has_head {
            return Ok("the first rank has the logits".into());
        }

        let mut comparison = Comparison::new(self.limit(backend));
        if let (Some((found, width)), Some((expected, _))) = (&found.features, &expected.features) {
            comparison.add("the tower", found, expected, *width)?;
        }
        let expected = [&expected.steps[0][0], &expected.steps[1][1]];
        let width = expected[0].len() / long;
        for (phase, found) in phases.iter().zip(&found.steps) {
            for ((rows, found), expected) in phase.rows.iter().zip(found).zip(expected) {
                let right = rows.right();
                if !right.is_empty() {
                    let expected = &expected[right.start * width..right.end * width];
                    comparison.add(phase.name, &found[..expected.len()], expected, width)?;
                }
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
        phases: &[Phase],
    ) -> Result<Outputs> {
        let pooled = EmbeddingSettings::new(Pooling::Mean);
        let embeds = is_encoder(config).then_some(pooled);
        let model = Model::from_checkpoint(
            config.clone(),
            checkpoint.clone(),
            embeds,
            backend,
            shard,
            &mut |_, _| (),
        )?;
        // As in a runner, the two sequences share their buffers however unequal they are.
        model.set_padding(self.blueprint.tokens.next_power_of_two());
        let features = match &self.blueprint.processor {
            Some(settings) => Some(encode_image(config, settings, checkpoint, backend, &model)?),
            None => None,
        };
        let (noise, vocab_size) = (&mut Noise::new("tokens"), model.info().vocab_size);
        let tokens =
            [self.blueprint.tokens, SHORT_TOKENS].map(|count| noise.tokens(count, vocab_size));

        let (mut caches, mut outputs) = (<[Cache; 2]>::default(), Vec::new());
        for Phase { rows, .. } in phases {
            let mut step_tokens: Vec<u32> = Vec::new();
            for (rows, tokens) in rows.iter().zip(&tokens) {
                step_tokens.extend(&tokens[rows.right()]);
                step_tokens
                    .extend(noise.tokens(rows.positions.len() - rows.right().len(), vocab_size));
            }
            let mut step =
                Step::new(Array::from_slice(&step_tokens, &[ffi::dim(step_tokens.len())]));
            let image = features.as_ref().filter(|_| rows[0].positions.contains(&IMAGE.start));
            for (sequence, (cache, rows)) in caches.iter_mut().zip(rows).enumerate() {
                if rows.positions.is_empty() {
                    continue;
                }
                let layout = match &features {
                    Some(_) if sequence == 0 => image_layout(rows.positions.clone()),
                    _ => Layout::default(),
                };
                cache.truncate(rows.positions.start)?;
                cache.settle(rows.settled);
                step.push_with_images(cache, rows.positions.len(), layout);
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
            let width = values.len() / step_tokens.len();
            let (first, second) = values.split_at(width * rows[0].positions.len());
            outputs.push([first.to_vec(), second.to_vec()]);
        }
        let as_rows = |features: Array| Ok((ffi::to_floats(&features)?, features.dim(1) as usize));
        let features: Result<_> = features.map(as_rows).transpose();
        Ok(Outputs { features: features?, steps: outputs })
    }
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
