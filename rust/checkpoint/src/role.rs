//! What part of a model a tensor is, going by its name.

const LAYER_LISTS: [&str; 4] = ["layers", "layer", "h", "blocks"];
const VISION_TOWERS: [&str; 4] = ["vision", "visual", "projector", "connector"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Embedding,
    /// Such as 7 for `model.layers.7.mlp.up_proj.weight`.
    Layer(usize),
    FinalNorm,
    Head,
    /// Of the vision tower, or of what joins it to the language model.
    Vision,
    /// Of a multi-token prediction head, unless that is stored as a layer past the last.
    DraftHead,
    /// Of an audio model beside the language model, which is never loaded.
    OtherTower,
    Unknown,
}

impl Role {
    pub fn of(tensor: &str) -> Self {
        let mut parts = tensor.split('.');
        while let Some(part) = parts.next() {
            return match part {
                _ if VISION_TOWERS.iter().any(|tower| part.contains(tower)) => Self::Vision,
                _ if part.contains("mtp") => Self::DraftHead,
                _ if part.contains("audio") => Self::OtherTower,
                _ if LAYER_LISTS.contains(&part) => parts
                    .next()
                    .and_then(|number| number.parse().ok())
                    .map_or(Self::Unknown, Self::Layer),
                "embed" | "embed_tokens" | "embeddings" | "wte" | "tok_embeddings" => {
                    Self::Embedding
                }
                "norm" | "norm_f" | "ln_f" | "embedding_norm" => Self::FinalNorm,
                _ if part.starts_with("output_attn_res") => Self::FinalNorm,
                "head" | "lm_head" => Self::Head,
                _ => continue,
            };
        }
        Self::Unknown
    }
}

/// Whether a layer's tensor belongs to its routed experts, of which a token reads only some.
pub fn is_routed_expert(tensor: &str) -> bool {
    let stacks = ["block_sparse_moe.input_linear.", "block_sparse_moe.output_linear."];
    tensor.split('.').any(|part| matches!(part, "experts" | "switch_mlp" | "moe"))
        || stacks.iter().any(|stack| tensor.contains(stack))
}

/// Whether a layer's tensor is never loaded, since each step reads a few of its rows from the file.
pub fn is_left_on_disk(tensor: &str) -> bool {
    tensor.contains(".engram.embed.")
}
