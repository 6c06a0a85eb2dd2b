//! A model's own chat template, and what it can do, learned by rendering small conversations.

use std::borrow::Cow;
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

use serde_json::{Map, Value, json};

use super::adapt::Abilities;
use super::attachments::{as_parts, disguise, texts_around};
use super::conversation::{Call, Conversation, Message, Role};
use crate::calls::{CallFormat, Tools};
use crate::files::{TemplateSource, TextError};
use crate::reply::Markers;
use crate::sandbox::{Fault, Job, Sandbox};

const PROBE_TOOL: &str = "probe_tool";
const PROBE_DESCRIPTION: &str = "probe description";
const PROBE_RESULT: &str = "probe result";

pub struct Template {
    path: PathBuf,
    source: String,
    sandbox: Sandbox,
    /// Why a probe did not run to its end. What was learned is then wrong, so chats are refused.
    broken: OnceLock<Fault>,
    special_tokens: Map<String, Value>,
    /// Whether it loses content that is a string rather than a list of parts.
    wants_parts: bool,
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
            reasoning,
            abilities: Abilities::default(),
        };
        template.learn_content();
        template.learn_roles();
        template.abilities.no_think_command =
            text.contains("/no_think") && template.ignores_thinking();
        template.learn_tools(text.contains("<|start_header_id|>"));
        Ok(template)
    }

    pub fn render(&self, conversation: &Conversation, open_turn: bool) -> Result<String, Fault> {
        let as_text = self.abilities.arguments_as_text;
        let messages: Vec<_> = conversation.messages.iter().map(|m| m.to_json(as_text)).collect();
        let mut variables = Value::from(self.special_tokens.clone());
        variables["messages"] = messages.into();
        variables["tools"] = json!(Some(&conversation.tools).filter(|tools| !tools.is_empty()));
        if let Some(placeholder) = &conversation.placeholder {
            disguise(&mut variables["messages"], placeholder);
            disguise(&mut variables["tools"], placeholder);
        }
        if self.wants_parts || conversation.placeholder.is_some() {
            for message in variables["messages"].as_array_mut().into_iter().flatten() {
                message["content"] = self.content(message)?;
            }
        }
        variables["documents"] = Value::Null;
        variables["add_generation_prompt"] = open_turn.into();
        if let Some(thinking) = conversation.thinking {
            variables["enable_thinking"] = thinking.into();
            variables["thinking"] = thinking.into();
        }
        if let Some(effort) = &conversation.effort {
            variables["reasoning_effort"] = effort.as_str().into();
        }
        self.run(&variables)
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

    /// What the template writes after the assistant's last word.
    pub fn turn_ending(&self) -> Option<String> {
        let text = self.probe(&probe(&[Role::User, Role::Assistant]), false)?;
        Some(text.rsplit_once(&probe_text(1))?.1.trim_start().to_owned())
    }

    fn learn_content(&mut self) {
        if !self.keeps_in_order(&[Role::User]) {
            self.wants_parts = true;
            self.wants_parts = self.keeps_in_order(&[Role::User]);
        }
    }

    fn learn_roles(&mut self) {
        use Role::{Assistant, System, User};
        self.abilities.system = self.keeps_in_order(&[System, User]);
        self.abilities.later_system = self.keeps_in_order(&[User, Assistant, System, User]);
        self.abilities.repeated_roles = self.keeps_in_order(&[User, User]);
    }

    fn ignores_thinking(&self) -> bool {
        let render = |thinking| {
            self.probe(&Conversation { thinking: Some(thinking), ..probe(&[Role::User]) }, true)
        };
        render(true) == render(false)
    }

    fn keeps_in_order(&self, roles: &[Role]) -> bool {
        let text = self.probe(&probe(roles), true).unwrap_or_default();
        let places: Option<Vec<_>> = (0..roles.len()).map(|i| text.find(&probe_text(i))).collect();
        places.is_some_and(|places| places.is_sorted())
    }

    /// The template's format is the one whose parser reads back a call that the template wrote.
    fn learn_tools(&mut self, has_llama_headers: bool) {
        let formats = match self.reasoning {
            Markers::HARMONY => &[CallFormat::Harmony][..],
            _ => &CallFormat::DETECTABLE,
        };
        for arguments_as_text in [false, true] {
            self.abilities.arguments_as_text = arguments_as_text;
            for &format in formats.iter().filter(|f| has_llama_headers || !f.is_bare_json()) {
                let Some(text) = self.round_trip(format, 1) else { continue };
                self.abilities.calls = Some(format);
                self.abilities.declares_tools = text.contains(PROBE_DESCRIPTION);
                self.abilities.parallel_calls = self.round_trip(format, 2).is_some();
                return;
            }
        }
    }

    /// Renders a turn with `count` calls, and returns the text if all of them survive in it.
    fn round_trip(&self, format: CallFormat, count: usize) -> Option<String> {
        let mut conversation = tool_probe(count);
        super::adapt::for_format(&mut conversation, format);
        let text = self.probe(&conversation, true)?;
        let tools = Tools::new(&conversation.tools);
        let turn = text.rsplit_once(&probe_text(0))?.1;
        let survives = |index: usize| {
            let arguments = format!("{{\"key\": \"value {index}\"}}");
            let parses = |text: &str| {
                let (_, calls) = format.extract(text, &tools, false);
                calls.iter().any(|call| call.name == PROBE_TOOL && call.arguments == arguments)
            };
            match format {
                CallFormat::Harmony => turn.contains(&format!("value {index}")),
                CallFormat::Llama => turn.match_indices('{').any(|(at, _)| parses(&turn[at..])),
                _ => parses(turn),
            }
        };
        ((0..count).all(survives) && turn.contains(PROBE_RESULT)).then_some(text)
    }
}

fn load_error(path: &Path, fault: &Fault) -> TextError {
    match fault {
        Fault::Refused(_) => TextError::damaged(path, fault),
        Fault::PastLimit(_) | Fault::Crashed(_) => TextError::new(path, fault),
        Fault::Unavailable(_) => TextError { is_transient: true, ..TextError::new(path, fault) },
    }
}

fn probe_text(index: usize) -> String {
    format!("probe message {index}")
}

fn probe(roles: &[Role]) -> Conversation {
    let messages = roles.iter().enumerate().map(|(i, &role)| Message::new(role, probe_text(i)));
    Conversation { messages: messages.collect(), ..Conversation::default() }
}

fn tool_probe(count: usize) -> Conversation {
    let mut conversation = probe(&[Role::User]);
    conversation.tools.push(json!({"type": "function", "function": {
        "name": PROBE_TOOL,
        "description": PROBE_DESCRIPTION,
        "parameters": {
            "type": "object",
            "properties": {"key": {"type": "string", "description": "A key."}},
            "required": ["key"],
        },
    }}));
    let id = |index| Some(format!("call{index}"));
    let calls = (0..count).map(|index| {
        let arguments = json!({"key": format!("value {index}")});
        Call { id: id(index), name: PROBE_TOOL.into(), arguments }
    });
    let results = (0..count)
        .map(|index| Message { call_id: id(index), ..Message::new(Role::Tool, PROBE_RESULT) });
    let turn = Message { calls: calls.collect(), ..Message::new(Role::Assistant, "") };
    conversation.messages.push(turn);
    conversation.messages.extend(results);
    conversation
}
