//! Turns the inputs of an embedding model into tokens.

use std::path::Path;

use exo_types::generation::{EmbedInput, ErrorKind, GenerationError};
use tokenizers::{Encoding, PostProcessor, Tokenizer, TruncationDirection};

use crate::encoder::TOKENS_PER_CUT;
use crate::files::ModelFiles;
use crate::{TextError, tokenizer};

/// How much of an input is tokenized at first. Each further try takes four times as much.
const FIRST_TRY_BYTES: usize = 64 << 10;
/// The tokenizer takes over a hundred times a text's size in memory.
const MAX_TOKENIZED_BYTES: usize = 1 << 20;

pub struct EmbeddingText {
    pub(crate) tokenizer: Tokenizer,
    lowercase: bool,
    /// The tokens that the tokenizer puts around every text.
    special_tokens: Vec<u32>,
}

impl EmbeddingText {
    pub fn load(dir: &Path, lowercase: bool) -> Result<Self, TextError> {
        let (tokenizer, special_tokens) = tokenizer::load(&ModelFiles::read(dir)?, |it| {
            Ok(it.encode_fast("", true)?.get_ids().to_vec())
        })?;
        Ok(Self { tokenizer, lowercase, special_tokens })
    }

    /// 1 to `limit` tokens, with those that the model puts around every text. `name` is what an
    /// error calls the input.
    pub fn tokens(
        &self,
        name: &str,
        input: &EmbedInput,
        limit: usize,
        truncate: bool,
    ) -> Result<Vec<u32>, GenerationError> {
        let refuse = |fault: String| GenerationError::invalid("input", format!("{name} {fault}"));
        let (tokens, count) = match input {
            EmbedInput::Tokens(tokens) => {
                (tokens[..tokens.len().min(limit)].to_vec(), tokens.len())
            }
            EmbedInput::Text(text) => self
                .encode(text, limit)
                .map_err(|error| refuse(format!("cannot be tokenized: {error}")))?,
        };
        if tokens.is_empty() {
            return Err(refuse("is empty".into()));
        }
        if count > limit && !truncate {
            let error = refuse(format!(
                "has {count} tokens, but this model's maximum context length is {limit} tokens. \
                 Shorten it, or set truncate to true."
            ));
            return Err(GenerationError { kind: ErrorKind::ContextLengthExceeded, ..error });
        }
        Ok(tokens)
    }

    /// Another tokenizer's ids may all be in range, and would give a vector that means nothing.
    pub fn check_own_tokens(&self, name: &str, tokens: &[u32]) -> Result<(), GenerationError> {
        let special = &self.special_tokens;
        let is_special = |end: Option<&u32>| end.is_some_and(|id| special.contains(id));
        if is_special(tokens.first()) || is_special(tokens.last()) || special.is_empty() {
            return Ok(());
        }
        let message = format!(
            "{name} has none of the ids {special:?} at its ends, where this model's tokenizer puts \
             them in every text"
        );
        Err(GenerationError::invalid("input", message))
    }

    /// The text cut to `limit` tokens, and how many it had: an estimate, if it had far more.
    fn encode(&self, text: &str, limit: usize) -> tokenizers::Result<(Vec<u32>, usize)> {
        let added = self.tokenizer.get_post_processor().map_or(0, |it| it.added_tokens(false));
        let (mut encoding, share) = self.start_of(text.trim(), limit)?;
        let count = (encoding.len() as f64 / share) as usize + added;
        encoding.truncate(limit.saturating_sub(added), 0, TruncationDirection::Right);
        encoding.take_overflowing();
        Ok((self.tokenizer.post_process(encoding, None, true)?.get_ids().to_vec(), count))
    }

    /// Tokenizes enough of a text to pass `limit`, and says what share of it that was.
    pub(crate) fn start_of(&self, text: &str, limit: usize) -> tokenizers::Result<(Encoding, f64)> {
        let mut bytes = FIRST_TRY_BYTES;
        loop {
            let start = &text[..text.floor_char_boundary(bytes)];
            let encoding = match self.lowercase {
                true => self.tokenizer.encode_fast(start.to_lowercase(), false)?,
                false => self.tokenizer.encode_fast(start, false)?,
            };
            if start.len() == text.len() {
                return Ok((encoding, 1.0));
            }
            if encoding.len() > limit + TOKENS_PER_CUT {
                return Ok((encoding, start.len() as f64 / text.len() as f64));
            }
            if bytes >= MAX_TOKENIZED_BYTES {
                let fault = format!("its first {limit} tokens take more than {bytes} bytes");
                return Err(fault.into());
            }
            bytes *= 4;
        }
    }
}
