//! The formats whose arguments are JSON.

use serde_json::Value;

use super::cursor::Cursor;
use super::{Argument, RawCall};

/// `{"name": …, "arguments": …}` objects: one, several in a row, or a list of them.
pub(super) fn objects(cursor: &mut Cursor) -> Option<Vec<RawCall>> {
    let mut objects = Vec::new();
    loop {
        match cursor.json()? {
            Value::Array(listed) => objects.extend(listed),
            object => objects.push(object),
        }
        let _separated = cursor.eat(";") || cursor.eat(",");
        if !cursor.sees("{") {
            return objects.into_iter().map(object).collect();
        }
    }
}

fn object(mut object: Value) -> Option<RawCall> {
    if object["function"].is_object() {
        object = object["function"].take();
    }
    let Value::Object(mut fields) = object else { return None };
    let name = fields.remove("name")?;
    match fields.remove("arguments").or_else(|| fields.remove("parameters")) {
        Some(arguments) => call(name.as_str()?, arguments),
        // Arguments under some other key would be lost.
        None if fields.keys().any(|key| key != "type" && key != "id") => None,
        None => call(name.as_str()?, Value::Null),
    }
}

pub(super) fn call(name: &str, arguments: Value) -> Option<RawCall> {
    let fields = match arguments {
        Value::Object(fields) => fields,
        Value::Null => Default::default(),
        Value::String(text) => serde_json::from_str(&text).ok()?,
        _ => return None,
    };
    let arguments = fields.into_iter().map(|(key, value)| (key, Argument::Typed(value))).collect();
    Some(RawCall { id: None, name: name.to_owned(), arguments })
}

/// A list of objects, or in later models `NAME[ARGS]{…}`.
pub(super) fn mistral(cursor: &mut Cursor) -> Option<Vec<RawCall>> {
    if cursor.sees("[") {
        return objects(cursor);
    }
    let name = cursor.word(&['[']);
    cursor.until("[ARGS]")?;
    Some(vec![call(name, cursor.json()?)?])
}

pub(super) fn kimi(cursor: &mut Cursor) -> Option<Vec<RawCall>> {
    let markers = ["<|tool_call_begin|>", "<|tool_call_argument_begin|>", "<|tool_call_end|>"];
    let mut calls = delimited(cursor, markers)?;
    for call in &mut calls {
        // The label is `functions.NAME:N`, and doubles as the id.
        let label = std::mem::take(&mut call.name);
        let numbered = label.rsplit_once(':').filter(|(_, number)| number.parse::<u32>().is_ok());
        let name = numbered.map_or(label.as_str(), |(name, _)| name);
        call.name = name.strip_prefix("functions.").unwrap_or(name).to_owned();
        call.id = numbered.is_some().then(|| label.clone());
    }
    Some(calls)
}

pub(super) fn deepseek(cursor: &mut Cursor) -> Option<Vec<RawCall>> {
    delimited(cursor, ["<｜tool▁call▁begin｜>", "<｜tool▁sep｜>", "<｜tool▁call▁end｜>"])
}

fn delimited(cursor: &mut Cursor, [begin, separator, end]: [&str; 3]) -> Option<Vec<RawCall>> {
    let mut calls = Vec::new();
    while cursor.eat(begin) {
        let name = cursor.until(separator)?.trim();
        let arguments = if cursor.sees(end) { Value::Null } else { cursor.json()? };
        calls.push(call(name, arguments)?);
        cursor.expect(end)?;
    }
    Some(calls)
}
