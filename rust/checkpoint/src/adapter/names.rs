//! One name for a module, whichever library saved it. An adapter's names follow its trainer's
//! classes, and the base's those of its publisher or its converter.

/// What stands before the language model's own modules.
const OUTER: [&str; 5] = ["base_model", "model", "language_model", "text_model", "backbone"];
/// Levels that only one library has.
const INNER: [&str; 3] = ["base_layer", "modules_to_save", "switch_glu"];

pub(super) const HEAD: &str = "lm_head";
pub(super) const EXPERTS: &str = "experts";

/// Such as `layers.3.mlp.experts.0.up_proj`.
pub fn module_key(name: &str) -> String {
    let parts = name.split('.').skip_while(|part| OUTER.contains(part));
    let parts = parts.filter(|part| !INNER.contains(part)).map(|part| match part {
        "block_sparse_moe" => "mlp",
        "switch_mlp" => EXPERTS,
        "w1" => "gate_proj",
        "w3" | "fc1" => "up_proj",
        "w2" | "fc2" => "down_proj",
        other => other,
    });
    parts.collect::<Vec<_>>().join(".")
}

/// The module of a tensor, and the tensor's name in it.
pub(super) fn split_last(name: &str) -> (&str, &str) {
    name.rsplit_once('.').unwrap_or(("", name))
}

/// Whether a module is a table with a row for each token.
pub(super) fn is_table(key: &str) -> bool {
    let (_, name) = split_last(key);
    name.starts_with("embed_tokens") || matches!(name, "embed" | "embeddings")
}

pub(super) fn is_of_experts(key: &str) -> bool {
    key.split('.').any(|part| part == EXPERTS)
}
