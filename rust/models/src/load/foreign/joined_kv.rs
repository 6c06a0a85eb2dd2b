//! MiMo-V2-Flash's FP8 keys and values, which were quantised in shards that each held both.
//!
//! A shard's blocks run on from its key rows into its value rows. With heads of 192 and 128, the
//! first 64 value rows have the last of the keys' scales. Only the shape of `k_proj`'s scales shows
//! this: that of `v_proj`'s is what plain blocks would give.

use std::iter;

use super::Source;
use super::grid::Grid;
use super::numbers::scale_at;
use crate::error::Result;
use crate::load::Tensors;

/// The scales of `matrix`, if it is such a projection. Its codes are known to be `[rows, inputs]`.
pub(super) fn find<'a>(matrix: &Tensors<'a>, inputs: usize) -> Result<Option<Grid<'a>>> {
    let config = &matrix.loader.quantization;
    let Some((attention, name @ ("k_proj" | "v_proj"))) = matrix.prefix.rsplit_once('.') else {
        return Ok(None);
    };
    let [keys, values] = ["k_proj", "v_proj"].map(|name| matrix.root().at(attention).at(name));
    if !config.joins_kv_blocks || !keys.has("weight_scale_inv") || !values.has("weight_scale_inv") {
        return Ok(None);
    }
    let scales_of = |matrix| Source::find(matrix, ".weight_scale_inv");
    let sources = [scales_of(&keys)?, scales_of(&values)?];
    let [height, width] = config.blocks[0];
    let per_row = inputs.div_ceil(width);
    let rows_of = |shape: &[usize], columns| match *shape {
        [rows, found] if found == columns => rows,
        _ => 0,
    };
    let key_rows = rows_of(&keys.info("weight")?.shape, inputs);
    let value_rows = rows_of(&values.info("weight")?.shape, inputs);
    let lines = sources.each_ref().map(|source| rows_of(&source.info.shape, per_row));
    if lines[0] == key_rows.div_ceil(height) || key_rows.min(value_rows) == 0 {
        return Ok(None);
    }
    let explains = |&shards: &usize| {
        let blocks = |rows: usize| (rows / shards).div_ceil(height) * shards;
        key_rows.is_multiple_of(shards)
            && value_rows.is_multiple_of(shards)
            && [blocks(key_rows), blocks(key_rows + value_rows) - blocks(key_rows)] == lines
    };
    let Some(shards) = (2..=lines[0]).find(explains) else { return Ok(None) };

    let read = |at: usize| sources[at].read(iter::once(0..lines[at] * per_row));
    let stored = [read(0)?, read(1)?];
    let (own, rows) = match name {
        "k_proj" => (0, 0..key_rows / shards),
        _ => (1, key_rows / shards..(key_rows + value_rows) / shards),
    };
    let mut scales = Vec::new();
    for shard in 0..shards {
        for block in rows.clone().map(|row| row / height) {
            let (at, block) = match block.checked_sub(lines[0] / shards) {
                Some(block) => (1, block),
                None => (0, block),
            };
            let first = (shard * lines[at] / shards + block) * per_row;
            let dtype = sources[at].info.dtype;
            scales.extend((first..first + per_row).map(|it| scale_at(dtype, &stored[at], it)));
        }
    }
    Ok(Some(Grid::listed(sources[own].clone(), &scales, per_row, width)))
}
