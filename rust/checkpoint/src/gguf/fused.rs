//! Projections of one input that the converter has joined, for llama.cpp to multiply at once.

use exo_gguf::Tensor;

use super::config::head_dim;
use super::metadata::Section;
use super::tables::in_layer;
use crate::keys::Result;

/// The tensors whose rows `tensor` has, one after another, or else it alone. `attn_qkv` is taken
/// apart only if `splits_qkv`, since some architectures have it as it is.
pub(super) fn parts(keys: Section, tensor: Tensor, splits_qkv: bool) -> Result<Vec<Tensor>> {
    let Some((layer, (role, end))) =
        in_layer(&tensor.name).and_then(|(layer, rest)| Some((layer, rest.split_once('.')?)))
    else {
        return Ok(vec![tensor]);
    };
    // The first part has the rows that the later ones leave.
    let (roles, later_rows): (&[&str], usize) = match role {
        "attn_qkv_gate" => (&["attn_qkv", "attn_gate"], keys.size("ssm.inner_size")?),
        "ssm_beta_alpha" => (&["ssm_beta", "ssm_alpha"], keys.size("ssm.time_step_rank")?),
        "attn_qkv" if splits_qkv => {
            let heads = keys.first_size("attention.head_count_kv")?;
            let heads = heads.map_or_else(|| keys.size("attention.head_count"), Ok)?;
            (&["attn_q", "attn_k", "attn_v"], heads.saturating_mul(head_dim(keys)?))
        }
        _ => return Ok(vec![tensor]),
    };
    let all_rows = tensor.shape[0];
    let first_rows = all_rows.saturating_sub(later_rows.saturating_mul(roles.len() - 1));
    if first_rows == 0 || tensor.shape.len() == 1 && tensor.kind.bits().is_some() {
        return Err(format!("tensor {} does not divide into {}", tensor.name, roles.join(", ")));
    }
    let row_bytes = (tensor.bytes.end - tensor.bytes.start) / all_rows as u64;
    let (mut parts, mut start) = (Vec::new(), tensor.bytes.start);
    for role in roles {
        let rows = if parts.is_empty() { first_rows } else { later_rows };
        let bytes = start..start + rows as u64 * row_bytes;
        start = bytes.end;
        let shape = [&[rows], &tensor.shape[1..]].concat();
        parts.push(Tensor {
            name: format!("blk.{layer}.{role}.{end}"),
            kind: tensor.kind,
            shape,
            bytes,
        });
    }
    Ok(parts)
}
