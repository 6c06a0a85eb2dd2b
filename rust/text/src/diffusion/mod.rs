//! An image model's prompt as the tokens that diffusers would give its text encoders.
//!
//! As there, a special token's spelling in a prompt is that token, and a long prompt is cut. The
//! exception is an edit's `<|image_pad|>`, on which diffusers fails: here it is ordinary text.

mod clip_and_t5;
mod instructed;
mod templated;

use std::path::Path;

use exo_checkpoint::diffusion::{Grid, PromptFormat, TokenizedPrompt};
use exo_types::generation::GenerationError;
use tokenizers::Tokenizer;

use self::clip_and_t5::ClipAndT5;
use self::instructed::Instructed;
use self::templated::Templated;
use crate::encoder::untokenizable;
use crate::files::{ModelFiles, TextError};
use crate::tokenizer;

pub struct PromptTokenizer(Format);

enum Format {
    ClipAndT5(Box<ClipAndT5>),
    Instructed(Box<Instructed>),
    Templated(Box<Templated>),
}

impl PromptTokenizer {
    /// `folder` is the pipeline's. A chat template needs [`crate::set_sandbox_command`].
    pub fn load(folder: &Path, format: PromptFormat) -> Result<Self, TextError> {
        let first = Folder::read(&folder.join("tokenizer"))?;
        Ok(Self(match format {
            PromptFormat::ClipAndT5 { tokens } => {
                let second = Folder::read(&folder.join("tokenizer_2"))?;
                Format::ClipAndT5(ClipAndT5::new(first, second, tokens)?.into())
            }
            PromptFormat::Instructed { system, pictures, dropped, max_tokens } => {
                let instructed = Instructed::new(first, system, pictures, dropped, max_tokens)?;
                Format::Instructed(instructed.into())
            }
            PromptFormat::Chat { enable_thinking, max_tokens, is_padded } => {
                let templated = Templated::new(first, enable_thinking, max_tokens, is_padded)?;
                Format::Templated(templated.into())
            }
        }))
    }

    /// `pictures` are the grids of the vision tower's tokens, one for each of an edit's inputs.
    /// A family without a tower ignores them. `prompt` may be empty.
    pub fn tokenize(
        &self,
        prompt: &str,
        pictures: &[Grid],
    ) -> Result<TokenizedPrompt, GenerationError> {
        match &self.0 {
            Format::ClipAndT5(format) => format.tokenize(prompt),
            Format::Instructed(format) => format.tokenize(prompt, pictures),
            Format::Templated(format) => format.tokenize(prompt),
        }
    }
}

/// One tokenizer's subfolder.
struct Folder {
    files: ModelFiles,
    tokenizer: Tokenizer,
}

impl Folder {
    fn read(dir: &Path) -> Result<Self, TextError> {
        let files = ModelFiles::read(dir)?;
        let (tokenizer, ()) = tokenizer::load(&files, |_| Ok(()))?;
        Ok(Self { files, tokenizer })
    }

    fn id(&self, token: &str) -> Result<u32, TextError> {
        let missing = || TextError::new(&self.files.dir, format!("it has no token {token:.100}"));
        self.tokenizer.token_to_id(token).ok_or_else(missing)
    }

    /// Of the token that the config calls `key`, or else of the `usual` one.
    fn special_id(&self, key: &str, usual: &str) -> Result<u32, TextError> {
        self.id(self.files.special_token(key).unwrap_or(usual))
    }
}

/// With nothing around them.
fn ids(tokenizer: &Tokenizer, text: &str) -> Result<Vec<u32>, GenerationError> {
    Ok(tokenizer.encode_fast(text, false).map_err(untokenizable)?.get_ids().to_vec())
}
