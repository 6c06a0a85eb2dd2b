//! What a GGUF file says about its tokenizer, chat templates and sampling.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::metadata::Section;
use crate::keys::Result;

/// A file has only the name of the rule by which its text is cut into words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WordRule {
    DeepSeekV3,
    Gpt2,
    Gpt4o,
    KimiK2,
    Llama3,
    Qwen2,
    Qwen3_5,
    SmolLm,
    Tekken,
}

/// By `tokenizer.ggml.pre`, and whether a text starts with BOS if the file does not say.
const WORD_RULES: [(&str, WordRule, bool); 16] = [
    ("deepseek-r1-qwen", WordRule::Qwen2, false),
    ("deepseek-v3", WordRule::DeepSeekV3, false),
    ("glm4", WordRule::Llama3, false),
    ("gpt-2", WordRule::Gpt2, false),
    ("gpt-4o", WordRule::Gpt4o, false),
    ("kimi-k2", WordRule::KimiK2, false),
    ("llama-bpe", WordRule::Llama3, true),
    ("llama-v3", WordRule::Llama3, true),
    ("llama3", WordRule::Llama3, true),
    ("minimax-m2", WordRule::Gpt4o, false),
    ("pixtral", WordRule::Tekken, true),
    ("qwen2", WordRule::Qwen2, false),
    ("qwen35", WordRule::Qwen3_5, false),
    ("smaug-bpe", WordRule::Llama3, false),
    ("smollm", WordRule::SmolLm, false),
    ("tekken", WordRule::Tekken, true),
];

/// A file keeps few of the model's stop tokens, so these are known by name.
const STOP_TOKENS: [&str; 7] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|call|>",
];

