//! Loads a rank's weights, and makes of them the loop that rank 0 runs.

use std::panic::resume_unwind;
use std::path::Path;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread;

use exo_models::{Backend, EmbeddingSettings, Model, ModelInfo, Shard, Tower};
use exo_text::{EmbeddingText, TextModel};
use exo_types::runner::EngineSettings;

use crate::Result;
use crate::drafter::Drafter;
use crate::embedder::Embedder;
use crate::intake::{Intake, Reader};
use crate::leader::{Input, Leader};
use crate::memory::Capacity;
use crate::ring::Ring;
use crate::runner::Pulse;
use crate::stage::Stage;

pub(crate) struct Loaded {
    pub(crate) stage: Stage,
    pub(crate) capacity: Capacity,
    pub(crate) drafter: Option<Drafter>,
    pub(crate) tower: Option<Tower>,
}

/// What rank 0 runs.
pub(crate) enum Loop {
    Generating(Box<Leader>),
    Embedding(Box<Embedder>),
}

/// If the rank `leads`, its tokenizer is loaded beside the weights, and then any vision tower.
pub(crate) fn load(
    folder: &Path,
    backend: &Backend,
    shard: Shard,
    settings: &EngineSettings,
    leads: bool,
    progress: impl FnMut(usize, usize),
) -> Result<(Loaded, Option<Reader>)> {
    let (model, reader) = thread::scope(|scope| {
        let reader = leads.then(|| scope.spawn(|| reader(folder)));
        let shard = Shard { compact_kv: settings.compact_kv, ..shard };
        let model = Model::load(folder, backend, shard, progress);
        (model, reader.map(|thread| thread.join().unwrap_or_else(|panic| resume_unwind(panic))))
    });
    let (model, mut reader) = (model?, reader.transpose()?);
    let mut tower = None;
    if let Some(Reader::Generating(text)) = &mut reader {
        match Tower::load(folder, settings.tower_dir.as_deref(), backend, model.info()) {
            // Many conversions leave the tower out, and are of use for text all the same.
            Err(error) if error.is_permanent() => {
                Arc::get_mut(text).expect("it is not shared yet").lose_tower(&error.to_string())
            }
            loaded => tower = loaded?,
        }
    }
    let weight_bytes = model.info().weight_bytes + tower.as_ref().map_or(0, |it| it.weight_bytes);
    let with_tower = ModelInfo { weight_bytes, ..model.info().clone() };
    let capacity = Capacity::new(&with_tower, backend, settings.memory_budget);
    Ok((Loaded { stage: Stage::new(model, backend), capacity, drafter: None, tower }, reader))
}

fn reader(folder: &Path) -> Result<Reader> {
    Ok(match Model::embedding_settings(folder)? {
        Some(EmbeddingSettings { lowercase, .. }) => {
            Reader::Embedding(Box::new(EmbeddingText::load(folder, lowercase)?))
        }
        None => Reader::Generating(Arc::new(TextModel::load(folder)?)),
    })
}

impl Loaded {
    /// Waits for the other ranks, if there are any.
    pub(crate) fn lead(
        self,
        reader: Reader,
        ring: Option<Ring>,
        settings: &EngineSettings,
        inbox: Receiver<Input>,
        pulse: Pulse,
    ) -> Result<(Loop, Intake)> {
        let info = self.stage.model.info().clone();
        let (context, main) = match info.embeds {
            Some(EmbeddingSettings { pooling, .. }) => {
                let embedder =
                    Embedder::new(self.stage.model, pooling, &self.capacity, inbox, pulse)?;
                (embedder.context, Loop::Embedding(Box::new(embedder)))
            }
            None => {
                let leader = Leader::new(self, ring, settings, inbox, pulse)?;
                (leader.context, Loop::Generating(Box::new(leader)))
            }
        };
        let (vocab_size, hidden_size) = (info.vocab_size, info.hidden_size);
        let EngineSettings { speculation, least_linked_tokens, .. } = *settings;
        Ok((
            main,
            Intake { reader, vocab_size, hidden_size, context, speculation, least_linked_tokens },
        ))
    }
}

impl Loop {
    pub(crate) fn warm_up(&mut self) -> Result<()> {
        match self {
            Self::Generating(leader) => leader.warm_up(),
            Self::Embedding(embedder) => embedder.warm_up(),
        }
    }

    pub(crate) fn serve(self) -> Result<()> {
        match self {
            Self::Generating(leader) => leader.serve(),
            Self::Embedding(embedder) => embedder.serve(),
        }
    }
}
