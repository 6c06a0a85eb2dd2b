//! An image model's card, from its files alone.

use std::sync::Arc;

use exo_types::{ModelCard, ModelId, ModelTask};

use super::component::Component;
use super::family::{Architecture, Guidance};
use super::pipeline::Pipeline;

impl Pipeline {
    /// With its profile. Files that are absent count for nothing.
    pub fn card(&self, model: ModelId) -> ModelCard {
        let (family, transformer) = (self.config.family, &self.config.transformer);
        let component = |component: Component| {
            let can_shard = component == Component::Transformer;
            exo_types::Component {
                component_name: component.folder().to_owned(),
                component_path: format!("{}/", component.folder()),
                storage_size: self.stored_bytes(component).into(),
                n_layers: can_shard.then(|| transformer.num_blocks()),
                can_shard,
                safetensors_index_filename: None,
            }
        };
        let capability = |task| match task {
            ModelTask::ImageToImage => "image_edit".to_owned(),
            _ => "image_gen".to_owned(),
        };
        let mut capabilities = Vec::from_iter(family.tasks().into_iter().map(capability));
        // With `uses_cfg`, this tells a client whether the model takes `guidance`.
        if matches!(family.guidance, Guidance::Embedded { .. }) {
            capabilities.push("embedded_guidance".to_owned());
        }
        let label = match family.architecture {
            Architecture::Flux1 | Architecture::Flux2 => "flux",
            Architecture::QwenImage => "qwen-image",
            Architecture::ZImage => "z-image",
        };
        let bytes = self.components().map(|it| self.stored_bytes(it)).fold(0, u64::saturating_add);
        let width = transformer.hidden_size.try_into().unwrap_or(u32::MAX);
        ModelCard {
            tasks: family.tasks(),
            capabilities,
            components: Some(self.components().map(component).collect()),
            family: label.to_owned(),
            base_model: family.name.to_owned(),
            uses_cfg: family.uses_cfg(),
            profile: Some(Arc::new(self.profile())),
            ..ModelCard::new(model, bytes, transformer.num_blocks(), width)
        }
    }
}
