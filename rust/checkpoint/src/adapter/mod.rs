//! LoRA adapters from PEFT and mlx-lm: their files, and what they change in a base.

mod config;
mod experts;
mod files;
mod fit;
mod modules;
mod names;
mod update;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;

use serde_json::Value;

pub use self::config::AdapterConfig;
pub use self::files::{
    ADAPTER_CONFIG, adapter_file, adapter_file_in, is_adapter_file, is_adapter_folder,
};
use self::fit::{Fit, is_weight_of};
use self::modules::Contents;
pub use self::names::module_key;
use self::names::{HEAD, split_last};
pub use self::update::{Factor, Update};
use crate::error::CheckpointError;
use crate::gguf::Gguf;
use crate::header::HeaderEntry;
use crate::json::read_json;
use crate::keys::Result;
use crate::missing::missing;
use crate::model::ModelConfig;
use crate::role::Role;
use crate::tensors::{Checkpoint, TensorInfo, read_header};

/// Why an embedding model or a reranker takes no adapter.
pub const ONLY_GENERATORS: &str = "adapters are supported only on models that generate text";
/// What a quantised matrix has beside or in place of `weight`, apart from names that start so.
const QUANTIZATION_PARTS: [&str; 6] = ["scales", "biases", "scale", "qweight", "qzeros", "g_idx"];

/// An adapter whose config and header have passed, whatever its base.
#[derive(Debug)]
pub struct Adapter {
    pub config: AdapterConfig,
    contents: Contents,
}

/// What an adapter changes in a [`Checkpoint`].
#[derive(Debug)]
pub struct Adaptation {
    /// By [`module_key`].
    pub updates: BTreeMap<String, Update>,
    /// The checkpoint's tensors that are now the adapter's.
    pub replaced: BTreeSet<String>,
    /// A tower is never adapted, so it must then not be used.
    pub changes_tower: bool,
    /// The base's config, with the adapter's vocabulary and head.
    pub config: ModelConfig,
    path: Arc<Path>,
}

impl Adaptation {
    /// Where one of the adapter's tensors is.
    pub fn locate(&self, tensor: &HeaderEntry) -> TensorInfo {
        TensorInfo::stored(&self.path, tensor.dtype, tensor.shape.clone(), tensor.bytes.clone())
    }
}

impl Adapter {
    /// From `adapter_config.json` and the header of the weights.
    pub fn new(config: &Value, tensors: Vec<HeaderEntry>) -> Result<Self> {
        let config =
            AdapterConfig::parse(config).map_err(|it| format!("{ADAPTER_CONFIG}: {it}"))?;
        Ok(Self { contents: Contents::new(&config, tensors)?, config })
    }

    pub fn open(dir: &Path) -> Result<Self, CheckpointError> {
        let tensors = read_header(&weights_in(dir)?)?;
        Self::new(&read_json(dir.join(ADAPTER_CONFIG))?, tensors)
            .map_err(CheckpointError::unsupported(dir))
    }

    /// Set if it brings an embedding or a head, which may have more tokens than the base's.
    pub fn vocab_size(&self) -> Option<usize> {
        let of = |role| self.contents.replacements.iter().find(|(key, _)| is_weight_of(role, key));
        let (_, table) = of(Role::Embedding).or_else(|| of(Role::Head))?;
        table.shape.first().copied()
    }

    /// The bytes of its tensors, by the part of the model that they belong to.
    pub fn sizes(&self) -> impl Iterator<Item = (Role, u64)> {
        let factors = self.contents.modules.iter().flat_map(|module| [&*module.a, &*module.b]);
        let tensors = factors.chain(self.contents.replacements.values());
        tensors.map(|tensor| (Role::of(&tensor.name), tensor.bytes.end - tensor.bytes.start))
    }

    /// Refuses a base that has no place for one of its tensors. `base` is all of its headers.
    pub fn check_base(&self, config: &ModelConfig, base: &[HeaderEntry]) -> Result<()> {
        let base = base.iter().map(|it| (it.name.as_str(), Some((it.dtype, &it.shape[..]))));
        Fit::new(self, config, base).map(drop)
    }
}

fn weights_in(dir: &Path) -> Result<Arc<Path>, CheckpointError> {
    let name = adapter_file_in(dir).map_err(CheckpointError::unsupported(dir))?;
    name.map(|name| dir.join(name).into()).ok_or_else(|| missing(&dir.join(files::READABLE[0])))
}

impl Checkpoint {
    /// This checkpoint with the adapter in `dir`, whose whole tensors take the place of its own.
    pub fn adapted(mut self, config: &ModelConfig, dir: &Path) -> Result<Self, CheckpointError> {
        let adapter = Adapter::open(dir)?;
        let stored = |name| self.tensor(name).ok().map(|it| (it.dtype, &it.shape[..]));
        let fit = Fit::new(&adapter, config, self.names().map(|name| (name, stored(name))));
        let mut fit = fit.map_err(CheckpointError::unsupported(dir))?;
        if Gguf::open(self.dir())?.is_some_and(|it| it.layout.config["rope_traditional"] == true) {
            fit.interleave(config).map_err(CheckpointError::unsupported(dir))?;
        }
        let Fit { updates, replacements, vocab_size, is_tied, head_source } = fit;
        let adaptation = Adaptation {
            updates,
            replaced: replacements.keys().cloned().collect(),
            changes_tower: adapter.contents.changes_tower,
            config: ModelConfig {
                vocab_size,
                tie_word_embeddings: Some(is_tied),
                ..config.clone()
            },
            path: weights_in(dir)?,
        };
        if let Some(embedding) = head_source {
            self.remove_matrix(HEAD);
            for name in self.matrix_tensors(&embedding) {
                // A pipeline's middle rank has neither.
                if let Ok(info) = self.tensor(&name).cloned() {
                    self.set(format!("{HEAD}.{}", split_last(&name).1), Some(info));
                }
            }
        }
        for (name, tensor) in replacements {
            if tensor.shape.len() > 1 {
                self.remove_matrix(split_last(&name).0);
            }
            self.set(name, Some(adaptation.locate(&tensor)));
        }
        self.adaptation = Some(Arc::new(adaptation));
        Ok(self)
    }

    pub fn adaptation(&self) -> Option<&Adaptation> {
        self.adaptation.as_deref()
    }

    fn matrix_tensors(&self, module: &str) -> Vec<String> {
        let is_of_matrix = |name: &&str| {
            let (parent, last) = split_last(name);
            parent == module && (last.starts_with("weight") || QUANTIZATION_PARTS.contains(&last))
        };
        self.names().filter(is_of_matrix).map(str::to_owned).collect()
    }

    fn remove_matrix(&mut self, module: &str) {
        for name in self.matrix_tensors(module) {
            self.set(name, None);
        }
    }
}
