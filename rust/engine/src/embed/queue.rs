//! Decides which inputs share each step. Requests take turns, so that a query is not stuck behind
//! a library of documents.

use std::collections::VecDeque;

use exo_types::runner::RequestId;

/// The tokens that one input has in a step.
pub(super) struct Chunk {
    pub(super) id: RequestId,
    pub(super) index: usize,
    pub(super) tokens: Vec<u32>,
    pub(super) is_first: bool,
    pub(super) is_last: bool,
}

struct Request {
    id: RequestId,
    inputs: Vec<Vec<u32>>,
    /// The next input, and how many of its tokens earlier steps had.
    index: usize,
    num_computed: usize,
}

pub(super) struct Queue {
    requests: VecDeque<Request>,
    /// The tokens in a step, unless one input that cannot be divided has more.
    max_rows: usize,
    is_divisible: bool,
}

impl Queue {
    pub(super) fn new(max_rows: usize, is_divisible: bool) -> Self {
        Self { requests: VecDeque::new(), max_rows, is_divisible }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub(super) fn set_max_rows(&mut self, max_rows: usize) {
        self.max_rows = max_rows;
    }

    /// Whether an input is partly done.
    pub(super) fn is_dividing(&self) -> bool {
        self.requests.iter().any(|request| request.num_computed > 0)
    }

    /// Queues the inputs from `index` on, of which there is at least one. None is empty.
    pub(super) fn push(&mut self, id: RequestId, inputs: Vec<Vec<u32>>, index: usize) {
        self.requests.push_back(Request { id, inputs, index, num_computed: 0 });
    }

    pub(super) fn remove(&mut self, id: RequestId) {
        self.requests.retain(|request| request.id != id);
    }

    /// Not empty unless the queue is. Only one input is ever partly done, which bounds the caches.
    pub(super) fn next_step(&mut self) -> Vec<Chunk> {
        let mut chunks = Vec::new();
        let mut room = self.max_rows;
        // One that is partly done keeps the others that would have to be divided waiting.
        let is_dividing = self.is_dividing();
        let must_wait = |request: &Request| {
            is_dividing
                && request.num_computed == 0
                && request.inputs[request.index].len() > self.max_rows
        };
        while let Some(at) = self.requests.iter().position(|request| !must_wait(request)) {
            let request = &mut self.requests[at];
            let rest = &request.inputs[request.index][request.num_computed..];
            if rest.len() > room && !chunks.is_empty() {
                break;
            }
            let count = if self.is_divisible { rest.len().min(room) } else { rest.len() };
            let is_last = count == rest.len();
            chunks.push(Chunk {
                id: request.id,
                index: request.index,
                tokens: rest[..count].to_vec(),
                is_first: request.num_computed == 0,
                is_last,
            });
            room = room.saturating_sub(count);
            if is_last {
                request.index += 1;
                request.num_computed = 0;
            } else {
                request.num_computed += count;
            }
            let request = self.requests.remove(at).expect("it was just there");
            if request.index < request.inputs.len() {
                self.requests.push_back(request);
            }
        }
        chunks
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn numbers(mut seed: u64) -> impl FnMut(usize) -> usize {
        move |below| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            (seed >> 33) as usize % below
        }
    }

    #[test]
    fn every_input_goes_through_whole_and_in_order_with_one_at_most_partly_done() {
        for seed in 0..300 {
            let (mut below, is_divisible) = (numbers(seed), seed % 2 == 0);
            let mut input = || (0..=below(20) as u32).collect::<Vec<_>>();
            let requests: Vec<Vec<_>> =
                (1..6).map(|count| (0..count).map(|_| input()).collect()).collect();
            let mut queue = Queue::new(8, is_divisible);
            (0..).zip(&requests).for_each(|(id, inputs)| queue.push(id, inputs.clone(), 0));
            let (mut seen, mut open) = (vec![Vec::<Vec<u32>>::new(); requests.len()], None);
            while !queue.is_empty() {
                let chunks = queue.next_step();
                let rows: usize = chunks.iter().map(|chunk| chunk.tokens.len()).sum();
                assert!(
                    rows > 0 && (rows <= 8 || !is_divisible && chunks.len() == 1),
                    "seed {seed}"
                );
                for Chunk { id, index, tokens, is_first, is_last } in chunks {
                    match is_first {
                        true => seen[id as usize].push(Vec::new()),
                        false => assert_eq!(open.take(), Some(id), "seed {seed}"),
                    }
                    assert!(is_last || is_divisible && open.replace(id).is_none(), "seed {seed}");
                    seen[id as usize][index].extend(tokens);
                }
            }
            assert_eq!(seen, requests, "seed {seed}");
        }
    }

    #[test]
    fn a_query_overtakes_many_documents_and_a_long_one() {
        for documents in [vec![vec![1; 8]; 100], vec![vec![1; 800]]] {
            let mut queue = Queue::new(8, true);
            queue.push(0, documents, 0);
            queue.next_step();
            queue.push(1, vec![vec![2; 3]], 0);
            let mut chunks = queue.next_step().into_iter().chain(queue.next_step());
            assert!(chunks.any(|chunk| chunk.id == 1));
        }
    }
}
