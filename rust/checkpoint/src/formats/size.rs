//! The memory that matrices take once they are repacked.

use std::collections::HashMap;

use super::config::{Packing, QuantConfig};
use super::encoding::{Encoding, Minifloat};
use crate::header::{Dtype, HeaderEntry};

/// MLX's quantised products take rows in multiples of this.
pub const MIN_GROUP: usize = 32;
/// Of FP8 blocks that no format of MLX's holds exactly, and that become 8-bit integers.
pub const REQUANTIZED_GROUP: usize = 64;

/// Of a half-precision scale, bias or factor.
const HALF: u128 = 2;

/// The largest of MLX's affine groups that divides all `sizes`.
pub fn affine_group(sizes: &[usize]) -> Option<usize> {
    [128, 64, MIN_GROUP].into_iter().find(|&it| sizes.iter().all(|size| size.is_multiple_of(it)))
}

/// The same tensors, with `bytes` as long as what they take on MLX's operations. A repacked
/// matrix counts under its codes.
pub fn as_loaded(config: &QuantConfig, tensors: &[HeaderEntry]) -> Vec<HeaderEntry> {
    let places: HashMap<&str, usize> =
        tensors.iter().enumerate().map(|(at, tensor)| (tensor.name.as_str(), at)).collect();
    let mut loaded = tensors.to_vec();
    for (at, codes) in tensors.iter().enumerate() {
        let type_of = |name: &str| Some(tensors[*places.get(name)?].dtype);
        let Some((matrix, encoding)) = Encoding::of_codes(&codes.name, type_of) else { continue };
        let place = |suffix: &str| places.get(&*format!("{matrix}{suffix}")).copied();
        let beside = |suffix| &tensors[place(suffix).expect("it is part of the encoding")];
        let bytes = match encoding {
            Encoding::Minifloat(it) => minifloat_bytes(config, it, codes, beside(it.scales)),
            Encoding::Integers => {
                integer_bytes(config, codes, beside(".qzeros"), beside(".scales"))
            }
        };
        // What is misshapen will not load at all.
        let Some(bytes) = bytes.and_then(|bytes| u64::try_from(bytes).ok()) else { continue };
        for part in encoding.suffixes().into_iter().filter_map(place) {
            loaded[part].bytes = 0..0;
        }
        loaded[at].bytes = 0..bytes;
    }
    loaded
}

fn length(tensor: &HeaderEntry) -> u128 {
    (tensor.bytes.end - tensor.bytes.start).into()
}

fn minifloat_bytes(
    config: &QuantConfig,
    format: Minifloat,
    codes: &HeaderEntry,
    scales: &HeaderEntry,
) -> Option<u128> {
    let (per_byte, row_bytes) = (8 / format.bits, *codes.shape.last()?);
    let (weights, columns) = (length(codes) * per_byte as u128, row_bytes.checked_mul(per_byte)?);
    let factors = length(codes).checked_div(row_bytes as u128)? * HALF;
    let Some(group) = affine_group(&[columns]) else { return Some(weights * HALF) };
    let exponents = weights / MIN_GROUP as u128;
    let is_by_row = scales.shape.len() < codes.shape.len() || scales.shape.last() == Some(&1);
    let tables = if format.global.is_some() {
        length(scales) + factors
    } else if matches!(scales.dtype, Dtype::F8E8M0 | Dtype::U8) || config.has_power_scales {
        exponents
    } else if is_by_row {
        exponents + factors
    } else {
        weights / group.min(REQUANTIZED_GROUP) as u128 * 2 * HALF
    };
    Some(length(codes) + tables)
}

fn integer_bytes(
    config: &QuantConfig,
    codes: &HeaderEntry,
    zeros: &HeaderEntry,
    scales: &HeaderEntry,
) -> Option<u128> {
    let (&[lines, _], &[_, zero_words], &[_, outputs]) =
        (&codes.shape[..], &zeros.shape[..], &scales.shape[..])
    else {
        return None;
    };
    let bits = zero_words.checked_mul(32)?.checked_div(outputs)?;
    let inputs = match config.packing.ok()? {
        Packing::Awq => lines,
        Packing::GptqV1 | Packing::GptqV2 => lines.checked_mul(32)?.checked_div(bits)?,
    };
    let group = affine_group(&[inputs, config.group_of(inputs, scales.shape[0])?])?;
    let weights = (length(codes) * 8).checked_div(bits as u128)?;
    Some(length(codes) + weights / group as u128 * 2 * HALF)
}
