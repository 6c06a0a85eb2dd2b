//! Loads what rank 0 holds: its share of the model, the tokenizer, and any tower and draft model.

use exo_models::{ModelInfo, Tower};
use exo_text::TextModel;

use crate::error::Result;
use crate::executor::{self, DraftModel, Drafter, Executor, ImageEncoder, LoadSpec};
use crate::protocol::Capacity;

pub(crate) struct LeaderWeights {
    pub(super) executor: Executor,
    pub(super) text: TextModel,
    pub(super) image_encoder: Option<ImageEncoder>,
    pub(super) drafter: Option<Drafter>,
    /// What all of those leave for caches.
    pub(super) capacity: Capacity,
}

impl LeaderWeights {
    pub(super) fn load(spec: &LoadSpec<'_>) -> Result<Self> {
        let (model, mut text) = spec.model_and_tokenizer(|folder| Ok(TextModel::load(folder)?))?;
        let tower_dir = spec.settings.tower_dir.as_deref();
        let tower = match Tower::load(spec.folder, tower_dir, spec.backend, model.info()) {
            // Many conversions leave the tower out, and are of use for text all the same.
            Err(error) if error.is_permanent() => {
                text.lose_tower(&error.to_string());
                None
            }
            loaded => loaded?,
        };
        let tower_bytes = tower.as_ref().map_or(0, |tower| tower.weight_bytes);
        let budget = spec.settings.memory_budget;
        let mut capacity = executor::capacity(model.info(), tower_bytes, spec.backend, budget);
        let drafter = load_drafter(spec, model.info(), &mut capacity)?;
        let image_encoder = tower.map(|tower| ImageEncoder::new(tower, &mut capacity));
        let executor = Executor::new(model, spec.backend);
        Ok(Self { executor, text, image_encoder, drafter, capacity })
    }
}

fn load_drafter(
    spec: &LoadSpec<'_>,
    target: &ModelInfo,
    capacity: &mut Capacity,
) -> Result<Option<Drafter>> {
    match spec.draft_model {
        DraftModel::None => Ok(None),
        DraftModel::Required(folder) => {
            Drafter::load(folder, spec.backend, target, capacity).map(Some)
        }
        DraftModel::IfItSuits(folder) => {
            match Drafter::load(folder, spec.backend, target, capacity) {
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
