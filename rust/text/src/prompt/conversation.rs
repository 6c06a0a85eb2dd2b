//! Checks a chat and brings the many shapes that clients send into one.

use exo_types::generation::{Chat, GenerationError};
use serde_json::{Map, Value, json};

use crate::python;

/// With the levels of its message, this stays within the 128 that the sandbox can parse.
const MAX_ARGUMENT_DEPTH: usize = 100;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Role {
    System,
    #[default]
    User,
    Assistant,
    Tool,
}

#[derive(Clone, Debug, Default)]
pub struct Message {
    pub role: Role,
    pub content: String,
    pub reasoning: Option<String>,
    pub name: Option<String>,
    pub calls: Vec<Call>,
    /// The call that a tool message answers.
    pub call_id: Option<String>,
}

#[derive(Clone, Debug)]
pub struct Call {
    pub id: Option<String>,
    pub name: String,
    /// Always an object.
    pub arguments: Value,
}

#[derive(Clone, Debug, Default)]
pub struct Conversation {
    /// At most the first of the leading messages is a system message.
    pub messages: Vec<Message>,
    /// In OpenAI's nested form.
    pub tools: Vec<Value>,
    pub thinking: Option<bool>,
    pub effort: Option<String>,
    /// What the template writes for an image, if there are any.
    pub placeholder: Option<String>,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self { role, content: content.into(), ..Self::default() }
    }

    /// Adds `text` to the content, with `separator` between them if both have any.
    pub fn append(&mut self, separator: &str, text: &str) {
        if !self.content.is_empty() && !text.is_empty() {
            self.content.push_str(separator);
        }
        self.content.push_str(text);
    }

    /// The message as a template expects it.
    pub fn to_json(&self, arguments_as_text: bool) -> Value {
        let role = match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let calls = self.calls.iter().map(|call| {
            let arguments = match arguments_as_text {
                true => python::json(&call.arguments).into(),
                false => call.arguments.clone(),
            };
            let function = json!({"name": call.name, "arguments": arguments});
            without_nulls(json!({"id": call.id, "type": "function", "function": function}))
        });
        without_nulls(json!({
            "role": role,
            "content": self.content,
            "reasoning_content": self.reasoning,
            "thinking": self.reasoning,
            "name": self.name,
            "tool_calls": Some(calls.collect::<Vec<_>>()).filter(|calls| !calls.is_empty()),
            "tool_call_id": self.call_id,
        }))
    }
}

/// Templates test whether a key is present, so an absent value must have none.
fn without_nulls(mut object: Value) -> Value {
    if let Some(fields) = object.as_object_mut() {
        fields.retain(|_, value| !value.is_null());
    }
    object
}

impl Conversation {
    /// `given` replaces the chat's own messages.
    pub fn new(chat: &Chat, given: &[Value]) -> Result<Self, GenerationError> {
        if given.is_empty() {
            return Err(GenerationError::invalid("messages", "messages must not be empty"));
        }
        let mut messages: Vec<Message> = Vec::new();
        for message in each("messages", given, message)? {
            match messages.as_mut_slice() {
                [first] if first.role == Role::System && message.role == Role::System => {
                    first.append("\n", &message.content)
                }
                _ => messages.push(message),
            }
        }
        Ok(Self {
            messages,
            tools: each("tools", &chat.tools, tool)?,
            thinking: chat.enable_thinking,
            effort: chat.reasoning_effort.clone(),
            placeholder: None,
        })
    }

    /// Removes a final assistant message, which the model is to continue.
    pub fn take_unfinished(&mut self) -> Option<Message> {
        self.messages.pop_if(|last| last.role == Role::Assistant && last.calls.is_empty())
    }

    /// Adds text to the leading system message, making one if there is none.
    pub fn extend_system(&mut self, text: &str) {
        match self.messages.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => system.append("\n\n", text),
            None => self.messages.insert(0, Message::new(Role::System, text)),
        }
    }
}

/// A fault, written to follow the path of the value that has it: `.role must be …`.
type Checked<T> = Result<T, String>;

fn each<T>(
    field: &str,
    values: &[Value],
    check: fn(&Value) -> Checked<T>,
) -> Result<Vec<T>, GenerationError> {
    indexed(field, values, check).map_err(|fault| GenerationError::invalid(field, fault))
}

fn indexed<T>(path: &str, values: &[Value], check: fn(&Value) -> Checked<T>) -> Checked<Vec<T>> {
    let checked = values.iter().map(check).enumerate();
    checked.map(|(index, item)| item.map_err(|fault| format!("{path}[{index}]{fault}"))).collect()
}

