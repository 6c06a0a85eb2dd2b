//! Which of a folder's files are an adapter.

use std::path::Path;

use crate::keys::Result;
use crate::missing::names_in;
use crate::weight_files::WeightFiles;

/// This file alone is what merging leaves behind, and no adapter.
pub const ADAPTER_CONFIG: &str = "adapter_config.json";
/// As PEFT and mlx-lm name them.
pub(super) const READABLE: [&str; 2] = ["adapter_model.safetensors", "adapters.safetensors"];
/// A pickle, which can run code, and what mlx-lm's first examples wrote.
const UNREADABLE: [&str; 2] = ["adapter_model.bin", "adapters.npz"];

pub fn is_adapter_file(name: &str) -> bool {
    READABLE.contains(&name) || UNREADABLE.contains(&name)
}

/// The adapter's weights among the names in a folder or repository, if it has an adapter.
pub fn adapter_file<'a>(names: impl IntoIterator<Item = &'a str>) -> Result<Option<&'static str>> {
    let names: Vec<&str> = names.into_iter().collect();
    let present = |known: [&'static str; 2]| known.into_iter().filter(|it| names.contains(it));
    match (&present(READABLE).collect::<Vec<_>>()[..], present(UNREADABLE).next()) {
        ([], None) => Ok(None),
        ([], Some(file)) => Err(format!(
            "its LoRA adapter, {file}, is not in safetensors; load it with the library that \
             trained it, and save it again"
        )),
        ([file], _) if names.contains(&ADAPTER_CONFIG) => Ok(Some(file)),
        ([file], _) => Err(format!("its LoRA adapter, {file}, has no {ADAPTER_CONFIG}")),
        _ => Err(format!("it has two LoRA adapters, {}", READABLE.join(" and "))),
    }
}

/// As [`adapter_file`], for a folder.
pub fn adapter_file_in(dir: &Path) -> Result<Option<&'static str>> {
    adapter_file(names_in(dir).iter().map(String::as_str))
}

/// Whether it has an adapter, usable or not, and no model's weights.
pub fn is_adapter_folder(dir: &Path) -> bool {
    READABLE.iter().chain(&UNREADABLE).any(|name| dir.join(name).exists())
        && WeightFiles::in_folder(dir).is_ok_and(|weights| weights.files.is_empty())
}
