//! Remembers which runner each recent prompt went to, since that runner has its prefix cached.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};

use exo_types::RunnerId;
use exo_types::generation::Prompt;

use crate::peer::encode;

const MAX_PROMPTS: usize = 256;
const BLOCK_BYTES: usize = 512;
/// About a megabyte. Prompts that agree that far count as the same.
const MAX_BLOCKS: usize = 2048;

/// A prompt, block by block. Each hash covers its block and all before it.
#[derive(Clone, Default)]
pub(super) struct Fingerprint(Vec<u64>);

impl Fingerprint {
    pub fn of(prompt: &Prompt) -> Self {
        // Blocks end with their message, so that a conversation's next turn starts with this one's.
        let parts: Vec<_> = match prompt {
            Prompt::Chat(chat) => chat.tools.iter().chain(&chat.messages).map(encode).collect(),
            Prompt::Embed(_) => Vec::new(),
            other => vec![encode(other)],
        };
        let mut hasher = DefaultHasher::new();
        let blocks = parts.iter().flat_map(|part| part.chunks(BLOCK_BYTES)).take(MAX_BLOCKS);
        let hashes = blocks.map(|block| {
            hasher.write(block);
            hasher.finish()
        });
        Self(hashes.collect())
    }

    fn shared(&self, other: &Self) -> usize {
        self.0.iter().zip(&other.0).take_while(|(a, b)| a == b).count()
    }
}

/// Oldest first.
#[derive(Default)]
pub(super) struct Affinity(VecDeque<(RunnerId, Fingerprint)>);

impl Affinity {
    /// The percentage of the prompt that the runner has been sent before.
    pub fn percent_known(&self, runner: &RunnerId, prompt: &Fingerprint) -> usize {
        let sent = self.0.iter().filter(|(to, _)| to == runner);
        sent.map(|(_, sent)| sent.shared(prompt)).max().unwrap_or(0) * 100 / prompt.0.len().max(1)
    }

    pub fn remember(&mut self, runner: &RunnerId, prompt: &Fingerprint) {
        self.0.retain(|(to, sent)| to != runner || !prompt.0.starts_with(&sent.0));
        self.0.push_back((runner.clone(), prompt.clone()));
        if self.0.len() > MAX_PROMPTS {
            self.0.pop_front();
        }
    }
}
