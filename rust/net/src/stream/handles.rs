//! What users of a stream hold.

use std::sync::Arc;
use std::task::Poll;
use std::time::{Duration, Instant};

use bytes::Bytes;
use futures::StreamExt;
use tokio::sync::mpsc;

use super::Endpoint;
use super::channel::{Channel, Fragment};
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
pub struct StreamSender(Arc<Endpoint>);

/// Dropping it makes the other end's sends fail.
pub struct StreamReceiver(Arc<Endpoint>);

/// Streams that peers opened to one service. Dropping it withdraws the service.
pub struct Listener {
    pub(super) incoming: mpsc::Receiver<Stream>,
}

impl Stream {
    pub(super) fn new(peer: &str, endpoint: &Arc<Endpoint>) -> Self {
        Self {
            peer: peer.to_owned(),
            sender: StreamSender(endpoint.clone()),
            receiver: StreamReceiver(endpoint.clone()),
        }
    }
}

impl StreamSender {
    /// Queues a message, waiting only while the reader is megabytes behind. If it is cancelled,
    /// no part of the message is sent.
    pub async fn send(&mut self, message: Bytes) -> Result<()> {
        check_size("the message", message.len(), MAX_MESSAGE_BYTES)?;
        self.0.wait(|channel| channel.poll_write(&message, Instant::now())).await
    }

    /// Tells the reader that it has everything.
    pub fn finish(self) {
        self.0.with_channel(|channel| channel.end_writing(Fragment::Finish, Instant::now()));
    }

    /// Waits until sending would fail, because the reader was dropped or its node is down.
    pub async fn closed(&self) -> Error {
        self.0.wait(|channel| channel.write_error().map_or(Poll::Pending, Poll::Ready)).await
    }
}

impl Drop for StreamSender {
    fn drop(&mut self) {
        self.0.with_channel(|channel| channel.end_writing(Fragment::Abandon, Instant::now()));
    }
}

impl StreamReceiver {
    /// The next message, or `None` once the sender has finished. Messages that arrived before a
    /// failure are read before its error. Cancelling loses nothing.
    pub async fn recv(&mut self) -> Result<Option<Bytes>> {
        self.0.wait(Channel::poll_read).await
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
        let handler = &handler;
        let serve = |stream: Stream| async move {
            let peer = stream.peer.clone();
            if let Err(error) = answer_one(stream, handler).await {
                tracing::debug!("a request from node {peer} went unanswered: {error}");
            }
        };
        futures::stream::poll_fn(|context| self.incoming.poll_recv(context))
            .for_each_concurrent(MAX_CONCURRENT_ANSWERS, serve)
            .await;
    }
}

async fn answer_one<F, Fut>(stream: Stream, handler: &F) -> Result<()>
where
    F: Fn(String, Bytes) -> Fut,
    Fut: Future<Output = Bytes>,
{
    let Stream { peer, mut sender, mut receiver } = stream;
    let Ok(received) = tokio::time::timeout(REQUEST_DEADLINE, receiver.recv()).await else {
        return Err(Error::Timeout("waiting for the request".to_owned()));
    };
    let request = received?.ok_or(Error::StreamClosed)?;
    let reply = tokio::select! {
        reply = handler(peer, request) => reply,
        error = sender.closed() => return Err(error),
    };
    sender.send(reply).await?;
    sender.finish();
    Ok(())
}
