//! Ordered, reliable streams of messages between two nodes.
//!
//! zenoh 1.10.2's reliability is TCP's, one hop at a time. Its `Reliability` setting only chooses a
//! link and retransmits nothing, `route_data` silently drops a packet that has no route, and a
//! receiver accepts gaps in sequence numbers (`SeqNum::roll`). So packets are lost whenever a
//! connection is replaced or the routes change, though both nodes stay up. Its only backpressure
//! stalls the whole connection, where one slow reader must hold up only its own writer.
//!
//! `zenoh-ext`'s `AdvancedPublisher` does recover lost samples, but from a cache of the last few,
//! which it overwrites without asking whether they arrived, and it has no flow control either.
//!
//! `a_stream_loses_nothing_when_its_route_breaks_and_another_remains` hangs without our resends.

mod channel;
mod handles;

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::{Notify, mpsc};

pub(crate) use self::channel::Frame;
use self::channel::{Channel, POLL_PERIOD};
pub use self::handles::{Listener, Stream, StreamReceiver, StreamSender};
use crate::context::{Context, Incarnation};
use crate::error::{Error, Result, check_size};
use crate::names::MAX_KEY_BYTES;
use crate::outbox::{Outbox, Traffic};
use crate::packet::{Packet, To};

const MAX_STREAMS: usize = 16_384;
const MAX_UNACCEPTED_STREAMS: usize = 1024;

/// The opener's number for a stream is even, and the acceptor's is the odd one after it. A frame
/// carries its sender's number.
type StreamKey = (Incarnation, u64);

pub(crate) struct Streams {
    outbox: Arc<Outbox>,
    table: Mutex<Table>,
    in_use: Notify,
}

#[derive(Default)]
struct Table {
    endpoints: HashMap<StreamKey, Arc<Endpoint>>,
    listeners: HashMap<String, mpsc::Sender<Stream>>,
    next_id: u64,
    closed: bool,
}

/// A channel, and what connects it to the network and to the tasks that wait on it.
struct Endpoint {
    key: StreamKey,
    traffic: Traffic,
    outbox: Arc<Outbox>,
    channel: Mutex<Channel>,
    changed: Notify,
}

impl Endpoint {
    fn with_channel<T>(&self, action: impl FnOnce(&mut Channel) -> T) -> T {
        let mut channel = self.channel.lock();
        let result = action(&mut channel);
        let (peer, id) = self.key;
        for (frame, body) in channel.outgoing.drain(..) {
            let is_ack = matches!(frame, Frame::Ack { .. });
            let traffic = if is_ack { Traffic::Interactive } else { self.traffic };
            self.outbox.send_with_body(traffic, To::One(peer), Packet::Stream { id, frame }, body);
        }
        result
    }

    /// As `with_channel`, for an action that may end a task's wait.
    fn change(&self, action: impl FnOnce(&mut Channel)) {
        self.with_channel(action);
        self.changed.notify_waiters();
    }

    async fn wait<T>(&self, mut poll: impl FnMut(&mut Channel) -> Poll<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Poll::Ready(result) = self.with_channel(&mut poll) {
                return result;
            }
            changed.await;
        }
    }

    fn receive(&self, node: &str, frame: Frame, body: Bytes) {
        self.change(|channel| channel.receive(node, frame, body, Instant::now()));
    }

    fn fail(&self, error: Error) {
        self.log_failure(&error);
        self.change(|channel| channel.fail(error));
    }

    fn log_failure(&self, error: &Error) {
        let (peer, id) = self.key;
        tracing::debug!("stream {id} with peer {peer} ended: {error}");
    }

    /// Returns `Break` once the stream need not be kept.
    fn tick(&self) -> ControlFlow<()> {
        self.with_channel(|channel| {
            if !channel.is_done() {
                channel.tick(Instant::now());
                return ControlFlow::Continue(());
            }
            if let Some(error) = channel.failure() {
                self.log_failure(error);
            }
            ControlFlow::Break(())
        })
    }
}

impl Streams {
    pub fn start(context: &Context, outbox: Arc<Outbox>) -> Arc<Self> {
        let streams = Arc::new(Self { outbox, table: Mutex::default(), in_use: Notify::new() });
        context.spawn(streams.clone().run_timer());
        streams
    }

