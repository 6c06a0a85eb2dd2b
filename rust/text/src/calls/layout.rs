//! How each format writes a call: the inverse of the parsers, for examples and for grammars.

use serde_json::{Value, json};

use super::elements::NAMESPACE;
use super::{CallFormat, Tools};
use crate::{python, xtml};

/// What leaves room for the rest of a Harmony header.
const MAX_HARMONY_NAME_BYTES: usize = 128;

/// A block of calls is `lead`, the calls with `separator` between them, and `trail`.
pub struct Block {
    pub lead: String,
    /// Unset if the format has one call a turn.
    pub separator: Option<&'static str>,
    pub trail: String,
}

/// How the arguments of a call are written.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Notation {
    /// As one object.
    Json,
    /// One by one, each between the two texts that [`CallFormat::around_argument`] gives.
    Tagged,
    /// The same, but in order of name and with commas between them.
    Listed,
    /// As Python's keyword arguments. Strings are quoted and escaped, as in JSON.
    Keywords,
}

impl CallFormat {
    pub fn layout(self) -> Block {
        let opener = self.openers().first().unwrap_or(&"");
        let closer = self.closer();
        let between = |lead: &str, separator, trail: &str| Block {
            lead: format!("{opener}{lead}"),
            separator: Some(separator),
            trail: format!("{trail}{closer}"),
        };
        let bare = |separator| Block { lead: String::new(), separator, trail: String::new() };
        match self {
            Self::Json | Self::Xml | Self::Glm => bare(Some("\n")),
            Self::Gemma | Self::Mimo | Self::MistralNamed | Self::Llama4Json => bare(Some("")),
            Self::Llama4 => Block { lead: "[".into(), separator: Some(", "), trail: "]".into() },
            Self::MiniMaxM3 => between("\n", "\n", "\n"),
            // Harmony's closing marker is a stop token.
            Self::Llama | Self::Harmony => bare(None),
            Self::Nemotron | Self::Mistral | Self::Pythonic => between("[", ", ", "]"),
            // Its calls follow an empty answer.
            Self::Xtml => Block {
                lead: format!("{}{opener}", xtml::CLOSE_RESPONSE),
                separator: Some(""),
                trail: format!("{closer}{}", xtml::CLOSE_MESSAGE),
            },
            Self::Phi | Self::Granite3 => between("[", ", ", "]"),
            Self::Kimi | Self::DeepSeekV31 => between("", "", ""),
            Self::MiniMax | Self::DeepSeekV32 | Self::DeepSeekV4 | Self::DeepSeekV41 => {
                between("\n", "\n", "\n")
            }
        }
    }

    /// What comes before and after the arguments of one call. Kimi's openings hold
    /// [`Self::CALL_NUMBER`].
    pub fn around_call(self, name: &str) -> (String, &'static str) {
        let object = |key: &str| format!("{{\"name\": {}, \"{key}\": ", Value::from(name));
        match self {
            Self::Json => (format!("<tool_call>\n{}", object("arguments")), "}\n</tool_call>"),
            Self::Nemotron | Self::Phi | Self::Granite3 | Self::Mistral => {
                (object("arguments"), "}")
            }
            Self::MistralNamed => (format!("[TOOL_CALLS]{name}[ARGS]"), ""),
            Self::Pythonic | Self::Llama4 => (format!("{name}("), ")"),
            Self::Llama | Self::Llama4Json => (object("parameters"), "}"),
            Self::Xml | Self::Mimo => {
                (format!("<tool_call>\n<function={name}>\n"), "</function>\n</tool_call>")
            }
            Self::Glm => (format!("<tool_call>{name}"), "</tool_call>"),
            Self::MiniMax => (format!("<invoke name=\"{name}\">\n"), "</invoke>"),
            Self::MiniMaxM3 => {
                (format!("{NAMESPACE}<invoke name=\"{name}\">"), "]<]minimax[>[</invoke>")
            }
            Self::Gemma => (format!("<|tool_call>call:{name}{{"), "}<tool_call|>"),
            Self::Kimi => (
                format!(
                    "<|tool_call_begin|>functions.{name}:{}<|tool_call_argument_begin|>",
                    Self::CALL_NUMBER
                ),
                "<|tool_call_end|>",
            ),
            Self::Xtml => (
                xtml::open("call", &[("tool", name), ("index", Self::CALL_NUMBER)]),
                "<|close|>call<|sep|>",
            ),
            Self::DeepSeekV31 => {
                (format!("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>"), "<｜tool▁call▁end｜>")
            }
            Self::DeepSeekV32 | Self::DeepSeekV4 => {
                (format!("<｜DSML｜invoke name=\"{name}\">\n"), "</｜DSML｜invoke>")
            }
            Self::DeepSeekV41 => {
                (format!("<｜DSML｜ invoke name=\"{name}\">\n"), "</｜DSML｜ invoke>")
            }
            Self::Harmony => (
                format!("<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"),
                "",
            ),
        }
    }

