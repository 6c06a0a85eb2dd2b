//! What a request means for one model: its defaults filled in, and its sizes worked out.

use exo_types::ModelTask;
use exo_types::generation::{GenerationError, ImagePrompt, ImageSize, PIXELS_PER_TOKEN, Quality};

use super::family::{Family, Guidance, InputSizing};
use super::pipeline::DiffusionConfig;

const MEGAPIXEL: u64 = ImageSize::DEFAULT.pixels();
/// Keeps a fitted picture within the longest side that a request may ask for.
const MAX_INPUT_RATIO: u64 = 16;
/// For an input that is not enlarged.
const MIN_INPUT_SIDE: u32 = 64;

/// A picture's tokens, which go row by row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Grid {
    pub rows: usize,
    pub columns: usize,
}

impl Grid {
    pub fn of(size: ImageSize) -> Self {
        let [rows, columns] = [size.height, size.width].map(|it| (it / PIXELS_PER_TOKEN) as usize);
        Self { rows, columns }
    }

    pub fn tokens(self) -> usize {
        self.rows * self.columns
    }

    pub fn size(self) -> ImageSize {
        let [width, height] = [self.columns, self.rows].map(|it| it as u32 * PIXELS_PER_TOKEN);
        ImageSize { width, height }
    }
}

#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub size: ImageSize,
    pub steps: u32,
    /// One more than the steps. Step `i` adds `(sigmas[i + 1] - sigmas[i]) * velocity`.
    pub sigmas: Vec<f32>,
    /// From 1 to `steps`.
    pub sync_steps: u32,
    /// The steps, from 0, that a preview follows.
    pub preview_steps: Vec<u32>,
    /// For a transformer with `guidance_embeds`.
    pub embedded_guidance: Option<f32>,
    pub cfg: Option<Cfg>,
    pub inputs: Vec<InputPlan>,
}

/// The velocity is `negative + scale * (positive - negative)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Cfg {
    /// More than 1.
    pub scale: f32,
    /// Whether each token of that is then given the length that it has in `positive`.
    pub rescales: bool,
    pub negative_prompt: String,
}

/// How an edit's input is prepared. Resizing is from the original, with Pillow's Lanczos filter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InputPlan {
    pub resized: ImageSize,
    /// The middle of that, with the margins rounded down at the left and top, goes to the VAE.
    pub cropped: ImageSize,
    /// What a vision tower's processor is given.
    pub tower: Option<ImageSize>,
}

/// A prompt as its family's [`super::PromptFormat`] has it, for the text encoder.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct TokenizedPrompt {
    /// With any padding, and with `image_token` once for each of the tower's tokens.
    pub ids: Vec<u32>,
    /// How many of those are attended to.
    pub unpadded: usize,
    /// How many of the first states the transformer is not given.
    pub dropped: usize,
    /// CLIP's; otherwise empty.
    pub pooled_ids: Vec<u32>,
    /// The tokenizer's `<|image_pad|>`, if the prompt has pictures.
    pub image_token: Option<u32>,
}

impl Family {
    pub fn tasks(&self) -> Vec<ModelTask> {
        let generates = self.generates.then_some(ModelTask::TextToImage);
        generates.into_iter().chain(self.edits.map(|_| ModelTask::ImageToImage)).collect()
    }

    /// The checks that need no decoded input. `prompt` has passed its own validation.
    pub fn check(&self, prompt: &ImagePrompt) -> Result<(), GenerationError> {
        let (name, tasks, count) = (self.name, self.tasks(), prompt.images.len());
        if !tasks.contains(&prompt.task()) {
            return Err(tasks[0].refusal(name, prompt.task()));
        }
        if let Some(most) = self.edits.map(|edits| edits.max_inputs).filter(|&most| count > most) {
            let message = format!("there are {count} images; {name} takes at most {most}");
            return Err(GenerationError::invalid("image", message));
        }
        if self.guidance == Guidance::None && prompt.guidance.is_some_and(|scale| scale > 1.0) {
            let message = format!("{name} is distilled, and takes no guidance above 1");
            return Err(GenerationError::invalid("guidance", message));
        }
        if !self.uses_cfg() && negative_prompt(prompt).is_some() {
            let message = format!("{name} takes no negative prompt");
            return Err(GenerationError::invalid("negative_prompt", message));
        }
        if let (Guidance::Cfg { offset, .. }, Some(scale)) = (self.guidance, prompt.guidance)
            && scale + offset <= 1.0
            && negative_prompt(prompt).is_some()
        {
            let message = format!(
                "a negative prompt has no effect at a guidance of {scale}; raise that, or leave the \
                 negative prompt out"
            );
            return Err(GenerationError::invalid("negative_prompt", message));
        }
        Ok(())
    }
}

