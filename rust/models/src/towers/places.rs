//! How a tower tells its patches where they are: by a learned table, and by rotation.

use mlx_rs::{Array, Dtype};

use crate::config::Config;
use crate::layers::{Angles, Embedding};
use crate::{Error, Result, ffi};

/// A patch's row and column.
type Place = [usize; 2];

pub(super) enum Positions {
    /// A square table of this side, stretched over the view.
    Stretched(Embedding, usize, Blend),
    /// So many entries for columns, then as many for rows. A patch gets one of each.
    ByAxis(Embedding, usize),
}

#[derive(Clone, Copy)]
pub(super) enum Blend {
    /// The table's corners lie on the view's corner patches.
    Linear,
    /// The table's edges lie on the view's edges.
    Cubic,
}

impl Blend {
    /// The entries along one axis, with their weights, that make place `at` of `count`.
    fn taps(self, at: usize, count: usize, side: usize) -> Vec<(usize, f32)> {
        let (point, offsets) = match self {
            Self::Linear => ((at * (side - 1)) as f32 / (count - 1).max(1) as f32, 0..=1),
            Self::Cubic => ((at as f32 + 0.5) * side as f32 / count as f32 - 0.5, -1..=2),
        };
        let tap = |offset: i8| {
            let entry = point.floor() + f32::from(offset);
            let x = (point - entry).abs();
            // Keys' kernel, as sharp as PyTorch makes it.
            let weight = match self {
                Self::Linear => 1.0 - x,
                Self::Cubic if x <= 1.0 => (1.25 * x - 2.25) * x * x + 1.0,
                Self::Cubic => -0.75 * (x - 1.0) * (x - 2.0) * (x - 2.0),
            };
            ((entry as usize).min(side - 1), weight)
        };
        offsets.map(tap).collect()
    }
}

impl Positions {
    /// `[places, width]`, in float32.
    pub(super) fn of(&self, places: &[Place]) -> Result<Array> {
        let extent = places.last().map_or([1, 1], |last| last.map(|at| at + 1));
        match *self {
            Self::ByAxis(ref table, side) => {
                weighted_sum(table, places, 2, |tap, [row, column]| {
                    ([column, row][tap].min(side - 1) + tap * side, 1.0)
                })
            }
            Self::Stretched(ref table, side, _) if extent == [side; 2] => {
                weighted_sum(table, places, 1, |_, [row, column]| (row * side + column, 1.0))
            }
            Self::Stretched(ref table, side, blend) => {
                let [rows, columns] = extent.map(|count| {
                    (0..count).map(|at| blend.taps(at, count, side)).collect::<Vec<_>>()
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

/// Rotation in which half of a head's pairs follow the row, and half the column.
pub(super) struct Turning {
    /// For each pair: its axis of a [`Place`], and the radians that it turns for each patch.
    pairs: Vec<(usize, f64)>,
    interleaved: bool,
}

impl Turning {
    /// The pairs of axis `first` come first. If `interleaved`, a pair is two neighbours, and the
    /// axes take turns. `base` is the default for `rope_theta`.
    pub(super) fn new(
        config: Config,
        head_width: usize,
        base: f64,
        first: usize,
        interleaved: bool,
    ) -> Result<Self> {
        if !head_width.is_multiple_of(4) {
            return Err(Error::Config(format!("{head_width} dimensions cannot turn on two axes")));
        }
        let base = config.section("rope_parameters").unwrap_or(config).or("rope_theta", base)?;
        let each = head_width / 4;
        let pair = |index: usize| {
            let (turn, step) =
                if interleaved { (index % 2, index / 2) } else { (index / each, index % each) };
            (first ^ turn, base.powf(-(step as f64) / each as f64))
        };
        Ok(Self { pairs: (0..2 * each).map(pair).collect(), interleaved })
    }

    pub(super) fn angles(&self, places: &[Place]) -> Angles {
        let rows = places.iter().flat_map(|place| {
            let angles = self.pairs.iter().map(|&(axis, rate)| place[axis] as f64 * rate);
            angles.clone().map(f64::cos).chain(angles.map(f64::sin)).map(|value| value as f32)
        });
        Angles { pairs: self.pairs.len(), interleaved: self.interleaved, table: rows.collect() }
    }
}
