//! Products of input rows with weight matrices.
//!
//! A product is divided into [`Task`]s: a strip of input rows by a few panels. A task goes through
//! the columns one *span* at a time, and adds each span's result to its [`Sums`], so the span's
//! weights stay in the L1 cache while every row of the strip meets them. All kernels for a format
//! add in the same order, which is why a row's result does not depend on its batch.

mod dense;
mod input;
mod integer;
mod pairs;
mod prefetch;
mod task;
pub(crate) mod tiles;

use std::cell::RefCell;
use std::ops::Range;

use self::input::VALUES_PER_TASK;
pub(crate) use self::input::{Encoding, Input};
use self::task::STREAMED_ROWS;
pub(crate) use self::task::{Sums, Task};
use crate::matrix::{Matrix, PANEL_ROWS};
use crate::pool::{Claims, Disjoint};
use crate::simd::{Kernel, LANES, Simd, prefetch_far, prefetch_to_write};
use crate::{Activation, Cpu};

/// The most rows in a strip, whose sums must stay in the L1 cache.
const STRIP_ROWS: usize = 144;
/// A strip is a whole number of AMX's tiles, and otherwise the strips are equal, so that each
/// thread tends to keep the same rows from one product to the next.
const STRIP_STEP: usize = 16;
/// How many panels a product of few rows reads at once. One stream does not keep memory busy.
const STREAMS: usize = 4;

/// `output = activation(input[rows] * matrix^T + bias) + residual`.
pub struct Product<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
    /// One value for each output column.
    pub bias: Option<&'a [f32]>,
    pub activation: Option<Activation>,
    /// For a gated activation: the matrix and bias of its second operand, shaped like the first.
    pub up: Option<(&'a Matrix, Option<&'a [f32]>)>,
    /// Shaped like `output`.
    pub residual: Option<&'a [f32]>,
    pub output: &'a mut [f32],
}

impl<'a> Product<'a> {
    /// Over as many of the first input rows as `output` has room for.
    pub fn new(matrix: &'a Matrix, output: &'a mut [f32]) -> Self {
        let rows = 0..output.len() / matrix.rows();
        Self { matrix, rows, bias: None, activation: None, up: None, residual: None, output }
    }

    fn matrices(&self) -> impl Iterator<Item = &'a Matrix> + use<'a> {
        [self.matrix].into_iter().chain(self.up.map(|(matrix, _)| matrix))
    }
}

#[derive(Clone, Copy)]
struct Operand<'a> {
    matrix: &'a Matrix,
    bias: Option<&'a [f32]>,
    /// The number of its input's encoding.
    input: usize,
}

/// A product in a form that threads can share.
struct Job<'a> {
    first: Operand<'a>,
    up: Option<Operand<'a>>,
    rows: Range<usize>,
    activation: Option<Activation>,
    residual: Option<&'a [f32]>,
    output: Disjoint<'a, f32>,
    strip_rows: usize,
    /// A strip has this many tasks. Each takes every so many panels, so that the next task goes on
    /// reading where each of this one's panels ends.
    stride: usize,
    /// This job's numbers among the tasks of all jobs.
    tasks: Range<usize>,
}

thread_local! {
    static SUMS: RefCell<Vec<Sums>> = const { RefCell::new(Vec::new()) };
}

impl Cpu {
    /// Computes several products of one input, which is encoded once: see [`Encoding`].
    pub fn multiply(&self, input: &[f32], products: &mut [Product]) {
        let Some(columns) = products.first().map(|product| product.matrix.columns()) else {
            return;
        };
        let mut encodings = Vec::with_capacity(1);
        for product in products.iter() {
            assert_eq!(product.output.len(), product.rows.len() * product.matrix.rows());
            assert!(product.rows.end * columns <= input.len());
            assert_eq!(product.up.is_some(), product.activation.is_some_and(Activation::is_gated));
            for matrix in product.matrices() {
                assert_eq!((matrix.rows(), matrix.columns()), (product.matrix.rows(), columns));
                let encoding = Encoding::for_layout(matrix.layout);
                if !encodings.contains(&encoding) {
                    encodings.push(encoding);
                }
            }
        }
        let jobs = self.jobs(&encodings, products);
        let count = jobs.last().map_or(0, |job| job.tasks.end);
        let work = |inputs: &[Input], claims: Claims| {
            SUMS.with_borrow_mut(|sums| {
                for task in claims.flatten() {
                    let job = &jobs[jobs.partition_point(|job| job.tasks.end <= task)];
                    job.run(self, inputs, task - job.tasks.start, sums);
                }
            });
        };
        if input.len() <= VALUES_PER_TASK {
            // Each thread encodes a small input for itself, which is quicker than waiting for one
            // thread to do it and then fetching the result from that core's cache.
            self.pool.run_by_thread(count, &|claims| {
                Input::with(self, input, columns, &encodings, |inputs| work(inputs, claims));
            });
        } else {
            Input::with(self, input, columns, &encodings, |inputs| {
                self.pool.run_by_thread(count, &|claims| work(inputs, claims));
            });
        }
    }

