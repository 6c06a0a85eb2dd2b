//! The tokenizer of a GGUF file, built as its publisher's `tokenizer.json` would be.

use std::borrow::Cow;

use exo_checkpoint::{GgufPieces, GgufVocabulary, TokenKind, WordRule};
use tokenizers::decoders::byte_fallback::ByteFallback;
use tokenizers::decoders::sequence::Sequence as Decoders;
use tokenizers::decoders::strip::Strip;
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::models::wordpiece::WordPiece;
use tokenizers::normalizers::{BertNormalizer, NFC, Prepend, Replace, Sequence as Normalizers};
use tokenizers::pre_tokenizers::bert::BertPreTokenizer;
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
/// Phi-3's added tokens that leave the white space after them.
const KEEP_SPACES: [&str; 3] = ["<unk>", "<s>", "<|endoftext|>"];
/// Trying every cut of a token takes time by the square of its length. No real one is so long.
const MAX_MERGED_BYTES: usize = 128;

pub(super) fn tokenizer(vocabulary: &GgufVocabulary) -> Result<Tokenizer> {
    let pieces = &vocabulary.pieces;
    let strips = matches!(pieces, GgufPieces::SentencePiece { strips_after_added: true, .. });
    let mut ids = Vocab::default();
    let mut added = Vec::new();
    for ((name, kind), id) in vocabulary.tokens.iter().zip(0..) {
        let name = match (pieces, name.strip_prefix(SPACE)) {
            (GgufPieces::WordPiece { .. }, Some(word)) => word.to_owned(),
            (GgufPieces::WordPiece { .. }, None) if *kind == TokenKind::Learned => {
                format!("##{name}")
            }
            _ => name.to_string(),
        };
        if *kind == TokenKind::Unused || name.is_empty() || ids.contains_key(&name) {
            continue;
        }
        if !matches!(kind, TokenKind::Learned | TokenKind::Byte) {
            let token = AddedToken::from(&name, *kind != TokenKind::Added).normalized(false);
            added.push(token.rstrip(strips && !KEEP_SPACES.contains(&name.as_str())));
        }
        ids.insert(name, id);
    }
    let unknown = vocabulary.settings["unk_token"].as_str().filter(|it| ids.contains_key(*it));
    let mut tokenizer = match pieces {
        GgufPieces::ByteLevel { words, merges } => {
            let merges = listed_merges(&ids, merges)?;
            byte_level(ids, merges, *words)?
        }
        GgufPieces::SentencePiece { scores, prefix_space, .. } => {
            let merges = merges_by_score(&ids, vocabulary, scores);
            spaced(ids, merges, unknown, *prefix_space)?
        }
        GgufPieces::SpacedMerges { merges } => {
            let merges = listed_merges(&ids, merges)?;
            spaced(ids, merges, unknown, false)?
        }
        &GgufPieces::WordPiece { lowercases, strips_accents } => {
            let unknown = unknown.ok_or("it has no token for unknown words")?.to_owned();
            let mut tokenizer =
                Tokenizer::new(WordPiece::builder().vocab(ids).unk_token(unknown).build()?);
            let normalizer = BertNormalizer::new(true, true, strips_accents, lowercases);
            tokenizer.with_normalizer(Some(normalizer))?;
            tokenizer.with_pre_tokenizer(Some(BertPreTokenizer));
            tokenizer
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

fn listed_merges(ids: &Vocab, merges: &[Cow<str>]) -> Result<Merges> {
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
    merges.iter().map(merge).collect()
}

fn byte_level(ids: Vocab, merges: Merges, words: WordRule) -> Result<Tokenizer> {
    // A vocabulary that comes from tiktoken takes a word that is a token as it is.
    let (patterns, is_tiktoken): (&[&str], bool) = match words {
        WordRule::Cl100k => (&[LLAMA3_WORDS], false),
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
fn merges_by_score(ids: &Vocab, vocabulary: &GgufVocabulary, scores: &[f64]) -> Merges {
    let mut ranked: Vec<_> = vocabulary.tokens.iter().zip(scores).collect();
    ranked
        .retain(|((name, kind), _)| *kind == TokenKind::Learned && name.len() <= MAX_MERGED_BYTES);
    ranked.sort_by(|(_, left), (_, right)| right.total_cmp(left));
    ranked
        .into_iter()
        .flat_map(|((name, _), _)| name.char_indices().skip(1).map(|(cut, _)| name.split_at(cut)))
        .filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right))
        .map(|(left, right)| (left.to_owned(), right.to_owned()))
        .collect()
}

/// With SentencePiece's spaces and tokens for bytes.
fn spaced(
    ids: Vocab,
    merges: Merges,
    unknown: Option<&str>,
    prefix_space: bool,
) -> Result<Tokenizer> {
    let mut model = BPE::builder().vocab_and_merges(ids, merges).byte_fallback(true);
    if let Some(unknown) = unknown {
        model = model.unk_token(unknown.to_owned());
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
