//! Reshapes a conversation where a template would otherwise refuse, drop or move part of it.
//! A conversation that the template can render as it stands is left alone.

use std::collections::{HashMap, HashSet};
use std::mem::take;

use serde_json::{Value, json};

use super::abilities::Abilities;
use super::conversation::{Conversation, Message, Role};
use super::{marks, results, schemas, turns};
use crate::calls::{CallFormat, Notation};
use crate::python;

/// Every result repeats its call's id, which must therefore be short.
const MAX_NAME_CHARS_IN_ID: usize = 256;

/// `format` is the one in which the reply's calls are read. `open_turn` says that the prompt is to
/// end with the opening of the assistant's turn.
pub fn adapt(
    conversation: &mut Conversation,
    can: &Abilities,
    format: CallFormat,
    open_turn: bool,
) {
    results::pair(&mut conversation.messages, can.orphan_results, open_turn);
    match can.calls {
        Some(format) => {
            if !can.parallel_calls {
                one_call_a_message(&mut conversation.messages);
            }
            for_format(conversation, format);
        }
        None => calls_as_text(&mut conversation.messages),
    }
    if !can.declares_tools && !conversation.tools.is_empty() {
        let tools = take(&mut conversation.tools);
        conversation.extend_system(&declare(&tools, format));
    }
    for tool in &mut conversation.tools {
        if let Some(parameters) = tool["function"].get_mut("parameters") {
            schemas::adapt(parameters, can.schemas);
            if format == CallFormat::Harmony {
                schemas::describe_each_parameter(parameters);
            }
        }
    }
    if can.no_think_command && conversation.thinking == Some(false) {
        conversation.extend_system("/no_think");
    }
    if conversation.follows_context {
        // These stand for the context, which replaces all that is written up to the mark.
        let earlier =
            [Message::new(Role::User, "?"), Message::new(Role::Assistant, &*marks::CONTEXT_END)];
        conversation.messages.splice(..0, earlier);
    }
    turns::arrange(conversation, can, open_turn);
}

/// What one family asks of a conversation.
pub fn for_format(conversation: &mut Conversation, format: CallFormat) {
    let effort = conversation.effort.as_deref();
    match format {
        // Kimi reads the tool's name from the id, and imitates any other style that it is shown.
        CallFormat::Kimi => rename_calls(&mut conversation.messages, |name, number| {
            format!("functions.{name:.MAX_NAME_CHARS_IN_ID$}:{number}")
        }),
        CallFormat::Mistral | CallFormat::MistralNamed => {
            rename_calls(&mut conversation.messages, |_, n| format!("{n:09}"))
        }
        CallFormat::DeepSeekV4 if effort == Some("xhigh") => {
            conversation.effort = Some("max".into())
        }
        CallFormat::Harmony => for_harmony(conversation),
        _ => {}
    }
}

fn for_harmony(conversation: &mut Conversation) {
    for tool in &mut conversation.tools {
        if tool["function"]["description"].is_null() {
            tool["function"]["description"] = "".into();
        }
    }
    // The template has one place for both, and refuses a call that comes with both.
    for message in conversation.messages.iter_mut().filter(|message| !message.calls.is_empty()) {
        let text = take(&mut message.content);
        message.content = take(&mut message.reasoning).unwrap_or_default();
        message.append("\n\n", &text);
    }
}

fn rename_calls(messages: &mut [Message], new_id: fn(&str, usize) -> String) {
    let mut renamed = HashMap::new();
    let mut count = 0;
    let mut next_unanswered = Vec::new().into_iter();
    for message in messages {
        let mut ids = Vec::new();
        for call in &mut message.calls {
            let id = new_id(&call.name, count);
            if let Some(old) = call.id.replace(id.clone()) {
                renamed.insert(old, id.clone());
            }
            ids.push(id);
            count += 1;
        }
        if message.role == Role::Tool {
            let by_id = message.call_id.as_ref().and_then(|id| renamed.get(id)).cloned();
            message.call_id = by_id.or(next_unanswered.next()).or(message.call_id.take());
        } else {
            next_unanswered = ids.into_iter();
        }
    }
}

/// Puts the results that follow each turn in the order of its calls, for formats that match
/// them by position.
pub fn sort_results(messages: &mut [Message]) {
    for turn in messages.chunk_by_mut(|_, next| next.role == Role::Tool) {
        let (caller, results) = turn.split_first_mut().expect("chunks are not empty");
        let order: HashMap<_, _> = caller.calls.iter().map(|call| &call.id).zip(0..).collect();
        results.sort_by_key(|result| order.get(&result.call_id).copied().unwrap_or(usize::MAX));
    }
}

/// Turns a message with several calls into as many messages, each followed by its result.
fn one_call_a_message(messages: &mut Vec<Message>) {
    sort_results(messages);
    let mut rest = take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        if message.calls.len() < 2 {
            messages.push(message);
            continue;
        }
        let calls = take(&mut message.calls);
        let ids: HashSet<_> = calls.iter().filter_map(|c| c.id.clone()).collect();
        for call in calls {
            let answers_another = |id: &String| ids.contains(id) && call.id.as_ref() != Some(id);
            let result = rest.next_if(|next| {
                next.role == Role::Tool && !next.call_id.as_ref().is_some_and(answers_another)
            });
            messages.push(Message {
                role: Role::Assistant,
                calls: vec![call],
                ..take(&mut message)
            });
            messages.extend(result);
        }
    }
}

/// Writes calls and their results into the text, for a template that knows of neither.
fn calls_as_text(messages: &mut Vec<Message>) {
    sort_results(messages);
    for message in messages.iter_mut() {
        for call in take(&mut message.calls) {
            let call = python::json(&json!({"name": call.name, "arguments": call.arguments}));
            message
                .append("\n", &format!("<tool_call>\n{}\n</tool_call>", marks::hide_tags(&call)));
        }
        if message.role == Role::Tool {
            message.content = results::as_text(&message.content);
        }
    }
    messages.dedup_by(|next, kept| {
        let merges = next.role == Role::Tool && kept.role == Role::Tool;
        if merges {
            kept.append("\n", &next.content);
        }
        merges
    });
    for message in messages.iter_mut().filter(|message| message.role == Role::Tool) {
        *message = Message::new(Role::User, take(&mut message.content));
    }
}

/// System text that offers the tools, for a template that does not.
fn declare(tools: &[Value], format: CallFormat) -> String {
    let functions: Vec<_> = tools.iter().map(|tool| python::json(&tool["function"])).collect();
    let block = format.layout();
    let (open, close) = format.around_call("TOOL_NAME");
    let is_json = format.notation() == Notation::Json;
    let arguments = if is_json { "{\"PARAMETER\": VALUE}" } else { "ARGUMENTS" };
    format!(
        "## Tools\n\nYou can call these tools, each described in JSON:\n<tools>\n{}\n</tools>\n\n\
         To call one, write exactly this, with its name and arguments filled in:\n{}{arguments}{}\n\
         If no tool is needed, answer directly.",
        functions.join("\n"),
        block.lead + &open,
        close.to_owned() + &block.trail,
    )
}
