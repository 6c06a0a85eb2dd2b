//! The number types of checkpoints, one value at a time.

use std::sync::LazyLock;

use exo_checkpoint::Dtype as StoredType;
use half::{bf16, f16};
use mlx_rs::Dtype;

/// By code.
pub(super) const E2M1: [f32; 16] =
    [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0, -0.0, -0.5, -1.0, -1.5, -2.0, -3.0, -4.0, -6.0];

/// By code. Its bits are those of a float16 whose exponent has a bias that is 8 larger.
pub(super) static E4M3: LazyLock<[f32; 256]> = LazyLock::new(|| {
    std::array::from_fn(|code| {
        let code = code as u16;
        let value = f16::from_bits((code & 0x80) << 8 | (code & 0x7f) << 7).to_f32() * 256.0;
        if is_e4m3_nan(code as u8) { f32::NAN } else { value }
    })
});

pub(super) fn is_e4m3_nan(code: u8) -> bool {
    code & 0x7f == 0x7f
}

/// The scale at `index`. Plain bytes are E8M0, a bare exponent.
pub(super) fn scale_at(dtype: StoredType, bytes: &[u8], index: usize) -> f32 {
    match dtype {
        StoredType::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
        StoredType::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        StoredType::BF16 => bf16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
        StoredType::F8E4M3 => E4M3[usize::from(bytes[index])],
        _ => match bytes[index] {
            0 => f32::MIN_POSITIVE / 2.0,
            u8::MAX => f32::NAN,
            exponent => f32::from_bits(u32::from(exponent) << 23),
        },
    }
}

/// Splits a scale into an E8M0 code and what that leaves, which is 1 for a power of two.
pub(super) fn split_exponent(scale: f32) -> (u8, f32) {
    match (scale.to_bits() >> 23) as u8 {
        0 => (0, scale / (f32::MIN_POSITIVE / 2.0)),
        exponent => (exponent, scale / f32::from_bits(u32::from(exponent) << 23)),
    }
}

pub(super) fn round(dtype: Dtype, value: f32) -> f32 {
    match dtype {
        Dtype::Float16 => f16::from_f32(value).to_f32(),
        Dtype::Bfloat16 => bf16::from_f32(value).to_f32(),
        _ => value,
    }
}

pub(super) fn push(dtype: Dtype, value: f32, bytes: &mut Vec<u8>) {
    match dtype {
        Dtype::Float16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
        Dtype::Bfloat16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
        _ => bytes.extend(value.to_le_bytes()),
    }
}

pub(super) fn to_bytes(dtype: Dtype, values: &[f32]) -> Vec<u8> {
    let mut bytes = Vec::new();
    values.iter().for_each(|&value| push(dtype, value, &mut bytes));
    bytes
}
