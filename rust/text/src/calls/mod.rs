//! The formats in which models write tool calls, and their parsers.

mod cursor;
mod elements;
mod json;
mod layout;
mod parser;
mod pythonic;
mod reader;
mod schema;
mod tagged;
mod tools;
mod values;
mod writer;

use exo_types::generation::ToolCall;

pub use self::layout::Notation;
pub use self::reader::CallReader;
pub use self::schema::listed;
pub use self::tools::{Parameter, Tools};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// Qwen's and Hermes', and what a model with no format of its own is taught.
    Json,
    /// Qwen3-Coder, Qwen3.5, Nemotron 3, Step.
    Xml,
    /// The same, but a value is not on lines of its own, and so keeps a line break at either end.
    Mimo,
    Glm,
    MiniMax,
    /// An element for each argument, and for each of its fields and items.
    MiniMaxM3,
    Gemma,
    Kimi,
    /// Kimi K3's, which only its built-in encoder writes.
    Xtml,
    DeepSeekV31,
    DeepSeekV32,
    DeepSeekV4,
    /// The same, but with a space before the name of each tag.
    DeepSeekV41,
    /// Llama-Nemotron and Nemotron Nano v2.
    Nemotron,
    /// Phi-4-mini.
    Phi,
    /// The same, with no closing marker.
    Granite3,
    Mistral,
    /// Mistral Small 3.2, Ministral 3 and later, which write `NAME[ARGS]` and no list.
    MistralNamed,
    /// LFM2's list of calls in Python's notation.
    Pythonic,
    Llama,
    /// Llama 4's list of calls in Python's notation, which needs no marker.
    Llama4,
    /// The objects that its first template asks for. The two share a parser.
    Llama4Json,
    /// gpt-oss, whose calls are messages; see `reply::harmony`.
    Harmony,
}

impl CallFormat {
    /// The formats that a template is tested for, the least distinctive last.
    pub const DETECTABLE: [Self; 18] = [
        Self::Json,
        // Before `Xml`, whose parser reads its calls too.
        Self::Mimo,
        Self::Xml,
        Self::Glm,
        Self::MiniMax,
        Self::MiniMaxM3,
        Self::Gemma,
        Self::Kimi,
        Self::DeepSeekV31,
        Self::DeepSeekV32,
        Self::DeepSeekV4,
        Self::DeepSeekV41,
        Self::Nemotron,
        Self::Mistral,
        Self::Pythonic,
        Self::Llama,
        Self::Llama4,
        Self::Llama4Json,
    ];

    /// The markers that start a block of calls.
    pub fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Json | Self::Glm => &["<tool_call>"],
            // Qwen3-Coder often leaves out the outer tag.
            Self::Xml | Self::Mimo => &["<tool_call>", "<function="],
            Self::MiniMax => &["<minimax:tool_call>"],
            Self::MiniMaxM3 => &["]<]minimax[>[<tool_call>"],
            Self::Gemma => &["<|tool_call>"],
            Self::Kimi => &["<|tool_calls_section_begin|>"],
            Self::Xtml => &["<|open|>tools<|sep|>"],
            Self::DeepSeekV31 => &["<｜tool▁calls▁begin｜>"],
            Self::DeepSeekV32 => &["<｜DSML｜function_calls>"],
            Self::DeepSeekV4 => &["<｜DSML｜tool_calls>"],
            Self::DeepSeekV41 => &["<｜DSML｜ calls>"],
            Self::Nemotron => &["<TOOLCALL>"],
            Self::Phi | Self::Granite3 => &["<|tool_call|>"],
            Self::Mistral | Self::MistralNamed => &["[TOOL_CALLS]"],
            Self::Pythonic => &["<|tool_call_start|>"],
            Self::Llama => &["<|python_tag|>"],
            Self::Llama4 | Self::Llama4Json => &["<|python_start|>", "<|python_end|>"],
            Self::Harmony => &[],
        }
    }

    fn closer(self) -> &'static str {
        match self {
            Self::Json | Self::Xml | Self::Mimo | Self::Glm => "</tool_call>",
            Self::MiniMax => "</minimax:tool_call>",
            Self::MiniMaxM3 => "]<]minimax[>[</tool_call>",
            Self::Gemma => "<tool_call|>",
            Self::Kimi => "<|tool_calls_section_end|>",
            Self::Xtml => "<|close|>tools<|sep|>",
            Self::DeepSeekV31 => "<｜tool▁calls▁end｜>",
            Self::DeepSeekV32 => "</｜DSML｜function_calls>",
            Self::DeepSeekV4 => "</｜DSML｜tool_calls>",
            Self::DeepSeekV41 => "</｜DSML｜ calls>",
            Self::Nemotron => "</TOOLCALL>",
            Self::Phi => "<|/tool_call|>",
            Self::Granite3 => "",
            Self::Pythonic => "<|tool_call_end|>",
            Self::Harmony => "<|call|>",
            Self::Mistral | Self::MistralNamed | Self::Llama => "",
            Self::Llama4 | Self::Llama4Json => "<|python_end|>",
        }
    }

    /// The characters with which a reply may start a call that has no marker.
    pub fn bare_openers(self) -> &'static [char] {
        match self {
            Self::Llama => &['{'],
            Self::Llama4 | Self::Llama4Json => &['[', '{'],
            _ => &[],
        }
    }

    /// Bare calls are too little to know a format by, so its template must have this header too.
    pub fn header(self) -> Option<&'static str> {
        match self {
            Self::Llama => Some("<|start_header_id|>"),
            Self::Llama4 | Self::Llama4Json => Some("<|header_start|>"),
            _ => None,
        }
    }

    /// Tokens with which the model hands the turn to a tool or the user.
    pub fn turn_endings(self) -> &'static [&'static str] {
        match self {
            Self::Glm => &["<|observation|>", "<|user|>"],
            Self::Gemma => &["<|tool_response>"],
            Self::Llama => &["<|eom_id|>"],
            Self::Llama4 | Self::Llama4Json => &["<|eom|>"],
            Self::Harmony => &["<|call|>", "<|return|>"],
            _ => &[],
        }
    }

    /// Separates the complete calls in `text` from the rest of it. `ended` says that the model
    /// chose to stop here, which excuses a missing last marker.
    pub fn extract(self, text: &str, tools: &Tools, ended: bool) -> (String, Vec<ToolCall>) {
        let (mut kept, mut deltas) = (String::new(), Vec::new());
        let mut reader = CallReader::new(self, tools);
        reader.push(text, &mut kept, &mut deltas);
        let mut calls = reader.finish(ended, &mut kept, &mut deltas);
        calls.retain(|call| !call.incomplete);
        (kept, calls)
    }
}
