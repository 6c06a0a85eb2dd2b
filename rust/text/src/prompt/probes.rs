//! Learns what a template can do, by rendering small conversations.

use serde_json::{Value, json};

use super::abilities::SchemaAbilities;
use super::adapt::for_format;
use super::conversation::{Call, Conversation, Message, Role};
use super::schemas::describe_each_parameter;
use super::template::{Template, XML_TOOLS};
use crate::calls::{CallFormat, Tools};
use crate::reply::Markers;

const PROBE_TOOL: &str = "probe_tool";
const PROBE_DESCRIPTION: &str = "probe description";
const PROBE_RESULT: &str = "probe result";
const PROBE_FIELD: &str = "probe_field";

/// What marks a template that offers tools and writes no calls, and the format of its model's.
const UNWRITTEN_FORMATS: &[(&str, CallFormat)] = &[
    (XML_TOOLS, CallFormat::Json),
    // LFM2, and the first templates of LFM2.5.
    ("<|tool_list_start|>", CallFormat::Pythonic),
    ("List of tools: [", CallFormat::Pythonic),
    ("<|header_start|>", CallFormat::Llama4),
    ("<|/tool|>", CallFormat::Phi),
    ("<|tool_call|> followed by a JSON list", CallFormat::Granite3),
];

/// One message of a probe. Each holds its own `probe_text`, a call as its argument.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Step {
    System,
    User,
    Assistant,
    Calling,
    Returned,
}

use Step::{Assistant, Calling, Returned, System, User};

impl Template {
    pub(super) fn learn(&mut self, source: &str) {
        self.learn_content();
        self.learn_roles();
        if self.reasoning == Markers::MISTRAL && !self.writes_reasoning() {
            self.wants_thinking_parts = true;
            self.wants_thinking_parts = self.writes_reasoning();
        }
        self.abilities.no_think_command = source.contains("/no_think") && self.ignores_thinking();
        self.learn_calls(source);
        if self.abilities.calls.is_none() {
            self.learn_calls_in_content(source);
        }
        self.learn_turns_with_calls();
        if self.abilities.declares_tools {
            self.learn_schemas();
        }
    }

    /// What the template writes after the assistant's last word.
    pub fn turn_ending(&self) -> Option<String> {
        let text = self.probe(&probe(&[User, Assistant]), false)?;
        Some(text.rsplit_once(&probe_text(1))?.1.trim_start().to_owned())
    }

    fn learn_content(&mut self) {
        if !self.keeps_in_order(&[User]) {
            self.wants_parts = true;
            self.wants_parts = self.keeps_in_order(&[User]);
        }
    }

    fn learn_roles(&mut self) {
        self.abilities.system = self.keeps_in_order(&[System, User]);
        self.abilities.later_system = self.keeps_in_order(&[User, Assistant, System, User]);
        self.abilities.repeated_roles = self.keeps_in_order(&[User, User]);
        self.abilities.greeting = self.keeps_in_order(&[Assistant, User]);
        self.abilities.no_user = self.keeps_in_order(&[System]);
        let mut empty = probe(&[User, Assistant, User]);
        empty.messages[..2].iter_mut().for_each(|message| message.content.clear());
        self.abilities.empty_messages = self.probe(&empty, true).is_some();
    }

    fn learn_turns_with_calls(&mut self) {
        let Some(format) = self.abilities.calls else {
            // Calls and results become the assistant's and the user's text.
            self.abilities.system_with_results = true;
            self.abilities.user_after_result = true;
            self.abilities.orphan_results = true;
            return;
        };
        self.abilities.system_with_results =
            self.keeps_in_order(&[System, User, Calling, Returned]);
        self.abilities.opening_call = self.keeps_in_order(&[Calling, Returned, User]);
        self.abilities.user_after_result = self.keeps_in_order(&[User, Calling, Returned, User]);
        self.abilities.orphan_results =
            self.keeps_in_order(&[User, Assistant, Returned, Assistant, User, Returned]);

        let mut chat = probe(&[User, Calling, Returned, Assistant, User]);
        chat.messages[1].content = PROBE_FIELD.into();
        for_format(&mut chat, format);
        let text = self.probe(&chat, true).unwrap_or_default();
        self.abilities.text_with_calls = text.contains(PROBE_FIELD);
    }

    fn learn_schemas(&mut self) {
        let shows = |mut parameters: Value| {
            describe_each_parameter(&mut parameters);
            let chat = Conversation { tools: vec![tool(parameters)], ..probe(&[User]) };
            self.probe(&chat, true).is_some_and(|text| text.contains(PROBE_FIELD))
        };
        let object = |name: &str, field| json!({"type": "object", "properties": {name: field}});
        let nested = object(PROBE_FIELD, json!({"type": "string"}));
        let union = |key: &str| object("key", json!({key: [nested, {"type": "string"}]}));
        let mut referring = object("key", json!({"$ref": "#/$defs/Nested"}));
        referring["$defs"] = json!({"Nested": nested});
        let described = json!({"type": "string", "description": PROBE_FIELD});
        self.abilities.schemas = SchemaAbilities {
            references: shows(referring),
            any_of: shows(union("anyOf")),
            one_of: shows(union("oneOf")),
            keyword_names: shows(object("description", described.clone()))
                || !shows(object("key", described)),
        };
    }

    fn writes_reasoning(&self) -> bool {
        let mut chat = probe(&[User, Assistant, User]);
        chat.messages[1].reasoning = Some(PROBE_FIELD.into());
        let written = [self.reasoning.open, PROBE_FIELD].concat();
        self.probe(&chat, true).is_some_and(|text| text.contains(&written))
    }

