//! The caller's side of a request for logits or hidden states. It hands the engine one group of
//! sequences at a time, so that replies go on between groups, and the memory in use is one group's.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Duration;

use exo_models::{CacheCosts, ModelInfo};
use exo_types::generation::{ErrorKind, GenerationError};

use crate::executor::{PROBE_ROWS, Probe, ProbeOutput, ProbeResult};
use crate::service::{AnyClient, check_tokens, stopped};

const GIB: f64 = (1u64 << 30) as f64;
/// A smaller result is not worth asking the system about.
const SMALL_RESULT_BYTES: f64 = (64 << 20) as f64;

/// Dropping it stops the work.
pub struct Probing {
    client: Arc<dyn AnyClient>,
    output: ProbeOutput,
    groups: VecDeque<Vec<Vec<u32>>>,
    in_progress: Option<Receiver<ProbeResult>>,
    wanted: Arc<()>,
}

impl Probing {
    pub(super) fn new(
        client: Arc<dyn AnyClient>,
        info: &ModelInfo,
        sequences: Vec<Vec<u32>>,
        output: ProbeOutput,
    ) -> Result<Self, GenerationError> {
        let context = client.context_length();
        for (index, tokens) in sequences.iter().enumerate() {
            check_sequence(tokens, context, info.vocab_size).map_err(|mut error| {
                if sequences.len() > 1 {
                    error.message = format!("sequence {index}: {}", error.message);
                }
                error
            })?;
        }
        let (matrices, width) = output.shape(info);
        let token_bytes = matrices as f64 * (width * size_of::<f32>()) as f64;
        let groups = groups(sequences, &info.cache, info.cache.bytes(context));
        let tokens = groups.iter().map(|group| group.iter().map(Vec::len).sum::<usize>() as f64);
        let (all, most) = (tokens.clone().sum::<f64>(), tokens.fold(0.0, f64::max));
        check_room(all * token_bytes, most * token_bytes)?;
        Ok(Self { client, output, groups, in_progress: None, wanted: Arc::new(()) })
    }

    /// The results of the next few sequences, and none once all have been given. `None` if they
    /// did not come in time.
    pub fn next(&mut self, timeout: Duration) -> Option<Result<Vec<Vec<f32>>, GenerationError>> {
        let Some(results) = self.in_progress.take().or_else(|| self.start_group()) else {
            return Some(Ok(Vec::new()));
        };
        match results.recv_timeout(timeout) {
            Ok(result) => Some(result),
            Err(RecvTimeoutError::Disconnected) => Some(Err(stopped())),
            Err(RecvTimeoutError::Timeout) => {
                self.in_progress = Some(results);
                None
            }
        }
    }

    fn start_group(&mut self) -> Option<Receiver<ProbeResult>> {
        let sequences = self.groups.pop_front()?;
        let (reply, results) = mpsc::channel();
        let wanted = Arc::downgrade(&self.wanted);
        self.client.probe(Probe { sequences, output: self.output.clone(), reply, wanted });
        Some(results)
    }
}

/// Resolves indices into the states of a model, of which it has one more than it has layers.
pub(super) fn state_numbers(indices: &[i64], layers: usize) -> Result<Vec<usize>, GenerationError> {
    if indices.is_empty() {
        return Err(GenerationError::invalid("layers", "layers must not be empty"));
    }
    let count = layers as i64 + 1;
    let resolve = |&index: &i64| {
        if (-count..count).contains(&index) {
            return Ok(index.rem_euclid(count) as usize);
        }
        let message = format!("layers must be from -{count} to {layers}, not {index}");
        Err(GenerationError::invalid("layers", message))
    };
    indices.iter().map(resolve).collect()
}

fn check_sequence(
    tokens: &[u32],
    context: usize,
    vocab_size: usize,
) -> Result<(), GenerationError> {
    if !(1..=context).contains(&tokens.len()) {
        let message = format!("there must be 1 to {context} tokens, not {}", tokens.len());
        return Err(GenerationError::invalid("tokens", message));
    }
    check_tokens("tokens", tokens, vocab_size)
}

/// Refuses a result that would get the process killed. The caller copies each group's part, so the
/// largest is held twice.
fn check_room(result_bytes: f64, copy_bytes: f64) -> Result<(), GenerationError> {
    let bytes = result_bytes + copy_bytes;
    if bytes <= SMALL_RESULT_BYTES {
        return Ok(());
    }
    let memory = exo_host::memory::usage();
    let free = (memory.ram_available.in_bytes + memory.swap_available.in_bytes) as f64;
    if bytes <= free {
        return Ok(());
    }
    let message = format!(
        "not enough memory: the result would take {:.1} GiB, with {:.1} GiB more to copy it, and \
         {:.1} GiB is free; ask for fewer tokens at a time",
        result_bytes / GIB,
        copy_bytes / GIB,
        free / GIB
    );
    Err(GenerationError::new(ErrorKind::Unavailable, message))
}

/// Packs neighbours into one step while their tokens and their caches fit. A longer sequence goes
/// alone, so each is cut where it would be in a call of its own.
fn groups(
    sequences: Vec<Vec<u32>>,
    costs: &CacheCosts,
    max_cache_bytes: u64,
) -> VecDeque<Vec<Vec<u32>>> {
    let mut groups: VecDeque<Vec<_>> = VecDeque::new();
    let (mut rows, mut cache_bytes) = (0, 0);
    for tokens in sequences {
        let own_bytes = costs.bytes(tokens.len());
        rows += tokens.len();
        cache_bytes += own_bytes;
        match groups.back_mut() {
            Some(group) if rows <= PROBE_ROWS && cache_bytes <= max_cache_bytes => {
                group.push(tokens);
            }
            _ => {
                (rows, cache_bytes) = (tokens.len(), own_bytes);
                groups.push_back(vec![tokens]);
            }
        }
    }
    groups
}

#[cfg(test)]
mod tests {
    use super::*;

    fn lengths_in_groups(lengths: &[usize], fixed_bytes: u64) -> Vec<Vec<usize>> {
        let sequences = lengths.iter().map(|&length| vec![0; length]).collect();
        let costs = CacheCosts { fixed_bytes, ..CacheCosts::default() };
        let groups = groups(sequences, &costs, 100).into_iter();
        groups.map(|group| group.iter().map(Vec::len).collect()).collect()
    }

    #[test]
    fn short_sequences_share_a_step_and_a_long_one_goes_alone() {
        let expected = [vec![1, 200, 55], vec![1], vec![600], vec![3, 4]];
        assert_eq!(lengths_in_groups(&[1, 200, 55, 1, 600, 3, 4], 0), expected);
    }

    #[test]
    fn large_recurrent_states_make_groups_smaller() {
        assert_eq!(lengths_in_groups(&[1; 5], 50), [vec![1, 1], vec![1, 1], vec![1]]);
        assert_eq!(lengths_in_groups(&[1; 2], 500), [vec![1], vec![1]]);
    }
}
