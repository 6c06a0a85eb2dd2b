//! Tells a matrix's format from its tensors' names and types.

use crate::header::Dtype;

/// The strings in these types are what follows a matrix's own name in those of its tensors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Encoding {
    Minifloat(Minifloat),
    /// AWQ or GPTQ: `qweight`, `qzeros`, `scales`, and perhaps `g_idx`.
    Integers,
}

/// Each weight is a small float times the scale of its block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Minifloat {
    /// 8 for E4M3, or 4 for E2M1, of which a byte's low half is the first.
    pub bits: usize,
    pub codes: &'static str,
    pub scales: &'static str,
    /// NVFP4's.
    pub global: Option<GlobalScale>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct GlobalScale {
    pub suffix: &'static str,
    pub is_divisor: bool,
}

/// Codes, and the global scale beside them: ModelOpt's, and that of compressed-tensors.
const NVFP4: [(&str, GlobalScale); 2] = [
    (".weight", GlobalScale { suffix: ".weight_scale_2", is_divisor: false }),
    (".weight_packed", GlobalScale { suffix: ".weight_global_scale", is_divisor: true }),
];

/// Codes and scales. Despite its name, `weight_scale_inv` multiplies too. DeepSeek V4 has `scale`.
/// The last two are of experts that transformers keeps as one parameter.
const SCALED: [(&str, &str); 5] = [
    (".weight", ".weight_scale_inv"),
    (".weight", ".weight_scale"),
    (".weight", ".scale"),
    ("", "_scale_inv"),
    ("", "_weight_scale"),
];

impl Encoding {
    /// `type_of` gives the type of the matrix's tensor with a suffix, if there is one.
    pub fn of(type_of: impl Fn(&str) -> Option<Dtype>) -> Option<Self> {
        use Dtype::{BF16, F8E4M3, F8E8M0, F16, F32, I8, I32, U8};
        let is_float = |suffix| matches!(type_of(suffix), Some(F32 | F16 | BF16));
        if type_of(".qweight") == Some(I32) {
            let is_whole = type_of(".qzeros") == Some(I32) && is_float(".scales");
            return is_whole.then_some(Self::Integers);
        }
        let nvfp4 = NVFP4.into_iter().find_map(|(codes, global)| {
            let scales = ".weight_scale";
            (type_of(codes)? == U8 && type_of(scales)? == F8E4M3 && is_float(global.suffix))
                .then_some(Minifloat { bits: 4, codes, scales, global: Some(global) })
        });
        let scaled = |(codes, scales)| {
            let bits = match (type_of(codes)?, type_of(scales)?) {
                (F8E4M3, F32 | F16 | BF16 | F8E8M0 | U8) => 8,
                (U8 | I8, F8E8M0 | U8) => 4,
                _ => return None,
            };
            Some(Minifloat { bits, codes, scales, global: None })
        };
        nvfp4.or_else(|| SCALED.into_iter().find_map(scaled)).map(Self::Minifloat)
    }

    /// The matrix whose codes are the tensor `name`, if it has one of these formats. `type_of`
    /// takes whole names here.
    pub(crate) fn of_codes(
        name: &str,
        type_of: impl Fn(&str) -> Option<Dtype>,
    ) -> Option<(&str, Self)> {
        let mut suffixes = [".weight", ".weight_packed", ".qweight"].into_iter();
        let matrix = suffixes.find_map(|suffix| name.strip_suffix(suffix)).unwrap_or(name);
        let encoding = Self::of(|suffix| type_of(&format!("{matrix}{suffix}")))?;
        (encoding.suffixes()[0] == &name[matrix.len()..]).then_some((matrix, encoding))
    }

    /// Of all its tensors, with the codes first.
    pub fn suffixes(self) -> Vec<&'static str> {
        match self {
            Self::Minifloat(Minifloat { codes, scales, global, .. }) => {
                [codes, scales].into_iter().chain(global.map(|global| global.suffix)).collect()
            }
            Self::Integers => vec![".qweight", ".qzeros", ".scales", ".g_idx"],
        }
    }
}
