//! How a tensor's values are stored.

/// The weights that share a scale once they are repacked.
pub const GROUP: usize = 32;

/// By their numbers in a file.
const UNSUPPORTED: [(u32, &str); 23] = [
    (9, "Q8_1"),
    (15, "Q8_K"),
    (16, "IQ2_XXS"),
    (17, "IQ2_XS"),
    (18, "IQ3_XXS"),
    (19, "IQ1_S"),
    (21, "IQ3_S"),
    (22, "IQ2_S"),
    (24, "I8"),
    (25, "I16"),
    (26, "I32"),
    (27, "I64"),
    (28, "F64"),
    (29, "IQ1_M"),
    (31, "Q4_0_4_4"),
    (32, "Q4_0_4_8"),
    (33, "Q4_0_8_8"),
    (34, "TQ1_0"),
    (35, "TQ2_0"),
    (40, "NVFP4"),
    (41, "Q1_0"),
    (42, "Q2_0"),
    (43, "F8_E4M3"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(non_camel_case_types, reason = "they are the format's own names")]
pub enum TensorType {
    F32 = 0,
    F16 = 1,
    Q4_0 = 2,
    Q4_1 = 3,
    Q5_0 = 6,
    Q5_1 = 7,
    Q8_0 = 8,
    Q2_K = 10,
    Q3_K = 11,
    Q4_K = 12,
    Q5_K = 13,
    Q6_K = 14,
    IQ4_NL = 20,
    IQ4_XS = 23,
    BF16 = 30,
    MXFP4 = 39,
}

use TensorType::*;

impl TensorType {
    pub const ALL: [Self; 16] = [
        F32, F16, BF16, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K, IQ4_NL, IQ4_XS,
        MXFP4,
    ];

    /// The error follows the tensor's name.
    pub(crate) fn from_number(number: u32) -> Result<Self, String> {
        Self::ALL.into_iter().find(|kind| *kind as u32 == number).ok_or_else(|| {
            let known = UNSUPPORTED.iter().find(|(known, _)| *known == number);
            let name = known.map_or_else(|| number.to_string(), |(_, name)| (*name).to_owned());
            let supported = Self::ALL.map(|kind| format!("{kind:?}")).join(", ");
            format!("has type {name}, which is not supported; these are: {supported}")
        })
    }

    pub fn block_weights(self) -> usize {
        match self {
            F32 | F16 | BF16 => 1,
            Q4_0 | Q4_1 | Q5_0 | Q5_1 | Q8_0 | IQ4_NL | MXFP4 => GROUP,
            Q2_K | Q3_K | Q4_K | Q5_K | Q6_K | IQ4_XS => 8 * GROUP,
        }
    }

    pub fn block_bytes(self) -> usize {
        match self {
            F32 => 4,
            F16 | BF16 => 2,
            MXFP4 => 17,
            Q4_0 | IQ4_NL => 18,
            Q4_1 => 20,
            Q5_0 => 22,
            Q5_1 => 24,
            Q8_0 => 34,
            Q2_K => 84,
            Q3_K => 110,
            IQ4_XS => 136,
            Q4_K => 144,
            Q5_K => 176,
            Q6_K => 210,
        }
    }

    /// Of a code in the file, for the types whose scales are integers under a float.
    pub fn nested_bits(self) -> Option<usize> {
        match self {
            Q2_K => Some(2),
            Q3_K => Some(3),
            Q4_K | IQ4_XS => Some(4),
            Q5_K => Some(5),
            Q6_K => Some(6),
            _ => None,
        }
    }

    /// Of a code that is repacked for MLX. Unset for floats.
    pub fn bits(self) -> Option<usize> {
        match self {
            F32 | F16 | BF16 => None,
            Q4_0 | Q4_1 | Q2_K | Q4_K | MXFP4 => Some(4),
            Q5_0 | Q5_1 | Q3_K | Q5_K => Some(5),
            Q8_0 | Q6_K | IQ4_NL | IQ4_XS => Some(8),
        }
    }
}
