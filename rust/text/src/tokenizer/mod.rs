//! Loads a tokenizer from `tokenizer.json`, from Kimi's `tiktoken.model`, from a bare vocabulary
//! or from a GGUF file.

mod gguf;
mod vocab_files;

use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use exo_checkpoint::TokenizerFormat;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::{AddedToken, SplitDelimiterBehavior, Tokenizer};

use crate::files::{self, ModelFiles, TextError};
use crate::vocabulary::char_of_byte;

/// A tiktoken file holds only ranks; Kimi keeps this pattern in repository code.
const KIMI_WORDS: &str = concat!(
    r"[\p{Han}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]+",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const KIMI_RESERVED_TOKENS: u32 = 256;

type Derive<T> = fn(&Tokenizer) -> tokenizers::Result<T>;

/// The tokenizer, and what `derive` makes of it.
pub fn load<T>(model: &ModelFiles, derive: Derive<T>) -> Result<(Tokenizer, T), TextError> {
    if let Some(file) = &model.gguf {
        let path = &file.files[0];
        let vocabulary = file.vocabulary().map_err(|it| TextError::of_checkpoint(path, it))?;
        let tokenizer = gguf::tokenizer(&vocabulary).map_err(|it| TextError::damaged(path, it))?;
        return complete(tokenizer, &[], path, derive);
    }
    let format = TokenizerFormat::in_folder(&model.dir)
        .map_err(|error| TextError::of_checkpoint(&model.dir, error))?;
    let path = model.dir.join(format.files()[0]);
    let damaged = |error| TextError::damaged(&path, error);
    let added = model.added_tokens();
    let tokenizer = match format {
        TokenizerFormat::Json => {
            Tokenizer::from_bytes(files::read_required(&path)?).map_err(damaged)?
        }
        TokenizerFormat::Tiktoken => {
            from_tiktoken(&files::read_required(&path)?, &added).map_err(damaged)?
        }
        TokenizerFormat::Bpe => vocab_files::bpe(model)?,
        TokenizerFormat::WordPiece => vocab_files::word_piece(model)?,
    };
    complete(tokenizer, &added, &path, derive)
}

fn complete<T>(
    mut tokenizer: Tokenizer,
    added: &[(u32, &str)],
    path: &Path,
    derive: Derive<T>,
) -> Result<(Tokenizer, T), TextError> {
    let complete = move || -> tokenizers::Result<_> {
        // Some files keep the settings of their training run, which would cut prompts short.
        tokenizer.with_padding(None).with_truncation(None)?;
        // transformers also adds the tokens that only tokenizer_config.json lists.
        let missing: Vec<_> = added
            .iter()
            .filter(|(id, _)| tokenizer.id_to_token(*id).is_none())
            .map(|(_, name)| AddedToken::from(*name, true))
            .collect();
        if !missing.is_empty() {
            tokenizer.add_tokens(missing)?;
        }
        let derived = derive(&tokenizer)?;
        Ok((tokenizer, derived))
    };
    complete().map_err(|error| TextError::new(path, error))
}

fn from_tiktoken(text: &str, added: &[(u32, &str)]) -> tokenizers::Result<Tokenizer> {
    let mut ranks = Vocab::default();
    for (index, line) in text.lines().enumerate().filter(|(_, line)| !line.is_empty()) {
        let (name, rank) = tiktoken_entry(line)
            .ok_or_else(|| format!("line {} is not a base64 token and its rank", index + 1))?;
        ranks.insert(name, rank);
    }
    if let Some(byte) = (0..=255).find(|&b| !ranks.contains_key(&char_of_byte(b).to_string())) {
        return Err(format!("there is no token for the byte {byte}").into());
    }
    let first_reserved = ranks.len() as u32;
    if let Some(rank) = ranks.values().find(|&&rank| rank >= first_reserved) {
        return Err(format!("rank {rank} is past its {first_reserved} tokens").into());
    }
    let merges = merges(&ranks);
    let model = BPE::builder().vocab_and_merges(ranks, merges).ignore_merges(true).build()?;
    let mut tokenizer = Tokenizer::new(model);
    split_into_words(&mut tokenizer, KIMI_WORDS, false)?;
    tokenizer.add_tokens((first_reserved..first_reserved + KIMI_RESERVED_TOKENS).map(|id| {
        match added.iter().find(|(listed, _)| *listed == id) {
            Some((_, name)) => AddedToken::from(*name, true),
            None => AddedToken::from(format!("<|reserved_token_{id}|>"), true),
        }
    }))?;
    Ok(tokenizer)
}

/// Makes it a byte-level tokenizer whose merges stay within the matches of `pattern`.
fn split_into_words(
    tokenizer: &mut Tokenizer,
    pattern: &str,
    prefix_space: bool,
) -> tokenizers::Result<()> {
    let words = SplitPattern::Regex(pattern.into());
    let words = Split::new(words, SplitDelimiterBehavior::Isolated, false)?;
    let bytes = ByteLevel::new(prefix_space, false, false);
    tokenizer.with_pre_tokenizer(Some(Sequence::new(vec![words.into(), bytes.into()])));
    tokenizer.with_decoder(Some(bytes));
    Ok(())
}

fn tiktoken_entry(line: &str) -> Option<(String, u32)> {
    let (token, rank) = line.split_once(' ')?;
    let name = BASE64_STANDARD.decode(token).ok()?.into_iter().map(char_of_byte).collect();
    Some((name, rank.trim().parse().ok()?))
}

/// tiktoken joins whichever neighbours make the lowest-ranked token, so every way to cut a token
/// into two others is a merge of that token's rank.
fn merges(ranks: &Vocab) -> Merges {
    let mut tokens: Vec<_> = ranks.iter().collect();
    tokens.sort_unstable_by_key(|(_, rank)| **rank);
    tokens
        .into_iter()
        .flat_map(|(name, _)| name.char_indices().skip(1).map(|(cut, _)| name.split_at(cut)))
        .filter(|(left, right)| ranks.contains_key(*left) && ranks.contains_key(*right))
        .map(|(left, right)| (left.to_owned(), right.to_owned()))
        .collect()
}
