//! Turns a chat into tokens: after its context, with its images, and cut to fit if it asks for that.

use std::sync::Arc;

use exo_types::generation::{Chat, ErrorKind, GenerationError};
use exo_vision::Images;

use crate::images::Tokenized;
use crate::prepare::check_length;
use crate::prompt::{Draft, Truncated, truncate};
use crate::{Prepared, TextModel};

/// What truncation leaves for a reply that sets no limit.
const DEFAULT_REPLY_TOKENS: usize = 4096;
/// A chat that leaves this much is kept whole.
const MIN_REPLY_TOKENS: usize = 512;

impl TextModel {
    /// The text of the prompt for a chat, with one placeholder for each image.
    pub fn render(&self, chat: &Chat) -> Result<String, GenerationError> {
        let placeholder = self.placeholder();
        let rendered = self.chat.read(chat, placeholder)?.render()?;
        let context = self.decode(&self.context(chat)?);
        Ok(context + &rendered.texts.join(placeholder.unwrap_or_default()))
    }

    pub(crate) fn prepare_chat(
        &self,
        chat: &Chat,
        max_tokens: usize,
        reply_tokens: Option<u32>,
    ) -> Result<Prepared, GenerationError> {
        let mut draft = self.chat.read(chat, self.placeholder())?;
        let context = self.context(chat)?;
        if !chat.truncate {
            return self.tokenize(&mut draft, &context, max_tokens);
        }
        // Clients ask for as many tokens as they could ever want, which must not cost the history.
        let wanted = reply_tokens.map_or(DEFAULT_REPLY_TOKENS, |count| count as usize);
        let limit = max_tokens - wanted.min(max_tokens / 4);
        let whole_limit = limit.max(max_tokens.saturating_sub(MIN_REPLY_TOKENS));
        if let Some(whole) = fitting(self.tokenize(&mut draft, &context, whole_limit))? {
            return Ok(whole);
        }
        if !chat.context.is_empty() {
            if let Some(rest) = fitting(self.tokenize(&mut draft, &[], limit))?
                && let Some(context) = self.shorten(&context, limit - rest.tokens.len())
            {
                return self.tokenize(&mut draft, &context, max_tokens);
            }
            draft.forget_context();
        }
        let count = |text: &str| self.encode(text, false).map_or(text.len(), |ids| ids.len());
        let fit = |mut shorter| fitting(self.tokenize(&mut shorter, &[], limit));
        match truncate(&draft, limit, count, fit)? {
            Truncated::Fitted(prepared) => Ok(prepared),
            // A short reply is better than none.
            Truncated::Shortest(mut draft) => self.tokenize(&mut draft, &[], max_tokens),
        }
    }

    fn placeholder(&self) -> Result<&str, &str> {
        self.image_tokenizer
            .as_ref()
            .map(|image_tokenizer| image_tokenizer.placeholder.as_str())
            .map_err(String::as_str)
    }

    fn tokenize(
        &self,
        draft: &mut Draft<'_>,
        context: &[u32],
        max_tokens: usize,
    ) -> Result<Prepared, GenerationError> {
        let encoder = self.encoder(max_tokens);
        loop {
            let rendered = draft.render()?;
            let mut tokens = context.to_vec();
            let tokenized = match &self.image_tokenizer {
                Ok(it) => it.tokens(&encoder, tokens, &rendered.texts, &rendered.images)?,
                Err(_) => {
                    encoder.append(&rendered.texts[0], &mut tokens)?;
                    check_length(&tokens, max_tokens)?;
                    Tokenized::Done(tokens, Images::default())
                }
            };
            match tokenized {
                Tokenized::Done(tokens, images) => {
                    let syntax = Some(Arc::new(rendered.syntax));
                    return Ok(Prepared { images, syntax, ..self.plain(tokens) });
                }
                Tokenized::Unusable(numbers) => draft.omit_images(&numbers),
            }
        }
    }

    /// The chat's context up to the reply's last word. The template closes that turn, which a reply
    /// that reached its length limit never did.
    fn context(&self, chat: &Chat) -> Result<Vec<u32>, GenerationError> {
        self.check_ids("context", &chat.context)?;
        let end = chat.context.iter().rposition(|id| !self.stop_tokens.contains(id));
        let mut context = &chat.context[..end.map_or(0, |last| last + 1)];
        if let Some(closing) = self.chat.after_answer() {
            context = context.strip_suffix(&self.encode(closing, false)?[..]).unwrap_or(context);
        }
        match &self.image_tokenizer {
            Ok(it) if !context.is_empty() => it.without_images(&self.encoder(usize::MAX), context),
            _ => Ok(context.to_vec()),
        }
    }

    /// The first message of a context, which is usually the system's, and its latest ones. They
    /// leave a quarter of the `room` free, so that the next turns start with the same tokens.
    fn shorten(&self, context: &[u32], room: usize) -> Option<Vec<u32>> {
        let mut ends =
            (1..context.len()).filter(|&end| self.stop_tokens.contains(&context[end - 1]));
        let head = ends.next()?;
        let tail = ends.find(|tail| head + context.len() - tail <= room - room / 4)?;
        Some([&context[..head], &context[tail..]].concat())
    }
}

fn fitting(result: Result<Prepared, GenerationError>) -> Result<Option<Prepared>, GenerationError> {
    match result {
        Err(error) if error.kind == ErrorKind::ContextLengthExceeded => Ok(None),
        result => result.map(Some),
    }
}
