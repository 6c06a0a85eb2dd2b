//! A budget of memory. A node has one for its requests: their bodies, their copies on the way to a
//! runner and their fetched images. It has another for the replies that are not yet sent, so that
//! new requests cannot take the room of a reply in progress.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use exo_types::generation::{ErrorKind, GenerationError};
use parking_lot::Mutex;
use tokio::sync::Notify;

const MIB: usize = 1 << 20;
/// A reservation of up to the first size may bring the total up to the second. So large requests
/// always leave room for smaller ones.
const CEILINGS: [(usize, usize); 3] =
    [(MIB, 512 * MIB), (16 * MIB, 480 * MIB), (MAX_RESERVATION, MAX_RESERVATION)];
const MAX_RESERVATION: usize = 416 * MIB;

/// A request exists at once in its session, in the pipe or link, and in the runner's queue.
pub const REQUEST_COPIES: usize = 3;
/// Copying or encoding this much takes some milliseconds.
pub(crate) const LARGE_REQUEST_BYTES: usize = 256 << 10;

#[derive(Default)]
pub(crate) struct RequestMemory {
    used: Mutex<usize>,
    released: Notify,
}

/// A part of the budget, which dropping it gives back.
pub struct Reservation {
    memory: Arc<RequestMemory>,
    /// Changed only under the lock of `memory.used`.
    bytes: AtomicUsize,
}

impl RequestMemory {
    /// An empty reservation.
    pub fn reservation(self: &Arc<Self>) -> Reservation {
        Reservation { memory: self.clone(), bytes: AtomicUsize::new(0) }
    }
}

impl Reservation {
    pub fn bytes(&self) -> usize {
        self.bytes.load(Ordering::Relaxed)
    }

    /// Shrinking always succeeds. Growing is `Overloaded` if there is no room now, and
    /// `InvalidRequest` if there never can be.
    pub fn resize(&self, bytes: usize) -> Result<(), GenerationError> {
        let Some(&(_, ceiling)) = CEILINGS.iter().find(|(size, _)| bytes <= *size) else {
            let message = format!(
                "the request needs {} MiB of memory for its prompts, times n, or for its reply; \
                 the limit is {} MiB",
                bytes.div_ceil(MIB),
                MAX_RESERVATION / MIB,
            );
            return Err(GenerationError::new(ErrorKind::InvalidRequest, message));
        };
        let mut used = self.memory.used.lock();
        let held = self.bytes();
        let total = *used - held + bytes;
        if bytes > held && total > ceiling {
            let message = format!(
                "other requests hold {} MiB of this node's memory, which leaves no room for the \
                 {} MiB that this one needs; try again when they have finished",
                (*used - held) / MIB,
                bytes.div_ceil(MIB),
            );
            return Err(GenerationError::new(ErrorKind::Overloaded, message));
        }
        *used = total;
        self.bytes.store(bytes, Ordering::Relaxed);
        if bytes < held {
            self.memory.released.notify_waiters();
        }
        Ok(())
    }

    pub fn grow(&self, bytes: usize) -> Result<(), GenerationError> {
        self.resize(self.bytes().saturating_add(bytes))
    }

    /// As `resize`, but waits for room. Whichever waiter fits goes first, so that none waits behind
    /// a larger one. Cancel-safe.
    pub async fn resize_when_free(&self, bytes: usize) -> Result<(), GenerationError> {
        loop {
            let released = self.memory.released.notified();
            match self.resize(bytes) {
                Err(error) if error.kind == ErrorKind::Overloaded => released.await,
                result => return result,
            }
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.resize(0).expect("shrinking succeeds");
    }
}

/// Runs `work`, and whenever `is_large`, first moves the runtime's other tasks to
/// another thread. They would otherwise wait while a large request is copied, encoded or freed.
pub(crate) async fn without_stalling<T>(
    is_large: impl Fn() -> bool,
    work: impl Future<Output = T>,
) -> T {
    let mut work = pin!(work);
    std::future::poll_fn(|context| {
        if !is_large() {
            return work.as_mut().poll(context);
        }
        tokio::task::block_in_place(|| work.as_mut().poll(context))
    })
    .await
}

#[cfg(test)]
mod tests {
    use futures::FutureExt;
    use rand::prelude::*;

    use super::*;

    fn reserve(memory: &Arc<RequestMemory>, bytes: usize) -> Result<Reservation, ErrorKind> {
        let reservation = memory.reservation();
        reservation.resize(bytes).map_err(|error| error.kind)?;
        Ok(reservation)
    }

    #[test]
    fn each_size_leaves_room_for_the_smaller_ones() {
        let memory = Arc::default();
        let mut held = Vec::new();
        let counts = [100 * MIB, 16 * MIB, MIB].map(|bytes| {
            let before = held.len();
            held.extend(std::iter::from_fn(|| reserve(&memory, bytes).ok()));
            held.len() - before
        });
        assert_eq!(counts, [4, 5, 32]);
        assert_eq!(reserve(&memory, 1).err(), Some(ErrorKind::Overloaded));
        held.clear();
        assert_eq!(reserve(&memory, MAX_RESERVATION + 1).err(), Some(ErrorKind::InvalidRequest));
        assert!(reserve(&memory, MAX_RESERVATION).is_ok());
    }

    #[test]
    fn a_waiter_that_fits_passes_one_that_does_not() {
        let memory = Arc::default();
        let holder = reserve(&memory, 400 * MIB).unwrap();
        let (large, medium) = (memory.reservation(), memory.reservation());
        let mut large_wait = pin!(large.resize_when_free(200 * MIB));
        let mut medium_wait = pin!(medium.resize_when_free(50 * MIB));
        assert!(large_wait.as_mut().now_or_never().is_none());
        assert!(medium_wait.as_mut().now_or_never().is_none());
        holder.resize(300 * MIB).unwrap();
        assert!(large_wait.as_mut().now_or_never().is_none());
        assert_eq!(medium_wait.now_or_never(), Some(Ok(())));
        drop(holder);
        assert_eq!(large_wait.now_or_never(), Some(Ok(())));
    }

    #[test]
    fn the_total_is_what_is_held_and_stays_within_the_budget() {
        let mut random = StdRng::seed_from_u64(1);
        let memory = Arc::<RequestMemory>::default();
        let mut held = Vec::from_iter((0..200).map(|_| memory.reservation()));
        for _ in 0..20_000 {
            let index = random.gen_range(0..held.len());
            let (before, wanted) = (held[index].bytes(), 1 << random.gen_range(10..30));
            if random.gen_bool(0.1) {
                held[index] = memory.reservation();
            } else if held[index].resize(wanted).is_err() {
                assert!(wanted > before && held[index].bytes() == before);
            }
            let used = *memory.used.lock();
            assert_eq!(used, held.iter().map(Reservation::bytes).sum::<usize>());
            assert!(used <= 512 * MIB);
        }
    }
}
