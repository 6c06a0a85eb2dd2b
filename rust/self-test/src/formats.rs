//! Writes a blueprint's weights in a given format, and the very same values in float32.
//!
//! Codes and scales are drawn at random and decoded here, so the reference owes nothing to the
//! dequantisation that is being tested.

use exo_checkpoint::{Checkpoint, Dtype, HeaderEntry};
use half::{bf16, f16};
use serde_json::Value;

use crate::blueprint::{Blueprint, Kind, Tensor};
use crate::noise::Noise;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Float {
    Float32,
    Float16,
    Bfloat16,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Quantization {
    Affine {
        bits: usize,
        group_size: usize,
    },
    Mxfp4,
    Nvfp4,
    Mxfp8,
    /// As ModelOpt writes it, with a global scale. Its products have factors.
    GlobalNvfp4,
    /// With a scale for each row. Its products have factors too.
    Fp8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Format {
    pub(crate) float: Float,
    pub(crate) quantization: Option<Quantization>,
}

pub(crate) struct Checkpoints {
    pub(crate) stored: Checkpoint,
    pub(crate) float32: Checkpoint,
}

impl Format {
    pub(crate) fn dense(float: Float) -> Self {
        Self { float, quantization: None }
    }

    pub(crate) fn quantized(quantization: Quantization) -> Self {
        Self { float: Float::Bfloat16, quantization: Some(quantization) }
    }

    pub(crate) fn write(self, blueprint: &Blueprint, config: &Value) -> Checkpoints {
        let (mut stored, mut float32) = (Writer::default(), Writer::default());
        for (name, Tensor(shape, mean, deviation, kind)) in &blueprint.tensors {
            if *kind == Kind::ExpertIds {
                for writer in [&mut stored, &mut float32] {
                    writer.expert_ids(name, config);
                }
                continue;
            }
            let (noise, count) = (&mut Noise::new(name), shape.iter().product());
            let fits = |quantization: &Quantization| {
                let columns = shape[shape.len() - 1];
                columns.is_multiple_of(quantization.group_size().max(32))
            };
            let values = match self.quantization.filter(|it| *kind == Kind::Matrix && fits(it)) {
                Some(quantization @ (Quantization::GlobalNvfp4 | Quantization::Fp8)) => {
                    stored.with_factors(name, shape, quantization, *deviation, noise)
                }
                Some(quantization) => {
                    let matrix = quantization.draw(count, *deviation, self.float, noise);
                    stored.quantized(name, shape, &matrix, quantization, self.float);
                    matrix.values
                }
                None => {
                    let draw = |_| self.float.round(mean + deviation * noise.standard());
                    let values: Vec<f32> = (0..count).map(draw).collect();
                    stored.floats(name, shape, &values, self.float);
                    values
                }
            };
            float32.floats(name, shape, &values, Float::Float32);
        }
        Checkpoints { stored: stored.finish(), float32: float32.finish() }
    }
}

impl Float {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Float32 => "float32",
            Self::Float16 => "float16",
            Self::Bfloat16 => "bfloat16",
        }
    }

    pub(crate) fn round(self, value: f32) -> f32 {
        match self {
            Self::Float32 => value,
            Self::Float16 => f16::from_f32(value).to_f32(),
            Self::Bfloat16 => bf16::from_f32(value).to_f32(),
        }
    }
}

/// A quantised matrix, with one entry of `codes` and of `values` for each weight.
#[derive(Default)]
struct Quantized {
    codes: Vec<u8>,
    values: Vec<f32>,
    /// Of the affine format, for each group.
    scales: Vec<f32>,
    biases: Vec<f32>,
    /// Of the others, for each group.
    scale_codes: Vec<u8>,
}

impl Quantization {
    fn bits(self) -> usize {
        match self {
            Self::Affine { bits, .. } => bits,
            Self::Mxfp4 | Self::Nvfp4 | Self::GlobalNvfp4 => 4,
            Self::Mxfp8 | Self::Fp8 => 8,
        }
    }

    fn group_size(self) -> usize {
        match self {
            Self::Affine { group_size, .. } => group_size,
            Self::Nvfp4 | Self::GlobalNvfp4 => 16,
            Self::Mxfp4 | Self::Mxfp8 | Self::Fp8 => 32,
        }
    }

