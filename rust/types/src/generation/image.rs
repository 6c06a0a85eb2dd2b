//! A request for pictures, and the events that answer it.

use std::fmt;
use std::ops::RangeInclusive;
use std::str::FromStr;

use serde::{Deserialize, Deserializer, Serialize, de};

use super::GenerationError;
use super::error::within;
use crate::ModelTask;

/// Of one request. They are made one after another.
pub const MAX_OUTPUT_IMAGES: u32 = 64;
/// As for OpenAI. A model may take fewer.
pub const MAX_INPUT_IMAGES: usize = 16;
/// Of the data URLs together, which must fit one message between nodes.
pub const MAX_INPUT_IMAGE_BYTES: usize = 48 << 20;
/// As for OpenAI. A text encoder reads only the start of so long a prompt.
pub const MAX_IMAGE_PROMPT_CHARS: usize = 32_000;
pub const MAX_STEPS: u32 = 100;
pub const MAX_GUIDANCE: f32 = 20.0;
/// The pixels along one side of a transformer's token.
pub const PIXELS_PER_TOKEN: u32 = 16;
pub const IMAGE_SIDES: RangeInclusive<u32> = 64..=4096;
pub const MAX_IMAGE_PIXELS: u64 = 2048 * 2048;

/// What is unset takes the model's default. Picture `i` has the seed `sampling.seed + i`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ImagePrompt {
    pub prompt: String,
    /// For a model with classifier-free guidance. An empty one counts as none.
    pub negative_prompt: Option<String>,
    /// The pictures to edit, as data URLs.
    pub images: Vec<String>,
    pub n: u32,
    /// Unset, or `auto` in JSON, it follows the input of an edit and is otherwise 1024x1024.
    #[serde(deserialize_with = "size_or_auto")]
    pub size: Option<ImageSize>,
    /// Chooses the number of steps, unless that is given.
    pub quality: Quality,
    pub num_inference_steps: Option<u32>,
    pub guidance: Option<f32>,
    /// How many steps a pipeline takes exactly, before it overlaps patches.
    pub num_sync_steps: Option<u32>,
    /// How many previews of each picture are wanted; see [`Self::preview_steps`].
    pub partial_images: u32,
    pub output_format: ImageFormat,
    /// The quality of a JPEG or WebP, from 0 to 100. A PNG loses nothing at any.
    pub output_compression: Option<u32>,
}

impl Default for ImagePrompt {
    fn default() -> Self {
        Self {
            prompt: String::new(),
            negative_prompt: None,
            images: Vec::new(),
            n: 1,
            size: None,
            quality: Quality::default(),
            num_inference_steps: None,
            guidance: None,
            num_sync_steps: None,
            partial_images: 0,
            output_format: ImageFormat::default(),
            output_compression: None,
        }
    }
}

impl ImagePrompt {
    pub fn new(prompt: impl Into<String>) -> Self {
        Self { prompt: prompt.into(), ..Self::default() }
    }

    pub fn task(&self) -> ModelTask {
        if self.images.is_empty() { ModelTask::TextToImage } else { ModelTask::ImageToImage }
    }

    /// The steps, from 0 and ascending, that a preview follows. The last never has one.
    pub fn preview_steps(&self, steps: u32) -> Vec<u32> {
        let (wanted, last) = (self.partial_images, steps.saturating_sub(1));
        if wanted >= last {
            return (0..last).collect();
        }
        (0..wanted).map(|index| 1 + index * (steps - 2) / wanted).collect()
    }

    pub(super) fn validate(&self) -> Result<(), GenerationError> {
        if self.prompt.trim().is_empty() {
            return Err(GenerationError::invalid("prompt", "the prompt is empty"));
        }
        check_length("prompt", &self.prompt)?;
        check_length("negative_prompt", self.negative_prompt.as_deref().unwrap_or_default())?;
        within("n", Some(self.n), 1..=MAX_OUTPUT_IMAGES)?;
        within("num_inference_steps", self.num_inference_steps, 1..=MAX_STEPS)?;
        within("num_sync_steps", self.num_sync_steps, 1..=MAX_STEPS)?;
        within("partial_images", Some(self.partial_images), 0..=MAX_STEPS)?;
        within("guidance", self.guidance, 0.0..=MAX_GUIDANCE)?;
        within("output_compression", self.output_compression, 0..=100)?;
        if let Some(fault) = self.size.and_then(ImageSize::fault) {
            return Err(GenerationError::invalid("size", fault));
        }
        check_inputs(&self.images).map_err(|fault| GenerationError::invalid("image", fault))
    }
}

fn check_length(field: &str, text: &str) -> Result<(), GenerationError> {
    if text.chars().nth(MAX_IMAGE_PROMPT_CHARS).is_some() {
        let message = format!("{field} has more than {MAX_IMAGE_PROMPT_CHARS} characters");
        return Err(GenerationError::invalid(field, message));
    }
    Ok(())
}

