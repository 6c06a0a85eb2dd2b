//! How each format writes a call: the inverse of the parsers, for examples and for grammars.

use serde_json::Value;

use super::CallFormat;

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
}

impl CallFormat {
    pub fn layout(self) -> Block {
        let (opener, closer) = (self.openers().first().unwrap_or(&""), self.closer());
        let between = |lead: &str, separator, trail: &str| Block {
            lead: format!("{opener}{lead}"),
            separator: Some(separator),
            trail: format!("{trail}{closer}"),
        };
        let bare = |separator| Block { lead: String::new(), separator, trail: String::new() };
        match self {
            Self::Json | Self::Xml | Self::Glm => bare(Some("\n")),
            Self::Gemma => bare(Some("")),
            // Harmony's closing marker is a stop token.
            Self::Llama | Self::Harmony => bare(None),
            Self::Nemotron | Self::Mistral => between("[", ", ", "]"),
            Self::Kimi | Self::DeepSeekV31 => between("", "", ""),
            Self::MiniMax | Self::DeepSeekV32 | Self::DeepSeekV4 => between("\n", "\n", "\n"),
        }
    }

    /// What comes before and after the arguments of one call. Kimi's opening holds [`Self::CALL_NUMBER`].
    pub fn around_call(self, name: &str) -> (String, &'static str) {
        let object = |key: &str| format!("{{\"name\": {}, \"{key}\": ", Value::from(name));
        match self {
            Self::Json => (format!("<tool_call>\n{}", object("arguments")), "}\n</tool_call>"),
            Self::Nemotron | Self::Mistral => (object("arguments"), "}"),
            Self::Llama => (object("parameters"), "}"),
            Self::Xml => (format!("<tool_call>\n<function={name}>\n"), "</function>\n</tool_call>"),
            Self::Glm => (format!("<tool_call>{name}"), "</tool_call>"),
            Self::MiniMax => (format!("<invoke name=\"{name}\">\n"), "</invoke>"),
            Self::Gemma => (format!("<|tool_call>call:{name}{{"), "}<tool_call|>"),
            Self::Kimi => (
                format!(
                    "<|tool_call_begin|>functions.{name}:{}<|tool_call_argument_begin|>",
                    Self::CALL_NUMBER
                ),
                "<|tool_call_end|>",
            ),
            Self::DeepSeekV31 => {
                (format!("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>"), "<｜tool▁call▁end｜>")
            }
            Self::DeepSeekV32 | Self::DeepSeekV4 => {
                (format!("<｜DSML｜invoke name=\"{name}\">\n"), "</｜DSML｜invoke>")
            }
            Self::Harmony => (
                format!("<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"),
                "",
            ),
        }
    }

    /// Stands for the call's place among all of the conversation's calls.
    pub const CALL_NUMBER: &str = "<NUMBER>";

    pub fn notation(self) -> Notation {
        use CallFormat::*;
        match self {
            Xml | Glm | MiniMax | DeepSeekV32 | DeepSeekV4 => Notation::Tagged,
            Gemma => Notation::Listed,
            Json | Nemotron | Mistral | Llama | Kimi | DeepSeekV31 | Harmony => Notation::Json,
        }
    }

    /// What comes before and after one value, which is bare text if `is_text` and otherwise JSON.
    pub fn around_argument(self, key: &str, is_text: bool) -> (String, &'static str) {
        match self {
            Self::Xml => (format!("<parameter={key}>\n"), "\n</parameter>\n"),
            Self::Glm => (format!("<arg_key>{key}</arg_key><arg_value>"), "</arg_value>"),
            Self::MiniMax => (format!("<parameter name=\"{key}\">"), "</parameter>\n"),
            Self::DeepSeekV32 | Self::DeepSeekV4 => (
                format!("<｜DSML｜parameter name=\"{key}\" string=\"{is_text}\">"),
                "</｜DSML｜parameter>\n",
            ),
            _ if is_text => (format!("{key}:<|\"|>"), "<|\"|>"),
            _ => (format!("{key}:"), ""),
        }
    }
}
