use exo_kernels::{Arena, Cpu, Float, FormatError, Isa, Matrix, Nested, Product, Source};
use half::{bf16, f16};
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::tiles::with_model;
use crate::{assert_close, cpus, cpus_and_tiles, random};

#[derive(Clone, Copy, Debug)]
enum Format {
    Dense(Float),
    Affine {
        bits: usize,
        group: usize,
        float: Float,
    },
    Mxfp4,
    Nvfp4,
    Mxfp8,
    /// With the same floats for so many columns.
    Nested(Nested, usize),
}

fn formats() -> Vec<Format> {
    let mut formats = vec![Format::Mxfp4, Format::Nvfp4, Format::Mxfp8];
    for (float, group) in [(Float::F32, 32), (Float::Bf16, 64), (Float::F16, 128)] {
        formats.push(Format::Dense(float));
        formats.extend([2, 3, 4, 5, 6, 8].map(|bits| Format::Affine { bits, group, float }));
    }
    let kinds = [Nested::Q2K, Nested::Q3K, Nested::Q4K, Nested::Q5K, Nested::Q6K, Nested::Iq4Xs];
    for (kind, cut) in kinds.into_iter().zip([32, 64, 32, 128, 64, 32]) {
        formats.extend([256, cut].map(|group| Format::Nested(kind, group)));
    }
    formats
}

