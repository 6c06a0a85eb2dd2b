//! Turns a query and each of its documents into the one text that a reranker reads.

use std::borrow::Cow;
use std::path::Path;

use exo_checkpoint::{EmbeddingSettings, Scorer, is_encoder};
use exo_types::generation::{ErrorKind, GenerationError, MAX_COUNTED_TOKENS, Rerank};
use tokenizers::{Encoding, PostProcessor, TruncationDirection};

use crate::embedding::EmbeddingText;
use crate::files::{ModelFiles, TextError, read_json};
use crate::prompt::PairTemplate;

/// The tokens of a query with one document.
pub struct Pair {
    pub tokens: Vec<u32>,
    /// The tokens from here on are of BERT's second type. It is past the end for other models.
    pub second_text: usize,
}

pub struct PairText {
    text: EmbeddingText,
    format: Format,
    /// The default prompt of sentence-transformers.
    default_instruction: Option<String>,
    /// What the tokenizer's config allows.
    max_tokens: usize,
}

enum Format {
    /// A cross-encoder's, whose tokenizer joins the two texts.
    Joined { has_token_types: bool },
    /// A language model's.
    Prompt(PairTemplate),
}

impl PairText {
    pub fn load(dir: &Path, settings: &EmbeddingSettings) -> Result<Self, TextError> {
        let text = EmbeddingText::load(dir, settings.lowercase)?;
        let files = ModelFiles::read(dir)?;
        let format = if is_encoder(&files.config) {
            let inputs = files.tokenizer["model_input_names"].as_array();
            let is_given = inputs.is_none_or(|names| names.contains(&"token_type_ids".into()));
            Format::Joined { has_token_types: is_given && files.model_type() == Some("bert") }
        } else {
            let id = |word| text.tokenizer.token_to_id(word);
            let answer = id("yes").map(|yes| Scorer::NextToken { yes, no: id("no") });
            let is_qwens = files.model_type() == Some("qwen3") && settings.scorer == answer;
            Format::Prompt(PairTemplate::load(&files, is_qwens)?)
        };
        let own = read_json(&dir.join("config_sentence_transformers.json"))?;
        let prompt = own["default_prompt_name"].as_str().and_then(|it| own["prompts"][it].as_str());
        let stated = files.tokenizer["model_max_length"].as_u64().filter(|&limit| limit > 0);
        Ok(Self {
            text,
            format,
            default_instruction: prompt.filter(|prompt| !prompt.is_empty()).map(Into::into),
            max_tokens: stated.and_then(|limit| limit.try_into().ok()).unwrap_or(usize::MAX),
        })
    }

    /// A pair for each document, of 1 to `model_limit` tokens.
    pub fn pairs(
        &self,
        request: &Rerank,
        model_limit: usize,
    ) -> Result<Vec<Pair>, GenerationError> {
        let asked = request.max_tokens_per_pair.map_or(usize::MAX, |limit| limit as usize);
        let limit = model_limit.min(self.max_tokens).min(asked);
        let pairing = Pairing { text: &self.text, request, limit };
        let instruction = request.instruction.as_deref().filter(|text| !text.is_empty());
        let default = self.default_instruction.as_deref();
        match &self.format {
            Format::Prompt(template) => {
                template.check_instruction(instruction)?;
                pairing.prompted(template, instruction.or(default))
            }
            Format::Joined { .. } if instruction.is_some() => {
                let message = "this model is a cross-encoder, which takes no instruction";
                Err(GenerationError::invalid("instruction", message))
            }
            Format::Joined { has_token_types } => {
                pairing.joined(default.unwrap_or_default(), *has_token_types)
            }
        }
    }
}

/// Makes the pairs of one request.
struct Pairing<'a> {
    text: &'a EmbeddingText,
    request: &'a Rerank,
    /// Of the tokens in a pair.
    limit: usize,
}

