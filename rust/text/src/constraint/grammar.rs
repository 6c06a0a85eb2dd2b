//! Writes the grammar of a constrained reply, in llguidance's dialect of Lark.
//!
//! Its lexer takes the longest match and never goes back, so texts that compete are written as
//! whole literals, separator included, of which none starts another.

use exo_types::generation::MAX_SCHEMA_BYTES;
use serde_json::Value;

use super::task::{Part, Task, parameter_name, part_name};
use crate::calls::{CallFormat, Notation, Parameter, Tools};
use crate::reply::{Markers, Syntax};

#[derive(Default)]
pub struct Grammar {
    rules: String,
    rule_count: usize,
    reasoning: String,
    answers: Vec<String>,
    /// What the client wrote. Each becomes a grammar of its own, to which the rules refer.
    parts: Vec<Part>,
    part_bytes: usize,
}

impl Grammar {
    pub fn in_reasoning(&mut self, markers: Markers) {
        let gap =
            if matches!(markers, Markers::HARMONY | Markers::XTML) { "" } else { r"/\n{1,2}/?" };
        self.reasoning = format!("{} {gap}", self.text_until(markers.close));
    }

    pub fn before_reasoning(&mut self, markers: Markers) {
        self.in_reasoning(markers);
        // Lazy, so that an answer which may be any text does not take the marker for its start.
        let open = self.rule("[lazy]", &literal(markers.open));
        self.reasoning = format!("({open} {})?", self.reasoning);
    }

    /// The model may stop without writing the `trail`.
    pub fn allow_answer(&mut self, lead: &str, answer: Part, trail: Option<&str>) {
        let name = part_name(self.add_part(answer));
        let trail = trail.map(|trail| format!(" {}?", literal(trail))).unwrap_or_default();
        self.answers.push(format!("{} @{name}{trail}", literal(lead)));
    }

    /// Allows a call to any tool, or to the `only` one, and `several` in a row if the model knows
    /// how. One that does not would go on calling until its tokens ran out.
    pub fn allow_calls(&mut self, syntax: &Syntax, only: Option<&str>, several: bool) {
        let format = syntax.calls;
        let block = format.layout();
        let separator = block.separator.filter(|_| several && syntax.parallel_calls);
        let mut first = Vec::new();
        let mut later = Vec::new();
        for (name, schema) in syntax.tools.iter() {
            if only.is_some_and(|only| only != name) || self.is_too_large() {
                continue;
            }
            if !format.can_write_name(name, &syntax.tools) {
                continue;
            }
            let Some(arguments) = self.arguments(format, name, schema) else { continue };
            let (open, close) = format.around_call(name);
            let rest = format!("{arguments} {}", literal(close));
            let rest = self.rule("", &rest);
            let call = |before: &str| format!("{} {rest}", call_opening(format, before, &open));
            first.push(call(&block.lead));
            later.extend(separator.map(call));
        }
        if !first.is_empty() {
            let more =
                if later.is_empty() { "".into() } else { format!("({})*", later.join(" | ")) };
            self.answers.push(format!("({}) {more} {}", first.join(" | "), literal(&block.trail)));
        }
    }

    pub fn allows_nothing(&self) -> bool {
        self.answers.is_empty()
    }

    /// `None` if the schemas are past their limit.
    pub fn finish(self) -> Option<Task> {
        let lark =
            format!("start: {} ({})\n{}", self.reasoning, self.answers.join(" | "), self.rules);
        (!self.is_too_large()).then_some(Task::Compile { lark, parts: self.parts })
    }

    fn is_too_large(&self) -> bool {
        self.rules.len().max(self.part_bytes) > MAX_SCHEMA_BYTES
    }

    /// Returns its number.
    fn add_part(&mut self, part: Part) -> usize {
        self.part_bytes += match &part {
            // It has been measured with the request.
            Part::Text(_) => 0,
            Part::Answer(schema)
            | Part::Arguments { schema, .. }
            | Part::Parameters { schema, .. } => schema.to_string().len(),
        };
        self.parts.push(part);
        self.parts.len() - 1
    }

