//! Lets a Python event loop follow a Rust stream, with no thread between them.

use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, RawFd};
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use futures::{Stream, StreamExt};

/// Wakes an event loop that watches the other end of a socket pair. That needs no GIL.
struct SocketWaker(UnixStream);

impl Wake for SocketWaker {
    fn wake(self: Arc<Self>) {
        // If the socket is full it is readable already, and if it is closed nobody is waiting.
        let _ = (&self.0).write(&[0]);
    }
}

pub(crate) struct Wakeups {
    waker: Waker,
    socket: UnixStream,
}

impl Wakeups {
    pub fn new() -> io::Result<Self> {
        let (sender, socket) = UnixStream::pair()?;
        sender.set_nonblocking(true)?;
        socket.set_nonblocking(true)?;
        Ok(Self { waker: Arc::new(SocketWaker(sender)).into(), socket })
    }

    /// Readable when `take_ready` may have more.
    pub fn descriptor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Up to `limit` of the items that have arrived, without waiting.
    pub fn take_ready<S: Stream + Unpin>(&self, stream: &mut S, limit: usize) -> Vec<S::Item> {
        // Bytes that this leaves behind only cause another call.
        let _ = (&self.socket).read(&mut [0; 64]);
        let mut context = Context::from_waker(&self.waker);
        let mut items = Vec::new();
        while items.len() < limit {
            match stream.poll_next_unpin(&mut context) {
                Poll::Ready(Some(item)) => items.push(item),
                Poll::Ready(None) | Poll::Pending => return items,
            }
        }
        self.waker.wake_by_ref();
        items
    }
}
