//! One subfolder's tensors.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use crate::header::{Dtype, HeaderEntry};
use crate::keys::Result;
use crate::refusals::FOREIGN_FORMATS;
use crate::tensors::Checkpoint;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Component {
    Transformer,
    TextEncoder,
    /// FLUX.1's T5.
    TextEncoder2,
    Vae,
}

impl Component {
    pub const ALL: [Self; 4] =
        [Self::Transformer, Self::TextEncoder, Self::TextEncoder2, Self::Vae];

    pub const fn folder(self) -> &'static str {
        match self {
            Self::Transformer => "transformer",
            Self::TextEncoder => "text_encoder",
            Self::TextEncoder2 => "text_encoder_2",
            Self::Vae => "vae",
        }
    }
}

/// Who wrote a component. Under diffusers' names, only the axes of convolutions still differ.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Layout {
    /// Kernels are `[out, in, (time,) y, x]`.
    Diffusers,
    /// Kernels are `[out, (time,) y, x, in]`, as MLX takes them.
    Mflux,
}

#[derive(Clone, Debug)]
pub(super) struct Stored {
    pub(super) layout: Layout,
    /// Whether the names of tensors in absent files are known.
    pub(super) is_indexed: bool,
    pub(super) tensors: BTreeMap<String, StoredTensor>,
    /// From the pipeline's folder, whether or not they are here.
    pub(super) files: BTreeSet<String>,
    /// Whether they all are.
    pub(super) is_whole: bool,
}

#[derive(Clone, Debug)]
pub(super) struct StoredTensor {
    /// From the pipeline's folder.
    pub(super) file: String,
    /// Unset if that is absent.
    pub(super) entry: Option<HeaderEntry>,
}

impl StoredTensor {
    pub(super) fn bytes(&self) -> u64 {
        self.entry.as_ref().map_or(0, |entry| entry.bytes.end - entry.bytes.start)
    }
}

impl Stored {
    pub(super) fn has_under(&self, prefix: &str) -> bool {
        self.tensors.keys().any(|name| name.starts_with(prefix))
    }

    pub(super) fn rename(&mut self, published: impl Fn(&str) -> String) -> Result<()> {
        for (name, mut tensor) in std::mem::take(&mut self.tensors) {
            let name = published(&name);
            // diffusers gives these axes of length 1, and mflux none.
            if let Some(entry) = tensor.entry.as_mut().filter(|_| name.ends_with(".gamma")) {
                entry.shape.retain(|&size| size != 1);
            }
            if self.tensors.insert(name.clone(), tensor).is_some() {
                return Err(format!("it has tensor {name:.200} under two names"));
            }
        }
        Ok(())
    }

    pub(super) fn check_formats(&self) -> Result<()> {
        for (name, tensor) in &self.tensors {
            if name.to_ascii_lowercase().contains("lora_") {
                return Err(format!(
                    "tensor {name:.200} is of a LoRA adapter; merge that into the weights first"
                ));
            }
            if let Some(format) = self.foreign_format(name, tensor) {
                return Err(format!(
                    "its weights' format, {format}, is not supported (see tensor {name:.200}); \
                     use an unquantised copy of the model, or one that mflux saved"
                ));
            }
        }
        Ok(())
    }

    fn foreign_format(&self, name: &str, tensor: &StoredTensor) -> Option<String> {
        if let Some((_, format)) = FOREIGN_FORMATS.iter().find(|(end, _)| name.ends_with(end)) {
            return Some((*format).to_owned());
        }
        let scales = format!("{}.scales", name.strip_suffix(".weight")?);
        match tensor.entry.as_ref()?.dtype {
            Dtype::F32 | Dtype::F16 | Dtype::BF16 => None,
            Dtype::F8E4M3 | Dtype::F8E5M2 => Some("FP8".to_owned()),
            _ if self.tensors.contains_key(&scales) => None,
            other => Some(format!("{other} without MLX's scales")),
        }
    }

    pub(super) fn checkpoint(&self, dir: &Path, component: Component) -> Checkpoint {
        let tensors = self.tensors.iter();
        let tensors =
            tensors.map(|(name, it)| (name.clone(), dir.join(&it.file), it.entry.clone()));
        Checkpoint::of_entries(&dir.join(component.folder()), tensors)
    }
}
