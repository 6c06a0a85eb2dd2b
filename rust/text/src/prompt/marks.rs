//! Texts that stand in a conversation while a template runs, and that no client can guess.

use std::hash::{BuildHasher, RandomState};
use std::sync::LazyLock;

/// Either side of an image's number.
pub static IMAGE: LazyLock<String> = LazyLock::new(secret);
/// Where a client spelled the image placeholder.
pub static SPELLED: LazyLock<String> = LazyLock::new(secret);
/// Where the turns that a client gave as tokens end.
pub static CONTEXT_END: LazyLock<String> = LazyLock::new(secret);
/// Where the prompt ends, inside a message that the model is to continue.
pub static PROMPT_END: LazyLock<String> = LazyLock::new(secret);
/// Inside a word that the template must write without recognising it.
pub static HIDDEN: LazyLock<String> = LazyLock::new(secret);

/// Templates look for these in what the assistant said, and then drop text or refuse it.
const REASONING_TAGS: [&str; 7] =
    ["<think>", "</think>", "<mm:think>", "</mm:think>", "<|channel>", "<channel|>", "<|channel|>"];

fn secret() -> String {
    format!("x{:016x}x", RandomState::new().hash_one(0))
}

/// Keeps a template from taking anything in `text` for reasoning.
pub fn hide_tags(text: &str) -> String {
    let mut hidden = String::with_capacity(text.len());
    for (index, piece) in text.split('<').enumerate() {
        if index > 0 {
            hidden.push('<');
            if REASONING_TAGS.iter().any(|tag| piece.starts_with(&tag[1..])) {
                hidden.push_str(&HIDDEN);
            }
        }
        hidden.push_str(piece);
    }
    hidden
}

pub fn reveal(prompt: String) -> String {
    if prompt.contains(&*HIDDEN) { prompt.replace(&*HIDDEN, "") } else { prompt }
}
