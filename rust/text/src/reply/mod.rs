//! Turns sampled tokens into text, reasoning and tool calls.
//!
//! Bytes become characters, which pass the stop strings and then a parser one at a time. The
//! result therefore depends on the text alone, not on how tokens cut it.

mod harmony;
mod scanner;
mod sections;
mod xtml;

use std::sync::Arc;

use exo_types::generation::{ToolCall, ToolCallDelta};

use self::harmony::Harmony;
use self::scanner::Scanner;
use self::sections::Sections;
use self::xtml::Xtml;
use crate::Prepared;
use crate::calls::{CallFormat, Tools};
use crate::vocabulary::Vocabulary;

/// What one token released.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Delta {
    pub text: String,
    pub reasoning: String,
    pub tool_calls: Vec<ToolCallDelta>,
    /// The stop string that this token completed. The reply is over: call [`Reply::finish`].
    pub stop_sequence: Option<String>,
}

/// What was still held back when the reply ended.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Tail {
    pub text: String,
    pub reasoning: String,
    pub call_deltas: Vec<ToolCallDelta>,
    /// All of the reply's calls.
    pub tool_calls: Vec<ToolCall>,
    /// Whether one of them was cut off or malformed, so that the reply must not pass for whole.
    pub has_incomplete_call: bool,
}

/// The markers around a model's reasoning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Markers {
    pub open: &'static str,
    pub close: &'static str,
}

impl Markers {
    pub const THINK: Self = Self { open: "<think>", close: "</think>" };
    pub const MINIMAX: Self = Self { open: "<mm:think>", close: "</mm:think>" };
    pub const MISTRAL: Self = Self { open: "[THINK]", close: "[/THINK]" };
    pub const GEMMA: Self = Self { open: "<|channel>thought", close: "<channel|>" };
    pub const HARMONY: Self =
        Self { open: "<|channel|>analysis<|message|>", close: "<|end|><|start|>assistant" };
    pub const XTML: Self = Self {
        open: "<|open|>think<|sep|>",
        close: "<|close|>think<|sep|><|open|>response<|sep|>",
    };
}

/// Where the prompt leaves the model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Opening {
    Turn,
    /// Just after the marker that opens reasoning.
    Reasoning,
    MidReasoning,
    MidText,
}

/// How to read the reply to one chat.
#[derive(Clone, Debug)]
pub struct Syntax {
    pub reasoning: Markers,
    pub calls: CallFormat,
    /// Whether the model was trained to make several calls in one turn.
    pub parallel_calls: bool,
    pub tools: Tools,
    pub opening: Opening,
}

enum Parser {
    Plain,
    Sections(Sections),
    Harmony(Harmony),
    Xtml(Xtml),
}

/// The reader of one reply. It is a function of the tokens pushed, so replaying them on another
/// machine gives the same pieces.
pub struct Reply {
    vocabulary: Arc<Vocabulary>,
    stop_tokens: Arc<[u32]>,
    strip_space: bool,
    /// The first bytes of a character whose others are yet to come.
    partial: Vec<u8>,
    stops: Scanner,
    /// How many more tokens pass before stop strings are looked for.
    tokens_before_stops: u32,
    parser: Parser,
    reasoning_tokens: u32,
    saw_stop_token: bool,
    saw_stop_string: bool,
}

impl Reply {
    /// With `raw`, reasoning and tool calls stay in the text, markers and all.
    pub fn new(prompt: &Prepared, stop: &[String], raw: bool) -> Self {
        let opening = prompt.syntax.as_ref().map(|syntax| syntax.opening);
        let syntax = prompt.syntax.clone().filter(|_| !raw);
        Self {
            stop_tokens: prompt.stop_tokens.clone(),
            strip_space: prompt.vocabulary.strips_leading_space && opening == Some(Opening::Turn),
            stops: Scanner::new(stop),
            ..Self::without_stops(prompt.vocabulary.clone(), syntax)
        }
    }

