//! Products of input rows with weight matrices.

mod dense;
mod input;
mod integer;

use std::ops::Range;

use self::input::{Encoding, Input};
use crate::Cpu;
use crate::matrix::{Code, Float, Layout, Matrix, PANEL_ROWS, TILES};
use crate::pool::Disjoint;
use crate::simd::{Kernel, LANES, Line, Simd};

/// Encoded inputs that meet every panel before the next are taken: half of a small L2 cache.
const STRIP_BYTES: usize = 384 << 10;
/// Strips are multiples of this, which every tile height divides.
const STRIP_ROWS: usize = 24;
/// How far ahead of the weights in use to prefetch, in lines.
const LOOKAHEAD: usize = 48;

/// `output = input[rows] * matrix^T + bias + residual`.
pub struct Product<'a> {
    pub matrix: &'a Matrix,
    pub rows: Range<usize>,
    /// One value for each output column.
    pub bias: Option<&'a [f32]>,
    /// Shaped like `output`.
    pub residual: Option<&'a [f32]>,
    pub output: &'a mut [f32],
}

impl<'a> Product<'a> {
    /// Over as many of the first input rows as `output` has room for.
    pub fn new(matrix: &'a Matrix, output: &'a mut [f32]) -> Self {
        Self { matrix, rows: 0..output.len() / matrix.rows(), bias: None, residual: None, output }
    }
}

/// A product in a form that threads can share.
struct Job<'a> {
    matrix: &'a Matrix,
    rows: Range<usize>,
    bias: Option<&'a [f32]>,
    residual: Option<&'a [f32]>,
    output: Disjoint<'a, f32>,
    /// This job's numbers among all items of work. An item is one strip by one panel.
    items: Range<usize>,
}

impl Cpu {
    /// Computes several products of one input, which is encoded once. Against quantised weights
    /// it is rounded to 8 bits in blocks of 32; against bfloat16 ones, where the CPU has that dot
    /// product, to bfloat16.
    pub fn multiply(&self, input: &[f32], products: &mut [Product]) {
        let Some(columns) = products.first().map(|product| product.matrix.columns()) else {
            return;
        };
        let mut encodings = Vec::with_capacity(1);
        for product in products.iter() {
            assert_eq!(product.matrix.columns(), columns);
            assert_eq!(product.output.len(), product.rows.len() * product.matrix.rows());
            assert!(product.rows.end * columns <= input.len());
            let encoding = Encoding::for_layout(product.matrix.layout, self.isa);
            if !encodings.contains(&encoding) {
                encodings.push(encoding);
            }
        }
        for encoding in encodings {
            let matching = |product: &&mut Product| {
                Encoding::for_layout(product.matrix.layout, self.isa) == encoding
            };
            let products = products.iter_mut().filter(matching);
            Input::with(self, input, columns, encoding, |input| {
                self.multiply_encoded(input, products)
            });
        }
    }

    fn multiply_encoded<'a, 'b: 'a>(
        &self,
        input: &Input,
        products: impl Iterator<Item = &'a mut Product<'b>>,
    ) {
        let strip = (STRIP_BYTES / input.row_bytes()).next_multiple_of(STRIP_ROWS).max(STRIP_ROWS);
        let mut count = 0;
        let jobs: Vec<_> = products
            .map(|Product { matrix, rows, bias, residual, output }| {
                let first = count;
                count += rows.len().div_ceil(strip) * matrix.rows().div_ceil(PANEL_ROWS);
                let output = Disjoint::new(output);
                Job {
                    matrix,
                    rows: rows.clone(),
                    bias: *bias,
                    residual: *residual,
                    output,
                    items: first..count,
                }
            })
            .collect();
        self.pool.run(count, &|items| {
            for item in items {
                let job = &jobs[jobs.partition_point(|job| job.items.end <= item)];
                let panels = job.matrix.rows().div_ceil(PANEL_ROWS);
                let (strip_index, panel) =
                    ((item - job.items.start) / panels, (item - job.items.start) % panels);
                let first = job.rows.start + strip_index * strip;
                self.run(Item { job, input, panel, rows: first..job.rows.end.min(first + strip) });
            }
        });
    }
}

struct Item<'a> {
    job: &'a Job<'a>,
    input: &'a Input<'a>,
    panel: usize,
    rows: Range<usize>,
}

/// The results of `ROWS` input rows for one panel.
type Sums<const ROWS: usize> = [[[f32; LANES]; TILES]; ROWS];

/// The operands of a pass over one panel.
#[derive(Clone, Copy)]
struct Pass<'a, const ROWS: usize> {
    panel: &'a [Line],
    inputs: [&'a [u32]; ROWS],
    /// The distance in lines at which to prefetch.
    lookahead: usize,
}

