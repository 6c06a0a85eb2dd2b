//! A GGUF file's tensors under the names, shapes and types of a conversion for MLX.

use std::collections::BTreeSet;

use exo_gguf::{GROUP, Half, HeadOrder, Part, Table, Tensor, TensorType};

use super::architectures::{Architecture, Names};
use super::metadata::Section;
use crate::header::{Dtype, HeaderEntry};
use crate::keys::Result;

const ENDS: Names =
    &[("token_embd", "model.embed_tokens"), ("output_norm", "model.norm"), ("output", "lm_head")];

/// What follows a layer's number.
const IN_LAYER: Names = &[
    ("attn_norm", "input_layernorm"),
    ("attn_q", "self_attn.q_proj"),
    ("attn_k", "self_attn.k_proj"),
    ("attn_v", "self_attn.v_proj"),
    ("attn_output", "self_attn.o_proj"),
    ("attn_q_norm", "self_attn.q_norm"),
    ("attn_k_norm", "self_attn.k_norm"),
    ("attn_q_a", "self_attn.q_a_proj"),
    ("attn_q_a_norm", "self_attn.q_a_layernorm"),
    ("attn_q_b", "self_attn.q_b_proj"),
    ("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa"),
    ("attn_kv_a_norm", "self_attn.kv_a_layernorm"),
    ("attn_kv_b", "self_attn.kv_b_proj"),
    ("attn_k_b", "self_attn.embed_q"),
    ("attn_v_b", "self_attn.unembed_out"),
    ("ffn_norm", "post_attention_layernorm"),
    ("post_attention_norm", "post_attention_layernorm"),
    ("ffn_gate", "mlp.gate_proj"),
    ("ffn_up", "mlp.up_proj"),
    ("ffn_down", "mlp.down_proj"),
    ("ffn_gate_inp", "mlp.gate"),
    ("exp_probs_b.bias", "mlp.gate.e_score_correction_bias"),
    ("ffn_gate_exps", "mlp.switch_mlp.gate_proj"),
    ("ffn_up_exps", "mlp.switch_mlp.up_proj"),
    ("ffn_down_exps", "mlp.switch_mlp.down_proj"),
    ("ffn_gate_shexp", "mlp.shared_experts.gate_proj"),
    ("ffn_up_shexp", "mlp.shared_experts.up_proj"),
    ("ffn_down_shexp", "mlp.shared_experts.down_proj"),
];

/// The number of a tensor's layer, and the rest of its name.
pub(super) fn in_layer(name: &str) -> Option<(usize, &str)> {
    let (number, rest) = name.strip_prefix("blk.")?.split_once('.')?;
    Some((number.parse().ok()?, rest))
}

pub(super) fn layers_with(tensors: &[(usize, Tensor)], role: &str) -> BTreeSet<usize> {
    let in_layers = tensors.iter().filter_map(|(_, tensor)| in_layer(&tensor.name));
    in_layers.filter(|(_, own)| *own == role).map(|(layer, _)| layer).collect()
}

fn is_outside_layers(name: &str) -> bool {
    ["token_", "position_", "per_layer_", "dense_"].iter().any(|start| name.starts_with(start))
}

pub(super) struct Translator<'a> {
    keys: Section<'a>,
    architecture: &'a Architecture,
    /// MLX's operations widen a product of two types, so all matrices get this one. Unset for a
    /// model in float32.
    half: Option<Half>,
    /// The layers whose experts have one tensor for their gate and up projections.
    fused_experts: BTreeSet<usize>,
}

impl<'a> Translator<'a> {
    pub(super) fn new(
        keys: Section<'a>,
        architecture: &'a Architecture,
        tensors: &[(usize, Tensor)],
    ) -> Self {
        let kinds = tensors.iter().map(|(_, tensor)| tensor.kind);
        let mut narrow = kinds.filter(|kind| *kind != TensorType::F32);
        let half = match narrow.clone().next() {
            None => None,
            Some(_) if narrow.all(|kind| kind == TensorType::BF16) => Some(Half::Bf16),
            Some(_) => Some(architecture.half),
        };
        Self {
            keys,
            architecture,
            half,
            fused_experts: layers_with(tensors, "ffn_gate_up_exps.weight"),
        }
    }

