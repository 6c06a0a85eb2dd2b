//! The ring between the runners of one model: each rank sends to the next, and the last to rank 0.
//!
//! A rank has two zenoh sessions, one that listens for the previous rank and one that dials the
//! next, so each hop uses exactly the address that placement chose for it. Everything here
//! blocks, and is for plain threads.
//!
//! A hop is one connection that is never replaced, so zenoh's own ordering and backpressure are
//! enough, and its transport events report a lost neighbour. We add only a query, the ping, which
//! shows that the right rank is there and that all earlier messages have reached it.
//! `health` notices a path that dies without closing the connection.

mod data;
mod health;
mod tunnel;

use std::io;
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, OnceLock, mpsc};
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio_util::sync::{CancellationToken, DropGuard};
use zenoh::qos::{CongestionControl, Priority};
use zenoh::sample::SampleKind;
use zenoh::session::ZenohId;
use zenoh::{Session, Wait};

pub use self::data::{DataListener, DataRing};
use self::health::Health;
pub use self::health::{Dependency, Outage};
use crate::PROTOCOL_VERSION;
use crate::context::RUNTIME;
use crate::error::{Error, Result, check_size};
use crate::interfaces::has_ipv4;
use crate::key::ClusterKey;
use crate::session::{LOOPBACK_ENDPOINT, Transport, loopback_address};

pub const MAX_LINK_MESSAGE_BYTES: usize = 1 << 30;
/// A rank that is loading or swapping may be silent for long. Telling it from a frozen one is
/// the job of the node, which watches its runner's progress.
const LEASE: Duration = Duration::from_secs(30 * 60);
const KEEP_ALIVE_PERIOD: Duration = Duration::from_secs(10);
const RETRY_PERIOD: Duration = Duration::from_millis(5);
/// For a neighbour that listens but will not join, as with another key.
const REFUSED_RETRY_PERIOD: Duration = Duration::from_millis(250);
const ATTEMPT_DEADLINE: Duration = Duration::from_secs(2);
const MAX_DEADLINE: Duration = Duration::from_secs(24 * 3600);
const PRIORITY: Priority = Priority::InteractiveHigh;

#[derive(Clone)]
pub struct RingConfig {
    /// The same on every rank, and different for every ring.
    pub group: String,
    pub rank: usize,
    /// By rank. Only two are used: this rank's, to listen on, and the next rank's, to dial.
    pub hosts: Vec<SocketAddr>,
    pub cluster_key: Option<String>,
    /// Whether MLX's ring will use the port after each rank's. That port is then tried first,
    /// since MLX would wait for minutes on a blocked one, and not say for whom.
    pub has_mlx_ring: bool,
    /// How long to wait for the neighbours.
    pub deadline: Duration,
}

impl RingConfig {
    fn next_rank(&self) -> usize {
        (self.rank + 1) % self.hosts.len()
    }
}

