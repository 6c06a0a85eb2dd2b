//! The markup of Kimi K3's chats: tags as in XML, with special tokens for the angle brackets.
//!
//! The assistant's message has a `think` element, a `response`, and perhaps `tools` with its calls.

/// A tokenizer with all of these belongs to such a model.
pub const TOKENS: [&str; 4] = ["<|open|>", "<|close|>", "<|sep|>", END_OF_MESSAGE];
pub const END_OF_MESSAGE: &str = "<|end_of_msg|>";

pub const CLOSE_THINK: &str = "<|close|>think<|sep|>";
pub const OPEN_RESPONSE: &str = "<|open|>response<|sep|>";
pub const CLOSE_RESPONSE: &str = "<|close|>response<|sep|>";
pub const CLOSE_MESSAGE: &str = "<|close|>message<|sep|>";
/// What the model writes between an answer's last word and its stop token.
pub const AFTER_ANSWER: &str = "<|close|>response<|sep|><|close|>message<|sep|>";

pub fn open(tag: &str, attributes: &[(&str, &str)]) -> String {
    let write = |(key, value): &(&str, &str)| format!(" {key}=\"{}\"", escape(value));
    format!("<|open|>{tag}{}<|sep|>", attributes.iter().map(write).collect::<String>())
}

pub fn element(tag: &str, attributes: &[(&str, &str)], body: &str) -> String {
    format!("{}{body}<|close|>{tag}<|sep|>", open(tag, attributes))
}

/// Of an attribute's value. Nothing else is escaped.
fn escape(value: &str) -> String {
    value.replace('&', "&amp;").replace('"', "&quot;")
}

/// The value of `key` among a tag's `attributes`.
pub fn attribute(attributes: &str, key: &str) -> Option<String> {
    let mut parts = attributes.split('"');
    loop {
        let (name, value) = (parts.next()?, parts.next()?);
        if name.trim().strip_suffix('=') == Some(key) {
            return Some(value.replace("&quot;", "\"").replace("&amp;", "&"));
        }
    }
}
