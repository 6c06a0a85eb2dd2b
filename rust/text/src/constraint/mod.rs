//! Constrained decoding: which tokens may come next, if a reply must fit a schema or a grammar, or
//! call a tool.

mod answer_check;
mod budget;
mod gbnf;
mod grammar;
mod library;
mod masks;
mod matcher;
mod pattern;
mod schema;
mod task;

use std::sync::{Arc, OnceLock};

use exo_types::generation::{
    Chat, GenerationError, GenerationRequest, MAX_SCHEMA_BYTES, Prompt, ToolChoice,
};
use llguidance::ParserFactory;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};

use self::answer_check::AnswerCheck;
use self::budget::Budget;
use self::grammar::Grammar;
use self::library::factory;
pub use self::masks::{Mask, TokenSet};
use self::matcher::Constraint;
pub use self::matcher::{GrammarMatcher, MASK_GRACE};
use self::task::{Compiled, Part};
pub use self::task::{Task, perform};
use crate::TextModel;
use crate::reply::{Markers, Opening, Syntax};
use crate::sandbox::{Job, Sandbox};

/// What a model's grammars share.
#[derive(Default)]
pub struct GrammarCompiler {
    /// It takes a moment to build, so the first grammar does that.
    factory: OnceLock<Result<Arc<ParserFactory>, String>>,
    sandbox: Arc<Sandbox>,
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
        let (field, answer) = match (&request.json_schema, &request.grammar) {
            _ if must_call => ("tool_choice", None),
            (Some(schema), _) => ("json_schema", Some(Part::Answer(schema.clone()))),
            (None, Some(grammar)) => ("grammar", Some(Part::Text(grammar.clone()))),
            (None, None) => return Ok(None),
        };
        let noun = if field == "grammar" { "grammar" } else { "schema" };
        let refuse = |message: String| GenerationError::invalid(field, message);

        let mut grammar = match chat {
            Some((chat, syntax)) => chat_grammar(model, chat, syntax).map_err(refuse)?,
            None => Grammar::default(),
        };
        if let Some(answer) = answer {
            let is_harmony = chat.is_some_and(|(_, syntax)| syntax.reasoning == Markers::HARMONY);
            let lead = if is_harmony { "<|channel|>final<|message|>" } else { "" };
            grammar.allow_answer(lead, answer, chat.and(model.chat.after_answer()));
        }
        let task = grammar.finish().ok_or_else(|| {
            refuse(format!("the schemas are larger than the limit of {MAX_SCHEMA_BYTES} bytes"))
        })?;

        // Compiling it there shows what compiling it here will cost.
        let unenforceable = format!("the {noun} cannot be enforced");
        let trial = self.sandbox.run(&Job::Constraint(task));
        let trial = trial.map_err(|fault| fault.into_error(field, &unenforceable))?;
        let memory = self.budget.reserve(trial.growth_mib)?;
        let Compiled { grammar, check } = serde_json::from_str(&trial.text)
            .map_err(|_| refuse(format!("{unenforceable}: its values are nested too deeply")))?;
        let check = check.zip(request.json_schema.as_ref()).map(|(reading, schema)| AnswerCheck {
            sandbox: self.sandbox.clone(),
            vocabulary: model.vocabulary.clone(),
            syntax: syntax.cloned().map(Arc::new),
            schema: schema.clone(),
            reading,
        });

        let factory = self.factory.get_or_init(|| factory(&token_env(model)?).map(Arc::new));
        let factory = factory.clone().map_err(|cause| {
            refuse(format!("this model's replies cannot be constrained: {cause}"))
        })?;
        let stop_tokens = model.stop_tokens.clone();
        let constraint = Constraint { grammar, check, field, noun };
        GrammarMatcher::start(factory, constraint, memory, &request.resume, stop_tokens).map(Some)
    }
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
