//! Constrained decoding: which tokens may come next, if a reply must be JSON or call a tool.

mod grammar;

use std::sync::{Arc, OnceLock};

use exo_types::generation::{
    ErrorKind, GenerationError, GenerationRequest, MAX_SCHEMA_BYTES, Prompt, ToolChoice,
};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};

use self::grammar::Grammar;
use crate::TextModel;
use crate::reply::{Markers, Opening, Syntax};

/// llguidance's messages can quote the whole grammar.
const MAX_CAUSE_CHARS: usize = 300;

/// Token `id` is in the set if bit `id % 32` of word `id / 32` is set.
pub type TokenSet = Vec<u32>;

/// Follows one reply. Like a `Reply`, it is a function of the tokens pushed.
pub struct GrammarMatcher {
    matcher: Matcher,
    stop_tokens: Arc<[u32]>,
}

impl GrammarMatcher {
    /// The tokens that keep the reply valid. Stop tokens are among them once it is complete.
    pub fn allowed(&mut self) -> Result<TokenSet, GenerationError> {
        Ok(self.matcher.compute_mask_or_eos().map_err(lost)?.as_slice().to_vec())
    }

    pub fn push(&mut self, token: u32) -> Result<(), GenerationError> {
        if self.stop_tokens.contains(&token) {
            return Ok(());
        }
        self.matcher.consume_token(token).map_err(lost)
    }
}

/// What a model's grammars share. It takes a moment to build, so the first grammar does that.
#[derive(Default)]
pub struct GrammarCompiler(OnceLock<Result<ParserFactory, String>>);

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

        let mut grammar = Grammar::default();
        if let Some((chat, syntax)) = chat {
            let only = match &chat.tool_choice {
                ToolChoice::Name(name) if !syntax.tools.offers(name) => {
                    return Err(refuse(format!("no tool that is offered is named {name:.100}")));
                }
                ToolChoice::Name(name) => Some(name.as_str()),
                ToolChoice::Auto | ToolChoice::Required => None,
            };
            match syntax.opening {
                Opening::MidText => {
                    return Err(refuse(
                        "a reply that continues an assistant message cannot be constrained".into(),
                    ));
                }
                Opening::Reasoning | Opening::MidReasoning => {
                    grammar.in_reasoning(syntax.reasoning)
                }
                Opening::Turn if may_reason(model, syntax.reasoning, chat.enable_thinking) => {
                    grammar.before_reasoning(syntax.reasoning)
                }
                Opening::Turn => {}
            }
            grammar.allow_calls(syntax, only, only.is_none() && chat.parallel_calls != Some(false));
        }
        if let Some(schema) = schema {
            let is_harmony = chat.is_some_and(|(_, syntax)| syntax.reasoning == Markers::HARMONY);
            grammar.allow_json(if is_harmony { "<|channel|>final<|message|>" } else { "" }, schema);
        }
        let lark = grammar.finish().ok_or_else(|| {
            refuse(format!("the schemas are larger than the limit of {MAX_SCHEMA_BYTES} bytes"))
        })?;

        let factory = self.0.get_or_init(|| factory(model)).as_ref().map_err(|cause| {
            refuse(format!("this model's replies cannot be constrained: {cause}"))
        })?;
        let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(lark)));
        // Some faults show only when the first tokens are worked out.
        if let Err(cause) = matcher.compute_mask_or_eos() {
            return Err(refuse(format!("the schema cannot be enforced: {}", brief(cause))));
        }
        let mut matcher = GrammarMatcher { matcher, stop_tokens: model.stop_tokens.clone() };
        request.resume.iter().try_for_each(|&token| matcher.push(token))?;
        Ok(Some(matcher))
    }
}

/// A model that was trained to reason has a token that opens its reasoning.
fn may_reason(model: &TextModel, markers: Markers, wanted: Option<bool>) -> bool {
    let first = markers.open.split_inclusive('>').next().unwrap_or_default();
    markers == Markers::HARMONY
        || wanted != Some(false) && model.tokenizer.token_to_id(first).is_some()
}

/// Every token but the stop tokens counts as its text, since that is how replies are parsed.
fn factory(model: &TextModel) -> Result<ParserFactory, String> {
    let mut words: Vec<_> =
        (0..model.id_limit as u32).map(|id| model.token_bytes(id).to_vec()).collect();
    for &stop in model.stop_tokens.iter() {
        words[stop as usize].insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
    }
    let &first = model.stop_tokens.first().ok_or("it has no stop token")?;
    let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, first), &words);
    let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie.with_eos_tokens(&model.stop_tokens)));
    let mut factory = ParserFactory::new_simple(&tokens).map_err(brief)?;
    // Verbose errors quote the reply, which must not reach a log.
    factory.quiet().limits_mut().verbose_errors = false;
    Ok(factory)
}

fn brief(cause: impl ToString) -> String {
    cause.to_string().lines().next().unwrap_or_default().chars().take(MAX_CAUSE_CHARS).collect()
}

fn lost(cause: impl ToString) -> GenerationError {
    let message = format!("the reply could not be held to its schema: {}", brief(cause));
    GenerationError::new(ErrorKind::InvalidRequest, message)
}
