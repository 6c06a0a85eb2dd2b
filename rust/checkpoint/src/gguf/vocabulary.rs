//! What a GGUF file says about its tokenizer, chat templates and sampling.

use std::borrow::Cow;
use std::collections::BTreeMap;

use serde_json::{Map, Value, json};

use super::metadata::Section;
use crate::keys::Result;

/// A file has only the name of the rule by which its text is cut into words.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WordRule {
    Cl100k,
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
const WORD_RULES: [(&str, WordRule, bool); 20] = [
    ("dbrx", WordRule::Cl100k, false),
    ("deepseek-r1-qwen", WordRule::Qwen2, false),
    ("deepseek-v3", WordRule::DeepSeekV3, false),
    ("glm4", WordRule::Llama3, false),
    ("gpt-2", WordRule::Gpt2, false),
    ("gpt-4o", WordRule::Gpt4o, false),
    ("kimi-k2", WordRule::KimiK2, false),
    ("lfm2", WordRule::Llama3, true),
    ("llama-bpe", WordRule::Llama3, true),
    ("llama-v3", WordRule::Llama3, true),
    ("llama3", WordRule::Llama3, true),
    ("minimax-m2", WordRule::Gpt4o, false),
    ("pixtral", WordRule::Tekken, true),
    ("qwen2", WordRule::Qwen2, false),
    ("qwen35", WordRule::Qwen3_5, false),
    ("refact", WordRule::SmolLm, false),
    ("smaug-bpe", WordRule::Llama3, false),
    ("smollm", WordRule::SmolLm, false),
    ("starcoder", WordRule::SmolLm, false),
    ("tekken", WordRule::Tekken, true),
];

/// For a file that does not give them.
const DEFAULT_IDS: [(Scheme, &str, f64); 6] = [
    (Scheme::SentencePiece, "unknown", 0.0),
    (Scheme::SentencePiece, "bos", 1.0),
    (Scheme::SentencePiece, "eos", 2.0),
    (Scheme::WordPiece, "unknown", 100.0),
    (Scheme::WordPiece, "bos", 101.0),
    (Scheme::WordPiece, "seperator", 102.0),
];

/// A file keeps few of the model's stop tokens, so these are known by name.
const STOP_TOKENS: [&str; 11] = [
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|im_end|>",
    "<|return|>",
    "<|call|>",
    "<eos>",
    "<end_of_turn>",
    "<turn|>",
    "<|tool_response>",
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
    SentencePiece {
        scores: Vec<f64>,
        prefix_space: bool,
        /// Whether most added tokens swallow the white space after them, as Phi-3's do.
        strips_after_added: bool,
    },
    /// Tokens are spelled as SentencePiece's are, and joined by merges.
    SpacedMerges { merges: Vec<Cow<'a, str>> },
    /// A token that starts a word has SentencePiece's space before it, and the others no mark.
    WordPiece { lowercases: bool, strips_accents: Option<bool> },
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

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Scheme {
    ByteLevel(WordRule),
    SentencePiece,
    SpacedMerges,
    WordPiece,
}

/// The flag says whether a text starts with BOS by default.
pub(super) fn scheme(keys: Section) -> Result<(Scheme, bool)> {
    match keys.required("model", keys.text("model")?)? {
        "llama" => return Ok((Scheme::SentencePiece, true)),
        "gemma4" => return Ok((Scheme::SpacedMerges, true)),
        "bert" => return Ok((Scheme::WordPiece, true)),
        "gpt2" => {}
        other => return Err(format!("its tokenizer, {other:.100}, is not supported")),
    }
    let name = keys.text("pre")?.unwrap_or("default");
    let found = WORD_RULES.iter().find(|(known, ..)| *known == name);
    found.map(|&(_, rule, adds_bos)| (Scheme::ByteLevel(rule), adds_bos)).ok_or_else(|| {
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
        let (scheme, adds_bos) = scheme(keys)?;
        let pieces = match scheme {
            Scheme::ByteLevel(words) => GgufPieces::ByteLevel { words, merges: texts("merges")? },
            Scheme::SentencePiece => GgufPieces::SentencePiece {
                scores: for_each_token("scores", 0.0)?,
                prefix_space: keys.flag("add_space_prefix")?.unwrap_or(true),
                strips_after_added: is_phi3(all)?,
            },
            Scheme::SpacedMerges => GgufPieces::SpacedMerges { merges: texts("merges")? },
            Scheme::WordPiece => GgufPieces::WordPiece {
                lowercases: keys.flag("normalizer.lowercase")?.unwrap_or(true),
                strips_accents: keys.flag("normalizer.strip_accents")?,
            },
        };

        // Converters write an id past the vocabulary for a token that the model lacks.
        let id_of = |role: &str| -> Result<_> {
            let default = DEFAULT_IDS.iter().find(|it| (it.0, it.1) == (scheme, role));
            let id = keys.number(&format!("{role}_token_id"))?.or(default.map(|it| it.2));
            Ok(id.filter(|id| (0.0..count as f64).contains(id)).map(|id| id as usize))
        };
        let is_bert = scheme == Scheme::WordPiece;
        let (bos, eos) = match is_bert {
            // That is the format's spelling.
            true => (id_of("cls")?.or(id_of("bos")?), id_of("seperator")?),
            false => (id_of("bos")?, id_of("eos")?),
        };
        let name = |id: Option<usize>| id.map(|id| &tokens[id].0);
        let settings = json!({
            "bos_token": name(bos),
            "eos_token": name(eos),
            "unk_token": name(id_of("unknown")?),
            "pad_token": name(id_of("padding")?),
            "chat_template": templates(all),
        });
        let stops_by_name = (0..count).filter(|&id| {
            let (name, kind) = &tokens[id];
            matches!(kind, TokenKind::Control | TokenKind::Added)
                && STOP_TOKENS.contains(&name.as_ref())
        });
        let stops = [eos, id_of("eot")?, id_of("eom")?].into_iter().flatten();
        let mut generation =
            json!({"eos_token_id": stops.chain(stops_by_name).collect::<Vec<_>>()});
        for (key, name) in SAMPLING {
            generation[name] = json!(Section { all, prefix: "general.sampling" }.number(key)?);
        }
        let adds_bos = is_bert || keys.flag("add_bos_token")?.unwrap_or(adds_bos);
        let adds_eos = is_bert || keys.flag("add_eos_token")?.unwrap_or(false);
        let (prefix, suffix) = (bos.filter(|_| adds_bos), eos.filter(|_| adds_eos));
        Ok(Self { tokens, pieces, prefix, suffix, settings, generation })
    }
}

/// Some conversions make it a Llama.
fn is_phi3(all: &BTreeMap<String, exo_gguf::Value>) -> Result<bool> {
    let general = Section { all, prefix: "general" };
    let name = general.text("name")?.unwrap_or_default().to_lowercase();
    Ok(general.text("architecture")? == Some("phi3")
        || name.replace(['-', ' '], "").contains("phi3"))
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
