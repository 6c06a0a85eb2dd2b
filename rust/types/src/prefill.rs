//! What a decoding instance and a prefilling one say to each other about one prompt. Their nodes
//! only carry it.

use serde::{Deserialize, Serialize};

pub const MAX_PART_BYTES: usize = 4 << 20;

/// Chunks that may be on their way at once. A slow link thus holds the cache back where it is,
/// and no queue between the two instances grows.
pub const CHUNKS_IN_FLIGHT: usize = 2;

/// On a pipe or a stream, a frame's [`Self::body`] follows its line of JSON.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Frame {
    /// The decoder's first frame.
    Ask(Ask),
    /// Some bytes of the next chunk of the cache. A chunk's last part says at which token it ends.
    Part {
        length: usize,
        end: Option<usize>,
        #[serde(skip)]
        bytes: Vec<u8>,
    },
    /// The decoder has stored a chunk.
    Taken,
    /// From either side, or from a node that has lost the other: nothing more will come.
    Closed,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ask {
    pub tokens: Vec<u32>,
    /// How many of them the decoder has cached.
    pub from: usize,
    pub use_prefix_cache: bool,
    /// The name of the prefilling side's trace, if the request is traced.
    pub trace: Option<String>,
}

impl Frame {
    /// The parts of a chunk that ends at token `end`.
    pub fn parts(chunk: &[u8], end: usize) -> impl Iterator<Item = Self> {
        let count = chunk.len().div_ceil(MAX_PART_BYTES).max(1);
        (1..=count).map(move |number| {
            let bytes =
                &chunk[(number - 1) * MAX_PART_BYTES..chunk.len().min(number * MAX_PART_BYTES)];
            Self::Part {
                length: bytes.len(),
                end: (number == count).then_some(end),
                bytes: bytes.to_vec(),
            }
        })
    }

    pub fn body(&self) -> &[u8] {
        match self {
            Self::Part { bytes, .. } => bytes,
            _ => &[],
        }
    }

    /// Room for the body of a frame whose JSON has been read. Unset if it is past the limit.
    pub fn body_to_fill(&mut self) -> Option<&mut [u8]> {
        match self {
            Self::Part { length, bytes, .. } => (*length <= MAX_PART_BYTES).then(|| {
                *bytes = vec![0; *length];
                &mut bytes[..]
            }),
            _ => Some(&mut []),
        }
    }
}
