use exo_kernels::RowPages;
use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::{assert_close, cpus, random};

/// Heads, their width, and rows.
const SIZES: [(usize, usize, usize); 4] = [(1, 2, 1), (3, 22, 7), (9, 83, 131), (8, 128, 64)];

fn dot(a: &[f32], b: &[f32]) -> f64 {
    a.iter().zip(b).map(|(&a, &b)| f64::from(a) * f64::from(b)).sum()
}

#[test]
fn attention_to_rows_is_a_softmax_with_a_sink() {
    let rng = &mut StdRng::seed_from_u64(1);
    for (heads, width, count) in SIZES {
        let [queries, values, sinks] =
            [heads * width, count * width, heads].map(|size| random(rng, size));
        let rows: Vec<_> = values.chunks(width).collect();
        let mut expected = Vec::new();
        for (query, &sink) in queries.chunks(width).zip(&sinks) {
            let weights: Vec<_> = rows.iter().map(|row| (0.5 * dot(query, row)).exp()).collect();
            let total = weights.iter().sum::<f64>() + f64::from(sink).exp();
            expected.extend((0..width).map(|at| {
                let terms = rows.iter().zip(&weights);
                terms.map(|(row, weight)| f64::from(row[at]) * weight / total).sum::<f64>()
            }));
        }
        for cpu in cpus() {
            let mut found = vec![f32::NAN; queries.len()];
            cpu.attend_to_rows(&queries, &rows, &sinks, 0.5, &mut found);
            assert_close(&found, &expected, 1e-5, &format!("{:?} {width}", cpu.isa()));
        }
    }
}

#[test]
fn pages_and_their_clones_each_keep_their_own_rows() {
    let rng = &mut StdRng::seed_from_u64(3);
    let mut lists = vec![(RowPages::default(), Vec::<Vec<f32>>::new(), 0)];
    for _ in 0..400 {
        let mut list = lists[rng.gen_range(lists.len().saturating_sub(3)..lists.len())].clone();
        let (pages, rows, first) = &mut list;
        let at = rng.gen_range(*first..=rows.len());
        match rng.gen_range(0..8) {
            0 => {
                pages.truncate(at);
                rows.truncate(at);
            }
            1 => {
                pages.forget_before(at);
                *first = at;
            }
            _ => (0..rng.gen_range(1..9)).for_each(|_| {
                rows.push(random(rng, 3));
                pages.push(&rows[rows.len() - 1]);
            }),
        }
        lists.push(list);
    }
    for (pages, rows, first) in &lists {
        assert!((*first..rows.len()).all(|index| pages.row(index) == rows[index]));
    }
}
