//! Gemma 4's calls: `call:NAME{key:value,…}`, like JSON with bare keys and its own quotation mark.

use serde_json::{Map, Value};

use super::cursor::Cursor;
use super::{RawCall, json};

const QUOTE: &str = "<|\"|>";
const MAX_DEPTH: usize = 64;

pub(super) fn call(cursor: &mut Cursor) -> Option<RawCall> {
    cursor.expect("call:")?;
    let name = cursor.word(&['{']);
    json::call(name, value(cursor, 0)?)
}

fn value(cursor: &mut Cursor, depth: usize) -> Option<Value> {
    if depth > MAX_DEPTH {
        None
    } else if cursor.eat(QUOTE) {
        Some(cursor.until(QUOTE)?.into())
    } else if cursor.sees("\"") {
        // A constrained reply writes nested values as JSON.
        Some(cursor.json_string()?.into())
    } else if cursor.eat("{") {
        let fields = list(cursor, "}", |cursor| Some((key(cursor)?, value(cursor, depth + 1)?)))?;
        Some(Map::from_iter(fields).into())
    } else if cursor.eat("[") {
        Some(list(cursor, "]", |cursor| value(cursor, depth + 1))?.into())
    } else {
        match cursor.word(&[',', '}', ']']) {
            // The template writes null as Python does, and the model follows it.
            "None" => Some(Value::Null),
            scalar => serde_json::from_str(scalar).ok(),
        }
    }
}

fn key(cursor: &mut Cursor) -> Option<String> {
    let key = match cursor.eat(QUOTE) {
        true => cursor.until(QUOTE)?,
        false if cursor.sees("\"") => &cursor.json_string()?,
        false => cursor.word(&[':', '}']),
    };
    cursor.expect(":")?;
    Some(key.to_owned())
}

fn list<T>(
    cursor: &mut Cursor,
    close: &str,
    item: impl Fn(&mut Cursor) -> Option<T>,
) -> Option<Vec<T>> {
    let mut items = Vec::new();
    while !cursor.eat(close) {
        items.push(item(cursor)?);
        if !cursor.sees(close) {
            cursor.expect(",")?;
        }
    }
    Some(items)
}
