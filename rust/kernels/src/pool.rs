//! The threads that kernels share.
//!
//! A decode step is hundreds of jobs of a few microseconds each, so workers spin between jobs
//! and sleep only after a pause.
//!
//! Each thread starts on its own share of a job, so that it reads memory in order and contends for
//! nothing. It claims the share a little at a time, and then helps with the others. The caller waits
//! only for claimed work, so a slow core, or one that another process has taken, holds up little.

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

/// A claim takes this part of what is left of a share. A thread would have to be this many times
/// slower than the rest to finish its first claim after they had done everything else.
const CLAIM_DIVISOR: usize = 16;

/// The ranges of a job that fall to one thread. Each is claimed only when it is asked for.
pub(crate) type Claims<'a> = &'a mut dyn Iterator<Item = Range<usize>>;

type Job<'a> = &'a (dyn Fn(Claims) + Sync);

pub(crate) struct Pool {
    shared: Arc<PoolState>,
    workers: Vec<JoinHandle<()>>,
    /// Held for the length of a job.
    turn: Mutex<()>,
}

/// The end of a thread's items in the high half, and the first unclaimed one in the low half.
/// It has a pair of cache lines to itself, since CPUs fetch them in pairs.
#[derive(Default)]
#[repr(align(128))]
struct Share(AtomicU64);

/// The number of jobs so far in the high half, and the shares that the last has in the low half.
#[derive(Default)]
#[repr(align(128))]
struct Announcement(AtomicU64);

struct PoolState {
    shares: Vec<Share>,
    announcement: Announcement,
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
            shares: (0..threads.max(1)).map(|_| Share::default()).collect(),
            announcement: Announcement::default(),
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
                .spawn(move || shared.serve(index))
                .ok()
        });
        Self { workers: workers.collect(), shared, turn: Mutex::new(()) }
    }

    pub(crate) fn threads(&self) -> usize {
        self.shared.shares.len()
    }

    /// Calls `job` on disjoint ranges that cover `0..count`, and returns when all have returned.
    pub(crate) fn run(&self, count: usize, job: &(impl Fn(Range<usize>) + Sync)) {
        self.run_by_thread(count, &|claims| claims.for_each(job));
    }

    /// As [`Self::run`], but calls `job` once on each thread that takes part, so that it can
    /// prepare once. It must take all of its claims.
    pub(crate) fn run_by_thread(&self, count: usize, job: Job) {
        if count <= 1 || self.workers.is_empty() {
            return job(&mut std::iter::once(0..count));
        }
        let turn = self.turn.lock();
        let shared = &*self.shared;
        assert!(u32::try_from(count).is_ok(), "a job has fewer than 2^32 items");
        shared.finished.store(0, Relaxed);
        shared.job.store(ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        let used = count.min(shared.shares.len());
        for (index, Share(share)) in shared.shares[..used].iter().enumerate() {
            let [start, end] = [index, index + 1].map(|index| (count * index / used) as u64);
            share.store(end << 32 | start, Release);
        }
        let Announcement(announcement) = &shared.announcement;
        let jobs = (announcement.load(Relaxed) >> 32) + 1;
        announcement.store(jobs << 32 | used as u64, SeqCst);
        if shared.sleepers.load(SeqCst) > 0 {
            self.workers.iter().take(used - 1).for_each(|worker| worker.thread().unpark());
        }
        shared.work(0, used);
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

impl Share {
    fn claim(&self) -> Option<Range<usize>> {
        let mut range = 0..0;
        let take = |share: u64| {
            let (end, next) = ((share >> 32) as usize, share as u32 as usize);
            range = next..next + (end - next).div_ceil(CLAIM_DIVISOR);
            (next < end).then_some(share + range.len() as u64)
        };
        self.0.fetch_update(AcqRel, Acquire, take).ok().map(|_| range)
    }
}

impl PoolState {
    /// Goes through the first `used` shares, starting with thread `index`'s own. A thread that is
    /// late may find the next job's items there, which are as good.
    fn work(&self, index: usize, used: usize) {
        let shares = (index..used).chain(0..index).map(|index| &self.shares[index]);
        let mut items = 0;
        let mut claims = shares
            .flat_map(|share| std::iter::from_fn(|| share.claim()))
            .inspect(|range| items += range.len())
            .peekable();
        // Only a panic leaves claims for another round.
        while claims.peek().is_some() {
            // SAFETY: `run_by_thread` keeps the job alive until every claim is counted as finished.
            let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
            if catch_unwind(AssertUnwindSafe(|| job(&mut claims))).is_err() {
                self.panicked.store(true, Relaxed);
                // It may have come before the first claim was taken.
                claims.next();
            }
        }
        if items > 0 {
            self.finished.fetch_add(items, Release);
        }
    }

    fn serve(&self, index: usize) {
        let announcement = || self.announcement.0.load(SeqCst);
        let (mut seen, mut idle_since) = (0, None);
        while !self.closed.load(Relaxed) {
            if spin_until(|| announcement() != seen) {
                seen = announcement();
                let used = seen as u32 as usize;
                if index < used {
                    self.work(index, used);
                }
                idle_since = None;
            } else if idle_since.get_or_insert_with(Instant::now).elapsed() < AWAKE {
                thread::yield_now();
            } else {
                self.sleepers.fetch_add(1, SeqCst);
                if announcement() == seen {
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

    pub(crate) fn as_ptr(&self) -> *const T {
        self.start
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
