//! The ways in which checkpoints arrange a layer's experts.

use super::{MlpShape, Stored};
use crate::Result;
use crate::weights::Weights;

/// Where stacks of all experts' matrices may be. The first is MLX's usual place.
const STACKS: [&str; 4] = ["switch_mlp.", "experts.", "experts.switch_glu.", ""];
/// Names of the gate, up and down projections.
pub(super) const NAMES: [[&str; 3]; 3] =
    [["gate_proj", "up_proj", "down_proj"], ["w1", "w3", "w2"], ["gate_proj", "fc1", "fc2"]];

/// Each expert's matrices.
pub(super) struct ExpertLayout<'a> {
    pub(super) gate: Option<Vec<Stored<'a>>>,
    pub(super) up: Vec<Stored<'a>>,
    pub(super) down: Vec<Stored<'a>>,
}

impl<'a> ExpertLayout<'a> {
    pub(super) fn find(weights: &Weights<'a>, count: usize, shape: MlpShape) -> Result<Self> {
        if Stored::exists(&weights.at("experts.gate_up_proj")) {
            return Self::fused(&weights.at("experts"), count, shape);
        }
        // Any of the three tells the layout, so that a missing one is reported by its own name.
        let names_at = |place: &str| {
            let exists = |name: &&str| Stored::exists(&weights.at(format_args!("{place}{name}")));
            NAMES.into_iter().find(|names| names.iter().any(exists))
        };
        if let Some(names) = names_at("experts.0.") {
            return Self::named(names, shape, |name, shape| {
                let find = |expert| Stored::find(&weights.at("experts").at(expert).at(name), shape);
                (0..count).map(find).collect()
            });
        }
        let found = STACKS.into_iter().find_map(|place| Some((place, names_at(place)?)));
        let (place, names) = found.unwrap_or((STACKS[0], NAMES[0]));
        Self::named(names, shape, |name, shape| {
            Stored::find_stack(&weights.at(format_args!("{place}{name}")), count, shape)
        })
    }

    fn named(
        [gate, up, down]: [&str; 3],
        shape: MlpShape,
        find: impl Fn(&str, [usize; 2]) -> Result<Vec<Stored<'a>>>,
    ) -> Result<Self> {
        let MlpShape { width, inner, .. } = shape;
        Ok(Self {
            gate: shape.gate.takes_two().then(|| find(gate, [inner, width])).transpose()?,
            up: find(up, [inner, width])?,
            down: find(down, [width, inner])?,
        })
    }

    /// One tensor holds the gate rows and then the up rows; in gpt-oss's blocks they alternate.
    fn fused(weights: &Weights<'a>, count: usize, shape: MlpShape) -> Result<Self> {
        let MlpShape { width, inner, .. } = shape;
        let both = Stored::find_stack(&weights.at("gate_up_proj"), count, [2 * inner, width])?;
        let (first_up, step) = if weights.has("gate_up_proj_blocks") { (1, 2) } else { (inner, 1) };
        let rows = |first| both.iter().map(|expert| expert.rows(first, step, inner)).collect();
        Ok(Self {
            gate: Some(rows(0)),
            up: rows(first_up),
            down: Stored::find_stack(&weights.at("down_proj"), count, [width, inner])?,
        })
    }
}