    /// The codes to draw from, each with its value before the group's scale and bias.
    fn levels(self) -> Vec<(u8, f32)> {
        let codes = 0..=u8::MAX >> (8 - self.bits());
        let levels = codes.map(|code| match self {
            Self::Affine { .. } => (code, f32::from(code)),
            Self::Mxfp4 | Self::Nvfp4 | Self::GlobalNvfp4 => (code, small_float(code, 2, 1)),
            Self::Mxfp8 | Self::Fp8 => (code, small_float(code, 4, 3)),
        });
        // A few huge weights would hide what becomes of the others.
        levels
            .filter(|(_, level)| !matches!(self, Self::Mxfp8 | Self::Fp8) || level.abs() <= 4.0)
            .collect()
    }

    fn draw(self, count: usize, deviation: f32, float: Float, noise: &mut Noise) -> Quantized {
        let levels = self.levels();
        let mean_of = |each: &dyn Fn(f32) -> f32| {
            levels.iter().map(|(_, level)| each(*level)).sum::<f32>() / levels.len() as f32
        };
        let middle = mean_of(&|level| level);
        let spread = mean_of(&|level| (level - middle).powi(2)).sqrt();
        let mut matrix = Quantized::default();
        for _ in 0..count / self.group_size() {
            let wanted = deviation / spread * (1.0 + 0.25 * noise.standard());
            let (scale, bias) = match self {
                Self::Affine { .. } => {
                    let (scale, bias) = (float.round(wanted), float.round(-wanted * middle));
                    matrix.scales.push(scale);
                    matrix.biases.push(bias);
                    (scale, bias)
                }
                Self::Mxfp4 | Self::Mxfp8 => {
                    let exponent = wanted.log2().round();
                    matrix.scale_codes.push((exponent + 127.0) as u8);
                    (exponent.exp2(), 0.0)
                }
                // Its scales are by row, and its levels have a spread of about 1.
                Self::Fp8 => (1.0, 0.0),
                Self::Nvfp4 | Self::GlobalNvfp4 => {
                    let code =
                        (1..127).find(|&code| small_float(code, 4, 3) >= wanted).unwrap_or(126);
                    matrix.scale_codes.push(code);
                    (small_float(code, 4, 3), 0.0)
                }
            };
            for _ in 0..self.group_size() {
                let (code, level) = levels[noise.below(levels.len())];
                matrix.codes.push(code);
                matrix.values.push(level * scale + bias);
            }
        }
        matrix
    }
}

/// Decodes a sign, `exponent_bits` and `mantissa_bits`, as in E2M1 and E4M3.
fn small_float(code: u8, exponent_bits: u32, mantissa_bits: u32) -> f32 {
    let mantissa = f32::from(code % (1 << mantissa_bits)) / f32::from(1u8 << mantissa_bits);
    let exponent = i32::from((code >> mantissa_bits) % (1 << exponent_bits));
    let bias = (1 << (exponent_bits - 1)) - 1;
    let magnitude = match exponent {
        0 => mantissa * 2f32.powi(1 - bias),
        _ => (1.0 + mantissa) * 2f32.powi(exponent - bias),
    };
    if code >> (exponent_bits + mantissa_bits) == 1 { -magnitude } else { magnitude }
}

#[derive(Default)]
struct Writer {
    entries: Vec<HeaderEntry>,
    data: Vec<u8>,
}

impl Writer {
    fn add(&mut self, name: &str, dtype: Dtype, shape: &[usize], bytes: &[u8]) {
        let start = self.data.len() as u64;
        self.data.extend_from_slice(bytes);
        let bytes = start..self.data.len() as u64;
        self.entries.push(HeaderEntry { name: name.into(), dtype, shape: shape.into(), bytes });
    }

