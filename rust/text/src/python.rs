//! Values as Python writes them, since that is the text that models were trained on.

use std::fmt::Write;

use serde_json::Value;

/// The options of `json.dumps`.
#[derive(Default)]
pub struct JsonStyle {
    pub ensure_ascii: bool,
    pub indent: Option<String>,
    /// Between items, and between a key and its value.
    pub separators: Option<(String, String)>,
}

/// `json.dumps(value, ensure_ascii=False)`.
pub fn json(value: &Value) -> String {
    JsonStyle::default().dumps(value)
}

/// `str(value)` for a scalar; lists and objects are written as JSON.
pub fn scalar(value: &Value) -> String {
    match value {
        Value::Null => "None".into(),
        Value::Bool(true) => "True".into(),
        Value::Bool(false) => "False".into(),
        Value::String(text) => text.clone(),
        other => json(other),
    }
}

/// An object's entries as keyword arguments. Only a scalar at the top is spelled as Python's.
pub fn keywords(arguments: &Value) -> String {
    let write = |(key, value): (&String, &Value)| {
        format!("{key}={}", if value.is_string() { json(value) } else { scalar(value) })
    };
    arguments.as_object().into_iter().flatten().map(write).collect::<Vec<_>>().join(", ")
}

/// `repr(number)`. Rust switches to an exponent at the same sizes, but neither signs nor pads it.
pub fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e') {
        Some((digits, exponent)) => match exponent.strip_prefix('-') {
            Some(magnitude) => format!("{digits}e-{magnitude:0>2}"),
            None => format!("{digits}e+{exponent:0>2}"),
        },
        None => text,
    }
}

/// What `str.strip` removes.
pub fn is_space(character: char) -> bool {
    character.is_whitespace() || ('\x1c'..='\x1f').contains(&character)
}

impl JsonStyle {
    pub fn dumps(&self, value: &Value) -> String {
        let mut out = String::new();
        self.write(value, 0, &mut out);
        out
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        match value {
            Value::String(text) => self.write_string(text, out),
            Value::Array(items) => {
                self.write_entries(['[', ']'], items.iter().map(|item| (None, item)), depth, out)
            }
            Value::Object(fields) => {
                let entries = fields.iter().map(|(key, value)| (Some(key.as_str()), value));
                self.write_entries(['{', '}'], entries, depth, out)
            }
            other => match other.as_f64().filter(|_| other.is_f64()) {
                Some(number) => out.push_str(&float(number)),
                None => out.push_str(&other.to_string()),
            },
        }
    }

    fn write_entries<'a>(
        &self,
        [open, close]: [char; 2],
        entries: impl ExactSizeIterator<Item = (Option<&'a str>, &'a Value)>,
        depth: usize,
        out: &mut String,
    ) {
        let (comma, colon) = match (&self.separators, &self.indent) {
            (Some((comma, colon)), _) => (comma.as_str(), colon.as_str()),
            (None, Some(_)) => (",", ": "),
            (None, None) => (", ", ": "),
        };
        let is_empty = entries.len() == 0;
        out.push(open);
        for (index, (key, value)) in entries.enumerate() {
            if index > 0 {
                out.push_str(comma);
            }
            self.start_line(depth + 1, out);
            if let Some(key) = key {
                self.write_string(key, out);
                out.push_str(colon);
            }
            self.write(value, depth + 1, out);
        }
        if !is_empty {
            self.start_line(depth, out);
        }
        out.push(close);
    }

    fn start_line(&self, depth: usize, out: &mut String) {
        if let Some(indent) = &self.indent {
            out.push('\n');
            out.push_str(&indent.repeat(depth));
        }
    }

    fn write_string(&self, text: &str, out: &mut String) {
        let quoted = serde_json::to_string(text).expect("a string is valid JSON");
        if !self.ensure_ascii {
            return out.push_str(&quoted);
        }
        for unit in quoted.encode_utf16() {
            match u8::try_from(unit) {
                Ok(byte @ ..0x7f) => out.push(byte.into()),
                _ => write!(out, "\\u{unit:04x}").expect("writing to a string cannot fail"),
            }
        }
    }
}
