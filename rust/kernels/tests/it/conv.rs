use exo_kernels::{Arena, Attention, ConvBand, ConvKind, ConvNorm, Cpu, Isa};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::{assert_close, cpus, cpus_and_tiles, random};

struct Case {
    kind: ConvKind,
    /// Of the input.
    size: [usize; 2],
    inputs: usize,
    map: Vec<f32>,
    kernel: Vec<f32>,
    bias: Vec<f32>,
    affine: [Vec<f32>; 2],
    /// The epsilon of any RMS norm, and whether SiLU follows.
    norm: Option<(Option<f32>, bool)>,
    residual: Vec<f32>,
}

impl Case {
    fn new(
        rng: &mut StdRng,
        kind: ConvKind,
        [height, width, inputs, outputs]: [usize; 4],
        norm: Option<(Option<f32>, bool)>,
    ) -> Self {
        let terms = kind.side().pow(2) * inputs;
        let kernel = random(rng, outputs * terms);
        Self {
            kind,
            size: [height, width],
            inputs,
            map: random(rng, height * width * inputs),
            kernel: kernel.iter().map(|weight| weight / (terms as f32).sqrt()).collect(),
            bias: random(rng, outputs),
            affine: [random(rng, inputs), random(rng, inputs)],
            norm,
            residual: random(rng, kind.scaled(height) * kind.scaled(width) * outputs),
        }
    }

    fn normalised(&self) -> Vec<f64> {
        let mut values = Vec::new();
        for pixel in self.map.chunks(self.inputs) {
            let pixel = pixel.iter().map(|&value| f64::from(value));
            let Some((epsilon, silu)) = self.norm else {
                values.extend(pixel);
                continue;
            };
            let square = pixel.clone().map(|x| x * x).sum::<f64>() / self.inputs as f64;
            let root = epsilon.map_or(1.0, |epsilon| (square + f64::from(epsilon)).sqrt());
            for (x, (&scale, &shift)) in pixel.zip(self.affine[0].iter().zip(&self.affine[1])) {
                let x = x / root * f64::from(scale) + f64::from(shift);
                values.push(if silu { x / (1.0 + (-x).exp()) } else { x });
            }
        }
        values
    }

    fn expected(&self) -> Vec<f64> {
        let (map, [height, width], side) = (self.normalised(), self.size, self.kind.side());
        // The input's row or column that a tap reads for one of the output's.
        let source = |output: usize, tap: usize, length: usize| {
            let at = match self.kind {
                ConvKind::Pointwise => Some(output),
                ConvKind::Same => (output + tap).checked_sub(1),
                ConvKind::Halving => Some(2 * output + tap),
                ConvKind::Doubling => (output + tap).checked_sub(1).map(|at| at / 2),
            };
            at.filter(|&at| at < length)
        };
        let (outputs, columns) = (self.bias.len(), self.kind.scaled(width));
        let value = |(index, &residual): (usize, &f32)| {
            let (pixel, output) = (index / outputs, index % outputs);
            let mut sum = f64::from(self.bias[output]) + f64::from(residual);
            for tap in 0..side * side {
                let y = source(pixel / columns, tap / side, height);
                let Some((y, x)) = y.zip(source(pixel % columns, tap % side, width)) else {
                    continue;
                };
                let weights = &self.kernel[(output * side * side + tap) * self.inputs..];
                let values = &map[(y * width + x) * self.inputs..][..self.inputs];
                sum += values.iter().zip(weights).map(|(x, &w)| x * f64::from(w)).sum::<f64>();
            }
            sum
        };
        self.residual.iter().enumerate().map(value).collect()
    }

    fn found(&self, cpu: &Cpu, rounds: bool, band_rows: usize) -> Vec<f32> {
        let (kind, [height, width], arena) = (self.kind, self.size, &mut Arena::default());
        let conv = cpu.pack_conv(arena, kind, &self.kernel, self.bias.clone(), rounds).unwrap();
        let [above, below] = kind.halo();
        let mut rows: Vec<&[f32]> = vec![&[]; above];
        rows.extend(self.map.chunks(width * self.inputs));
        rows.resize(above + height + below, &[]);
        let row_values = kind.scaled(width) * self.bias.len();
        let residual: Vec<_> = self.residual.chunks(row_values).collect();
        let [scale, shift] = &self.affine;
        let norm =
            self.norm.map(|(rms_epsilon, silu)| ConvNorm { rms_epsilon, scale, shift, silu });
        let mut output = vec![f32::NAN; self.residual.len()];
        let bands = output.chunks_mut(kind.scaled(band_rows) * row_values);
        for (top, output) in (0..).step_by(band_rows).zip(bands) {
            let rows = &rows[top..height.min(top + band_rows) + above + below];
            let residual = Some(&residual[kind.scaled(top)..]);
            cpu.convolve(&conv, &ConvBand { rows, width, norm, residual }, output);
        }
        output
    }
}

