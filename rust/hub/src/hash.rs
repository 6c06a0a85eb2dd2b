//! The two hashes that the Hub gives files: SHA-256 for large ones, git's own for the rest.

use std::fs::File;
use std::io::{self, Read};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};
use serde::{Deserialize, Serialize};

use crate::blocking;
use crate::manifest::FileEntry;

/// How much is hashed between two chances to cancel.
const STEP_BYTES: u64 = 16 << 20;

/// In lowercase hex.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum FileHash {
    Sha256(String),
    GitSha1(String),
}

impl FileHash {
    /// Reads an object id or an ETag, which the Hub makes from one.
    pub fn parse(text: &str) -> Option<Self> {
        let hex = text
            .trim_start_matches("W/")
            .trim_matches('"')
            .trim_end_matches("-gzip")
            .to_ascii_lowercase();
        match hex.len() {
            _ if !hex.bytes().all(|byte| byte.is_ascii_hexdigit()) => None,
            64 => Some(Self::Sha256(hex)),
            40 => Some(Self::GitSha1(hex)),
            _ => None,
        }
    }
}

#[derive(Clone)]
pub(crate) struct Hasher(Context);

impl Hasher {
    /// Of the kind that `file` is checked with; SHA-256 if its hash is not known yet.
    pub fn new(file: &FileEntry) -> Self {
        match file.hash {
            Some(FileHash::GitSha1(_)) => Self(Context::new(&SHA1_FOR_LEGACY_USE_ONLY))
                .with(format!("blob {}\0", file.size).as_bytes()),
            _ => Self(Context::new(&SHA256)),
        }
    }

    pub fn update(&mut self, data: &[u8]) {
        self.0.update(data);
    }

    pub fn with(mut self, data: &[u8]) -> Self {
        self.update(data);
        self
    }

    /// Takes in the next `length` bytes of `file`.
    pub async fn with_file(mut self, file: &File, mut length: u64) -> io::Result<Self> {
        let mut file = file.try_clone()?;
        let mut buffer = Vec::new();
        while length > 0 {
            let step = length.min(STEP_BYTES);
            length -= step;
            (self, file, buffer) = blocking(move || {
                buffer.resize(step as usize, 0);
                file.read_exact(&mut buffer).map(|()| (self.with(&buffer), file, buffer))
            })
            .await?;
        }
        Ok(self)
    }

    pub fn finish(self) -> FileHash {
        let is_sha256 = *self.0.algorithm() == SHA256;
        let hex = self.0.finish().as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        if is_sha256 { FileHash::Sha256(hex) } else { FileHash::GitSha1(hex) }
    }

    /// True also when there is nothing to compare with.
    pub fn agrees(self, expected: Option<&FileHash>) -> bool {
        expected.is_none_or(|expected| self.finish() == *expected)
    }
}
