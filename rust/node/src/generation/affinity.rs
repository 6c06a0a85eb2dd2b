//! Remembers which runner each recent prompt went to, since that runner has its prefix cached.

use std::collections::VecDeque;
use std::hash::{DefaultHasher, Hasher};

use exo_types::RunnerId;
use exo_types::generation::Prompt;
use serde_json::Value;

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
        let mut blocks = Blocks::default();
        match prompt {
            Prompt::Chat(chat) => {
                if let Some(system) = &chat.default_system {
                    blocks.add(system.as_bytes());
                    blocks.end_block();
                }
                for part in chat.tools.iter().chain(&chat.messages) {
                    blocks.add_value(part);
                    blocks.end_block();
                }
            }
            Prompt::Text(text) | Prompt::Infill { prefix: text, .. } => blocks.add(text.as_bytes()),
            Prompt::Tokens(tokens) => {
                for token in tokens.iter().take(MAX_BLOCKS * BLOCK_BYTES / size_of::<u32>()) {
                    blocks.add(&token.to_le_bytes());
                }
            }
            Prompt::Embed(_) | Prompt::Rerank(_) | Prompt::Image(_) => {}
        }
        blocks.end_block();
        Self(blocks.hashes)
    }

    fn shared(&self, other: &Self) -> usize {
        self.0.iter().zip(&other.0).take_while(|(a, b)| a == b).count()
    }
}

/// Hashes the first `MAX_BLOCKS` blocks of what it is given, and does not read the rest.
#[derive(Default)]
struct Blocks {
    hasher: DefaultHasher,
    /// The bytes of the block that has not ended.
    filled: usize,
    hashes: Vec<u64>,
}

impl Blocks {
    fn add(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.hashes.len() < MAX_BLOCKS {
            let (first, rest) = bytes.split_at(bytes.len().min(BLOCK_BYTES - self.filled));
            self.hasher.write(first);
            self.filled += first.len();
            if self.filled == BLOCK_BYTES {
                self.end_block();
            }
            bytes = rest;
        }
    }

    fn add_value(&mut self, value: &Value) {
        match value {
            _ if self.hashes.len() == MAX_BLOCKS => {}
            Value::String(text) => self.add(text.as_bytes()),
            Value::Array(items) => items.iter().for_each(|item| self.add_value(item)),
            Value::Object(members) => {
                for (key, member) in members {
                    self.add(key.as_bytes());
                    self.add_value(member);
                }
            }
            scalar => self.add(scalar.to_string().as_bytes()),
        }
    }

    fn end_block(&mut self) {
        if self.filled > 0 {
            self.hashes.push(self.hasher.finish());
            self.filled = 0;
        }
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
