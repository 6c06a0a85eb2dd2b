//! Sends large messages on a thread of their own, so that a rank computes while they travel.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::mpsc::{self, SyncSender};
use std::thread;

use crate::error::{Error, Result};

/// The link takes this much without blocking, and sooner than a thread could wake.
const MAX_DIRECT_BYTES: usize = 256 << 10;
/// Past this many, the sender waits. It covers two steps, each with its plan and its timings.
const MAX_QUEUED: usize = 6;

type Transmit = dyn Fn(Vec<u8>) -> Result<()> + Send + Sync;

pub(super) struct SendQueue {
    transmit: Arc<Transmit>,
    queue: SyncSender<Vec<u8>>,
    /// With the one that is being sent.
    num_queued: Arc<AtomicUsize>,
}

impl SendQueue {
    /// `on_failure` is told if a message that was queued cannot be sent.
    pub(super) fn start(
        transmit: impl Fn(Vec<u8>) -> Result<()> + Send + Sync + 'static,
        on_failure: impl FnOnce(Error) + Send + 'static,
    ) -> Result<Self> {
        let (queue, messages) = mpsc::sync_channel(MAX_QUEUED);
        let this = Self { transmit: Arc::new(transmit), queue, num_queued: Arc::default() };
        let (transmit, num_queued) = (Arc::clone(&this.transmit), Arc::clone(&this.num_queued));
        let send_all = move || {
            for message in messages {
                if let Err(error) = transmit(message) {
                    return on_failure(error);
                }
                num_queued.fetch_sub(1, Ordering::Release);
            }
        };
        thread::Builder::new().name("exo-send".into()).spawn(send_all).map_err(Error::ring)?;
        Ok(this)
    }

    /// Messages keep their order.
    pub(super) fn send(&self, message: Vec<u8>) -> Result<()> {
        if message.len() <= MAX_DIRECT_BYTES && self.num_queued.load(Ordering::Acquire) == 0 {
            return (self.transmit)(message);
        }
        self.num_queued.fetch_add(1, Ordering::Relaxed);
        self.queue.send(message).map_err(|_| Error::ring("an earlier message could not be sent"))
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    const DEADLINE: Duration = Duration::from_secs(30);
    const LARGE: usize = MAX_DIRECT_BYTES + 1;

    #[test]
    fn a_full_link_holds_up_no_sender_and_small_messages_wait_their_turn() {
        // It takes nothing until it is read.
        let (link, far_end) = mpsc::sync_channel(0);
        let transmit = move |message: Vec<u8>| link.send(message.len()).map_err(Error::ring);
        let queue = SendQueue::start(transmit, |error| panic!("{error}")).unwrap();
        let lengths = [LARGE, 1, LARGE + 1, 2];
        for length in lengths {
            queue.send(vec![0; length]).unwrap();
        }
        assert_eq!(lengths.map(|_| far_end.recv_timeout(DEADLINE).unwrap()), lengths);
    }

    #[test]
    fn a_queued_message_that_fails_is_reported() {
        let (report, reports) = mpsc::channel();
        let on_failure = move |error: Error| report.send(error.to_string()).unwrap();
        let queue = SendQueue::start(|_| Err(Error::ring("it broke")), on_failure).unwrap();
        queue.send(vec![0; LARGE]).unwrap();
        assert!(reports.recv_timeout(DEADLINE).unwrap().ends_with("it broke"));
        assert!((0..=MAX_QUEUED).any(|_| queue.send(vec![0]).is_err()));
    }
}
