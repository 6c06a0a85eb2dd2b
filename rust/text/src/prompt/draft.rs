//! A chat that has been read, and can be rendered again with less in it.

use exo_types::generation::{Chat, GenerationError};
use exo_vision::MAX_IMAGES;

use super::abilities::Abilities;
use super::attachments::{self, Attachment};
use super::conversation::{Conversation, Message, Role};
use super::options::{self, Ending, KWARGS};
use super::{Format, adapt, marks, reading, reasoning};
use crate::calls::Tools;
use crate::reply::{Opening, Syntax};
use crate::sandbox::Fault;

/// Past the limit, the oldest images go this many at a time, so that most turns keep their prefix.
const IMAGES_OMITTED_AT_ONCE: usize = 25;

#[derive(Clone)]
pub struct Draft<'a> {
    format: &'a Format,
    pub(super) conversation: Conversation,
    images: Vec<Attachment<'a>>,
    placeholder: Option<&'a str>,
    ending: Ending,
}

pub struct Rendered<'a> {
    /// The texts before, between and after the images.
    pub texts: Vec<String>,
    pub images: Vec<Attachment<'a>>,
    pub syntax: Syntax,
}

/// A prompt, and the numbers of the images that belong in it.
struct Written {
    text: String,
    images: Vec<usize>,
}

impl<'a> Draft<'a> {
    pub(super) fn new(
        format: &'a Format,
        chat: &'a Chat,
        placeholder: Result<&'a str, &str>,
    ) -> Result<Self, GenerationError> {
        let (mut messages, images) = reading::messages(chat, placeholder.err())?;
        let ending = options::ending(chat, &mut messages)?;
        // A context begins with the system prompt of its first turn.
        if let Some(system) = &chat.default_system
            && chat.context.is_empty()
            && messages.iter().all(|message| message.role != Role::System)
        {
            messages.insert(0, Message::new(Role::System, system));
        }
        for message in &mut messages {
            reasoning::protect(message, format.markers());
        }
        if let (Ending::InLastMessage, Some(last)) = (&ending, messages.last_mut()) {
            last.content.push_str(&marks::PROMPT_END);
        }
        let conversation = Conversation {
            messages,
            tools: options::tools(chat)?,
            thinking: chat.enable_thinking,
            effort: options::effort(chat, format)?,
            placeholder: None,
            kwargs: options::kwargs(chat)?,
            follows_context: !chat.context.is_empty(),
        };
        Ok(Self { format, conversation, images, placeholder: placeholder.ok(), ending })
    }

    /// Replaces these images by a mention.
    pub fn omit_images(&mut self, numbers: &[usize]) {
        attachments::omit(&mut self.conversation.messages, numbers);
    }

    /// From now on the prompt starts afresh, and not where earlier tokens end.
    pub fn forget_context(&mut self) {
        self.conversation.follows_context = false;
    }

    pub fn render(&mut self) -> Result<Rendered<'a>, GenerationError> {
        let mut optional: Vec<_> = attachments::order(&self.conversation.messages).collect();
        let excess = optional.len().saturating_sub(MAX_IMAGES);
        optional.retain(|&number| !self.images[number].is_required);
        let omitted = excess.next_multiple_of(IMAGES_OMITTED_AT_ONCE).min(optional.len());
        self.omit_images(&optional[..omitted]);