/// The factors of each block, and then the weights.
fn nested(rng: &mut StdRng, kind: Nested, group: usize, codes: &[u8]) -> (Vec<u8>, Vec<f64>) {
    const LEVELS: [i8; 16] =
        [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
    let (most, most_offset, is_halved, spread) = match kind {
        Nested::Q2K => (15, 15, true, 45.0),
        Nested::Q3K => (63, 0, true, 128.0),
        Nested::Q4K | Nested::Q5K => (63, 63, false, 2000.0),
        Nested::Q6K => (255, 0, true, 4096.0),
        Nested::Iq4Xs => (63, 0, false, 4096.0),
    };
    let (mut factors, mut values) = (Vec::new(), Vec::new());
    for codes in codes.chunks(group) {
        let (scale_bytes, scale) = floats(rng, Float::F16, 1, 1.0 / spread);
        let (offset_bytes, offset) = floats(rng, Float::F16, 1, 1.0 / 64.0);
        for codes in codes.chunks(32) {
            let mut pair = || [rng.gen_range(0..=most), rng.gen_range(0..=most_offset)];
            let pairs: [[u8; 2]; 2] = if is_halved { [pair(), pair()] } else { [pair(); 2] };
            factors.extend([&scale_bytes, &offset_bytes, pairs.as_flattened()].concat());
            values.extend(codes.iter().enumerate().map(|(at, &code)| {
                let ([s, o], value) = (pairs[at / 16].map(f64::from), f64::from(code));
                match kind {
                    Nested::Q3K => scale[0] * (s - 32.0) * (value - 4.0),
                    Nested::Q6K => scale[0] * (s - 128.0) * (value - 32.0),
                    Nested::Iq4Xs => scale[0] * (s - 32.0) * f64::from(LEVELS[usize::from(code)]),
                    _ => scale[0] * s * value - offset[0] * o,
                }
            }));
        }
    }
    (factors, values)
}

/// Random weights in MLX's form, and the values that they stand for.
struct Weights {
    format: Format,
    shape: (usize, usize),
    parts: [Vec<u8>; 3],
    values: Vec<f64>,
}

fn floats(rng: &mut StdRng, float: Float, count: usize, spread: f32) -> (Vec<u8>, Vec<f64>) {
    let mut bytes = Vec::new();
    let mut store = |value: f32| match float {
        Float::F32 => (bytes.extend(value.to_le_bytes()), f64::from(value)).1,
        Float::F16 => {
            (bytes.extend(f16::from_f32(value).to_le_bytes()), f16::from_f32(value).to_f64()).1
        }
        Float::Bf16 => {
            (bytes.extend(bf16::from_f32(value).to_le_bytes()), bf16::from_f32(value).to_f64()).1
        }
    };
    // Whole steps, so that packing bfloat16 as integers changes none, and any error is a kernel's.
    let stepped =
        |value: f32| if float == Float::Bf16 { (value * 4096.0).round() / 4096.0 } else { value };
    let values = random(rng, count).iter().map(|&value| store(stepped(value) * spread)).collect();
    (bytes, values)
}

fn minifloat(code: u8, exponent_bits: u32, mantissa_bits: u32) -> f64 {
    let mantissa = f64::from(code % (1 << mantissa_bits)) / f64::from(1 << mantissa_bits);
    let exponent = i32::from(code >> mantissa_bits) % (1 << exponent_bits);
    let sign = if code >> (exponent_bits + mantissa_bits) == 1 { -1.0 } else { 1.0 };
    let bias = (1 << (exponent_bits - 1)) - 1;
    sign * (mantissa + f64::from(exponent > 0)) * 2f64.powi(exponent.max(1) - bias)
}

impl Weights {
    fn new(rng: &mut StdRng, format: Format, rows: usize, columns: usize) -> Self {
        let count = rows * columns;
        let bits = match format {
            Format::Dense(float) => {
                let (bytes, values) = floats(rng, float, count, 1.0);
                return Self {
                    format,
                    shape: (rows, columns),
                    parts: [bytes, vec![], vec![]],
                    values,
                };
            }
            Format::Affine { bits, .. } => bits,
            Format::Mxfp4 | Format::Nvfp4 => 4,
            Format::Mxfp8 => 8,
            Format::Nested(Nested::Q2K, _) => 2,
            Format::Nested(Nested::Q3K, _) => 3,
            Format::Nested(Nested::Q4K | Nested::Iq4Xs, _) => 4,
            Format::Nested(Nested::Q5K, _) => 5,
            Format::Nested(Nested::Q6K, _) => 6,
        };
        // The first row is all ones, the worst case for sums that could saturate.
        let codes: Vec<u8> = (0..count * bits / 8)
            .map(|at| if at < columns * bits / 8 { 0xff } else { rng.r#gen() })
            .collect();
        let code = |index: usize| {
            (0..bits)
                .map(|bit| {
                    (codes[(index * bits + bit) / 8] >> ((index * bits + bit) % 8) & 1) << bit
                })
                .sum::<u8>()
        };
        if let Format::Nested(kind, group) = format {
            let (factors, values) =
                nested(rng, kind, group, &(0..count).map(code).collect::<Vec<_>>());
            return Self {
                format,
                shape: (rows, columns),
                parts: [codes, factors, vec![]],
                values,
            };
        }
        let mut bytes = |group: usize, range: std::ops::Range<u8>| {
            (0..count / group).map(|_| rng.gen_range(range.clone())).collect::<Vec<_>>()
        };
        let power = |byte: u8| 2f64.powi(i32::from(byte) - 127);
        let (scales, biases, values) = match format {
            Format::Affine { group, float, .. } => {
                let (scales, scale) = floats(rng, float, count / group, 1.0 / (1 << bits) as f32);
                let (biases, bias) = floats(rng, float, count / group, 1.0);
                (
                    scales,
                    biases,
                    (0..count)
                        .map(|at| f64::from(code(at)) * scale[at / group] + bias[at / group])
                        .collect(),
                )
            }
            Format::Mxfp4 => {
                let scales = bytes(32, 122..126);
                (
                    scales.clone(),
                    vec![],
                    (0..count)
                        .map(|at| minifloat(code(at), 2, 1) * power(scales[at / 32]))
                        .collect(),
                )
            }
            Format::Nvfp4 => {
                let scales = bytes(16, 0..48);
                (
                    scales.clone(),
                    vec![],
                    (0..count)
                        .map(|at| minifloat(code(at), 2, 1) * minifloat(scales[at / 16], 4, 3))
                        .collect(),
                )
            }
            _ => {
                let scales = bytes(32, 116..120);
                (
                    scales.clone(),
                    vec![],
                    (0..count)
                        .map(|at| minifloat(code(at), 4, 3) * power(scales[at / 32]))
                        .collect(),
                )
            }
        };
        Self { format, shape: (rows, columns), parts: [codes, scales, biases], values }
    }

    fn pack(&self, cpu: &Cpu) -> Matrix {
        let [codes, scales, biases] = &self.parts;
        let source = match self.format {
            Format::Dense(float) => Source::Dense { float, values: codes },
            Format::Affine { bits, group, float } => {
                Source::Affine { bits, group, codes, float, scales, biases }
            }
            Format::Mxfp4 => Source::Mxfp4 { codes, scales },
            Format::Nvfp4 => Source::Nvfp4 { codes, scales },
            Format::Mxfp8 => Source::Mxfp8 { codes, scales },
            Format::Nested(kind, _) => Source::Nested { kind, codes, factors: scales },
        };
        cpu.pack(&mut Arena::default(), self.shape.0, self.shape.1, source).unwrap()
    }

    fn times(&self, input: &[f32]) -> Vec<f64> {
        let dot = |x: &[f32], w: &[f64]| x.iter().zip(w).map(|(&x, w)| f64::from(x) * w).sum();
        input
            .chunks(self.shape.1)
            .flat_map(|x| self.values.chunks(self.shape.1).map(move |w| dot(x, w)))
            .collect()
    }
}

fn multiply(cpu: &Cpu, matrix: &Matrix, input: &[f32]) -> Vec<f32> {
    let mut output = vec![f32::NAN; input.len() / matrix.columns() * matrix.rows()];
    cpu.multiply(input, &mut [Product::new(matrix, &mut output)]);
    output
}

/// Inputs that neither rounding to bytes nor to bfloat16 changes, so that any error is the kernel's.
fn exact_inputs(rng: &mut StdRng, rows: usize, columns: usize) -> Vec<f32> {
    let mut step = 1.0;
    let value = |at: usize| {
        if at.is_multiple_of(32) {
            step = 2f32.powi(rng.gen_range(-10..-6));
        }
        step * if at < columns || at.is_multiple_of(32) {
            127.0
        } else {
            f32::from(rng.gen_range(-127i8..=127))
        }
    };
    (0..rows * columns).map(value).collect()
}

#[test]
fn every_format_matches_the_plain_product_at_odd_sizes() {
    let (rng, cpus) = (&mut StdRng::seed_from_u64(3), cpus_and_tiles(3));
    for format in formats() {
        let odd = matches!(format, Format::Dense(_));
        for (rows, columns) in
            [(1, if odd { 1 } else { 128 }), (17, if odd { 37 } else { 256 }), (75, 384)]
        {
            let weights = Weights::new(rng, format, rows, columns);
            for cpu in &cpus {
                let matrix = weights.pack(cpu);
                for count in [1, 2, 3, 5, 7, 8, 9, 13, 23, 49] {
                    let input = exact_inputs(rng, count, columns);
                    let case = format!("{:?} {format:?} {count}x{columns} by {rows}", cpu.isa());
                    assert_close(
                        &multiply(cpu, &matrix, &input),
                        &weights.times(&input),
                        3e-5,
                        &case,
                    );
                }
                let mut row = vec![0.0; columns];
                matrix.read_row(rows - 1, &mut row);
                assert_close(
                    &row,
                    &weights.values[(rows - 1) * columns..],
                    1e-6,
                    &format!("{format:?} row"),
                );
            }
        }
    }
}

#[test]
fn k_quants_take_as_many_bytes_as_in_their_file() {
    let (rng, cpu) = (&mut StdRng::seed_from_u64(9), Cpu::new(Isa::best(), 1));
    let sizes = [(Nested::Q2K, 84), (Nested::Q3K, 110), (Nested::Q4K, 144), (Nested::Q5K, 176)];
    // IQ4_XS has 136, and its 48 bits of integers are padded to two words.
    for (kind, bytes) in sizes.into_iter().chain([(Nested::Q6K, 210), (Nested::Iq4Xs, 138)]) {
        let weights = Weights::new(rng, Format::Nested(kind, 256), 32, 512);
        let (matrix, input) = (weights.pack(&cpu), exact_inputs(rng, 2, 512));
        assert_eq!(matrix.bytes(), 32 * 2 * bytes, "{kind:?}");
        assert_close(&multiply(&cpu, &matrix, &input), &weights.times(&input), 3e-5, "two groups");
    }
}

#[test]
fn rounded_inputs_stay_within_one_percent_and_rows_ignore_their_batch() {
    let (rng, cpus) = (&mut StdRng::seed_from_u64(4), cpus_and_tiles(3));
    for format in formats() {
        let weights = Weights::new(rng, format, 40, 256);
        let input = random(rng, 35 * 256);
        let expected = weights.times(&input);
        for (cpu, single) in cpus.iter().zip(&cpus_and_tiles(1)) {
            let matrix = weights.pack(cpu);
            let together = multiply(cpu, &matrix, &input);
            let error: f64 =
                together.iter().zip(&expected).map(|(&a, b)| (f64::from(a) - b).powi(2)).sum();
            let size: f64 = expected.iter().map(|value| value * value).sum();
            assert!((error / size).sqrt() < 0.01, "{:?} {format:?}", cpu.isa());
            for count in [1, 3, 8, 12] {
                let batches = input.chunks(count * 256);
                let apart: Vec<_> =
                    batches.flat_map(|rows| multiply(single, &matrix, rows)).collect();
                assert_eq!(together, apart, "{:?} {format:?} by {count}", cpu.isa());
            }
        }
    }
}

#[test]
fn products_of_mixed_formats_take_their_own_rows_bias_and_residual() {
    let rng = &mut StdRng::seed_from_u64(5);
    // Enough rows and columns for several strips.
    let (count, columns) = (230, 4096);
    let first =
        Weights::new(rng, Format::Affine { bits: 4, group: 64, float: Float::Bf16 }, 35, columns);
    let second = Weights::new(rng, Format::Dense(Float::Bf16), 3, columns);
    let (input, bias, residual) =
        (exact_inputs(rng, count, columns), random(rng, 35), random(rng, 200 * 35));
    let mut expected = first.times(&input[30 * columns..]);
    for (at, value) in expected.iter_mut().enumerate() {
        *value += f64::from(bias[at % 35]) + f64::from(residual[at]);
    }
    for cpu in cpus_and_tiles(3) {
        let (matrices, mut a, mut b) =
            ([first.pack(&cpu), second.pack(&cpu)], vec![0.0; 200 * 35], vec![0.0; count * 3]);
        let full = Product {
            rows: 30..count,
            bias: Some(&bias),
            residual: Some(&residual),
            ..Product::new(&matrices[0], &mut a)
        };
        cpu.multiply(
            &input,
            &mut [full, Product::new(&matrices[1], &mut b), Product::new(&matrices[0], &mut [])],
        );
        assert_close(&a, &expected, 3e-4, "quantised");
        assert_close(&b, &second.times(&input), 3e-4, "dense");
    }
}

#[test]
fn few_rows_reach_every_panel_when_several_are_read_at_once() {
    let rng = &mut StdRng::seed_from_u64(8);
    for format in
        [Format::Affine { bits: 4, group: 64, float: Float::Bf16 }, Format::Dense(Float::Bf16)]
    {
        let weights = Weights::new(rng, format, 37 * 32 + 5, 128);
        let input = exact_inputs(rng, 3, 128);
        for cpu in cpus_and_tiles(1) {
            let found = multiply(&cpu, &weights.pack(&cpu), &input);
            assert_close(&found, &weights.times(&input), 3e-5, &format!("{:?}", cpu.isa()));
        }
    }
}

#[test]
fn tiles_give_quantised_products_the_same_bits_as_vectors() {
    let rng = &mut StdRng::seed_from_u64(9);
    let pairs: Vec<_> = cpus().into_iter().map(|cpu| [with_model(cpu.isa(), 2), cpu]).collect();
    for format in formats().into_iter().filter(|format| !matches!(format, Format::Dense(_))) {
        let (weights, input) = (Weights::new(rng, format, 40, 128), random(rng, 37 * 128));
        for pair in &pairs {
            let [tiles, vectors] =
                pair.each_ref().map(|cpu| multiply(cpu, &weights.pack(cpu), &input));
            assert_eq!(tiles, vectors, "{:?} {format:?}", pair[1].isa());
        }
    }
}

fn bfloat16_weights(values: &[f32], columns: usize) -> Weights {
    let values: Vec<_> = values.iter().map(|&value| bf16::from_f32(value)).collect();
    Weights {
        format: Format::Dense(Float::Bf16),
        shape: (values.len() / columns, columns),
        parts: [values.iter().flat_map(|value| value.to_le_bytes()).collect(), vec![], vec![]],
        values: values.iter().map(|value| value.to_f64()).collect(),
    }
}

#[test]
fn a_bfloat16_weight_moves_by_no_more_than_a_part_of_the_largest_near_it() {
    let rng = &mut StdRng::seed_from_u64(10);
    let values: Vec<_> = random(rng, 33 * 192).iter().map(|value| value.powi(7) * 300.0).collect();
    let weights = bfloat16_weights(&values, 192);
    for cpu in cpus() {
        let (matrix, mut found) = (weights.pack(&cpu), [0.0; 192]);
        for (row, expected) in weights.values.chunks(192).enumerate() {
            matrix.read_row(row, &mut found);
            for (found, expected) in found.chunks(64).zip(expected.chunks(64)) {
                let largest = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
                for (&found, &expected) in found.iter().zip(expected) {
                    let limit =
                        if expected.abs() > largest / 32.0 { 0.0 } else { largest / 8192.0 };
                    assert!((f64::from(found) - expected).abs() <= limit, "{:?}", cpu.isa());
                }
            }
        }
    }
}

#[test]
fn rounded_weights_of_any_type_keep_their_product() {
    let rng = &mut StdRng::seed_from_u64(12);
    for float in [Float::F32, Float::F16, Float::Bf16] {
        let weights = Weights::new(rng, Format::Dense(float), 45, 101);
        let (source, input) =
            (Source::Dense { float, values: &weights.parts[0] }, exact_inputs(rng, 14, 101));
        for cpu in cpus_and_tiles(2) {
            let matrix = cpu.pack_rounded(&mut Arena::default(), 45, 101, source).unwrap();
            let mut stored = vec![0.0; 45 * 101];
            stored.chunks_mut(101).enumerate().for_each(|(row, to)| matrix.read_row(row, to));
            let case = format!("{:?} {float:?}", cpu.isa());
            assert_close(&stored, &weights.values, 1.0 / 8192.0, &case);
            let values = stored.into_iter().map(f64::from).collect();
            let stored = Weights { values, parts: Default::default(), ..weights };
            assert_close(&multiply(&cpu, &matrix, &input), &stored.times(&input), 3e-5, &case);
        }
    }
}

#[test]
fn the_largest_bfloat16_products_do_not_overflow() {
    let weights = bfloat16_weights(&[[1.992_187_5; 128], [-1.992_187_5; 128]].concat(), 128);
    let input = [1.999_999_9; 128];
    for cpu in cpus_and_tiles(1) {
        let found = multiply(&cpu, &weights.pack(&cpu), &input);
        assert_close(&found, &weights.times(&input), 3e-5, &format!("{:?}", cpu.isa()));
    }
}

#[test]
fn a_value_that_is_not_finite_reaches_its_own_results_and_no_others() {
    for (bad, cpu) in [f32::NAN, f32::INFINITY]
        .into_iter()
        .flat_map(|bad| cpus_and_tiles(1).into_iter().map(move |cpu| (bad, cpu)))
    {
        let (mut values, mut input) = (vec![0.5; 3 * 128], vec![0.25; 12 * 128]);
        (values[128 + 70], input[5 * 128 + 3]) = (bad, bad);
        let found = multiply(&cpu, &bfloat16_weights(&values, 128).pack(&cpu), &input);
        for (at, value) in found.iter().enumerate() {
            assert_eq!(
                value.is_finite(),
                at % 3 != 1 && at / 3 != 5,
                "{:?} {bad} at {at}",
                cpu.isa()
            );
        }
    }
}

#[test]
fn zero_inputs_give_zero() {
    let weights = Weights::new(
        &mut StdRng::seed_from_u64(6),
        Format::Affine { bits: 8, group: 64, float: Float::F16 },
        5,
        64,
    );
    for cpu in cpus_and_tiles(3) {
        assert_eq!(multiply(&cpu, &weights.pack(&cpu), &[0.0; 64]), [0.0; 5]);
    }
}

#[test]
fn misshapen_weights_are_refused() {
    let cpu = Cpu::new(Isa::Portable, 1);
    let pack = |columns, bits, group, scales: &[u8]| {
        let source = Source::Affine {
            bits,
            group,
            codes: &[0; 32],
            float: Float::F16,
            scales,
            biases: scales,
        };
        cpu.pack(&mut Arena::default(), 1, columns, source).err()
    };
    assert!(pack(64, 4, 64, &[0; 2]).is_none());
    assert!(matches!(pack(64, 7, 64, &[0; 2]), Some(FormatError::Quantization { bits: 7, .. })));
    assert!(matches!(pack(96, 4, 64, &[0; 2]), Some(FormatError::Columns { columns: 96, .. })));
    assert!(matches!(pack(64, 4, 64, &[0; 4]), Some(FormatError::Size { part: "scales", .. })));
}
