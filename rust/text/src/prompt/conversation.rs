//! A chat in the one shape that the rest of this module works on.

use serde_json::{Map, Value, json};

use super::marks;
use crate::calls::CallFormat;
use crate::python;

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
    /// More variables for the template.
    pub kwargs: Map<String, Value>,
    /// Whether the messages follow earlier turns that the client gave as tokens.
    pub follows_context: bool,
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

    /// Takes over all that `next` says and calls.
    pub fn absorb(&mut self, next: &mut Self) {
        // A template that finds the end of reasoning in the second text would drop the first.
        if self.role == Role::Assistant && !self.content.is_empty() {
            next.content = marks::hide_tags(&next.content);
        }
        self.append("\n\n", &next.content);
        self.calls.append(&mut next.calls);
        if let Some(reasoning) = next.reasoning.take() {
            self.add_reasoning(&reasoning);
        }
    }

    pub fn add_reasoning(&mut self, text: &str) {
        let reasoning = self.reasoning.get_or_insert_default();
        if !reasoning.is_empty() && !text.is_empty() {
            reasoning.push_str("\n\n");
        }
        reasoning.push_str(text);
    }

    /// For a template that would leave the calls out.
    pub fn with_calls_in_content(&self, format: CallFormat) -> Self {
        let mut message = Self { calls: Vec::new(), ..self.clone() };
        if !self.calls.is_empty() {
            let calls = self.calls.iter().map(|call| (call.name.as_str(), &call.arguments));
            message.append("\n", &marks::hide_tags(&format.write_calls(calls)));
        }
        message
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
    /// Adds text to the leading system message, making one if there is none.
    pub fn extend_system(&mut self, text: &str) {
        match self.messages.first_mut().filter(|first| first.role == Role::System) {
            Some(system) => system.append("\n\n", text),
            None => self.messages.insert(0, Message::new(Role::System, text)),
        }
    }
}
