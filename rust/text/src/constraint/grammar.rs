//! Writes the grammar of a constrained reply, in llguidance's dialect of Lark.
//!
//! Its lexer takes the longest match and never goes back, so texts that compete are written as
//! whole literals, separator included, of which none starts another.

use exo_types::generation::MAX_SCHEMA_BYTES;
use serde_json::{Map, Value, json};

use crate::calls::{CallFormat, Notation, Parameter, Tools};
use crate::reply::{Markers, Syntax};

/// Enough for deep indentation. Unbounded, a model that wants to say something else pads for ever.
const JSON_WHITESPACE: &str = r"[\x20\x0A\x0D\x09]{1,40}";

/// Where a tool's whole schema goes, in the schema of one parameter that refers to it.
const ROOT: &str = "#/$defs/root";

#[derive(Default)]
pub struct Grammar {
    rules: String,
    rule_count: usize,
    reasoning: String,
    answers: Vec<String>,
}

impl Grammar {
    pub fn in_reasoning(&mut self, markers: Markers) {
        let gap = if markers == Markers::HARMONY { "" } else { r"/\n{1,2}/?" };
        self.reasoning = format!("{} {gap}", self.text_until(markers.close));
    }

    pub fn before_reasoning(&mut self, markers: Markers) {
        self.in_reasoning(markers);
        self.reasoning = format!("({} {})?", literal(markers.open), self.reasoning);
    }

    pub fn allow_json(&mut self, lead: &str, schema: &Value) {
        let value = self.json(schema.as_object().cloned().unwrap_or_default(), false);
        self.answers.push(format!("{} {value}", literal(lead)));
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
            let Some(arguments) = self.arguments(format, schema) else { continue };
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
    pub fn finish(self) -> Option<String> {
        let answers = self.answers.join(" | ");
        (!self.is_too_large())
            .then(|| format!("start: {} ({answers})\n{}", self.reasoning, self.rules))
    }

    fn is_too_large(&self) -> bool {
        self.rules.len() > MAX_SCHEMA_BYTES
    }

    /// Unset if the format cannot write a parameter that is required.
    fn arguments(&mut self, format: CallFormat, schema: &Value) -> Option<String> {
        let notation = format.notation();
        if notation == Notation::Json {
            let mut object = schema.as_object().cloned().unwrap_or_default();
            object.insert("type".into(), "object".into());
            // A tool has no use for arguments that it does not name.
            let named = |key: &Value| {
                key.as_str().is_some_and(|key| schema["properties"].get(key).is_some())
            };
            let is_plain =
                !["$ref", "allOf", "anyOf", "oneOf"].iter().any(|key| object.contains_key(*key));
            if is_plain && schema["required"].as_array().into_iter().flatten().all(named) {
                object.entry("additionalProperties").or_insert(false.into());
            }
            return Some(self.json(object, true));
        }
        let mut parameters = Tools::parameters(schema);
        let mut separator = "";
        if notation == Notation::Listed {
            parameters.sort_by_key(|parameter| parameter.key.to_lowercase());
            separator = ",";
        }
        // From the last parameter back: the rest of the list, before any argument and after one.
        let mut fresh = literal("");
        let mut begun = literal("");
        for parameter in parameters.iter().rev() {
            if self.is_too_large() {
                break;
            }
            if !format.can_write_key(parameter.key) {
                if parameter.required {
                    return None;
                }
                continue;
            }
            let (open, close) = format.around_argument(parameter.key, parameter.is_text);
            let value = self.value(parameter, schema, close);
            let list = |before: &str, skipped: &str| {
                let given = format!("{} {value} {begun}", literal(&[before, &open].concat()));
                if parameter.required { given } else { format!("{given} | {skipped}") }
            };
            let as_first = list("", &fresh);
            let as_later = list(separator, &begun);
            fresh = self.rule("", &as_first);
            begun = self.rule("", &as_later);
        }
        Some(fresh)
    }

    /// One value of a format that has no JSON object around them, and the text that closes it.
    fn value(&mut self, parameter: &Parameter, root: &Value, close: &str) -> String {
        let schema = parameter.schema;
        if !parameter.is_text {
            let mut own = rerooted(schema);
            if own != *schema {
                own["$defs"] = json!({"root": rerooted(root)});
            }
            let value = self.json(own.as_object().cloned().unwrap_or_default(), true);
            return format!("{value} {}", literal(close));
        }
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

    /// If `lenient`, keywords that cannot be enforced are passed over rather than refused.
    fn json(&mut self, mut schema: Map<String, Value>, lenient: bool) -> String {
        let options = json!({
            "whitespace_pattern": JSON_WHITESPACE,
            "lenient": lenient,
            "coerce_one_of": lenient,
        });
        schema.insert("x-guidance".into(), options);
        self.rule("", &format!("%json {}", Value::Object(schema)))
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
        Some((head, tail)) if format == CallFormat::Kimi => {
            format!("{} /[0-9]{{1,5}}/ {}", literal(&[before, head].concat()), literal(tail))
        }
        _ => literal(&[before, open].concat()),
    }
}

/// Lark's strings are JSON's, so a client's text cannot become grammar.
fn literal(text: &str) -> String {
    Value::from(text).to_string()
}

/// The schema with its references pointing under [`ROOT`].
fn rerooted(schema: &Value) -> Value {
    let field = |(key, value): (&String, &Value)| {
        let value = match value.as_str().and_then(|target| target.strip_prefix('#')) {
            Some(path) if key == "$ref" => [ROOT, path].concat().into(),
            _ => rerooted(value),
        };
        (key.clone(), value)
    };
    match schema {
        Value::Object(fields) => Value::Object(fields.iter().map(field).collect()),
        Value::Array(items) => items.iter().map(rerooted).collect(),
        scalar => scalar.clone(),
    }
}