        let given = attachments::order(&self.conversation.messages).count();
        let placeholder = self.placeholder.filter(|_| given > 0);
        self.conversation.placeholder = placeholder.map(Into::into);
        let written = self.write_somehow()?;
        let text = self.cut(marks::reveal(written.text))?;
        let mut texts = match placeholder {
            Some(placeholder) => attachments::split(&text, placeholder),
            None => vec![text],
        };
        let placed = texts.len() - 1;
        if placed != given || written.images.len() != given {
            if omitted < optional.len() {
                self.omit_images(&optional);
                return self.render();
            }
            let message = format!(
                "the model's chat template placed {placed} images, where the chat has {given}"
            );
            return Err(GenerationError::invalid("messages", message));
        }
        let reasoning = self.format.markers();
        let opening = match &self.ending {
            Ending::OpenTurn(said) => reasoning::continue_turn(&mut texts[placed], said, reasoning),
            Ending::Closed => Opening::Turn,
            Ending::InLastMessage => Opening::MidText,
        };
        let can = self.format.abilities();
        let syntax = Syntax {
            reasoning,
            calls: self.format.calls(),
            parallel_calls: can.calls.is_some() && can.parallel_calls,
            tools: Tools::new(&self.conversation.tools),
            opening,
        };
        let images = written.images.iter().map(|&number| self.images[number].clone()).collect();
        Ok(Rendered { texts, images, syntax })
    }

    /// If the template refuses, this names the setting at fault, or else tries simpler forms.
    fn write_somehow(&self) -> Result<Written, GenerationError> {
        let whole = || self.conversation.clone();
        let can = self.format.abilities();
        let fault = match self.write(whole(), &can) {
            Ok(written) => return Ok(written),
            Err(fault) => fault,
        };
        if matches!(fault, Fault::Refused(_)) {
            let blame = |field: &str| {
                let what = format!("the model's chat template does not take this {field}");
                Err(fault.clone().into_error(field, &what))
            };
            let Conversation { kwargs, effort, .. } = &self.conversation;
            let without_kwargs = || Conversation { kwargs: Default::default(), ..whole() };
            if !kwargs.is_empty() && self.write(without_kwargs(), &can).is_ok() {
                return blame(KWARGS);
            }
            let without_effort = || Conversation { effort: None, ..whole() };
            if effort.is_some() && self.write(without_effort(), &can).is_ok() {
                return blame("reasoning_effort");
            }
            for simpler in can.fallbacks() {
                if let Ok(written) = self.write(whole(), &simpler) {
                    tracing::warn!("the chat template refused a chat, which was then simplified");
                    return Ok(written);
                }
            }
        }
        Err(fault.into_error("messages", "the model's chat template refused this chat"))
    }

    fn write(&self, mut conversation: Conversation, can: &Abilities) -> Result<Written, Fault> {
        let open_turn = matches!(self.ending, Ending::OpenTurn(_));
        adapt::adapt(&mut conversation, can, self.format.calls(), open_turn);
        let images = attachments::order(&conversation.messages).collect();
        let text = match self.format {
            Format::DeepSeek(encoding, passages) => {
                encoding.render(conversation, passages, open_turn)
            }
            Format::KimiK3(encoding) => encoding.render(conversation, open_turn)?,
            Format::Template(template) => template.render(&conversation, open_turn)?,
        };
        Ok(Written { text, images })
    }

    /// Removes what the context replaces, and what follows a message that is to be continued.
    fn cut(&self, mut text: String) -> Result<String, GenerationError> {
        let lost = |field: &str| {
            let message = format!("{field} does not work with this model's chat template");
            GenerationError::invalid(field, message)
        };
        if matches!(self.ending, Ending::InLastMessage) {
            let end = text.find(&*marks::PROMPT_END);
            text.truncate(end.ok_or_else(|| lost("continue_final_message"))?);
        }
        if self.conversation.follows_context {
            let end = text.rfind(&*marks::CONTEXT_END).ok_or_else(|| lost("context"))?;
            text.drain(..end + marks::CONTEXT_END.len());
        }
        Ok(text)
    }

    /// The same chat with other messages.
    pub(super) fn with_messages(&self, messages: Vec<Message>) -> Self {
        let Conversation { tools, thinking, effort, kwargs, follows_context, .. } =
            &self.conversation;
        let conversation = Conversation {
            messages,
            tools: tools.clone(),
            thinking: *thinking,
            effort: effort.clone(),
            placeholder: None,
            kwargs: kwargs.clone(),
            follows_context: *follows_context,
        };
        Self { conversation, images: self.images.clone(), ending: self.ending.clone(), ..*self }
    }
}
