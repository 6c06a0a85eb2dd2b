//! Tokenizers that come without a `tokenizer.json`. Their files hold only the vocabulary; how text
//! is cut into words is in the code of transformers' tokenizer class, so it is described here.

use std::collections::HashSet;
use std::path::Path;

use serde_json::{Map, Value};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{self, BertNormalizer, Lowercase, NFC};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer};

use super::split_into_words;
use crate::files::{self, ModelFiles, TextError};

pub(super) const QWEN2_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// Combining marks count as letters.
pub(super) const QWEN3_5_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}",
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
/// What is none of these, which is white space, is dropped.
const CLIP_WORDS: &str = concat!(
    r"<\|startoftext\|>|<\|endoftext\|>|'s|'t|'re|'ve|'m|'ll|'d",
    r"|\p{L}+|\p{N}|[^\s\p{L}\p{N}]+",
);
/// In the order in which transformers gives ids to those that have none.
const NAMED_TOKENS: [&str; 7] =
    ["bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token"];
/// A few tokens may have been put into a vocabulary by hand.
const MAX_TOKENS_WITHOUT_MERGE: usize = 16;
const SETTINGS_FILE: &str = "tokenizer_config.json";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Class {
    Gpt2,
    Qwen { words: &'static str },
    Roberta,
    Bert,
    Clip,
}

impl Class {
    fn of(model: &ModelFiles) -> Result<Self, TextError> {
        let declared = model.tokenizer["tokenizer_class"].as_str();
        let declared = declared.or(model.config["tokenizer_class"].as_str());
        let name = match (model.model_type().unwrap_or_default(), declared) {
            // transformers overrules the files of these.
            ("qwen2", _) => "Qwen2Tokenizer",
            (kind, _) if kind.starts_with("qwen3_5") => "Qwen3_5Tokenizer",
            (_, Some(declared)) => declared.trim_end_matches("Fast"),
            (kind, None) if kind.starts_with("qwen3") => "Qwen2Tokenizer",
            ("roberta", None) => "RobertaTokenizer",
            ("bert", None) => "BertTokenizer",
            (_, None) => "",
        };
        match name {
            "GPT2Tokenizer" => Ok(Self::Gpt2),
            "Qwen2Tokenizer" => Ok(Self::Qwen { words: QWEN2_WORDS }),
            "Qwen3_5Tokenizer" => Ok(Self::Qwen { words: QWEN3_5_WORDS }),
            "RobertaTokenizer" => Ok(Self::Roberta),
            "BertTokenizer" => Ok(Self::Bert),
            "CLIPTokenizer" => Ok(Self::Clip),
            _ => Err(unusable_class(model)),
        }
    }

    /// For each of [`NAMED_TOKENS`]; empty where it has none.
    fn default_tokens(self) -> [&'static str; 7] {
        const END: &str = "<|endoftext|>";
        match self {
            Self::Gpt2 => [END, END, END, "", "", "", ""],
            Self::Qwen { .. } => ["", END, END, "", END, "", ""],
            Self::Roberta => ["<s>", "</s>", "<unk>", "</s>", "<pad>", "<s>", "<mask>"],
            Self::Bert => ["", "", "[UNK]", "[SEP]", "[PAD]", "[CLS]", "[MASK]"],
            Self::Clip => ["<|startoftext|>", END, END, "", END, "", ""],
        }
    }
}

fn unusable_class(model: &ModelFiles) -> TextError {
    let reason = "without a tokenizer.json, its tokenizer_class must be GPT2Tokenizer, \
        Qwen2Tokenizer, Qwen3_5Tokenizer, RobertaTokenizer or CLIPTokenizer for a vocab.json, or \
        BertTokenizer for a vocab.txt";
    TextError::new(&model.dir.join(SETTINGS_FILE), reason)
}

/// From `vocab.json` and `merges.txt`.
pub(super) fn bpe(model: &ModelFiles) -> Result<Tokenizer, TextError> {
    let settings = Settings::read(model)?;
    if settings.class == Class::Bert {
        return Err(unusable_class(model));
    }
    let (vocab_path, merges_path) = (model.dir.join("vocab.json"), model.dir.join("merges.txt"));
    let mut vocab: Vocab = serde_json::from_str(&files::read_required(&vocab_path)?)
        .map_err(|error| TextError::damaged(&vocab_path, error))?;
    let added = settings.add_tokens_to(&mut vocab, &vocab_path)?;
    let merges = parse_merges(&files::read_required(&merges_path)?, &vocab, &added)
        .map_err(|reason| TextError::damaged(&merges_path, reason))?;
    let build = || {
        let model = BPE::builder().vocab_and_merges(vocab, merges);
        if settings.class == Class::Clip {
            let model = model.end_of_word_suffix("</w>".into()).build()?;
            return settings.finish(clip(model)?, added);
        }
        let mut tokenizer = Tokenizer::new(model.build()?);
        let prefix_space = settings.flag("add_prefix_space").unwrap_or(false);
        if let Class::Qwen { words } = settings.class {
            tokenizer.with_normalizer(Some(NFC))?;
            split_into_words(&mut tokenizer, words, prefix_space)?;
        } else {
            tokenizer.with_pre_tokenizer(Some(ByteLevel::new(prefix_space, false, true)));
            tokenizer.with_decoder(Some(ByteLevel::default()));
        }
        settings.finish(tokenizer, added)
    };
    build().map_err(|error| TextError::damaged(&vocab_path, error))
}

fn clip(model: BPE) -> tokenizers::Result<Tokenizer> {
    let mut tokenizer = Tokenizer::new(model);
    let folded = normalizers::Sequence::new(vec![NFC.into(), Lowercase.into()]);
    tokenizer.with_normalizer(Some(folded))?;
    let words = SplitPattern::Regex(CLIP_WORDS.into());
    let words = Split::new(words, SplitDelimiterBehavior::Removed, true)?;
    let bytes = ByteLevel::new(false, false, true);
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()])));
    tokenizer.with_decoder(Some(bytes));
    Ok(tokenizer)
}

