//! LoRA adapters, which are not applied. Without its adapter, a model answers as its base does.

use crate::keys::Result;

/// As PEFT and mlx-lm name them. An `adapter_config.json` alone is what merging leaves behind.
const FILES: [&str; 4] =
    ["adapter_model.safetensors", "adapter_model.bin", "adapters.safetensors", "adapters.npz"];
/// Parts of tensors' names, in any case.
const TENSORS: [&str; 4] = ["lora_a", "lora_b", "lora_embedding_a", "lora_embedding_b"];
const MERGE: &str = "merge it into the weights with `mlx_lm.fuse` or PEFT's `merge_and_unload`";

pub fn is_adapter_file(name: &str) -> bool {
    FILES.contains(&name)
}

/// `files` are the names in a model's folder or repository.
pub fn check_no_adapter<'a>(files: impl IntoIterator<Item = &'a str>) -> Result<()> {
    match files.into_iter().find(|name| is_adapter_file(name)) {
        None => Ok(()),
        Some(file) => Err(format!(
            "it has a LoRA adapter, {file}, and adapters are not supported; {MERGE}. If the \
             weights beside it are merged already, use a copy of the model without that file"
        )),
    }
}

/// For a model that was saved with its adapter attached.
pub(super) fn check_tensor(name: &str) -> Result<()> {
    if name.split('.').any(|part| TENSORS.iter().any(|lora| part.eq_ignore_ascii_case(lora))) {
        return Err(format!(
            "tensor {name:.200} is of a LoRA adapter, and adapters are not supported; {MERGE}"
        ));
    }
    Ok(())
}
