//! FLUX.1's two tokenizers, each cut and padded to a fixed length.

use exo_checkpoint::diffusion::TokenizedPrompt;
use exo_types::generation::GenerationError;
use tokenizers::pre_tokenizers::metaspace::{Metaspace, PrependScheme};
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::{NormalizerWrapper, Tokenizer};

use super::{Folder, ids};
use crate::files::TextError;

const CLIP_TOKENS: usize = 77;
const CLIP_END: &str = "<|endoftext|>";

pub(super) struct ClipAndT5 {
    clip: Padded,
    t5: Padded,
}

struct Padded {
    tokenizer: Tokenizer,
    start: Option<u32>,
    end: u32,
    padding: u32,
    length: usize,
}

impl ClipAndT5 {
    pub(super) fn new(clip: Folder, mut t5: Folder, tokens: usize) -> Result<Self, TextError> {
        split_at_white_space(&mut t5.tokenizer)
            .map_err(|error| TextError::damaged(&t5.files.dir, error))?;
        Ok(Self {
            clip: Padded {
                start: Some(clip.special_id("bos_token", "<|startoftext|>")?),
                end: clip.special_id("eos_token", CLIP_END)?,
                padding: clip.special_id("pad_token", CLIP_END)?,
                length: CLIP_TOKENS,
                tokenizer: clip.tokenizer,
            },
            t5: Padded {
                start: None,
                end: t5.special_id("eos_token", "</s>")?,
                padding: t5.special_id("pad_token", "<pad>")?,
                length: tokens,
                tokenizer: t5.tokenizer,
            },
        })
    }

    pub(super) fn tokenize(&self, prompt: &str) -> Result<TokenizedPrompt, GenerationError> {
        Ok(TokenizedPrompt {
            ids: self.t5.tokenize(prompt)?,
            unpadded: self.t5.length,
            pooled_ids: self.clip.tokenize(prompt)?,
            ..TokenizedPrompt::default()
        })
    }
}

impl Padded {
    fn tokenize(&self, prompt: &str) -> Result<Vec<u32>, GenerationError> {
        let text = ids(&self.tokenizer, prompt)?;
        let mut all: Vec<_> = self.start.into_iter().chain(text).take(self.length - 1).collect();
        all.push(self.end);
        all.resize(self.length, self.padding);
        Ok(all)
    }
}

/// Files of T5's tokenizer differ in what they make of spare white space, by the version that
/// wrote them. transformers keeps only their map of characters, and drops that space.
fn split_at_white_space(tokenizer: &mut Tokenizer) -> tokenizers::Result<()> {
    let steps = match tokenizer.get_normalizer() {
        Some(NormalizerWrapper::Sequence(steps)) => steps.as_ref(),
        other => other.map(std::slice::from_ref).unwrap_or_default(),
    };
    let map = steps.iter().find(|it| matches!(it, NormalizerWrapper::Precompiled(_))).cloned();
    tokenizer.with_normalizer(map)?;
    let words = Metaspace::new('▁', PrependScheme::Always, true);
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![WhitespaceSplit.into(), words.into()])));
    Ok(())
}
