//! The prompts of DeepSeek V3.2, V4 and V4.1, which are published as Python code, not templates.

use super::abilities::Abilities;
use super::adapt;
use super::conversation::{Call, Conversation, Message, Role};
use super::passages::Passages;
use crate::calls::CallFormat;
use crate::python;

pub const DSML: &str = "｜DSML｜";
pub const BOS: &str = "<｜begin▁of▁sentence｜>";
pub const EOS: &str = "<｜end▁of▁sentence｜>";
pub const USER: &str = "<｜User｜>";
const ASSISTANT: &str = "<｜Assistant｜>";
/// Only V4.1 has it.
const SYSTEM: &str = "<｜System｜>";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DeepSeek {
    V32,
    V4,
    V41,
}

impl DeepSeek {
    pub fn for_model_type(model_type: &str) -> Option<Self> {
        match model_type {
            "deepseek_v32" => Some(Self::V32),
            "deepseek_v4" => Some(Self::V4),
            "deepseek_v41" => Some(Self::V41),
            _ => None,
        }
    }

    pub fn call_format(self) -> CallFormat {
        match self {
            Self::V32 => CallFormat::DeepSeekV32,
            Self::V4 => CallFormat::DeepSeekV4,
            Self::V41 => CallFormat::DeepSeekV41,
        }
    }

    pub fn abilities(self) -> Abilities {
        Abilities { later_system: self == Self::V41, ..Abilities::all(self.call_format()) }
    }

    pub fn render(
        self,
        mut conversation: Conversation,
        passages: &Passages,
        open_turn: bool,
    ) -> String {
        adapt::sort_results(&mut conversation.messages);
        let thinking = conversation.thinking != Some(false);
        let mut out = self.preamble(&conversation, thinking, passages);
        let messages = &conversation.messages;
        let last_question = messages.iter().rposition(|message| self.is_question(message.role));
        let keeps_all =
            conversation.kwargs.get("drop_thinking").is_some_and(|drops| drops == false);
        let mut previous = Role::System;
        for (index, message) in messages.iter().enumerate() {
            if previous == Role::Tool && message.role != Role::Tool && self == Self::V32 {
                out.push_str("\n</function_results>");
            }
            match message.role {
                Role::System if index == 0 => {}
                Role::System => out.extend([SYSTEM, &message.content]),
                Role::User | Role::Tool => self.write_input(message, previous, &mut out),
                Role::Assistant => {
                    let reasoning = message.reasoning.as_deref().unwrap_or_default();
                    let is_current = last_question.is_none_or(|last| index > last);
                    let survives = !conversation.tools.is_empty()
                        && (self != Self::V32 || !reasoning.is_empty());
                    out.push_str(self.turn_start(previous));
                    if thinking && (is_current || survives || keeps_all) {
                        out.extend(["<think>", reasoning]);
                    }
                    out.push_str("</think>");
                    self.write_answer(message, &mut out);
                }
            }
            previous = message.role;
        }
        if previous == Role::Tool && self == Self::V32 {
            out.push_str("\n</function_results>");
        }
        if !open_turn {
            return out;
        }
        out + self.turn_start(previous) + if thinking { "<think>" } else { "</think>" }
    }

    /// Whether a reply to it begins a new turn. V3.2 counts a tool's result as part of the
    /// assistant's.
    fn is_question(self, role: Role) -> bool {
        role != Role::Assistant && (role != Role::Tool || self != Self::V32)
    }

    fn turn_start(self, previous: Role) -> &'static str {
        if previous == Role::Tool && self == Self::V32 { "\n\n" } else { ASSISTANT }
    }

    fn write_input(self, message: &Message, previous: Role, out: &mut String) {
        let (before, [open, close]) = match (self, message.role, previous) {
            (Self::V4 | Self::V41, role, _) => (
                if matches!(previous, Role::User | Role::Tool) { "\n\n" } else { USER },
                if role == Role::Tool { ["<tool_result>", "</tool_result>"] } else { ["", ""] },
            ),
            (Self::V32, Role::Tool, _) => (
                if previous == Role::Tool { "" } else { "\n\n<function_results>" },
                ["\n<result>", "</result>"],
            ),
            // V3.2 opens an assistant turn after every input, even when none follows.
            (Self::V32, _, Role::User) => ("<｜Assistant｜></think>", [USER, ""]),
            (Self::V32, _, Role::Tool) => ("\n\n</think>", [USER, ""]),
            (Self::V32, _, _) => ("", [USER, ""]),
        };
        out.extend([before, open, &message.content, close]);
    }

    fn write_answer(self, message: &Message, out: &mut String) {
        match self {
            Self::V32 => out.push_str(&message.content),
            Self::V4 | Self::V41 => out.push_str(without_reasoning(&message.content)),
        }
        if !message.calls.is_empty() {
            let format = self.call_format();
            let block = format.layout();
            let calls: Vec<_> = message.calls.iter().map(|call| invocation(format, call)).collect();
            out.extend(["\n\n", &block.lead, &calls.join("\n"), &block.trail]);
        }
        out.push_str(EOS);
    }

    fn preamble(self, conversation: &Conversation, thinking: bool, passages: &Passages) -> String {
        let mut out = BOS.to_owned();
        let effort = conversation.effort.as_deref().filter(|_| thinking);
        let system = conversation.messages.first().filter(|first| first.role == Role::System);
        let mut needs_passages = !conversation.tools.is_empty();
        if self != Self::V41 {
            out.extend(effort.and_then(|effort| passages.efforts.get(effort)).map(String::as_str));
            needs_passages |= matches!(effort, Some("high" | "max"));
        } else if thinking {
            out.extend([SYSTEM, &numbered_effort(effort)]);
        } else if system.is_some() || !conversation.tools.is_empty() {
            out.push_str(SYSTEM);
        }
        if needs_passages {
            passages.warn_if_missing();
        }
        out.extend(system.map(|system| system.content.as_str()));
        if !conversation.tools.is_empty() {
            let schemas = conversation.tools.iter().map(|tool| python::json(&tool["function"]));
            let [before, after] = &passages.tools;
            out.extend(["\n\n", before, &schemas.collect::<Vec<_>>().join("\n"), after]);
        }
        out
    }
}

/// V4.1 is told a number whenever it thinks. Its publisher names three, and defaults to the middle.
fn numbered_effort(effort: Option<&str>) -> String {
    let number = match effort {
        Some("minimal" | "low") => 50,
        Some("xhigh" | "max") => 100,
        _ => 75,
    };
    format!(
        "Reasoning Effort: {number} (range 1-100, the higher the value, the more thorough the \
         reasoning)\n\n"
    )
}

/// Some clients send earlier reasoning back inside the answer.
fn without_reasoning(answer: &str) -> &str {
    answer.split_once("</think>").map_or(answer, |(_, answer)| answer.trim_start_matches('\n'))
}

fn invocation(format: CallFormat, call: &Call) -> String {
    let parameters = call.arguments.as_object().into_iter().flatten().map(|(key, value)| {
        let text = value.as_str().map_or_else(|| python::json(value), str::to_owned);
        let (open, close) = format.around_argument(key, value.is_string());
        [&open, &text, close.trim_end()].concat()
    });
    let parameters = parameters.collect::<Vec<_>>().join("\n");
    let (open, close) = format.around_call(&call.name);
    format!("{open}{parameters}\n{close}")
}