    fn floats(&mut self, name: &str, shape: &[usize], values: &[f32], float: Float) {
        let mut bytes = Vec::new();
        for &value in values {
            match float {
                Float::Float32 => bytes.extend_from_slice(&value.to_le_bytes()),
                Float::Float16 => bytes.extend_from_slice(&f16::from_f32(value).to_le_bytes()),
                Float::Bfloat16 => bytes.extend_from_slice(&bf16::from_f32(value).to_le_bytes()),
            }
        }
        let dtype = match float {
            Float::Float32 => Dtype::F32,
            Float::Float16 => Dtype::F16,
            Float::Bfloat16 => Dtype::BF16,
        };
        self.add(name, dtype, shape, &bytes);
    }

    /// In MLX's layout, where a row's codes are one little-endian stream of bits.
    fn quantized(
        &mut self,
        name: &str,
        shape: &[usize],
        matrix: &Quantized,
        quantization: Quantization,
        float: Float,
    ) {
        let (bits, mut bytes) = (quantization.bits(), Vec::new());
        for eight in matrix.codes.chunks(8) {
            let packed =
                eight.iter().rev().fold(0, |all: u64, &code| all << bits | u64::from(code));
            bytes.extend_from_slice(&packed.to_le_bytes()[..bits]);
        }
        let (leading, columns) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        self.add(name, Dtype::U32, &[leading, &[columns * bits / 32]].concat(), &bytes);

        let groups = [leading, &[columns / quantization.group_size()]].concat();
        let beside = |suffix| format!("{}{suffix}", name.trim_end_matches("weight"));
        if matches!(quantization, Quantization::Affine { .. }) {
            self.floats(&beside("scales"), &groups, &matrix.scales, float);
            self.floats(&beside("biases"), &groups, &matrix.biases, float);
        } else {
            self.add(&beside("scales"), Dtype::U8, &groups, &matrix.scale_codes);
        }
    }

    /// Draws a matrix in a publisher's layout, and gives its values.
    fn with_factors(
        &mut self,
        name: &str,
        shape: &[usize],
        quantization: Quantization,
        deviation: f32,
        noise: &mut Noise,
    ) -> Vec<f32> {
        let (rows, columns) = (&shape[..shape.len() - 1], shape[shape.len() - 1]);
        let (count, is_fp8) = (shape.iter().product(), quantization == Quantization::Fp8);
        // NVFP4's scales are as large as real ones, whose products would overflow float16.
        let (drawn, factor_shape) =
            if is_fp8 { (1.0, rows) } else { (500.0, &rows[..rows.len() - 1]) };
        let Quantized { codes, mut values, scale_codes, .. } =
            quantization.draw(count, drawn, Float::Float32, noise);
        let factor = |_| deviation / drawn * (1.0 + 0.25 * noise.standard());
        let factors: Vec<f32> = (0..factor_shape.iter().product()).map(factor).collect();
        for (values, factor) in values.chunks_mut(count / factors.len()).zip(&factors) {
            values.iter_mut().for_each(|value| *value *= factor);
        }
        let scales = format!("{name}_scale");
        if is_fp8 {
            self.add(name, Dtype::F8E4M3, shape, &codes);
            self.floats(&scales, rows, &factors, Float::Float32);
        } else {
            let pairs: Vec<u8> = codes.chunks(2).map(|pair| pair[1] << 4 | pair[0]).collect();
            self.add(name, Dtype::U8, &[rows, &[columns / 2]].concat(), &pairs);
            self.add(&scales, Dtype::F8E4M3, &[rows, &[columns / 16]].concat(), &scale_codes);
            self.floats(&format!("{scales}_2"), factor_shape, &factors, Float::Float32);
        }
        values
    }

    /// Each token takes a run of experts that begins at its own id.
    fn expert_ids(&mut self, name: &str, config: &Value) {
        let size = |key: &str| config[key].as_u64().expect("the config has that size") as usize;
        let (tokens, top_k) = (size("vocab_size"), size("num_experts_per_tok"));
        let ids = (0..tokens).flat_map(|token| token..token + top_k);
        let ids = ids.map(|id| (id % size("n_routed_experts")) as u32);
        let bytes: Vec<u8> = ids.flat_map(u32::to_le_bytes).collect();
        self.add(name, Dtype::U32, &[tokens, top_k], &bytes);
    }

    fn finish(self) -> Checkpoint {
        Checkpoint::in_memory(self.entries, self.data)
    }
}
