//! Which of the running sequences are in the next step, and with how many rows.

use super::chunk_times::Chunk;
use super::job::MAX_DECODE_ROWS;
use super::limits::Limits;
use super::pacer::Pacer;
use super::sequence::{Sequence, Status};
use crate::protocol::Entry;

/// The oldest prompt lets shorter ones have this many chunks in a row, and then takes one.
const MAX_MISSED_CHUNKS: usize = 3;
/// A prompt this short is not divided unless a stream would wait for it, whatever was measured.
const TINY_PROMPT_TOKENS: usize = 64;

pub(super) fn decode_entries(running: &mut [&mut Sequence], limits: &Limits) -> Vec<Entry> {
    let mut decoding: Vec<_> =
        running.iter_mut().filter(|sequence| sequence.status == Status::Decoding).collect();
    // A pipeline works on several plans at once, so each gets its share of the sequences.
    let batch_size = decoding.len().div_ceil(limits.pipeline_stages);
    let max_drafts = max_draft_tokens(batch_size, limits);

    let is_one_batch = batch_size == decoding.len();
    if limits.lookahead
        && is_one_batch
        && decoding.iter().any(|sequence| sequence.has_pending_sample())
    {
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
    if !limits.has_draft_model && limits.compiles_shapes() {
        return 0;
    }
    let rows = MAX_DECODE_ROWS / batch_size.max(1);
    rows.saturating_sub(1).min(limits.max_rewind().unwrap_or(usize::MAX))
}

/// The prompt with the fewest tokens left goes first, so that a quick question is not stuck behind
/// a long document. Prompts share a step only if it can finish them all.
pub(super) fn add_prefill_entries(
    entries: &mut Vec<Entry>,
    running: &mut [&mut Sequence],
    pacer: &Pacer,
    limits: &Limits,
) -> Option<Chunk> {
    let decode_rows = entries.iter().map(Entry::rows).sum();
    if !pacer.allows_chunk(decode_rows, limits) {
        return None;
    }
    let mut prompts: Vec<_> = running.iter_mut().filter(|it| it.can_prefill(limits)).collect();
    let oldest = prompts.first_mut()?;
    oldest.num_missed_chunks += 1;
    let overdue = (oldest.num_missed_chunks > MAX_MISSED_CHUNKS).then_some(oldest.slot);
    prompts.sort_by_key(|sequence| (Some(sequence.slot) != overdue, sequence.num_remaining()));

    let mut step = Chunk { rows: decode_rows, position: 0, is_scored: false };
    for sequence in prompts {
        let before = Chunk {
            rows: step.rows,
            position: step.position.max(sequence.num_computed),
            is_scored: step.is_scored || sequence.job.first_unscored_row().is_some(),
        };
        let whole = Chunk { rows: before.rows + sequence.num_remaining(), ..before };
        let is_tiny = !pacer.has_streams() && whole.position + whole.rows <= TINY_PROMPT_TOKENS;
        let fits = whole.rows - decode_rows <= limits.prefill_chunk;
        let can_finish = fits && (is_tiny || pacer.is_quick(whole));
        let max_tokens = if can_finish {
            sequence.num_remaining()
        } else if step.rows == decode_rows {
            pacer.chunk_size(before, limits)
        } else {
            break;
        };
        let entry = sequence.prefill(max_tokens, limits);
        sequence.num_missed_chunks = 0;
        step = Chunk { rows: before.rows + entry.rows(), ..before };
        entries.push(entry);
        if !can_finish {
            break;
        }
    }
    Some(step)
}
