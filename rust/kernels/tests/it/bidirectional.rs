use std::ops::Range;

use exo_kernels::{Attention, Cpu, Float, Rotation};
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::{assert_close, cpus_and_tiles, random};

/// One token, less than a panel, and more than a block of keys.
const SEQUENCES: [Range<usize>; 3] = [0..1, 1..20, 20..311];
const ROWS: usize = 311;

struct Case {
    shape: Attention<'static>,
    inputs: [Vec<f32>; 3],
}

fn cases() -> Vec<Case> {
    let rng = &mut StdRng::seed_from_u64(11);
    let case =
        |(heads, kv_heads, head_dim, v_head_dim, pairs): (usize, usize, usize, usize, usize)| {
            let angles = random(rng, ROWS * pairs);
            let of_row = |row: &[f32]| {
                [f32::cos, f32::sin]
                    .map(|of| row.iter().map(|&angle| of(angle)).collect::<Vec<_>>())
                    .concat()
            };
            let table = angles.chunks(pairs.max(1)).flat_map(of_row).collect::<Vec<_>>().leak();
            let shape = Attention {
                heads,
                kv_heads,
                head_dim,
                v_head_dim,
                scale: 0.9,
                window: None,
                is_chunked: false,
                blocks: None,
                lookahead: None,
                sinks: None,
                rotation: (pairs > 0).then_some(Rotation { pairs, interleaved: false, table }),
            };
            let widths = [heads * head_dim, kv_heads * head_dim, kv_heads * v_head_dim];
            Case { shape, inputs: widths.map(|width| random(rng, ROWS * width)) }
        };
    [(1, 1, 1, 1, 0), (2, 2, 72, 72, 36), (4, 2, 21, 37, 5)].map(case).into()
}

impl Case {
    fn reference(&self) -> Vec<f64> {
        let Attention { heads, kv_heads, head_dim, v_head_dim, scale, rotation, .. } = self.shape;
        let rotated = |input: &[f32], heads: usize| -> Vec<Vec<f32>> {
            let rotate = |(at, head): (usize, &[f32])| {
                let mut copy = head.to_vec();
                Rotation::copy(rotation, at / heads, head, &mut copy);
                copy
            };
            input.chunks(head_dim).enumerate().map(rotate).collect()
        };
        let (queries, keys) = (rotated(&self.inputs[0], heads), rotated(&self.inputs[1], kv_heads));
        let mut output = Vec::new();
        for (at, query) in queries.iter().enumerate() {
            let (mut total, mut sums) = (0.0, vec![0.0; v_head_dim]);
            for seen in SEQUENCES.into_iter().find(|rows| rows.contains(&(at / heads))).unwrap() {
                let index = seen * kv_heads + at % heads / (heads / kv_heads);
                let score: f64 =
                    query.iter().zip(&keys[index]).map(|(q, k)| f64::from(q * k)).sum();
                let weight = (score * f64::from(scale)).exp();
                total += weight;
                for (sum, &value) in sums.iter_mut().zip(&self.inputs[2][index * v_head_dim..]) {
                    *sum += weight * f64::from(value);
                }
            }
            output.extend(sums.iter().map(|sum| sum / total));
        }
        output
    }

    fn run(&self, cpu: &Cpu, float: Float, sequences: &[Range<usize>], output: &mut [f32]) {
        let inputs = self.inputs.each_ref().map(Vec::as_slice);
        cpu.attend_bidirectionally(&self.shape, float, inputs, sequences, output);
    }
}

#[test]
fn an_encoders_attention_matches_the_plain_softmax_and_ignores_its_batch() {
    for case in cases() {
        let expected = case.reference();
        for (cpu, single) in cpus_and_tiles(3).iter().zip(&cpus_and_tiles(1)) {
            // For the 16-bit types, four steps of the rounding: to integers, or to bfloat16.
            for (float, tolerance) in
                [(Float::F32, 1e-5), (Float::F16, 4.0 / 2048.0), (Float::Bf16, 4.0 / 256.0)]
            {
                let [mut together, mut apart] = [(); 2].map(|()| vec![f32::NAN; expected.len()]);
                case.run(cpu, float, &SEQUENCES, &mut together);
                assert_close(
                    &together,
                    &expected,
                    tolerance,
                    &format!("{:?} {float:?}", cpu.isa()),
                );
                for sequence in SEQUENCES.chunks(1) {
                    case.run(single, float, sequence, &mut apart);
                }
                assert_eq!(together, apart);
            }
        }
    }
}

#[test]
fn some_queries_see_keys_that_lie_in_pieces() {
    fn part(values: &[f32], rows: Range<usize>) -> &[f32] {
        let width = values.len() / ROWS;
        &values[rows.start * width..rows.end * width]
    }
    for case in cases() {
        let (expected, [queries, keys, values]) = (case.reference(), &case.inputs);
        let width = expected.len() / ROWS;
        let queries = [100..101, 101..300].map(|rows| (rows.clone(), part(queries, rows)));
        // The last of the sequences, in another order.
        let keys_and_values = [40..311, 20..21, 21..40]
            .map(|rows| (rows.clone(), [part(keys, rows.clone()), part(values, rows)]));
        for cpu in cpus_and_tiles(3) {
            for (float, tolerance) in [(Float::F32, 1e-5), (Float::Bf16, 4.0 / 256.0)] {
                let mut output = vec![f32::NAN; 200 * width];
                let outputs: &mut [_; 2] = &mut output.split_at_mut(width).into();
                cpu.attend_in_pieces(&case.shape, float, &queries, &keys_and_values, outputs);
                let label = format!("{:?} {float:?}", cpu.isa());
                assert_close(&output, &expected[100 * width..300 * width], tolerance, &label);
            }
        }
    }
}
