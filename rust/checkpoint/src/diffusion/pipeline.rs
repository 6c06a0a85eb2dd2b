//! A whole image model: its family, its configs and its components' tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use super::component::{Component, Layout, Stored};
use super::costs::Part;
use super::family::{self, Architecture, FAMILIES, Family, InputSizing};
use super::files::{Listing, MODEL_INDEX, PROCESSOR, SCHEDULER, TOKENIZERS};
use super::scheduler::{SchedulerConfig, Shift};
use super::text_encoder::{ClipConfig, T5Config, TextEncoderConfig, TowerConfig};
use super::transformer::TransformerConfig;
use super::vae::VaeConfig;
use super::{names, shapes};
use crate::error::CheckpointError;
use crate::keys::Result;
use crate::tensors::Checkpoint;

/// Components in `model_index.json` that add to the arithmetic. Others only check or prepare.
const EXTRAS: [&str; 3] = ["controlnet", "transformer_2", "text_encoder_3"];

/// What every rank knows.
#[derive(Clone, Debug, PartialEq)]
pub struct DiffusionConfig {
    pub family: &'static Family,
    pub transformer: TransformerConfig,
    pub scheduler: SchedulerConfig,
}

#[derive(Clone, Debug)]
pub struct Pipeline {
    pub config: DiffusionConfig,
    dir: PathBuf,
    /// A fault here is none for a later rank, which may lack their files.
    pub(super) ends: Result<(TextEncoderConfig, VaeConfig)>,
    /// Under diffusers' names, and without the tensors that the family has no use for.
    pub(super) components: BTreeMap<Component, Stored>,
    pub(super) stored_bytes: BTreeMap<Component, u64>,
    pub(super) config_files: BTreeSet<String>,
    pub(super) tokenizer_files: BTreeSet<String>,
}

impl Pipeline {
    /// Reads a folder, which may have only [`Self::files_of_rank`].
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, CheckpointError> {
        let dir = dir.as_ref();
        Self::read(&Listing::of_folder(dir)?, dir).map_err(CheckpointError::unsupported(dir))
    }

    /// Reads a whole model, before or after its download. The error is why it is refused.
    pub fn describe(listing: &Listing) -> Result<Self> {
        let pipeline = Self::read(listing, Path::new(""))?;
        for (component, stored) in &pipeline.components {
            if stored.files.is_empty() {
                return Err(format!("{}/ has no safetensors weights", component.folder()));
            }
            if let Some(file) = stored.files.iter().find(|it| !listing.headers.contains_key(*it)) {
                return Err(format!("{file} is missing"));
            }
        }
        pipeline.ends.as_ref().map_err(String::clone)?;
        let count = if pipeline.components.contains_key(&Component::TextEncoder2) { 2 } else { 1 };
        for folder in &TOKENIZERS[..count] {
            if !listing.has_tokenizer(folder) {
                return Err(format!(
                    "{folder}/ needs tokenizer.json, or vocab.json and merges.txt"
                ));
            }
        }
        Ok(pipeline)
    }

