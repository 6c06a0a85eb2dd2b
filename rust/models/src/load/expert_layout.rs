//! The ways in which checkpoints arrange a layer's experts.

use mlx_rs::Array;

use super::low_rank::{LowRank, StoredUpdate};
use super::matrix::{FUSED_MLP_NAMES, MLP_NAMES, MlpParts};
use super::stored::StoredMatrix;
use super::tensors::{Slice, Tensors};
use crate::error::Result;

/// Where stacks of all experts' matrices may be. The first is MLX's usual place.
const STACKS: [&str; 4] = ["switch_mlp.", "experts.", "experts.switch_glu.", ""];

/// For each projection, each expert's matrix.
type StoredExperts<'a> = MlpParts<Vec<StoredMatrix<'a>>>;

/// This rank's part of one projection of every expert, not yet read.
pub(crate) struct ExpertsShard<'a> {
    pub(crate) stored: &'a [StoredMatrix<'a>],
    pub(crate) slice: Slice,
    pub(crate) with_biases: bool,
    /// An adapter's, for each expert.
    pub(crate) updates: Vec<Option<StoredUpdate<'a>>>,
}

impl ExpertsShard<'_> {
    pub(crate) fn is_adapted(&self) -> bool {
        self.updates.iter().any(Option::is_some)
    }

    /// With an axis for the experts, in the type of the activations.
    pub(crate) fn read_updates(&self, tensors: &Tensors) -> Result<Option<LowRank>> {
        let updates = StoredUpdate::read_all(&self.updates, Some(&self.slice))?;
        updates.map(|updates| updates.kept(tensors)).transpose()
    }

    /// `[experts, 1, outputs]`.
    pub(crate) fn read_biases(&self) -> Result<Option<Array>> {
        if !self.with_biases {
            return Ok(None);
        }
        StoredMatrix::read_biases(self.stored, Some(&self.slice))
    }
}

/// `tensors` is the feed-forward layer's prefix.
pub(crate) fn find_experts<'a>(
    tensors: &Tensors<'a>,
    count: usize,
    up_shape @ [intermediate_size, hidden_size]: [usize; 2],
    is_gated: bool,
) -> Result<StoredExperts<'a>> {
    for place in [&tensors.at("experts"), &tensors.at("switch_mlp"), tensors] {
        let is_stored = |[both, _]: &[&str; 2]| StoredMatrix::exists(&place.at(both));
        if let Some(names) = FUSED_MLP_NAMES.into_iter().find(is_stored) {
            return find_fused(place, names, count, up_shape);
        }
    }
    // Any of the three tells the layout, so that a missing one is reported by its own name.
    let names_at = |place: &str| {
        let exists = |name: &&str| StoredMatrix::exists(&tensors.at(format_args!("{place}{name}")));
        MLP_NAMES.into_iter().find(|names| names.iter().any(exists))
    };
    let (stack, [gate, up, down]) = match names_at("experts.0.") {
        Some(names) => (None, names),
        None => STACKS
            .into_iter()
            .find_map(|place| Some((Some(place), names_at(place)?)))
            .unwrap_or((Some(STACKS[0]), MLP_NAMES[0])),
    };
    let find = |name: &str, shape| match stack {
        Some(place) => {
            StoredMatrix::find_stack(&tensors.at(format_args!("{place}{name}")), count, shape)
        }
        None => (0..count)
            .map(|expert| StoredMatrix::find(&tensors.at("experts").at(expert).at(name), shape))
            .collect(),
    };
    Ok(MlpParts {
        gate_proj: is_gated.then(|| find(gate, up_shape)).transpose()?,
        up_proj: find(up, up_shape)?,
        down_proj: find(down, [hidden_size, intermediate_size])?,
    })
}

/// One tensor holds the gate rows and then the up rows; in gpt-oss's blocks they alternate.
fn find_fused<'a>(
    tensors: &Tensors<'a>,
    [gate_up, down]: [&str; 2],
    count: usize,
    [intermediate_size, hidden_size]: [usize; 2],
) -> Result<StoredExperts<'a>> {
    // Qwen3-VL has its inputs first. One of the two matrices may be square, but not both. gpt-oss's
    // floats have such shapes too, but with biases, and with rows that alternate.
    let has_shape = |name, shape: [usize; 3]| tensors.info(name).is_ok_and(|it| it.shape == shape);
    let is_transposed = has_shape(gate_up, [count, hidden_size, 2 * intermediate_size])
        && has_shape(down, [count, intermediate_size, hidden_size])
        && !tensors.has("gate_up_proj_bias");
    let find = |name, shape| {
        if is_transposed {
            StoredMatrix::find_transposed_stack(&tensors.at(name), count, shape)
        } else {
            StoredMatrix::find_stack(&tensors.at(name), count, shape)
        }
    };
    let both = find(gate_up, [2 * intermediate_size, hidden_size])?;
    let (first_up, step) =
        if tensors.has("gate_up_proj_blocks") { (1, 2) } else { (intermediate_size, 1) };
    let rows =
        |first| both.iter().map(|expert| expert.rows(first, step, intermediate_size)).collect();
    Ok(MlpParts {
        gate_proj: Some(rows(0)),
        up_proj: rows(first_up),
        down_proj: find(down, [hidden_size, intermediate_size])?,
    })
}
