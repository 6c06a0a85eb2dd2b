//! The prompts of Kimi K3, which are published as Python code, not as a template.

use std::path::PathBuf;
use std::sync::Once;

use serde_json::Value;

use super::abilities::Abilities;
use super::adapt;
use super::conversation::{Call, Conversation, Message, Role};
use super::passages::read_literal;
use crate::calls::CallFormat;
use crate::files::{self, ModelFiles};
use crate::python::{self, JsonStyle};
use crate::sandbox::Fault;
use crate::xtml::{END_OF_MESSAGE, element, open};

const SCRIPT: &str = "encoding_k3.py";
const EFFORTS: [&str; 3] = ["low", "high", "max"];

/// What comes before and after the variable part of a passage.
type Passage = [String; 2];

/// The fixed passages are Moonshot's text, so they are taken from its script, which is never run.
pub struct KimiK3 {
    tools: Passage,
    effort: Passage,
    /// The script, if the folder lacks it.
    missing: Option<(PathBuf, Once)>,
}

impl KimiK3 {
    pub fn load(files: &ModelFiles) -> Self {
        let path = files.dir.join(SCRIPT);
        let script = files::read(&path).ok().flatten();
        script.as_deref().and_then(Self::from_script).unwrap_or_else(|| Self {
            tools: ["You can call these tools:\n```json\n", "\n```"].map(Into::into),
            effort: ["`thinking_effort=", "`"].map(Into::into),
            missing: Some((path, Once::new())),
        })
    }

    fn from_script(script: &str) -> Option<Self> {
        Some(Self {
            tools: passage_at(&script[script.find("\"# Tools")?..])?,
            effort: passage_at(script.split_once("\"thinking-effort\",")?.1)?,
            missing: None,
        })
    }

    pub fn abilities() -> Abilities {
        Abilities { orphan_results: false, ..Abilities::all(CallFormat::Xtml) }
    }

    pub fn render(&self, mut conversation: Conversation, open_turn: bool) -> Result<String, Fault> {
        adapt::sort_results(&mut conversation.messages);
        let thinking = conversation.thinking != Some(false);
        let mut out = String::new();
        if !conversation.tools.is_empty() {
            out += &self.setting("tool-declare", &self.tools, &sorted_json(&conversation.tools));
        }
        if thinking {
            out += &self.setting("thinking-effort", &self.effort, effort(&conversation)?);
        }
        let mut unanswered = [].iter().zip(1..);
        for message in &conversation.messages {
            let speaker = |role| {
                let name = message.name.as_deref().filter(|name| !name.is_empty());
                [("role", role)]
                    .into_iter()
                    .chain(name.map(|name| ("name", name)))
                    .collect::<Vec<_>>()
            };
            out += &match message.role {
                Role::System => write_message(&speaker("system"), &message.content),
                Role::User => write_message(&speaker("user"), &message.content),
                Role::Assistant => {
                    unanswered = message.calls.iter().zip(1usize..);
                    write_message(&speaker("assistant"), &answer(message, thinking))
                }
                Role::Tool => {
                    let (call, index) = unanswered
                        .next()
                        .ok_or_else(|| Fault::Refused("a result has no call".into()))?;
                    let index = index.to_string();
                    let attributes = [("role", "tool"), ("tool", &call.name), ("index", &index)];
                    write_message(&attributes, &message.content)
                }
            };
        }
        if open_turn {
            out += &open("message", &[("role", "assistant")]);
            out += &open(if thinking { "think" } else { "response" }, &[]);
        }
        Ok(out)
    }

    /// A system message that gives one of the request's settings.
    fn setting(&self, kind: &str, [before, after]: &Passage, value: &str) -> String {
        if let Some((script, warned)) = &self.missing {
            warned.call_once(|| {
                tracing::warn!(
                    "{} is missing or unreadable, so this model is told of tools and reasoning \
                     effort in other words than it was trained with. Copy it from the publisher's \
                     repository",
                    script.display()
                );
            });
        }
        write_message(&[("role", "system"), ("type", kind)], &[before, value, after].concat())
    }
}

/// The adjacent string literals that start `source`, on either side of their one `{field}`.
fn passage_at(mut source: &str) -> Option<Passage> {
    let mut text = String::new();
    while !source.trim_start().starts_with([',', ')']) {
        source = read_literal(source.trim_start().trim_start_matches('f'), &mut text)?;
    }
    let (before, rest) = text.split_once('{')?;
    Some([before.into(), rest.split_once('}')?.1.into()])
}

/// The nearest that the model knows, unless the chat gives one under the publisher's own name.
fn effort(conversation: &Conversation) -> Result<&'static str, Fault> {
    if let Some(given) = conversation.kwargs.get("thinking_effort").filter(|it| !it.is_null()) {
        let fault =
            || Fault::Refused(format!("thinking_effort must be one of {}", EFFORTS.join(", ")));
        return EFFORTS.into_iter().find(|known| given == known).ok_or_else(fault);
    }
    Ok(match conversation.effort.as_deref() {
        Some("none" | "minimal" | "low") => "low",
        Some("medium" | "high") => "high",
        _ => "max",
    })
}

fn sorted_json(tools: &[Value]) -> String {
    let mut tools = Value::from(tools);
    tools.sort_all_objects();
    JsonStyle { separators: Some((",".into(), ":".into())), ..JsonStyle::default() }.dumps(&tools)
}

fn write_message(attributes: &[(&str, &str)], body: &str) -> String {
    element("message", attributes, body) + END_OF_MESSAGE
}

/// The reasoning of every earlier turn stays, while thinking is on.
fn answer(message: &Message, thinking: bool) -> String {
    let mut out = String::new();
    if thinking {
        let reasoning = message.reasoning.as_deref().filter(|text| !text.trim().is_empty());
        out += &element("think", &[], reasoning.unwrap_or_default());
    }
    out += &element("response", &[], &message.content);
    if !message.calls.is_empty() {
        out += &element("tools", &[], &message.calls.iter().zip(1..).map(call).collect::<String>());
    }
    out
}

fn call((call, index): (&Call, usize)) -> String {
    let arguments = call.arguments.as_object().into_iter().flatten().map(|(key, value)| {
        let kind = match value {
            Value::Null => "null",
            Value::Bool(_) => "boolean",
            Value::Number(_) => "number",
            Value::String(_) => "string",
            Value::Array(_) => "array",
            Value::Object(_) => "object",
        };
        let text = value.as_str().map_or_else(|| python::json(value), str::to_owned);
        element("argument", &[("key", key), ("type", kind)], &text)
    });
    let attributes = [("tool", call.name.as_str()), ("index", &index.to_string())];
    element("call", &attributes, &arguments.collect::<String>())
}