const KINDS: [ConvKind; 4] =
    [ConvKind::Pointwise, ConvKind::Same, ConvKind::Halving, ConvKind::Doubling];

#[test]
fn every_kind_of_convolution_matches_its_definition() {
    let (rng, cpus) = (&mut StdRng::seed_from_u64(1), cpus_and_tiles(3));
    let cases = [
        ([2, 2, 1, 1], None),
        ([4, 134, 3, 40], None),
        ([26, 6, 96, 3], Some((Some(1e-6), true))),
        ([6, 22, 70, 33], Some((None, true))),
        ([2, 10, 24, 16], Some((None, false))),
    ];
    for kind in KINDS {
        for (shape, norm) in cases {
            let case = Case::new(rng, kind, shape, norm);
            let expected = case.expected();
            for cpu in &cpus {
                for (rounds, tolerance) in [(false, 3e-6), (true, 1e-3)] {
                    let name = format!("{:?} {kind:?} {shape:?} {rounds}", cpu.isa());
                    assert_close(&case.found(cpu, rounds, shape[0]), &expected, tolerance, &name);
                }
            }
        }
    }
}

#[test]
fn a_pixel_has_the_same_bits_in_any_band_and_on_any_threads() {
    let rng = &mut StdRng::seed_from_u64(2);
    let [one, three] = [1, 3].map(|threads| Cpu::new(Isa::best(), threads));
    for kind in KINDS {
        let case = Case::new(rng, kind, [38, 140, 20, 36], Some((None, true)));
        for rounds in [false, true] {
            assert!(case.found(&one, rounds, 38) == case.found(&three, rounds, 4), "{kind:?}");
        }
    }
}

#[test]
fn a_channels_variance_survives_a_far_larger_mean() {
    let rng = &mut StdRng::seed_from_u64(3);
    for (pixels, channels) in [(1, 1), (255, 3), (1000, 40)] {
        let input: Vec<_> = random(rng, pixels * channels).iter().map(|x| x + 3000.0).collect();
        let mut expected = vec![0.0; 2 * channels];
        for channel in 0..channels {
            let values = || input[channel..].iter().step_by(channels).map(|&x| f64::from(x));
            let mean = values().sum::<f64>() / pixels as f64;
            expected[channel] = mean;
            expected[channels + channel] =
                values().map(|x| (x - mean).powi(2)).sum::<f64>() / pixels as f64;
        }
        for cpu in cpus() {
            let mut output = vec![f32::NAN; 2 * channels];
            cpu.channel_moments(&input, &mut output);
            assert_close(&output, &expected, 1e-6, &format!("{:?} {pixels}", cpu.isa()));
        }
    }
}

#[test]
fn queries_attend_to_all_of_a_packed_head() {
    let (rng, cpus) = (&mut StdRng::seed_from_u64(4), cpus_and_tiles(3));
    for (rows, tokens, width) in [(1, 1, 24), (150, 300, 96), (9, 530, 512)] {
        let [queries, keys, values] = [rows, tokens, tokens].map(|rows| random(rng, rows * width));
        let scale = 8.0 / (width as f32).sqrt();
        let mut expected = Vec::new();
        for query in queries.chunks(width) {
            let score = |key: &[f32]| -> f64 {
                query.iter().zip(key).map(|(&q, &k)| f64::from(q * scale) * f64::from(k)).sum()
            };
            let weights: Vec<_> = keys.chunks(width).map(|key| score(key).exp()).collect();
            let total: f64 = weights.iter().sum();
            for dimension in 0..width {
                let column = values[dimension..].iter().step_by(width).zip(&weights);
                expected.push(column.map(|(&value, w)| f64::from(value) * w / total).sum());
            }
        }
        let attention = Attention {
            heads: 1,
            kv_heads: 1,
            head_dim: width,
            v_head_dim: width,
            scale,
            window: None,
            is_chunked: false,
            blocks: None,
            lookahead: None,
            sinks: None,
            rotation: None,
        };
        for cpu in &cpus {
            for (rounds, tolerance) in [(false, 1e-5), (true, 2e-3)] {
                let head = cpu.pack_head(attention, [&keys, &values], rounds);
                let mut output = vec![f32::NAN; queries.len()];
                cpu.attend_to_head(&head, &queries, &mut output);
                assert_close(&output, &expected, tolerance, &format!("{:?} {width}", cpu.isa()));
            }
        }
    }
}
