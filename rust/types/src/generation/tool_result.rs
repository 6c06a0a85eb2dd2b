//! Reduces a tool's result, in any API's form, to text and its images.
//!
//! Nothing is refused here: a client does not choose what its tools return.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use serde_json::{Map, Value, json};

/// Rewrites a tool message's `content`, and turns Anthropic's `is_error` into a label.
pub(super) fn flatten(message: &mut Map<String, Value>, omit_links: bool) {
    let is_error = message.shift_remove("is_error") == Some(Value::Bool(true));
    let content = match message.get_mut("content") {
        None | Some(Value::Null) => return,
        Some(content) => content,
    };
    let parts = match &*content {
        Value::Array(parts) => parts.as_slice(),
        single => std::slice::from_ref(single),
    };
    let images: Vec<_> = parts.iter().map(|part| image_url(part, omit_links)).collect();
    if images.iter().all(Option::is_none) {
        let mut text = as_text(content);
        if is_error {
            text.insert_str(0, "Error: ");
        }
        *content = Value::String(text);
        return;
    }
    let mut flat = Vec::new();
    if is_error {
        flat.push(json!({"type": "text", "text": "Error:"}));
    }
    for (part, image) in parts.iter().zip(images) {
        flat.push(match image {
            Some(url) => json!({"type": "image_url", "image_url": {"url": url}}),
            None => json!({"type": "text", "text": as_text(part)}),
        });
    }
    *content = flat.into();
}

/// The `data:` URL of a part that holds an image, or the URL of one that links to it.
fn image_url(part: &Value, omit_links: bool) -> Option<String> {
    let source = &part["source"];
    if part["type"].as_str()? == "image"
        && let Some(media_type) = source["media_type"].as_str()
        && let Some(data) = source["data"].as_str()
    {
        return Some(format!("data:{media_type};base64,{data}"));
    }
    let url = part["image_url"].as_str().or(part["image_url"]["url"].as_str())?;
    let is_link = !url.starts_with("data:");
    if is_link && omit_links {
        return None;
    }
    Some(url.to_owned())
}

/// What is not text is given as JSON. An image or a file is only mentioned, since its base64 would
/// fill the context.
fn as_text(output: &Value) -> String {
    if let Some(text) = output.as_str() {
        return text.to_owned();
    }
    if let Some(parts) = output.as_array()
        && parts.iter().all(|part| part.get("type").is_some())
    {
        return parts.iter().map(as_text).collect::<Vec<_>>().join("\n");
    }
    let Some(kind) = output["type"].as_str() else {
        return python_json(output);
    };
    if let Some(text) = output["text"].as_str() {
        return text.to_owned();
    }
    let source = &output["source"];
    if kind == "document"
        && source["type"] == "text"
        && let Some(text) = source["data"].as_str()
    {
        return text.to_owned();
    }
    match kind {
        "image" | "image_url" | "input_image" | "computer_screenshot" => "[image omitted]".into(),
        "document" | "file" | "input_file" => "[file omitted]".into(),
        _ => python_json(output),
    }
}

/// As `json.dumps(value, ensure_ascii=False)`, the form that models were trained on.
fn python_json(value: &Value) -> String {
    let mut text = Vec::new();
    let mut serializer = Serializer::with_formatter(&mut text, PythonStyle);
    value.serialize(&mut serializer).expect("a JSON value can be written to memory");
    String::from_utf8(text).expect("JSON is UTF-8")
}

struct PythonStyle;

impl Formatter for PythonStyle {
    fn begin_array_value<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        if first { Ok(()) } else { out.write_all(b", ") }
    }

    fn begin_object_key<W: ?Sized + Write>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(out, first)
    }

    fn begin_object_value<W: ?Sized + Write>(&mut self, out: &mut W) -> io::Result<()> {
        out.write_all(b": ")
    }

    /// Rust switches to an exponent at the same sizes as Python, but neither signs nor pads it.
    fn write_f64<W: ?Sized + Write>(&mut self, out: &mut W, number: f64) -> io::Result<()> {
        let text = format!("{number:?}");
        match text.split_once('e') {
            Some((digits, exponent)) => {
                let exponent: i32 = exponent.parse().expect("an exponent is an integer");
                write!(out, "{digits}e{exponent:+03}")
            }
            None => out.write_all(text.as_bytes()),
        }
    }
}