fn message(message: &Value) -> Checked<Message> {
    if !message.is_object() {
        return Err(" must be an object with a role and content".into());
    }
    let role = match message["role"].as_str() {
        Some("system" | "developer") => Role::System,
        Some("user") => Role::User,
        Some("assistant") => Role::Assistant,
        Some("tool" | "function") => Role::Tool,
        _ => return Err(".role must be system, developer, user, assistant or tool".into()),
    };
    if message["images"].as_array().is_some_and(|images| !images.is_empty()) {
        return Err(".images holds an image, which must be an image_url part of content".into());
    }
    let content = match &message["content"] {
        Value::Null => String::new(),
        data if role == Role::Tool && is_data(data) => python::json(data),
        Value::Array(parts) => indexed(".content", parts, part)?.join("\n"),
        single => part(single).map_err(|fault| format!(".content{fault}"))?,
    };
    let mut calls = match &message["tool_calls"] {
        Value::Null => Vec::new(),
        Value::Array(calls) => indexed(".tool_calls", calls, call)?,
        _ => return Err(".tool_calls must be a list".into()),
    };
    if let legacy @ Value::Object(_) = &message["function_call"] {
        calls.push(call(legacy).map_err(|fault| format!(".function_call{fault}"))?);
    }
    if role != Role::Assistant && !calls.is_empty() {
        return Err(" has tool calls, which only an assistant message may".into());
    }
    let reasoning = text(message, "reasoning_content")?
        .or_else(|| message["thinking"].as_str().or(message["reasoning"].as_str()).map(Into::into));
    let name = text(message, "name")?;
    let call_id = text(message, "tool_call_id")?;
    Ok(Message { role, content, reasoning, name, calls, call_id })
}

fn text(object: &Value, key: &str) -> Checked<Option<String>> {
    match &object[key] {
        Value::Null => Ok(None),
        Value::String(text) => Ok(Some(text.clone())),
        _ => Err(format!(".{key} must be a string")),
    }
}

/// Whether a tool's result is JSON of its own, rather than text or content parts.
fn is_data(content: &Value) -> bool {
    match content {
        Value::Array(items) => !items.is_empty() && items.iter().all(is_data),
        Value::String(_) => false,
        other => !other["type"].is_string(),
    }
}

pub fn is_image(part: &Value) -> bool {
    matches!(part["type"].as_str(), Some("image" | "image_url" | "input_image"))
}

fn part(part: &Value) -> Checked<String> {
    let key = match (part, part["type"].as_str()) {
        (Value::String(text), _) => return Ok(text.clone()),
        (_, Some("text" | "input_text" | "output_text")) => "text",
        (_, Some("refusal")) => "refusal",
        (_, Some(other)) => return Err(format!(" has the unsupported type \"{other:.40}\"")),
        (_, None) => return Err(" must be a string, or a part with a type".into()),
    };
    text(part, key)?.ok_or_else(|| format!(".{key} is missing"))
}

/// The `function` of a tool or call, or the value itself in the flat form, with its name.
fn function(value: &Value) -> Checked<(&Map<String, Value>, &str)> {
    let function = value.get("function").unwrap_or(value);
    let name = function["name"].as_str().filter(|name| !name.is_empty());
    function.as_object().zip(name).ok_or_else(|| " must be a function with a name".into())
}

fn call(call: &Value) -> Checked<Call> {
    let (function, name) = function(call)?;
    let arguments = match function.get("arguments").unwrap_or(&Value::Null) {
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        // A model once wrote these. Refusing them would end the conversation for good.
        Value::String(text) => match serde_json::from_str(text) {
            Ok(object @ Value::Object(_)) if depth(&object) <= MAX_ARGUMENT_DEPTH => object,
            _ => json!({"arguments": text}),
        },
        object @ Value::Object(_) => object.clone(),
        _ => return Err(" must have an object, or its JSON text, as arguments".into()),
    };
    Ok(Call { id: text(call, "id")?, name: name.to_owned(), arguments })
}

fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}

fn tool(tool: &Value) -> Checked<Value> {
    if tool.get("type").is_some_and(|kind| kind != "function") {
        return Err(".type must be \"function\"".into());
    }
    let mut function = function(tool)?.0.clone();
    function.retain(|key, value| key != "type" && !value.is_null());
    if function.get("description").is_some_and(|text| !text.is_string()) {
        return Err(" must have a string as its description".into());
    }
    if function.get("parameters").is_some_and(|schema| !schema.is_object()) {
        return Err(" must have a JSON Schema object as its parameters".into());
    }
    // The client's order of keys is kept, because templates print it.
    let mut nested = if tool["function"].is_object() { tool.clone() } else { json!({}) };
    nested["type"] = "function".into();
    nested["function"] = function.into();
    Ok(nested)
}
