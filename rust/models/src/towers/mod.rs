//! Vision towers: one file for each family, which assembles its tower from [`parts`].

mod gemma4;
mod idefics3;
mod kimi;
mod parts;
mod places;
mod qwen;

use std::path::Path;

use exo_hub::checkpoint::{Checkpoint, read_config};
use exo_vision::{Family, Pixels, Processor};
use mlx_rs::{Array, Dtype, ops};
use serde_json::Value;

use self::places::{Positions, Turning};
use crate::config::Config;
use crate::layers::{Angles, Linear};
use crate::weights::{Loader, Weights};
use crate::{Backend, Error, ModelInfo, Result, ffi};

/// Half of a layer, on `[patches, width]`.
type Half = Box<dyn Fn(&Array, Option<&Angles>) -> Result<Array>>;
/// From `[patches, width]` to `[tokens, hidden_size]`.
type Exit = Box<dyn Fn(&Array) -> Result<Array>>;

/// What a family's builder is given.
struct Plan<'a> {
    weights: Weights<'a>,
    /// The tower's own.
    config: Config<'a>,
    processor: &'a Processor,
    /// The language model's `hidden_size`.
    output: usize,
}

struct Network {
    patches: Linear,
    positions: Positions,
    turning: Option<Turning>,
    halves: Vec<Half>,
    /// Each reads the state after so many halves. They are in the order of the output's columns.
    exits: Vec<(usize, Exit)>,
}

/// Turns a view of an image into one row for each of its tokens. It is never split between ranks.
pub struct Tower {
    pub processor: Processor,
    pub weight_bytes: u64,
    network: Network,
    dtype: Dtype,
}

/// A view on its way through the tower.
pub struct Encoding {
    hidden: Array,
    angles: Option<Angles>,
    halves_done: usize,
    outputs: Vec<Option<Array>>,
}

impl Tower {
    /// The tower of the model in `folder`, if its config describes one. `apart` is a folder that
    /// holds the tower's weights instead.
    pub fn load(
        folder: &Path,
        apart: Option<&Path>,
        backend: &Backend,
        model: &ModelInfo,
    ) -> Result<Option<Self>> {
        let config = read_config(folder)?;
        let Some(processor) = Processor::read(folder, &config).map_err(Error::Config)? else {
            return Ok(None);
        };
        let own = match apart.filter(|_| config["vision_config"].is_null()) {
            Some(apart) => read_config(apart)?,
            None => config.clone(),
        };
        let checkpoint = Checkpoint::open(apart.unwrap_or(folder))?;
        Self::from_checkpoint(config, &own["vision_config"], checkpoint, processor, backend, model)
            .map(Some)
    }

    /// As [`Self::load`]. `config` is the whole model's, and `own` is the tower's.
    pub fn from_checkpoint(
        config: Value,
        own: &Value,
        checkpoint: Checkpoint,
        processor: Processor,
        backend: &Backend,
        model: &ModelInfo,
    ) -> Result<Self> {
        let loader = Loader {
            checkpoint,
            config,
            text_prefix: "",
            backend: backend.clone(),
            partition: None,
            compact_kv: false,
            layers: 0..0,
            arena: Default::default(),
            caches: Default::default(),
            bytes: Default::default(),
            dtype: model.dtype,
        };
        let plan = Plan {
            weights: Weights { loader: &loader, prefix: String::new() },
            config: Config(own),
            processor: &processor,
            output: model.hidden_size,
        };
        let network = match processor.family {
            Family::Gemma4 => gemma4::build(&plan),
            Family::Idefics3 => idefics3::build(&plan),
            Family::Kimi => kimi::build(&plan),
            Family::Qwen => qwen::build(&plan),
        }?;
        mlx_rs::memory::clear_cache()?;
        Ok(Self { processor, weight_bytes: loader.bytes.get(), network, dtype: model.dtype })
    }

    pub fn start(&self, view: &Pixels) -> Result<Encoding> {
        let Network { patches, positions, turning, exits, .. } = &self.network;
        let places = self.processor.places(view.size);
        let shape = ffi::dims([places.len(), 3 * self.processor.patch.pow(2)]);
        let pixels = Array::from_slice(&self.processor.patches(view), &shape);
        let positions = positions.of(&places)?.as_dtype(self.dtype)?;
        let hidden = patches.forward_onto(&pixels.as_dtype(self.dtype)?, Some(&positions))?;
        ffi::evaluate([&hidden])?;
        let angles = turning.as_ref().map(|turning| turning.angles(&places));
        Ok(Encoding { hidden, angles, halves_done: 0, outputs: vec![None; exits.len()] })
    }

    /// Computes half a layer, so that other work can go on in between. The last call gives the
    /// features, evaluated: each token's embedding, then what the first layers add to it.
    pub fn advance(&self, encoding: &mut Encoding) -> Result<Option<Array>> {
        let Network { halves, exits, .. } = &self.network;
        let Encoding { hidden, angles, halves_done, outputs } = encoding;
        *hidden = halves[*halves_done](hidden, angles.as_ref())?;
        *halves_done += 1;
        for ((after, exit), output) in exits.iter().zip(outputs.iter_mut()) {
            if after == halves_done {
                *output = Some(exit(hidden)?);
            }
        }
        if *halves_done < halves.len() {
            return ffi::evaluate(outputs.iter().flatten().chain([&*hidden])).map(|()| None);
        }
        let features = ops::concatenate(&outputs.iter().flatten().collect::<Vec<_>>(), 1)?;
        ffi::evaluate([&features])?;
        Ok(Some(features))
    }
}

impl<'a> Plan<'a> {
    /// The first of `prefixes` that the checkpoint uses. Publishers and converters differ.
    fn under(&self, prefixes: &[&str]) -> Weights<'a> {
        let is_used = |prefix: &&&str| {
            let mut names = self.weights.loader.checkpoint.names();
            names.any(|name| name.strip_prefix(**prefix).is_some_and(|it| it.starts_with('.')))
        };
        self.weights.at(prefixes.iter().find(is_used).unwrap_or(&prefixes[0]))
    }

    /// A size under the first of `keys` that the tower's config has.
    fn size<const N: usize>(&self, keys: [&str; N], default: usize) -> Result<usize> {
        Ok(self.config.optional_size(self.config.first_of(keys))?.unwrap_or(default))
    }

    /// How many patches make a token.
    fn merged(&self) -> usize {
        self.processor.merge.pow(2)
    }
}