    pub fn listen(&self, service: &str) -> Result<Listener> {
        check_size("the service name", service.len(), MAX_KEY_BYTES)?;
        let mut table = self.table.lock();
        if table.closed {
            return Err(Error::Closed);
        }
        table.listeners.retain(|_, listener| !listener.is_closed());
        if table.listeners.contains_key(service) {
            return Err(Error::Invalid(format!("the service {service:?} already has a listener")));
        }
        let (sender, incoming) = mpsc::channel(MAX_UNACCEPTED_STREAMS);
        table.listeners.insert(service.to_owned(), sender);
        Ok(Listener { incoming })
    }

    pub async fn open(
        &self,
        peer: Incarnation,
        node: &str,
        service: &str,
        traffic: Traffic,
    ) -> Result<Stream> {
        check_size("the service name", service.len(), MAX_KEY_BYTES)?;
        let endpoint = {
            let mut table = self.table.lock();
            table.next_id += 2;
            let key = (peer, table.next_id);
            let open = Frame::Open { service: service.to_owned(), traffic };
            self.add(&mut table, key, traffic, Some(open))?
        };
        // Made first, so that the endpoint is cleared away if the caller gives up.
        let stream = Stream::new(node, &endpoint);
        endpoint.wait(|channel| channel.poll_opened()).await?;
        Ok(stream)
    }

    pub fn receive(&self, peer: Incarnation, node: &str, id: u64, frame: Frame, body: Bytes) {
        let key = (peer, id ^ 1);
        let mut table = self.table.lock();
        if let Some(endpoint) = table.endpoints.get(&key).cloned() {
            drop(table);
            endpoint.receive(node, frame, body);
            return;
        }
        let answer = match &frame {
            Frame::Open { service, traffic } if id.is_multiple_of(2) => {
                match self.accept(&mut table, key, node, service, *traffic) {
                    Ok(endpoint) => {
                        endpoint.receive(node, frame, body);
                        return;
                    }
                    Err(reason) => {
                        tracing::debug!("refused stream {id} of peer {peer}: {reason}");
                        Frame::Refuse { reason }
                    }
                }
            }
            Frame::Data { .. } | Frame::Poll { .. } => Frame::Reset,
            _ => return,
        };
        self.outbox.send(To::One(peer), Packet::Stream { id: key.1, frame: answer });
    }

    pub fn fail_peer(&self, peer: Incarnation, node: &str) {
        for (_, endpoint) in self.table.lock().endpoints.extract_if(|key, _| key.0 == peer) {
            endpoint.fail(Error::PeerUnreachable(node.to_owned()));
        }
    }

    pub fn close(&self) {
        let closed = Table { closed: true, ..Table::default() };
        for endpoint in std::mem::replace(&mut *self.table.lock(), closed).endpoints.values() {
            endpoint.fail(Error::Closed);
        }
    }

    /// The error is the reason to give the opener.
    fn accept(
        &self,
        table: &mut Table,
        key: StreamKey,
        node: &str,
        service: &str,
        traffic: Traffic,
    ) -> std::result::Result<Arc<Endpoint>, String> {
        let listener = table.listeners.get(service).filter(|listener| !listener.is_closed());
        let listener = listener.cloned().ok_or_else(|| format!("nothing serves {service:?}"))?;
        let permit = listener.try_reserve().map_err(|_| format!("{service:?} is too busy"))?;
        let endpoint = self.add(table, key, traffic, None).map_err(|error| error.to_string())?;
        permit.send(Stream::new(node, &endpoint));
        Ok(endpoint)
    }

    fn add(
        &self,
        table: &mut Table,
        key: StreamKey,
        traffic: Traffic,
        opening: Option<Frame>,
    ) -> Result<Arc<Endpoint>> {
        if table.closed {
            return Err(Error::Closed);
        }
        if table.endpoints.len() >= MAX_STREAMS {
            return Err(Error::Congested);
        }
        let channel = Mutex::new(Channel::new(opening, Instant::now()));
        let outbox = self.outbox.clone();
        let endpoint = Arc::new(Endpoint { key, traffic, outbox, channel, changed: Notify::new() });
        let replaced = table.endpoints.insert(key, endpoint.clone());
        assert!(replaced.is_none(), "two streams have the key {key:?}");
        self.in_use.notify_one();
        Ok(endpoint)
    }

    async fn run_timer(self: Arc<Self>) {
        loop {
            if self.table.lock().endpoints.is_empty() {
                self.in_use.notified().await;
            }
            tokio::time::sleep(POLL_PERIOD).await;
            self.table.lock().endpoints.retain(|_, endpoint| endpoint.tick().is_continue());
        }
    }
}
