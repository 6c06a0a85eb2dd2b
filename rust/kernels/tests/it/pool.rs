use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use self::source::Pool;

#[expect(dead_code, reason = "only the kernels prefetch")]
#[path = "../../src/pool.rs"]
mod source;

#[test]
fn every_item_of_every_job_runs_once() {
    let rng = &mut StdRng::seed_from_u64(1);
    for threads in [1, 2, 7, 64] {
        let pool = Pool::new(threads);
        assert_eq!(pool.threads(), threads);
        for _ in 0..300 {
            let limit = [4, 100, 3000][rng.gen_range(0..3)];
            let mut runs = vec![0; rng.gen_range(0..limit)];
            pool.for_chunks(&mut runs, 1, |_, run| run[0] += 1);
            assert!(runs.iter().all(|&count| count == 1));
        }
    }
}

#[test]
fn a_thread_that_stalls_keeps_only_a_sixteenth_of_its_share() {
    const SHARE: usize = 160;
    for threads in [2, 8, 32] {
        let count = threads * SHARE;
        let (done, has_stalled) = (AtomicUsize::new(0), AtomicBool::new(false));
        let deadline = Instant::now() + Duration::from_secs(60);
        Pool::new(threads).run(count, &|items| {
            if !has_stalled.swap(true, Relaxed) {
                assert!(items.len() <= SHARE / 16);
                while done.load(Relaxed) < count - items.len() {
                    assert!(Instant::now() < deadline, "the others did not take the rest");
                    std::thread::yield_now();
                }
            }
            done.fetch_add(items.len(), Relaxed);
        });
        assert_eq!(done.into_inner(), count);
    }
}

#[test]
fn a_thread_prepares_once_for_all_of_its_claims() {
    let (calls, done) = (AtomicUsize::new(0), AtomicUsize::new(0));
    Pool::new(3).run_by_thread(3000, &|claims| {
        calls.fetch_add(1, Relaxed);
        done.fetch_add(claims.flatten().count(), Relaxed);
    });
    assert!((1..=3).contains(&calls.into_inner()));
    assert_eq!(done.into_inner(), 3000);
}

#[test]
fn a_panic_reaches_the_caller_and_spares_the_pool() {
    let pool = Pool::new(3);
    let failing = || pool.run(30, &|items| assert!(!items.contains(&17)));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(failing)).is_err());
    let at_once = || pool.run_by_thread(30, &|_| panic!("before any claim is taken"));
    assert!(std::panic::catch_unwind(std::panic::AssertUnwindSafe(at_once)).is_err());
    let done = AtomicUsize::new(0);
    pool.run(30, &|items| _ = done.fetch_add(items.len(), Relaxed));
    assert_eq!(done.into_inner(), 30);
}
