//! The checks that need no model, so that a bad request is refused before one is loaded.

use serde_json::Value;

use super::{
    Chat, Embed, GenerationError, GenerationRequest, Grammar, MAX_EMBEDDING_INPUTS, MAX_JSON_DEPTH,
    MAX_MESSAGES, MAX_SCHEMA_BYTES, MAX_STOP_STRING_BYTES, MAX_STOP_STRINGS, MAX_STOP_TOKEN_IDS,
    MAX_TOOLS, MAX_TOP_LOGPROBS, Prompt, Rerank, ToolChoice,
};

type Checked = Result<(), GenerationError>;

impl GenerationRequest {
    pub fn validate(&self) -> Checked {
        match &self.prompt {
            Prompt::Chat(chat) => check_chat(chat)?,
            Prompt::Embed(embed) => check_embed(embed)?,
            Prompt::Rerank(rerank) => check_rerank(rerank)?,
            Prompt::Image(image) => image.validate()?,
            Prompt::Text(_) | Prompt::Tokens(_) | Prompt::Infill { .. } => {}
        }
        if let Some(schema) = &self.json_schema {
            if !schema.is_object() {
                return refuse("json_schema", "a JSON schema must be an object");
            }
            check_depth("json_schema", [schema])?;
        }
        if let Some(grammar) = &self.grammar {
            if self.json_schema.is_some() {
                return refuse(
                    "grammar",
                    "a reply can follow a grammar or a JSON schema, not both",
                );
            }
            check_grammar(grammar)?;
        }
        if let Some(limit) = self.max_tokens.filter(|&limit| limit < self.min_tokens) {
            let message = format!("min_tokens is {}, but max_tokens is {limit}", self.min_tokens);
            return refuse("min_tokens", message);
        }
        check_stop(&self.stop)?;
        let stop_tokens = self.stop_token_ids.len();
        check_count("stop_token_ids", "stop_token_ids", stop_tokens, MAX_STOP_TOKEN_IDS)?;
        check_alternatives("top_logprobs", self.top_logprobs)?;
        check_alternatives("prompt_logprobs", self.prompt_logprobs)?;
        self.sampling.validate()
    }
}

fn check_chat(chat: &Chat) -> Checked {
    if chat.messages.is_empty() {
        return refuse("messages", "messages must not be empty");
    }
    check_count("messages", "messages", chat.messages.len(), MAX_MESSAGES)?;
    check_count("tools", "tools", chat.tools.len(), MAX_TOOLS)?;
    check_depth("messages", &chat.messages)?;
    check_depth("tools", &chat.tools)?;
    check_depth("chat_template_kwargs", chat.template_kwargs.values())?;
    if chat.continue_final_message == Some(true) && chat.add_generation_prompt == Some(true) {
        let message = "continue_final_message and add_generation_prompt cannot both be true";
        return refuse("continue_final_message", message);
    }
    if chat.tool_choice != ToolChoice::Auto && chat.tools.is_empty() {
        return refuse("tool_choice", "a tool call is required, but no tool is offered");
    }
    Ok(())
}

fn check_embed(embed: &Embed) -> Checked {
    let count = embed.inputs.len();
    if count == 0 || count > MAX_EMBEDDING_INPUTS {
        let message = format!("there must be 1 to {MAX_EMBEDDING_INPUTS} inputs, not {count}");
        return refuse("input", message);
    }
    Ok(())
}

fn check_rerank(rerank: &Rerank) -> Checked {
    let count = rerank.documents.len();
    if count == 0 || count > MAX_EMBEDDING_INPUTS {
        let message = format!("there must be 1 to {MAX_EMBEDDING_INPUTS} documents, not {count}");
        return refuse("documents", message);
    }
    if rerank.max_tokens_per_doc == Some(0) {
        return refuse("max_tokens_per_doc", "max_tokens_per_doc must be at least 1");
    }
    Ok(())
}

fn check_grammar(grammar: &Grammar) -> Checked {
    let bytes = match grammar {
        Grammar::Regex(text) | Grammar::Source(text) => text.len(),
        Grammar::Choice(texts) if texts.is_empty() => {
            return refuse("grammar", "the list of choices is empty");
        }
        // Each counts a separator, so that empty ones are bounded too.
        Grammar::Choice(texts) => texts.iter().map(|text| text.len() + 1).sum(),
    };
    check_count("grammar", "bytes in the grammar", bytes, MAX_SCHEMA_BYTES)
}

fn check_alternatives(field: &str, count: Option<u32>) -> Checked {
    match count {
        Some(count) if count > MAX_TOP_LOGPROBS => {
            refuse(field, format!("{field} must be at most {MAX_TOP_LOGPROBS}, not {count}"))
        }
        _ => Ok(()),
    }
}

fn check_stop(stops: &[String]) -> Checked {
    check_count("stop", "stop strings", stops.len(), MAX_STOP_STRINGS)?;
    if stops.iter().any(|stop| stop.is_empty() || stop.len() > MAX_STOP_STRING_BYTES) {
        let message = format!("a stop string must have 1 to {MAX_STOP_STRING_BYTES} bytes");
        return refuse("stop", message);
    }
    Ok(())
}

fn check_count(field: &str, items: &str, count: usize, limit: usize) -> Checked {
    if count > limit {
        return refuse(field, format!("there are {count} {items}; the limit is {limit}"));
    }
    Ok(())
}

fn check_depth<'a>(field: &str, values: impl IntoIterator<Item = &'a Value>) -> Checked {
    if values.into_iter().any(|value| is_deeper(value, MAX_JSON_DEPTH)) {
        return refuse(field, format!("{field} is nested more than {MAX_JSON_DEPTH} levels deep"));
    }
    Ok(())
}

fn is_deeper(value: &Value, levels: usize) -> bool {
    match value {
        Value::Array(_) | Value::Object(_) if levels == 0 => true,
        Value::Array(items) => items.iter().any(|item| is_deeper(item, levels - 1)),
        Value::Object(members) => members.values().any(|member| is_deeper(member, levels - 1)),
        _ => false,
    }
}

fn refuse(field: &str, message: impl Into<String>) -> Checked {
    Err(GenerationError::invalid(field, message))
}
