//! Takes the images out of a chat, and finds their places again in what the template wrote.
//!
//! While a conversation is reshaped, each image is a mark in its message's text. Clients cannot
//! guess a mark, so nothing that they write moves an image or stands in for one.

use std::borrow::Cow;
use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

use exo_types::generation::GenerationError;
use exo_vision::MAX_IMAGES;
use serde_json::{Value, json};

use super::conversation::{Message, is_image};

/// Either side of an image's number.
static MARK: LazyLock<String> = LazyLock::new(secret);
/// Stands, while the template runs, where a client spelled the placeholder.
static SPELLED: LazyLock<String> = LazyLock::new(secret);

fn secret() -> String {
    format!("x{:016x}x", RandomState::new().hash_one(0))
}

#[derive(Clone)]
pub struct Attachment<'a> {
    /// Such as `messages[1].content[0]`.
    pub path: String,
    pub url: &'a str,
}

impl Attachment<'_> {
    pub fn refuse(&self, fault: String) -> GenerationError {
        GenerationError::invalid("messages", format!("the image in {} {fault}", self.path))
    }
}

/// The messages with marks for their images. `refusal` says why the model takes none.
pub fn lift<'a>(
    messages: &'a [Value],
    refusal: Option<&str>,
) -> Result<(Cow<'a, [Value]>, Vec<Attachment<'a>>), String> {
    let parts_of = |message: &'a Value| match &message["content"] {
        Value::Array(parts) => parts.as_slice(),
        single => std::slice::from_ref(single),
    };
    if !messages.iter().flat_map(parts_of).any(is_image) {
        return Ok((messages.into(), Vec::new()));
    }
    let mut lifted = Vec::new();
    let mut found = Vec::new();
    for (index, message) in messages.iter().enumerate() {
        let fields = message.as_object().filter(|_| parts_of(message).iter().any(is_image));
        let Some(fields) = fields else {
            lifted.push(message.clone());
            continue;
        };
        let mut mark = |(at, part): (usize, &'a Value)| {
            if !is_image(part) {
                return Ok(part.clone());
            }
            let path = format!("messages[{index}].content[{at}]");
            let url = part["image_url"]["url"].as_str().or(part["image_url"].as_str());
            match (refusal, url) {
                // The client did not choose what a tool returns, and could not go on if refused.
                (Some(_), _) if message["role"] == "tool" => Ok("[image omitted]".into()),
                (Some(reason), _) => Err(format!("{path} holds an image, but {reason}")),
                (_, None) => Err(format!("{path}.image_url.url must be a string")),
                _ if message["role"] == "assistant" => {
                    Err(format!("{path} holds an image, which an assistant message may not"))
                }
                _ if found.len() == MAX_IMAGES => {
                    Err(format!("{path} is past the limit of {MAX_IMAGES} images in a prompt"))
                }
                (None, Some(url)) => {
                    found.push(Attachment { path, url });
                    Ok(format!("{0}{1}{0}", *MARK, found.len() - 1).into())
                }
            }
        };
        let content = parts_of(message).iter().enumerate().map(&mut mark);
        let content = ("content".to_owned(), content.collect::<Result<Value, _>>()?);
        let others = fields.iter().filter(|(key, _)| *key != "content");
        lifted.push(others.map(|(key, it)| (key.clone(), it.clone())).chain([content]).collect());
    }
    Ok((lifted.into(), found))
}

/// The numbers of the images in these messages, in order.
pub fn order(messages: &[Message]) -> impl Iterator<Item = usize> {
    let numbers = messages.iter().flat_map(|it| it.content.split(&*MARK).skip(1).step_by(2));
    numbers.filter_map(|number| number.parse().ok())
}

/// The texts around the images in `content`, without the line breaks that joined the parts.
pub fn texts_around(content: &str) -> Vec<&str> {
    let mut texts: Vec<_> = content.split(&*MARK).step_by(2).collect();
    for after in 1..texts.len() {
        texts[after - 1] = texts[after - 1].strip_suffix('\n').unwrap_or(texts[after - 1]);
        texts[after] = texts[after].strip_prefix('\n').unwrap_or(texts[after]);
    }
    texts
}

/// Content as the templates of multimodal models take it, with an image between each two texts.
pub fn as_parts(texts: &[&str]) -> Value {
    let parts = texts.iter().enumerate().flat_map(|(index, text)| {
        let image = (index > 0).then(|| json!({"type": "image"}));
        let is_kept = !text.is_empty() || texts.len() == 1;
        image.into_iter().chain(is_kept.then(|| json!({"type": "text", "text": text})))
    });
    parts.collect()
}

/// Hides the placeholder wherever a client has spelled it.
pub fn disguise(value: &mut Value, placeholder: &str) {
    match value {
        Value::String(text) => *text = text.replace(placeholder, &SPELLED),
        Value::Array(items) => items.iter_mut().for_each(|item| disguise(item, placeholder)),
        Value::Object(fields) => {
            let field = |(key, mut value): (String, Value)| {
                disguise(&mut value, placeholder);
                (key.replace(placeholder, &SPELLED), value)
            };
            *fields = std::mem::take(fields).into_iter().map(field).collect();
        }
        _ => {}
    }
}

/// The texts around the placeholders that the template wrote.
pub fn split(prompt: &str, placeholder: &str) -> Vec<String> {
    prompt.split(placeholder).map(|text| text.replace(&*SPELLED, placeholder)).collect()
}