    /// Each entry's `bytes` count from the start of its table.
    pub(super) fn tables(&self, tensor: &Tensor) -> Result<Vec<(HeaderEntry, Table)>> {
        let name = self.name(&tensor.name);
        let name = name.ok_or_else(|| format!("tensor {} is not supported", tensor.name))?;
        let role = in_layer(&tensor.name).map_or("", |(_, role)| role);
        let order = self.head_order(role, tensor)?;
        let mut shape = tensor.shape.clone();
        let is_convolution = matches!(role, "ssm_conv1d.weight" | "shortconv.conv.weight");
        match role {
            _ if is_convolution => shape.push(1),
            "ssm_a" | "ssm_d" | "ssm_norm.weight" => shape = vec![shape.iter().product()],
            "ffn_gate_inp_shexp.weight" if shape.len() == 1 => shape.insert(0, 1),
            _ => {}
        }
        // `weights` of a row make one value.
        let table = |name: String, part, dtype, [values, weights]: [usize; 2]| {
            let table = Table { tensor: tensor.clone(), part, order };
            let mut shape = shape.clone();
            let columns = shape.last_mut().expect("a tensor has an axis");
            *columns = *columns / weights * values;
            (HeaderEntry { name, dtype, shape, bytes: 0..table.size() as u64 }, table)
        };
        let matrix = name.strip_suffix(".weight").filter(|_| shape.len() > 1);
        let Some(bits) = tensor.kind.bits() else {
            let stored = match tensor.kind {
                TensorType::F32 => Dtype::F32,
                TensorType::F16 => Dtype::F16,
                _ => Dtype::BF16,
            };
            // A router decides near ties, and a convolution is computed in float32.
            let keeps_type = role == "ffn_gate_inp.weight" || is_convolution;
            let restored = match role {
                "ssm_a" => Some(Part::LogOfNegated),
                _ if self.architecture.adds_one && name.ends_with("norm.weight") => {
                    Some(Part::LessOne)
                }
                _ => None,
            };
            let (part, dtype) = match self.half.filter(|_| matrix.is_some() && !keeps_type) {
                Some(half) if dtype_of(half) != stored => (Part::Cast(half), dtype_of(half)),
                _ if restored.is_none() || stored == Dtype::F32 => {
                    (restored.unwrap_or(Part::Stored), stored)
                }
                _ => return Err(format!("tensor {} must be F32", tensor.name)),
            };
            return Ok(vec![table(name, part, dtype, [1, 1])]);
        };
        let (Some(matrix), Some(half)) = (matrix.filter(|_| !is_convolution), self.half) else {
            return Err(format!("tensor {} cannot be quantised", tensor.name));
        };
        let of_groups =
            |end, part, dtype| table(format!("{matrix}.{end}"), part, dtype, [1, GROUP]);
        let mut tables = vec![table(name.clone(), Part::Codes, Dtype::U32, [bits, GROUP])];
        if tensor.kind == TensorType::MXFP4 {
            tables.push(of_groups("scales", Part::Exponents, Dtype::U8));
        } else {
            tables.push(of_groups("scales", Part::Scales(half), dtype_of(half)));
            tables.push(of_groups("biases", Part::Biases(half), dtype_of(half)));
        }
        Ok(tables)
    }

    fn name(&self, given: &str) -> Option<String> {
        if !in_layer(given).is_some_and(|(layer, _)| self.fused_experts.contains(&layer)) {
            return self.listed_name(given);
        }
        // As transformers names such experts.
        let name = match given.split_once("ffn_gate_up_exps") {
            Some((layer, end)) => self
                .listed_name(&format!("{layer}ffn_up_exps{end}"))?
                .replace("up_proj", "gate_up_proj"),
            None => self.listed_name(given)?,
        };
        Some(name.replace("switch_mlp", "experts"))
    }

    fn listed_name(&self, given: &str) -> Option<String> {
        let (prefix, role, usual) = match in_layer(given) {
            Some((layer, role)) => {
                (format!("{}.{layer}.", self.architecture.layers), role, IN_LAYER)
            }
            None => (String::new(), given, ENDS),
        };
        let own = self.architecture.names.iter();
        let own = own.filter(|(known, _)| is_outside_layers(known) == prefix.is_empty());
        own.chain(usual).find_map(|(known, name)| {
            let end =
                role.strip_prefix(known).filter(|end| ["", ".weight", ".bias"].contains(end))?;
            Some(format!("{prefix}{name}{end}"))
        })
    }

    /// The converter lists the first value head of every key head, then the second, and so on.
    fn head_order(&self, role: &str, tensor: &Tensor) -> Result<Option<HeadOrder>> {
        if !self.architecture.reorders_heads {
            return Ok(None);
        }
        let keys = self.keys;
        let groups = keys.size("ssm.group_count")?;
        let heads = keys.size("ssm.time_step_rank")?;
        let head_dim = keys.size("ssm.inner_size")? / heads;
        let row: usize = tensor.shape[1..].iter().product();
        let queries_and_keys = 2 * groups * keys.size("ssm.state_size")?;
        let (before, head) = match role {
            "attn_qkv.weight" | "ssm_conv1d.weight" => {
                (queries_and_keys.saturating_mul(row), head_dim.saturating_mul(row))
            }
            "attn_gate.weight" => (0, head_dim.saturating_mul(row)),
            "ssm_alpha.weight" | "ssm_beta.weight" | "ssm_a" | "ssm_dt.bias" => (0, row),
            "ssm_out.weight" => (0, head_dim),
            _ => return Ok(None),
        };
        let order = HeadOrder { before, head, groups, members: heads / groups };
        if !order.fits(tensor) {
            return Err(format!("tensor {} does not divide into {heads} heads", tensor.name));
        }
        Ok(Some(order))
    }
}

fn dtype_of(half: Half) -> Dtype {
    match half {
        Half::F16 => Dtype::F16,
        Half::Bf16 => Dtype::BF16,
    }
}
