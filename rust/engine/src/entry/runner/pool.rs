//! A few threads that read prompts, and a bound on the memory of the requests that are open.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use parking_lot::{Condvar, Mutex};

use crate::background::{self, Priority};
use crate::executor::trim_heap;

/// Tokenizing takes many times a text's size and a whole core, so long requests have few threads,
/// at a low priority. A thread's priority passes to those that it starts, such as a grammar's, for
/// which steps wait; so the other requests keep the normal one.
const SHORT_THREADS: usize = 3;
const LONG_THREADS: usize = 2;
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
    waiting: Mutex<VecDeque<T>>,
    has_work: Condvar,
}

impl<T> Queue<T> {
    fn new() -> Arc<Self> {
        Arc::new(Self { waiting: Mutex::new(VecDeque::new()), has_work: Condvar::new() })
    }

    fn take(&self) -> T {
        let mut waiting = self.waiting.lock();
        loop {
            match waiting.pop_front() {
                Some(item) => return item,
                None => self.has_work.wait(&mut waiting),
            }
        }
    }
}

/// Its threads end only with the process.
pub(super) struct Pool<T> {
    short: Arc<Queue<T>>,
    long: Arc<Queue<T>>,
}

impl<T: Send + 'static> Pool<T> {
    pub(super) fn new() -> Self {
        Self { short: Queue::new(), long: Queue::new() }
    }

    /// `work` must not panic.
    pub(super) fn start(&self, work: impl Fn(T) + Clone + Send + 'static) -> io::Result<()> {
        for (queue, count, priority) in [
            (&self.short, SHORT_THREADS, Priority::Normal),
            (&self.long, LONG_THREADS, Priority::Low),
        ] {
            for _ in 0..count {
                let (queue, work) = (Arc::clone(queue), work.clone());
                background::spawn("exo-prompts", priority, move || {
                    loop {
                        work(queue.take());
                        // Reading a long prompt leaves many times its size in freed memory.
                        if priority == Priority::Low && queue.waiting.lock().is_empty() {
                            trim_heap();
                        }
                    }
                })?;
            }
        }
        Ok(())
    }

    pub(super) fn push(&self, item: T, bytes: usize) {
        let queue = if bytes > LONG_REQUEST_BYTES { &self.long } else { &self.short };
        queue.waiting.lock().push_back(item);
        queue.has_work.notify_one();
    }

    /// Drops the items that have not been begun and are not wanted any more.
    pub(super) fn retain(&self, is_wanted: impl Fn(&T) -> bool) {
        self.short.waiting.lock().retain(&is_wanted);
        self.long.waiting.lock().retain(&is_wanted);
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
