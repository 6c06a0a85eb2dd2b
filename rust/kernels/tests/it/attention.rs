use std::ops::Range;

use exo_kernels::{Attention, Cpu, KvPages, Rotation, Sequence};
use half::f16;
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::{assert_close, cpus, random};

/// One sequence's whole inputs, by position.
struct Case {
    shape: Attention<'static>,
    sinks: Option<Vec<f32>>,
    /// The number of pairs, and whether they are interleaved.
    rope: Option<(usize, bool)>,
    tokens: usize,
    inputs: [Vec<f32>; 3],
}

impl Case {
    fn all() -> Vec<Self> {
        let rng = &mut StdRng::seed_from_u64(7);
        let cases = [
            (1, 1, 1, 1, None, false, None),
            (9, 3, 64, 64, None, false, Some((32, false))),
            (4, 4, 22, 37, Some(70), true, Some((5, true))),
            (8, 1, 48, 80, Some(3), false, Some((8, false))),
        ];
        let case = |(heads, kv_heads, head_dim, v_head_dim, window, sinks, rope): (
            _,
            _,
            _,
            _,
            _,
            bool,
            _,
        )| {
            let shape = Attention {
                heads,
                kv_heads,
                head_dim,
                v_head_dim,
                scale: 0.9,
                window,
                is_chunked: false,
                blocks: None,
                lookahead: None,
                sinks: None,
                rotation: None,
            };
            let tokens = 150;
            let inputs = [heads * head_dim, kv_heads * head_dim, kv_heads * v_head_dim]
                .map(|width| random(rng, tokens * width));
            Self { shape, sinks: sinks.then(|| random(rng, heads)), rope, tokens, inputs }
        };
        cases.into_iter().map(case).collect()
    }

    fn angle(position: usize, pair: usize) -> (f32, f32) {
        (position as f32 * 0.8f32.powi(pair as i32)).sin_cos()
    }

    fn rotated(&self, head: &[f32], position: usize) -> Vec<f32> {
        let mut result = head.to_vec();
        let (pairs, interleaved) = self.rope.unwrap_or_default();
        for pair in 0..pairs {
            let (a, b) = if interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            let (sin, cos) = Self::angle(position, pair);
            (result[a], result[b]) = (head[a] * cos - head[b] * sin, head[a] * sin + head[b] * cos);
        }
        result
    }

    fn reference(&self) -> Vec<f64> {
        let Attention { heads, kv_heads, head_dim, v_head_dim, scale, window, .. } = self.shape;
        let [queries, keys, values] = &self.inputs;
        let stored = |value: f32| f16::from_f32(value).to_f64();
        let keys: Vec<_> = keys
            .chunks(head_dim)
            .enumerate()
            .map(|(at, key)| self.rotated(key, at / kv_heads))
            .collect();
        let mut output = Vec::new();
        for (at, query) in queries.chunks(head_dim).enumerate() {
            let (position, head) = (at / heads, at % heads);
            let query = self.rotated(query, position);
            let mut total = self.sinks.as_ref().map_or(0.0, |sinks| f64::from(sinks[head]).exp());
            let mut sums = vec![0.0; v_head_dim];
            let lookahead = self.shape.lookahead.map_or(0, |lookahead| lookahead[position]);
            for seen in
                (position + 1).saturating_sub(window.unwrap_or(usize::MAX))..=position + lookahead
            {
                let index = seen * kv_heads + head / (heads / kv_heads);
                let score: f64 =
                    query.iter().zip(&keys[index]).map(|(&q, &k)| f64::from(q) * stored(k)).sum();
                let weight = (score * f64::from(scale)).exp();
                total += weight;
                sums.iter_mut()
                    .zip(&values[index * v_head_dim..])
                    .for_each(|(sum, &v)| *sum += weight * stored(v));
            }
            output.extend(sums.iter().map(|sum| sum / total));
        }
        output
    }

