//! The one request type and the one event stream that every HTTP dialect translates to and from.

pub mod body;
pub(crate) mod error;
mod image;
pub(crate) mod lenient;
mod normalize;
mod size;
mod task;
mod tool_result;
mod validate;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub use self::error::{ErrorKind, GenerationError};
pub use self::image::*;
use crate::KeepAlive;
use crate::sampling::Sampling;

pub const MAX_MESSAGES: usize = 20_000;
pub const MAX_TOOLS: usize = 1024;
/// For a message, a tool or a schema. serde_json parses 128 levels, which leaves room for the
/// messages that carry a request.
pub const MAX_JSON_DEPTH: usize = 100;
/// The longest prompt that is counted, which bounds the tokenizer's time and memory.
pub const MAX_COUNTED_TOKENS: usize = 1 << 22;
pub const MAX_EMBEDDING_INPUTS: usize = 2048;
pub const MAX_STOP_STRINGS: usize = 64;
pub const MAX_STOP_STRING_BYTES: usize = 1024;
pub const MAX_STOP_TOKEN_IDS: usize = 1024;
pub const MAX_TOP_LOGPROBS: u32 = 20;
/// For the schemas that one reply is held to, together, or for its grammar.
pub const MAX_SCHEMA_BYTES: usize = 1 << 20;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct GenerationRequest {
    pub model: String,
    pub prompt: Prompt,
    /// Unset, or more than the context has left, means all that it has left. With 0 the
    /// prompt is read and nothing is generated.
    #[serde(default, deserialize_with = "lenient::limit")]
    pub max_tokens: Option<u32>,
    #[serde(default)]
    pub sampling: Sampling,
    #[serde(default, deserialize_with = "lenient::stop_strings")]
    pub stop: Vec<String>,
    /// When set, the reply's text is JSON that fits this schema, unless it calls a tool instead.
    #[serde(default)]
    pub json_schema: Option<Value>,
    /// When set, the reply's text fits this grammar. It cannot be combined with `json_schema`.
    #[serde(default)]
    pub grammar: Option<Grammar>,
    /// Asks for the prompt's own tokens, as `PromptTokens`. With `count_only` it is a tokenizer.
    #[serde(default)]
    pub echo: bool,
    /// As `echo`, and each token but the first reports its log-probability and this many
    /// alternatives.
    #[serde(default)]
    pub prompt_logprobs: Option<u32>,
    /// Whether a `Prompt::Text` gets the tokens that the tokenizer puts around every text.
    #[serde(default = "yes")]
    pub add_special_tokens: bool,
    /// Tokens that end the reply, beside the model's own.
    #[serde(default)]
    pub stop_token_ids: Vec<u32>,
    /// Bans the stop tokens until the reply is this long.
    #[serde(default)]
    pub min_tokens: u32,
    /// When set, each token reports its log-probability and this many alternatives.
    #[serde(default)]
    pub top_logprobs: Option<u32>,
    /// Bans the stop tokens, so that the reply reaches `max_tokens`.
    #[serde(default)]
    pub ignore_eos: bool,
    /// Leaves reasoning and tool calls in the text, with their markers.
    #[serde(default)]
    pub raw_output: bool,
    /// The earlier name for `ignore_eos` and `raw_output` together. Read the three through
    /// [`Self::ignores_eos`] and [`Self::has_raw_output`].
    #[serde(default)]
    pub bench: bool,
    #[serde(default = "yes")]
    pub use_prefix_cache: bool,
    #[serde(default = "yes")]
    pub speculate: bool,
    /// Tokens of this reply that the client already has. The runner replays them without
    /// emitting them and carries on, which with the same seed gives the same text. For
    /// embeddings, reranking and images, the indices of the final results that it has.
    #[serde(default)]
    pub resume: Vec<u32>,
    /// Asks only for the prompt's length, which may exceed the context. The reply is `Started` and
    /// `Finished`, and it does not wait for a place in the batch.
    #[serde(default)]
    pub count_only: bool,
    /// How long an instance that was loaded on demand may be idle, from this request on.
    #[serde(default)]
    pub keep_alive: Option<KeepAlive>,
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
    /// Answered with the text between the two, by a model that has fill-in-the-middle tokens.
    Infill {
        prefix: String,
        suffix: String,
    },
    /// Answered with a vector for each input. The request's other settings do not apply.
    Embed(Embed),
    /// Answered with a score for each document. The request's other settings do not apply.
    Rerank(Rerank),
    /// Answered with pictures. Of the request's other settings, only the seed applies.
    Image(ImagePrompt),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Grammar {
    Regex(String),
    /// Lark or GBNF, which clients send in the same field.
    Source(String),
    /// Exactly one of these texts.
    Choice(Vec<String>),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Embed {
    pub inputs: Vec<EmbedInput>,
    /// Whether an input past the model's limit loses its end, rather than being refused.
    pub truncate: bool,
    /// Keeps only this many of each vector's first values.
    pub dimensions: Option<u32>,
    /// Refuses token ids that lack the tokenizer's special tokens. The HTTP API sets it, since some
    /// of its clients send another tokenizer's ids unasked.
    pub require_special_tokens: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(untagged, expecting = "a string or a list of token ids")]
pub enum EmbedInput {
    Text(String),
    /// Taken as they stand, with no special tokens added.
    Tokens(Vec<u32>),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rerank {
    pub query: String,
    pub documents: Vec<String>,
    /// What relevance means, for a model whose prompt has a place for that.
    pub instruction: Option<String>,
    /// Whether a pair past its limit is cut, rather than refused.
    #[serde(default = "yes")]
    pub truncate: bool,
    /// Only this much of each document is read, whatever `truncate` is.
    pub max_tokens_per_doc: Option<u32>,
    /// Lowers the model's limit for a query with one document.
    pub max_tokens_per_pair: Option<u32>,
    /// Asks for logits, rather than their sigmoids.
    #[serde(default)]
    pub raw_scores: bool,
}

/// A conversation in OpenAI's form, which is also what chat templates expect.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Chat {
    pub messages: Vec<Value>,
    /// The system prompt, unless there is a `context` or one among the messages. It is kept apart
    /// from those so that an error names a message by the client's own index.
    pub default_system: Option<String>,
    pub tools: Vec<Value>,
    pub tool_choice: ToolChoice,
    /// `false` allows only one call: a grammar admits no second, and any that comes is dropped.
    pub parallel_calls: Option<bool>,
    pub enable_thinking: Option<bool>,
    pub reasoning_effort: Option<String>,
    /// More variables for the chat template.
    pub template_kwargs: Map<String, Value>,
    /// Whether the oldest turns are dropped, when the prompt would not fit the context.
    pub truncate: bool,
    /// Whether the reply continues the last message. Unset, it does if that is the assistant's and
    /// `add_generation_prompt` is unset too.
    pub continue_final_message: Option<bool>,
    /// Whether the prompt ends with the opening of the assistant's turn. Unset, it does unless the
    /// last message is continued.
    pub add_generation_prompt: Option<bool>,
    /// The tokens of earlier turns, which `messages` follow: Ollama's `context`.
    pub context: Vec<u32>,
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
            grammar: None,
            echo: false,
            prompt_logprobs: None,
            add_special_tokens: true,
            stop_token_ids: Vec::new(),
            min_tokens: 0,
            top_logprobs: None,
            ignore_eos: false,
            raw_output: false,
            bench: false,
            use_prefix_cache: true,
            speculate: true,
            resume: Vec::new(),
            count_only: false,
            keep_alive: None,
        }
    }

    pub fn ignores_eos(&self) -> bool {
        self.ignore_eos || self.bench
    }

    pub fn has_raw_output(&self) -> bool {
        self.raw_output || self.bench
    }
}

