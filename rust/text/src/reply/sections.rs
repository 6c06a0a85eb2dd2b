//! The reply of most models: reasoning between two markers, then text, then tool calls.

use std::mem::take;
use std::sync::Arc;

use exo_types::generation::ToolCall;

use super::scanner::Scanner;
use super::{Delta, Markers, Opening, Syntax};
use crate::calls::CallReader;

/// How far into a reply, past white space, its opening marker may lie.
const MAX_LEAD_BYTES: usize = 64;
/// Gemma's template opens no turn after a call that came with text, so the model opens its own.
const GEMMA_TURN: &str = "<|turn>model";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Section {
    /// Nothing but white space and the start of a marker so far. Reasoning opens only here, so
    /// an answer can mention `<think>`.
    Lead {
        in_reasoning: bool,
    },
    Reasoning,
    /// A call inside reasoning: a draft if the reasoning closes later, and meant if it never does.
    Draft,
    Text,
}

pub struct Sections {
    syntax: Arc<Syntax>,
    section: Section,
    markers: Scanner,
    held: String,
    /// Takes all of the reply from its first call on, since an argument may contain any marker.
    calls: Option<CallReader>,
    /// Line breaks next to a marker are layout, not content: dropped after one, and counted here
    /// until it is known that none follows.
    after_marker: bool,
    line_breaks: usize,
}

impl Sections {
    pub fn new(syntax: Arc<Syntax>) -> Self {
        let opening = syntax.opening;
        let mut parser = Self {
            syntax,
            section: Section::Text,
            markers: Scanner::new(None::<&str>),
            held: String::new(),
            calls: None,
            after_marker: opening == Opening::Reasoning,
            line_breaks: 0,
        };
        parser.enter(match opening {
            Opening::Turn => Section::Lead { in_reasoning: false },
            Opening::Reasoning => Section::Lead { in_reasoning: true },
            Opening::MidReasoning => Section::Reasoning,
            Opening::MidText => Section::Text,
        });
        parser
    }

    pub fn in_reasoning(&self) -> bool {
        use Section::*;
        matches!(self.section, Lead { in_reasoning: true } | Reasoning | Draft)
    }

    pub fn push(&mut self, character: char, delta: &mut Delta) {
        if let Some(calls) = &mut self.calls {
            let mut bytes = [0; 4];
            let piece = character.encode_utf8(&mut bytes);
            return calls.push(piece, &mut delta.text, &mut delta.tool_calls);
        }
        if let Section::Lead { .. } = self.section {
            return self.push_lead(character, delta);
        }
        let mut released = String::new();
        let marker = self.markers.push(character, &mut released).map(str::to_owned);
        self.emit(&released, delta);
        let Some(marker) = marker else { return };
        if marker == self.syntax.reasoning.close {
            delta.reasoning.push_str(take(&mut self.held).trim_end_matches('\n'));
            self.after_marker = true;
            self.line_breaks = 0;
            self.enter(Section::Lead { in_reasoning: false });
        } else {
            self.held = "\n".repeat(take(&mut self.line_breaks)) + &marker;
            if self.in_reasoning() {
                self.enter(Section::Draft);
            } else {
                self.start_calls(delta);
            }
        }
    }

    /// `ended` says that the model chose to stop, and was not cut off.
    pub fn finish(mut self, ended: bool, delta: &mut Delta) -> Vec<ToolCall> {
        if let Section::Lead { .. } = self.section {
            self.leave_lead(delta);
        }
        if let Some(calls) = self.calls {
            return calls.finish(ended, &mut delta.text, &mut delta.tool_calls);
        }
        let unmatched = self.markers.take_held();
        self.emit(&unmatched, delta);
        let line_breaks = "\n".repeat(self.line_breaks);
        if !self.in_reasoning() {
            delta.text += &line_breaks;
            return Vec::new();
        }
        let (mut text, mut deltas) = (String::new(), Vec::new());
        let mut draft = CallReader::new(self.syntax.calls, &self.syntax.tools);
        draft.push(&self.held, &mut text, &mut deltas);
        let calls = draft.finish(ended, &mut text, &mut deltas);
        let is_whole = text.is_empty() && calls.iter().all(|call| !call.incomplete);
        if !ended || calls.is_empty() || !is_whole {
            delta.reasoning.extend([line_breaks, self.held]);
            return Vec::new();
        }
        delta.tool_calls = deltas;
        calls
    }

    /// Hands the rest of the reply, from what is held, to the reader of calls.
    fn start_calls(&mut self, delta: &mut Delta) {
        let mut calls = CallReader::new(self.syntax.calls, &self.syntax.tools);
        calls.push(&take(&mut self.held), &mut delta.text, &mut delta.tool_calls);
        self.calls = Some(calls);
        self.section = Section::Text;
    }

    fn enter(&mut self, section: Section) {
        let close = [self.syntax.reasoning.close];
        let calls = if self.syntax.tools.is_empty() { &[] } else { self.syntax.calls.openers() };
        self.markers = match section {
            Section::Reasoning => Scanner::new(close.iter().chain(calls)),
            Section::Draft => Scanner::new(close),
            _ => Scanner::new(calls),
        };
        self.section = section;
    }

    fn push_lead(&mut self, character: char, delta: &mut Delta) {
        self.held.push(character);
        let lead = self.held.trim_start();
        let Syntax { reasoning, calls, tools, .. } = &*self.syntax;
        let markers = [reasoning.open, reasoning.close, GEMMA_TURN];
        let markers = if *reasoning == Markers::GEMMA { &markers[..] } else { &markers[..2] };
        if markers.contains(&lead) {
            self.section = Section::Lead { in_reasoning: lead == reasoning.open };
            self.after_marker = true;
            self.held.clear();
        } else if lead.starts_with(calls.bare_openers())
            && !tools.is_empty()
            && !self.in_reasoning()
        {
            self.start_calls(delta);
        } else if self.held.len() > MAX_LEAD_BYTES
            || !markers.iter().any(|marker| marker.starts_with(lead))
        {
            self.leave_lead(delta);
        }
    }

    fn leave_lead(&mut self, delta: &mut Delta) {
        self.enter(if self.in_reasoning() { Section::Reasoning } else { Section::Text });
        take(&mut self.held).chars().for_each(|character| self.push(character, delta));
    }

    fn emit(&mut self, text: &str, delta: &mut Delta) {
        let (out, marker_may_follow) = match self.section {
            Section::Draft => return self.held.push_str(text),
            Section::Reasoning => (&mut delta.reasoning, true),
            _ => (&mut delta.text, !self.syntax.tools.is_empty()),
        };
        for character in text.chars() {
            match character {
                '\n' if self.after_marker => {}
                '\n' if marker_may_follow => self.line_breaks += 1,
                _ => {
                    out.extend(std::iter::repeat_n('\n', take(&mut self.line_breaks)));
                    out.push(character);
                    self.after_marker = false;
                }
            }
        }
    }
}
