//! The door between the network and zenoh.
//!
//! zenoh fixes its listeners when it starts, joins any router that dials it, and cannot say why
//! it turned one away. So the connections between nodes are ours: we open and accept them, check
//! who is there, keep one for each peer, encrypt it if there is a cluster key, and join it to the
//! local router over loopback.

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
pub(crate) use self::hello::{Failure, Purpose, exchange};
pub(crate) use self::listeners::{Listeners, bind, bind_everywhere};
use self::splice::splice;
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

/// A connection's claim to be the one for its peer, given up on drop.
struct Seat {
    gate: Arc<Gate>,
    peer: Incarnation,
    evicted: Arc<CancellationToken>,
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.gate.connections.send_if_modified(|seats| {
            let is_ours = seats.get(&self.peer).is_some_and(|s| Arc::ptr_eq(s, &self.evicted));
            is_ours && seats.remove(&self.peer).is_some()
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
    pub fn discovered(self: &Arc<Self>, peer: Incarnation, address: SocketAddr) {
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
                Err(Failure::Refused(..)) => sleep(REFUSED_RETRY_PERIOD).await,
                Err(Failure::Io(error)) if is_local_network_denial(OS, &error) => {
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
    ) -> Result<(TcpStream, Identity), Failure> {
        let connecting = timeout(CONNECT_DEADLINE, TcpStream::connect(address));
        let mut socket = connecting.await.map_err(io::Error::from)??;
        let (peer, _) = self.shake_hands(&mut socket, address, purpose).await?;
        Ok((socket, peer))
    }

    pub async fn all_disconnected(&self) {
        let _ = self.connections.subscribe().wait_for(HashMap::is_empty).await;
    }

    async fn disconnected(&self, peer: Incarnation) {
        let _ = self.connections.subscribe().wait_for(|seats| !seats.contains_key(&peer)).await;
    }

    /// On success the peer has a connection: this one, or one that it had already.
    async fn join(self: Arc<Self>, address: SocketAddr) -> Result<Incarnation, Failure> {
        let (mut socket, peer) = self.dial(address, Purpose::Join).await?;
        if let Some(seat) = self.take_seat(&mut socket, peer.incarnation).await? {
            let zenoh = timeout(HANDSHAKE_DEADLINE, self.call_from_zenoh(peer.incarnation));
            let zenoh = zenoh.await.map_err(io::Error::from)??;
            self.carry(seat, socket, zenoh, Side::Dialler, address);
        }
        Ok(peer.incarnation)
    }

    fn accepted(self: &Arc<Self>, socket: TcpStream, address: SocketAddr) {
        let Ok(pending) = self.pending.clone().try_acquire_owned() else { return };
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
    ) -> Result<(), Failure> {
        match self.shake_hands(&mut socket, from, Purpose::Answer).await? {
            (_, Purpose::Answer) => return Err(Failure::NotExo),
            (_, Purpose::Probe(_)) => probe::answer(socket).await?,
            (peer, Purpose::Join) => {
                if let Some(seat) = self.take_seat(&mut socket, peer.incarnation).await? {
                    let zenoh = TcpStream::connect(self.zenoh_address).await?;
                    self.carry(seat, socket, zenoh, Side::Listener, from);
                }
            }
        }
        Ok(())
    }

    async fn shake_hands(
        &self,
        socket: &mut TcpStream,
        address: SocketAddr,
        purpose: Purpose,
    ) -> Result<(Identity, Purpose), Failure> {
        socket.set_nodelay(true)?;
        let exchange = exchange(socket, &self.context.me, self.key.as_ref(), purpose);
        let result = timeout(HANDSHAKE_DEADLINE, exchange).await.map_err(io::Error::from)?;
        match &result {
            Ok((peer, _)) => self
                .context
                .resolve(|it| matches!(it, Warning::Refused { node, .. } if *node == peer.node)),
            Err(Failure::Refused(peer, reason)) => {
                self.context.report_refusal(peer, address.ip(), reason.clone());
            }
            Err(_) => {}
        }
        result
    }

    /// Two nodes may dial each other at once, at several addresses. The one with the greater
    /// incarnation keeps the first connection and tells the other, which obeys.
    async fn take_seat(
        self: &Arc<Self>,
        socket: &mut TcpStream,
        peer: Incarnation,
    ) -> io::Result<Option<Seat>> {
        let we_decide = self.context.me.incarnation > peer;
        if !we_decide && timeout(HANDSHAKE_DEADLINE, socket.read_u8()).await?? == 0 {
            return Ok(None);
        }
        let evicted = Arc::new(CancellationToken::new());
        let is_seated = self.connections.send_if_modified(|seats| {
            if seats.len() >= MAX_CONNECTIONS || (we_decide && seats.contains_key(&peer)) {
                return false;
            }
            seats.insert(peer, evicted.clone()).inspect(|stale| stale.cancel());
            true
        });
        let seat = is_seated.then(|| Seat { gate: self.clone(), peer, evicted });
        if we_decide {
            socket.write_u8(is_seated.into()).await?;
        }
        Ok(seat)
    }

    /// The local end of a connection on which our router is dialling `peer`.
    async fn call_from_zenoh(&self, peer: Incarnation) -> io::Result<TcpStream> {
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

    fn carry(
        &self,
        seat: Seat,
        peer: TcpStream,
        zenoh: TcpStream,
        side: Side,
        address: SocketAddr,
    ) {
        self.context.routes_changed.notify_one();
        let (key, silence_limit) = (self.key.clone(), self.context.config.silence_limit);
        let splice = async move {
            let secured = match (key, side) {
                (None, _) => return splice(peer, zenoh, silence_limit).await,
                (Some(key), Side::Dialler) => timeout(HANDSHAKE_DEADLINE, key.connect(peer)).await,
                (Some(key), Side::Listener) => timeout(HANDSHAKE_DEADLINE, key.accept(peer)).await,
            };
            splice(secured??, zenoh, silence_limit).await
        };
        self.context.spawn(async move {
            tracing::debug!("connected to {} at {address}", seat.peer);
            let outcome = seat.evicted.run_until_cancelled(splice).await;
            tracing::debug!("the connection to {} at {address} ended: {outcome:?}", seat.peer);
            drop(seat);
        });
    }
}
