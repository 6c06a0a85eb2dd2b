//! What users of a stream hold.

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::StreamExt;
use tokio::sync::mpsc;

use super::End;
use super::channel::{Channel, Piece};
use crate::MAX_MESSAGE_BYTES;
use crate::error::{Error, Result, check_size};

const MAX_CONCURRENT_ANSWERS: usize = 256;
/// How long an accepted stream may take to deliver its request.
const REQUEST_DEADLINE: Duration = Duration::from_secs(60);

/// Carries whole messages both ways, in order. Each direction has its own flow control and ends
/// by itself; both fail when the peer goes down.
pub struct Stream {
    /// The node at the other end.
    pub peer: String,
    pub sender: StreamSender,
    pub receiver: StreamReceiver,
}

/// Dropping it without [`StreamSender::finish`] still delivers what was sent, and the reader
/// then gets [`Error::StreamClosed`].
pub struct StreamSender(Arc<End>);

/// Dropping it makes the other end's sends fail.
pub struct StreamReceiver(Arc<End>);

/// Streams that peers opened to one service. Dropping it withdraws the service.
pub struct Listener {
    pub(super) incoming: mpsc::Receiver<Stream>,
}

impl Stream {
    pub(super) fn new(peer: &str, end: &Arc<End>) -> Self {
        let (sender, receiver) = (StreamSender(end.clone()), StreamReceiver(end.clone()));
        Self { peer: peer.to_owned(), sender, receiver }
    }
}

impl StreamSender {
    /// Queues a message, waiting only while the reader is megabytes behind. If it is cancelled,
    /// no part of the message is sent.
    pub async fn send(&mut self, message: Bytes) -> Result<()> {
        check_size("the message", message.len(), MAX_MESSAGE_BYTES)?;
        self.0.wait(|channel| channel.write(&message, Instant::now())).await
    }

    /// Tells the reader that it has everything.
    pub fn finish(self) {
        self.0.with_channel(|channel| channel.end_writing(Piece::Finish, Instant::now()));
    }

    /// Waits until sending would fail, because the reader was dropped or its node is down.
    pub async fn closed(&self) -> Error {
        self.0.wait(|channel| channel.write_error()).await
    }
}

impl Drop for StreamSender {
    fn drop(&mut self) {
        self.0.with_channel(|channel| channel.end_writing(Piece::Abandon, Instant::now()));
    }
}

impl StreamReceiver {
    /// The next message, or `None` once the sender has finished. Messages that arrived before a
    /// failure are read before its error. Cancelling loses nothing.
    pub async fn recv(&mut self) -> Result<Option<Bytes>> {
        self.0.wait(Channel::read).await
    }
}

impl Drop for StreamReceiver {
    fn drop(&mut self) {
        self.0.with_channel(Channel::end_reading);
    }
}

impl Listener {
    /// `None` once networking has shut down. Cancelling loses nothing.
    pub async fn accept(&mut self) -> Option<Stream> {
        self.incoming.recv().await
    }

    /// Serves [`Net::request`](crate::Net::request) until shutdown, many requests at a time.
    /// The handler gets the asking node and its request, and is dropped if that node gives up.
    pub async fn answer<F, Fut>(mut self, handler: F)
    where
        F: Fn(String, Bytes) -> Fut + Send + Sync + 'static,
        Fut: Future<Output = Bytes> + Send,
    {
        let answer_one = |Stream { peer, mut sender, mut receiver }| {
            let handler = &handler;
            async move {
                let request = tokio::time::timeout(REQUEST_DEADLINE, receiver.recv()).await;
                let Ok(Ok(Some(request))) = request else { return };
                let reply = tokio::select! {
                    reply = handler(peer, request) => reply,
                    _ = sender.closed() => return,
                };
                if sender.send(reply).await.is_ok() {
                    sender.finish();
                }
            }
        };
        futures::stream::poll_fn(|context| self.incoming.poll_recv(context))
            .for_each_concurrent(MAX_CONCURRENT_ANSWERS, answer_one)
            .await;
    }
}
