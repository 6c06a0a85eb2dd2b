//! Text in and out of a model: tokenizers, chat templates, stop strings, and the parsers for
//! reasoning and tool calls. Never touches MLX, and never runs a repository's code.
//!
//! [`TextModel::prepare_request`] turns a prompt into tokens; a [`Reply`] turns sampled tokens into text.
//! Everything that differs between models is learned from their files, never from their ids.
//!
//! Templates and grammars need a helper process: see [`set_sandbox_command`].

mod calls;
mod chat;
mod constraint;
pub mod diffusion;
mod embedding;
mod encoder;
mod files;
mod images;
mod infill;
mod prepare;
mod prompt;
mod python;
mod reply;
mod rerank;
mod sandbox;
mod tokenizer;
mod vocabulary;
mod xtml;

use std::path::Path;
use std::sync::Arc;

use exo_checkpoint::Gguf;
use exo_types::generation::{GenerationError, GenerationRequest};
use exo_types::sampling::SamplingTable;
use exo_vision::Images;
use tokenizers::Tokenizer;

use crate::constraint::GrammarCompiler;
pub use crate::constraint::{GrammarMatcher, MASK_GRACE, Mask, TokenSet};
pub use crate::embedding::EmbeddingText;
use crate::encoder::untokenizable;
use crate::files::ModelFiles;
pub use crate::files::{TextError, gguf_tokenizer_config};
use crate::images::ImageTokenizer;
use crate::infill::Infill;
use crate::prompt::ChatFormats;
use crate::reply::Syntax;
pub use crate::reply::{Delta, Reply, Tail};
pub use crate::rerank::{Pair, PairText};
pub use crate::sandbox::{serve_sandbox, set_sandbox_command};
use crate::vocabulary::Vocabulary;

/// A model's tokenizer and chat format.
pub struct TextModel {
    tokenizer: Tokenizer,
    vocabulary: Arc<Vocabulary>,
    chat: ChatFormats,
    infill: Option<Infill>,
    stop_tokens: Arc<[u32]>,
    /// Prompts given as tokens must stay below this id.
    id_limit: usize,
    sampling_defaults: SamplingTable,
    grammars: GrammarCompiler,
    /// Or why the model takes no images.
    image_tokenizer: Result<ImageTokenizer, String>,
}

/// A prompt as tokens, with what a [`Reply`] must know to read the tokens that follow it.
#[derive(Clone, Debug)]
pub struct Prepared {
    pub tokens: Vec<u32>,
    pub images: Images,
    vocabulary: Arc<Vocabulary>,
    stop_tokens: Arc<[u32]>,
    /// Only the reply to a chat is parsed.
    syntax: Option<Arc<Syntax>>,
}

impl Prepared {
    /// The tokens that end the reply to this prompt, in rising order: the model's, the request's,
    /// and those that end a filled-in middle.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }
}

impl TextModel {
    pub fn load(dir: impl AsRef<Path>) -> Result<Self, TextError> {
        Self::load_adapted(dir.as_ref(), None)
    }

    /// With the tokenizer, the templates and the settings that an `adapter`'s folder has.
    pub fn load_adapted(dir: &Path, adapter: Option<&Path>) -> Result<Self, TextError> {
        let files = match adapter {
            Some(adapter) => ModelFiles::read_adapted(dir, adapter)?,
            None => ModelFiles::read(dir)?,
        };
        Self::of_files(files)
    }

    /// For a GGUF model of which `dir` has only the headers.
    pub fn of_gguf(dir: &Path, gguf: Gguf) -> Result<Self, TextError> {
        let files = ModelFiles::of_gguf(dir, gguf);
        Self::of_files(files.map_err(|error| TextError::of_checkpoint(dir, error))?)
    }

    fn of_files(files: ModelFiles) -> Result<Self, TextError> {
        let (tokenizer, vocabulary) =
            tokenizer::load(files.of_tokenizer(), |it| Ok(Vocabulary::new(it)?))?;
        let added = tokenizer.get_added_vocabulary().get_vocab();
        let chat = ChatFormats::load(&files, |name| added.contains_key(name))?;
        let id_limit = files.embedding_rows().unwrap_or(vocabulary.size());

        let mut stop_tokens: Vec<u32> = files.eos_ids().collect();
        stop_tokens.extend(files.special_token("eos_token").and_then(|t| tokenizer.token_to_id(t)));
        // Converted checkpoints often lose the token that ends a turn from their configs.
        for ending in chat.turn_endings()? {
            let starts_it = |name: &str| !name.trim().is_empty() && ending.starts_with(name);
            let candidates = added.iter().filter(|(name, _)| starts_it(name));
            if let Some((_, &id)) = candidates.max_by_key(|(name, _)| name.len()) {
                stop_tokens.push(id);
            }
        }
        let separator = chat.separator().and_then(|name| tokenizer.token_to_id(name));
        stop_tokens.retain(|&id| (id as usize) < id_limit && Some(id) != separator);
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        Ok(Self {
            image_tokenizer: ImageTokenizer::load(&files, &tokenizer),
            infill: Infill::learn(&tokenizer, id_limit),
            tokenizer,
            vocabulary: vocabulary.into(),
            chat,
            stop_tokens: stop_tokens.into(),
            id_limit,
            sampling_defaults: files.sampling_defaults(),
            grammars: GrammarCompiler::default(),
        })
    }

    /// Refuses images from now on, for this `reason`.
    pub fn lose_tower(&mut self, reason: &str) {
        self.image_tokenizer = Err(images::unusable(reason));
    }

    /// What holds the reply to the request's schema or required call, if it has either. The matcher
    /// has already taken the tokens in `resume`.
    pub fn grammar_matcher(
        &self,
        request: &GenerationRequest,
        prepared: &Prepared,
    ) -> Result<Option<GrammarMatcher>, GenerationError> {
        self.grammars.start(self, request, prepared.syntax.as_deref())
    }

    /// Special tokens spelled in the text become their ids. `add_special` also adds those that
    /// the tokenizer puts around every text, except a BOS that the text already starts with.
    pub fn encode(&self, text: &str, add_special: bool) -> Result<Vec<u32>, GenerationError> {
        let encoding = self.tokenizer.encode_fast(text, add_special).map_err(untokenizable)?;
        let ids = encoding.get_ids();
        let doubled = matches!(ids, [first, second, ..] if first == second)
            && encoding.get_special_tokens_mask().starts_with(&[1, 0]);
        Ok(ids[usize::from(doubled)..].to_vec())
    }

    /// The text of the tokens, special ones included.
    pub fn decode(&self, tokens: &[u32]) -> String {
        let bytes: Vec<u8> = tokens.iter().flat_map(|&id| self.token_bytes(id)).copied().collect();
        let stripped = bytes.strip_prefix(b" ").filter(|_| self.vocabulary.strips_leading_space);
        String::from_utf8_lossy(stripped.unwrap_or(&bytes)).into_owned()
    }

    /// What the model's author advises, for the fields that neither a request nor a card sets.
    pub fn sampling_defaults(&self) -> &SamplingTable {
        &self.sampling_defaults
    }

    /// The tokens that end a reply, in rising order.
    pub fn stop_tokens(&self) -> &[u32] {
        &self.stop_tokens
    }

    /// Empty for an id past the vocabulary, which a padded head can emit.
    pub fn token_bytes(&self, id: u32) -> &[u8] {
        self.vocabulary.bytes(id)
    }

    /// One more than the tokenizer's highest id. The model's head may be wider.
    pub fn vocab_size(&self) -> usize {
        self.vocabulary.size()
    }
}
