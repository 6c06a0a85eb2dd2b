//! LoRA adapters that lie among a model's own files. Without its adapter, a model answers as its
//! base does, and with one that is merged already it answers wrongly too.

use crate::keys::Result;

/// Parts of tensors' names, in any case.
const TENSORS: [&str; 4] = ["lora_a", "lora_b", "lora_embedding_a", "lora_embedding_b"];
const MERGE: &str = "merge it into the weights with `mlx_lm.fuse` or PEFT's `merge_and_unload`";

/// The refusal of weights with an adapter beside them, which for this `reason` are not known to
/// hold it already.
pub fn unmerged(reason: &str) -> String {
    format!(
        "it has both weights and an adapter that is not seen to be merged into them: {reason}. To \
         apply the adapter, give it a folder of its own, or {MERGE}. If the weights are merged \
         already, use a copy of the model without that file"
    )
}

/// For a model that was saved with its adapter attached.
pub(super) fn check_tensor(name: &str) -> Result<()> {
    if name.split('.').any(|part| TENSORS.iter().any(|lora| part.eq_ignore_ascii_case(lora))) {
        return Err(format!(
            "tensor {name:.200} is of a LoRA adapter, which is applied only from a file of its \
             own; save it apart, or {MERGE}"
        ));
    }
    Ok(())
}
