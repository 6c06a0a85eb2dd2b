//! Turns a chat into the text of a prompt, and says how to read the reply to it.

mod abilities;
mod adapt;
mod attachments;
mod conversation;
mod deepseek;
mod draft;
mod efforts;
mod jinja;
mod kimi;
mod marks;
mod options;
mod pair;
mod passages;
mod probes;
mod reading;
mod reasoning;
mod results;
mod schemas;
mod template;
mod truncation;
mod turns;
mod typescript;

use std::sync::Once;

use exo_types::generation::{Chat, GenerationError};

use self::abilities::Abilities;
pub use self::attachments::{Attachment, OMITTED_IMAGE};
use self::deepseek::{DSML, DeepSeek};
pub use self::draft::Draft;
pub use self::jinja::{compile_here, render_here};
use self::kimi::KimiK3;
pub use self::pair::PairTemplate;
use self::passages::Passages;
use self::template::Template;
pub use self::template::load_error;
pub use self::truncation::{Truncated, truncate};
use crate::calls::CallFormat;
use crate::files::{ModelFiles, TextError};
use crate::reply::Markers;
use crate::xtml;

/// A base model has no format, and a few models have a second one for chats with tools.
pub struct ChatFormats {
    default: Option<Format>,
    with_tools: Option<Format>,
    warned_of_tools: Once,
}

enum Format {
    Template(Box<Template>),
    DeepSeek(DeepSeek, Passages),
    KimiK3(KimiK3),
}

impl ChatFormats {
    pub fn load(files: &ModelFiles, has_token: impl Fn(&str) -> bool) -> Result<Self, TextError> {
        if xtml::TOKENS.into_iter().all(&has_token) {
            let default = Some(Format::KimiK3(KimiK3::load(files)));
            return Ok(Self { default, with_tools: None, warned_of_tools: Once::new() });
        }
        let source = files.template("default")?;
        // V3.2-Exp has V3.2's architecture, but V3.1's vocabulary and template.
        let encoding = files.model_type().and_then(DeepSeek::for_model_type);
        if let Some(encoding) = encoding.filter(|_| source.is_none() || has_token(DSML)) {
            // The template only supplies passages here, so one that does not compile is no loss.
            let template = match source.map(|text| Template::new(text, &files.special_tokens)) {
                Some(Err(error)) if error.is_transient => return Err(error),
                template => template.and_then(Result::ok),
            };
            let passages = Passages::load(encoding, files, template.as_ref());
            if let Some(template) = template {
                template.check_probes()?;
            }
            let default = Some(Format::DeepSeek(encoding, passages));
            return Ok(Self { default, with_tools: None, warned_of_tools: Once::new() });
        }
        let compile = |source| {
            Template::new(source, &files.special_tokens).map(Box::new).map(Format::Template)
        };
        Ok(Self {
            default: source.map(compile).transpose()?,
            with_tools: files.template("tool_use")?.map(compile).transpose()?,
            warned_of_tools: Once::new(),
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
                Format::KimiK3(_) => endings.push(xtml::END_OF_MESSAGE.to_owned()),
            }
            let handovers = format.calls().turn_endings();
            endings.extend(handovers.iter().map(|&ending| ending.to_owned()));
        }
        Ok(endings)
    }

    /// A token that ends one part of a turn and not the turn, whatever the model's files say.
    pub fn separator(&self) -> Option<&'static str> {
        // It also closes gpt-oss's reasoning, and some templates write it after the answer.
        self.default.as_ref().filter(|it| it.markers() == Markers::HARMONY).map(|_| "<|end|>")
    }

    /// What the model writes between an answer's last word and its stop token.
    pub fn after_answer(&self) -> Option<&'static str> {
        matches!(self.default, Some(Format::KimiK3(_))).then_some(xtml::AFTER_ANSWER)
    }

    /// `placeholder` is what the template writes for an image, or else why the model takes none.
    pub fn read<'a>(
        &'a self,
        chat: &'a Chat,
        placeholder: Result<&'a str, &str>,
    ) -> Result<Draft<'a>, GenerationError> {
        let with_tools = self.with_tools.as_ref().filter(|_| !chat.tools.is_empty());
        let Some(format) = with_tools.or(self.default.as_ref()) else {
            let message = "this model has no chat template, in chat_template.jinja or \
                           tokenizer_config.json; send it a text prompt instead";
            return Err(GenerationError::invalid("messages", message));
        };
        if !chat.tools.is_empty() && !format.abilities().declares_tools {
            self.warned_of_tools.call_once(|| {
                tracing::warn!("the chat template lists no tools, so exo's own text offers them");
            });
        }
        Draft::new(format, chat, placeholder)
    }
}

impl Format {
    fn abilities(&self) -> Abilities {
        match self {
            Self::Template(template) => template.abilities,
            Self::DeepSeek(encoding, _) => encoding.abilities(),
            Self::KimiK3(_) => KimiK3::abilities(),
        }
    }

    fn markers(&self) -> Markers {
        match self {
            Self::Template(template) => template.reasoning,
            Self::DeepSeek(..) => Markers::THINK,
            Self::KimiK3(_) => Markers::XTML,
        }
    }

    /// How the model writes calls, or is taught to.
    fn calls(&self) -> CallFormat {
        match self.markers() {
            Markers::HARMONY => CallFormat::Harmony,
            _ => self.abilities().calls.unwrap_or(CallFormat::Json),
        }
    }
}