/// From `vocab.txt`.
pub(super) fn word_piece(model: &ModelFiles) -> Result<Tokenizer, TextError> {
    let settings = Settings::read(model)?;
    if settings.class != Class::Bert {
        return Err(unusable_class(model));
    }
    let path = model.dir.join("vocab.txt");
    let text = files::read_required(&path)?;
    let mut vocab: Vocab = text.lines().map(str::to_owned).zip(0..).collect();
    let added = settings.add_tokens_to(&mut vocab, &path)?;
    // Embeddings are padded, but not by a tenth.
    if let Some(rows) = model.embedding_rows().filter(|rows| vocab.len() < rows - rows / 10) {
        let reason = format!("it has only {} of the model's {rows} tokens", vocab.len());
        return Err(TextError::damaged(&path, reason));
    }
    let build = || {
        let unknown = settings.named("unk_token").ok_or("there is no unk_token")?.content;
        let pieces = WordPiece::builder().vocab(vocab).unk_token(unknown).build()?;
        let mut tokenizer = Tokenizer::new(pieces);
        let splits_chinese = settings.flag("tokenize_chinese_chars").unwrap_or(true);
        let lowercases = settings.flag("do_lower_case").unwrap_or(true);
        let strips_accents = settings.flag("strip_accents");
        let normalizer = BertNormalizer::new(true, splits_chinese, strips_accents, lowercases);
        tokenizer.with_normalizer(Some(normalizer))?;
        tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
        settings.finish(tokenizer, added)
    };
    build().map_err(|error| TextError::damaged(&path, error))
}

fn parse_merges(text: &str, vocab: &Vocab, added: &[AddedToken]) -> Result<Merges, String> {
    let mut merges = Merges::new();
    let mut made = HashSet::new();
    for (number, line) in (1..).zip(text.lines()) {
        if line.is_empty() || line.starts_with("#version") {
            continue;
        }
        let merge = line.split_once(' ').and_then(|(left, right)| {
            let id = vocab.get(&format!("{left}{right}"))?;
            (vocab.contains_key(left) && vocab.contains_key(right)).then_some((left, right, *id))
        });
        let Some((left, right, id)) = merge else {
            return Err(format!("line {number} does not join two tokens of vocab.json"));
        };
        made.insert(id);
        merges.push((left.to_owned(), right.to_owned()));
    }
    // A file that was cut at the end of a line would otherwise give other tokens in silence.
    made.extend(added.iter().map(|token| vocab[&token.content]));
    let has_two_parts = |name: &str| {
        let mut cuts = name.char_indices().skip(1).map(|(cut, _)| name.split_at(cut));
        cuts.any(|(left, right)| vocab.contains_key(left) && vocab.contains_key(right))
    };
    let unmade = vocab.iter().filter(|(name, id)| !made.contains(*id) && has_two_parts(name));
    match unmade.count() {
        0..=MAX_TOKENS_WITHOUT_MERGE => Ok(merges),
        count => Err(format!("it is truncated: {count} tokens of vocab.json have no merge")),
    }
}

/// `tokenizer_config.json`, with what older versions of transformers kept in two other files.
struct Settings {
    class: Class,
    keys: Map<String, Value>,
    /// The added tokens that come with an id, by rising id.
    numbered: Vec<(u32, AddedToken)>,
}

