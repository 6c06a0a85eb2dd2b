//! Starts a node's networking, and is the handle to it.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures::future::join_all;
use tokio::sync::{Notify, watch};
use tokio::time::timeout;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::config::NetConfig;
use crate::context::{Context, RUNTIME};
use crate::discovery::Discovery;
use crate::dispatcher::Dispatcher;
use crate::error::{Error, Result};
use crate::event::{Events, Warning};
use crate::gate::{self, Gate, Listeners};
use crate::inbox::inbox;
use crate::interfaces::{self, InterfaceAddress, LocalAddress};
use crate::key::ClusterKey;
use crate::outbox::{Outbox, Traffic};
use crate::packet::To;
use crate::probe::{ADDRESSES_KEY, AddressList, Path, Paths, Prober};
use crate::session::Session;
use crate::storage::{SYNC_SERVICE, Storage};
use crate::stream::{Listener, Stream};
use crate::values::LastValues;

/// How often the node looks at its interfaces and announces itself on them.
const SCAN_PERIOD: Duration = Duration::from_secs(1);
const OPEN_DEADLINE: Duration = Duration::from_secs(10);
/// How long a shutdown waits for peers to receive what was sent to them.
const DELIVERY_DEADLINE: Duration = Duration::from_secs(2);
/// For each later step of a shutdown that depends on peers.
const CLOSE_DEADLINE: Duration = Duration::from_millis(500);

/// One node's place in the cluster. Clones share it, and dropping the last one shuts it down.
///
/// It runs on threads of its own and may be called from any tokio runtime.
#[derive(Clone)]
pub struct Net(Arc<NetInner>);

/// Holds nothing of zenoh's, whose destructors block and would panic on a single-threaded runtime.
struct NetInner {
    dispatcher: Arc<Dispatcher>,
    paths: watch::Receiver<Paths>,
    paths_wanted: Arc<Notify>,
    port: u16,
    local: watch::Receiver<Vec<LocalAddress>>,
    shutdown_requested: CancellationToken,
    shutdown_done: CancellationToken,
    _shut_down_on_drop: DropGuard,
}

impl Net {
    /// Returns once the node listens and has announced itself; peers then arrive as events.
    pub async fn start(config: NetConfig) -> Result<(Self, Events)> {
        config.check()?;
        exo_host::raise_descriptor_limit();
        let (sender, events) = inbox();
        let context = Arc::new(Context::new(config, sender));
        let net = RUNTIME.spawn(start(context)).await.map_err(Error::start)??;
        Ok((net, events))
    }

    /// Delivers queued messages, for up to two seconds, then saves the storage and leaves the
    /// cluster. The port is free when this returns.
    pub async fn shutdown(&self) {
        self.0.shutdown_requested.cancel();
        self.0.shutdown_done.cancelled().await;
    }

    /// Whether a shutdown has begun.
    pub fn is_closed(&self) -> bool {
        self.0.shutdown_requested.is_cancelled()
    }

    pub fn node_id(&self) -> &str {
        &self.0.dispatcher.context.me.node
    }

    /// The TCP port at which peers reach this node.
    pub fn port(&self) -> u16 {
        self.0.port
    }

    /// This node's addresses, on the interfaces that it may use.
    pub fn addresses(&self) -> Vec<InterfaceAddress> {
        self.0.local.borrow().iter().map(|local| local.address.clone()).collect()
    }

    /// The other nodes that are up.
    pub fn peers(&self) -> watch::Receiver<BTreeSet<String>> {
        self.0.dispatcher.peers.subscribe()
    }

    /// The addresses at which each peer answers directly, fastest first. A peer is listed once
    /// it has been probed, with no path if it is reached only through others. An entry changes
    /// only when an address starts or stops answering. Probing begins with the first call.
    pub fn paths(&self) -> watch::Receiver<BTreeMap<String, Vec<Path>>> {
        self.0.paths_wanted.notify_one();
        self.0.paths.clone()
    }

    /// Has the topic's messages delivered as events. Returns false if they already were.
    pub fn subscribe(&self, topic: &str) -> bool {
        self.0.dispatcher.topics.lock().insert(topic.to_owned())
    }

    /// Returns false if there was no subscription.
    pub fn unsubscribe(&self, topic: &str) -> bool {
        self.0.dispatcher.topics.lock().remove(topic)
    }

    pub fn is_subscribed(&self, topic: &str) -> bool {
        self.0.dispatcher.topics.lock().contains(topic)
    }

