//! A tower's position embeddings: a learned table, and RoPE over rows and columns.

use mlx_rs::{Array, Dtype};

use crate::error::Result;
use crate::layers::Embedding;
use crate::mlx::ffi;
use crate::ops::RopeTable;

/// A patch's row and column.
type Place = [usize; 2];

pub(super) enum PositionEmbedding {
    /// A square table of this side, interpolated over the view.
    Interpolated(Embedding, usize, Interpolation),
    /// So many entries for columns, then as many for rows. A patch gets one of each.
    ByAxis(Embedding, usize),
}

#[derive(Clone, Copy)]
pub(super) enum Interpolation {
    /// The table's corners lie on the view's corner patches.
    Bilinear,
    /// The table's edges lie on the view's edges.
    Bicubic,
}

impl Interpolation {
    /// The entries along one axis, with their weights, that make place `at` of `count`.
    fn taps(self, at: usize, count: usize, side: usize) -> Vec<(usize, f32)> {
        let (point, offsets) = match self {
            Self::Bilinear => ((at * (side - 1)) as f32 / (count - 1).max(1) as f32, 0..=1),
            Self::Bicubic => ((at as f32 + 0.5) * side as f32 / count as f32 - 0.5, -1..=2),
        };
        let tap = |offset: i8| {
            let entry = point.floor() + f32::from(offset);
            let x = (point - entry).abs();
            // Keys' kernel, as sharp as PyTorch makes it.
            let weight = match self {
                Self::Bilinear => 1.0 - x,
                Self::Bicubic if x <= 1.0 => (1.25 * x - 2.25) * x * x + 1.0,
                Self::Bicubic => -0.75 * (x - 1.0) * (x - 2.0) * (x - 2.0),
            };
            ((entry as usize).min(side - 1), weight)
        };
        offsets.map(tap).collect()
    }
}

impl PositionEmbedding {
    /// `[places, width]`, in float32.
    pub(super) fn forward(&self, places: &[Place]) -> Result<Array> {
        let extent = places.last().map_or([1, 1], |last| last.map(|at| at + 1));
        match *self {
            Self::ByAxis(ref table, side) => {
                weighted_sum(table, places, 2, |tap, [row, column]| {
                    ([column, row][tap].min(side - 1) + tap * side, 1.0)
                })
            }
            Self::Interpolated(ref table, side, _) if extent == [side; 2] => {
                weighted_sum(table, places, 1, |_, [row, column]| (row * side + column, 1.0))
            }
            Self::Interpolated(ref table, side, interpolation) => {
                let [rows, columns] = extent.map(|count| {
                    (0..count).map(|at| interpolation.taps(at, count, side)).collect::<Vec<_>>()
                });
                let reach = rows[0].len();
                weighted_sum(table, places, reach * reach, |tap, [row, column]| {
                    let (down, across) = (rows[row][tap / reach], columns[column][tap % reach]);
                    (down.0 * side + across.0, down.1 * across.1)
                })
            }
        }
    }
}

/// `entry` gives a row of the table and its weight, for each of so many `taps` of each place.
fn weighted_sum(
    table: &Embedding,
    places: &[Place],
    taps: usize,
    entry: impl Fn(usize, Place) -> (usize, f32),
) -> Result<Array> {
    let (count, mut sum) = (ffi::dim(places.len()), Array::from_f32(0.0));
    for tap in 0..taps {
        let entries = places.iter().map(|&place| entry(tap, place));
        let (rows, weights): (Vec<_>, Vec<_>) = entries.map(|(row, it)| (row as u32, it)).unzip();
        let rows = table.forward(&Array::from_slice(&rows, &[count]))?.as_dtype(Dtype::Float32)?;
        sum = sum.add(rows.multiply(Array::from_slice(&weights, &[count, 1]))?)?;
        // One at a time, since each term is as large as the hidden state.
        ffi::evaluate([&sum])?;
    }
    Ok(sum)
}

/// Of a [`Place`].
#[derive(Clone, Copy)]
pub(crate) enum Axis {
    Row = 0,
    Column = 1,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum PairLayout {
    /// A pair has a dimension in each half of the head, and one axis's pairs follow the other's.
    Halves,
    /// A pair is two neighbours, and the axes alternate.
    Interleaved,
}

/// RoPE in which half of a head's pairs follow the row, and half the column.
pub(crate) struct VisionRope {
    /// For each pair: its axis of a [`Place`], and its `inv_freq`.
    pairs: Vec<(usize, f64)>,
    interleaved: bool,
}

impl VisionRope {
    /// The first pair follows the axis `first`.
    pub(crate) fn new(head_dim: usize, theta: f64, first: Axis, layout: PairLayout) -> Self {
        assert!(head_dim.is_multiple_of(4));
        let per_axis = head_dim / 4;
        let pair = |index: usize| {
            let (turn, step) = match layout {
                PairLayout::Halves => (index / per_axis, index % per_axis),
                PairLayout::Interleaved => (index % 2, index / 2),
            };
            ((first as usize + turn) % 2, theta.powf(-(step as f64) / per_axis as f64))
        };
        let pairs = (0..2 * per_axis).map(pair).collect();
        Self { pairs, interleaved: layout == PairLayout::Interleaved }
    }

    pub(crate) fn table(&self, places: &[Place]) -> RopeTable {
        let rows = places.iter().flat_map(|place| {
            let angles = self.pairs.iter().map(|&(axis, inv_freq)| place[axis] as f64 * inv_freq);
            angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32)
        });
        RopeTable { pairs: self.pairs.len(), interleaved: self.interleaved, values: rows.collect() }
    }
}