fn check_inputs(images: &[String]) -> Result<(), String> {
    if images.len() > MAX_INPUT_IMAGES {
        return Err(format!("there are {} images; the limit is {MAX_INPUT_IMAGES}", images.len()));
    }
    if images.iter().map(String::len).sum::<usize>() > MAX_INPUT_IMAGE_BYTES {
        let limit = MAX_INPUT_IMAGE_BYTES >> 20;
        return Err(format!("the images take more than {limit} MiB in base64"));
    }
    let is_data = |url: &String| url.get(..5).is_some_and(|it| it.eq_ignore_ascii_case("data:"));
    match images.iter().position(|url| !is_data(url)) {
        Some(index) => Err(format!("image {index} is not a data URL")),
        None => Ok(()),
    }
}

/// In pixels. As text and in JSON it is `WIDTHxHEIGHT`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ImageSize {
    pub width: u32,
    pub height: u32,
}

impl ImageSize {
    pub const DEFAULT: Self = Self::new(1024, 1024);

    pub const fn new(width: u32, height: u32) -> Self {
        Self { width, height }
    }

    pub const fn pixels(self) -> u64 {
        self.width as u64 * self.height as u64
    }

    /// Why no picture is made at this size.
    fn fault(self) -> Option<String> {
        let sides = [self.width, self.height];
        if !sides.iter().all(|side| IMAGE_SIDES.contains(side)) {
            let (low, high) = IMAGE_SIDES.into_inner();
            return Some(format!("size {self} must have sides between {low} and {high}"));
        }
        if self.pixels() > MAX_IMAGE_PIXELS {
            return Some(format!("size {self} has more than {MAX_IMAGE_PIXELS} pixels"));
        }
        let [width, height] = sides.map(|side| side - side % PIXELS_PER_TOKEN);
        let near = Self { width, height };
        (near != self).then(|| {
            format!("size {self} must have sides that {PIXELS_PER_TOKEN} divides, such as {near}")
        })
    }
}

impl fmt::Display for ImageSize {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "{}x{}", self.width, self.height)
    }
}

impl FromStr for ImageSize {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = |(width, height): (&str, &str)| {
            Some(Self::new(width.trim().parse().ok()?, height.trim().parse().ok()?))
        };
        text.split_once(['x', 'X', '×'])
            .and_then(parse)
            .ok_or_else(|| format!("must be auto or WIDTHxHEIGHT, not \"{text:.40}\""))
    }
}

impl From<ImageSize> for String {
    fn from(size: ImageSize) -> Self {
        size.to_string()
    }
}

impl TryFrom<String> for ImageSize {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

fn size_or_auto<'de, D: Deserializer<'de>>(input: D) -> Result<Option<ImageSize>, D::Error> {
    let text = Option::<String>::deserialize(input)?.filter(|text| text != "auto");
    text.map(|text| text.parse().map_err(de::Error::custom)).transpose()
}

/// The aliases are OpenAI's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Quality {
    Low,
    #[default]
    #[serde(alias = "auto", alias = "standard")]
    Medium,
    #[serde(alias = "hd")]
    High,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ImageFormat {
    #[default]
    Png,
    #[serde(alias = "jpg")]
    Jpeg,
    Webp,
}

impl ImageFormat {
    pub const fn media_type(self) -> &'static str {
        match self {
            Self::Png => "image/png",
            Self::Jpeg => "image/jpeg",
            Self::Webp => "image/webp",
        }
    }

    pub const fn extension(self) -> &'static str {
        match self {
            Self::Png => "png",
            Self::Jpeg => "jpg",
            Self::Webp => "webp",
        }
    }
}

/// Sent as a stage begins, and after each step. A picture whose runner is lost begins again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ImageProgress {
    /// Which of the request's pictures.
    pub index: u32,
    pub stage: ImageStage,
    pub steps_done: u32,
    pub steps: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ImageStage {
    /// The prompts, and an edit's inputs.
    Encoding,
    Denoising,
    Decoding,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GeneratedImage {
    /// Which of the request's pictures.
    pub index: u32,
    /// The file's bytes.
    pub base64: String,
    pub format: ImageFormat,
    pub size: ImageSize,
    /// This picture's own.
    pub seed: u64,
    /// All that the picture takes, in a preview too.
    pub steps: u32,
    /// Spent on it so far, encoding and decoding included. The pictures' add up to the request's.
    pub seconds: f64,
}

/// The decoded latents of a picture that is still noisy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ImagePreview {
    /// Its place among this picture's previews.
    pub partial_index: u32,
    pub total_partials: u32,
    pub image: GeneratedImage,
}
