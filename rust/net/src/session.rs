//! The node's zenoh router. It listens on loopback only; peers reach it through the gate.

use std::net::{Ipv4Addr, SocketAddr};
use std::time::Duration;

use serde_json::{Value, json};
use zenoh::config::Locator;
use zenoh::internal::runtime::{Runtime, RuntimeBuilder};
use zenoh::session::ZenohId;

use crate::MAX_MESSAGE_BYTES;
use crate::context::Incarnation;
use crate::error::{Error, Result};
use crate::key::ClusterKey;

/// The most batches that zenoh lets a priority queue hold.
const QUEUE_BATCHES: u8 = 16;

/// What the node's session and the runners' sessions set alike.
pub(crate) struct Transport {
    pub tls: Option<Value>,
    /// zenoh closes a connection that is silent, or will not take a message, for this long.
    pub patience: Duration,
    pub keep_alive_period: Duration,
    pub max_message_bytes: usize,
}

impl Transport {
    pub fn scheme(&self) -> &'static str {
        if self.tls.is_some() { "tls" } else { "tcp" }
    }

    /// Completes `settings`, which name the mode and the endpoints.
    pub fn config(&self, mut settings: Value) -> Result<zenoh::Config> {
        settings["scouting"] =
            json!({"delay": 0, "multicast": {"enabled": false}, "gossip": {"enabled": false}});
        settings["timestamping"] = json!({"enabled": false});
        settings["transport"] = json!({"link": {
            "protocols": [self.scheme()],
            "tls": self.tls.clone().unwrap_or_else(|| json!({})),
            "rx": {"max_message_size": self.max_message_bytes},
            "tx": {
                "lease": self.patience.as_millis() as u64,
                "keep_alive": self.patience.div_duration_f64(self.keep_alive_period) as u64,
                "queue": {
                    "size": {"interactive_high": QUEUE_BATCHES, "data_low": QUEUE_BATCHES},
                    "congestion_control":
                        {"block": {"wait_before_close": self.patience.as_micros() as u64}},
                },
            },
        }});
        zenoh::Config::from_json5(&settings.to_string()).map_err(Error::start)
    }
}

#[derive(Clone)]
pub(crate) struct Session {
    pub zenoh: zenoh::Session,
    runtime: Runtime,
    scheme: &'static str,
}

impl Session {
    /// The session takes no connection until [`Session::listen`].
    pub async fn open(
        me: Incarnation,
        key: Option<&ClusterKey>,
        silence_limit: Duration,
    ) -> Result<Self> {
        let transport = Transport {
            tls: key.map(|key| key.tls_settings(&[Ipv4Addr::LOCALHOST.into()])).transpose()?,
            // The gate times out first, which frees any thread blocked on the connection.
            patience: silence_limit * 4,
            keep_alive_period: silence_limit / 3,
            max_message_bytes: 2 * MAX_MESSAGE_BYTES,
        };
        let scheme = transport.scheme();
        let config = transport.config(json!({
            "id": me.to_string(),
            "mode": "router",
            "listen": {"endpoints": [format!("{scheme}/127.0.0.1:0")]},
        }))?;
        let runtime = RuntimeBuilder::new(config).build().await.map_err(Error::start)?;
        let zenoh = zenoh::session::init(runtime.clone().into()).await.map_err(Error::start)?;
        Ok(Self { zenoh, runtime, scheme })
    }

    /// Returns the loopback address at which the router takes connections.
    pub async fn listen(&self) -> Result<SocketAddr> {
        self.runtime.clone().start().await.map_err(Error::start)?;
        let locators = self.runtime.get_locators();
        let address = locators.first().and_then(|locator| locator.address().as_str().parse().ok());
        address.ok_or_else(|| Error::start("zenoh has no loopback listener"))
    }

    /// Has the router dial `address` and expect `peer` there. It does nothing if it still has a
    /// connection to that peer. Must not be cancelled: zenoh would never dial the peer again.
    pub async fn dial(self, peer: Incarnation, address: SocketAddr) {
        let locator = Locator::new(self.scheme, address.to_string(), "");
        if let (Ok(id), Ok(locator)) = (peer.to_string().parse::<ZenohId>(), locator) {
            self.runtime.connect_peer(&id.into(), &[locator]).await;
        }
    }

    pub async fn close(&self) {
        if let Err(error) = self.zenoh.close().await.and(self.runtime.close().await) {
            tracing::debug!("zenoh did not close cleanly: {error}");
        }
    }
}
