//! What every part of a running node shares: who it is, where it reports, and when to stop.

use std::collections::HashMap;
use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::sync::LazyLock;
use std::time::{SystemTime, UNIX_EPOCH};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::runtime::{Builder, Runtime};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::PROTOCOL_VERSION;
use crate::config::{MAX_NAME_BYTES, NetConfig};
use crate::event::{Event, Refusal, Warning};
use crate::inbox::InboxSender;

/// Distinct warnings remembered, of each kind. Further ones are not reported.
const MAX_WARNINGS_OF_A_KIND: usize = 256;

/// The id under which a survey greets nodes. No node may have it, and refusing it is no news.
pub(crate) const SURVEY_NODE_ID: &str = "";

/// Networking has threads of its own, so that a busy caller cannot make the node look silent.
pub(crate) static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    let mut builder = Builder::new_multi_thread();
    builder.worker_threads(2).thread_name("exo-net").enable_all();
    builder.build().expect("the system can start two threads")
});

/// One run of one node, and its zenoh id. Unlike the node id, it is never reused or copied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub(crate) struct Incarnation(pub u64);

impl Incarnation {
    pub fn random() -> Self {
        // zenoh refuses an id that is zero.
        Self(rand::random::<u64>() | 1)
    }

    pub fn from_hex(text: &str) -> Option<Self> {
        u64::from_str_radix(text, 16).ok().map(Self)
    }
}

impl fmt::Display for Incarnation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:x}", self.0)
    }
}

/// How a node introduces itself. Every protocol version must keep these fields, so that any two
/// can say why they refuse each other.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub protocol: u32,
    pub namespace: String,
    pub node: String,
    pub incarnation: Incarnation,
}

impl Identity {
    pub fn is_well_formed(&self) -> bool {
        self.node.len() <= MAX_NAME_BYTES && self.namespace.len() <= MAX_NAME_BYTES
    }

    pub fn refusal_of(&self, peer: &Self) -> Option<Refusal> {
        if peer.namespace != self.namespace {
            Some(Refusal::Namespace {
                theirs: peer.namespace.clone(),
                ours: self.namespace.clone(),
            })
        } else if peer.protocol != self.protocol {
            Some(Refusal::Protocol { theirs: peer.protocol })
        } else {
            None
        }
    }
}

pub(crate) struct Context {
    pub config: NetConfig,
    pub me: Identity,
    pub events: InboxSender<Event>,
    pub stop: CancellationToken,
    /// Told whenever a connection or a peer comes or goes.
    pub routes_changed: Notify,
    /// By cause.
    reported: Mutex<HashMap<Warning, Warning>>,
}

impl Context {
    pub fn new(config: NetConfig, events: InboxSender<Event>) -> Self {
        let me = Identity {
            protocol: PROTOCOL_VERSION,
            namespace: config.namespace.clone(),
            node: config.node_id.clone(),
            incarnation: Incarnation::random(),
        };
        Self {
            config,
            me,
            events,
            stop: CancellationToken::new(),
            routes_changed: Notify::new(),
            reported: Mutex::default(),
        }
    }

    /// Runs a task until it ends or the node stops.
    pub fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        RUNTIME.spawn(self.stop.clone().run_until_cancelled_owned(task));
    }

    pub fn warn_once(&self, warning: Warning) {
        let mut cause = warning.clone();
        // A peer is refused once, at however many addresses it is heard.
        if let Warning::Refused { address, .. } = &mut cause {
            *address = Ipv4Addr::UNSPECIFIED.into();
        }
        let mut reported = self.reported.lock();
        if reported.contains_key(&cause) {
            return;
        }
        let kind = std::mem::discriminant(&cause);
        let alike = reported.keys().filter(|other| std::mem::discriminant(*other) == kind);
        if alike.count() < MAX_WARNINGS_OF_A_KIND {
            reported.insert(cause, warning.clone());
            self.events.push_notice(Event::Warning(warning));
        }
    }

    pub fn resolve(&self, is_over: impl Fn(&Warning) -> bool) {
        for (_, warning) in self.reported.lock().extract_if(|_, warning| is_over(warning)) {
            self.events.push_notice(Event::Resolved(warning));
        }
    }

    pub fn report_refusal(&self, peer: &Identity, address: IpAddr, reason: Refusal) {
        if peer.node == SURVEY_NODE_ID {
            return;
        }
        let address = address.to_canonical();
        self.warn_once(Warning::Refused { node: peer.node.clone(), address, reason });
    }
}

pub(crate) fn unix_micros() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_micros() as u64)
}
