//! A model's own chat template.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde_json::{Map, Value, json};

use super::abilities::Abilities;
use super::attachments::{as_parts, disguise, texts_around};
use super::conversation::{Conversation, Message};
use super::efforts::{Efforts, is_quoted};
use super::probes::probe_text;
use crate::calls::CallFormat;
use crate::files::{TemplateSource, TextError};
use crate::python;
use crate::reply::Markers;
use crate::sandbox::{Fault, Job, Sandbox};

/// SmolLM3's name for `tools`.
pub(super) const XML_TOOLS: &str = "xml_tools";

pub struct Template {
    path: PathBuf,
    source: String,
    sandbox: Sandbox,
    /// Why a probe did not run to its end. What was learned is then wrong, so chats are refused.
    broken: OnceLock<Fault>,
    special_tokens: Map<String, Value>,
    /// Whether it loses content that is a string rather than a list of parts.
    pub wants_parts: bool,
    /// Whether it takes earlier reasoning only as a `thinking` part of the content.
    pub wants_thinking_parts: bool,
    /// Set if it offers tools, but expects their calls in the content, in this format.
    pub calls_in_content: Option<CallFormat>,
    efforts: Efforts,
    pub reasoning: Markers,
    pub abilities: Abilities,
}

impl Template {
    pub fn new(
        source: TemplateSource,
        special_tokens: &Map<String, Value>,
    ) -> Result<Self, TextError> {
        let TemplateSource { path, mut text } = source;
        let reasoning = if text.contains("<|channel|>") && text.contains("<|message|>") {
            // The template hides long item types as `any[]` and fails on an enum whose default
            // is not a string. OpenAI's own renderer does neither.
            text = text
                .replace(" or inner_type|length > 50", "")
                .replace("\" + param_spec.default }}", "\" ~ param_spec.default }}");
            Markers::HARMONY
        } else if text.contains("<|channel>") {
            Markers::GEMMA
        } else if text.contains(Markers::MINIMAX.open) {
            Markers::MINIMAX
        } else if text.contains(Markers::MISTRAL.open) {
            Markers::MISTRAL
        } else {
            Markers::THINK
        };
        let sandbox = Sandbox::default();
        let compiled = sandbox.run(&Job::CompileTemplate { source: text.as_str().into() });
        compiled.map_err(|fault| load_error(&path, &fault))?;
        let mut template = Self {
            path,
            source: text.clone(),
            sandbox,
            broken: OnceLock::new(),
            special_tokens: special_tokens.clone(),
            wants_parts: false,
            wants_thinking_parts: false,
            calls_in_content: None,
            efforts: Efforts::default(),
            reasoning,
            abilities: Abilities::default(),
        };
        template.learn(&text);
        template.efforts = Efforts::learn(&template, &text);
        Ok(template)
    }

    pub fn render(&self, conversation: &Conversation, open_turn: bool) -> Result<String, Fault> {
        let as_text = self.abilities.arguments_as_text;
        let to_json = |message: &Message| match self.calls_in_content {
            Some(format) => message.with_calls_in_content(format).to_json(as_text),
            None => message.to_json(as_text),
        };
        let mut messages: Vec<_> = conversation.messages.iter().map(to_json).collect();
        if self.calls_in_content == Some(CallFormat::Phi) && !conversation.tools.is_empty() {
            put_tools_in_system_message(&mut messages, &conversation.tools);
        }
        let mut variables = Value::from(self.special_tokens.clone());
        variables["messages"] = messages.into();
        variables["documents"] = Value::Null;
        for (name, value) in &conversation.kwargs {
            variables[name] = value.clone();
        }
        variables["tools"] = json!(Some(&conversation.tools).filter(|tools| !tools.is_empty()));
        if let Some(placeholder) = &conversation.placeholder {
            disguise(&mut variables["messages"], placeholder);
            disguise(&mut variables["tools"], placeholder);
            for name in conversation.kwargs.keys() {
                disguise(&mut variables[name], placeholder);
            }
        }
        if self.wants_parts || conversation.placeholder.is_some() {
            for message in variables["messages"].as_array_mut().into_iter().flatten() {
                message["content"] = self.content(message)?;
            }
        }
        if self.wants_thinking_parts {
            variables["messages"].as_array_mut().into_iter().flatten().for_each(add_thinking_part);
        }
        if self.source.contains(XML_TOOLS) && !conversation.kwargs.contains_key(XML_TOOLS) {
            variables[XML_TOOLS] = variables["tools"].clone();
        }
        variables["add_generation_prompt"] = open_turn.into();
        if let Some(thinking) = conversation.thinking {
            variables["enable_thinking"] = thinking.into();
            variables["thinking"] = thinking.into();
            if self.reasoning == Markers::MINIMAX && variables["thinking_mode"].is_null() {
                variables["thinking_mode"] = if thinking { "enabled" } else { "disabled" }.into();
            }
        }
        if let Some(asked) = &conversation.effort
            && !conversation.kwargs.contains_key("reasoning_effort")
            && let Some(effort) = self.efforts.nearest(asked, conversation.thinking)
        {
            variables["reasoning_effort"] = effort.into();
        }
        self.run(&variables)
    }

