//! LoRA adapters as models. An adapter's folder has only its own files; its base is a model like
//! any other, whose one copy all its adapters share.

use std::path::{Path, PathBuf};

use exo_checkpoint::{ADAPTER_CONFIG, AdapterConfig, is_adapter_folder, read_json};
use exo_types::ModelId;

use crate::vetting::refusal;
use crate::{Hub, Result};

/// Unsloth trains on a copy for bitsandbytes, and publishes the original under the shorter name.
const UNSLOTH_SUFFIXES: [&str; 2] = ["-unsloth-bnb-4bit", "-bnb-4bit"];
pub(crate) const STACKED: &str = "an adapter cannot be the base of another";

/// The id of the base that an adapter's config names.
pub(crate) fn named_base(config: &AdapterConfig) -> Result<ModelId, String> {
    let remedy = format!("write its id, OWNER/NAME, in {ADAPTER_CONFIG}");
    let name = config.base.as_deref().ok_or(format!("it names no base; {remedy}"))?;
    let unknown = || format!("its base, {name:.200}, is a path and no model's id; {remedy}");
    let base = ModelId::new(name).ok().or_else(|| id_in_path(name)).ok_or_else(unknown)?;
    let original = UNSLOTH_SUFFIXES.iter().find_map(|end| base.as_str().strip_suffix(end));
    let id = match (original, config.base_revision.as_deref()) {
        (Some(original), _) if original.starts_with("unsloth/") => original.to_owned(),
        (_, Some(revision)) if revision != "main" && base.as_str() == base.repo() => {
            format!("{base}@{revision}")
        }
        _ => return Ok(base),
    };
    ModelId::new(&id).map_err(|error| format!("its base: {error}"))
}

/// For a snapshot in the Hub's cache, or a folder that is named as exo names them.
fn id_in_path(path: &str) -> Option<ModelId> {
    let folder = match path.trim_end_matches('/').rsplit('/').collect::<Vec<_>>()[..] {
        [_, "snapshots", repository, ..] => repository.strip_prefix("models--")?,
        [last, ..] if last.contains("--") => last,
        _ => return None,
    };
    ModelId::from_folder_name(folder).ok()
}

impl Hub {
    /// The model's folder, if it is an adapter and its weights are here. Blocks.
    pub(crate) fn adapter_folder(&self, model: &ModelId) -> Option<PathBuf> {
        self.folders().with_all_weights(model).filter(|dir| is_adapter_folder(dir))
    }

    /// The user's card may name another than the config does, such as a quantised copy. Blocks.
    pub(crate) fn base_of(&self, model: &ModelId, config: &AdapterConfig) -> Result<ModelId> {
        let card = self.custom_card_files().cards.into_iter().find(|it| it.model_id == *model);
        let named = || named_base(config).map_err(|reason| refusal(model, &reason));
        card.and_then(|card| card.adapter_base).map_or_else(named, Ok)
    }

    /// As [`Self::base_of`], for the adapter in `dir`.
    pub(crate) fn base_in(&self, model: &ModelId, dir: &Path) -> Result<ModelId> {
        let config = AdapterConfig::parse(&read_json(dir.join(ADAPTER_CONFIG))?);
        let config = config.map_err(|it| refusal(model, &format!("{ADAPTER_CONFIG}: {it}")))?;
        self.base_of(model, &config)
    }

    /// What keeps the base of the adapter in `dir` from loading here. Blocks.
    pub(crate) fn fault_of_base(&self, model: &ModelId, dir: &Path) -> Option<String> {
        let base = match self.base_in(model, dir) {
            Ok(base) => base,
            Err(error) => return Some(error.to_string()),
        };
        let fault = match self.folders().find(&base) {
            Some(folder) if is_adapter_folder(&folder.dir) => STACKED.to_owned(),
            Some(_) => self.own_fault(&base)?,
            None => "that is not on this machine".to_owned(),
        };
        Some(format!("it is an adapter for {base}, and {fault}"))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn base(name: &str, revision: Option<&str>) -> Result<String, String> {
        let config =
            json!({"peft_type": "LORA", "base_model_name_or_path": name, "revision": revision});
        named_base(&AdapterConfig::parse(&config).unwrap()).map(|id| id.to_string())
    }

    #[test]
    fn a_base_is_found_under_the_names_that_trainers_write() {
        for (name, revision, expected) in [
            ("Qwen/Qwen3-8B", None, "Qwen/Qwen3-8B"),
            ("Qwen/Qwen3-8B", Some("main"), "Qwen/Qwen3-8B"),
            ("Qwen/Qwen3-8B", Some("v2"), "Qwen/Qwen3-8B@v2"),
            ("unsloth/qwen3-8b-unsloth-bnb-4bit", None, "unsloth/qwen3-8b"),
            ("unsloth/llama-3-8b-bnb-4bit", Some("unsloth"), "unsloth/llama-3-8b"),
            ("acme/llama-bnb-4bit", None, "acme/llama-bnb-4bit"),
            ("/data/.cache/hub/models--Qwen--Qwen3-8B/snapshots/0abc/", None, "Qwen/Qwen3-8B"),
            ("/home/me/.exo/models/Qwen--Qwen3-8B", None, "Qwen/Qwen3-8B"),
        ] {
            assert_eq!(base(name, revision).as_deref(), Ok(expected));
        }
        for name in ["/data/Qwen3-8B", "./mlx_model", "../../etc", ""] {
            assert!(base(name, None).unwrap_err().contains("write its id"), "{name}");
        }
    }
}