impl Pairing<'_> {
    fn joined(&self, prefix: &str, has_token_types: bool) -> Result<Vec<Pair>, GenerationError> {
        let tokenizer = &self.text.tokenizer;
        let added = tokenizer.get_post_processor().map_or(0, |it| it.added_tokens(true));
        let Some(room) = self.limit.checked_sub(added).filter(|&room| room >= 2) else {
            return Err(self.no_room());
        };
        let query = [prefix, self.request.query.as_str()].concat();
        let (mut query, query_length) = self.start_of("query", query.trim())?;
        cut(&mut query, room);
        self.each_document(|index, document| {
            let (mut document, length) = self.start_of("documents", document.trim())?;
            let length = length.min(self.document_limit());
            self.check_length(index, query_length + length + added)?;
            let kept = share_room([query_length, length], room);
            let mut query = query.clone();
            cut(&mut query, kept[0]);
            cut(&mut document, kept[1]);
            let pair = tokenizer.post_process(query, Some(document), true);
            let pair = pair.map_err(untokenizable("documents"))?;
            let second_text = pair.get_type_ids().iter().position(|&kind| kind == 1);
            let second_text = second_text.filter(|_| has_token_types).unwrap_or(usize::MAX);
            Ok(Pair { tokens: pair.get_ids().to_vec(), second_text })
        })
    }

    /// Only the document is cut, since the end of the prompt is what asks for the answer.
    fn prompted(
        &self,
        template: &PairTemplate,
        instruction: Option<&str>,
    ) -> Result<Vec<Pair>, GenerationError> {
        let prompt = |document: &str| {
            let text = template.render(instruction, &self.request.query, document)?;
            self.start_of("query", &text)
        };
        let (_, bare_length) = prompt("")?;
        if bare_length >= self.limit {
            return Err(self.no_room());
        }
        let room = self.limit - bare_length;
        self.each_document(|index, document| {
            let (encoding, length) = self.start_of("documents", document)?;
            let mut kept = length.min(self.document_limit());
            if kept > room {
                self.check_length(index, bare_length + kept)?;
                kept = room;
            }
            // A document's ends may be tokenized in another way inside the prompt.
            loop {
                let start = match encoding.get_ids().get(..kept).filter(|_| kept < length) {
                    Some(ids) => Cow::Owned(self.decode(ids)?),
                    None => Cow::Borrowed(document),
                };
                let (pair, pair_length) = prompt(&start)?;
                if pair_length <= self.limit {
                    return Ok(Pair { tokens: pair.get_ids().to_vec(), second_text: usize::MAX });
                }
                self.check_length(index, pair_length)?;
                if kept == 0 {
                    return Err(self.no_room());
                }
                kept = kept.saturating_sub(pair_length - self.limit);
            }
        })
    }

    /// Each pair repeats the query, so the size of a request does not bound their tokens.
    fn each_document(
        &self,
        make: impl Fn(usize, &str) -> Result<Pair, GenerationError>,
    ) -> Result<Vec<Pair>, GenerationError> {
        let (mut pairs, mut num_tokens) = (Vec::new(), 0);
        for (index, document) in self.request.documents.iter().enumerate() {
            let pair = make(index, document)?;
            num_tokens += pair.tokens.len();
            let fault = if pair.tokens.is_empty() {
                format!("the query and document {index} are both empty")
            } else if num_tokens > MAX_COUNTED_TOKENS {
                format!(
                    "with the query, the documents have more than the limit of \
                     {MAX_COUNTED_TOKENS} tokens; send fewer at once"
                )
            } else {
                pairs.push(pair);
                continue;
            };
            return Err(GenerationError::invalid("documents", fault));
        }
        Ok(pairs)
    }

    fn document_limit(&self) -> usize {
        self.request.max_tokens_per_doc.map_or(usize::MAX, |limit| limit as usize)
    }

    /// At least as many of a text's tokens as a pair can hold, and about how many it has.
    fn start_of(&self, field: &str, text: &str) -> Result<(Encoding, usize), GenerationError> {
        let (encoding, share) =
            self.text.start_of(text, self.limit).map_err(untokenizable(field))?;
        let length = (encoding.len() as f64 / share) as usize;
        Ok((encoding, length))
    }

    /// Without the part of a character that the last token may hold.
    fn decode(&self, ids: &[u32]) -> Result<String, GenerationError> {
        let text = self.text.tokenizer.decode(ids, false).map_err(untokenizable("documents"))?;
        Ok(text.trim_end_matches(char::REPLACEMENT_CHARACTER).to_owned())
    }

    fn check_length(&self, index: usize, length: usize) -> Result<(), GenerationError> {
        let Self { request, limit, .. } = *self;
        if length <= limit || request.truncate {
            return Ok(());
        }
        let message = format!(
            "the query and document {index} have {length} tokens, but this model's maximum context \
             length is {limit} tokens. Shorten them, or set truncate to true."
        );
        Err(too_long("documents", message))
    }

    fn no_room(&self) -> GenerationError {
        let limit = self.limit;
        too_long("query", format!("the query leaves no room for a document in {limit} tokens"))
    }
}

/// How many tokens each of two texts keeps. The longer one loses them first, as in transformers.
fn share_room([first, second]: [usize; 2], room: usize) -> [usize; 2] {
    let shorter = first.min(second).min(room / 2);
    let longer = first.max(second).min(room - shorter);
    if first > second { [longer, shorter] } else { [shorter, longer] }
}

fn cut(encoding: &mut Encoding, length: usize) {
    encoding.truncate(length, 0, TruncationDirection::Right);
    encoding.take_overflowing();
}

fn too_long(field: &str, message: String) -> GenerationError {
    let error = GenerationError::invalid(field, message);
    GenerationError { kind: ErrorKind::ContextLengthExceeded, ..error }
}

fn untokenizable(field: &str) -> impl Fn(tokenizers::Error) -> GenerationError {
    move |error| {
        GenerationError::invalid(field, format!("the {field} cannot be tokenized: {error}"))
    }
}
