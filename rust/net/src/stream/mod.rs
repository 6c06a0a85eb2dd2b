//! Ordered, reliable streams of messages between two nodes.

mod channel;
mod handles;

use std::collections::HashMap;
use std::sync::Arc;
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
    ends: HashMap<StreamKey, Arc<End>>,
    listeners: HashMap<String, mpsc::Sender<Stream>>,
    next_id: u64,
    closed: bool,
}

/// A channel, and what connects it to the network and to the tasks that wait on it.
struct End {
    key: StreamKey,
    traffic: Traffic,
    outbox: Arc<Outbox>,
    channel: Mutex<Channel>,
    changed: Notify,
}

impl End {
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

    fn change(&self, action: impl FnOnce(&mut Channel)) {
        self.with_channel(action);
        self.changed.notify_waiters();
    }

    async fn wait<T>(&self, mut attempt: impl FnMut(&mut Channel) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(result) = self.with_channel(&mut attempt) {
                return result;
            }
            changed.await;
        }
    }
}

impl Streams {
    pub fn start(context: &Context, outbox: Arc<Outbox>) -> Arc<Self> {
        let streams = Arc::new(Self { outbox, table: Mutex::default(), in_use: Notify::new() });
        context.spawn(streams.clone().keep_time());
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
        let end = {
            let mut table = self.table.lock();
            table.next_id += 2;
            let key = (peer, table.next_id);
            let open = Frame::Open { service: service.to_owned(), traffic };
            self.add(&mut table, key, traffic, Some(open))?
        };
        // Made first, so that the end is cleared away if the caller gives up.
        let stream = Stream::new(node, &end);
        end.wait(|channel| channel.opened()).await.map(|()| stream)
    }

    pub fn receive(&self, peer: Incarnation, node: &str, id: u64, frame: Frame, body: Bytes) {
        let key = (peer, id ^ 1);
        let mut table = self.table.lock();
        let answer = match (table.ends.get(&key).cloned(), &frame) {
            (Some(end), _) => {
                drop(table);
                return end.change(|channel| channel.receive(node, frame, body, Instant::now()));
            }
            (None, Frame::Open { service, traffic }) if id.is_multiple_of(2) => {
                match self.accept(&mut table, key, node, service, *traffic) {
                    Ok(end) => {
                        return end.change(|end| end.receive(node, frame, body, Instant::now()));
                    }
                    Err(reason) => Frame::Refuse { reason },
                }
            }
            (None, Frame::Data { .. } | Frame::Poll { .. }) => Frame::Reset,
            (None, _) => return,
        };
        self.outbox.send(To::One(peer), Packet::Stream { id: key.1, frame: answer });
    }

    pub fn fail_peer(&self, peer: Incarnation, node: &str) {
        for (_, end) in self.table.lock().ends.extract_if(|key, _| key.0 == peer) {
            end.change(|channel| channel.fail(Error::PeerUnreachable(node.to_owned())));
        }
    }

    pub fn close(&self) {
        let closed = Table { closed: true, ..Table::default() };
        for end in std::mem::replace(&mut *self.table.lock(), closed).ends.values() {
            end.change(|channel| channel.fail(Error::Closed));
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
    ) -> std::result::Result<Arc<End>, String> {
        let listener = table.listeners.get(service).filter(|listener| !listener.is_closed());
        let listener = listener.cloned().ok_or_else(|| format!("nothing serves {service:?}"))?;
        let place = listener.try_reserve().map_err(|_| format!("{service:?} is too busy"))?;
        let end = self.add(table, key, traffic, None).map_err(|error| error.to_string())?;
        place.send(Stream::new(node, &end));
        Ok(end)
    }

    fn add(
        &self,
        table: &mut Table,
        key: StreamKey,
        traffic: Traffic,
        opening: Option<Frame>,
    ) -> Result<Arc<End>> {
        if table.closed {
            return Err(Error::Closed);
        }
        if table.ends.len() >= MAX_STREAMS {
            return Err(Error::Congested);
        }
        let channel = Mutex::new(Channel::new(opening, Instant::now()));
        let outbox = self.outbox.clone();
        let end = Arc::new(End { key, traffic, outbox, channel, changed: Notify::new() });
        table.ends.insert(key, end.clone());
        self.in_use.notify_one();
        Ok(end)
    }

    async fn keep_time(self: Arc<Self>) {
        loop {
            if self.table.lock().ends.is_empty() {
                self.in_use.notified().await;
            }
            tokio::time::sleep(POLL_PERIOD).await;
            self.table.lock().ends.retain(|_, end| {
                end.with_channel(|channel| {
                    let is_needed = !channel.is_done();
                    if is_needed {
                        channel.tick(Instant::now());
                    }
                    is_needed
                })
            });
        }
    }
}
