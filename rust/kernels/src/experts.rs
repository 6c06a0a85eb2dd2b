//! MLPs, alone or as experts.
//!
//! Rows are sorted by expert, so that each expert's weights are read once however many rows
//! chose it, and the products of all experts form one job for the threads.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use crate::simd::{Kernel, LANES, Line, Simd};
use crate::{Activation, Cpu, ExpertChoice, Matrix, Product};

/// Copying fewer values than this takes less time than handing them to another thread.
const VALUES_PER_TASK: usize = 32 << 10;

#[derive(Clone)]
pub struct Projection {
    pub matrix: Arc<Matrix>,
    pub bias: Option<Arc<[f32]>>,
}

/// `down(activation(first(input), second(input)))`.
pub struct Mlp {
    first: Projection,
    second: Option<Projection>,
    down: Projection,
}

impl Mlp {
    /// `gate` is unset for an [`Activation`] that takes one operand, which is then `up`.
    pub fn new(gate: Option<Projection>, up: Projection, down: Projection) -> Self {
        match gate {
            Some(gate) => Self { first: gate, second: Some(up), down },
            None => Self { first: up, second: None, down },
        }
    }
}

/// An MLP, and the rows that go through it.
type Run<'a> = (&'a Mlp, Range<usize>);

thread_local! {
    static INTERMEDIATE: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
    static SORTED: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) };
}

/// Starts on a cache line, so that threads which write neighbouring panels share none.
fn room(scratch: &mut Vec<f32>, length: usize) -> &mut [f32] {
    scratch.resize(scratch.len().max(length + LANES), 0.0);
    let start = scratch.as_ptr().align_offset(size_of::<Line>());
    &mut scratch[start..start + length]
}

impl Projection {
    fn product<'a>(&'a self, output: &'a mut [f32]) -> Product<'a> {
        Product { bias: self.bias.as_deref(), ..Product::new(&self.matrix, output) }
    }
}

/// A product for each run, into consecutive parts of `output`, whose rows are `width` long.
fn products<'a>(
    runs: &'a [Run],
    width: usize,
    mut output: &'a mut [f32],
    product: impl Fn(&'a Mlp, &'a mut [f32]) -> Product<'a>,
) -> Vec<Product<'a>> {
    let of_run = |(mlp, rows): &'a Run| {
        let output = output.split_off_mut(..rows.len() * width).expect("room for each run");
        Product { rows: rows.clone(), ..product(mlp, output) }
    };
    runs.iter().map(of_run).collect()
}

impl Cpu {
    /// `output = mlp(input) + residual`.
    pub fn feed_forward(
        &self,
        mlp: &Mlp,
        activation: Activation,
        input: &[f32],
        residual: Option<&[f32]>,
        output: &mut [f32],
    ) {
        let runs = [(mlp, 0..output.len() / mlp.down.matrix.rows())];
        INTERMEDIATE.with_borrow_mut(|scratch| {
            let intermediate = self.intermediate(&runs, activation, input, scratch);
            self.multiply(intermediate, &mut [Product { residual, ..mlp.down.product(output) }]);
        });
    }

    /// Sends each row of `input` through the experts that it chose, which are shaped alike, and
    /// adds their weighted results to `output`. Every row has the same number of `choices`.
    pub fn add_experts(
        &self,
        experts: &[Mlp],
        activation: Activation,
        input: &[f32],
        choices: &[ExpertChoice],
        output: &mut [f32],
    ) {
        let width = experts[0].first.matrix.columns();
        assert_eq!(input.len(), output.len());
        let Some(per_row) = choices.len().checked_div(input.len() / width) else { return };
        let mut order: Vec<_> = (0..choices.len()).collect();
        order.sort_by_key(|&choice| choices[choice].expert);
        let mut places = vec![0; order.len()];
        order.iter().enumerate().for_each(|(place, &choice)| places[choice] = place);
        let runs = order.chunk_by(|&a, &b| choices[a].expert == choices[b].expert).map(|run| {
            let first = places[run[0]];
            (&experts[choices[run[0]].expert], first..first + run.len())
        });
        let runs: Vec<_> = runs.collect();

        SORTED.with_borrow_mut(|sorted| {
            let sorted = room(sorted, order.len() * width);
            let rows = VALUES_PER_TASK.div_ceil(width);
            INTERMEDIATE.with_borrow_mut(|scratch| {
                let intermediate = if input.len() == width {
                    // Every expert takes the one row, which is then encoded only once.
                    let runs: Vec<_> =
                        order.iter().map(|&it| (&experts[choices[it].expert], 0..1)).collect();
                    self.intermediate(&runs, activation, input, scratch)
                } else {
                    self.pool.for_chunks(sorted, rows * width, |task, sorted| {
                        for (row, choice) in
                            sorted.chunks_exact_mut(width).zip(&order[task * rows..])
                        {
                            row.copy_from_slice(&input[choice / per_row * width..][..width]);
                        }
                    });
                    self.intermediate(&runs, activation, sorted, scratch)
                };
                let down = &mut products(&runs, width, sorted, |mlp, to| mlp.down.product(to));
                self.multiply(intermediate, down);
            });
            let (results, rows) = (&*sorted, rows.div_ceil(per_row));
            self.pool.for_chunks(output, rows * width, |task, output| {
                for (row, sums) in (task * rows..).zip(output.chunks_exact_mut(width)) {
                    for choice in row * per_row..(row + 1) * per_row {
                        let values = &results[places[choice] * width..][..width];
                        self.run(AddWeighted { values, weight: choices[choice].weight, sums });
                    }
                }
            });
        });
    }

    /// The activated intermediate values of all runs, one after another.
    fn intermediate<'a>(
        &self,
        runs: &[Run],
        activation: Activation,
        input: &[f32],
        scratch: &'a mut Vec<f32>,
    ) -> &'a [f32] {
        let rows: usize = runs.iter().map(|(_, rows)| rows.len()).sum();
        let width = runs[0].0.first.matrix.rows();
        let intermediate = room(scratch, rows * width);
        let activated = &mut products(runs, width, intermediate, |mlp, output| Product {
            activation: Some(activation),
            up: mlp.second.as_ref().map(|up| (&*up.matrix, up.bias.as_deref())),
            ..mlp.first.product(output)
        });
        self.multiply(input, activated);
        intermediate
    }
}

struct AddWeighted<'a> {
    values: &'a [f32],
    weight: f32,
    sums: &'a mut [f32],
}

impl Kernel for AddWeighted<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, _: S) {
        for (sum, value) in self.sums.iter_mut().zip(self.values) {
            *sum += self.weight * value;
        }
    }
}
