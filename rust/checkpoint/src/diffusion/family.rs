//! What each family of pipelines does that its files do not record.

use super::scheduler::{SchedulerConfig, Shift};

/// Which transformer, text encoders and VAE a pipeline has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Architecture {
    Flux1,
    QwenImage,
    ZImage,
    Flux2,
}

#[derive(Debug, PartialEq)]
pub struct Family {
    pub name: &'static str,
    /// `_class_name` in `model_index.json`.
    pub pipeline_class: &'static str,
    pub architecture: Architecture,
    /// Whether it makes a picture from text alone.
    pub generates: bool,
    pub edits: Option<Edits>,
    /// For low, medium and high quality.
    pub steps: [u32; 3],
    pub sync_steps: u32,
    pub guidance: Guidance,
    pub prompt: PromptFormat,
    /// The publisher's, for a folder that has no `scheduler_config.json`.
    pub scheduler: SchedulerConfig,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Guidance {
    /// Distilled away.
    None,
    /// An input of the transformer.
    Embedded { default: f32 },
    /// A second prediction, for the negative prompt.
    Cfg {
        default: f32,
        /// Added to the guidance to give [`super::Cfg::scale`].
        offset: f32,
        rescales: bool,
        /// Stands in for a missing negative prompt.
        blank: &'static str,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Edits {
    pub max_inputs: usize,
    pub sizing: InputSizing,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum InputSizing {
    /// Each is resized to about a megapixel, or to the output's area if that is less. An unset
    /// output size is the last one's. A vision tower sees it at no more than `tower_pixels`.
    Fitted { tower_pixels: Option<u64> },
    /// Each is shrunk to a megapixel if it is larger, and cropped to whole tokens. An unset output
    /// size is the first one's.
    Cropped,
}

/// How a prompt becomes tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PromptFormat {
    /// CLIP's 77, and T5's cut and padded to `tokens`. No padding is masked.
    ClipAndT5 { tokens: usize },
    /// Qwen's turns, written out: `system`, the prompt as the user's, and the assistant's opening.
    Instructed {
        system: &'static str,
        pictures: Option<PictureLabels>,
        /// The tokens before the user's text, whose states are dropped.
        dropped: usize,
        /// Of those that stay. Unset, a prompt is never cut.
        max_tokens: Option<usize>,
    },
    /// The tokenizer's chat template, on one message from the user, cut to `max_tokens`.
    Chat {
        enable_thinking: bool,
        max_tokens: usize,
        /// On the right, to `max_tokens`. Padding is masked as a key, and its states are kept.
        is_padded: bool,
    },
}

/// What comes before each `<|vision_start|><|image_pad|><|vision_end|>`, ahead of the prompt.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PictureLabels {
    None,
    /// `Picture 1: ` and so on.
    Numbered,
}

impl PromptFormat {
    /// The most that reach the transformer; where there is no limit, as many as a long prompt has.
    pub fn typical_tokens(self) -> usize {
        match self {
            Self::ClipAndT5 { tokens } | Self::Chat { max_tokens: tokens, .. } => tokens,
            Self::Instructed { max_tokens, .. } => max_tokens.unwrap_or(1024),
        }
    }
}

impl Family {
    pub fn uses_cfg(&self) -> bool {
        matches!(self.guidance, Guidance::Cfg { .. })
    }
}

const fn fixed_shift(shift: f64) -> SchedulerConfig {
    SchedulerConfig { shift: Shift::Fixed(shift), terminal: None }
}

pub(super) const FLUX_SCHNELL: Family = Family {
    name: "FLUX.1 schnell",
    steps: [1, 2, 4],
    sync_steps: 1,
    guidance: Guidance::None,
    prompt: PromptFormat::ClipAndT5 { tokens: 256 },
    scheduler: fixed_shift(1.0),
    ..FLUX_DEV
};

/// Krea too.
pub(super) const FLUX_DEV: Family = Family {
    name: "FLUX.1 dev",
    pipeline_class: "FluxPipeline",
    architecture: Architecture::Flux1,
    generates: true,
    edits: None,
    steps: [10, 25, 50],
    sync_steps: 4,
    guidance: Guidance::Embedded { default: 4.0 },
    prompt: PromptFormat::ClipAndT5 { tokens: 512 },
    scheduler: SchedulerConfig {
        shift: Shift::ByTokens { tokens: [256, 4096], mu: [0.5, 1.15] },
        terminal: None,
    },
};

pub(super) const FLUX_KONTEXT: Family = Family {
    name: "FLUX.1 Kontext",
    pipeline_class: "FluxKontextPipeline",
    generates: false,
    edits: Some(Edits { max_inputs: 1, sizing: InputSizing::Fitted { tower_pixels: None } }),
    ..FLUX_DEV
};

pub(super) const QWEN_IMAGE: Family = Family {
    name: "Qwen-Image",
    pipeline_class: "QwenImagePipeline",
    architecture: Architecture::QwenImage,
    generates: true,
    edits: None,
    steps: [10, 25, 50],
    sync_steps: 7,
    guidance: Guidance::Cfg { default: 3.5, offset: 0.0, rescales: true, blank: " " },
    prompt: PromptFormat::Instructed {
        system: "Describe the image by detailing the color, shape, size, texture, quantity, text, \
                 spatial relationships of the objects and background:",
        pictures: None,
        dropped: 34,
        max_tokens: Some(1024),
    },
    scheduler: SchedulerConfig {
        shift: Shift::ByTokens { tokens: [256, 8192], mu: [0.5, 0.9] },
        terminal: Some(0.02),
    },
};

const fn qwen_edit_prompt(labels: PictureLabels) -> PromptFormat {
    PromptFormat::Instructed {
        system: "Describe the key features of the input image (color, shape, size, texture, \
                 objects, background), then explain how the user's text instruction should alter \
                 or modify the image. Generate a new image that meets the user's requirements \
                 while maintaining consistency with the original input where appropriate.",
        pictures: Some(labels),
        dropped: 64,
        max_tokens: None,
    }
}

const QWEN_EDIT: Family = Family {
    name: "Qwen-Image-Edit",
    pipeline_class: "QwenImageEditPipeline",
    edits: Some(Edits {
        max_inputs: 1,
        sizing: InputSizing::Fitted { tower_pixels: Some(1024 * 1024) },
    }),
    prompt: qwen_edit_prompt(PictureLabels::None),
    ..QWEN_EDIT_PLUS
};

/// 2509 and 2511.
pub(super) const QWEN_EDIT_PLUS: Family = Family {
    name: "Qwen-Image-Edit Plus",
    pipeline_class: "QwenImageEditPlusPipeline",
    generates: false,
    edits: Some(Edits {
        max_inputs: 4,
        sizing: InputSizing::Fitted { tower_pixels: Some(384 * 384) },
    }),
    prompt: qwen_edit_prompt(PictureLabels::Numbered),
    ..QWEN_IMAGE
};

pub(super) const Z_IMAGE_TURBO: Family = Family {
    name: "Z-Image Turbo",
    pipeline_class: "ZImagePipeline",
    architecture: Architecture::ZImage,
    generates: true,
    edits: None,
    steps: [4, 8, 12],
    sync_steps: 2,
    guidance: Guidance::None,
    prompt: PromptFormat::Chat { enable_thinking: true, max_tokens: 512, is_padded: false },
    scheduler: fixed_shift(3.0),
};

pub(super) const Z_IMAGE: Family = Family {
    name: "Z-Image",
    steps: [10, 25, 50],
    sync_steps: 4,
    guidance: Guidance::Cfg { default: 4.0, offset: 1.0, rescales: false, blank: "" },
    scheduler: fixed_shift(6.0),
    ..Z_IMAGE_TURBO
};

pub(super) const KLEIN: Family = Family {
    name: "FLUX.2 klein",
    pipeline_class: "Flux2KleinPipeline",
    architecture: Architecture::Flux2,
    generates: true,
    edits: Some(Edits { max_inputs: 4, sizing: InputSizing::Cropped }),
    steps: [2, 4, 8],
    sync_steps: 2,
    guidance: Guidance::None,
    prompt: PromptFormat::Chat { enable_thinking: false, max_tokens: 512, is_padded: true },
    scheduler: SchedulerConfig { shift: Shift::ByTokensAndSteps, terminal: None },
};

pub(super) const KLEIN_BASE: Family = Family {
    name: "FLUX.2 klein base",
    steps: [10, 25, 50],
    sync_steps: 4,
    guidance: Guidance::Cfg { default: 4.0, offset: 0.0, rescales: false, blank: "" },
    ..KLEIN
};

pub const FAMILIES: [&Family; 10] = [
    &FLUX_DEV,
    &FLUX_SCHNELL,
    &FLUX_KONTEXT,
    &QWEN_IMAGE,
    &QWEN_EDIT,
    &QWEN_EDIT_PLUS,
    &Z_IMAGE_TURBO,
    &Z_IMAGE,
    &KLEIN,
    &KLEIN_BASE,
];
