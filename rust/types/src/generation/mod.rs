//! The one request type and the one event stream that every HTTP dialect translates to and from.

pub(crate) mod error;
mod normalize;
mod tool_result;

use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use self::error::{ErrorKind, GenerationError};
use crate::sampling::Sampling;

pub const MAX_MESSAGES: usize = 20_000;
pub const MAX_TOOLS: usize = 1024;
/// The longest prompt that is counted, which bounds the tokenizer's time and memory.
pub const MAX_COUNTED_TOKENS: usize = 1 << 22;
pub const MAX_EMBEDDING_INPUTS: usize = 2048;
pub const MAX_STOP_STRINGS: usize = 64;
pub const MAX_STOP_STRING_BYTES: usize = 1024;
pub const MAX_TOP_LOGPROBS: u32 = 20;
/// For the schemas that one reply is held to, together.
pub const MAX_SCHEMA_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GenerationRequest {
    pub model: String,
    pub prompt: Prompt,
    /// Unset, or more than the context has left, means all that it has left.
    #[serde(default)]
    pub max_tokens: Option<u32>,
    #[serde(default)]
    pub sampling: Sampling,
    #[serde(default)]
    pub stop: Vec<String>,
    /// When set, the reply's text is JSON that fits this schema, unless it calls a tool instead.
    #[serde(default)]
    pub json_schema: Option<Value>,
    /// When set, each token reports its log-probability and this many alternatives.
    #[serde(default)]
    pub top_logprobs: Option<u32>,
    /// Bans the stop tokens and parses nothing, so that the reply reaches `max_tokens`.
    #[serde(default)]
    pub bench: bool,
    #[serde(default = "yes")]
    pub use_prefix_cache: bool,
    #[serde(default = "yes")]
    pub speculate: bool,
    /// Tokens of this reply that the client already has. The runner replays them without
    /// emitting them and carries on, which with the same seed gives the same text. For
    /// embeddings, the indices of the vectors that it has.
    #[serde(default)]
    pub resume: Vec<u32>,
    /// Asks only for the prompt's length, which may exceed the context. The reply is `Started` and
    /// `Finished`, and it does not wait for a place in the batch.
    #[serde(default)]
    pub count_only: bool,
}

