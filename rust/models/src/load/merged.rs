//! Tells whether weights hold the adapter that lies beside them.
//!
//! Merged weights are `W + D`, for the base's `W` and the update `D`. An update is nearly
//! orthogonal to its base, so their projection onto `D` is about `D` if they are merged, and about
//! zero if they are not. Only the first is taken as shown: rounding can erase a small update.

use std::ops::Range;
use std::path::Path;

use exo_checkpoint::{
    Checkpoint, CheckpointError, ModelConfig, Role, Update, adapter_file_in, unmerged,
};
use mlx_rs::{Array, Dtype};

use super::low_rank::{BLOCK_ROWS, LowRank};
use super::stored::StoredMatrix;
use super::tensors::{Loader, Slice};
use crate::error::Result;
use crate::mlx::{Device, ffi};

const MAX_SAMPLES: usize = 24;
const SAMPLE_ROWS: usize = 4 * BLOCK_ROWS;
/// As multiples of the update. Three matrices in four must be in this range.
const MERGED: Range<f32> = 0.5..1.5;

/// Passes if the checkpoint's folder has no adapter, or if these layers are seen to hold it.
pub(crate) fn check_merged(
    checkpoint: &Checkpoint,
    config: &ModelConfig,
    layers: &Range<usize>,
    device: Device,
) -> Result<()> {
    let dir: &Path = checkpoint.dir();
    let refuse = |reason: String| CheckpointError::unsupported(dir)(unmerged(&reason));
    let Some(file) = adapter_file_in(dir).map_err(refuse)? else { return Ok(()) };
    let adapted = checkpoint.clone().adapted(config, dir);
    let adapted = adapted.map_err(|error| refuse(format!("{file} cannot be used ({error})")))?;
    let loader = Loader::new(adapted, config, device, Dtype::Float32);
    let updates = &loader.checkpoint.adaptation().expect("it has been adapted").updates;
    let comparable = || {
        updates.values().filter_map(|update| {
            let name = update.base_name.as_deref()?;
            let Role::Layer(layer) = Role::of(name) else { return None };
            Some((layer, name, update))
        })
    };
    let own: Vec<_> = comparable().filter(|(layer, ..)| layers.contains(layer)).collect();
    let count = own.len().min(MAX_SAMPLES);
    let mut held = 0;
    for (_, name, update) in (0..count).map(|sample| own[sample * own.len() / count]) {
        held += usize::from(holds(&loader, name, update)?);
    }
    if comparable().next().is_none() || 4 * held < 3 * count {
        return Err(refuse(format!("{held} of {count} matrices hold the update in {file}")).into());
    }
    Ok(())
}

fn holds(loader: &Loader, name: &str, update: &Update) -> Result<bool> {
    let (tensors, rows) =
        (loader.root().at(name), Slice::new(0, 0..update.shape[0].min(SAMPLE_ROWS)));
    let stored = tensors.update(update.shape)?.expect("the adapter has it");
    let LowRank { down, up } = stored.read(Some(&rows))?;
    let gained = up.matmul(down)?;
    let weights = StoredMatrix::find(&tensors, update.shape)?.to_floats(Some(&rows))?;
    let dot = |other: &Array| -> Result<f32> {
        Ok(ffi::to_floats(&gained.multiply(other)?.sum_axis(1, false)?)?.iter().sum())
    };
    let size = dot(&gained)?;
    Ok(size == 0.0 || MERGED.contains(&(dot(&weights)? / size)))
}