    /// Sends a message to every other node, without waiting. One sender's messages arrive in
    /// order, but some can be lost while a node joins or leaves.
    pub fn broadcast(&self, topic: &str, payload: Bytes) -> Result<()> {
        self.0.dispatcher.outbox.try_message(To::Others, topic, payload)
    }

    /// As [`Net::broadcast`], for a message that is sent regularly. The node's heartbeat goes in
    /// the same packet. While these come as often as heartbeats would, it sends no other.
    pub fn broadcast_with_heartbeat(&self, topic: &str, payload: Bytes) -> Result<()> {
        self.0.dispatcher.broadcast_with_heartbeat(topic, payload)
    }

    /// As [`Net::broadcast`], but waits for room instead of failing with [`Error::Congested`].
    pub async fn publish(&self, topic: &str, payload: Bytes) -> Result<()> {
        self.0.dispatcher.outbox.message(To::Others, topic, payload).await
    }

    /// As [`Net::broadcast`], to one other node.
    pub fn send(&self, node: &str, topic: &str, payload: Bytes) -> Result<()> {
        let peer = self.0.dispatcher.incarnation_of(node)?;
        self.0.dispatcher.outbox.try_message(To::One(peer), topic, payload)
    }

    pub fn values(&self) -> &LastValues {
        &self.0.dispatcher.values
    }

    pub fn storage(&self) -> &Storage {
        &self.0.dispatcher.storage
    }

    /// Brings this node's storage up to date with each peer that answers within `deadline`, so
    /// that the next read sees every write that they had acknowledged.
    pub async fn sync_storage(&self, deadline: Duration) {
        let storage = self.storage();
        let peers = self.peers().borrow().clone();
        let requests = peers
            .iter()
            .map(|node| self.request(node, SYNC_SERVICE, storage.sync_request(), deadline));
        for (node, reply) in peers.iter().zip(join_all(requests).await) {
            match reply {
                Ok(reply) => storage.take_sync_reply(&reply),
                Err(error) => tracing::debug!("cannot sync the storage with node {node}: {error}"),
            }
        }
    }

    /// Takes the streams that nodes open to `service`.
    pub fn listen(&self, service: &str) -> Result<Listener> {
        self.0.dispatcher.streams.listen(service)
    }

    /// Opens a stream to a peer, or to this node itself.
    pub async fn open(&self, node: &str, service: &str, traffic: Traffic) -> Result<Stream> {
        let dispatcher = &self.0.dispatcher;
        let me = &dispatcher.context.me;
        let peer =
            if node == me.node { me.incarnation } else { dispatcher.incarnation_of(node)? };
        timeout(OPEN_DEADLINE, dispatcher.streams.open(peer, node, service, traffic))
            .await
            .map_err(|_| Error::Timeout(format!("opening a stream to node {node}")))?
    }

    /// Sends one message to a service and returns the one that it sends back; see
    /// [`Listener::answer`].
    pub async fn request(
        &self,
        node: &str,
        service: &str,
        payload: Bytes,
        deadline: Duration,
    ) -> Result<Bytes> {
        let exchange = async {
            let mut stream = self.open(node, service, Traffic::Interactive).await?;
            stream.sender.send(payload).await?;
            stream.sender.finish();
            stream.receiver.recv().await?.ok_or(Error::StreamClosed)
        };
        timeout(deadline, exchange)
            .await
            .map_err(|_| Error::Timeout(format!("waiting for node {node} to answer")))?
    }
}

async fn start(context: Arc<Context>) -> Result<Net> {
    interfaces::check_names(&context)?;
    let cluster_key = context.config.cluster_key.clone();
    let stretch = move || cluster_key.as_deref().map(ClusterKey::stretch).transpose();
    let key = tokio::task::spawn_blocking(stretch).await.map_err(Error::start)??;
    let session = Session::open(&context, key.as_ref()).await?;
    let net = assemble(context.clone(), key, session.clone()).await;
    if net.is_err() {
        context.stop.cancel();
        session.close().await;
    }
    net
}

