//! One rank's attention heads.

use std::ops::Range;

use super::{AttentionShape, Linear, Split};
use crate::weights::Weights;
use crate::{Error, Result};

/// Some of `all` heads.
pub(crate) struct Heads {
    pub(super) all: usize,
    pub(super) part: Range<usize>,
}

impl Heads {
    /// This rank's query heads and key heads. Ranks divide the key heads; if there is a whole
    /// number of ranks for each, those copy it and divide its query heads.
    pub(crate) fn divide(weights: &Weights, shape: AttentionShape) -> Result<[Self; 2]> {
        let AttentionShape { heads, kv_heads, .. } = shape;
        if !heads.is_multiple_of(kv_heads) {
            return Err(Error::Config(format!(
                "{heads} attention heads cannot share {kv_heads} key heads"
            )));
        }
        let group = heads / kv_heads;
        let team = weights.loader.partition.as_ref().and_then(|ranks| ranks.team(kv_heads));
        let (queries, keys) = match team {
            Some((key, team)) => {
                let part = team.part(group, "attention heads of one key head")?;
                (key * group + part.start..key * group + part.end, key..key + 1)
            }
            None => {
                let keys = weights.part(kv_heads, "key heads")?;
                (keys.start * group..keys.end * group, keys)
            }
        };
        Ok([Self { all: heads, part: queries }, Self { all: kv_heads, part: keys }])
    }

    pub(crate) fn count(&self) -> usize {
        self.part.len()
    }

    pub(super) fn columns(&self, per_head: usize) -> Range<usize> {
        self.part.start * per_head..self.part.end * per_head
    }

    /// A projection from `width` to `per_head` values for each of these heads.
    pub(crate) fn spread(
        &self,
        weights: &Weights,
        width: usize,
        per_head: usize,
        bias: bool,
    ) -> Result<Linear> {
        Linear::load(
            weights,
            [self.all * per_head, width],
            bias,
            Split::Outputs(self.columns(per_head)),
        )
    }

    /// The projection back, summed over ranks.
    pub(crate) fn join(
        &self,
        weights: &Weights,
        width: usize,
        per_head: usize,
        bias: bool,
    ) -> Result<Linear> {
        Linear::load(
            weights,
            [width, self.all * per_head],
            bias,
            Split::Inputs(self.columns(per_head)),
        )
    }
}
