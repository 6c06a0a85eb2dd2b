//! Turns a request into a job: its plan, its tokens, and an edit's inputs at their sizes.

use std::collections::VecDeque;
use std::sync::Arc;

use exo_checkpoint::diffusion::TextEncoderConfig;
use exo_checkpoint::diffusion::{DiffusionConfig, Grid, InputPlan, Pipeline, Plan};
use exo_models::diffusion::{TowerProcessor, TowerView};
use exo_text::diffusion::PromptTokenizer;
use exo_types::generation::{
    GenerationError, ImageFormat, ImageSize, MAX_INPUT_IMAGE_BYTES, Prompt,
};
use exo_types::runner::RequestId;
use exo_vision::{Fit, Picture, Pixels, Size};

use super::courier::Reply;
use crate::error::Result;
use crate::executor::diffusion::Prompts;
use crate::protocol::diffusion::Extent;
use crate::service::{Preprocessor, Request};
use crate::trace::Recording;

pub(crate) struct Job {
    pub(super) id: RequestId,
    pub(super) plan: Plan,
    pub(super) extent: Extent,
    /// Until they are encoded.
    pub(super) prompts: Prompts,
    /// Of the first picture.
    pub(super) seed: u64,
    pub(super) num_pictures: u32,
    /// The indices of the pictures that the client lacks.
    pub(super) remaining: VecDeque<u32>,
    pub(super) format: ImageFormat,
    pub(super) compression: Option<u32>,
    pub(super) reply: Arc<Reply>,
    pub(super) recording: Option<Recording>,
}

impl Job {
    pub(super) fn prompt_tokens(&self) -> u32 {
        self.extent.text_tokens[0] as u32
    }

    /// About what it holds while it waits.
    pub(super) fn input_bytes(&self) -> usize {
        self.prompts.inputs.iter().map(|input| input.values.len()).sum()
    }
}

pub(crate) struct ImagePreprocessor {
    config: DiffusionConfig,
    tokenizer: PromptTokenizer,
    tower: Option<TowerProcessor>,
}

impl ImagePreprocessor {
    pub(super) fn load(pipeline: &Pipeline) -> Result<Self> {
        let config = pipeline.config.clone();
        let tokenizer = PromptTokenizer::load(pipeline.dir(), config.family.prompt)?;
        let tower = match pipeline.text_encoder().map_err(exo_models::Error::from)? {
            TextEncoderConfig::Qwen25Vl { tower, .. } => tower.as_ref().map(TowerProcessor::new),
            _ => None,
        };
        Ok(Self { config, tokenizer, tower })
    }

    /// For the VAE, and for any tower.
    fn resize(
        &self,
        picture: &Picture,
        plan: &InputPlan,
    ) -> Result<(Pixels, Option<TowerView>), String> {
        let size =
            |size: ImageSize| Size { width: size.width as usize, height: size.height as usize };
        let fit = |resized, cropped| Fit { resized: size(resized), cropped: size(cropped) };
        let mut fits = vec![fit(plan.resized, plan.cropped)];
        fits.extend(plan.tower.map(|whole| fit(whole, whole)));
        let mut fitted = picture.fitted(&fits)?;
        let pixels = fitted.remove(0);
        let view = self.tower.as_ref().zip(fitted.pop()).map(|(tower, pixels)| tower.view(pixels));
        Ok((pixels, view.transpose()?))
    }
}

impl Preprocessor for ImagePreprocessor {
    type Command = Box<Job>;

    fn context_length(&self) -> usize {
        self.config.family.prompt.typical_tokens()
    }

    fn prepare(&self, request: Request<'_>) -> Result<Box<Job>, GenerationError> {
        let Request { id, body, sink, recording, .. } = request;
        let Prompt::Image(prompt) = &body.prompt else {
            return Err(body.prompt.not_for("this", self.config.family.tasks()[0]));
        };
        self.config.family.check(prompt)?;
        let mut pictures = Vec::new();
        for (index, url) in prompt.images.iter().enumerate() {
            let picture = Picture::from_url_within(url, MAX_INPUT_IMAGE_BYTES);
            pictures.push(picture.map_err(bad_image(index))?);
        }
        let size_of = |it: &Picture| ImageSize::new(it.size.width as u32, it.size.height as u32);
        let plan = self.config.plan(prompt, &pictures.iter().map(size_of).collect::<Vec<_>>())?;

        let mut prompts = Prompts::default();
        for (index, (picture, input)) in pictures.iter().zip(&plan.inputs).enumerate() {
            let (pixels, view) = self.resize(picture, input).map_err(bad_image(index))?;
            prompts.inputs.push(pixels);
            prompts.views.extend(view);
        }
        let grids: Vec<_> = prompts.views.iter().map(|view| view.grid).collect();
        let negative = plan.cfg.as_ref().map(|cfg| &cfg.negative_prompt);
        for text in [&prompt.prompt].into_iter().chain(negative) {
            prompts.texts.push(self.tokenizer.tokenize(text, &grids)?);
        }
        let text_tokens = prompts.texts.iter().map(|text| text.ids.len() - text.dropped).collect();
        Ok(Box::new(Job {
            id,
            extent: extent_of(&plan, text_tokens),
            plan,
            prompts,
            // Short enough to type, and exact in any client's JSON.
            seed: body.sampling.seed.unwrap_or_else(|| rand::random::<u32>().into()),
            num_pictures: prompt.n,
            remaining: (0..prompt.n).filter(|index| !body.resume.contains(index)).collect(),
            format: prompt.output_format,
            compression: prompt.output_compression,
            reply: Reply::new(sink),
            recording,
        }))
    }
}

pub(super) fn extent_of(plan: &Plan, text_tokens: Vec<usize>) -> Extent {
    let grid = |size| [Grid::of(size).rows, Grid::of(size).columns];
    let input_grids = plan.inputs.iter().map(|input| grid(input.cropped)).collect();
    Extent { text_tokens, grid: grid(plan.size), input_grids }
}

fn bad_image(index: usize) -> impl Fn(String) -> GenerationError {
    move |fault| GenerationError::invalid("image", format!("image {index} {fault}"))
}
