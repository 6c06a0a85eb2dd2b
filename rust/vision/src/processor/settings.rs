//! Reads a processor from a model's folder. Defaults are the publisher's, since conversions
//! often leave the processor's files out.

use std::io::{ErrorKind, Read};
use std::path::Path;

use serde_json::Value;

use super::sizing::Sizing;
use super::{Family, Processor};
use crate::resize::{Filter, Pixels};

/// A tower's time grows with the square of a view's patches, so larger limits are lowered to this.
const MOST_PATCHES: usize = 1 << 14;
/// The longest span that a sliding cache takes in one step.
const MOST_INDIVISIBLE_TOKENS: usize = 2048;
const MOST_TILED_PIXELS: usize = 4096;
const MAX_FILE_BYTES: u64 = 1 << 20;

impl Family {
    /// `None` for a model that has no tower of a known family. `config` is its `config.json`.
    pub fn of(config: &Value) -> Option<Self> {
        match config["outer_model_type"].as_str().or(config["model_type"].as_str())? {
            // Kimi's tower may be described by a repository of its own.
            "kimi_k25" => Some(Self::Kimi),
            _ if !config["vision_config"].is_object() => None,
            "gemma4" => Some(Self::Gemma4),
            "idefics3" => Some(Self::Idefics3),
            "qwen3_vl" | "qwen3_vl_moe" | "qwen3_5" | "qwen3_5_moe" => Some(Self::Qwen),
            _ => None,
        }
    }
}

impl Processor {
    /// `None` where [`Family::of`] is.
    pub fn read(folder: &Path, config: &Value) -> Result<Option<Self>, String> {
        let Some(family) = Family::of(config) else { return Ok(None) };
        let mut settings = read_json(folder, "processor_config.json")?["image_processor"].clone();
        if settings.is_null() {
            settings = read_json(folder, "preprocessor_config.json")?;
        }
        Self::new(family, config, settings.get("media_proc_cfg").unwrap_or(&settings)).map(Some)
    }

    /// `settings` are those of the model's `preprocessor_config.json`.
    pub fn new(family: Family, config: &Value, settings: &Value) -> Result<Self, String> {
        let tower = &config["vision_config"];
        let patch = first(&[&tower["patch_size"], &settings["patch_size"]]);
        let default_patch = if family == Family::Kimi { 14 } else { 16 };
        let patch = size("patch_size", patch, default_patch, 64)?;
        let (merge, default) = match family {
            Family::Gemma4 => (&tower["pooling_kernel_size"], 3),
            Family::Idefics3 => (&config["scale_factor"], 2),
            Family::Kimi => (first(&[&tower["merge_kernel_size"][0], &settings["merge_size"]]), 2),
            Family::Qwen => (&tower["spatial_merge_size"], 2),
        };
        let merge = size("the side of a token in patches", merge, default, 8)?;
        let names = ["image_token_id", "media_placeholder_token_id", "image_token_index"];
        let placeholder = token(names[0], first(&names.map(|name| &config[name])))?;
        let is_gemma = family == Family::Gemma4;
        let text = &config["text_config"];
        let mut filler = placeholder;
        let mut brackets = None;
        if is_gemma {
            // Gemma looks its per-layer inputs up by this token.
            filler = token("pad_token_id", &text["pad_token_id"]).unwrap_or(0);
            let open = token("boi_token_id", &config["boi_token_id"])?;
            let close = token("eoi_token_id", &config["eoi_token_id"])?;
            brackets = Some([open, close]);
        }
        Ok(Self {
            family,
            patch,
            merge,
            placeholder,
            filler,
            indivisible: is_gemma && text["use_bidirectional_attention"] == "vision",
            brackets,
            sizing: sizing(family, tower, settings, patch, merge)?,
            filter: filter(family, settings)?,
            resize: Pixels::resized,
            levels: levels(is_gemma, settings),
        })
    }

    /// For a tower in an image model, whose tokenizer places the tokens. A view has from `least` to
    /// `most` pixels.
    pub fn qwen(
        patch: usize,
        merge: usize,
        [least, most]: [usize; 2],
        [mean, spread]: [[f32; 3]; 2],
    ) -> Self {
        let most = most.min(MOST_PATCHES * patch * patch);
        Self {
            family: Family::Qwen,
            patch,
            merge,
            placeholder: 0,
            filler: 0,
            indivisible: false,
            brackets: None,
            sizing: Sizing::Area { least: least.min(most), most },
            filter: Filter::Bicubic,
            resize: Pixels::resized_in_cheaper_order,
            levels: [0, 1, 2].map(|it| (1.0 / (255.0 * spread[it]), -mean[it] / spread[it])),
        }
    }
}