fn yes() -> bool {
    true
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Prompt {
    Chat(Chat),
    /// Continued as it stands, with no template.
    Text(String),
    Tokens(Vec<u32>),
    /// Answered with a vector for each input. The request's other settings do not apply.
    Embed(Embed),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Embed {
    pub inputs: Vec<EmbedInput>,
    /// Whether an input past the model's limit loses its end, rather than being refused.
    pub truncate: bool,
    /// Keeps only this many of each vector's first values.
    pub dimensions: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a string or a list of token ids")]
pub enum EmbedInput {
    Text(String),
    /// Taken as they stand, with no special tokens added.
    Tokens(Vec<u32>),
}

/// A conversation in OpenAI's form, which is also what chat templates expect.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Chat {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    /// `false` allows only one call: a grammar admits no second, and any that comes is dropped.
    pub parallel_calls: Option<bool>,
    pub enable_thinking: Option<bool>,
    pub reasoning_effort: Option<String>,
    /// Whether an image that a tool's result links to is only mentioned, rather than fetched. The
    /// HTTP API sets it, since a client does not choose what its tools return.
    pub omit_tool_image_links: bool,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ToolChoice {
    #[default]
    Auto,
    /// The reply calls one or more of the tools.
    Required,
    /// The reply calls this tool, once.
    Name(String),
}

impl GenerationRequest {
    pub fn new(model: impl Into<String>, prompt: Prompt) -> Self {
        Self {
            model: model.into(),
            prompt,
            max_tokens: None,
            sampling: Sampling::default(),
            stop: Vec::new(),
            json_schema: None,
            top_logprobs: None,
            bench: false,
            use_prefix_cache: true,
            speculate: true,
            resume: Vec::new(),
            count_only: false,
        }
    }

    /// The checks that need no model, so that a bad request is refused before one is loaded.
    pub fn validate(&self) -> Result<(), GenerationError> {
        let refuse = |field: &str, message: String| Err(GenerationError::invalid(field, message));
        match &self.prompt {
            Prompt::Chat(chat) if chat.messages.is_empty() => {
                return refuse("messages", "messages must not be empty".into());
            }
            Prompt::Chat(chat) if chat.messages.len() > MAX_MESSAGES => {
                let count = chat.messages.len();
                return refuse(
                    "messages",
                    format!("there are {count} messages; the limit is {MAX_MESSAGES}"),
                );
            }
            Prompt::Chat(chat) if chat.tools.len() > MAX_TOOLS => {
                let count = chat.tools.len();
                return refuse(
                    "tools",
                    format!("there are {count} tools; the limit is {MAX_TOOLS}"),
                );
            }
            Prompt::Chat(chat) if chat.tool_choice != ToolChoice::Auto && chat.tools.is_empty() => {
                return refuse(
                    "tool_choice",
                    "a tool call is required, but no tool is offered".into(),
                );
            }
            Prompt::Embed(embed) if !(1..=MAX_EMBEDDING_INPUTS).contains(&embed.inputs.len()) => {
                let count = embed.inputs.len();
                return refuse(
                    "input",
                    format!("there must be 1 to {MAX_EMBEDDING_INPUTS} inputs, not {count}"),
                );
            }
            _ => {}
        }
        if self.json_schema.as_ref().is_some_and(|schema| !schema.is_object()) {
            return refuse("json_schema", "a JSON schema must be an object".into());
        }
        if self.max_tokens == Some(0) {
            return refuse("max_tokens", "max_tokens must be at least 1".into());
        }
        if self.stop.len() > MAX_STOP_STRINGS {
            let count = self.stop.len();
            return refuse(
                "stop",
                format!("there are {count} stop strings; the limit is {MAX_STOP_STRINGS}"),
            );
        }
        if self.stop.iter().any(|stop| stop.is_empty() || stop.len() > MAX_STOP_STRING_BYTES) {
            return refuse(
                "stop",
                format!("a stop string must have 1 to {MAX_STOP_STRING_BYTES} bytes"),
            );
        }
        if let Some(count) = self.top_logprobs.filter(|&count| count > MAX_TOP_LOGPROBS) {
            return refuse(
                "top_logprobs",
                format!("top_logprobs must be at most {MAX_TOP_LOGPROBS}, not {count}"),
            );
        }
        self.sampling.validate()
    }
}

/// A reply is `Started`, any number of `PrefillProgress`, `Token` and `Embedding`, then `Finished`.
/// `Failed` ends it at any point; a refusal comes before `Started`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum GenerationEvent {
    Started { prompt_tokens: u32 },
    PrefillProgress { processed_tokens: u32, total_tokens: u32 },
    Token(Token),
    Embedding(Embedding),
    Finished(Finish),
    Failed(GenerationError),
}

impl GenerationEvent {
    pub fn is_last(&self) -> bool {
        matches!(self, Self::Finished(_) | Self::Failed(_))
    }
}

/// The vector of one input, of length 1. They come in the inputs' order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Embedding {
    pub index: u32,
    pub values: Vec<f32>,
}

/// One sampled token, with the text that it released: none while part of a character or a
/// possible stop string is held back, and all that was held on the reply's last token.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub id: u32,
    pub text: String,
    pub reasoning: String,
    pub logprobs: Option<TokenLogprobs>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenLogprobs {
    pub chosen: Logprob,
    pub top: Vec<Logprob>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprob {
    pub token: String,
    pub bytes: Vec<u8>,
    pub logprob: f32,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Finish {
    pub reason: FinishReason,
    /// The stop string that ended the reply, if one did.
    pub stop_sequence: Option<String>,
    pub tool_calls: Vec<ToolCall>,
    pub usage: Usage,
    pub stats: Stats,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum FinishReason {
    Stop,
    Length,
    ToolCalls,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCall {
    /// Set only where the model's format supplies one.
    pub id: Option<String>,
    pub name: String,
    /// JSON text.
    pub arguments: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub prompt_tokens: u32,
    pub cached_tokens: u32,
    pub completion_tokens: u32,
    pub reasoning_tokens: u32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Stats {
    /// Uncached prompt tokens over the time from admission to the first token.
    pub prompt_tps: f64,
    /// Tokens after the first, over the time from the first to the last.
    pub generation_tps: f64,
    pub peak_memory_bytes: u64,
}
