//! The formats in which models write tool calls, and their parsers.

mod cursor;
mod gemma;
mod json;
mod layout;
mod schema;
mod tagged;
mod tools;

use exo_types::generation::ToolCall;
use serde_json::Value;

use self::cursor::Cursor;
pub use self::cursor::Quoting;
pub use self::layout::Notation;
pub use self::tools::{Parameter, Tools};

/// A broken call may be read to the end of the reply before it fails, so only this many are tried.
const MAX_BROKEN_CALLS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallFormat {
    /// Qwen's and Hermes', and what a model with no format of its own is taught.
    Json,
    /// Qwen3-Coder, Qwen3.5, Nemotron 3, Step.
    Xml,
    Glm,
    MiniMax,
    Gemma,
    Kimi,
    DeepSeekV31,
    DeepSeekV32,
    DeepSeekV4,
    /// Llama-Nemotron and Nemotron Nano v2.
    Nemotron,
    Mistral,
    Llama,
    /// gpt-oss, whose calls are messages; see `reply::harmony`.
    Harmony,
}

/// A call as the model wrote it, before its tool's schema is applied.
struct RawCall {
    id: Option<String>,
    name: String,
    arguments: Vec<(String, Argument)>,
}

enum Argument {
    Typed(Value),
    /// The format writes `007` the same way whether it is a string or a number.
    Untyped(String),
}

impl CallFormat {
    /// The formats that a template is tested for, the least distinctive last.
    pub const DETECTABLE: [Self; 12] = [
        Self::Json,
        Self::Xml,
        Self::Glm,
        Self::MiniMax,
        Self::Gemma,
        Self::Kimi,
        Self::DeepSeekV31,
        Self::DeepSeekV32,
        Self::DeepSeekV4,
        Self::Nemotron,
        Self::Mistral,
        Self::Llama,
    ];

    /// The markers that start a block of calls.
    pub fn openers(self) -> &'static [&'static str] {
        match self {
            Self::Json | Self::Glm => &["<tool_call>"],
            // Qwen3-Coder often leaves out the outer tag.
            Self::Xml => &["<tool_call>", "<function="],
            Self::MiniMax => &["<minimax:tool_call>"],
            Self::Gemma => &["<|tool_call>"],
            Self::Kimi => &["<|tool_calls_section_begin|>"],
            Self::DeepSeekV31 => &["<｜tool▁calls▁begin｜>"],
            Self::DeepSeekV32 => &["<｜DSML｜function_calls>"],
            Self::DeepSeekV4 => &["<｜DSML｜tool_calls>"],
            Self::Nemotron => &["<TOOLCALL>"],
            Self::Mistral => &["[TOOL_CALLS]"],
            Self::Llama => &["<|python_tag|>"],
            Self::Harmony => &[],
        }
    }

    fn closer(self) -> &'static str {
        match self {
            Self::Json | Self::Xml | Self::Glm => "</tool_call>",
            Self::MiniMax => "</minimax:tool_call>",
            Self::Gemma => "<tool_call|>",
            Self::Kimi => "<|tool_calls_section_end|>",
            Self::DeepSeekV31 => "<｜tool▁calls▁end｜>",
            Self::DeepSeekV32 => "</｜DSML｜function_calls>",
            Self::DeepSeekV4 => "</｜DSML｜tool_calls>",
            Self::Nemotron => "</TOOLCALL>",
            Self::Harmony => "<|call|>",
            Self::Mistral | Self::Llama => "",
        }
    }

    /// Whether a reply that is just a JSON object may be a call.
    pub fn is_bare_json(self) -> bool {
        self == Self::Llama
    }

    /// Tokens with which the model hands the turn to a tool or the user.
    pub fn turn_endings(self) -> &'static [&'static str] {
        match self {
            Self::Glm => &["<|observation|>", "<|user|>"],
            Self::Gemma => &["<|tool_response>"],
            Self::Llama => &["<|eom_id|>"],
            Self::Harmony => &["<|call|>", "<|return|>"],
            _ => &[],
        }
    }

    /// Separates the calls in `text` from the rest of it, broken calls included. `ended` says
    /// that the model chose to stop here, which excuses a missing last marker.
    pub fn extract(self, text: &str, tools: &Tools, ended: bool) -> (String, Vec<ToolCall>) {
        let mut kept = String::new();
        let mut calls = Vec::new();
        let mut copied = 0;
        let mut searched = 0;
        let mut broken = 0;
        while let Some(start) = self.next_opener(text, searched)
            && broken < MAX_BROKEN_CALLS
        {
            let mut cursor = Cursor::new(&text[start..]);
            if let Some(block) = self.block(&mut cursor, tools, ended) {
                calls.extend(block.into_iter().map(|call| tools.typed(call)));
                kept.push_str(text[copied..start].trim_end());
                copied = text.len() - cursor.rest().len();
                searched = copied;
            } else {
                searched = text.len() - self.after_opener(&text[start..]).len();
                broken += 1;
            }
        }
        let rest = &text[copied..];
        kept.push_str(if calls.is_empty() { rest } else { rest.trim_end() });
        (kept, calls)
    }

    /// Where the search goes on after a broken `block`.
    fn after_opener(self, block: &str) -> &str {
        let opened = self.openers().iter().find_map(|opener| block.strip_prefix(opener));
        // Without an opener, the block starts with a brace.
        let rest = opened.unwrap_or_else(|| &block[1..]);
        // Its `<function=` must not be read as a call of its own.
        rest.trim_start().strip_prefix("<function=").unwrap_or(rest)
    }

    fn next_opener(self, text: &str, from: usize) -> Option<usize> {
        if self.is_bare_json() && from == 0 && text.trim_start().starts_with('{') {
            return text.find('{');
        }
        let opens =
            |at: &usize| self.openers().iter().any(|opener| text[*at..].starts_with(opener));
        text[from..].char_indices().map(|(offset, _)| from + offset).find(opens)
    }

    fn block(self, cursor: &mut Cursor, tools: &Tools, ended: bool) -> Option<Vec<RawCall>> {
        let opened = cursor.eat(self.openers().first()?);
        let calls = match self {
            Self::Json | Self::Nemotron => json::objects(cursor)?,
            Self::Mistral => json::mistral(cursor)?,
            // With no marker of its own, only the name tells a call from an answer in JSON.
            Self::Llama => json::objects(cursor)
                .filter(|calls| calls.iter().all(|call| tools.offers(&call.name)))?,
            Self::Kimi => json::kimi(cursor)?,
            Self::DeepSeekV31 => json::deepseek(cursor)?,
            Self::Xml => tagged::XML.calls(cursor)?,
            Self::MiniMax => tagged::MINIMAX.calls(cursor)?,
            Self::DeepSeekV32 | Self::DeepSeekV4 => tagged::DSML.calls(cursor)?,
            Self::Glm => vec![tagged::glm(cursor)?],
            Self::Gemma => vec![gemma::call(cursor)?],
            Self::Harmony => return None,
        };
        let closed = cursor.eat(self.closer()) || !opened || (ended && cursor.is_done());
        let named = calls.iter().all(|call| tools.offers(&call.name) || is_name(&call.name));
        (closed && named && !calls.is_empty()).then_some(calls)
    }
}

/// A tool that was not offered is still a call, so that the client can tell the model so.
fn is_name(text: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_alphanumeric() || "_-.:/".contains(c))
}
