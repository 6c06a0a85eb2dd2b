//! Text in and out of a model: tokenizers, chat templates, stop strings, and the parsers for
//! reasoning and tool calls. Never touches MLX, and never runs a repository's code.
//!
//! [`TextModel::prepare`] turns a prompt into tokens; a [`Reply`] turns sampled tokens into text.
//! Everything that differs between models is learned from their files, never from their ids.

mod calls;
mod constraint;
mod embedding;
mod files;
mod images;
mod prompt;
mod python;
mod reply;
mod tokenizer;
mod vocabulary;

use std::path::Path;
use std::sync::Arc;

use exo_types::generation::{Chat, ErrorKind, GenerationError, GenerationRequest, Prompt};
use exo_vision::Images;
use tokenizers::Tokenizer;

use crate::constraint::GrammarCompiler;
pub use crate::constraint::{GrammarMatcher, TokenSet};
pub use crate::embedding::EmbeddingText;
use crate::files::ModelFiles;
pub use crate::files::TextError;
use crate::images::ImageTokenizer;
use crate::prompt::{ChatFormats, Rendered};
use crate::reply::Syntax;
pub use crate::reply::{Piece, Reply, Tail};
use crate::vocabulary::Vocabulary;

/// A text up to this long is always counted exactly, which takes under a second.
const EXACT_COUNT_BYTES: usize = 1 << 20;
const COUNTING_CHUNK_BYTES: usize = 64 << 10;
/// More tokens than cutting a text in two can add to it.
const TOKENS_PER_CUT: usize = 64;

/// A model's tokenizer and chat format.
pub struct TextModel {
    tokenizer: Tokenizer,
    vocabulary: Arc<Vocabulary>,
    chat: ChatFormats,
    stop_tokens: Arc<[u32]>,
    /// Prompts given as tokens must stay below this id.
    id_limit: usize,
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

impl TextModel {
    pub fn load(dir: impl AsRef<Path>) -> Result<Self, TextError> {
        let files = ModelFiles::read(dir.as_ref())?;
        let (tokenizer, vocabulary) = tokenizer::load(&files, |it| Ok(Vocabulary::new(it)?))?;
        let added = tokenizer.get_added_vocabulary().get_vocab();
        let chat = ChatFormats::load(&files, |name| added.contains_key(name))?;
        let id_limit = files.embedding_rows().unwrap_or(vocabulary.size());

        let mut stop_tokens: Vec<u32> = files.eos_ids().collect();
        stop_tokens.extend(files.special_token("eos_token").and_then(|t| tokenizer.token_to_id(t)));
        // Converted checkpoints often lose the token that ends a turn from their configs.
        for ending in chat.turn_endings() {
            let ids = added.iter().filter(|(name, _)| !name.trim().is_empty());
            let first = ids.filter(|(name, _)| ending.starts_with(*name));
            stop_tokens.extend(first.max_by_key(|(name, _)| name.len()).map(|(_, id)| id));
        }
        stop_tokens.retain(|&id| (id as usize) < id_limit);
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        let (vocabulary, stop_tokens) = (vocabulary.into(), stop_tokens.into());
        let (grammars, image_tokenizer) =
            (GrammarCompiler::default(), ImageTokenizer::load(&files, &tokenizer));
        Ok(Self { tokenizer, vocabulary, chat, stop_tokens, id_limit, grammars, image_tokenizer })
    }

    /// Refuses images from now on, for this `reason`.
    pub fn lose_tower(&mut self, reason: &str) {
        self.image_tokenizer = Err(images::unusable(reason));
    }

    fn placeholder(&self) -> Result<&str, &str> {
        self.image_tokenizer
            .as_ref()
            .map(|image_tokenizer| image_tokenizer.placeholder.as_str())
            .map_err(String::as_str)
    }

    /// The text of the prompt for a chat, with one placeholder for each image.
    pub fn render(&self, chat: &Chat) -> Result<String, GenerationError> {
        let placeholder = self.placeholder();
        Ok(self.chat.render(chat, placeholder)?.texts.join(placeholder.unwrap_or_default()))
    }

    /// Tokenizes a prompt, refusing an empty one and one of more than `max_tokens` tokens.
    pub fn prepare(&self, prompt: &Prompt, max_tokens: usize) -> Result<Prepared, GenerationError> {
        let mut images = Images::default();
        let (tokens, syntax) = match prompt {
            Prompt::Chat(chat) => {
                let Rendered { texts, images: attached, syntax } =
                    self.chat.render(chat, self.placeholder())?;
                self.refuse_if_huge(&texts.concat(), max_tokens)?;
                let tokens;
                (tokens, images) = match &self.image_tokenizer {
                    Ok(image_tokenizer) => {
                        image_tokenizer.tokens(self, &texts, &attached, max_tokens)?
                    }
                    Err(_) => (self.encode(&texts[0], false)?, images),
                };
                (tokens, Some(Arc::new(syntax)))
            }
            Prompt::Text(text) => {
                self.refuse_if_huge(text, max_tokens)?;
                (self.encode(text, true)?, None)
            }
            Prompt::Tokens(tokens) => (tokens.clone(), None),
            Prompt::Embed(_) => {
                return Err(GenerationError::invalid("model", "this is not an embedding model"));
            }
        };
        let field = if syntax.is_some() { "messages" } else { "prompt" };
        if tokens.is_empty() {
            return Err(GenerationError::invalid(field, "the prompt is empty"));
        }
        if tokens.len() > max_tokens {
            return Err(too_long(&tokens.len().to_string(), max_tokens));
        }
        if let Some(id) = tokens.iter().find(|&&id| id as usize >= self.id_limit) {
            let message = format!("token {id} is outside the model's {} tokens", self.id_limit);
            return Err(GenerationError::invalid(field, message));
        }
        let (vocabulary, stop_tokens) = (self.vocabulary.clone(), self.stop_tokens.clone());
        Ok(Prepared { tokens, images, vocabulary, stop_tokens, syntax })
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
        let encoding = self.tokenizer.encode_fast(text, add_special).map_err(|error| {
            GenerationError::invalid("prompt", format!("the text cannot be tokenized: {error}"))
        })?;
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

    /// Counts a very long text piece by piece, so that refusing it costs about as much as
    /// tokenizing one full context.
    fn refuse_if_huge(&self, text: &str, max_tokens: usize) -> Result<(), GenerationError> {
        if text.len() <= EXACT_COUNT_BYTES.max(max_tokens.saturating_mul(6)) {
            return Ok(());
        }
        let (mut start, mut count, mut slack) = (0, 0, 0);
        while start < text.len() {
            let mut end = text.len().min(start + COUNTING_CHUNK_BYTES);
            while !text.is_char_boundary(end) {
                end += 1;
            }
            count += self.encode(&text[start..end], false)?.len();
            (start, slack) = (end, slack + TOKENS_PER_CUT);
            if count > max_tokens + slack {
                let estimate = count as f64 * text.len() as f64 / end as f64;
                return Err(too_long(&format!("about {estimate:.0}"), max_tokens));
            }
        }
        Ok(())
    }
}

/// Holds the phrases by which Anthropic's and OpenAI's clients know to shorten their history.
fn too_long(count: &str, limit: usize) -> GenerationError {
    let message = format!(
        "prompt is too long: {count} tokens > {limit} maximum. \
         This model's maximum context length is {limit} tokens."
    );
    GenerationError::new(ErrorKind::ContextLengthExceeded, message)
}