/// Where MLX's ring listens, for a rank at `host`.
pub fn mlx_address(mut host: SocketAddr) -> SocketAddr {
    host.set_port(host.port().saturating_add(1));
    host
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LinkEvent {
    /// From the previous rank.
    Message(Vec<u8>),
    /// A neighbour is gone. Sent once; the ring cannot be mended.
    Lost(String),
}

pub struct RingLink {
    config: RingConfig,
    health: Arc<Health>,
    outbound: Session,
    inbound: Session,
    next: RankKeys,
    events: Arc<RingEvents>,
    _tunnel: Option<DropGuard>,
}

/// Where one rank of one ring takes messages, and answers a ping.
struct RankKeys {
    messages: String,
    ping: String,
}

impl RankKeys {
    fn new(group: &str, rank: usize) -> Self {
        let ring = &blake3::hash(group.as_bytes()).to_hex()[..16];
        let messages = format!("ring{PROTOCOL_VERSION}/{ring}/{rank}");
        Self { ping: format!("{messages}/knock"), messages }
    }
}

struct RingEvents {
    on_event: Box<dyn Fn(LinkEvent) + Send + Sync>,
    lost: OnceLock<String>,
    /// Ends the watches on the ring's health.
    closed: CancellationToken,
}

impl RingEvents {
    fn report_lost(&self, reason: String) {
        self.closed.cancel();
        if self.lost.set(reason.clone()).is_ok() {
            (self.on_event)(LinkEvent::Lost(reason));
        }
    }

    /// From now on the sessions close because we close them, which is no news.
    fn mute(&self) {
        self.closed.cancel();
        self.lost.get_or_init(|| "the ring is closed".to_owned());
    }

    fn check(&self) -> Result<()> {
        match self.lost.get() {
            Some(reason) => Err(Error::Link(reason.clone())),
            None => Ok(()),
        }
    }

    /// Reports the end of any of the session's connections that `is_neighbour` recognises.
    fn watch(
        self: &Arc<Self>,
        session: &Session,
        rank: usize,
        is_neighbour: impl Fn(&ZenohId) -> bool + Send + Sync + 'static,
    ) -> Result<()> {
        let events = self.clone();
        let listener = session.info();
        let listener = listener.transport_events_listener().callback(move |event| {
            if event.kind() == SampleKind::Delete && is_neighbour(event.transport().zid()) {
                events.report_lost(format!("the connection with rank {rank} closed"));
            }
        });
        listener.background().wait().map_err(Error::start)
    }
}

impl RingLink {
    /// Returns once both neighbours are connected, so that no first message is lost.
    ///
    /// `on_event` runs on a network thread, perhaps before this returns. It should hand the
    /// event over to another thread, and neither block nor send. So should `on_health`, which is
    /// first called once this rank listens, and then whenever an outage begins or ends.
    pub fn open(
        config: RingConfig,
        on_event: impl Fn(LinkEvent) + Send + Sync + 'static,
        on_health: impl Fn(Option<Outage>) + Send + Sync + 'static,
    ) -> Result<Self> {
        let events = Arc::new(RingEvents {
            on_event: Box::new(on_event),
            lost: OnceLock::new(),
            closed: CancellationToken::new(),
        });
        let builder = RingBuilder::new(config, events.clone(), Health::new(on_health))?;
        builder.run().inspect_err(|_| events.mute())
    }

    /// Watches the path of MLX's ring too. Call only once every rank has joined that ring: until
    /// then MLX listens on the port, and takes any connection for its neighbour's.
    pub fn watch_mlx_ring(&self) -> Result<()> {
        let RingConfig { hosts, rank, .. } = &self.config;
        let own = mlx_address(hosts[*rank]);
        let listener = RUNTIME.block_on(tokio::net::TcpListener::bind(own));
        let listener = listener.map_err(|cause| Error::binding("ring", own.port(), &cause))?;
        self.spawn(health::accept_idle(listener));
        self.spawn(self.health.clone().watch_port(mlx_address(hosts[self.config.next_rank()])));
        Ok(())
    }

    /// Watches a network device that carries RDMA.
    pub fn watch_device(&self, device: &str) {
        self.spawn(self.health.clone().watch_device(device.to_owned(), has_ipv4));
    }

    fn spawn(&self, watch: impl Future<Output = ()> + Send + 'static) {
        RUNTIME.spawn(self.events.closed.clone().run_until_cancelled_owned(watch));
    }

    /// Sends to the next rank, in order. Blocks only while the connection is full.
    pub fn send(&self, message: Vec<u8>) -> Result<()> {
        check_size("the message", message.len(), MAX_LINK_MESSAGE_BYTES)?;
        self.events.check()?;
        let put = self.outbound.put(&self.next.messages, message);
        let put = put.congestion_control(CongestionControl::Block).priority(PRIORITY).express(true);
        put.wait().map_err(|error| Error::Link(format!("cannot send to the next rank: {error}")))
    }
}

impl Drop for RingLink {
    fn drop(&mut self) {
        self.events.mute();
        // The ping follows our messages, so its answer means that they have arrived.
        if let Err(error) = ping(&self.outbound, &self.next, ATTEMPT_DEADLINE) {
            tracing::debug!("the next rank may have missed the last messages: {error}");
        }
        for session in [&self.outbound, &self.inbound] {
            if let Err(error) = session.close().timeout(ATTEMPT_DEADLINE).wait() {
                tracing::debug!("a ring session did not close cleanly: {error}");
            }
        }
    }
}

/// Why one attempt to reach the next rank failed.
#[derive(Debug, thiserror::Error)]
enum DialError {
    #[error("{}", health::describe(.0))]
    Unreachable(io::Error),
    #[error("it refused the connection; are its key and its ring the same?")]
    Refused,
    #[error("what listens there is not that rank of this ring")]
    WrongRank,
}

impl DialError {
    fn retry_period(&self) -> Duration {
        match self {
            Self::Refused => REFUSED_RETRY_PERIOD,
            Self::Unreachable(_) | Self::WrongRank => RETRY_PERIOD,
        }
    }
}

struct RingBuilder {
    config: RingConfig,
    key: Option<ClusterKey>,
    transport: Transport,
    events: Arc<RingEvents>,
    health: Arc<Health>,
    deadline: Instant,
}

impl RingBuilder {
    fn new(config: RingConfig, events: Arc<RingEvents>, health: Arc<Health>) -> Result<Self> {
        let (rank, size) = (config.rank, config.hosts.len());
        if size < 2 || rank >= size {
            let problem = format!("there is no rank {rank} with neighbours in a ring of {size}");
            return Err(Error::Invalid(problem));
        }
        let key = config.cluster_key.as_deref().map(ClusterKey::stretch).transpose()?;
        let transport = Transport {
            password: key.as_ref().map(|key| key.password(&format!("ring {}", config.group))),
            lease: LEASE,
            keep_alive_period: KEEP_ALIVE_PERIOD,
            // The idle connection of the previous rank's `health` never joins.
            accept_limit: MAX_DEADLINE,
            max_message_bytes: 2 * MAX_LINK_MESSAGE_BYTES,
        };
        let deadline = Instant::now() + config.deadline.min(MAX_DEADLINE);
        Ok(Self { config, key, transport, events, health, deadline })
    }

    fn run(self) -> Result<RingLink> {
        let (rank, size) = (self.config.rank, self.config.hosts.len());
        let previous = (rank + size - 1) % size;
        let next = self.config.next_rank();
        let trial_listener = self.listen_for_trial()?;
        let (inbound, tunnel) = self.listen()?;
        let pinged = self.receive(&inbound, previous, trial_listener)?;
        self.health.report_listening();
        if self.config.has_mlx_ring {
            self.try_mlx_port(next)?;
        }
        let keys = RankKeys::new(&self.config.group, next);
        let outbound = self.dial(next, &keys)?;
        if pinged.recv_timeout(self.time_left()).is_err() {
            return Err(Error::Link(format!(
                "rank {previous} did not connect to port {} within {:?}",
                self.config.hosts[rank].port(),
                self.config.deadline
            )));
        }
        let Self { config, events, health, .. } = self;
        let link =
            RingLink { config, health, outbound, inbound, next: keys, events, _tunnel: tunnel };
        link.spawn(link.health.clone().watch_port(link.config.hosts[next]));
        Ok(link)
    }

    fn time_left(&self) -> Duration {
        self.deadline.saturating_duration_since(Instant::now())
    }

    fn open_session(&self, settings: Value) -> Result<Session> {
        let (config, _pipe) = self.transport.config(settings)?;
        zenoh::open(config).wait().map_err(Error::start)
    }

    fn listen(&self) -> Result<(Session, Option<DropGuard>)> {
        let address = self.config.hosts[self.config.rank];
        let unusable = |cause| Error::binding("ring", address.port(), &cause);
        let open =
            |at: &str| self.open_session(json!({"mode": "peer", "listen": {"endpoints": [at]}}));
        let Some(key) = &self.key else {
            // zenoh's error is only text, so ask the system again.
            let explain = |error| TcpListener::bind(address).map_or_else(unusable, |_| error);
            return Ok((open(&format!("tcp/{address}")).map_err(explain)?, None));
        };
        let session = open(LOOPBACK_ENDPOINT)?;
        let inner = loopback_address(&session.info().locators().wait())?;
        Ok((session, Some(tunnel::serve(key, address, inner).map_err(unusable)?)))
    }

    /// Stands in for MLX on its port, until the previous rank has tried that.
    fn listen_for_trial(&self) -> Result<Option<TcpListener>> {
        let address = mlx_address(self.config.hosts[self.config.rank]);
        let listener = self.config.has_mlx_ring.then(|| TcpListener::bind(address));
        listener.transpose().map_err(|cause| Error::binding("ring", address.port(), &cause))
    }

    /// The receiver yields when the previous rank has pinged.
    fn receive(
        &self,
        session: &Session,
        previous: usize,
        trial_listener: Option<TcpListener>,
    ) -> Result<mpsc::Receiver<()>> {
        let keys = RankKeys::new(&self.config.group, self.config.rank);
        let events = self.events.clone();
        let subscriber = session.declare_subscriber(keys.messages).callback(move |sample| {
            (events.on_event)(LinkEvent::Message(sample.payload().to_bytes().into_owned()));
        });
        subscriber.background().wait().map_err(Error::start)?;

        // Others may connect and leave; only the session that pinged is our neighbour.
        let neighbour = Arc::new(OnceLock::new());
        let known = neighbour.clone();
        self.events.watch(session, previous, move |id| known.get() == Some(&id.to_string()))?;
        let trial_listener = Mutex::new(trial_listener);
        let (arrived, pinged) = mpsc::sync_channel(1);
        let queryable = session.declare_queryable(keys.ping).callback(move |query| {
            let id = query.payload().and_then(|id| id.try_to_string().ok()).unwrap_or_default();
            if *neighbour.get_or_init(|| id.to_string()) == id {
                // Its trial came before its ping, and MLX dials after our answer.
                trial_listener.lock().take();
                let _ = query.reply(query.key_expr(), "").express(true).wait();
                let _ = arrived.try_send(());
            }
        });
        queryable.background().wait().map_err(Error::start)?;
        Ok(pinged)
    }

    fn try_mlx_port(&self, next: usize) -> Result<()> {
        let address = mlx_address(self.config.hosts[next]);
        while let Err(error) = self.reach(address) {
            self.wait_to_retry(next, address, &error)?;
        }
        Ok(())
    }

    /// Tries until the next rank answers a ping, or the deadline passes.
    fn dial(&self, next: usize, keys: &RankKeys) -> Result<Session> {
        let address = self.config.hosts[next];
        // Kept between attempts, since the rank may be listening and not yet answer pings.
        let mut connected = None;
        loop {
            let attempt = match connected.take() {
                Some(session) => Ok(session),
                None => self.connect(address),
            };
            let error = match attempt {
                Ok(session) if ping(&session, keys, self.attempt_deadline()).is_ok() => {
                    self.watch_next(&session, next)?;
                    return Ok(session);
                }
                Ok(session) => {
                    connected = Some(session);
                    DialError::WrongRank
                }
                Err(error) => error,
            };
            self.wait_to_retry(next, address, &error)?;
        }
    }

    fn wait_to_retry(&self, next: usize, address: SocketAddr, error: &DialError) -> Result<()> {
        self.events.check()?;
        if self.time_left() <= error.retry_period() {
            let deadline = self.config.deadline;
            return Err(Error::Link(format!(
                "cannot reach rank {next} at {address} within {deadline:?}: {error}"
            )));
        }
        std::thread::sleep(error.retry_period());
        Ok(())
    }

    fn reach(&self, address: SocketAddr) -> std::result::Result<TcpStream, DialError> {
        let socket = TcpStream::connect_timeout(&address, self.attempt_deadline());
        match &socket {
            Ok(_) => self.health.report_up(&Dependency::Port(address)),
            Err(error) => {
                self.health.report_down(Dependency::Port(address), &health::describe(error));
            }
        }
        socket.map_err(DialError::Unreachable)
    }

    fn attempt_deadline(&self) -> Duration {
        self.time_left().clamp(RETRY_PERIOD, ATTEMPT_DEADLINE)
    }

    fn connect(&self, address: SocketAddr) -> std::result::Result<Session, DialError> {
        // Dialled by hand first, since zenoh logs each failure and hides its cause.
        self.open_client(self.reach(address)?).map_err(|error| {
            tracing::debug!("the rank at {address} refused the connection: {error}");
            DialError::Refused
        })
    }

    fn open_client(&self, socket: TcpStream) -> Result<Session> {
        let address = match &self.key {
            Some(key) => tunnel::offer(key, socket, ATTEMPT_DEADLINE),
            None => socket.peer_addr(),
        };
        let endpoint = format!("tcp/{}", address.map_err(Error::start)?);
        self.open_session(json!({"mode": "client", "connect": {"endpoints": [endpoint]}}))
    }

    fn watch_next(&self, session: &Session, next: usize) -> Result<()> {
        self.events.watch(session, next, |_| true)?;
        // It may have closed before the watch began.
        if session.info().transports().wait().next().is_none() {
            self.events.report_lost(format!("the connection with rank {next} closed"));
        }
        Ok(())
    }
}

/// Succeeds if the next rank answers.
fn ping(session: &Session, next: &RankKeys, deadline: Duration) -> zenoh::Result<()> {
    let replies = session
        .get(&next.ping)
        .payload(session.zid().to_string())
        .congestion_control(CongestionControl::Drop)
        .priority(PRIORITY)
        .express(true)
        .timeout(deadline)
        .wait()?;
    if replies.iter().any(|reply| reply.result().is_ok()) {
        return Ok(());
    }
    Err("it did not answer".into())
}
