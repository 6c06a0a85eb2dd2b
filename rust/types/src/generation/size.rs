//! How much memory a request takes.

use serde_json::{Map, Value};

use super::{EmbedInput, GenerationRequest, Grammar, Prompt, ToolChoice};

/// What an allocator adds to a small block.
const BLOCK_OVERHEAD: usize = 24;
/// An object's member, apart from its value: the key's `String`, its hash and its index.
const MEMBER_OVERHEAD: usize = size_of::<String>() + 3 * size_of::<usize>();
/// A token id is smaller in memory than in JSON, where it has six digits and a comma.
const TOKEN_BYTES: usize = 7;

impl GenerationRequest {
    /// An estimate for one copy, of the parts whose size the client chooses.
    pub fn size_in_bytes(&self) -> usize {
        let stop: usize = self.stop.iter().map(|stop| text_size(stop)).sum();
        let schema = self.json_schema.as_ref().map_or(0, value_size);
        let biases = self.sampling.logit_bias.len() * BLOCK_OVERHEAD;
        let grammar = self.grammar.as_ref().map_or(0, grammar_size);
        let stop_tokens = self.stop_token_ids.len() * TOKEN_BYTES;
        let settings = stop + stop_tokens + schema + grammar + biases;
        text_size(&self.model) + prompt_size(&self.prompt) + settings
    }
}

fn grammar_size(grammar: &Grammar) -> usize {
    match grammar {
        Grammar::Regex(text) | Grammar::Source(text) => text_size(text),
        Grammar::Choice(texts) => texts.iter().map(|text| text_size(text)).sum(),
    }
}

fn prompt_size(prompt: &Prompt) -> usize {
    match prompt {
        Prompt::Chat(chat) => {
            let values: usize = chat.messages.iter().chain(&chat.tools).map(value_size).sum();
            let name = match &chat.tool_choice {
                ToolChoice::Name(name) => text_size(name),
                ToolChoice::Auto | ToolChoice::Required => 0,
            };
            let effort = chat.reasoning_effort.as_ref().map_or(0, String::len);
            let context = chat.context.len() * TOKEN_BYTES;
            let system = chat.default_system.as_ref().map_or(0, String::len);
            values + name + effort + context + system + members_size(&chat.template_kwargs)
        }
        Prompt::Text(text) => text_size(text),
        Prompt::Infill { prefix, suffix } => text_size(prefix) + text_size(suffix),
        Prompt::Tokens(tokens) => tokens.len() * TOKEN_BYTES,
        Prompt::Embed(embed) => embed.inputs.iter().map(input_size).sum(),
        Prompt::Image(image) => {
            let texts = image.images.iter().chain([&image.prompt]).chain(&image.negative_prompt);
            texts.map(|text| text_size(text)).sum()
        }
        Prompt::Rerank(rerank) => {
            let texts = rerank.documents.iter().chain([&rerank.query]).chain(&rerank.instruction);
            texts.map(|text| text_size(text)).sum()
        }
    }
}

fn input_size(input: &EmbedInput) -> usize {
    match input {
        EmbedInput::Text(text) => text_size(text),
        EmbedInput::Tokens(tokens) => BLOCK_OVERHEAD + tokens.len() * TOKEN_BYTES,
    }
}

fn text_size(text: &str) -> usize {
    size_of::<String>() + BLOCK_OVERHEAD + text.len()
}

fn value_size(value: &Value) -> usize {
    let contents = match value {
        Value::Null | Value::Bool(_) | Value::Number(_) => return size_of::<Value>(),
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(value_size).sum(),
        Value::Object(members) => members_size(members),
    };
    size_of::<Value>() + BLOCK_OVERHEAD + contents
}

fn members_size(members: &Map<String, Value>) -> usize {
    members
        .iter()
        .map(|(key, member)| MEMBER_OVERHEAD + BLOCK_OVERHEAD + key.len() + value_size(member))
        .sum()
}
