//! Constrained decoding: which tokens may come next, if a reply must be JSON or call a tool.

mod budget;
mod grammar;
mod matcher;

use std::sync::{Arc, LazyLock, OnceLock};

use exo_types::generation::{
    Chat, GenerationError, GenerationRequest, MAX_SCHEMA_BYTES, Prompt, ToolChoice,
};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::Value;

use self::budget::Budget;
use self::grammar::Grammar;
pub use self::matcher::{GrammarMatcher, TokenSet};
use crate::TextModel;
use crate::reply::{Markers, Opening, Syntax};
use crate::sandbox::{Job, Sandbox};

/// llguidance's messages can quote the whole grammar.
const MAX_CAUSE_CHARS: usize = 300;
/// llguidance keeps a remainder in 32 bits, and lets other numbers through once that overflows.
const MAX_DIVISOR_DIGITS: usize = 8;

/// What a model's grammars share.
#[derive(Default)]
pub struct GrammarCompiler {
    /// It takes a moment to build, so the first grammar does that.
    factory: OnceLock<Result<Arc<ParserFactory>, String>>,
    sandbox: Sandbox,
    budget: Budget,
}

impl GrammarCompiler {
    pub fn start(
        &self,
        model: &TextModel,
        request: &GenerationRequest,
        syntax: Option<&Syntax>,
    ) -> Result<Option<GrammarMatcher>, GenerationError> {
        let chat = match &request.prompt {
            Prompt::Chat(chat) => syntax.map(|syntax| (chat, syntax)),
            _ => None,
        };
        let must_call = chat.is_some_and(|(chat, _)| chat.tool_choice != ToolChoice::Auto);
        let schema = request.json_schema.as_ref().filter(|_| !must_call);
        if schema.is_none() && !must_call {
            return Ok(None);
        }
        let field = if must_call { "tool_choice" } else { "json_schema" };
        let refuse = |message: String| GenerationError::invalid(field, message);

        let mut grammar = match chat {
            Some((chat, syntax)) => chat_grammar(model, chat, syntax).map_err(refuse)?,
            None => Grammar::default(),
        };
        if let Some(schema) = schema {
            if has_long_divisor(schema) {
                let limit = format!("the limit of {MAX_DIVISOR_DIGITS} digits");
                return Err(refuse(format!("the schema has a multipleOf with more than {limit}")));
            }
            let is_harmony = chat.is_some_and(|(_, syntax)| syntax.reasoning == Markers::HARMONY);
            let lead = if is_harmony { "<|channel|>final<|message|>" } else { "" };
            grammar.allow_json(lead, schema);
        }
        let lark = grammar.finish().ok_or_else(|| {
            refuse(format!("the schemas are larger than the limit of {MAX_SCHEMA_BYTES} bytes"))
        })?;

        // Compiling it there shows what compiling it here will cost.
        let trial = self.sandbox.run(&Job::CompileGrammar { lark: lark.as_str().into() });
        let trial =
            trial.map_err(|fault| fault.into_error(field, "the schema cannot be enforced"))?;
        let memory = self.budget.reserve(trial.growth_mib)?;

        let factory = self.factory.get_or_init(|| factory(&token_env(model)?).map(Arc::new));
        let factory = factory.clone().map_err(|cause| {
            refuse(format!("this model's replies cannot be constrained: {cause}"))
        })?;
        let stop_tokens = model.stop_tokens.clone();
        GrammarMatcher::start(factory, lark, memory, &request.resume, stop_tokens, field).map(Some)
    }
}

/// For the sandbox: compiles a grammar and its first mask, with a token for each byte.
pub fn compile_here(lark: &str) -> Result<(), String> {
    static FACTORY: LazyLock<Result<ParserFactory, String>> =
        LazyLock::new(|| factory(&ApproximateTokEnv::single_byte_env()));
    let parser = FACTORY.as_ref()?.create_parser(TopLevelGrammar::from_lark(lark.to_owned()));
    Matcher::new(parser).compute_mask_or_eos().map_err(brief)?;
    Ok(())
}

/// The reasoning and the calls that a reply to this chat may have.
fn chat_grammar(model: &TextModel, chat: &Chat, syntax: &Syntax) -> Result<Grammar, String> {
    let only = match &chat.tool_choice {
        ToolChoice::Name(name) if !syntax.tools.offers(name) => {
            return Err(format!("no tool that is offered is named {name:.100}"));
        }
        ToolChoice::Name(name) => Some(name.as_str()),
        ToolChoice::Auto | ToolChoice::Required => None,
    };
    let mut grammar = Grammar::default();
    match syntax.opening {
        Opening::MidText => {
            return Err("a reply that continues an assistant message cannot be constrained".into());
        }
        Opening::Reasoning | Opening::MidReasoning => grammar.in_reasoning(syntax.reasoning),
        Opening::Turn if may_reason(model, syntax.reasoning, chat.enable_thinking) => {
            grammar.before_reasoning(syntax.reasoning)
        }
        Opening::Turn => {}
    }
    let several = only.is_none() && chat.parallel_calls != Some(false);
    grammar.allow_calls(syntax, only, several);
    if chat.tool_choice != ToolChoice::Auto && grammar.allows_nothing() {
        return Err("this model's format for calls cannot write the tool's name, or that of a \
                    required parameter"
            .into());
    }
    Ok(grammar)
}

fn has_long_divisor(schema: &Value) -> bool {
    let is_long = |divisor: f64| {
        let text = divisor.abs().to_string();
        let digits = text.trim_start_matches('0').bytes().filter(u8::is_ascii_digit);
        digits.count() > MAX_DIVISOR_DIGITS
    };
    match schema {
        Value::Array(items) => items.iter().any(has_long_divisor),
        Value::Object(fields) => {
            schema["multipleOf"].as_f64().is_some_and(is_long)
                || fields.values().any(has_long_divisor)
        }
        _ => false,
    }
}

/// A model that was trained to reason has a token that opens its reasoning.
fn may_reason(model: &TextModel, markers: Markers, wanted: Option<bool>) -> bool {
    let first = markers.open.split_inclusive('>').next().unwrap_or_default();
    markers == Markers::HARMONY
        || wanted != Some(false) && model.tokenizer.token_to_id(first).is_some()
}

/// Every token but the stop tokens counts as its text, since that is how replies are parsed.
fn token_env(model: &TextModel) -> Result<TokEnv, String> {
    let mut words: Vec<_> =
        (0..model.id_limit as u32).map(|id| model.token_bytes(id).to_vec()).collect();
    for &stop in model.stop_tokens.iter() {
        words[stop as usize].insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
    }
    let &first = model.stop_tokens.first().ok_or("it has no stop token")?;
    let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first), &words);
    Ok(Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&model.stop_tokens))))
}

fn factory(tokens: &TokEnv) -> Result<ParserFactory, String> {
    let mut factory = ParserFactory::new_simple(tokens).map_err(brief)?;
    factory.quiet();
    // Verbose errors quote the reply, which must not reach a log.
    factory.limits_mut().verbose_errors = false;
    Ok(factory)
}

fn brief(cause: impl ToString) -> String {
    let cause = cause.to_string();
    // llguidance panics if it cuts a value inside a character, which it does only to quote one.
    if cause.starts_with("panic:") && cause.contains("is not a char boundary") {
        return "a keyword has a value of the wrong type".into();
    }
    let first_line = cause.lines().next().unwrap_or_default();
    first_line.chars().take(MAX_CAUSE_CHARS).collect()
}