    /// Unset if the format cannot write a parameter that is required.
    fn arguments(&mut self, format: CallFormat, tool: &str, schema: &Value) -> Option<String> {
        let (tool, notation) = (tool.to_owned(), format.notation());
        if notation == Notation::Json {
            let part = self.add_part(Part::Arguments { tool, schema: schema.clone() });
            return Some(format!("@{}", part_name(part)));
        }
        let quotes_text = notation == Notation::Keywords;
        let part = self.add_part(Part::Parameters { tool, schema: schema.clone(), quotes_text });
        let mut parameters: Vec<_> = Tools::parameters(schema).into_iter().enumerate().collect();
        let mut separator = if notation == Notation::Keywords { ", " } else { "" };
        if notation == Notation::Listed {
            parameters.sort_by_key(|(_, parameter)| parameter.key.to_lowercase());
            separator = ",";
        }
        // From the last parameter back: the rest of the list, before any argument and after one.
        let mut fresh = literal("");
        let mut begun = literal("");
        for (number, parameter) in parameters.iter().rev() {
            if self.is_too_large() {
                break;
            }
            if !format.can_write_key(parameter.key) {
                if parameter.required {
                    return None;
                }
                continue;
            }
            let is_bare = parameter.is_text && !quotes_text;
            let (open, close) = format.around_argument(parameter.key, is_bare);
            let value = if is_bare {
                self.text_value(parameter, &close)
            } else {
                format!("@{} {}", parameter_name(part, *number), literal(&close))
            };
            let list = |before: &str, skipped: &str| {
                let given =
                    format!("{} {value} {begun}", value_opening(format, before, &open, is_bare));
                if parameter.required { given } else { format!("{given} | {skipped}") }
            };
            let as_first = list("", &fresh);
            let as_later = list(separator, &begun);
            fresh = self.rule("", &as_first);
            begun = self.rule("", &as_later);
        }
        Some(fresh)
    }

    /// A string that is written bare, and the text that closes it.
    fn text_value(&mut self, parameter: &Parameter, close: &str) -> String {
        let schema = parameter.schema;
        let listed = schema["enum"].as_array().into_iter().flatten().chain(schema.get("const"));
        let choices: Vec<_> =
            listed.filter_map(Value::as_str).map(|text| literal(&[text, close].concat())).collect();
        if !choices.is_empty() {
            return format!("({})", choices.join(" | "));
        }
        // The parsers end a value at its closing tag, with or without a line break before it.
        let (tag, after) = close.trim_start().split_at(close.trim().len());
        format!("{} {}", self.text_until(tag), literal(after))
    }

    /// Any text, up to and including the first `end`.
    fn text_until(&mut self, end: &str) -> String {
        self.rule("[lazy]", &format!("/(?s:.*)/ {}", literal(end)))
    }

    /// Adds a rule, and returns its name.
    fn rule(&mut self, attributes: &str, body: &str) -> String {
        self.rule_count += 1;
        let name = format!("r{}", self.rule_count);
        self.rules += &format!("{name}{attributes}: {body}\n");
        name
    }
}

/// `before`, then the text that opens a call.
fn call_opening(format: CallFormat, before: &str, open: &str) -> String {
    match open.rsplit_once(CallFormat::CALL_NUMBER) {
        Some((head, tail)) if matches!(format, CallFormat::Kimi | CallFormat::Xtml) => {
            format!("{} /[0-9]{{1,5}}/ {}", literal(&[before, head].concat()), literal(tail))
        }
        _ => literal(&[before, open].concat()),
    }
}

/// `before`, then the text that opens a value.
fn value_opening(format: CallFormat, before: &str, open: &str, is_bare: bool) -> String {
    match open.rsplit_once(CallFormat::VALUE_TYPE) {
        Some((head, tail)) if format == CallFormat::Xtml && !is_bare => {
            let head = literal(&[before, head].concat());
            format!("{head} /null|boolean|number|array|object/ {}", literal(tail))
        }
        _ => literal(&[before, open].concat()),
    }
}

/// Lark's strings are JSON's, so a client's text cannot become grammar.
pub fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}