    fn ignores_thinking(&self) -> bool {
        let render = |thinking| {
            self.probe(&Conversation { thinking: Some(thinking), ..probe(&[User]) }, true)
        };
        render(true) == render(false)
    }

    fn keeps_in_order(&self, steps: &[Step]) -> bool {
        let mut chat = probe(steps);
        if let Some(format) = self.abilities.calls {
            for_format(&mut chat, format);
        }
        let text = self.probe(&chat, true).unwrap_or_default();
        let places: Option<Vec<_>> = (0..steps.len()).map(|i| text.find(&probe_text(i))).collect();
        places.is_some_and(|places| places.is_sorted())
    }

    /// The template's format is the one whose parser reads back a call that the template wrote.
    fn learn_calls(&mut self, source: &str) {
        let formats = match self.reasoning {
            Markers::HARMONY => &[CallFormat::Harmony][..],
            _ => &CallFormat::DETECTABLE,
        };
        for arguments_as_text in [false, true] {
            self.abilities.arguments_as_text = arguments_as_text;
            for &format in
                formats.iter().filter(|f| f.header().is_none_or(|it| source.contains(it)))
            {
                let Some(text) = self.round_trip(format, 1) else { continue };
                // Mistral's two formats share a parser, but a grammar must write the right one.
                let is_named = format == CallFormat::Mistral && text.contains("[ARGS]");
                let format = if is_named { CallFormat::MistralNamed } else { format };
                self.abilities.calls = Some(format);
                self.abilities.declares_tools = text.contains(PROBE_DESCRIPTION);
                self.abilities.parallel_calls = self.round_trip(format, 2).is_some();
                return;
            }
        }
    }

    fn learn_calls_in_content(&mut self, source: &str) {
        let known = UNWRITTEN_FORMATS.iter().copied().find(|(mark, _)| source.contains(mark));
        let Some((_, format)) = known else { return };
        self.calls_in_content = Some(format);
        if self.round_trip(format, 2).is_some_and(|text| text.contains(PROBE_DESCRIPTION)) {
            self.abilities.calls = Some(format);
            self.abilities.declares_tools = true;
            self.abilities.parallel_calls = true;
        } else {
            self.calls_in_content = None;
        }
    }

    /// Renders a turn with `count` calls, and returns the text if all of them survive in it.
    fn round_trip(&self, format: CallFormat, count: usize) -> Option<String> {
        let mut conversation = parallel_probe(count);
        for_format(&mut conversation, format);
        let text = self.probe(&conversation, true)?;
        let tools = Tools::new(&conversation.tools);
        let turn = text.rsplit_once(&probe_text(0))?.1;
        let survives = |index: usize| {
            let arguments = format!("{{\"key\": \"value {index}\"}}");
            let parses = |text: &str| {
                let (_, calls) = format.extract(text, &tools, false);
                calls.iter().any(|call| call.name == PROBE_TOOL && call.arguments == arguments)
            };
            let parses_from =
                |opener: char| turn.match_indices(opener).any(|(at, _)| parses(&turn[at..]));
            match format {
                CallFormat::Harmony => turn.contains(&format!("value {index}")),
                CallFormat::Llama | CallFormat::Llama4Json => parses_from('{'),
                CallFormat::Llama4 => parses_from('['),
                _ => parses(turn),
            }
        };
        ((0..count).all(survives) && turn.contains(PROBE_RESULT)).then_some(text)
    }
}

pub fn probe_text(index: usize) -> String {
    format!("probe message {index}")
}

/// It offers a tool if it has a call.
pub fn probe(steps: &[Step]) -> Conversation {
    let message = |(index, step): (usize, &Step)| match step {
        System => Message::new(Role::System, probe_text(index)),
        User => Message::new(Role::User, probe_text(index)),
        Assistant => Message::new(Role::Assistant, probe_text(index)),
        Calling => calling(vec![call(0, probe_text(index))]),
        Returned => result(0, probe_text(index)),
    };
    Conversation {
        messages: steps.iter().enumerate().map(message).collect(),
        tools: steps.contains(&Calling).then(simple_tool).into_iter().collect(),
        ..Conversation::default()
    }
}

fn parallel_probe(count: usize) -> Conversation {
    let mut conversation = Conversation { tools: vec![simple_tool()], ..probe(&[User]) };
    let calls = (0..count).map(|index| call(index, format!("value {index}")));
    conversation.messages.push(calling(calls.collect()));
    conversation.messages.extend((0..count).map(|index| result(index, PROBE_RESULT.into())));
    conversation
}

fn tool(parameters: Value) -> Value {
    let function =
        json!({"name": PROBE_TOOL, "description": PROBE_DESCRIPTION, "parameters": parameters});
    json!({"type": "function", "function": function})
}

fn simple_tool() -> Value {
    let properties = json!({"key": {"type": "string", "description": "A key."}});
    tool(json!({"type": "object", "properties": properties, "required": ["key"]}))
}

fn call(number: usize, value: String) -> Call {
    let id = Some(format!("call{number}"));
    Call { id, name: PROBE_TOOL.into(), arguments: json!({"key": value}) }
}

fn calling(calls: Vec<Call>) -> Message {
    Message { calls, ..Message::new(Role::Assistant, "") }
}

fn result(number: usize, text: String) -> Message {
    Message { call_id: Some(format!("call{number}")), ..Message::new(Role::Tool, text) }
}
