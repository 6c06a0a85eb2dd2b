//! How a tower's features enter the language model.
//!
//! DeepStack's features, which later layers add, travel as further columns of the hidden state.
//! Those are zero for text, and reach whichever pipeline rank has the layers that add them.

use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

use crate::cache::Step;
use crate::error::Result;
use crate::mlx::{Partition, ffi};

/// The rows of a step that images fill.
pub(crate) fn image_rows(step: &Step) -> Vec<Range<usize>> {
    let runs = step.segments.iter().flat_map(|segment| {
        let row = |position| segment.rows.start + position - segment.position;
        let runs = segment.layout.spans.iter().map(|span| span.within(&segment.positions()));
        runs.map(move |run| row(run.start)..row(run.end))
    });
    runs.collect()
}

/// `embedded`, widened to `width`, with `features` in the `runs` of rows. Of tensor ranks only the
/// first has features, and a sum hands them to the others.
pub(crate) fn insert(
    embedded: &Array,
    runs: &[Range<usize>],
    features: &[Array],
    width: usize,
    dtype: Dtype,
    partition: Option<&Partition>,
) -> Result<Array> {
    let zeros = |shape: [usize; 2]| ops::zeros_dtype(&ffi::dims(shape), dtype);
    let mut features = match partition {
        Some(ranks) if ranks.rank > 0 => zeros([runs.iter().map(Range::len).sum(), width])?,
        _ => ops::concatenate(features, 0)?.as_dtype(dtype)?,
    };
    if let Some(ranks) = partition {
        features = ranks.group.sum(&features)?;
    }
    let [rows, own] = ffi::matrix_shape(embedded);
    let mut hidden = embedded.as_dtype(dtype)?;
    if width > own {
        hidden = ops::concatenate(&[hidden, zeros([rows, width - own])?], 1)?;
    }
    let mut used = 0;
    for run in runs {
        let part = ffi::narrow(&features, 0, used..used + run.len())?;
        hidden = ffi::overwrite(&hidden, 0, run.start, &part)?;
        used += run.len();
    }
    Ok(hidden)
}

/// Runs a layer on the first `width` columns of `hidden`, and adds the next `width` to its output.
pub(crate) fn with_deepstack(
    hidden: &Array,
    width: usize,
    layer: impl FnOnce(&Array) -> Result<Array>,
) -> Result<Array> {
    let all = hidden.dim(1) as usize;
    let columns = |range| ffi::narrow(hidden, 1, range);
    let output = layer(&columns(0..width)?)?.add(columns(width..2 * width)?)?;
    if all == 2 * width {
        return Ok(output);
    }
    Ok(ops::concatenate(&[output, columns(2 * width..all)?], 1)?)
}
