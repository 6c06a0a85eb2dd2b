//! The threads that kernels share.
//!
//! A decode step is hundreds of jobs of a few microseconds each, so workers spin between jobs
//! and sleep only after a pause. Work is claimed rather than assigned, and the caller waits only
//! for claimed work: a worker that has lost its core to another process delays nobody.

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

/// How long a worker stays awake without work. It covers the gap between two decode steps.
const AWAKE: Duration = Duration::from_micros(500);

/// Spins between offers of the core to other threads.
const SPINS: usize = 64;

type Job<'a> = &'a (dyn Fn(Range<usize>) + Sync);

pub(crate) struct Pool {
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    /// Held for the length of a job.
    turn: Mutex<()>,
}

struct PoolState {
    threads: usize,
    /// The job's item count in the high half, and the first unclaimed item in the low half.
    claims: AtomicU64,
    finished: AtomicUsize,
    /// Points to a `Job`, and is read only while holding a claim on it.
    job: AtomicPtr<()>,
    sleepers: AtomicUsize,
    panicked: AtomicBool,
    closed: AtomicBool,
}

impl Pool {
    pub(crate) fn new(threads: usize) -> Self {
        let shared = Arc::new(PoolState {
            threads: threads.max(1),
            claims: AtomicU64::new(0),
            finished: AtomicUsize::new(0),
            job: AtomicPtr::new(ptr::null_mut()),
            sleepers: AtomicUsize::new(0),
            panicked: AtomicBool::new(false),
            closed: AtomicBool::new(false),
        });
        // A thread that the system refuses costs speed only: the others claim its work.
        let workers = (1..threads).filter_map(|index| {
            let shared = Arc::clone(&shared);
            thread::Builder::new()
                .name(format!("exo-cpu-{index}"))
                .spawn(move || shared.serve())
                .ok()
        });
        Self { workers: workers.collect(), shared, turn: Mutex::new(()) }
    }

    pub(crate) fn threads(&self) -> usize {
        self.shared.threads
    }

    /// Calls `job` on disjoint ranges that cover `0..count`, and returns when all have returned.
    pub(crate) fn run(&self, count: usize, job: Job) {
        if count <= 1 || self.workers.is_empty() {
            return job(0..count);
        }
        let turn = self.turn.lock();
        let shared = &*self.shared;
        let items = u32::try_from(count).expect("a job has fewer than 2^32 items");
        shared.finished.store(0, Relaxed);
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        shared.claims.store(u64::from(items) << 32, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.workers.iter().for_each(|worker| worker.thread().unpark());
        }
        shared.work();
        while !spin_until(|| shared.finished.load(Acquire) == count) {
            thread::yield_now();
        }
        let panicked = shared.panicked.swap(false, Relaxed);
        drop(turn);
        assert!(!panicked, "a CPU kernel panicked");
    }

    /// Calls `job` with the index and contents of each `size` items; the last may be fewer.
    pub(crate) fn for_chunks<T: Send>(
        &self,
        items: &mut [T],
        size: usize,
        job: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let total = items.len();
        let items = Disjoint::new(items);
        self.run(total.div_ceil(size), &|chunks| {
            for index in chunks {
                // SAFETY: the pool hands out each index once, and chunks do not overlap.
                job(index, unsafe { items.slice(index * size..total.min((index + 1) * size)) });
            }
        });
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.shared.closed.store(true, SeqCst);
        for worker in self.workers.drain(..) {
            worker.thread().unpark();
            // A job's panic was caught and reported to its caller.
            worker.join().ok();
        }
    }
}

impl PoolState {
    fn has_work(&self) -> bool {
        let claims = self.claims.load(SeqCst);
        (claims as u32) < (claims >> 32) as u32
    }

    /// Early claims are long, for sequential reads; late ones are short, so all end together.
    fn claim(&self) -> Option<Range<usize>> {
        let mut range = 0..0;
        let take = |claims: u64| {
            let (count, next) = ((claims >> 32) as usize, claims as u32 as usize);
            range = next..next + (count - next).div_ceil(2 * self.threads);
            (next < count).then_some(claims + range.len() as u64)
        };
        self.claims.fetch_update(AcqRel, Acquire, take).ok().map(|_| range)
    }

    fn work(&self) {
        while let Some(range) = self.claim() {
            let items = range.len();
            // SAFETY: `run` keeps the job alive until every claim is counted as finished.
            let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
            if catch_unwind(AssertUnwindSafe(|| job(range))).is_err() {
                self.panicked.store(true, Relaxed);
            }
            self.finished.fetch_add(items, Release);
        }
    }

    fn serve(&self) {
        let mut idle_since = None;
        while !self.closed.load(Relaxed) {
            if spin_until(|| self.has_work()) {
                self.work();
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < AWAKE {
                thread::yield_now();
            } else {
                self.sleepers.fetch_add(1, SeqCst);
                if !self.has_work() {
                    thread::park();
                }
                self.sleepers.fetch_sub(1, SeqCst);
                idle_since = None;
            }
        }
    }
}

fn spin_until(done: impl Fn() -> bool) -> bool {
    (0..SPINS).any(|_| {
        let done = done();
        if !done {
            std::hint::spin_loop();
        }
        done
    })
}

/// A slice whose parts several threads write at once.
pub(crate) struct Disjoint<'a, T> {
    start: *mut T,
    length: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: each part is used by one thread only, which `slice` demands of its caller.
unsafe impl<T: Send> Sync for Disjoint<'_, T> {}

impl<'a, T> Disjoint<'a, T> {
    pub(crate) fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), length: items.len(), borrow: std::marker::PhantomData }
    }

    /// # Safety
    /// No other slice that is in use may overlap `range`.
    #[inline(always)]
    #[expect(clippy::mut_from_ref)]
    pub(crate) unsafe fn slice(&self, range: Range<usize>) -> &mut [T] {
        assert!(range.start <= range.end && range.end <= self.length);
        // SAFETY: the range is in bounds, and the caller vouches that it is not shared.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(range.start), range.len()) }
    }
}
