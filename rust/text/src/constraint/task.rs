//! The work on a client's schemas and grammars, all of which is done in the sandbox.

use std::sync::LazyLock;

use exo_types::generation::Grammar as TextGrammar;
use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use llguidance::derivre::RegexBuilder;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory, regex_to_lark};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::gbnf;
use super::grammar::literal;
use super::library::{self, factory};
use super::pattern::Pattern;
use super::schema::{self, Reading};
use crate::calls::Tools;

#[derive(Serialize, Deserialize)]
pub enum Task {
    /// `lark` refers to the parts by [`part_name`]. The result is a [`Compiled`], as JSON.
    Compile { lark: String, parts: Vec<Part> },
    /// Fails if `answer` is JSON that does not fit.
    Check { answer: String, schema: Value, reading: Reading },
}

#[derive(Serialize, Deserialize)]
pub enum Part {
    Answer(Value),
    Text(TextGrammar),
    /// A tool's arguments as one object.
    Arguments {
        tool: String,
        schema: Value,
    },
    /// Each of [`Tools::parameters`] that is written as JSON, by [`parameter_name`].
    Parameters {
        tool: String,
        schema: Value,
        /// Whether that includes text.
        quotes_text: bool,
    },
}

#[derive(Serialize, Deserialize)]
pub struct Compiled {
    pub grammar: TopLevelGrammar,
    /// Set if the grammar allows answers that their schema does not.
    pub check: Option<Reading>,
}

pub fn part_name(part: usize) -> String {
    format!("part{part}")
}

pub fn parameter_name(part: usize, parameter: usize) -> String {
    format!("part{part}-{parameter}")
}

pub fn perform(task: Task) -> Result<String, String> {
    match task {
        Task::Compile { lark, parts } => {
            let compiled = compile(lark, &parts)?;
            Ok(serde_json::to_string(&compiled).expect("a grammar has only text keys"))
        }
        Task::Check { answer, schema, reading } => {
            let value = serde_json::from_str(&answer)
                .map_err(|_| "it has a number or a nesting too large to be checked")?;
            schema::check(&value, &schema, reading).map(|()| String::new())
        }
    }
}

fn compile(lark: String, parts: &[Part]) -> Result<Compiled, String> {
    let mut grammar = TopLevelGrammar::from_lark(lark);
    let mut add = |name: String, part: GrammarWithLexer| {
        grammar.grammars.push(GrammarWithLexer { name: Some(name), ..part });
    };
    let json = GrammarWithLexer::from_json_schema;
    let in_tool = |tool: &str, fault: String| format!("in the tool {tool:.100}, {fault}");
    let mut check = None;
    for (index, part) in parts.iter().enumerate() {
        match part {
            Part::Answer(schema) => {
                let rewritten = schema::for_answer(schema)?;
                check = rewritten.check;
                add(part_name(index), json(rewritten.schema));
            }
            Part::Text(text) => add(part_name(index), GrammarWithLexer::from_lark(to_lark(text)?)),
            Part::Arguments { tool, schema } => {
                let schema = schema::for_arguments(schema).map_err(|it| in_tool(tool, it))?;
                add(part_name(index), json(schema));
            }
            Part::Parameters { tool, schema, quotes_text } => {
                let parameters = Tools::parameters(schema).into_iter().enumerate();
                for (number, parameter) in parameters.filter(|(_, it)| *quotes_text || !it.is_text)
                {
                    let own = schema::for_parameter(schema, parameter.schema);
                    add(parameter_name(index, number), json(own.map_err(|it| in_tool(tool, it))?));
                }
            }
        }
    }

    // Its first mask, with a token for each byte, shows the remaining faults and what it costs.
    static FACTORY: LazyLock<Result<ParserFactory, String>> =
        LazyLock::new(|| factory(&ApproximateTokEnv::single_byte_env()));
    let parser = FACTORY.as_ref()?.create_parser(grammar.clone());
    let is_lark =
        |part: &Part| matches!(part, Part::Text(TextGrammar::Source(it)) if !gbnf::is_gbnf(it));
    let explain = if parts.iter().any(is_lark) { library::lark_cause } else { library::cause };
    Matcher::new(parser).compute_mask_or_eos().map_err(|error| explain(&error.to_string()))?;
    Ok(Compiled { grammar, check })
}

/// A regex or a choice is one terminal, so that the lexer's longest match cannot change its meaning.
fn to_lark(grammar: &TextGrammar) -> Result<String, String> {
    let terminal = match grammar {
        TextGrammar::Source(source) if gbnf::is_gbnf(source) => return gbnf::to_lark(source),
        TextGrammar::Source(source) => return Ok(source.clone()),
        TextGrammar::Choice(texts) => {
            texts.iter().map(|text| literal(text)).collect::<Vec<_>>().join(" | ")
        }
        TextGrammar::Regex(source) => {
            let pattern = Pattern::new(source);
            if !pattern.is_regular() {
                return Err("the regex has a lookaround, a word boundary or a backreference".into());
            }
            let regex = pattern.relaxed();
            let parsed = RegexBuilder::new().mk_regex(&regex);
            parsed.map_err(|error| library::regex_cause(&error.to_string()))?;
            format!("/(?:{})/", regex_to_lark(&regex, ""))
        }
    };
    Ok(format!("start: TEXT\nTEXT: {terminal}\n"))
}
