use exo_kernels::{Cpu, Indexer, Isa, LatentAttention, LatentPages, Visible};
use half::f16;
use rand::SeedableRng;
use rand::rngs::StdRng;

use crate::{assert_close, cpus, random};

const TOKENS: usize = 700;

/// Values that half precision holds exactly, and pages of them.
fn cached(rng: &mut StdRng, width: usize) -> (Vec<f32>, LatentPages) {
    let values = random(rng, TOKENS * width);
    let values: Vec<_> = values.into_iter().map(|value| f16::from_f32(value).to_f32()).collect();
    let (cpu, mut pages) = (Cpu::new(Isa::best(), 1), LatentPages::default());
    values.chunks(width).for_each(|token| cpu.append_latent(&mut pages, token));
    (values, pages)
}

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(a, b)| f64::from(*a) * f64::from(*b)).sum()
}

fn positions(visible: Visible) -> Vec<usize> {
    match visible {
        Visible::First(_, count) => (0..count).collect(),
        Visible::Chosen(_, positions) => positions.iter().map(|&at| at as usize).collect(),
    }
}

fn attend(cpu: &Cpu, shape: &LatentAttention, queries: [&[f32]; 2], rows: &[Visible]) -> Vec<f32> {
    let mut output = vec![f32::NAN; queries[0].len()];
    cpu.attend_latents(shape, queries, rows, &mut output);
    output
}

#[test]
fn attention_matches_the_reference_and_a_row_does_not_depend_on_its_batch() {
    let rng = &mut StdRng::seed_from_u64(11);
    for (heads, kv_lora_rank, qk_rope_head_dim, scale) in
        [(1, 1, 2, 1.0), (20, 48, 16, 0.4), (35, 37, 6, 9.0)]
    {
        let shape = LatentAttention { heads, kv_lora_rank, qk_rope_head_dim, scale };
        let width = kv_lora_rank + qk_rope_head_dim;
        let (values, pages) = cached(rng, width);
        let chosen: Vec<_> = (2..TOKENS as u32).step_by(3).collect();
        let mut rows =
            [1, 128, TOKENS, 129, 77].map(|count| Visible::First(&pages, count)).to_vec();
        rows.push(Visible::Chosen(&pages, &chosen));
        let [latent, positional] =
            [kv_lora_rank, qk_rope_head_dim].map(|width| random(rng, heads * rows.len() * width));

        let mut expected = Vec::new();
        let queries = latent.chunks(kv_lora_rank).zip(positional.chunks(qk_rope_head_dim));
        for ((latent, positional), visible) in queries.zip(rows.iter().cycle()) {
            let query = [latent, positional].concat();
            let tokens = positions(*visible).into_iter().map(|at| &values[at * width..][..width]);
            let weighted: Vec<_> = tokens
                .map(|token| ((dot(&query, token) * f64::from(scale)).exp(), token))
                .collect();
            let sum: f64 = weighted.iter().map(|(weight, _)| weight).sum();
            expected.extend((0..kv_lora_rank).map(|at| {
                weighted.iter().map(|(weight, token)| weight * f64::from(token[at])).sum::<f64>()
                    / sum
            }));
        }
        for cpu in cpus() {
            let together = attend(&cpu, &shape, [&latent, &positional], &rows);
            assert_close(&together, &expected, 1e-4, &format!("{:?}, {heads} heads", cpu.isa()));
            let one_thread = Cpu::new(cpu.isa(), 1);
            for row in 0..rows.len() {
                let of_row = |values: &[f32], width| -> Vec<f32> {
                    values.chunks(width).skip(row).step_by(rows.len()).flatten().copied().collect()
                };
                let queries =
                    [of_row(&latent, kv_lora_rank), of_row(&positional, qk_rope_head_dim)];
                let alone =
                    attend(&one_thread, &shape, [&queries[0], &queries[1]], &rows[row..=row]);
                assert_eq!(alone, of_row(&together, kv_lora_rank));
            }
        }
    }
}

#[test]
fn a_fork_keeps_its_tokens_when_the_other_is_cut_and_continued() {
    let cpu = Cpu::new(Isa::best(), 1);
    let (values, original) = cached(&mut StdRng::seed_from_u64(12), 3);
    let shape = LatentAttention { heads: 1, kv_lora_rank: 2, qk_rope_head_dim: 1, scale: 1.0 };
    let read = |pages: &LatentPages, position: usize| {
        attend(&cpu, &shape, [&[0.0; 2], &[0.0]], &[Visible::Chosen(pages, &[position as u32])])
    };
    for cut in [0, 64, 100] {
        let mut fork = original.clone();
        fork.truncate(cut);
        cpu.append_latent(&mut fork, &[1e9, 2.0, 3.0]);
        assert_eq!(fork.tokens(), cut + 1);
        assert_eq!(read(&fork, cut), [65504.0, 2.0]);
        assert_eq!(read(&original, cut), values[3 * cut..][..2]);
    }
}

#[test]
fn the_indexer_keeps_the_best_tokens_and_the_later_of_equals() {
    let rng = &mut StdRng::seed_from_u64(13);
    // With one head, half of all scores are zero.
    for (heads, width, top_k) in [(1, 5, 400), (1, 5, 1), (19, 37, 40), (32, 16, 130)] {
        let (keys, pages) = cached(rng, width);
        let even: Vec<_> = (0..TOKENS as u32).step_by(2).collect();
        let mut rows =
            [top_k + 1, 0, top_k, TOKENS, 513].map(|count| Visible::First(&pages, count)).to_vec();
        rows.push(Visible::Chosen(&pages, &even));
        let queries = random(rng, rows.len() * heads * width);
        let weights = random(rng, rows.len() * heads);
        let best = |(row, visible): (usize, &Visible)| -> Vec<u32> {
            let score = |at: usize| -> f64 {
                let heads = queries.chunks(width).zip(&weights).skip(row * heads).take(heads);
                let key = &keys[at * width..][..width];
                heads.map(|(query, weight)| dot(query, key).max(0.0) * f64::from(*weight)).sum()
            };
            let mut ranked: Vec<_> =
                positions(*visible).into_iter().map(|at| (score(at), at)).collect();
            ranked.sort_by(|a, b| b.partial_cmp(a).unwrap());
            let mut kept: Vec<_> = ranked.iter().take(top_k).map(|(_, at)| *at as u32).collect();
            kept.sort_unstable();
            kept
        };
        let expected: Vec<_> = rows.iter().enumerate().map(best).collect();
        for cpu in cpus() {
            let found = cpu.choose_tokens(
                &Indexer { heads, head_dim: width, top_k },
                &queries,
                &weights,
                &rows,
            );
            assert_eq!(found, expected, "{:?}, {heads} heads", cpu.isa());
        }
    }
}
