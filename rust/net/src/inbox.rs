//! A queue whose producer never waits, since the producer is a network thread.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::Notify;

/// Past this many unread bytes, new items are counted as lost.
const MAX_UNREAD_BYTES: usize = 256 << 20;
/// Room beyond that for notices, so that a flood of messages cannot hide a peer's departure.
const NOTICE_RESERVE_BYTES: usize = 16 << 20;
const ITEM_OVERHEAD_BYTES: usize = 256;

/// Items that arrived and have not been read yet, up to 256 MiB of them.
pub struct Inbox<T>(Arc<InboxInner<T>>);

/// The producing end. Dropping it ends the inbox.
pub(crate) struct InboxSender<T>(Weak<InboxInner<T>>);

struct InboxInner<T> {
    queue: Mutex<Queue<T>>,
    changed: Notify,
}

struct Queue<T> {
    items: VecDeque<(T, usize)>,
    bytes: usize,
    lost: u64,
    closed: bool,
}

pub(crate) fn inbox<T>() -> (InboxSender<T>, Inbox<T>) {
    let queue = Mutex::new(Queue { items: VecDeque::new(), bytes: 0, lost: 0, closed: false });
    let inner = Arc::new(InboxInner { queue, changed: Notify::new() });
    (InboxSender(Arc::downgrade(&inner)), Inbox(inner))
}

impl<T> Inbox<T> {
    /// The next item, or `None` once networking has shut down. Cancelling loses nothing.
    pub async fn recv(&mut self) -> Option<T> {
        self.ready().await;
        self.try_recv()
    }

    /// Waits until there is an item or there will be no more, without taking it.
    pub async fn ready(&self) {
        loop {
            let changed = self.0.changed.notified();
            if self.0.queue.lock().is_ready() {
                return;
            }
            changed.await;
        }
    }

    pub fn try_recv(&self) -> Option<T> {
        let mut queue = self.0.queue.lock();
        let (item, bytes) = queue.items.pop_front()?;
        queue.bytes -= bytes;
        Some(item)
    }

    /// Whether networking has shut down and every item has been read.
    pub fn is_finished(&self) -> bool {
        let queue = self.0.queue.lock();
        queue.closed && queue.items.is_empty()
    }

    /// How many items did not fit since the last call.
    pub fn take_lost(&self) -> u64 {
        std::mem::take(&mut self.0.queue.lock().lost)
    }
}

impl<T> Queue<T> {
    fn is_ready(&self) -> bool {
        self.closed || !self.items.is_empty()
    }
}

impl<T> InboxSender<T> {
    pub fn push(&self, item: T, bytes: usize) {
        self.push_within(item, bytes, MAX_UNREAD_BYTES);
    }

    pub fn push_notice(&self, item: T) {
        self.push_within(item, 0, MAX_UNREAD_BYTES + NOTICE_RESERVE_BYTES);
    }

    fn push_within(&self, item: T, bytes: usize, limit: usize) {
        let Some(inner) = self.0.upgrade() else { return };
        let bytes = bytes + ITEM_OVERHEAD_BYTES;
        let mut queue = inner.queue.lock();
        if queue.closed {
            return;
        }
        if queue.bytes + bytes <= limit {
            queue.bytes += bytes;
            queue.items.push_back((item, bytes));
            inner.changed.notify_waiters();
            return;
        }
        queue.lost += 1;
        let is_first_loss = queue.lost == 1;
        drop(queue);
        if is_first_loss {
            tracing::warn!("dropping incoming messages: {} MiB are still unread", limit >> 20);
        }
    }

    pub fn has_reader(&self) -> bool {
        self.0.strong_count() > 0
    }

    pub fn close(&self) {
        if let Some(inner) = self.0.upgrade() {
            inner.queue.lock().closed = true;
            inner.changed.notify_waiters();
        }
    }
}

impl<T> Drop for InboxSender<T> {
    fn drop(&mut self) {
        self.close();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_full_inbox_counts_losses_and_still_takes_notices() {
        let (sender, mut inbox) = inbox();
        sender.push("fits", MAX_UNREAD_BYTES - ITEM_OVERHEAD_BYTES);
        sender.push("lost", 1);
        sender.push_notice("notice");
        drop(sender);
        assert_eq!((inbox.take_lost(), inbox.take_lost()), (1, 0));
        assert_eq!(inbox.recv().await, Some("fits"));
        assert_eq!(inbox.recv().await, Some("notice"));
        assert_eq!(inbox.recv().await, None);
    }
}
