//! Turns a chat into the text of a prompt, and says how to read the reply to it.

mod adapt;
mod attachments;
mod conversation;
mod deepseek;
mod jinja;
mod passages;
mod template;
mod typescript;

use exo_types::generation::{Chat, GenerationError};

use self::adapt::Abilities;
pub use self::attachments::Attachment;
use self::conversation::{Conversation, Message};
use self::deepseek::{DSML, DeepSeek};
pub use self::jinja::{compile_here, render_here};
use self::passages::Passages;
use self::template::Template;
use crate::calls::{CallFormat, Tools};
use crate::files::{ModelFiles, TextError};
use crate::reply::{Markers, Opening, Syntax};

/// A base model has no format, and a few models have a second one for chats with tools.
pub struct ChatFormats {
    default: Option<Format>,
    with_tools: Option<Format>,
}

pub struct Rendered<'a> {
    /// The texts before, between and after the images.
    pub texts: Vec<String>,
    pub images: Vec<Attachment<'a>>,
    pub syntax: Syntax,
}

enum Format {
    Template(Box<Template>),
    DeepSeek(DeepSeek, Passages),
}

impl ChatFormats {
    pub fn load(files: &ModelFiles, has_token: impl Fn(&str) -> bool) -> Result<Self, TextError> {
        let source = files.template("default")?;
        // V3.2-Exp has V3.2's architecture, but V3.1's vocabulary and template.
        let encoding = files.model_type().and_then(DeepSeek::for_model_type);
        if let Some(encoding) = encoding.filter(|_| source.is_none() || has_token(DSML)) {
            // The template only supplies passages here, so one that does not compile is no loss.
            let template = match source.map(|text| Template::new(text, &files.special_tokens)) {
                Some(Err(error)) if error.is_transient => return Err(error),
                template => template.and_then(Result::ok),
            };
            let passages = Passages::load(encoding, files, template.as_ref())?;
            if let Some(template) = template {
                template.check_probes()?;
            }
            let default = Some(Format::DeepSeek(encoding, passages));
            return Ok(Self { default, with_tools: None });
        }
        let compile = |source| {
            Template::new(source, &files.special_tokens).map(Box::new).map(Format::Template)
        };
        Ok(Self {
            default: source.map(compile).transpose()?,
            with_tools: files.template("tool_use")?.map(compile).transpose()?,
        })
    }

    /// Texts whose first token, if it is a special one, ends the model's turn. This is
    /// the last step of loading.
    pub fn turn_endings(&self) -> Result<Vec<String>, TextError> {
        let mut endings = Vec::new();
        for format in self.default.iter().chain(&self.with_tools) {
            match format {
                Format::Template(template) => {
                    endings.extend(template.turn_ending());
                    template.check_probes()?;
                }
                Format::DeepSeek(..) => endings.push(deepseek::EOS.to_owned()),
            }
            let handovers = format.abilities().calls.map_or(&[][..], CallFormat::turn_endings);
            endings.extend(handovers.iter().map(|&ending| ending.to_owned()));
        }
        Ok(endings)
    }

    /// `placeholder` is what the template writes for an image, or else why the model takes none.
    pub fn render<'a>(
        &self,
        chat: &'a Chat,
        placeholder: Result<&str, &str>,
    ) -> Result<Rendered<'a>, GenerationError> {
        let refuse = |message: String| GenerationError::invalid("messages", message);
        let (messages, found) =
            attachments::lift(&chat.messages, placeholder.err()).map_err(refuse)?;
        let placeholder = placeholder.ok().filter(|_| !found.is_empty());
        let mut conversation = Conversation::new(chat, &messages)?;
        conversation.placeholder = placeholder.map(Into::into);
        let with_tools = self.with_tools.as_ref().filter(|_| !chat.tools.is_empty());
        let format = with_tools.or(self.default.as_ref()).ok_or_else(|| {
            refuse("this model has no chat template; send it a text prompt instead".into())
        })?;
        let tools = Tools::new(&conversation.tools);
        let unfinished = conversation.take_unfinished();
        let abilities = format.abilities();
        adapt::adapt(&mut conversation, &abilities);
        let order = attachments::order(&conversation.messages);
        let images: Vec<_> = order.filter_map(|number| found.get(number).cloned()).collect();
        let (text, reasoning) = match format {
            Format::DeepSeek(encoding, passages) => {
                (encoding.render(conversation, passages), Markers::THINK)
            }
            Format::Template(template) => {
                let text = template.render(&conversation, true).map_err(|fault| {
                    fault.into_error("messages", "the model's chat template refused this chat")
                })?;
                (text, template.reasoning)
            }
        };
        let mut texts = match placeholder {
            Some(placeholder) => attachments::split(&text, placeholder),
            None => vec![text],
        };
        if texts.len() != found.len() + 1 || images.len() != found.len() {
            let placed = texts.len() - 1;
            let given = found.len();
            return Err(refuse(format!(
                "the model's chat template placed {placed} images, where the chat has {given}"
            )));
        }
        let opening =
            continue_turn(&mut texts[found.len()], &unfinished.unwrap_or_default(), reasoning);
        let calls = abilities.calls.unwrap_or(CallFormat::Json);
        let parallel_calls = abilities.calls.is_some() && abilities.parallel_calls;
        let syntax = Syntax { reasoning, calls, parallel_calls, tools, opening };
        Ok(Rendered { texts, images, syntax })
    }
}

impl Format {
    fn abilities(&self) -> Abilities {
        match self {
            Self::Template(template) => template.abilities,
            Self::DeepSeek(encoding, _) => encoding.abilities(),
        }
    }
}

/// Appends what the assistant has already said to a prompt that opens its turn.
fn continue_turn(prompt: &mut String, said: &Message, markers: Markers) -> Opening {
    let mut is_open = prompt.trim_end().ends_with(markers.open);
    let on_own_lines = is_open && prompt.ends_with('\n');
    let reasoning = said.reasoning.as_deref().unwrap_or_default();
    if !reasoning.is_empty() {
        if !is_open {
            prompt.push_str(markers.open);
        }
        prompt.push_str(reasoning);
        is_open = true;
    }
    if said.content.is_empty() {
        return match (is_open, reasoning.is_empty()) {
            (true, true) => Opening::Reasoning,
            (true, false) => Opening::MidReasoning,
            (false, _) => Opening::Turn,
        };
    }
    // The content may bring its own markers.
    let opened = said.content.trim_start().strip_prefix(markers.open);
    let closed = said.content.contains(markers.close);
    if is_open && opened.is_none() && !closed {
        let (before, after) = if on_own_lines { ("\n", "\n\n") } else { ("", "") };
        prompt.extend([before, markers.close, after]);
    }
    if markers == Markers::HARMONY && opened.is_none() {
        prompt.push_str("<|channel|>final<|message|>");
    }
    prompt.push_str(opened.filter(|_| is_open).unwrap_or(&said.content));
    if opened.is_some() && !closed { Opening::MidReasoning } else { Opening::MidText }
}
