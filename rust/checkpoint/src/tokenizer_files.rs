//! Which of a folder's files are its tokenizer.

use std::path::Path;

use crate::error::CheckpointError;
use crate::missing::{is_present, missing};

const SENTENCEPIECE: &str = "SentencePiece's tokenizer.model is not supported, but transformers \
    converts it: AutoTokenizer.from_pretrained(FOLDER).save_pretrained(FOLDER)";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TokenizerFormat {
    Json,
    Tiktoken,
    Bpe,
    WordPiece,
}

impl TokenizerFormat {
    /// The first that the folder has any file of. It must then have them all.
    pub fn in_folder(dir: &Path) -> Result<Self, CheckpointError> {
        if let Some(format) = Self::first_in(dir)? {
            return Ok(format);
        }
        let path = dir.join("tokenizer.json");
        if dir.join("tokenizer.model").exists() {
            return Err(CheckpointError::Missing { path, clue: Some(SENTENCEPIECE.into()) });
        }
        Err(missing(&path))
    }

    /// As [`Self::in_folder`], for a folder that may have none.
    pub fn first_in(dir: &Path) -> Result<Option<Self>, CheckpointError> {
        for format in [Self::Json, Self::Tiktoken, Self::Bpe, Self::WordPiece] {
            let mut absent = Vec::new();
            for path in format.files().iter().map(|name| dir.join(name)) {
                if !is_present(&path)? {
                    absent.push(path);
                }
            }
            match absent.first() {
                None => return Ok(Some(format)),
                Some(path) if absent.len() < format.files().len() => return Err(missing(path)),
                Some(_) => {}
            }
        }
        Ok(None)
    }

    pub fn files(self) -> &'static [&'static str] {
        match self {
            Self::Json => &["tokenizer.json"],
            Self::Tiktoken => &["tiktoken.model"],
            Self::Bpe => &["vocab.json", "merges.txt"],
            Self::WordPiece => &["vocab.txt"],
        }
    }
}