    fn read(listing: &Listing, dir: &Path) -> Result<Self> {
        let index = listing.json(MODEL_INDEX)?;
        let by_class = index.as_ref().map(family_of_class).transpose();
        let by_class = by_class.map_err(within(MODEL_INDEX))?;
        let architecture = match by_class {
            Some(family) => family.architecture,
            None => architecture_of(&listing.stored(Component::Transformer)?)?,
        };
        let mut components = BTreeMap::new();
        for component in Component::ALL {
            if component != Component::TextEncoder2 || architecture == Architecture::Flux1 {
                let mut stored = listing.stored(component)?;
                let layout = stored.layout;
                stored
                    .rename(|name| names::published(name, architecture, component, layout))
                    .and_then(|()| stored.check_formats())
                    .map_err(within(component.folder()))?;
                components.insert(component, stored);
            }
        }
        let name = listing.name.to_lowercase();
        let source = Source { listing, architecture, components: &components, name, index };
        let transformer = source.parse(Component::Transformer, |config| {
            TransformerConfig::parse(config, architecture)
        })?;
        let scheduler = listing.json(SCHEDULER)?;
        let scheduler = scheduler.map(|it| SchedulerConfig::parse(&it, architecture)).transpose();
        let scheduler = scheduler.map_err(within(SCHEDULER))?;
        let family = source.family(by_class, &transformer, scheduler)?;
        let ends = source.ends(family).and_then(|ends| check_widths(&transformer, ends));
        let bytes = |stored: &Stored| stored.tensors.values().map(|it| it.bytes()).sum::<u64>();
        let scheduler = scheduler.unwrap_or(family.scheduler);
        let mut pipeline = Self {
            config: DiffusionConfig { family, transformer, scheduler },
            dir: dir.to_owned(),
            ends,
            stored_bytes: components.iter().map(|(&key, stored)| (key, bytes(stored))).collect(),
            components,
            config_files: listing.config_files(),
            tokenizer_files: listing.tokenizer_files(),
        };
        pipeline.drop_spare_tensors();
        pipeline.check_blocks().map_err(within("transformer"))?;
        Ok(pipeline)
    }

    fn drop_spare_tensors(&mut self) {
        let edits = self.config.family.edits.is_some();
        let text_encoder = self.ends.as_ref().ok().map(|(text_encoder, _)| text_encoder);
        for (component, stored) in &mut self.components {
            stored.tensors.retain(|name, _| match component {
                Component::Transformer => true,
                Component::Vae => {
                    let encodes = name.starts_with("encoder.") || name.starts_with("quant_conv.");
                    let is_idle = name.contains(".time_conv.") || name == "bn.num_batches_tracked";
                    !is_idle && (edits || !encodes)
                }
                _ => text_encoder.is_none_or(|config| !is_spare_for_text(config, name)),
            });
        }
    }

    /// Every tensor has a place, and no part or block lacks one that its fellows have.
    fn check_blocks(&self) -> Result<()> {
        let (config, stored) =
            (&self.config.transformer, &self.components[&Component::Transformer]);
        let mut parts: BTreeMap<Part, BTreeSet<&str>> = BTreeMap::new();
        for name in stored.tensors.keys() {
            let part = config.part_of(name).ok_or_else(|| {
                format!("{} has no use for tensor {name:.200}", self.config.family.name)
            })?;
            let tensors = parts.entry(part).or_default();
            // Blocks may be quantised differently.
            if !name.ends_with(".scales") && !name.ends_with(".biases") {
                tensors.extend(name.splitn(3, '.').nth(2));
            }
        }
        if !stored.is_indexed && !stored.is_whole {
            return Ok(());
        }
        if !parts.contains_key(&Part::Input) || !parts.contains_key(&Part::Output) {
            return Err("it lacks its input or output layers".into());
        }
        let joint = config.num_first_blocks;
        for blocks in [0..joint, joint..config.num_blocks()] {
            let of = |block| parts.get(&Part::Block(block));
            let all: BTreeSet<_> = blocks.clone().filter_map(of).flatten().collect();
            for block in blocks {
                let prefix = config.block(block).1;
                let own = of(block).ok_or_else(|| format!("it has no tensors under {prefix}"))?;
                if let Some(name) = all.iter().find(|name| !own.contains(**name)) {
                    return Err(format!("it has no tensor {prefix}.{name:.200}"));
                }
            }
        }
        Ok(())
    }

    /// Empty for one that was only described.
    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn text_encoder(&self) -> Result<&TextEncoderConfig, CheckpointError> {
        Ok(&self.ends()?.0)
    }

    pub fn vae(&self) -> Result<&VaeConfig, CheckpointError> {
        Ok(&self.ends()?.1)
    }

    fn ends(&self) -> Result<&(TextEncoderConfig, VaeConfig), CheckpointError> {
        self.ends.as_ref().map_err(|reason| CheckpointError::unsupported(&self.dir)(reason.clone()))
    }

