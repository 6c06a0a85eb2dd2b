//! Loads what rank 0 holds: its share of the model, the tokenizer, any tower, and what drafts.

use exo_models::{ModelInfo, Tower};
use exo_text::TextModel;

use crate::disk::RankFiles;
use crate::error::Result;
use crate::executor::{DraftModel, Drafter, Executor, LoadSpec, MemoryPlan};

pub(crate) struct LeaderWeights {
    pub(super) executor: Executor,
    pub(super) text: TextModel,
    pub(super) tower: Option<Tower>,
    pub(super) drafter: Option<Drafter>,
    pub(super) memory: MemoryPlan,
    pub(super) files: Option<RankFiles>,
}

impl LeaderWeights {
    pub(super) fn load(spec: &LoadSpec<'_>) -> Result<Self> {
        let files = RankFiles::before_load(spec);
        let adapter = spec.settings.adapter_dir.as_deref();
        let (model, mut text) =
            spec.model_and_tokenizer(|folder| Ok(TextModel::load_adapted(folder, adapter)?))?;
        let tower_dir = spec.settings.tower_dir.as_deref();
        let tower = if model.lacks_adapted_tower() {
            text.lose_tower("its adapter changes the vision tower, which is not supported");
            Ok(None)
        } else {
            Tower::load(spec.folder, tower_dir, spec.backend, model.info())
        };
        let tower = match tower {
            // Many conversions leave the tower out, and are of use for text all the same.
            Err(error) if error.is_permanent() => {
                text.lose_tower(&error.to_string());
                None
            }
            loaded => loaded?,
        };
        let tower_bytes = tower.as_ref().map(|tower| tower.weight_bytes);
        let mut memory = MemoryPlan::new(spec, model.info(), tower_bytes);
        let mut executor = Executor::new(model, spec.backend);
        executor.load_draft_head(spec, &mut memory);
        let drafter = load_drafter(spec, executor.info(), &mut memory)?;
        memory.reclaim()?;
        executor.set_padding(memory.allocate().padding_tokens);
        Ok(Self { executor, text, tower, drafter, memory, files })
    }
}

fn load_drafter(
    spec: &LoadSpec<'_>,
    target: &ModelInfo,
    memory: &mut MemoryPlan,
) -> Result<Option<Drafter>> {
    match spec.draft_model {
        DraftModel::None => Ok(None),
        DraftModel::Required(folder) => {
            Drafter::load(folder, spec.backend, target, memory).map(Some)
        }
        DraftModel::IfItSuits(folder) => {
            memory.commit(spec);
            match Drafter::load(folder, spec.backend, target, memory) {
                Ok(drafter) => {
                    tracing::info!("drafts come from {}", folder.display());
                    Ok(Some(drafter))
                }
                Err(error) => {
                    tracing::warn!("no draft model: {error}");
                    Ok(None)
                }
            }
        }
    }
}
