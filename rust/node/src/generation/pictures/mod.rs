//! Replaces the links to images in a chat with the images, once, on the node that was asked. So a
//! resumed reply sees the same ones, and no runner touches the web.

mod addresses;
mod fetch;

use std::collections::BTreeMap;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use exo_types::ModelCard;
use exo_types::generation::{GenerationError, GenerationRequest, Prompt};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use self::fetch::{Allowance, Fault, Web, fetch};
use crate::request_memory::Reservation;

const MAX_LINKS: usize = 100;
/// For all of a prompt's links together.
const DEADLINE: Duration = Duration::from_secs(20);

pub(super) async fn embed(
    request: &mut GenerationRequest,
    card: &ModelCard,
    allows_private: bool,
    memory: &Reservation,
) -> Result<(), GenerationError> {
    let Prompt::Chat(chat) = &mut request.prompt else { return Ok(()) };
    let links = links(&mut chat.messages);
    let sees = card.vision.is_some() || card.capabilities.iter().any(|it| it == "vision");
    match links.first() {
        Some((path, _)) if !sees => Err(refuse(path, format!("{} takes no images", card.model_id))),
        _ => replace(links, &fetch::Internet { allows_private }, DEADLINE, memory).await,
    }
}

fn refuse(path: &str, fault: String) -> GenerationError {
    GenerationError::invalid("messages", format!("cannot fetch the image in {path}: {fault}"))
}

/// Each web address that stands for an image, and where it is.
fn links(messages: &mut [Value]) -> Vec<(String, &mut String)> {
    let mut found = Vec::new();
    for (index, message) in messages.iter_mut().enumerate() {
        let parts = match message.get_mut("content") {
            Some(Value::Array(parts)) => parts.as_mut_slice(),
            Some(single) => std::slice::from_mut(single),
            None => continue,
        };
        for (at, part) in parts.iter_mut().enumerate() {
            let url = match part.get_mut("image_url") {
                Some(Value::Object(fields)) => fields.get_mut("url"),
                other => other,
            };
            let is_web =
                |scheme: &str| ["http", "https"].iter().any(|it| it.eq_ignore_ascii_case(scheme));
            if let Some(Value::String(url)) = url
                && url.split_once(':').is_some_and(|(scheme, _)| is_web(scheme))
            {
                found.push((format!("messages[{index}].content[{at}]"), url));
            }
        }
    }
    found
}

async fn replace(
    links: Vec<(String, &mut String)>,
    web: &impl Web,
    limit: Duration,
    memory: &Reservation,
) -> Result<(), GenerationError> {
    if let Some((path, _)) = links.get(MAX_LINKS) {
        return Err(refuse(path, format!("a prompt may link to {MAX_LINKS} images")));
    }
    let deadline = Instant::now() + limit;
    let mut allowance = Allowance::new(memory);
    let mut known: BTreeMap<String, Vec<u8>> = BTreeMap::new();
    for (path, url) in links {
        let explain = |fault| match fault {
            Fault::Refused(reason) => refuse(&path, reason),
            Fault::NoMemory(error) => error,
        };
        if let Some(bytes) = known.get(url) {
            // A repeated image is fetched once, but takes its room in the prompt again.
            allowance.take(bytes.len()).map_err(explain)?;
        } else {
            let Ok(fetched) = timeout_at(deadline, fetch(web, url, &mut allowance)).await else {
                let reason = format!("a prompt's images must arrive within {} s", limit.as_secs());
                return Err(refuse(&path, reason));
            };
            known.insert(url.clone(), fetched.map_err(explain)?);
        }
        let bytes = &known[url];
        // The format is read from the file, whatever its server calls it.
        *url = format!("data:application/octet-stream;base64,{}", BASE64_STANDARD.encode(bytes));
    }
    Ok(())
}

#[cfg(test)]
mod tests;
