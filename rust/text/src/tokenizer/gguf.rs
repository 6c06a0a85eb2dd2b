//! The tokenizer of a GGUF file, built as its publisher's `tokenizer.json` would be.

use std::borrow::Cow;

use exo_checkpoint::{GgufPieces, GgufVocabulary, TokenKind, WordRule};
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::sequence::Sequence as Decoders;
use tokenizers::decoders::strip::Strip;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::normalizers::{NFC, Prepend, Replace, Sequence as Normalizers};
use tokenizers::pre_tokenizers::byte_level::ByteLevel;
use tokenizers::pre_tokenizers::sequence::Sequence;
use tokenizers::pre_tokenizers::split::{Split, SplitPattern};
use tokenizers::processors::template::{SpecialToken, TemplateProcessing};
use tokenizers::{AddedToken, Result, SplitDelimiterBehavior, Tokenizer};

use super::KIMI_WORDS;
use super::vocab_files::{QWEN2_WORDS, QWEN3_5_WORDS};

const GPT2_WORDS: &str =
    r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const LLAMA3_WORDS: &str = concat!(
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}",
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const GPT4O_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const TEKKEN_WORDS: &str = concat!(
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+",
    r"|[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*",
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+",
);
const DEEPSEEK_CUTS: [&str; 3] = [
    r"\p{N}{1,3}",
    r"[\x{4e00}-\x{9fa5}\x{3040}-\x{30ff}]+",
    concat!(
        r"[\x21-\x2f\x3a-\x40\x5b-\x60\x7b-\x7e][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+",
    ),
];
/// SentencePiece's space.
const SPACE: &str = "\u{2581}";
/// Trying every cut of a token takes time by the square of its length. No real one is so long.
const MAX_MERGED_BYTES: usize = 128;

pub(super) fn tokenizer(vocabulary: &GgufVocabulary) -> Result<Tokenizer> {
    let mut ids = Vocab::default();
    let mut added = Vec::new();
    for ((name, kind), id) in vocabulary.tokens.iter().zip(0..) {
        if *kind == TokenKind::Unused || name.is_empty() || ids.contains_key(name.as_ref()) {
            continue;
        }
        ids.insert(name.to_string(), id);
        if !matches!(kind, TokenKind::Learned | TokenKind::Byte) {
            added
                .push(AddedToken::from(name.as_ref(), *kind != TokenKind::Added).normalized(false));
        }
    }
    let mut tokenizer = match &vocabulary.pieces {
        GgufPieces::ByteLevel { words, merges } => byte_level(ids, merges, *words)?,
        GgufPieces::SentencePiece { scores, prefix_space } => {
            sentencepiece(ids, vocabulary, scores, *prefix_space)?
        }
    };
    tokenizer.add_tokens(added)?;

    let mut specials = Vec::new();
    let mut pieces = vec!["$A"];
    for (key, id, place) in [("eos", vocabulary.suffix, 1), ("bos", vocabulary.prefix, 0)] {
        if let Some(id) = id {
            let name = vocabulary.tokens[id].0.to_string();
            specials.push(SpecialToken::new(key.into(), vec![id as u32], vec![name])?);
            pieces.insert(place, key);
        }
    }
    let mut template = TemplateProcessing::builder();
    template.try_single(pieces)?.special_tokens(specials);
    tokenizer.with_post_processor(Some(template.build()?));
    Ok(tokenizer)
}

fn byte_level(ids: Vocab, merges: &[Cow<str>], words: WordRule) -> Result<Tokenizer> {
    let merge = |line: &Cow<str>| {
        let is_known = |(left, right): &(&str, &str)| {
            [*left, *right, &format!("{left}{right}")].iter().all(|name| ids.contains_key(*name))
        };
        let (left, right) = line
            .split_once(' ')
            .filter(is_known)
            .ok_or_else(|| format!("its merge \"{line:.100}\" does not join two of its tokens"))?;
        Ok((left.to_owned(), right.to_owned()))
    };
    let merges = merges.iter().map(merge).collect::<Result<Merges>>()?;
    // A vocabulary that comes from tiktoken takes a word that is a token as it is.
    let (patterns, is_tiktoken): (&[&str], bool) = match words {
        WordRule::DeepSeekV3 => (&DEEPSEEK_CUTS, false),
        WordRule::Gpt2 => (&[GPT2_WORDS], false),
        WordRule::Gpt4o => (&[GPT4O_WORDS], false),
        WordRule::KimiK2 => (&[KIMI_WORDS], true),
        WordRule::Llama3 => (&[LLAMA3_WORDS], true),
        WordRule::Qwen2 => (&[QWEN2_WORDS], false),
        WordRule::Qwen3_5 => (&[QWEN3_5_WORDS], false),
        WordRule::SmolLm => (&[r"\p{N}", GPT2_WORDS], false),
        WordRule::Tekken => (&[TEKKEN_WORDS], true),
    };
    let model = BPE::builder().vocab_and_merges(ids, merges).ignore_merges(is_tiktoken).build()?;
    let mut tokenizer = Tokenizer::new(model);
    if matches!(words, WordRule::Qwen2 | WordRule::Qwen3_5) {
        tokenizer.with_normalizer(Some(NFC))?;
    }
    let mut steps = Vec::new();
    for pattern in patterns {
        let pattern = SplitPattern::Regex((*pattern).into());
        steps.push(Split::new(pattern, SplitDelimiterBehavior::Isolated, false)?.into());
    }
    let bytes = ByteLevel::new(false, false, false);
    steps.push(bytes.into());
    tokenizer.with_pre_tokenizer(Some(Sequence::new(steps)));
    tokenizer.with_decoder(Some(bytes));
    Ok(tokenizer)
}

/// Every way to cut a token into two others is a merge, ranked by that token's score.
fn sentencepiece(
    ids: Vocab,
    vocabulary: &GgufVocabulary,
    scores: &[f64],
    prefix_space: bool,
) -> Result<Tokenizer> {
    let named = |wanted| {
        let tokens = vocabulary.tokens.iter().zip(scores);
        tokens.filter(move |((_, kind), _)| *kind == wanted).map(|((name, _), score)| (name, score))
    };
    let mut ranked: Vec<_> = named(TokenKind::Learned).collect();
    ranked.retain(|(name, _)| name.len() <= MAX_MERGED_BYTES);
    ranked.sort_by(|(_, left), (_, right)| right.total_cmp(left));
    let merges = ranked
        .into_iter()
        .flat_map(|(name, _)| name.char_indices().skip(1).map(|(cut, _)| name.split_at(cut)))
        .filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right))
        .map(|(left, right)| (left.to_owned(), right.to_owned()))
        .collect();
    let mut model = BPE::builder().vocab_and_merges(ids, merges).byte_fallback(true);
    if let Some((unknown, _)) = named(TokenKind::Unknown).next() {
        model = model.unk_token(unknown.to_string());
    }
    let mut tokenizer = Tokenizer::new(model.build()?);
    let mut normalizers = vec![Replace::new(" ", SPACE)?.into()];
    let mut decoders = vec![Replace::new(SPACE, " ")?.into(), ByteFallback::new().into()];
    if prefix_space {
        normalizers.push(Prepend::new(SPACE.into()).into());
        decoders.push(Strip::new(' ', 1, 0).into());
    }
    tokenizer.with_normalizer(Some(Normalizers::new(normalizers)))?;
    tokenizer.with_decoder(Some(Decoders::new(decoders)));
    Ok(tokenizer)
}
