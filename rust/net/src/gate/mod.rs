//! Opens and accepts the TCP connections between nodes, and hands them to zenoh.
//!
//! It checks who is there, keeps one connection for each peer, encrypts it if there is a cluster
//! key, and splices it to the local zenoh router over loopback. zenoh 1.10.2 cannot own these
//! connections, for three reasons:
//!
//! - It binds its listeners once, in `start_router`, so it cannot follow `--interface` as addresses
//!   come and go.
//! - A failed handshake ends with the close reason `GENERIC` (`establishment/accept.rs`), and no
//!   API reports it. Both nodes must tell their user whether the namespace, the key or the release
//!   differs. zenoh's own namespaces only prefix keys; they keep no router out.
//! - Its TLS is unsound (see `key`), and it has no way to take over a stream that we have secured.

mod bootstrap;
mod hello;
mod listeners;
mod splice;

use std::collections::{HashMap, HashSet};
use std::env::consts::OS;
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;

pub(crate) use self::bootstrap::keep_connected;
pub(crate) use self::hello::{HandshakeError, Purpose, exchange};
pub(crate) use self::listeners::{Listeners, bind, bind_everywhere};
use self::splice::{ClosedBy, splice};
use crate::context::{Context, Identity, Incarnation};
use crate::error::{explain, is_local_network_denial};
use crate::event::Warning;
use crate::key::ClusterKey;
use crate::probe;
use crate::session::Session;

const CONNECT_DEADLINE: Duration = Duration::from_secs(2);
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(5);
const REFUSED_RETRY_PERIOD: Duration = Duration::from_secs(5);
const ZENOH_RETRY_PERIOD: Duration = Duration::from_millis(50);
/// Incoming connections that have not joined yet, and likewise outgoing ones.
const MAX_PENDING: usize = 256;
const MAX_CONNECTIONS: usize = 1024;

pub(crate) struct Gate {
    context: Arc<Context>,
    key: Option<ClusterKey>,
    session: Session,
    zenoh_address: SocketAddr,
    /// Cancelling a token closes that peer's connection.
    connections: watch::Sender<HashMap<Incarnation, Arc<CancellationToken>>>,
    dialling: Mutex<HashSet<(Incarnation, SocketAddr)>>,
    pending: Arc<Semaphore>,
}

enum Side {
    Dialler,
    Listener,
}

/// The byte with which the deciding node says whether a connection stays.
const VERDICT_DROP: u8 = 0;
const VERDICT_KEEP: u8 = 1;

/// A connection's entry in `Gate::connections`, which is removed on drop.
struct Slot {
    gate: Arc<Gate>,
    peer: Incarnation,
    evicted: Arc<CancellationToken>,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.gate.connections.send_if_modified(|slots| {
            // A newer connection may have taken the entry over.
            let is_ours = slots.get(&self.peer).is_some_and(|it| Arc::ptr_eq(it, &self.evicted));
            if is_ours {
                slots.remove(&self.peer);
            }
            is_ours
        });
    }
}

impl Gate {
    pub fn new(
        context: Arc<Context>,
        key: Option<ClusterKey>,
        session: Session,
        zenoh_address: SocketAddr,
    ) -> Arc<Self> {
        Arc::new(Self {
            context,
            key,
            session,
            zenoh_address,
            connections: watch::Sender::default(),
            dialling: Mutex::default(),
            pending: Arc::new(Semaphore::new(MAX_PENDING)),
        })
    }

    /// Dials a peer that announced itself, unless it is connected or being dialled there.
    pub fn on_discovered(self: &Arc<Self>, peer: Incarnation, address: SocketAddr) {
        if self.connections.borrow().contains_key(&peer) {
            return;
        }
        let mut dialling = self.dialling.lock();
        if dialling.len() >= MAX_PENDING || !dialling.insert((peer, address)) {
            return;
        }
        let gate = self.clone();
        self.context.spawn(async move {
            match gate.clone().join(address).await {
                Ok(_) => {}
                Err(HandshakeError::Refused(..)) => sleep(REFUSED_RETRY_PERIOD).await,
                Err(HandshakeError::Io(error)) if is_local_network_denial(OS, &error) => {
                    let text = format!("cannot connect to other nodes: {}", explain(OS, &error));
                    gate.context.warn_once(Warning::Network(text));
                }
                Err(failure) => tracing::debug!("cannot join the node at {address}: {failure}"),
            }
            gate.dialling.lock().remove(&(peer, address));
        });
    }

    /// Connects, and checks who answers.
    pub async fn dial(
        &self,
        address: SocketAddr,
        purpose: Purpose,
    ) -> Result<(TcpStream, Identity), HandshakeError> {
        let connecting = timeout(CONNECT_DEADLINE, TcpStream::connect(address));
        let mut socket = connecting.await.map_err(io::Error::from)??;
        let (peer, _) = self.handshake(&mut socket, address, purpose).await?;
        Ok((socket, peer))
    }

    pub async fn all_disconnected(&self) {
        let _ = self.connections.subscribe().wait_for(HashMap::is_empty).await;
    }

    async fn disconnected(&self, peer: Incarnation) {
        let _ = self.connections.subscribe().wait_for(|slots| !slots.contains_key(&peer)).await;
    }

