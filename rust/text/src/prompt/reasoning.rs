//! Reasoning that is written inside an assistant's text, with its markers.

use super::conversation::{Message, Role};
use super::marks::hide_tags;
use crate::reply::{Markers, Opening};

const HARMONY_START: &str = "<|start|>assistant";
const HARMONY_FINAL: &str = "<|channel|>final<|message|>";

/// Leaves for the template the reasoning that opens an earlier answer, and hides every other tag.
/// Templates drop all that comes before a closing tag, even where an answer only talks about it.
pub fn protect(message: &mut Message, markers: Markers) {
    match message.role {
        Role::Assistant => protect_answer(message, markers),
        _ => message.content = hide_tags(&message.content),
    }
}

fn protect_answer(answer: &mut Message, markers: Markers) {
    if markers == Markers::HARMONY {
        split_channels(answer);
    }
    let (reasoning, text) = answer.content.split_at(leading_reasoning(answer, markers));
    answer.content = [reasoning, &hide_tags(text)].concat();
    answer.reasoning = answer.reasoning.as_deref().map(hide_tags);
}

/// The length of the reasoning that starts the content, with its markers.
fn leading_reasoning(answer: &Message, markers: Markers) -> usize {
    let content = &answer.content;
    let close = content.find(markers.close);
    if markers == Markers::HARMONY {
        return 0;
    }
    if let Some(rest) = content.trim_start().strip_prefix(markers.open) {
        return close.map_or(content.len() - rest.len(), |at| at + markers.close.len());
    }
    // Where the prompt opened the reasoning, a server that does not parse it returns only its end.
    let may_be_opened = [Markers::THINK, Markers::MINIMAX].contains(&markers);
    let Some(at) = close.filter(|_| may_be_opened) else { return 0 };
    let before = &content[..at];
    let is_mention = before.ends_with([' ', '`', '\'', '"', '('])
        || before.contains(markers.open)
        || answer.reasoning.as_ref().is_some_and(|reasoning| !reasoning.is_empty());
    if is_mention { 0 } else { at + markers.close.len() }
}

/// Reads a gpt-oss reply that a server returned with its channels' headers.
fn split_channels(answer: &mut Message) {
    let text = answer.content.trim();
    let text = text.strip_prefix(HARMONY_START).unwrap_or(text);
    let Some((before, text)) = text.split_once(HARMONY_FINAL) else { return };
    let reasoning = match before.strip_prefix(Markers::HARMONY.open) {
        Some(reasoning) => reasoning.trim_end_matches(HARMONY_START).trim_end_matches("<|end|>"),
        None if before.is_empty() => "",
        None => return,
    };
    let reasoning = reasoning.to_owned();
    answer.content = text.trim_end_matches("<|return|>").trim_end_matches("<|end|>").to_owned();
    if !reasoning.is_empty() {
        answer.add_reasoning(&reasoning);
    }
}

/// Appends what the assistant has already said to a prompt that opens its turn.
pub fn continue_turn(prompt: &mut String, said: &Message, markers: Markers) -> Opening {
    let mut is_open = prompt.trim_end().ends_with(markers.open);
    let on_own_lines = is_open && prompt.ends_with('\n');
    let reasoning = said.reasoning.as_deref().unwrap_or_default();
    if !reasoning.is_empty() {
        if !is_open {
            prompt.push_str(markers.open);
        }
        prompt.push_str(reasoning);
        is_open = true;
    }
    if said.content.is_empty() {
        return match (is_open, reasoning.is_empty()) {
            (true, true) => Opening::Reasoning,
            (true, false) => Opening::MidReasoning,
            (false, _) => Opening::Turn,
        };
    }
    // The content may bring its own markers.
    let opened = said.content.trim_start().strip_prefix(markers.open);
    let closed = said.content.contains(markers.close);
    if is_open && opened.is_none() && !closed {
        let (before, after) = if on_own_lines { ("\n", "\n\n") } else { ("", "") };
        prompt.extend([before, markers.close, after]);
    }
    if markers == Markers::HARMONY && opened.is_none() {
        prompt.push_str(HARMONY_FINAL);
    }
    prompt.push_str(opened.filter(|_| is_open).unwrap_or(&said.content));
    if opened.is_some() && !closed { Opening::MidReasoning } else { Opening::MidText }
}
