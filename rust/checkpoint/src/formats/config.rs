//! What `quantization_config` says that the tensors cannot.

use serde_json::Value;

use super::size::MIN_GROUP;

/// How integer codes lie in `qweight`, and their zero points in `qzeros`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Packing {
    /// AWQ's GEMM: a word has eight outputs of one input.
    Awq,
    /// A word has several inputs of one output. Zero points are stored less one.
    GptqV1,
    GptqV2,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct QuantConfig {
    /// The `[rows, columns]` that may share one FP8 scale. Shapes alone are ambiguous, since the
    /// last block of an axis may be partial.
    pub blocks: Vec<[usize; 2]>,
    /// Whether FP8 scales are said to be powers of two.
    pub has_power_scales: bool,
    /// Whether FP8 blocks may run on from `k_proj` into `v_proj`, as MiMo's do.
    pub joins_kv_blocks: bool,
    /// Of AWQ or GPTQ. Unset if a row is one group.
    pub group_size: Option<usize>,
    /// The error names a form that does not load.
    pub packing: Result<Packing, &'static str>,
}

const USUAL_BLOCK: [usize; 2] = [128, 128];

/// That of a config with no `quantization_config`.
impl Default for QuantConfig {
    fn default() -> Self {
        Self::parse(&Value::Null)
    }
}

impl QuantConfig {
    pub(crate) fn parse(config: &Value) -> Self {
        let keys = &config["quantization_config"];
        let schemes = keys["config_groups"].as_object().into_iter().flatten();
        let schemes = schemes.map(|(_, scheme)| &scheme["weights"]);
        let declared = schemes.clone().map(|weights| &weights["block_structure"]);
        let mut blocks: Vec<_> = [&keys["weight_block_size"]]
            .into_iter()
            .chain(declared)
            .filter_map(|block| Some([size(&block[0])?, size(&block[1])?]))
            .collect();
        if blocks.is_empty() {
            blocks.push(USUAL_BLOCK);
        }
        blocks.extend(schemes.filter_map(|weights| Some([1, size(&weights["group_size"])?])));
        let group_size = size(&keys["group_size"]);
        Self {
            blocks,
            has_power_scales: keys["scale_fmt"] == "ue8m0",
            joins_kv_blocks: config["model_type"] == "mimo_v2_flash",
            group_size,
            packing: packing(keys, group_size),
        }
    }

    /// The size of AWQ's or GPTQ's groups, in a row of `inputs` that has `count` of them. A layer
    /// may have another than the config's.
    pub fn group_of(&self, inputs: usize, count: usize) -> Option<usize> {
        let declared = self.group_size.filter(|&size| inputs.div_ceil(size) == count);
        let even = || inputs.checked_div(count).filter(|size| size * count == inputs);
        declared.or_else(even)
    }
}

fn size(value: &Value) -> Option<usize> {
    value.as_u64()?.try_into().ok().filter(|size| *size > 0)
}

fn packing(keys: &Value, group_size: Option<usize>) -> Result<Packing, &'static str> {
    let layout = ["checkpoint_format", "format", "packing_format", "version"]
        .iter()
        .find_map(|key| keys[key].as_str().filter(|word| !word.contains('.')))
        .map(str::to_ascii_lowercase);
    let method = keys["quant_method"].as_str().map(str::to_ascii_lowercase);
    let packing = match (method.as_deref(), layout.as_deref()) {
        (Some("awq"), None | Some("gemm")) => Packing::Awq,
        (Some("awq"), _) => return Err("AWQ in another packing than GEMM"),
        (Some("gptq"), None | Some("gptq")) if keys["is_marlin_format"] != true => Packing::GptqV1,
        (Some("gptq"), Some("gptq_v2")) => Packing::GptqV2,
        (Some("gptq"), _) => return Err("GPTQ packed for one kernel, such as Marlin"),
        (Some("auto-round"), Some("auto_round:auto_awq")) => Packing::Awq,
        (Some("auto-round"), Some("auto_round:auto_gptq")) => Packing::GptqV1,
        _ => return Err("packed integers that config.json calls neither AWQ nor GPTQ"),
    };
    if group_size.is_some_and(|size| !size.is_multiple_of(MIN_GROUP)) {
        return Err("AWQ or GPTQ whose group_size is no multiple of 32");
    }
    // Static groups, or one group for a row, leave the columns in order.
    if keys["desc_act"] == true && keys["static_groups"] != true && group_size.is_some() {
        return Err("GPTQ with act-order (desc_act)");
    }
    Ok(packing)
}
