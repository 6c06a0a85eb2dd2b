//! gpt-oss replies: messages of the form `<|start|>HEADER<|message|>BODY<|end|>`, whose header
//! names a channel and perhaps a recipient. The prompt supplies the first `<|start|>assistant`.

use std::mem::take;
use std::sync::Arc;

use exo_types::generation::ToolCall;

use super::scanner::Scanner;
use super::{Delta, Opening, Syntax};
use crate::calls::Quoting;

const MESSAGE: &str = "<|message|>";
const CHANNEL: &str = "<|channel|>";
const BODY_ENDS: [&str; 4] = ["<|end|>", "<|call|>", "<|return|>", "<|start|>"];
/// Past this, the model is not writing a header but text.
const MAX_HEADER_BYTES: usize = 256;

enum Part {
    Header,
    Reasoning,
    Text,
    Call { recipient: String },
}

pub struct Harmony {
    syntax: Arc<Syntax>,
    part: Part,
    body_end: Scanner,
    /// The header so far, or the arguments of a call.
    held: String,
    quoting: Quoting,
    calls: Vec<ToolCall>,
    has_reasoning: bool,
    has_text: bool,
}

impl Harmony {
    pub fn new(syntax: Arc<Syntax>) -> Self {
        let part = match syntax.opening {
            Opening::Turn => Part::Header,
            Opening::Reasoning | Opening::MidReasoning => Part::Reasoning,
            Opening::MidText => Part::Text,
        };
        Self {
            syntax,
            has_reasoning: matches!(part, Part::Reasoning),
            has_text: matches!(part, Part::Text),
            part,
            body_end: Scanner::new(BODY_ENDS),
            held: String::new(),
            quoting: Quoting::default(),
            calls: Vec::new(),
        }
    }

    pub fn in_reasoning(&self) -> bool {
        matches!(self.part, Part::Reasoning)
    }

    pub fn push(&mut self, character: char, delta: &mut Delta) {
        let body = match self.part {
            Part::Header => return self.push_header(character, delta),
            Part::Reasoning => &mut delta.reasoning,
            Part::Text => &mut delta.text,
            Part::Call { .. } => {
                // An argument may contain any marker.
                if self.quoting.push(character) {
                    self.held.push_str(&self.body_end.take_held());
                    return self.held.push(character);
                }
                &mut self.held
            }
        };
        if self.body_end.push(character, body).is_some() {
            self.end_message(delta);
        }
    }

    pub fn finish(mut self, delta: &mut Delta) -> Vec<ToolCall> {
        let unmatched = self.body_end.take_held();
        match self.part {
            Part::Header if is_header(&self.held) && recipient(&self.held).is_none() => {}
            Part::Header => delta.text.push_str(&self.held),
            Part::Reasoning => delta.reasoning.push_str(&unmatched),
            Part::Text => delta.text.push_str(&unmatched),
            Part::Call { .. } => self.held.push_str(&unmatched),
        }
        self.end_message(delta);
        self.calls
    }

    fn push_header(&mut self, character: char, delta: &mut Delta) {
        self.held.push(character);
        if self.held.ends_with(MESSAGE) {
            let header = take(&mut self.held);
            if let Some(recipient) = recipient(&header) {
                self.part = Part::Call { recipient: recipient.to_owned() };
            } else if word_after(&header, CHANNEL) == Some("analysis") {
                separate(&mut self.has_reasoning, &mut delta.reasoning);
                self.part = Part::Reasoning;
            } else {
                separate(&mut self.has_text, &mut delta.text);
                self.part = Part::Text;
            }
        } else if self.held.len() > MAX_HEADER_BYTES {
            separate(&mut self.has_text, &mut delta.text);
            delta.text.push_str(&take(&mut self.held));
            self.part = Part::Text;
        }
    }

    fn end_message(&mut self, delta: &mut Delta) {
        let Part::Call { recipient } = std::mem::replace(&mut self.part, Part::Header) else {
            return;
        };
        let arguments = take(&mut self.held);
        match self.syntax.tools.harmony_call(&recipient, &arguments) {
            Some(call) => self.calls.push(call),
            None => {
                separate(&mut self.has_text, &mut delta.text);
                delta.text.push_str(&format!("to={recipient} {arguments}"));
            }
        }
    }
}

/// Puts a line break between two messages that go to the same place.
fn separate(has_message: &mut bool, out: &mut String) {
    if std::mem::replace(has_message, true) {
        out.push('\n');
    }
}

/// Whether text that never reached `<|message|>` was on its way there.
fn is_header(text: &str) -> bool {
    text.starts_with("<|") || text.contains(CHANNEL) || "assistant".starts_with(text)
}

fn recipient(header: &str) -> Option<&str> {
    word_after(header, "to=").filter(|name| !matches!(*name, "assistant" | "user" | "all"))
}

fn word_after<'a>(header: &'a str, marker: &str) -> Option<&'a str> {
    header.split_once(marker)?.1.split([' ', '\n', '<']).next()
}