    /// For tokens that have been sampled already.
    pub(crate) fn without_stops(vocabulary: Arc<Vocabulary>, syntax: Option<Arc<Syntax>>) -> Self {
        let parser = match syntax {
            None => Parser::Plain,
            Some(syntax) if syntax.calls == CallFormat::Harmony => {
                Parser::Harmony(Harmony::new(syntax))
            }
            Some(syntax) if syntax.reasoning == Markers::XTML => Parser::Xtml(Xtml::new(syntax)),
            Some(syntax) => Parser::Sections(Sections::new(syntax)),
        };
        Self {
            vocabulary,
            stop_tokens: Arc::default(),
            strip_space: false,
            partial: Vec::new(),
            stops: Scanner::new(None::<&str>),
            tokens_before_stops: 0,
            parser,
            reasoning_tokens: 0,
            saw_stop_token: false,
            saw_stop_string: false,
        }
    }

    /// Stop strings are looked for only after this many tokens.
    pub fn set_min_tokens(&mut self, count: u32) {
        self.tokens_before_stops = count;
    }

    /// Takes the next token. Push a stop token too: it has no text, but tells a call that the
    /// model left unclosed from one that was cut off.
    pub fn push(&mut self, token: u32) -> Delta {
        let mut delta = Delta::default();
        if self.saw_stop_string {
            return delta;
        }
        self.saw_stop_token = self.stop_tokens.contains(&token);
        if self.saw_stop_token {
            return delta;
        }
        let was_reasoning = self.in_reasoning();
        let looks_for_stops = self.tokens_before_stops == 0;
        self.tokens_before_stops = self.tokens_before_stops.saturating_sub(1);
        let mut released = String::new();
        for character in self.whole_characters(token).chars() {
            if std::mem::take(&mut self.strip_space) && character == ' ' {
                continue;
            }
            if !looks_for_stops {
                released.push(character);
            } else if let Some(stop) = self.stops.push(character, &mut released) {
                delta.stop_sequence = Some(stop.to_owned());
                self.saw_stop_string = true;
                break;
            }
        }
        self.parse(&released, &mut delta);
        let reasoned = was_reasoning || self.in_reasoning() || !delta.reasoning.is_empty();
        self.reasoning_tokens += u32::from(reasoned);
        delta
    }

    /// Ends the reply. A character that was cut off is dropped. A call that was is incomplete, or
    /// text if it had not been announced.
    pub fn finish(&mut self) -> Tail {
        let mut delta = Delta::default();
        let held = self.stops.take_held();
        self.parse(&held, &mut delta);
        let ended = self.saw_stop_token || self.saw_stop_string;
        let tool_calls = match std::mem::replace(&mut self.parser, Parser::Plain) {
            Parser::Plain => Vec::new(),
            Parser::Sections(parser) => parser.finish(ended, &mut delta),
            Parser::Xtml(parser) => parser.finish(ended, &mut delta),
            Parser::Harmony(parser) => parser.finish(&mut delta),
        };
        let Delta { text, reasoning, tool_calls: call_deltas, .. } = delta;
        let has_incomplete_call = tool_calls.iter().any(|call| call.incomplete);
        Tail { text, reasoning, call_deltas, tool_calls, has_incomplete_call }
    }

    /// Tokens spent on reasoning so far, its markers included.
    pub fn reasoning_tokens(&self) -> u32 {
        self.reasoning_tokens
    }

    /// Whether the next token belongs to the reasoning.
    pub fn in_reasoning(&self) -> bool {
        match &self.parser {
            Parser::Plain => false,
            Parser::Sections(parser) => parser.in_reasoning(),
            Parser::Xtml(parser) => parser.in_reasoning(),
            Parser::Harmony(parser) => parser.in_reasoning(),
        }
    }

    fn parse(&mut self, text: &str, delta: &mut Delta) {
        match &mut self.parser {
            Parser::Plain => delta.text.push_str(text),
            Parser::Sections(parser) => text.chars().for_each(|c| parser.push(c, delta)),
            Parser::Xtml(parser) => text.chars().for_each(|c| parser.push(c, delta)),
            Parser::Harmony(parser) => text.chars().for_each(|c| parser.push(c, delta)),
        }
    }

    /// The characters that this token completes, with U+FFFD for bytes that can start none.
    fn whole_characters(&mut self, token: u32) -> String {
        self.partial.extend_from_slice(self.vocabulary.bytes(token));
        let unfinished = match self.partial.utf8_chunks().last().map(|chunk| chunk.invalid()) {
            Some(tail) if str::from_utf8(tail).is_err_and(|e| e.error_len().is_none()) => {
                tail.len()
            }
            _ => 0,
        };
        let whole = self.partial.drain(..self.partial.len() - unfinished);
        String::from_utf8_lossy(whole.as_slice()).into_owned()
    }
}