    /// Runs one batch, in which each cache is given the positions beside it.
    fn run(&self, cpu: &Cpu, batch: &mut [(&mut KvPages, Range<usize>)]) -> Vec<f32> {
        let positions: Vec<_> = batch.iter().flat_map(|(_, positions)| positions.clone()).collect();
        let [queries, keys, values] = self.inputs.each_ref().map(|input| {
            let width = input.len() / self.tokens;
            positions
                .iter()
                .flat_map(|position| &input[position * width..][..width])
                .copied()
                .collect::<Vec<_>>()
        });
        let (pairs, interleaved) = self.rope.unwrap_or_default();
        let mut table = Vec::new();
        for &position in &positions {
            table.extend((0..pairs).map(|pair| Self::angle(position, pair).1));
            table.extend((0..pairs).map(|pair| Self::angle(position, pair).0));
        }
        let rotation = self.rope.map(|_| Rotation { pairs, interleaved, table: &table });
        let attention = Attention { sinks: self.sinks.as_deref(), rotation, ..self.shape };
        let mut sequences = Vec::<Sequence>::new();
        for (pages, positions) in batch {
            let start = sequences.last().map_or(0, |last| last.rows.end);
            sequences.push(Sequence { rows: start..start + positions.len(), pages });
        }
        let mut output = vec![f32::NAN; positions.len() * attention.heads * attention.v_head_dim];
        cpu.append(&attention, &keys, &values, &mut sequences);
        cpu.attend(&attention, &queries, &sequences, &mut output);
        output
    }
}

#[test]
fn attention_matches_the_plain_softmax() {
    for (index, case) in Case::all().iter().enumerate() {
        let expected = case.reference();
        for cpu in cpus() {
            let found = case.run(&cpu, &mut [(&mut KvPages::default(), 0..case.tokens)]);
            assert_close(&found, &expected, 1e-5, &format!("{:?} case {index}", cpu.isa()));
        }
    }
}

fn empty(is_8bit: bool) -> KvPages {
    let mut pages = KvPages::default();
    if is_8bit {
        pages.use_8bit();
    }
    pages
}

#[test]
fn eight_bit_pages_stay_close_to_the_plain_softmax() {
    for (index, case) in Case::all().iter().enumerate() {
        let expected = case.reference();
        for cpu in cpus() {
            let found = case.run(&cpu, &mut [(&mut empty(true), 0..case.tokens)]);
            assert_close(&found, &expected, 0.03, &format!("{:?} case {index}", cpu.isa()));
        }
    }
}

#[test]
fn chunks_batches_forks_and_rewinds_change_no_bit() {
    let cases =
        [false, true].map(|is_8bit| Case::all().into_iter().map(move |case| (case, is_8bit)));
    for (case, is_8bit) in cases.into_iter().flatten() {
        for cpu in cpus() {
            let whole = case.run(&cpu, &mut [(&mut empty(is_8bit), 0..case.tokens)]);
            let width = whole.len() / case.tokens;
            let rows =
                |positions: Range<usize>| &whole[positions.start * width..positions.end * width];
            let mut first = empty(is_8bit);
            for positions in [0..1, 1..63, 63..64, 64..66, 66..140] {
                assert_eq!(case.run(&cpu, &mut [(&mut first, positions.clone())]), rows(positions));
            }
            let mut second = first.clone();
            second.truncate(130);
            // Other tokens in the fork must not show in the original, nor after the rewind.
            case.run(&cpu, &mut [(&mut second, 0..15)]);
            second.truncate(100);
            if let Some(window) = case.shape.window {
                first.forget_before(141 - window);
            }
            let both = case.run(&cpu, &mut [(&mut first, 140..141), (&mut second, 100..150)]);
            assert_eq!(both, [rows(140..141), rows(100..150)].concat());
            assert_eq!((first.tokens(), second.tokens()), (141, 150));
        }
    }
}

#[test]
fn rows_of_a_run_see_each_other() {
    for runs in [[0..0, 0..0, 0..150], [3..5, 20..90, 90..131]] {
        let end = |row| runs.iter().find(|run| run.contains(&row)).map_or(row + 1, |run| run.end);
        let lookahead = &*(0..150).map(|row| end(row) - 1 - row).collect::<Vec<_>>().leak();
        for mut case in Case::all() {
            case.shape.lookahead = Some(lookahead);
            for cpu in cpus() {
                let output = case.run(&cpu, &mut [(&mut KvPages::default(), 0..case.tokens)]);
                assert_close(&output, &case.reference(), 2e-5, &format!("{:?}", cpu.isa()));
            }
        }
    }
}