fn negative_prompt(prompt: &ImagePrompt) -> Option<&str> {
    prompt.negative_prompt.as_deref().filter(|text| !text.trim().is_empty())
}

impl DiffusionConfig {
    /// `inputs` are the sizes of the prompt's images, once upright. It makes [`Family::check`] too.
    pub fn plan(
        &self,
        prompt: &ImagePrompt,
        inputs: &[ImageSize],
    ) -> Result<Plan, GenerationError> {
        assert_eq!(inputs.len(), prompt.images.len(), "each image has a size");
        let family = self.family;
        family.check(prompt)?;
        let (mut planned, mut own_size) = (Vec::new(), None);
        if let Some(edits) = family.edits {
            let area = prompt.size.map_or(MEGAPIXEL, ImageSize::pixels).min(MEGAPIXEL);
            for (index, &input) in inputs.iter().enumerate() {
                planned.push(edits.sizing.plan(input, area).map_err(|fault| {
                    GenerationError::invalid("image", format!("image {index} is {input}: {fault}"))
                })?);
            }
            own_size = match edits.sizing {
                InputSizing::Fitted { .. } => planned.last().map(|input| input.cropped),
                InputSizing::Cropped => planned.first().map(|input| input.cropped),
            };
        }
        let size = prompt.size.or(own_size).unwrap_or(ImageSize::DEFAULT);
        let steps = prompt.num_inference_steps.unwrap_or(match prompt.quality {
            Quality::Low => family.steps[0],
            Quality::Medium => family.steps[1],
            Quality::High => family.steps[2],
        });
        let (embedded_guidance, cfg) = match family.guidance {
            Guidance::None => (None, None),
            Guidance::Embedded { default } => (Some(prompt.guidance.unwrap_or(default)), None),
            Guidance::Cfg { default, offset, rescales, blank } => {
                let scale = prompt.guidance.unwrap_or(default) + offset;
                let negative_prompt = negative_prompt(prompt).unwrap_or(blank).to_owned();
                (None, (scale > 1.0).then_some(Cfg { scale, rescales, negative_prompt }))
            }
        };
        Ok(Plan {
            size,
            steps,
            sigmas: self.scheduler.sigmas(steps, Grid::of(size).tokens()),
            sync_steps: prompt.num_sync_steps.unwrap_or(family.sync_steps).min(steps),
            preview_steps: prompt.preview_steps(steps),
            embedded_guidance,
            cfg,
            inputs: planned,
        })
    }
}

impl InputSizing {
    fn plan(self, input: ImageSize, area: u64) -> Result<InputPlan, String> {
        let (short, long) = (input.width.min(input.height), input.width.max(input.height));
        if short == 0 || u64::from(long) > MAX_INPUT_RATIO * u64::from(short) {
            return Err(format!("one side may be at most {MAX_INPUT_RATIO} times the other"));
        }
        match self {
            Self::Fitted { tower_pixels } => {
                let resized = fitted(input, area);
                let tower = tower_pixels.map(|most| fitted(input, most.min(area)));
                Ok(InputPlan { resized, cropped: resized, tower })
            }
            Self::Cropped if short < MIN_INPUT_SIDE => {
                Err(format!("each side must be at least {MIN_INPUT_SIDE}"))
            }
            Self::Cropped => {
                let scale = (MEGAPIXEL as f64 / input.pixels() as f64).sqrt().min(1.0);
                let scaled = |side: u32| (f64::from(side) * scale) as u32;
                let resized = ImageSize::new(scaled(input.width), scaled(input.height));
                Ok(InputPlan { resized, cropped: Grid::of(resized).size(), tower: None })
            }
        }
    }
}

/// About `area` pixels in the shape of `input`, with sides that 32 divides.
fn fitted(input: ImageSize, area: u64) -> ImageSize {
    let ratio = f64::from(input.width) / f64::from(input.height);
    let width = (area as f64 * ratio).sqrt();
    let rounded = |side: f64| 32 * ((side / 32.0).round_ties_even() as u32).max(1);
    ImageSize::new(rounded(width), rounded(width / ratio))
}