/// A reply is `Started`, any number of the events in between, then `Finished`. `Failed` ends it at
/// any point; a refusal comes before `Started`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum GenerationEvent {
    Started {
        prompt_tokens: u32,
    },
    PrefillProgress {
        processed_tokens: u32,
        total_tokens: u32,
    },
    /// The prompt's tokens from position `start`. All come in order, before the first `Token`.
    PromptTokens {
        start: u32,
        tokens: Vec<Token>,
    },
    Token(Token),
    Embedding(Embedding),
    /// How relevant one document is. They come in the documents' order.
    Score {
        index: u32,
        score: f64,
    },
    ImageProgress(ImageProgress),
    ImagePreview(ImagePreview),
    /// A finished picture. They come in order, each after its own progress and previews.
    Image(GeneratedImage),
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
    #[serde(default)]
    pub tool_calls: Vec<ToolCallDelta>,
}

/// More of a tool call that is being written. A call's deltas add up to its entry in `Finish`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ToolCallDelta {
    /// The call's place in `Finish::tool_calls`. It never falls from one delta to the next.
    pub index: u32,
    /// Only in a call's first delta, and only where the model's format supplies one.
    pub id: Option<String>,
    /// Whole, in a call's first delta and in no other.
    pub name: Option<String>,
    /// The next piece of the JSON text.
    pub arguments: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct TokenLogprobs {
    pub chosen: Logprob,
    pub top: Vec<Logprob>,
    /// For a prompt's token, its place among all tokens: 1 is the likeliest.
    #[serde(default)]
    pub rank: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Logprob {
    #[serde(default)]
    pub id: u32,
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
    /// Cut off or malformed after it was announced, and so not to be run.
    #[serde(default)]
    pub incomplete: bool,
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
