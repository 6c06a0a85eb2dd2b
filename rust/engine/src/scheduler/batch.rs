//! Which of the running sequences are in the next step, and with how many rows.

use super::job::MAX_DECODE_ROWS;
use super::limits::Limits;
use super::sequence::{Sequence, Status};
use crate::protocol::Entry;

pub(super) fn decode_entries(running: &mut [&mut Sequence], limits: &Limits) -> Vec<Entry> {
    let mut decoding: Vec<_> =
        running.iter_mut().filter(|sequence| sequence.status == Status::Decoding).collect();
    // A pipeline works on several plans at once, so each gets its share of the sequences.
    let batch_size = decoding.len().div_ceil(limits.pipeline_stages);
    let max_drafts = max_draft_tokens(batch_size, limits);

    if limits.lookahead && decoding.iter().any(|sequence| sequence.has_pending_sample()) {
        decoding.retain(|sequence| !sequence.is_sampling_its_last_token());
        // All or none, since a sequence left behind would run in every second step only.
        if !decoding.iter().all(|sequence| sequence.can_run_ahead(max_drafts)) {
            return Vec::new();
        }
        return decoding.into_iter().map(|sequence| sequence.decode(0, limits)).collect();
    }

    decoding.retain(|sequence| !sequence.has_pending_sample());
    decoding.sort_by_key(|sequence| sequence.last_turn);
    let turn = decoding.last().map_or(0, |sequence| sequence.last_turn + 1);
    let mut entries = Vec::new();
    for sequence in decoding.into_iter().take(batch_size) {
        sequence.last_turn = turn;
        entries.push(sequence.decode(max_drafts, limits));
    }
    entries
}

/// For each sequence of a batch.
fn max_draft_tokens(batch_size: usize, limits: &Limits) -> usize {
    // Each draft makes a new shape of step, and prompt lookup is too seldom right to pay for
    // compiling it.
    if !limits.has_draft_model && limits.capacities.iter().any(|rank| rank.compiles_shapes) {
        return 0;
    }
    let rows = MAX_DECODE_ROWS / batch_size.max(1);
    rows.saturating_sub(1).min(limits.max_rewind().unwrap_or(usize::MAX))
}

/// The oldest prompt is sure of half of the step. Shorter ones may take the other half, so that a
/// quick question is not stuck behind a long document.
pub(super) fn prefill_entries(running: &mut [&mut Sequence], limits: &Limits) -> Vec<Entry> {
    let is_mixed = running.iter().any(|sequence| sequence.status == Status::Decoding);
    let mut budget = if is_mixed { limits.mixed_prefill_chunk } else { limits.prefill_chunk };
    let mut prompts: Vec<_> = running
        .iter_mut()
        .filter(|sequence| sequence.needs_prefill())
        .filter(|sequence| sequence.next_unencoded_image(limits.prefill_chunk).is_none())
        .collect();
    let Some(oldest) = prompts.first() else { return Vec::new() };
    let oldest_slot = oldest.slot;
    let mut kept_for_oldest = oldest.num_remaining().min(budget.div_ceil(2));

    prompts.sort_by_key(|sequence| sequence.num_remaining());
    let mut entries = Vec::new();
    for sequence in prompts {
        if sequence.slot == oldest_slot {
            kept_for_oldest = 0;
        }
        if budget > kept_for_oldest {
            let entry = sequence.prefill(budget - kept_for_oldest, limits);
            // An image that cannot be divided may pass the budget.
            budget = budget.saturating_sub(entry.rows());
            entries.push(entry);
        }
    }
    entries
}
