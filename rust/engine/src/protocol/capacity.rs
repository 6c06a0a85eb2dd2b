//! How much a rank can hold, and the context length that follows.

use exo_models::CacheCosts;
use serde::{Deserialize, Serialize};

use crate::error::{Error, Result};

/// A context shorter than this would serve nobody.
const MIN_CONTEXT_LENGTH: usize = 256;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Capacity {
    pub(crate) costs: CacheCosts,
    /// For caches alone.
    pub(crate) bytes: u64,
    /// The most prompt tokens in a step.
    pub(crate) prefill_chunk: usize,
    /// The fewest that use the device well. It is a power of two.
    pub(crate) min_prefill_chunk: usize,
    /// See [`exo_models::Device::compiles_shapes`].
    pub(crate) compiles_shapes: bool,
    /// What the `config.json` of this rank's node allows.
    pub(crate) model_context: Option<usize>,
    /// Whether this rank samples, and has a head that drafts tokens.
    pub(crate) has_draft_head: bool,
}

/// The longest sequence, up to the model's own limit, whose cache fits on every rank.
pub(crate) fn longest_context(capacities: &[Capacity], model_limit: usize) -> usize {
    let fits = |tokens| capacities.iter().all(|rank| rank.costs.bytes(tokens) <= rank.bytes);
    let mut fitting = 0;
    let mut too_long = model_limit + 1;
    while too_long - fitting > 1 {
        let middle = fitting.midpoint(too_long);
        if fits(middle) {
            fitting = middle;
        } else {
            too_long = middle;
        }
    }
    fitting
}

/// As [`longest_context`], but refuses one that memory has made useless, or that ranks disagree on.
pub(crate) fn usable_context(capacities: &[Capacity], model_limit: usize) -> Result<usize> {
    // Ranks would otherwise scale RoPE differently, if YaRN was added on only some nodes.
    let contexts: Vec<usize> = capacities.iter().filter_map(|rank| rank.model_context).collect();
    if contexts.iter().any(|context| *context != contexts[0]) {
        let reason = format!(
            "the ranks' copies give contexts of {contexts:?} tokens; make it the same on every node"
        );
        return Err(exo_models::Error::Config(reason).into());
    }
    let fitting = longest_context(capacities, model_limit);
    if fitting < model_limit.min(MIN_CONTEXT_LENGTH) {
        return Err(Error::Memory(format!(
            "the weights fit in memory, but leave room for a context of only {fitting} tokens"
        )));
    }
    Ok(fitting)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rank(bytes: u64) -> Capacity {
        let costs = CacheCosts { bytes_per_token: 1, block: 4, ..CacheCosts::default() };
        Capacity {
            costs,
            bytes,
            prefill_chunk: 32,
            min_prefill_chunk: 8,
            compiles_shapes: false,
            model_context: None,
            has_draft_head: false,
        }
    }

    #[test]
    fn the_context_is_what_the_tightest_rank_holds() {
        assert_eq!(longest_context(&[rank(1000)], 600), 600);
        assert_eq!(longest_context(&[rank(1000), rank(303)], 600), 300);
    }

    #[test]
    fn a_useless_context_is_refused_unless_the_model_has_no_more() {
        let refusal = usable_context(&[rank(103)], 600).unwrap_err();
        assert!(refusal.to_string().contains("only 100 tokens"), "{refusal}");
        assert_eq!(usable_context(&[rank(103)], 64).unwrap(), 64);
    }
}
