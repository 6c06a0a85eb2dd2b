//! Which prompts are in the next step, and with how many rows.

use super::chunk_times::Chunk;
use super::limits::Limits;
use super::pacer::Pacer;
use super::sequence::Sequence;
use crate::protocol::Entry;

/// The oldest prompt lets shorter ones have this many chunks in a row, and then takes one.
const MAX_MISSED_CHUNKS: usize = 3;
/// A prompt this short is not divided unless a stream would wait for it, whatever was measured.
const TINY_PROMPT_TOKENS: usize = 64;

/// The prompt with the fewest tokens left goes first, so that a quick question is not stuck behind
/// a long document. Prompts share a step only if it can finish them all.
pub(super) fn add_entries(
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

    let backlog = prompts.iter().map(|sequence| sequence.num_to_prefill).sum();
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
        let chunk_size = pacer.chunk_size(before, backlog, limits);
        // An idle pipeline takes as long to drain as its largest chunk.
        let is_quick = match limits.pipeline_stages > 1 && !pacer.has_streams() {
            true => whole.rows <= chunk_size,
            false => pacer.is_quick(whole),
        };
        let can_finish = fits && (is_tiny || is_quick);
        let max_tokens = if can_finish {
            sequence.num_remaining()
        } else if step.rows == decode_rows {
            chunk_size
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
