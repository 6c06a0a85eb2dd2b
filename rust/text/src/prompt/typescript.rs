//! Tool declarations in the TypeScript style that Kimi K2.5 and later are trained on.

use std::collections::HashSet;

use serde_json::Value;

use crate::python;

const STEP: &str = "  ";

/// Declares a list of tools whose keys are sorted. `None` if a schema has no TypeScript form;
/// the template then declares all of them in JSON.
pub fn declare(tools: &Value) -> Option<String> {
    let functions = tools.as_array()?.iter().map(|tool| function(&tool["function"]));
    let functions = functions.collect::<Option<String>>()?;
    Some(format!("# Tools\n\n## functions\nnamespace functions {{\n{functions}}}\n"))
}

fn function(function: &Value) -> Option<String> {
    let parameters = &function["parameters"];
    let mut writer = Writer { definitions: &parameters["$defs"], is_recursive: false };
    let mut argument = writer.object(parameters, "")?;
    let mut out = String::new();
    if writer.is_recursive {
        let fields = fields(parameters).into_iter().map(|field| writer.field(field, STEP));
        out += &format!("interface parameters {}\n", braces(fields.collect::<Option<_>>()?, ""));
        argument = "parameters".into();
    }
    for (name, schema) in parameters["$defs"].as_object().into_iter().flatten() {
        out += &format!("{}interface {name} {}\n", description(schema, ""), writer.of(schema, "")?);
    }
    let name = function["name"].as_str()?;
    Some(format!("{out}{}type {name} = (_: {argument}) => any;\n", description(function, "")))
}

struct Writer<'a> {
    definitions: &'a Value,
    /// Whether the parameters refer to themselves, and so need a name.
    is_recursive: bool,
}

impl Writer<'_> {
    /// The type of a schema, for a line that starts with `indent`.
    fn of(&mut self, schema: &Value, indent: &str) -> Option<String> {
        if let Some(target) = schema["$ref"].as_str() {
            return self.reference(target);
        }
        if let Some(options) = schema["anyOf"].as_array() {
            return union(options, |option| self.of(option, indent));
        }
        if let Some(values) = schema["enum"].as_array() {
            let literal = |value: &Value| value.as_str().map(|text| format!("\"{text}\""));
            return union(values, |value| literal(value).or_else(|| Some(python::scalar(value))));
        }
        match (&schema["type"], schema) {
            (Value::Array(names), _) => union(names, |name| Some(named(name.as_str()?).into())),
            (Value::String(name), _) if name == "object" => self.object(schema, indent),
            (Value::String(name), _) if name == "array" => self.array(&schema["items"], indent),
            (Value::String(name), _) => Some(named(name).into()),
            (_, Value::Bool(allows)) => Some(if *allows { "any" } else { "null" }.into()),
            (_, Value::Object(fields)) if fields.is_empty() => Some("any".into()),
            _ => None,
        }
    }

    fn reference(&mut self, target: &str) -> Option<String> {
        if target == "#" {
            self.is_recursive = true;
            return Some("parameters".into());
        }
        let name = target.strip_prefix("#/$defs/")?;
        self.definitions.get(name).map(|_| name.to_owned())
    }

    fn object(&mut self, schema: &Value, indent: &str) -> Option<String> {
        let inner = format!("{indent}{STEP}");
        let mut fields = fields(schema);
        fields.sort_by_key(|field| field.optional);
        let lines = fields.into_iter().map(|field| self.field(field, &inner));
        let mut lines = lines.collect::<Option<Vec<_>>>()?;
        match &schema["additionalProperties"] {
            Value::Null => {}
            Value::Bool(false) => lines.push(format!("{inner}[k: string]: never")),
            others => lines.push(format!("{inner}[k: string]: {}", self.of(others, &inner)?)),
        }
        Some(braces(lines, indent))
    }

    fn field(&mut self, field: Field, indent: &str) -> Option<String> {
        let Field { name, schema, optional } = field;
        let default = match &schema["default"] {
            Value::Null => String::new(),
            flag @ Value::Bool(_) => format!("{indent}// Default: {}\n", python::scalar(flag)),
            other => format!("{indent}// Default: {}\n", python::json(other)),
        };
        let optional = if optional { "?" } else { "" };
        let notes = notes(schema, indent);
        let kind = self.of(schema, indent)?;
        Some(format!("{notes}{default}{indent}{name}{optional}: {kind}"))
    }

    fn array(&mut self, items: &Value, indent: &str) -> Option<String> {
        if matches!(items, Value::Null | Value::Bool(false)) {
            return Some(named("array").into());
        }
        let inner = format!("{indent}{STEP}");
        Some(match notes(items, &inner).as_str() {
            "" => format!("Array<{}>", self.of(items, indent)?),
            notes => format!("Array<\n{notes}{inner}{}\n{indent}>", self.of(items, &inner)?),
        })
    }
}

fn named(json_type: &str) -> &str {
    match json_type {
        "integer" => "number",
        "object" => "{}",
        "array" => "Array<any>",
        same => same,
    }
}

fn union(options: &[Value], write: impl FnMut(&Value) -> Option<String>) -> Option<String> {
    Some(options.iter().map(write).collect::<Option<Vec<_>>>()?.join(" | "))
}

fn braces(lines: Vec<String>, indent: &str) -> String {
    if lines.is_empty() { "{}".into() } else { format!("{{\n{}\n{indent}}}", lines.join(",\n")) }
}

struct Field<'a> {
    name: &'a str,
    schema: &'a Value,
    optional: bool,
}

fn fields(object: &Value) -> Vec<Field<'_>> {
    let required = object["required"].as_array().into_iter().flatten();
    let required: HashSet<_> = required.filter_map(Value::as_str).collect();
    let properties = object["properties"].as_object().into_iter().flatten();
    properties
        .map(|(name, schema)| Field { name, schema, optional: !required.contains(name.as_str()) })
        .collect()
}

fn description(schema: &Value, indent: &str) -> String {
    let text = schema["description"].as_str().filter(|text| !text.is_empty());
    let line = |line: &str| match line {
        "" => "\n".to_owned(),
        _ => format!("{indent}// {line}\n"),
    };
    text.into_iter().flat_map(|text| text.split('\n')).map(line).collect()
}

/// The comment lines above a value: its description, then its limits.
fn notes(schema: &Value, indent: &str) -> String {
    let is_plain = ["$ref", "anyOf", "enum"].iter().all(|key| schema.get(key).is_none());
    let keys: &[&str] = match schema["type"].as_str().filter(|_| is_plain) {
        Some("string") => &["maxLength", "minLength", "pattern"],
        Some("number" | "integer") => &["maximum", "minimum"],
        Some("array") => &["maxItems", "minItems"],
        _ => &[],
    };
    let limit = |key: &&str| Some(format!("{key}: {}", python::scalar(schema.get(key)?)));
    let limits: Vec<_> = keys.iter().filter_map(limit).collect();
    let mut notes = description(schema, indent);
    if !limits.is_empty() {
        notes += &format!("{indent}// {}\n", limits.join(", "));
    }
    notes
}
