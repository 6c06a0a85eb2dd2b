//! Turns each kind of prompt into tokens.

use exo_types::ModelTask;
use exo_types::generation::{GenerationError, GenerationRequest, Prompt};
use exo_vision::Images;

use crate::encoder::{PromptEncoder, too_long};
use crate::{Prepared, TextModel};

/// What a request says about its prompt, beside the prompt itself.
struct Options<'a> {
    add_special_tokens: bool,
    stop_token_ids: &'a [u32],
    reply_tokens: Option<u32>,
}

impl TextModel {
    /// Tokenizes a request's prompt, refusing an empty one and one of more than `max_tokens` tokens.
    pub fn prepare_request(
        &self,
        request: &GenerationRequest,
        max_tokens: usize,
    ) -> Result<Prepared, GenerationError> {
        let options = Options {
            add_special_tokens: request.add_special_tokens,
            stop_token_ids: &request.stop_token_ids,
            reply_tokens: request.max_tokens,
        };
        self.prepare_with(&request.prompt, &options, max_tokens)
    }

    /// The same for a request that sets nothing but its prompt.
    pub fn prepare(&self, prompt: &Prompt, max_tokens: usize) -> Result<Prepared, GenerationError> {
        let options = Options { add_special_tokens: true, stop_token_ids: &[], reply_tokens: None };
        self.prepare_with(prompt, &options, max_tokens)
    }

    fn prepare_with(
        &self,
        prompt: &Prompt,
        options: &Options,
        max_tokens: usize,
    ) -> Result<Prepared, GenerationError> {
        let encoder = self.encoder(max_tokens);
        let mut stop_tokens = [&self.stop_tokens, options.stop_token_ids].concat();
        let mut prepared = match prompt {
            Prompt::Chat(chat) => self.prepare_chat(chat, max_tokens, options.reply_tokens)?,
            Prompt::Text(text) if options.add_special_tokens => {
                self.plain(encoder.with_special_tokens(text)?)
            }
            Prompt::Text(text) => {
                let mut tokens = Vec::new();
                encoder.append(text, &mut tokens)?;
                self.plain(tokens)
            }
            Prompt::Tokens(given) => self.plain(given.clone()),
            Prompt::Infill { prefix, suffix } => {
                let Some(infill) = &self.infill else {
                    let message = "this model cannot take a suffix: \
                                   its tokenizer has no fill-in-the-middle tokens";
                    return Err(GenerationError::invalid("suffix", message));
                };
                let mut tokens = Vec::new();
                if options.add_special_tokens {
                    (tokens, _) = encoder.special_tokens()?;
                }
                infill.append(&encoder, prefix, suffix, &mut tokens)?;
                stop_tokens.extend(&infill.stop_tokens);
                self.plain(tokens)
            }
            Prompt::Embed(_) | Prompt::Rerank(_) | Prompt::Image(_) => {
                return Err(prompt.not_for("this", ModelTask::TextGeneration));
            }
        };
        let field = if prepared.syntax.is_some() { "messages" } else { "prompt" };
        if prepared.tokens.is_empty() {
            return Err(GenerationError::invalid(field, "the prompt is empty"));
        }
        check_length(&prepared.tokens, max_tokens)?;
        self.check_ids(field, &prepared.tokens)?;
        stop_tokens.sort_unstable();
        stop_tokens.dedup();
        prepared.stop_tokens = stop_tokens.into();
        Ok(prepared)
    }

    pub(crate) fn encoder(&self, max_tokens: usize) -> PromptEncoder<'_> {
        PromptEncoder { tokenizer: &self.tokenizer, max_tokens, id_limit: self.id_limit }
    }

    /// A prompt whose reply is not parsed.
    pub(crate) fn plain(&self, tokens: Vec<u32>) -> Prepared {
        Prepared {
            tokens,
            images: Images::default(),
            vocabulary: self.vocabulary.clone(),
            stop_tokens: self.stop_tokens.clone(),
            syntax: None,
        }
    }

    pub(crate) fn check_ids(&self, field: &str, tokens: &[u32]) -> Result<(), GenerationError> {
        let Some(id) = tokens.iter().find(|&&id| id as usize >= self.id_limit) else {
            return Ok(());
        };
        let message = format!("token {id} is outside the model's {} tokens", self.id_limit);
        Err(GenerationError::invalid(field, message))
    }
}

pub(crate) fn check_length(tokens: &[u32], max_tokens: usize) -> Result<(), GenerationError> {
    if tokens.len() > max_tokens {
        return Err(too_long(&tokens.len().to_string(), max_tokens));
    }
    Ok(())
}
