//! How a tower's features enter the language model.
//!
//! Features that later layers add travel as further columns of the hidden state, which are zero
//! for text, so that they reach whichever pipeline rank has those layers.

use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

use crate::config::Config;
use crate::{Partition, Result, Step, ffi};

/// The tower's layers whose features the language model's first layers add, one each.
pub(crate) fn tapped_layers(config: Config) -> Vec<usize> {
    let listed = config.0["vision_config"]["deepstack_visual_indexes"].as_array();
    let layers = listed.into_iter().flatten().filter_map(|layer| layer.as_u64());
    let most = config.size("num_hidden_layers").unwrap_or(0);
    layers.take(most).map(|layer| layer as usize).collect()
}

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
    (width, dtype): (usize, Dtype),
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
pub(crate) fn adding_features(
    hidden: &Array,
    width: usize,
    layer: impl FnOnce(&Array) -> Result<Array>,
) -> Result<Array> {
    let (all, columns) = (hidden.dim(1) as usize, |range| ffi::narrow(hidden, 1, range));
    let output = layer(&columns(0..width)?)?.add(columns(width..2 * width)?)?;
    if all == 2 * width {
        return Ok(output);
    }
    Ok(ops::concatenate(&[output, columns(2 * width..all)?], 1)?)
}