    pub fn components(&self) -> impl Iterator<Item = Component> {
        self.components.keys().copied()
    }

    /// Of one of [`Self::components`].
    pub fn layout(&self, component: Component) -> Layout {
        self.components[&component].layout
    }

    /// The tensors that one of [`Self::components`] must read, under diffusers' published names.
    /// A `gamma` has one axis.
    pub fn checkpoint(&self, component: Component) -> Checkpoint {
        self.components[&component].checkpoint(&self.dir, component)
    }
}

fn check_widths(
    transformer: &TransformerConfig,
    (text_encoder, vae): (TextEncoderConfig, VaeConfig),
) -> Result<(TextEncoderConfig, VaeConfig)> {
    let (text, pooled) = text_encoder.widths();
    let widths = [
        ("text states", text, transformer.text_width),
        ("a pooled vector", pooled.unwrap_or(0), transformer.pooled_width.unwrap_or(0)),
        ("latents", 4 * vae.latent_channels, transformer.token_width),
    ];
    match widths.into_iter().find(|(_, given, taken)| given != taken) {
        Some((what, given, taken)) => {
            Err(format!("its transformer takes {what} of width {taken}, and is given {given}"))
        }
        None => Ok((text_encoder, vae)),
    }
}

fn within(place: &str) -> impl Fn(String) -> String {
    move |reason| format!("{place}: {reason}")
}

/// The first family with the pipeline's class.
fn family_of_class(index: &Value) -> Result<&'static Family> {
    let class = index["_class_name"].as_str().unwrap_or_default();
    let family = FAMILIES.into_iter().find(|it| it.pipeline_class == class).ok_or_else(|| {
        let classes: BTreeSet<_> = FAMILIES.iter().map(|it| it.pipeline_class).collect();
        let classes = Vec::from_iter(classes).join(", ");
        format!("pipeline \"{class:.100}\" is not supported; these are: {classes}")
    })?;
    match EXTRAS.iter().find(|key| index[key][1].is_string()) {
        Some(extra) => Err(format!("a {extra} is not supported")),
        None => Ok(family),
    }
}

pub(super) fn architecture_of(transformer: &Stored) -> Result<Architecture> {
    let marks = [
        ("time_text_embed.text_embedder.", Architecture::Flux1),
        ("txt_norm.", Architecture::QwenImage),
        ("noise_refiner.", Architecture::ZImage),
        ("single_stream_modulation.", Architecture::Flux2),
    ];
    let found = marks.into_iter().find(|(prefix, _)| transformer.has_under(prefix));
    found.map(|(_, architecture)| architecture).ok_or_else(|| {
        format!(
            "it has no {MODEL_INDEX}, and transformer/ is not that of FLUX.1, FLUX.2 klein, \
             Qwen-Image or Z-Image"
        )
    })
}

fn is_spare_for_text(config: &TextEncoderConfig, name: &str) -> bool {
    let index_in = |list: &str| name.strip_prefix(list)?.split('.').next()?.parse::<usize>().ok();
    let is_own_spare = match config {
        // mflux copies the first block's position table into every block.
        TextEncoderConfig::ClipAndT5 { .. } => {
            name.starts_with("encoder.embed_tokens.")
                || name.ends_with(".position_ids")
                || name.contains("text_projection.")
                || (name.contains(".relative_attention_bias.")
                    && index_in("encoder.block.") != Some(0))
        }
        TextEncoderConfig::Qwen25Vl { tower, .. } => tower.is_none() && name.starts_with("visual."),
        TextEncoderConfig::Qwen3 { decoder, .. } => {
            name.starts_with("model.norm.")
                || index_in("model.layers.").is_some_and(|layer| layer >= decoder.layers.len())
        }
    };
    is_own_spare || name.starts_with("lm_head.") || name.ends_with(".inv_freq")
}

/// What the configs are read from.
struct Source<'a> {
    listing: &'a Listing,
    architecture: Architecture,
    components: &'a BTreeMap<Component, Stored>,
    /// The model's, in lower case.
    name: String,
    index: Option<Value>,
}

