//! Numbers a vocabulary so that tokens which differ only in case, accents or white space share a
//! number. Engram hashes those.

use std::collections::HashMap;
use std::path::Path;
use std::rc::Rc;

use exo_checkpoint::{CheckpointError, EngramConfig};
use tokenizers::normalizers::StripAccents;
use tokenizers::{NormalizedString, Normalizer, Tokenizer};

use crate::error::{Error, Result};

/// The publisher's code puts this in place of a lone space, and turns any other into one too.
const SPACE_STAND_IN: char = '\u{e000}';

#[derive(Clone)]
pub(crate) struct TokenClasses(Rc<[u32]>);

impl TokenClasses {
    /// From the `tokenizer.json` in `dir`.
    pub(crate) fn load(dir: &Path, vocab_size: usize, config: &EngramConfig) -> Result<Self> {
        // Classes are numbered as they first appear, so as many as tokens leave no choice.
        if config.compressed_vocab_size == vocab_size {
            return Ok(Self((0..vocab_size as u32).collect()));
        }
        let path = dir.join("tokenizer.json");
        let classes = Tokenizer::from_file(&path).and_then(|tokenizer| classify(&tokenizer));
        let mut classes = classes
            .map_err(|error| CheckpointError::Io { path, source: std::io::Error::other(error) })?;
        let count = classes.iter().max().map_or(0, |&last| last as usize + 1);
        match classes.get(config.pad_token_id) {
            // No text has the tokens that only pad the model's vocabulary.
            Some(&padding) if count == config.compressed_vocab_size => {
                classes.resize(vocab_size, padding);
                Ok(Self(classes.into()))
            }
            _ => Err(Error::Config(format!(
                "engram_compressed_vocab_size is {}, but tokenizer.json has {count} distinct \
                 tokens once they are normalised, so it is not this model's",
                config.compressed_vocab_size
            ))),
        }
    }

    pub(crate) fn of(&self, token: u32) -> u32 {
        self.0[token as usize]
    }
}

fn classify(tokenizer: &Tokenizer) -> tokenizers::Result<Vec<u32>> {
    let mut numbers = HashMap::new();
    let class_of = |token| {
        let text = tokenizer.decode(&[token], false)?;
        // A part of a character has no text of its own.
        let key = if text.contains(char::REPLACEMENT_CHARACTER) {
            tokenizer.id_to_token(token).unwrap_or(text)
        } else {
            Some(normalized(&text)?).filter(|key| !key.is_empty()).unwrap_or(text)
        };
        let next = numbers.len() as u32;
        Ok(*numbers.entry(key).or_insert(next))
    };
    (0..tokenizer.get_vocab_size(true) as u32).map(class_of).collect()
}

fn normalized(text: &str) -> tokenizers::Result<String> {
    let mut plain = NormalizedString::from(text);
    StripAccents.normalize(plain.nfkc().nfd())?;
    let plain = plain.lowercase().get();
    let words: Vec<_> = plain.split([' ', '\t', '\r', '\n']).filter(|it| !it.is_empty()).collect();
    if words.is_empty() && !plain.is_empty() {
        return Ok(" ".into());
    }
    Ok(words.join(" ").trim().replace(SPACE_STAND_IN, " "))
}