fn token(name: &str, value: &Value) -> Result<u32, String> {
    let id = value.as_u64().and_then(|id| u32::try_from(id).ok());
    id.ok_or_else(|| format!("config.json gives no {name}"))
}

/// The numbers are Pillow's.
fn filter(family: Family, settings: &Value) -> Result<Filter, String> {
    match settings["resample"].as_u64() {
        None if family == Family::Idefics3 => Ok(Filter::Lanczos),
        Some(1) => Ok(Filter::Lanczos),
        Some(2) => Ok(Filter::Bilinear),
        None | Some(3) => Ok(Filter::Bicubic),
        Some(other) => Err(format!("resample {other} is not supported")),
    }
}

fn sizing(
    family: Family,
    tower: &Value,
    settings: &Value,
    patch: usize,
    merge: usize,
) -> Result<Sizing, String> {
    let setting = |name: &str, other: &Value, default| {
        size(name, first(&[&settings[name], other]), default, u32::MAX as usize)
    };
    let edges = &settings["size"];
    Ok(match family {
        Family::Gemma4 => {
            let tokens = &settings["max_soft_tokens"];
            Sizing::Budget {
                tokens: size("max_soft_tokens", tokens, 280, MOST_INDIVISIBLE_TOKENS)?,
            }
        }
        Family::Idefics3 => {
            let tile = size("image_size", &tower["image_size"], 224, 128 * patch)?;
            let wanted = settings["max_image_size"]["longest_edge"].as_u64();
            if !tile.is_multiple_of(patch * merge) || wanted.is_some_and(|it| it != tile as u64) {
                return Err(format!("its processor's tiles do not fit an image_size of {tile}"));
            }
            let longest = setting("longest_edge", &edges["longest_edge"], 4 * tile)?;
            Sizing::Tiles {
                longest: (settings["do_resize"] != false).then_some(longest.min(MOST_TILED_PIXELS)),
                tile,
                splits: settings["do_image_splitting"] != false,
            }
        }
        Family::Kimi => Sizing::Bounded {
            patches: setting("in_patch_limit", &settings["max_patches"], MOST_PATCHES)?
                .min(MOST_PATCHES),
            side: setting("patch_limit_on_one_side", &edges["max_height"], 512)?,
        },
        Family::Qwen => {
            let limit = MOST_PATCHES * patch * patch;
            let most = setting("max_pixels", &edges["longest_edge"], limit)?.min(limit);
            let least = setting("min_pixels", &edges["shortest_edge"], 1 << 16)?.min(most);
            Sizing::Area { least, most }
        }
    })
}

/// Gemma's tower stretches its input from between 0 and 1 to between -1 and 1, which is done here.
fn levels(is_gemma: bool, settings: &Value) -> [(f32, f32); 3] {
    let unit = settings["rescale_factor"].as_f64().unwrap_or(1.0 / 255.0);
    let unit = if settings["do_rescale"] == false { 1.0 } else { unit };
    let normalises = settings["do_normalize"].as_bool().unwrap_or(!is_gemma);
    [0, 1, 2].map(|channel| {
        let value = |name: &str| first(&[&settings[name][channel], &settings[name]]).as_f64();
        let [mean, spread] = if normalises {
            ["image_mean", "image_std"].map(|name| value(name).unwrap_or(0.5))
        } else {
            [0.0, 1.0]
        };
        let (stretch, shift) = if is_gemma { (2.0, -1.0) } else { (1.0, 0.0) };
        ((stretch * unit / spread) as f32, (shift - stretch * mean / spread) as f32)
    })
}

fn first<'a>(values: &[&'a Value]) -> &'a Value {
    values.iter().find(|value| !value.is_null()).unwrap_or(&values[0])
}

fn size(name: &str, value: &Value, default: usize, most: usize) -> Result<usize, String> {
    let found = if value.is_null() { Some(default) } else { value.as_u64().map(|it| it as usize) };
    let found = found.filter(|found| (1..=most).contains(found));
    found.ok_or_else(|| format!("{name} must be between 1 and {most}, not {value}"))
}

/// Null if there is no such file.
fn read_json(folder: &Path, name: &str) -> Result<Value, String> {
    let mut text = String::new();
    let file = std::fs::File::open(folder.join(name));
    match file.and_then(|file| file.take(MAX_FILE_BYTES).read_to_string(&mut text)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Value::Null),
        Err(error) => Err(format!("{name} cannot be read: {error}")),
        Ok(_) => serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .map_err(|error| format!("{name} is broken: {error}")),
    }
}
