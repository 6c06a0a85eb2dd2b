//! Qwen-Image's prompt: a fixed instruction, any pictures, and the user's text.

use exo_checkpoint::diffusion::{Grid, PictureLabels, TokenizedPrompt};
use exo_types::generation::GenerationError;
use tokenizers::Tokenizer;

use super::{Folder, ids};
use crate::encoder::too_long;
use crate::files::TextError;

const IMAGE_PAD: &str = "<|image_pad|>";
/// Qwen's words part here anyway, so the two halves have the tokens of ordinary text.
const IMAGE_PAD_CUT: usize = "<|image".len();
const CLOSING: &str = "<|im_end|>\n<|im_start|>assistant\n";
/// Of a prompt that is never cut, pictures included. Time and memory grow with its square, and
/// diffusers has no positions for more.
const MAX_UNCUT_TOKENS: usize = 4096;

pub(super) struct Instructed {
    tokenizer: Tokenizer,
    /// All that comes before the user's text, which is `dropped` tokens.
    opening: String,
    dropped: usize,
    max_tokens: Option<usize>,
    /// With the id of [`IMAGE_PAD`].
    pictures: Option<(PictureLabels, u32)>,
}

impl Instructed {
    pub(super) fn new(
        folder: Folder,
        system: &str,
        labels: Option<PictureLabels>,
        dropped: usize,
        max_tokens: Option<usize>,
    ) -> Result<Self, TextError> {
        let opening = format!("<|im_start|>system\n{system}<|im_end|>\n<|im_start|>user\n");
        let mut known = vec![("its instruction", &opening[..], dropped)];
        if labels.is_some() {
            let marks = ["<|vision_start|>", IMAGE_PAD, "<|vision_end|>"];
            known.extend(marks.map(|mark| (mark, mark, 1)));
        }
        for (name, text, expected) in known {
            let fault = |reason| TextError::new(&folder.files.dir, reason);
            let found = ids(&folder.tokenizer, text).map_err(|error| fault(error.message))?.len();
            if found != expected {
                return Err(fault(format!(
                    "it is not Qwen-Image's tokenizer: {name} takes {found} tokens, not {expected}"
                )));
            }
        }
        let pictures = match labels {
            Some(labels) => Some((labels, folder.id(IMAGE_PAD)?)),
            None => None,
        };
        Ok(Self { tokenizer: folder.tokenizer, opening, dropped, max_tokens, pictures })
    }

    pub(super) fn tokenize(
        &self,
        prompt: &str,
        grids: &[Grid],
    ) -> Result<TokenizedPrompt, GenerationError> {
        let (mut text, mut cuts) = (self.opening.clone(), Vec::new());
        if let Some((labels, _)) = self.pictures {
            for (number, grid) in (1..).zip(grids) {
                if labels == PictureLabels::Numbered {
                    text += &format!("Picture {number}: ");
                }
                let places = IMAGE_PAD.repeat(grid.tokens());
                text += &format!("<|vision_start|>{places}<|vision_end|>");
            }
            let spelled = prompt.match_indices(IMAGE_PAD);
            cuts.extend(spelled.map(|(at, _)| text.len() + at + IMAGE_PAD_CUT));
        }
        text += prompt;
        text += CLOSING;

        let (mut all, mut start) = (Vec::new(), 0);
        for end in cuts.into_iter().chain([text.len()]) {
            all.extend(ids(&self.tokenizer, &text[start..end])?);
            start = end;
        }
        let kept = all.len().saturating_sub(self.dropped);
        match self.max_tokens {
            Some(most) => all.truncate(self.dropped + most),
            None if kept > MAX_UNCUT_TOKENS => {
                return Err(too_long(&kept.to_string(), MAX_UNCUT_TOKENS));
            }
            None => {}
        }
        Ok(TokenizedPrompt {
            unpadded: all.len(),
            ids: all,
            dropped: self.dropped,
            pooled_ids: Vec::new(),
            image_token: self.pictures.map(|(_, id)| id),
        })
    }
}
