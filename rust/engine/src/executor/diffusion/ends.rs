//! What only rank 0 runs, before and after the transformer: the text encoders and the VAE.

use exo_checkpoint::diffusion::{Pipeline, TokenizedPrompt, TransformerConfig};
use exo_models::Backend;
use exo_models::diffusion::{
    Conditioning, Grid, TextEncoder, TextEncoding, TowerView, Vae, VaeDecoding, VaeEncoding,
};
use exo_vision::Pixels;
use mlx_rs::Array;

use super::arrays::{Arrays, matrix};
use crate::error::Result;

pub(crate) struct Ends {
    text_encoder: TextEncoder,
    vae: Vae,
    token_width: usize,
}

/// What a request gives the encoders.
#[derive(Default)]
pub(crate) struct Prompts {
    /// The prompt, and with CFG the negative one.
    pub(crate) texts: Vec<TokenizedPrompt>,
    /// An edit's inputs, for the VAE.
    pub(crate) inputs: Vec<Pixels>,
    /// The same, for a vision tower if there is one.
    pub(crate) views: Vec<TowerView>,
}

/// The texts are encoded first, and then the inputs.
pub(crate) struct Encoding {
    prompts: Prompts,
    conditionings: Vec<Conditioning>,
    input_latents: Vec<Array>,
    text: Option<TextEncoding>,
    input: Option<VaeEncoding>,
}

impl Encoding {
    pub(crate) fn new(prompts: Prompts) -> Self {
        let (conditionings, input_latents) = (Vec::new(), Vec::new());
        Self { prompts, conditionings, input_latents, text: None, input: None }
    }
}

pub(crate) struct Decoding(VaeDecoding);

impl Ends {
    pub(crate) fn load(pipeline: &Pipeline, backend: &Backend) -> Result<Self> {
        Ok(Self {
            text_encoder: TextEncoder::load(pipeline, backend)?,
            vae: Vae::load(pipeline, backend)?,
            token_width: pipeline.config.transformer.token_width,
        })
    }

    pub(crate) fn weight_bytes(&self) -> u64 {
        self.text_encoder.weight_bytes + self.vae.weight_bytes()
    }

    /// Does one piece. The last gives each prompt's conditions, which are its text's states, any
    /// pooled vector, and the inputs' latents.
    pub(crate) fn encode(&self, encoding: &mut Encoding) -> Result<Option<Vec<Arrays>>> {
        let Encoding { prompts, conditionings, input_latents, text, input } = encoding;
        if let Some(prompt) = prompts.texts.get(conditionings.len()) {
            let start = || self.text_encoder.start(prompt, &prompts.views);
            let mut begun = text.take().map_or_else(start, Ok)?;
            match self.text_encoder.advance(&mut begun)? {
                None => *text = Some(begun),
                Some(conditioning) => {
                    conditionings.push(conditioning);
                    let next = prompts.texts.get(conditionings.len());
                    let start = |next| self.text_encoder.start_another(next, &begun);
                    *text = next.map(start).transpose()?;
                }
            }
            return Ok(None);
        }
        if let Some(pixels) = prompts.inputs.get(input_latents.len()) {
            let mut begun = input.take().map_or_else(|| self.vae.start_encoding(pixels), Ok)?;
            match self.vae.advance_encoding(&mut begun)? {
                None => *input = Some(begun),
                Some(latents) => input_latents.push(latents),
            }
            return Ok(None);
        }
        let conditions = |Conditioning { text, pooled }| {
            Arrays([text].into_iter().chain(pooled).chain(input_latents.iter().cloned()).collect())
        };
        Ok(Some(conditionings.drain(..).map(conditions).collect()))
    }

    pub(crate) fn start_decoding(&self, latents: &[f32], grid: Grid) -> Result<Decoding> {
        Ok(Decoding(self.vae.start_decoding(&matrix(latents, self.token_width), grid)?))
    }

    /// Does one piece. The last gives the picture.
    pub(crate) fn decode(&self, decoding: &mut Decoding) -> Result<Option<Pixels>> {
        Ok(self.vae.advance_decoding(&mut decoding.0)?)
    }
}

/// Zeros in the shape of a prompt's conditions.
pub(crate) fn blank_conditions(config: &TransformerConfig, text_tokens: usize) -> Arrays {
    let zeros = |rows: usize, width: usize| matrix(&vec![0.0; rows * width], width);
    let pooled = config.pooled_width.map(|width| zeros(1, width));
    Arrays([zeros(text_tokens, config.text_width)].into_iter().chain(pooled).collect())
}
