//! A few threads that read prompts, and a bound on the memory of the requests that are open.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Condvar, Mutex};

use crate::background;

const THREADS: usize = 4;
/// Tokenizing takes many times a text's size, so only this many long requests are read at once.
/// That also keeps threads free for short ones.
const MAX_LONG_AT_ONCE: usize = 2;
const LONG_REQUEST_BYTES: usize = 64 << 10;
/// Of all requests from their arrival to their end, which keep their tokens and pictures.
pub(super) const MAX_OPEN_BYTES: usize = 256 << 20;

/// Counts the bytes of the open requests.
#[derive(Clone, Default)]
pub(super) struct OpenBytes(Arc<AtomicUsize>);

/// One request's part of [`OpenBytes`], until it is dropped.
pub(super) struct Charge {
    total: OpenBytes,
    bytes: usize,
}

impl OpenBytes {
    /// Unset if that would pass the limit.
    pub(super) fn charge(&self, bytes: usize) -> Option<Charge> {
        let earlier = self.0.fetch_add(bytes, Ordering::Relaxed);
        let charge = Charge { total: self.clone(), bytes };
        (earlier + bytes <= MAX_OPEN_BYTES).then_some(charge)
    }
}

impl Drop for Charge {
    fn drop(&mut self) {
        self.total.0.fetch_sub(self.bytes, Ordering::Relaxed);
    }
}

struct Queue<T> {
    /// Each with whether it is long.
    waiting: VecDeque<(T, bool)>,
    num_long_in_progress: usize,
}

impl<T> Queue<T> {
    fn take_next(&mut self) -> Option<(T, bool)> {
        let may_be_long = self.num_long_in_progress < MAX_LONG_AT_ONCE;
        let index = self.waiting.iter().position(|&(_, is_long)| may_be_long || !is_long)?;
        let (item, is_long) = self.waiting.remove(index)?;
        self.num_long_in_progress += usize::from(is_long);
        Some((item, is_long))
    }
}

/// Its threads end only with the process.
pub(super) struct Pool<T> {
    queue: Mutex<Queue<T>>,
    has_work: Condvar,
}

impl<T: Send + 'static> Pool<T> {
    pub(super) fn new() -> Arc<Self> {
        let queue = Queue { waiting: VecDeque::new(), num_long_in_progress: 0 };
        Arc::new(Self { queue: Mutex::new(queue), has_work: Condvar::new() })
    }

    /// `work` must not panic.
    pub(super) fn start(
        self: &Arc<Self>,
        work: impl Fn(T) + Clone + Send + 'static,
    ) -> io::Result<()> {
        for _ in 0..THREADS {
            let (pool, work) = (Arc::clone(self), work.clone());
            background::spawn("exo-prompts", move || pool.serve(work))?;
        }
        Ok(())
    }

    pub(super) fn push(&self, item: T, bytes: usize) {
        self.queue.lock().waiting.push_back((item, bytes > LONG_REQUEST_BYTES));
        self.has_work.notify_one();
    }

    /// Drops the items that have not been begun and are not wanted any more.
    pub(super) fn retain(&self, is_wanted: impl Fn(&T) -> bool) {
        self.queue.lock().waiting.retain(|(item, _)| is_wanted(item));
    }

    fn serve(&self, work: impl Fn(T)) {
        let mut queue = self.queue.lock();
        loop {
            let Some((item, is_long)) = queue.take_next() else {
                self.has_work.wait(&mut queue);
                continue;
            };
            drop(queue);
            work(item);
            queue = self.queue.lock();
            queue.num_long_in_progress -= usize::from(is_long);
            if is_long {
                // A long one that had to wait can begin, whichever item this thread takes.
                self.has_work.notify_one();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_short_request_passes_any_number_of_long_ones() {
        let (report, begun) = mpsc::channel();
        let gate = Arc::new(Mutex::new(()));
        let closed = gate.lock();
        let pool = Pool::new();
        let work = {
            let gate = Arc::clone(&gate);
            move |id: usize| {
                report.send(id).unwrap();
                drop(gate.lock());
            }
        };
        pool.start(work).unwrap();
        let next = |count| {
            let deadline = Duration::from_secs(60);
            let mut ids = Vec::from_iter((0..count).map(|_| begun.recv_timeout(deadline).unwrap()));
            ids.sort_unstable();
            ids
        };
        for id in 0..6 {
            pool.push(id, LONG_REQUEST_BYTES + 1);
        }
        pool.push(6, 100);
        assert_eq!(next(3), [0, 1, 6]);
        pool.retain(|&id| id != 3);
        drop(closed);
        assert_eq!(next(3), [2, 4, 5]);
    }

    #[test]
    fn open_requests_are_bounded_until_one_ends() {
        let open = OpenBytes::default();
        let first = open.charge(MAX_OPEN_BYTES - 10);
        assert!(first.is_some() && open.charge(11).is_none() && open.charge(10).is_some());
        drop(first);
        assert!(open.charge(MAX_OPEN_BYTES).is_some());
    }
}
