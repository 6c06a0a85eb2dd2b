//! Quantisations that cannot be read. Only tensors tell: a dequantised copy may keep the
//! original's `quantization_config`, and NVIDIA's exports may have none.

use std::collections::{BTreeMap, HashSet};

use super::layers::check_lists;
use super::spare::is_spare;
use crate::formats::Encoding;
use crate::header::Dtype;
use crate::keys::Result;
use crate::model::ModelConfig;

/// By name. An index gives no types.
pub type TensorTypes<'a> = BTreeMap<&'a str, Option<Dtype>>;

const WEIGHT_SCALE: &str = ".weight_scale";

/// What follows a matrix's name in a tensor that shows a format which cannot be read, unless the
/// tensor is part of an [`Encoding`]. The first match names the format. `.weight_scale` is ours
/// beside `.weight_packed` too.
pub const FOREIGN_FORMATS: [(&str, &str); 12] = [
    (".qweight", "packed integers other than AWQ's or GPTQ's"),
    (".weight_scale_inv", "block scales for other weights than E4M3"),
    ("_scale_inv", "block scales for other weights than E4M3"),
    (".weight_scale_2", "NVFP4 in an unknown layout"),
    ("_weight_scale_2", "NVFP4 with all experts in one parameter"),
    (".global_scale", "MLX's NVFP4 with a global scale"),
    (".weight_global_scale", "NVFP4 in an unknown layout"),
    (".weight.absmax", "bitsandbytes"),
    (".SCB", "bitsandbytes"),
    (".weight_zero_point", "asymmetric compressed-tensors"),
    (".weight_g_idx", "compressed-tensors with reordered columns"),
    (WEIGHT_SCALE, "INT8, or other weights than E4M3 with scales"),
];

/// All that a projection has in the formats that load as they are, apart from spare tensors.
const OF_PROJECTION: [&str; 5] = ["weight", "bias", "scales", "weight_packed", "weight_scale"];

/// The error ends in a remedy, to which an example can be added.
pub fn check_formats(model: &ModelConfig, tensors: &TensorTypes) -> Result<()> {
    check_lists(model, tensors.keys().copied(), |list| {
        // A draft head may have any format, since the model runs without one that fails.
        let own = list.iter().filter(|(_, tensor)| tensor.layer < model.layers.len());
        let mut names: Vec<&str> =
            own.map(|(name, _)| *name).filter(|name| !is_spare(model, name)).collect();
        let found = drop_repacked(&mut names, model, tensors)
            .or_else(|| by_suffix(&names, tensors))
            .or_else(|| by_type(&names, tensors))
            .or_else(|| by_stranger(&names, model));
        found.map_or(Ok(()), |(name, format)| {
            Err(format!(
                "its weights' format, {format}, is not supported (see tensor {name:.200}); use an \
                 MLX or unquantised copy of the model"
            ))
        })
    })
}

/// A tensor, and the format that it shows.
type Evidence<'a> = Option<(&'a str, String)>;

/// Takes out the tensors of the formats that the loader repacks, unless the config rules one out.
fn drop_repacked<'a>(
    names: &mut Vec<&'a str>,
    model: &ModelConfig,
    tensors: &TensorTypes,
) -> Evidence<'a> {
    let mut repacked = HashSet::new();
    for &name in names.iter() {
        let Some((matrix, encoding)) = Encoding::of_codes(name, |name| *tensors.get(name)?) else {
            continue;
        };
        if let (Encoding::Integers, Err(form)) = (encoding, model.quantization.packing) {
            return Some((name, form.to_owned()));
        }
        repacked.extend(encoding.suffixes().iter().map(|suffix| format!("{matrix}{suffix}")));
    }
    names.retain(|name| !repacked.contains(*name));
    None
}

fn by_suffix<'a>(names: &[&'a str], tensors: &TensorTypes) -> Evidence<'a> {
    FOREIGN_FORMATS.into_iter().find_map(|(suffix, format)| {
        let is_packed = |matrix: &str| tensors.contains_key(&*format!("{matrix}.weight_packed"));
        let is_foreign = |matrix: &str| suffix != WEIGHT_SCALE || !is_packed(matrix);
        let name = names.iter().find(|name| name.strip_suffix(suffix).is_some_and(is_foreign))?;
        Some((*name, format.to_owned()))
    })
}

fn by_type<'a>(names: &[&'a str], tensors: &TensorTypes) -> Evidence<'a> {
    names.iter().find_map(|&name| {
        let matrix = name.strip_suffix(".weight")?;
        let format = match tensors[name]? {
            Dtype::F8E4M3 => "FP8 without scales".to_owned(),
            Dtype::F8E5M2 => "FP8 in E5M2".to_owned(),
            Dtype::F32 | Dtype::F16 | Dtype::BF16 => return None,
            _ if tensors.contains_key(&*format!("{matrix}.scales")) => return None,
            other => format!("{other} without MLX's scales"),
        };
        Some((name, format))
    })
}

/// Whatever else is stored with a projection is part of how it is computed.
fn by_stranger<'a>(names: &[&'a str], model: &ModelConfig) -> Evidence<'a> {
    let is_stranger = |name: &&str| {
        name.rsplit_once("_proj.").is_some_and(|(_, rest)| !OF_PROJECTION.contains(&rest))
    };
    let name = names.iter().copied().find(is_stranger)?;
    let method = model.quant_method.as_deref().unwrap_or("an unknown one");
    Some((name, format!("{method:.100}")))
}
