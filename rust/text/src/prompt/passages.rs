//! The fixed passages that DeepSeek V3.2 and later were trained with. They are DeepSeek's text, so
//! they are taken from the model's folder: from its template, or else from its encoder script.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Once;

use serde_json::json;

use super::conversation::{Conversation, Message, Role};
use super::deepseek::{BOS, DSML, DeepSeek, USER};
use super::template::Template;
use crate::files::{self, ModelFiles};
use crate::python;

const EFFORTS: [&str; 2] = ["high", "max"];
const SCHEMAS: &str = "{tool_schemas}";
/// The fields of V4.1's passage, and the constants that fill them.
const TAG_NAMES: [(&str, &str); 3] = [
    ("{tc_block_name}", "tool_calls_block_name"),
    ("{tool_call_tag_name}", "tool_call_tag_name"),
    ("{tool_parameter_tag_name}", "tool_parameter_tag_name"),
];

pub struct Passages {
    /// What comes before and after the tools' schemas.
    pub tools: [String; 2],
    /// What opens the prompt, by reasoning effort.
    pub efforts: HashMap<&'static str, String>,
    /// The script that the folder lacks, if it has neither source.
    missing: Option<(PathBuf, Once)>,
}

impl Passages {
    pub fn load(version: DeepSeek, files: &ModelFiles, template: Option<&Template>) -> Self {
        if let Some(passages) = template.and_then(Self::from_template) {
            return passages;
        }
        let name = match version {
            DeepSeek::V32 => "encoding_dsv32.py",
            DeepSeek::V4 => "encoding_dsv4.py",
            DeepSeek::V41 => "encoding.py",
        };
        for folder in [files.dir.join("encoding"), files.dir.clone()] {
            let script = files::read(&folder.join(name)).ok().flatten();
            if let Some(passages) = script.as_deref().and_then(Self::from_script) {
                return passages;
            }
        }
        Self::bare(version, files.dir.join("encoding").join(name))
    }

    /// For a chat that needs one of the passages.
    pub fn warn_if_missing(&self) {
        let Some((script, warned)) = &self.missing else { return };
        warned.call_once(|| {
            tracing::warn!(
                "{} is missing or unreadable, so this model's prompts lack the instructions on \
                 tools and reasoning effort that it was trained with. Pull the model again",
                script.display()
            );
        });
    }

    /// Renders small chats, and keeps what the template adds to them.
    fn from_template(template: &Template) -> Option<Self> {
        const SYSTEM: &str = "probe system";
        let messages = vec![Message::new(Role::System, SYSTEM), Message::new(Role::User, "?")];
        let chat = Conversation { messages, thinking: Some(true), ..Conversation::default() };
        let function = json!({"name": "probe_tool"});
        let tools = vec![json!({"type": "function", "function": function})];
        let text = template.probe(&Conversation { tools, ..chat.clone() }, true)?;
        let passage = text.split_once(SYSTEM)?.1.split_once(USER)?.0.trim_start_matches('\n');
        let tools = around(passage, &python::json(&function))?;
        let opening = |effort: &'static str| {
            let chat = Conversation { effort: Some(effort.into()), ..chat.clone() };
            let text = template.probe(&chat, true)?;
            Some((effort, text.split_once(SYSTEM)?.0.trim_start_matches(BOS).to_owned()))
        };
        let efforts = EFFORTS.into_iter().filter_map(opening).collect();
        Some(Self { tools, efforts, missing: None })
    }

    /// Reads the script's string constants. It is never run.
    fn from_script(script: &str) -> Option<Self> {
        let constant = |name| string_at(assigned(script, name)?);
        let mut passage = constant("TOOLS_TEMPLATE")
            .or_else(|| constant("TOOLS_SYSTEM_TEMPLATE"))?
            .replace("{dsml_token}", DSML)
            .replace("{thinking_start_token}", "<think>")
            .replace("{thinking_end_token}", "</think>");
        for (field, name) in TAG_NAMES {
            if passage.contains(field) {
                passage = passage.replace(field, &constant(name)?);
            }
        }
        // V4's first release has one constant, and later ones have a dictionary.
        let opening = |effort: &'static str| {
            let text = match assigned(script, "REASONING_EFFORT_PROMPTS") {
                Some(entries) => string_at(entries.split_once(&format!("\"{effort}\":"))?.1),
                None => constant("REASONING_EFFORT_MAX").filter(|_| effort == "max"),
            };
            Some((effort, text?))
        };
        let efforts = EFFORTS.into_iter().filter_map(opening).collect();
        Some(Self { tools: around(&passage, SCHEMAS)?, efforts, missing: None })
    }

    /// Only what a model must be told in order to call a tool at all.
    fn bare(version: DeepSeek, script: PathBuf) -> Self {
        let format = version.call_format();
        let block = format.layout();
        let (open, close) = format.around_call("TOOL_NAME");
        let (key, end) = format.around_argument("KEY", true);
        let after = format!(
            "\n\nTo call one, write this, with a parameter line for each argument:\n\
             {}{key}VALUE{end}{}\n\
             A value that is not text goes in as JSON, marked string=\"false\". \
             Several invoke elements make several calls.\n",
            block.lead + &open,
            close.to_owned() + &block.trail,
        );
        let before = "## Tools\n\nYou can call these tools, each described in JSON:\n".into();
        let missing = Some((script, Once::new()));
        Self { tools: [before, after], efforts: HashMap::new(), missing }
    }
}

/// The two sides of `middle`, if `passage` is one that teaches DSML.
fn around(passage: &str, middle: &str) -> Option<[String; 2]> {
    let (before, after) = passage.split_once(middle).filter(|_| passage.contains(DSML))?;
    Some([before.into(), after.into()])
}

/// The source that follows a top-level `name =` or `name: type =`.
fn assigned<'a>(script: &'a str, name: &str) -> Option<&'a str> {
    let mut end = 0;
    for line in script.split_inclusive('\n') {
        end += line.len();
        let Some(rest) = line.strip_prefix(name) else { continue };
        let Some((annotation, value)) = rest.split_once('=') else { continue };
        let annotation = annotation.trim_start_matches(' ');
        if annotation.is_empty() || annotation.starts_with(':') {
            return Some(&script[end - value.len()..]);
        }
    }
    None
}

/// The string literal that starts `source`, or the joined literals of a bracket that does.
fn string_at(source: &str) -> Option<String> {
    let mut text = String::new();
    let Some(mut rest) = source.trim_start().strip_prefix('(') else {
        return read_literal(source, &mut text).map(|_| text);
    };
    while !rest.trim_start().starts_with(')') {
        rest = read_literal(rest, &mut text)?;
    }
    Some(text)
}

/// Appends a plain Python literal's value to `text`, and returns the source after it.
pub(super) fn read_literal<'a>(source: &'a str, text: &mut String) -> Option<&'a str> {
    let source = source.trim_start();
    let quote = ["\"\"\"", "'''", "\"", "'"].into_iter().find(|q| source.starts_with(q))?;
    let mut rest = source[quote.len()..].chars();
    while !rest.as_str().starts_with(quote) {
        match rest.next()? {
            '\r' => {}
            '\\' => match rest.next()? {
                '\n' => {}
                'n' => text.push('\n'),
                't' => text.push('\t'),
                literal @ ('\\' | '"' | '\'') => text.push(literal),
                _ => return None,
            },
            character => text.push(character),
        }
    }
    Some(&rest.as_str()[quote.len()..])
}