    /// Stands for the call's place among the conversation's calls, or in XTML the turn's.
    pub const CALL_NUMBER: &str = "<NUMBER>";
    /// Stands in XTML for the type of a value that is JSON.
    pub const VALUE_TYPE: &str = "<TYPE>";

    pub fn notation(self) -> Notation {
        use CallFormat::*;
        match self {
            Xml | Mimo | Glm | MiniMax | Xtml | DeepSeekV32 | DeepSeekV4 | DeepSeekV41 => {
                Notation::Tagged
            }
            Gemma => Notation::Listed,
            MiniMaxM3 => Notation::Tagged,
            Pythonic | Llama4 => Notation::Keywords,
            Llama4Json | Phi | Granite3 => Notation::Json,
            Json | Nemotron | Mistral | MistralNamed | Llama | Kimi | DeepSeekV31 | Harmony => {
                Notation::Json
            }
        }
    }

    /// What comes before and after one value, which is bare text if `is_text` and otherwise JSON.
    pub fn around_argument(self, key: &str, is_text: bool) -> (String, String) {
        let (open, close) = match self {
            Self::MiniMaxM3 => {
                return (format!("{NAMESPACE}<{key}>"), format!("{NAMESPACE}</{key}>"));
            }
            Self::Xml => (format!("<parameter={key}>\n"), "\n</parameter>\n"),
            Self::Mimo => (format!("<parameter={key}>"), "</parameter>\n"),
            Self::Glm => (format!("<arg_key>{key}</arg_key><arg_value>"), "</arg_value>"),
            Self::MiniMax => (format!("<parameter name=\"{key}\">"), "</parameter>\n"),
            Self::DeepSeekV32 | Self::DeepSeekV4 => (
                format!("<｜DSML｜parameter name=\"{key}\" string=\"{is_text}\">"),
                "</｜DSML｜parameter>\n",
            ),
            Self::DeepSeekV41 => (
                format!("<｜DSML｜ parameter name=\"{key}\" string=\"{is_text}\">"),
                "</｜DSML｜ parameter>\n",
            ),
            Self::Xtml => {
                let kind = if is_text { "string" } else { Self::VALUE_TYPE };
                (
                    xtml::open("argument", &[("key", key), ("type", kind)]),
                    "<|close|>argument<|sep|>",
                )
            }
            Self::Pythonic | Self::Llama4 if is_text => (format!("{key}=\""), "\""),
            Self::Pythonic | Self::Llama4 => (format!("{key}="), ""),
            _ if is_text => (format!("{}:<|\"|>", gemma_key(key)), "<|\"|>"),
            _ => (format!("{}:", gemma_key(key)), ""),
        };
        (open, close.to_owned())
    }

    /// Whether a call to this tool is read back as one. Most formats escape nothing.
    pub fn can_write_name(self, name: &str, tools: &Tools) -> bool {
        if self == Self::Harmony {
            return name.len() <= MAX_HARMONY_NAME_BYTES && !name.contains([' ', '\n', '<']);
        }
        let arguments = if self.notation() == Notation::Json { "{}" } else { "" };
        let (_, calls) = self.extract(&self.write_call(name, arguments), tools, true);
        calls.first().is_some_and(|call| call.name == name)
    }

    /// The same for a parameter's name, in a format whose arguments are not JSON.
    pub fn can_write_key(self, key: &str) -> bool {
        let (open, close) = self.around_argument(key, true);
        let text = self.write_call("tool", &[&open, "text", &close].concat());
        let tools = Tools::new(&[json!({"function": {"name": "tool"}})]);
        let (_, calls) = self.extract(&text, &tools, true);
        calls.first().is_some_and(|call| call.arguments == python::json(&json!({key: "text"})))
    }

    /// A turn's calls, as the model would write them.
    pub fn write_calls<'a>(self, calls: impl Iterator<Item = (&'a str, &'a Value)>) -> String {
        let block = self.layout();
        let write = |(name, arguments)| {
            let (open, close) = self.around_call(name);
            [&open, &self.write_arguments(arguments), close].concat()
        };
        let calls: Vec<_> = calls.map(write).collect();
        [block.lead, calls.join(block.separator.unwrap_or_default()), block.trail].concat()
    }

    fn write_arguments(self, arguments: &Value) -> String {
        match self.notation() {
            Notation::Json => python::json(arguments),
            Notation::Keywords => python::keywords(arguments),
            _ => unreachable!("the templates of {self:?} write its calls"),
        }
    }

    fn write_call(self, name: &str, arguments: &str) -> String {
        let block = self.layout();
        let (open, close) = self.around_call(name);
        let open = open.replace(Self::CALL_NUMBER, "0");
        [&block.lead, &open, arguments, close, &block.trail].concat()
    }
}

/// A bare key ends at a colon or a brace, and loses the white space around it.
fn gemma_key(key: &str) -> String {
    if key.contains([':', '}', '"']) || key.trim() != key {
        format!("<|\"|>{key}<|\"|>")
    } else {
        key.to_owned()
    }
}