impl Settings {
    fn read(model: &ModelFiles) -> Result<Self, TextError> {
        let entries = |value: &Value| value.as_object().cloned().unwrap_or_default();
        let mut keys = entries(&model.tokenizer);
        let mut numbered: Vec<(u32, AddedToken)> = Vec::new();
        if let Some(listed) = keys.get("added_tokens_decoder").map(entries) {
            let entry = |(id, it): (&String, &Value)| Some((id.parse().ok()?, added_token(it)?));
            numbered.extend(listed.iter().filter_map(entry));
        } else {
            keys.extend(entries(&files::read_json(&model.dir.join("special_tokens_map.json"))?));
            for (name, id) in entries(&files::read_json(&model.dir.join("added_tokens.json"))?) {
                let id = id.as_u64().and_then(|id| u32::try_from(id).ok());
                let is_special = model.special_tokens.values().any(|token| *token == name);
                numbered.extend(id.map(|id| (id, AddedToken::from(name, is_special))));
            }
        }
        numbered.sort_by_key(|(id, _)| *id);
        Ok(Self { class: Class::of(model)?, keys, numbered })
    }

    fn flag(&self, key: &str) -> Option<bool> {
        self.keys.get(key)?.as_bool()
    }

    /// One of [`NAMED_TOKENS`].
    fn named(&self, key: &str) -> Option<AddedToken> {
        if let Some(given) = self.keys.get(key) {
            return added_token(given);
        }
        let position = NAMED_TOKENS.iter().position(|name| *name == key)?;
        added_token(&self.class.default_tokens()[position].into())
    }

    /// Gives every added token its id in the vocabulary that was read from `path`.
    fn add_tokens_to(&self, vocab: &mut Vocab, path: &Path) -> Result<Vec<AddedToken>, TextError> {
        let mut ids: HashSet<u32> = vocab.values().copied().collect();
        let mut added = Vec::new();
        for (id, token) in &self.numbered {
            if !vocab.contains_key(&token.content) {
                if !ids.insert(*id) {
                    let name = &token.content;
                    let reason = format!("it uses the id {id} of the added token {name:?}");
                    return Err(TextError::damaged(path, reason));
                }
                vocab.insert(token.content.clone(), *id);
            }
            added.push(token.clone());
        }
        let lists = ["additional_special_tokens", "extra_special_tokens"];
        let extra = lists.iter().filter_map(|key| self.keys.get(*key)?.as_array()).flatten();
        let named = NAMED_TOKENS.iter().filter_map(|key| self.named(key));
        let mut last_id = ids.into_iter().max().unwrap_or(0);
        for token in named.chain(extra.filter_map(added_token)) {
            if added.iter().all(|other| other.content != token.content) {
                vocab.entry(token.content.clone()).or_insert_with(|| {
                    last_id = last_id.saturating_add(1);
                    last_id
                });
                added.push(token);
            }
        }
        Ok(added)
    }

    /// Sets the added tokens, and those that go around every text.
    fn finish(
        &self,
        mut tokenizer: Tokenizer,
        added: Vec<AddedToken>,
    ) -> tokenizers::Result<Tokenizer> {
        tokenizer.add_tokens(added)?;
        let if_asked = |flag: &str, key| (self.flag(flag) == Some(true)).then_some(key);
        let (before, after) = match self.class {
            Class::Bert | Class::Roberta => (Some("cls_token"), Some("sep_token")),
            Class::Clip => (Some("bos_token"), Some("eos_token")),
            _ => (if_asked("add_bos_token", "bos_token"), if_asked("add_eos_token", "eos_token")),
        };
        let mut specials = Vec::new();
        let mut piece = |key: Option<&'static str>| {
            let name = self.named(key?)?.content;
            let id = tokenizer.token_to_id(&name)?;
            specials.push(SpecialToken::new(key?.into(), vec![id], vec![name]).ok()?);
            key
        };
        let pieces: Vec<_> =
            [piece(before), Some("$A"), piece(after)].into_iter().flatten().collect();
        let mut template = TemplateProcessing::builder();
        let pair = match (self.class, &pieces[..]) {
            (Class::Bert, [_, _, _]) => "cls_token $A sep_token $B:1 sep_token:1",
            (Class::Roberta, [_, _, _]) => "cls_token $A sep_token sep_token $B sep_token",
            _ => "$A $B:1",
        };
        template.try_pair(pair)?.try_single(pieces)?.special_tokens(specials);
        tokenizer.with_post_processor(Some(template.build()?));
        Ok(tokenizer)
    }
}

/// From its text alone, or from an object with transformers' keys.
fn added_token(value: &Value) -> Option<AddedToken> {
    let content = value.as_str().or(value["content"].as_str()).filter(|it| !it.is_empty())?;
    let is_special = value["special"] != false;
    let token = AddedToken::from(content, is_special)
        .single_word(value["single_word"] == true)
        .lstrip(value["lstrip"] == true)
        .rstrip(value["rstrip"] == true)
        .normalized(value["normalized"].as_bool().unwrap_or(!is_special));
    Some(token)
}