    /// Whether the template may have this name for an effort of its own.
    pub fn names_effort(&self, name: &str) -> bool {
        self.source.contains("reasoning_effort") && is_quoted(&self.source, name)
    }

    /// Renders a small conversation of our own. Unset if the template will not.
    pub fn probe(&self, conversation: &Conversation, open_turn: bool) -> Option<String> {
        match self.render(conversation, open_turn) {
            Ok(text) => Some(text),
            Err(Fault::Refused(_)) => None,
            Err(fault) => {
                self.broken.get_or_init(|| fault);
                None
            }
        }
    }

    /// Fails if a probe was lost through no fault of the template's. Call it after the last.
    pub fn check_probes(&self) -> Result<(), TextError> {
        match self.broken.get() {
            Some(fault @ Fault::Unavailable(_)) => Err(load_error(&self.path, fault)),
            _ => Ok(()),
        }
    }

    fn run(&self, variables: &Value) -> Result<String, Fault> {
        if let Some(fault) = self.broken.get() {
            return Err(fault.clone());
        }
        let source = self.source.as_str().into();
        Ok(self.sandbox.run(&Job::Render { source, variables: Cow::Borrowed(variables) })?.text)
    }

    /// Many templates look for images only in what the user says, so others get them as text.
    fn content(&self, message: &Value) -> Result<Value, Fault> {
        let texts = texts_around(message["content"].as_str().unwrap_or_default());
        if self.wants_parts || texts.len() > 1 && message["role"] == "user" {
            return Ok(as_parts(&texts));
        }
        let image = if texts.len() > 1 { self.image_text()? } else { String::new() };
        Ok(texts.join(&image).into())
    }

    /// What the template writes for an image.
    fn image_text(&self) -> Result<String, Fault> {
        let before = probe_text(0);
        let after = probe_text(1);
        let mut variables = Value::from(self.special_tokens.clone());
        variables["messages"] = json!([{"role": "user", "content": as_parts(&[&before, &after])}]);
        let text = self.run(&variables)?;
        let between = text.split_once(&before).and_then(|(_, rest)| rest.split_once(&after));
        Ok(between.unwrap_or_default().0.to_owned())
    }
}

/// Phi's template takes them from there, as text. The default content is its publisher's.
fn put_tools_in_system_message(messages: &mut Vec<Value>, tools: &[Value]) {
    if messages.first().is_none_or(|first| first["role"] != "system") {
        let content = "You are a helpful assistant with some tools.";
        messages.insert(0, json!({"role": "system", "content": content}));
    }
    let functions: Value = tools.iter().map(|tool| tool["function"].clone()).collect();
    messages[0]["tools"] = python::json(&functions).into();
}

/// Opens an answer's content with its reasoning, if it has any.
fn add_thinking_part(message: &mut Value) {
    let reasoning = message["reasoning_content"].as_str().unwrap_or_default();
    if reasoning.is_empty() || message["role"] != "assistant" {
        return;
    }
    let mut parts = vec![json!({"type": "thinking", "thinking": reasoning})];
    match message["content"].take() {
        Value::Array(others) => parts.extend(others),
        text => parts.push(json!({"type": "text", "text": text})),
    }
    message["content"] = parts.into();
}

pub fn load_error(path: &Path, fault: &Fault) -> TextError {
    match fault {
        Fault::Refused(_) => TextError::damaged(path, fault),
        Fault::PastLimit(_) | Fault::Crashed(_) => TextError::new(path, fault),
        Fault::Unavailable(_) => TextError { is_transient: true, ..TextError::new(path, fault) },
    }
}