    /// On success the peer has a connection: this one, or one that it had already.
    async fn join(self: Arc<Self>, address: SocketAddr) -> Result<Incarnation, HandshakeError> {
        let (mut socket, peer) = self.dial(address, Purpose::Join).await?;
        if let Some(slot) = self.claim_slot(&mut socket, peer.incarnation).await? {
            let zenoh = timeout(HANDSHAKE_DEADLINE, self.accept_from_zenoh(peer.incarnation));
            let zenoh = zenoh.await.map_err(io::Error::from)??;
            self.spawn_splice(slot, socket, zenoh, Side::Dialler, address);
        }
        Ok(peer.incarnation)
    }

    fn on_accepted(self: &Arc<Self>, socket: TcpStream, address: SocketAddr) {
        let Ok(pending) = self.pending.clone().try_acquire_owned() else {
            tracing::debug!("dropped a connection from {address}: too many are in their handshake");
            return;
        };
        let gate = self.clone();
        self.context.spawn(async move {
            if let Err(failure) = gate.answer(socket, address).await {
                tracing::debug!("dropped a connection from {address}: {failure}");
            }
            drop(pending);
        });
    }

    async fn answer(
        self: Arc<Self>,
        mut socket: TcpStream,
        from: SocketAddr,
    ) -> Result<(), HandshakeError> {
        match self.handshake(&mut socket, from, Purpose::Answer).await? {
            (_, Purpose::Answer) => return Err(HandshakeError::NotExo),
            (_, Purpose::Probe(_)) => probe::answer(socket).await?,
            (peer, Purpose::Join) => {
                if let Some(slot) = self.claim_slot(&mut socket, peer.incarnation).await? {
                    let zenoh = TcpStream::connect(self.zenoh_address).await?;
                    self.spawn_splice(slot, socket, zenoh, Side::Listener, from);
                }
            }
        }
        Ok(())
    }

    async fn handshake(
        &self,
        socket: &mut TcpStream,
        address: SocketAddr,
        purpose: Purpose,
    ) -> Result<(Identity, Purpose), HandshakeError> {
        socket.set_nodelay(true)?;
        let exchange = exchange(socket, &self.context.me, self.key.as_ref(), purpose);
        let result = timeout(HANDSHAKE_DEADLINE, exchange).await.map_err(io::Error::from)?;
        match &result {
            Ok((peer, _)) => self.context.resolve(|warning| match warning {
                Warning::Refused { node, .. } => *node == peer.node,
                _ => false,
            }),
            Err(HandshakeError::Refused(peer, reason)) => {
                self.context.report_refusal(peer, address.ip(), reason.clone());
            }
            Err(_) => {}
        }
        result
    }

    /// Two nodes may dial each other at once, at several addresses. The one with the greater
    /// incarnation keeps the first connection and tells the other, which obeys. Returns `None` if
    /// this connection is to be dropped.
    async fn claim_slot(
        self: &Arc<Self>,
        socket: &mut TcpStream,
        peer: Incarnation,
    ) -> io::Result<Option<Slot>> {
        let we_decide = self.context.me.incarnation > peer;
        if !we_decide {
            let verdict = timeout(HANDSHAKE_DEADLINE, socket.read_u8()).await??;
            if verdict == VERDICT_DROP {
                return Ok(None);
            }
        }
        let evicted = Arc::new(CancellationToken::new());
        let is_kept = self.connections.send_if_modified(|slots| {
            if slots.len() >= MAX_CONNECTIONS || (we_decide && slots.contains_key(&peer)) {
                return false;
            }
            if let Some(stale) = slots.insert(peer, evicted.clone()) {
                stale.cancel();
            }
            true
        });
        // Made before the write, so that the entry is removed if that fails.
        let slot = is_kept.then(|| Slot { gate: self.clone(), peer, evicted });
        if we_decide {
            socket.write_u8(if is_kept { VERDICT_KEEP } else { VERDICT_DROP }).await?;
        }
        Ok(slot)
    }

    /// The local end of a connection on which our router is dialling `peer`.
    async fn accept_from_zenoh(&self, peer: Incarnation) -> io::Result<TcpStream> {
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        loop {
            let dialling = tokio::spawn(self.session.clone().dial(peer, address));
            tokio::select! {
                accepted = listener.accept() => return Ok(accepted?.0),
                // zenoh has yet to clear away its last connection to this peer.
                _ = dialling => sleep(ZENOH_RETRY_PERIOD).await,
            }
        }
    }

    fn spawn_splice(
        &self,
        slot: Slot,
        peer: TcpStream,
        zenoh: TcpStream,
        side: Side,
        address: SocketAddr,
    ) {
        self.context.routes_changed.notify_one();
        let key = self.key.clone();
        let silence_limit = self.context.config.silence_limit;
        let splice = async move {
            let secured = match (key, side) {
                (None, _) => return splice(peer, zenoh, silence_limit).await,
                (Some(key), Side::Dialler) => timeout(HANDSHAKE_DEADLINE, key.connect(peer)).await,
                (Some(key), Side::Listener) => timeout(HANDSHAKE_DEADLINE, key.accept(peer)).await,
            };
            splice(secured??, zenoh, silence_limit).await
        };
        self.context.spawn(async move {
            tracing::debug!("connected to {} at {address}", slot.peer);
            let reason = match slot.evicted.run_until_cancelled(splice).await {
                Some(Ok(ClosedBy::Peer)) => "the peer closed it".to_owned(),
                Some(Ok(ClosedBy::LocalRouter)) => "this node's router closed it".to_owned(),
                Some(Err(error)) => error.to_string(),
                None => "a newer one replaced it".to_owned(),
            };
            tracing::debug!("the connection to {} at {address} ended: {reason}", slot.peer);
            drop(slot);
        });
    }
}
