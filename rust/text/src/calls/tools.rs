//! The tools that a request offers, and the coercion of arguments to the types they declare.

use std::collections::{BTreeMap, HashSet};

use exo_types::generation::ToolCall;
use serde_json::{Map, Value};

use super::cursor::Cursor;
use super::{Argument, RawCall, is_name, json};
use crate::python;

/// Bounds the work on one value, since references may form a cycle.
const MAX_ALTERNATIVES: usize = 64;

#[derive(Debug)]
pub struct Tools {
    /// The schema of each tool's parameters, by name.
    schemas: BTreeMap<String, Value>,
}

pub struct Parameter<'a> {
    pub key: &'a str,
    pub schema: &'a Value,
    pub required: bool,
    /// Whether its value may be a string.
    pub is_text: bool,
}

impl Tools {
    /// Takes tools in OpenAI's nested form.
    pub fn new(tools: &[Value]) -> Self {
        let entry = |tool: &Value| {
            let function = &tool["function"];
            Some((function["name"].as_str()?.to_owned(), function["parameters"].clone()))
        };
        Self { schemas: tools.iter().filter_map(entry).collect() }
    }

    pub fn is_empty(&self) -> bool {
        self.schemas.is_empty()
    }

    pub fn offers(&self, name: &str) -> bool {
        self.schemas.contains_key(name)
    }

    /// Each tool's name and the schema of its parameters, which is null if it has none.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.schemas.iter().map(|(name, schema)| (name.as_str(), schema))
    }

    /// The parameters that a tool's schema names, in order.
    pub fn parameters(root: &Value) -> Vec<Parameter<'_>> {
        let parts = Schema::new(root, [root]).alternatives;
        let required = || parts.iter().flat_map(|part| listed(&part["required"]));
        let described = parts.iter().filter_map(|part| part["properties"].as_object()).flatten();
        let described = described.map(|(key, schema)| (key.as_str(), schema));
        let only_named = required().filter_map(|key| Some((key.as_str()?, &Value::Null)));
        let required: HashSet<_> = required().filter_map(Value::as_str).collect();
        let mut seen = HashSet::new();
        let distinct = described.chain(only_named).filter(|(key, _)| seen.insert(*key));
        let parameter = |(key, schema)| {
            let types: Vec<_> = Schema::new(root, [schema]).types().collect();
            let is_text = types.is_empty() || types.contains(&"string");
            Parameter { key, schema, required: required.contains(key), is_text }
        };
        distinct.map(parameter).collect()
    }

    /// The call that a Harmony message to `recipient` makes, if it is a well-formed one.
    pub fn harmony_call(&self, recipient: &str, body: &str) -> Option<ToolCall> {
        let name = match recipient.strip_prefix("functions.") {
            Some(name) if !self.is_empty() && is_name(name) => name,
            name => Some(name.unwrap_or(recipient)).filter(|name| self.offers(name))?,
        };
        let mut cursor = Cursor::new(body);
        let arguments = cursor.json().filter(|_| cursor.is_done())?;
        Some(self.typed(json::call(name, arguments)?))
    }

    pub(super) fn typed(&self, call: RawCall) -> ToolCall {
        let root = self.schemas.get(&call.name).unwrap_or(&Value::Null);
        let parameters = Schema::new(root, [root]);
        let typed = |(key, argument): (String, Argument)| {
            let schema = parameters.field(&key);
            let value = match argument {
                Argument::Typed(value) => schema.coerce(value),
                Argument::Untyped(text) => schema.coerce(schema.read(text)),
            };
            (key, value)
        };
        let arguments: Map<_, _> = call.arguments.into_iter().map(typed).collect();
        ToolCall { id: call.id, name: call.name, arguments: python::json(&arguments.into()) }
    }
}

/// Every schema that may describe one value, with references and unions unfolded.
struct Schema<'a> {
    root: &'a Value,
    alternatives: Vec<&'a Value>,
}

impl<'a> Schema<'a> {
    fn new(root: &'a Value, schemas: impl IntoIterator<Item = &'a Value>) -> Self {
        let mut alternatives: Vec<&Value> = schemas.into_iter().collect();
        let mut unfolded = 0;
        while let Some(&schema) = alternatives.get(unfolded) {
            let pointer = schema["$ref"].as_str().and_then(|target| target.strip_prefix('#'));
            alternatives.extend(pointer.and_then(|pointer| root.pointer(pointer)));
            for union in ["anyOf", "oneOf", "allOf"] {
                alternatives.extend(listed(&schema[union]).iter().take(MAX_ALTERNATIVES));
            }
            alternatives.truncate(MAX_ALTERNATIVES);
            unfolded += 1;
        }
        Self { root, alternatives }
    }

    fn field(&self, key: &str) -> Self {
        let fields = self.alternatives.iter().filter_map(|schema| {
            schema["properties"].get(key).or(schema.get("additionalProperties"))
        });
        Self::new(self.root, fields)
    }

    fn items(&self) -> Self {
        Self::new(self.root, self.alternatives.iter().filter_map(|schema| schema.get("items")))
    }

    /// The types that are declared, or implied by a list of values.
    fn types(&self) -> impl Iterator<Item = &'a str> {
        self.alternatives.iter().flat_map(|schema| {
            let values = listed(&schema["enum"]).iter().chain(schema.get("const"));
            listed(&schema["type"]).iter().filter_map(Value::as_str).chain(values.map(type_of))
        })
    }

    fn allows(&self, value: &Value) -> bool {
        let actual = type_of(value);
        self.types().any(|name| name == actual || (name, actual) == ("number", "integer"))
    }

    /// The value of text whose type the format does not give.
    fn read(&self, text: String) -> Value {
        let undeclared = self.types().next().is_none();
        match serde_json::from_str::<Value>(&text) {
            Ok(value) if !value.is_string() && (undeclared || self.allows(&value)) => value,
            _ => text.into(),
        }
    }

    /// Converts a value of the wrong type where that loses nothing, and otherwise leaves it for
    /// the client to judge.
    fn coerce(&self, value: Value) -> Value {
        let converted = match &value {
            _ if self.allows(&value) => None,
            Value::String(text) => {
                loose_value(text.trim()).map(|value| self.as_integer(&value).unwrap_or(value))
            }
            Value::Null => None,
            other => self.as_integer(other).or_else(|| Some(python::json(other).into())),
        };
        match converted.filter(|converted| self.allows(converted)).unwrap_or(value) {
            Value::Array(items) => {
                let schema = self.items();
                items.into_iter().map(|item| schema.coerce(item)).collect()
            }
            Value::Object(mut fields) => {
                for (key, value) in &mut fields {
                    *value = self.field(key).coerce(value.take());
                }
                fields.into()
            }
            scalar => scalar,
        }
    }

    /// `3` for `3.0`, where only an integer will do.
    fn as_integer(&self, value: &Value) -> Option<Value> {
        let number = value.as_f64().filter(|_| !self.allows(value))?;
        let exact = number.fract() == 0.0 && number.abs() < (1u64 << 53) as f64;
        Some(Value::from(number as i64)).filter(|integer| exact && self.allows(integer))
    }
}

/// JSON, Python's constants (which templates show to models), or an integer with leading zeros.
fn loose_value(text: &str) -> Option<Value> {
    match text {
        "True" => Some(true.into()),
        "False" => Some(false.into()),
        "None" => Some(Value::Null),
        _ => text.parse::<i64>().ok().map(Value::from).or_else(|| serde_json::from_str(text).ok()),
    }
}

fn listed(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        single => std::slice::from_ref(single),
    }
}

fn type_of<'a>(value: &Value) -> &'a str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "number",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