    fn jobs<'a>(&self, encodings: &[Encoding], products: &'a mut [Product]) -> Vec<Job<'a>> {
        let operand = |(matrix, bias): (&'a Matrix, _)| {
            let encoding = Encoding::for_layout(matrix.layout);
            let input = encodings.iter().position(|&made| made == encoding);
            Operand { matrix, bias, input: input.expect("every encoding is made") }
        };
        // Larger tasks must still leave several for each thread. `Streams` wants a power of two.
        let all_panels: usize = products.iter().map(|product| product.matrix.panels()).sum();
        let streams = 1 << (all_panels / (4 * self.threads())).clamp(1, STREAMS).ilog2();
        let mut jobs = Vec::<Job>::with_capacity(products.len());
        for Product { matrix, rows, bias, activation, up, residual, output } in products {
            let strips = rows.len().div_ceil(STRIP_ROWS);
            let stride =
                matrix.panels().div_ceil(if rows.len() <= STREAMED_ROWS { streams } else { 1 });
            let first_task = jobs.last().map_or(0, |job| job.tasks.end);
            jobs.push(Job {
                first: operand((matrix, *bias)),
                up: up.map(operand),
                rows: rows.clone(),
                activation: *activation,
                residual: *residual,
                output: Disjoint::new(output),
                strip_rows: rows.len().div_ceil(strips.max(1)).next_multiple_of(STRIP_STEP),
                stride,
                tasks: first_task..first_task + strips * stride,
            });
        }
        jobs
    }
}

impl Job<'_> {
    fn run(&self, cpu: &Cpu, inputs: &[Input], task: usize, sums: &mut Vec<Sums>) {
        let first_row = self.rows.start + task / self.stride * self.strip_rows;
        let rows = first_row..self.rows.end.min(first_row + self.strip_rows);
        let panels = (task % self.stride..self.first.matrix.panels()).step_by(self.stride);
        let count = panels.len() * rows.len();
        sums.clear();
        sums.resize(count * (1 + usize::from(self.up.is_some())), Sums::default());
        for (operand, sums) in [self.first].iter().chain(&self.up).zip(sums.chunks_mut(count)) {
            let (matrix, input) = (operand.matrix.view(), &inputs[operand.input]);
            cpu.accumulate(Task {
                matrix,
                panels: panels.clone(),
                input,
                rows: rows.clone(),
                sums,
            });
            for (panel, sums) in panels.clone().zip(sums.chunks_mut(rows.len())) {
                let Some(factors) = operand.matrix.factors.get(panel) else { break };
                for Sums(sums) in sums {
                    let pairs = sums.as_flattened_mut().iter_mut().zip(factors.as_flattened());
                    pairs.for_each(|(sum, factor)| *sum *= factor);
                }
            }
        }
        let (firsts, ups) = sums.split_at(count);
        for (index, panel) in panels.enumerate() {
            let own = index * rows.len()..(index + 1) * rows.len();
            let (firsts, ups) = (&firsts[own.clone()], ups.get(own).unwrap_or_default());
            cpu.run(Store { job: self, panel, first_row, firsts, ups });
        }
    }
}

/// Finishes one panel's results for a strip.
struct Store<'a> {
    job: &'a Job<'a>,
    panel: usize,
    first_row: usize,
    firsts: &'a [Sums],
    /// Empty unless the activation is gated.
    ups: &'a [Sums],
}

impl Kernel for Store<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let Job { first, up, rows, activation, residual, output, .. } = self.job;
        let width = first.matrix.rows();
        let starts =
            (self.panel * PANEL_ROWS..width.min((self.panel + 1) * PANEL_ROWS)).step_by(LANES);
        let mut biases = [Sums::default(); 2];
        for (bias, operand) in biases.iter_mut().zip([Some(*first), *up]) {
            if let Some(values) = operand.and_then(|operand| operand.bias) {
                for (lanes, start) in bias.0.iter_mut().zip(starts.clone()) {
                    *lanes = simd.lanes(simd.load_some(&values[start..]));
                }
            }
        }
        for (index, sums) in self.firsts.iter().enumerate() {
            let row_start = (self.first_row + index - rows.start) * width;
            for (tile, start) in starts.clone().enumerate() {
                let place = row_start + start..row_start + width.min(start + LANES);
                // The next task's, whose lines are too far apart for the CPU to foresee.
                let next = place.start + PANEL_ROWS;
                prefetch_to_write(output.as_ptr().wrapping_add(next).cast());
                let mut value = simd.add(simd.load(&sums.0[tile]), simd.load(&biases[0].0[tile]));
                if let Some(activation) = activation {
                    let up = self.ups.get(index).unwrap_or(sums);
                    let up = simd.add(simd.load(&up.0[tile]), simd.load(&biases[1].0[tile]));
                    value = activation.apply(simd, value, up);
                }
                if let Some(residual) = residual {
                    prefetch_far(residual.as_ptr().wrapping_add(next).cast());
                    value = simd.add(value, simd.load_some(&residual[place.clone()]));
                }
                // SAFETY: this row of this panel belongs to this task alone.
                simd.store_some(unsafe { output.slice(place) }, value);
            }
        }
    }
}