async fn assemble(context: Arc<Context>, key: Option<ClusterKey>, session: Session) -> Result<Net> {
    let outbox = Arc::new(Outbox::start(context.me.incarnation, &session.zenoh)?);
    let storage = Storage::open(context.clone(), outbox.clone())?;
    let dispatcher = Dispatcher::new(context.clone(), outbox, storage.clone());
    let sync = move |_, request| std::future::ready(storage.sync_reply(&request));
    context.spawn(dispatcher.streams.listen(SYNC_SERVICE)?.answer(sync));
    dispatcher.attach(&session.zenoh).await?;
    let gate = Gate::new(context.clone(), key, session.clone(), session.listen().await?);

    let mut sockets = Sockets::open(&dispatcher, &gate)?;
    for name in &context.config.bootstrap_peers {
        context.spawn(gate::keep_connected(gate.clone(), name.clone()));
    }
    let prober = Prober::new(context.clone(), gate.clone(), sockets.local.subscribe());
    context.spawn(prober.clone().run(dispatcher.values.clone()));
    let shutdown_requested = CancellationToken::new();
    let shutdown_done = CancellationToken::new();
    let net = Net(Arc::new(NetInner {
        dispatcher: dispatcher.clone(),
        paths: prober.paths.subscribe(),
        paths_wanted: prober.wanted.clone(),
        port: sockets.listeners.port(),
        local: sockets.local.subscribe(),
        shutdown_requested: shutdown_requested.clone(),
        shutdown_done: shutdown_done.clone(),
        _shut_down_on_drop: shutdown_requested.clone().drop_guard(),
    }));
    tokio::spawn(async move {
        let _done = shutdown_done.drop_guard();
        shutdown_requested.run_until_cancelled(sockets.follow_interfaces()).await;
        sockets.listeners.close().await;
        drop(sockets);
        shut_down(&dispatcher, &gate, session).await;
    });
    Ok(net)
}

/// Every step that depends on a peer has a deadline, after which the next one goes ahead.
async fn shut_down(dispatcher: &Dispatcher, gate: &Gate, session: Session) {
    if timeout(DELIVERY_DEADLINE, flush_peers(dispatcher)).await.is_err() {
        tracing::debug!("shutting down before every peer has confirmed the last messages");
    }
    dispatcher.outbox.close();
    dispatcher.close();
    let closing = tokio::spawn(async move { session.close().await });
    let _ = timeout(CLOSE_DEADLINE, gate.all_disconnected()).await;
    dispatcher.context.stop.cancel();
    if let Err(error) = dispatcher.storage.save().await {
        tracing::warn!("{error}");
    }
    let _ = timeout(CLOSE_DEADLINE, closing).await;
}

/// Opening a stream takes a round trip, which follows every message that was queued before it.
async fn flush_peers(dispatcher: &Dispatcher) {
    let peers = dispatcher.peers.borrow().clone();
    join_all(peers.iter().map(|node| async move {
        let peer = dispatcher.incarnation_of(node)?;
        dispatcher.streams.open(peer, node, SYNC_SERVICE, Traffic::Interactive).await
    }))
    .await;
}

/// Everything that is tied to the machine's addresses.
struct Sockets {
    dispatcher: Arc<Dispatcher>,
    listeners: Listeners,
    discovery: Discovery,
    local: watch::Sender<Vec<LocalAddress>>,
}

impl Sockets {
    fn open(dispatcher: &Arc<Dispatcher>, gate: &Arc<Gate>) -> Result<Self> {
        let addresses = interfaces::scan(&dispatcher.context.config.interfaces);
        let mut listeners = Listeners::new(gate.clone());
        listeners.follow(&addresses)?;
        let mut discovery =
            Discovery::new(dispatcher.context.clone(), gate.clone(), listeners.port());
        discovery.follow(&addresses)?;
        let local = watch::Sender::new(addresses);
        let sockets = Self { dispatcher: dispatcher.clone(), listeners, discovery, local };
        sockets.advertise()?;
        sockets.discovery.announce();
        Ok(sockets)
    }

    async fn follow_interfaces(&mut self) {
        loop {
            tokio::time::sleep(SCAN_PERIOD).await;
            let addresses = interfaces::scan(&self.dispatcher.context.config.interfaces);
            let mut outcome =
                self.listeners.follow(&addresses).and(self.discovery.follow(&addresses));
            if *self.local.borrow() != addresses {
                self.local.send_replace(addresses);
                outcome = outcome.and(self.advertise());
            }
            if let Err(error) = outcome {
                self.dispatcher.context.warn_once(Warning::Network(error.to_string()));
            }
            self.discovery.announce();
        }
    }

    fn advertise(&self) -> Result<()> {
        let local = self.local.borrow();
        let addresses = local.iter().map(|local| local.address.clone());
        let list = AddressList {
            incarnation: self.dispatcher.context.me.incarnation,
            port: self.listeners.port(),
            addresses: addresses.filter(|address| !address.needs_scope()).collect(),
        };
        let list = serde_json::to_string(&list).expect("address lists are plain data");
        self.dispatcher.values.set(ADDRESSES_KEY, list)
    }
}