impl Kernel for Item<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        let mut row = self.rows.start;
        while row < self.rows.end {
            // A spare row in a tile costs less than a second pass over the weights.
            row += match self.rows.end - row {
                1 => self.pass::<S, 1>(simd, row),
                2 => self.pass::<S, 2>(simd, row),
                5 | 6 if const { S::ROOMY } => self.pass::<S, 6>(simd, row),
                7.. if const { S::ROOMY } => self.pass::<S, 8>(simd, row),
                _ => self.pass::<S, 4>(simd, row),
            };
        }
    }
}

impl Item<'_> {
    /// Returns how many rows it covered.
    #[inline(always)]
    fn pass<S: Simd, const ROWS: usize>(&self, simd: S, first: usize) -> usize {
        let count = ROWS.min(self.rows.end - first);
        let panel = self.job.matrix.panel(self.panel);
        let inputs = std::array::from_fn(|row| self.input.row(first + row.min(count - 1)));
        // Later passes find this panel in the cache, and so fetch the next one.
        let lookahead = if first == self.rows.start { LOOKAHEAD } else { panel.len() };
        let pass = Pass::<ROWS> { panel, inputs, lookahead };
        let sums = match self.job.matrix.layout {
            #[cfg(target_arch = "x86_64")]
            Layout::Dense(_) if const { S::ROOMY } && self.input.encoding() == Encoding::Bf16 => {
                // SAFETY: inputs are encoded so only where the CPU has AVX-512 BF16.
                unsafe { dense::bf16_pairs(pass) }
            }
            Layout::Dense(Float::F32) => simd.run(dense::Dense(dense::F32, pass)),
            Layout::Dense(Float::F16) => simd.run(dense::Dense(dense::F16, pass)),
            Layout::Dense(Float::Bf16) => simd.run(dense::Dense(dense::Bf16, pass)),
            Layout::Grouped(groups) if groups.code == Code::Mxfp8 => {
                simd.run(dense::Dense(dense::Mxfp8, pass))
            }
            Layout::Grouped(groups) => integer::multiply(simd, groups, pass),
        };
        for (row, sums) in (first..).zip(&sums[..count]) {
            self.store(simd, row, sums);
        }
        count
    }

    #[inline(always)]
    fn store<S: Simd>(&self, simd: S, row: usize, sums: &[[f32; LANES]; TILES]) {
        let Job { matrix, rows, bias, residual, output, .. } = self.job;
        let row_start = (row - rows.start) * matrix.rows();
        for (first, sums) in (self.panel * PANEL_ROWS..matrix.rows()).step_by(LANES).zip(sums) {
            let end = matrix.rows().min(first + LANES);
            let mut sums = simd.load(sums);
            if let Some(bias) = bias {
                sums = simd.add(sums, simd.load_some(&bias[first..end]));
            }
            if let Some(residual) = residual {
                sums =
                    simd.add(sums, simd.load_some(&residual[row_start + first..row_start + end]));
            }
            // SAFETY: this row of this panel belongs to this item alone.
            simd.store_some(unsafe { output.slice(row_start + first..row_start + end) }, sums);
        }
    }
}

/// The sums of some of a panel's tiles, for a kernel that takes `N` tiles at a time.
trait Tiled<const ROWS: usize>: Copy {
    fn tiles<S: Simd, const N: usize>(self, simd: S, first_tile: usize) -> [[S::Floats; N]; ROWS];

    #[inline(always)]
    fn panel<S: Simd>(self, simd: S) -> Sums<ROWS> {
        let mut sums = [[[0.0; LANES]; TILES]; ROWS];
        if const { S::ROOMY || ROWS == 1 } {
            for (sums, vectors) in sums.iter_mut().zip(self.tiles::<S, TILES>(simd, 0)) {
                *sums = [simd.lanes(vectors[0]), simd.lanes(vectors[1])];
            }
        } else {
            for tile in 0..TILES {
                for (sums, [vector]) in sums.iter_mut().zip(self.tiles::<S, 1>(simd, tile)) {
                    sums[tile] = simd.lanes(vector);
                }
            }
        }
        sums
    }
}

/// Loads one tile's half of a table with an entry for each row of a panel.
#[inline(always)]
fn load_table<S: Simd>(simd: S, float: Float, table: &[Line], tile: usize) -> S::Floats {
    let halves: &[[u16; LANES]; TILES] = bytemuck::cast_ref(&table[0]);
    match float {
        Float::Bf16 => simd.load_bf16(&halves[tile]),
        Float::F16 => simd.load_f16(&halves[tile]),
        Float::F32 => simd.with_bits(simd.load_words(&table[tile])),
    }
}

#[inline(always)]
fn prefetch<S: Simd>(simd: S, lines: &[Line], lookahead: usize) {
    for index in 0..lines.len() {
        simd.prefetch(lines.as_ptr().wrapping_add(index + lookahead));
    }
}