impl Source<'_> {
    fn parse<T>(&self, component: Component, parse: impl Fn(&Value) -> Result<T>) -> Result<T> {
        let (folder, stored) = (component.folder(), &self.components[&component]);
        let file = format!("{folder}/config.json");
        match (self.listing.json(&file)?, stored.layout) {
            (Some(config), _) => parse(&config).map_err(within(&file)),
            (None, Layout::Diffusers) => Err(format!("{file} is missing")),
            (None, Layout::Mflux) => {
                shapes::config(stored, self.architecture, component, &self.name)
                    .and_then(|config| parse(&config))
                    .map_err(within(folder))
            }
        }
    }

    fn ends(&self, family: &Family) -> Result<(TextEncoderConfig, VaeConfig)> {
        let text_encoder = match self.architecture {
            Architecture::Flux1 => TextEncoderConfig::ClipAndT5 {
                clip: self.parse(Component::TextEncoder, ClipConfig::parse)?,
                t5: self.parse(Component::TextEncoder2, T5Config::parse)?,
            },
            Architecture::QwenImage => {
                let sees = family.edits.is_some_and(|edits| {
                    matches!(edits.sizing, InputSizing::Fitted { tower_pixels: Some(_) })
                });
                let processor = self.listing.json(PROCESSOR)?.unwrap_or(json!({}));
                self.parse(Component::TextEncoder, |config| {
                    let tower = sees.then(|| TowerConfig::parse(config, &processor)).transpose()?;
                    TextEncoderConfig::qwen_vl(config, tower)
                })?
            }
            other => self.parse(Component::TextEncoder, |config| {
                TextEncoderConfig::qwen3(config, other == Architecture::Flux2)
            })?,
        };
        let vae =
            self.parse(Component::Vae, |config| VaeConfig::parse(config, self.architecture))?;
        Ok((text_encoder, vae))
    }

    /// Tells apart the families of one architecture: by the files if they can, or else the name.
    fn family(
        &self,
        by_class: Option<&'static Family>,
        transformer: &TransformerConfig,
        scheduler: Option<SchedulerConfig>,
    ) -> Result<&'static Family> {
        let words: Vec<_> = self.name.split(|it: char| !it.is_alphanumeric()).collect();
        let says = |word| words.contains(&word);
        Ok(match self.architecture {
            Architecture::Flux1 => {
                let edits = by_class.map_or(self.name.contains("kontext"), |it| it.edits.is_some());
                match (edits, transformer.guidance_embeds) {
                    (true, true) => &family::FLUX_KONTEXT,
                    (true, false) => return Err("FLUX.1 Kontext needs guidance_embeds".into()),
                    (false, true) => &family::FLUX_DEV,
                    (false, false) => &family::FLUX_SCHNELL,
                }
            }
            Architecture::QwenImage => {
                let has_tower = self.components[&Component::TextEncoder].has_under("visual.");
                let by_files =
                    if has_tower { &family::QWEN_EDIT_PLUS } else { &family::QWEN_IMAGE };
                by_class.unwrap_or(by_files)
            }
            Architecture::ZImage => match scheduler.map(|scheduler| scheduler.shift) {
                _ if self.name.contains("turbo") => &family::Z_IMAGE_TURBO,
                Some(Shift::Fixed(6.0..)) => &family::Z_IMAGE,
                Some(_) => &family::Z_IMAGE_TURBO,
                None if says("base") || words.concat().contains("zimage") => &family::Z_IMAGE,
                None => {
                    return Err("its files do not say which Z-Image it is; put \"turbo\" or \
                                \"base\" in its folder's name"
                        .into());
                }
            },
            Architecture::Flux2 => match &self.index {
                Some(index) if index["is_distilled"] == true => &family::KLEIN,
                Some(_) => &family::KLEIN_BASE,
                None if says("kv") => return Err("FLUX.2 klein KV is not supported".into()),
                None if says("base") => &family::KLEIN_BASE,
                None => &family::KLEIN,
            },
        })
    }
}