/// `general.sampling`'s keys, and those of `generation_config.json`.
const SAMPLING: [(&str, &str); 5] = [
    ("temp", "temperature"),
    ("top_k", "top_k"),
    ("top_p", "top_p"),
    ("min_p", "min_p"),
    ("penalty_repeat", "repetition_penalty"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenKind {
    Learned,
    Unknown,
    Control,
    /// Matched whole, as a control token is, but ordinary text.
    Added,
    /// Pads the vocabulary to the embedding's rows.
    Unused,
    Byte,
}

pub enum GgufPieces<'a> {
    /// Each merge is two tokens with a space between them.
    ByteLevel { words: WordRule, merges: Vec<Cow<'a, str>> },
    /// Neighbours join into the token with the highest score.
    SentencePiece { scores: Vec<f64>, prefix_space: bool },
}

pub struct GgufVocabulary<'a> {
    /// By id.
    pub tokens: Vec<(Cow<'a, str>, TokenKind)>,
    pub pieces: GgufPieces<'a>,
    /// The tokens that go around every text.
    pub prefix: Option<usize>,
    pub suffix: Option<usize>,
    /// What `tokenizer_config.json` would hold: named tokens and chat templates.
    pub settings: Value,
    /// What `generation_config.json` would.
    pub generation: Value,
}

/// Unset for SentencePiece. The flag says whether a text starts with BOS by default.
pub(super) fn word_rule(keys: Section) -> Result<(Option<WordRule>, bool)> {
    match keys.required("model", keys.text("model")?)? {
        "llama" => return Ok((None, true)),
        "gpt2" => {}
        other => return Err(format!("its tokenizer, {other:.100}, is not supported")),
    }
    let name = keys.text("pre")?.unwrap_or("default");
    let found = WORD_RULES.iter().find(|(known, ..)| *known == name);
    found.map(|&(_, rule, adds_bos)| (Some(rule), adds_bos)).ok_or_else(|| {
        let known = WORD_RULES.map(|(name, ..)| name).join(", ");
        format!("its pre-tokenizer, {name:.100}, is not supported; these are: {known}")
    })
}

pub(super) fn tokenizer_keys(all: &BTreeMap<String, exo_gguf::Value>) -> Section<'_> {
    Section { all, prefix: "tokenizer.ggml" }
}

impl<'a> GgufVocabulary<'a> {
    pub(super) fn read(all: &'a BTreeMap<String, exo_gguf::Value>) -> Result<Self> {
        let keys = tokenizer_keys(all);
        let texts = |key| {
            let list = keys.required(key, keys.list(key)?)?;
            list.texts().ok_or_else(|| format!("{} must be a list of strings", keys.name(key)))
        };
        let names = texts("tokens")?;
        let count = names.len();
        let for_each_token = |key, default| match keys.numbers(key)? {
            None => Ok(vec![default; count]),
            Some(numbers) if numbers.len() == count => Ok(numbers),
            Some(_) => Err(format!("{} must have an entry for each token", keys.name(key))),
        };
        let kinds = for_each_token("token_type", 1.0)?.into_iter().map(token_kind);
        let tokens: Vec<_> = names.into_iter().zip(kinds).collect();
        let (words, adds_bos) = word_rule(keys)?;
        let pieces = match words {
            Some(words) => GgufPieces::ByteLevel { words, merges: texts("merges")? },
            None => GgufPieces::SentencePiece {
                scores: for_each_token("scores", 0.0)?,
                prefix_space: keys.flag("add_space_prefix")?.unwrap_or(true),
            },
        };

        // Converters write an id past the vocabulary for a token that the model lacks.
        let id_of = |role: &str, sentencepiece_default: Option<f64>| -> Result<_> {
            let given = keys.number(&format!("{role}_token_id"))?;
            let id = given.or(sentencepiece_default.filter(|_| words.is_none()));
            Ok(id.filter(|id| (0.0..count as f64).contains(id)).map(|id| id as usize))
        };
        let (bos, eos) = (id_of("bos", Some(1.0))?, id_of("eos", Some(2.0))?);
        let name = |id: Option<usize>| id.map(|id| &tokens[id].0);
        let settings = json!({
            "bos_token": name(bos),
            "eos_token": name(eos),
            "unk_token": name(id_of("unknown", Some(0.0))?),
            "pad_token": name(id_of("padding", None)?),
            "chat_template": templates(all),
        });
        let stops_by_name = (0..count).filter(|&id| {
            let (name, kind) = &tokens[id];
            *kind == TokenKind::Control && STOP_TOKENS.contains(&name.as_ref())
        });
        let stops = [eos, id_of("eot", None)?, id_of("eom", None)?].into_iter().flatten();
        let mut generation =
            json!({"eos_token_id": stops.chain(stops_by_name).collect::<Vec<_>>()});
        for (key, name) in SAMPLING {
            generation[name] = json!(Section { all, prefix: "general.sampling" }.number(key)?);
        }
        let adds_bos = keys.flag("add_bos_token")?.unwrap_or(adds_bos);
        let adds_eos = keys.flag("add_eos_token")?.unwrap_or(false);
        let (prefix, suffix) = (bos.filter(|_| adds_bos), eos.filter(|_| adds_eos));
        Ok(Self { tokens, pieces, prefix, suffix, settings, generation })
    }
}

fn token_kind(number: f64) -> TokenKind {
    match number as i32 {
        2 => TokenKind::Unknown,
        3 => TokenKind::Control,
        4 => TokenKind::Added,
        5 => TokenKind::Unused,
        6 => TokenKind::Byte,
        _ => TokenKind::Learned,
    }
}

/// By name.
fn templates(all: &BTreeMap<String, exo_gguf::Value>) -> Map<String, Value> {
    let template = |(key, value): (&String, &exo_gguf::Value)| {
        let name = match key.strip_prefix("tokenizer.chat_template")? {
            "" => "default",
            rest => rest.strip_prefix('.')?,
        };
        let exo_gguf::Value::Text(text) = value else { return None };
        (!text.trim().is_empty()).then(|| (name.to_owned(), text.as_str().into()))
    };
    all.iter().filter_map(template).collect()
}
