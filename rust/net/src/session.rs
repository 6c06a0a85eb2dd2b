//! The node's zenoh router. It listens on loopback only; peers reach it through the gate.

use std::io::{self, PipeReader, Write};
use std::net::SocketAddr;
use std::os::fd::AsRawFd;
use std::time::Duration;

use serde_json::{Value, json};
use zenoh::config::Locator;
use zenoh::internal::runtime::{Runtime, RuntimeBuilder};
use zenoh::session::ZenohId;

use crate::MAX_MESSAGE_BYTES;
use crate::context::{Context, Incarnation};
use crate::error::{Error, Result};
use crate::key::ClusterKey;

/// The most batches that zenoh lets a priority queue hold.
const QUEUE_BATCHES: u8 = 16;
const ACCEPT_LIMIT: Duration = Duration::from_secs(10);
const USER: &str = "exo";
pub(crate) const LOOPBACK_ENDPOINT: &str = "tcp/127.0.0.1:0";

/// What the node's session and the runners' sessions set alike.
pub(crate) struct Transport {
    /// Asked of whoever dials the session, and given to whomever it dials.
    pub password: Option<String>,
    /// zenoh closes a connection that is silent, or will not take a message, for this long.
    pub lease: Duration,
    pub keep_alive_period: Duration,
    /// zenoh closes a connection that has not joined by then.
    pub accept_limit: Duration,
    pub max_message_bytes: usize,
}

impl Transport {
    /// Completes `settings`, which name the mode and the endpoints. zenoh takes passwords only
    /// from a file, so the pipe that stands in for one must stay open until zenoh has started.
    pub fn config(&self, mut settings: Value) -> Result<(zenoh::Config, Option<PipeReader>)> {
        settings["scouting"] =
            json!({"delay": 0, "multicast": {"enabled": false}, "gossip": {"enabled": false}});
        settings["timestamping"] = json!({"enabled": false});
        settings["transport"] = json!({"link": {
            "protocols": ["tcp"],
            "rx": {"max_message_size": self.max_message_bytes},
            "tx": {
                "lease": self.lease.as_millis() as u64,
                "keep_alive": self.lease.div_duration_f64(self.keep_alive_period) as u64,
                "queue": {
                    "size": {"interactive_high": QUEUE_BATCHES, "data_low": QUEUE_BATCHES},
                    "congestion_control":
                        {"block": {"wait_before_close": self.lease.as_micros() as u64}},
                },
            },
        }});
        settings["transport"]["unicast"] =
            json!({"accept_timeout": self.accept_limit.as_millis() as u64});
        let pipe = self.password.as_deref().map(dictionary).transpose().map_err(Error::start)?;
        if let Some(pipe) = &pipe {
            let path = format!("/dev/fd/{}", pipe.as_raw_fd());
            settings["transport"]["auth"] = json!({"usrpwd": {
                "user": USER,
                "password": self.password,
                "dictionary_file": path,
            }});
        }
        let config = zenoh::Config::from_json5(&settings.to_string()).map_err(Error::start)?;
        Ok((config, pipe))
    }
}

fn dictionary(password: &str) -> io::Result<PipeReader> {
    let (reader, mut writer) = io::pipe()?;
    writeln!(writer, "{USER}:{password}")?;
    Ok(reader)
}

/// Where a session that was given [`LOOPBACK_ENDPOINT`] takes connections.
pub(crate) fn loopback_address(locators: &[Locator]) -> Result<SocketAddr> {
    let address = locators.first().and_then(|locator| locator.address().as_str().parse().ok());
    address.ok_or_else(|| Error::start("zenoh has no loopback listener"))
}

#[derive(Clone)]
pub(crate) struct Session {
    pub zenoh: zenoh::Session,
    runtime: Runtime,
}

impl Session {
    /// The session takes no connection until [`Session::listen`].
    pub async fn open(context: &Context, key: Option<&ClusterKey>) -> Result<Self> {
        let silence_limit = context.config.silence_limit;
        let transport = Transport {
            password: key.map(|key| key.password(&format!("nodes of {}", context.me.namespace))),
            // The gate times out first, which frees any thread blocked on the connection.
            lease: silence_limit * 4,
            keep_alive_period: silence_limit / 3,
            accept_limit: ACCEPT_LIMIT,
            max_message_bytes: 2 * MAX_MESSAGE_BYTES,
        };
        let (config, _pipe) = transport.config(json!({
            "id": context.me.incarnation.to_string(),
            "mode": "router",
            "listen": {"endpoints": [LOOPBACK_ENDPOINT]},
        }))?;
        let runtime = RuntimeBuilder::new(config).build().await.map_err(Error::start)?;
        let zenoh = zenoh::session::init(runtime.clone().into()).await.map_err(Error::start)?;
        Ok(Self { zenoh, runtime })
    }

    /// Returns the loopback address at which the router takes connections.
    pub async fn listen(&self) -> Result<SocketAddr> {
        self.runtime.clone().start().await.map_err(Error::start)?;
        loopback_address(&self.runtime.get_locators())
    }

    /// Has the router dial `address` and expect `peer` there. It does nothing if it still has a
    /// connection to that peer. Must not be cancelled: zenoh would never dial the peer again.
    pub async fn dial(self, peer: Incarnation, address: SocketAddr) {
        let Ok(id) = peer.to_string().parse::<ZenohId>() else {
            tracing::debug!("cannot dial peer {peer}: that is no zenoh id");
            return;
        };
        let locator = Locator::new("tcp", address.to_string(), "");
        let locator = locator.expect("a socket address is a valid locator");
        self.runtime.connect_peer(&id.into(), &[locator]).await;
    }

    pub async fn close(&self) {
        if let Err(error) = self.zenoh.close().await.and(self.runtime.close().await) {
            tracing::debug!("zenoh did not close cleanly: {error}");
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::NetConfig;
    use crate::inbox::inbox;

    #[tokio::test(flavor = "multi_thread")]
    async fn with_a_key_the_loopback_port_admits_only_its_own_cluster() {
        let key = ClusterKey::stretch("key").unwrap();
        let open = async |namespace, key| {
            let context = Context::new(NetConfig::new("node", namespace), inbox().0);
            let session = Session::open(&context, key).await.unwrap();
            (context.me.incarnation, session.listen().await.unwrap(), session)
        };
        let (id, address, listener) = open("ours", Some(&key)).await;
        for (namespace, key, routers) in
            [("ours", None, 0), ("theirs", Some(&key), 0), ("ours", Some(&key), 1)]
        {
            let (.., dialler) = open(namespace, key).await;
            dialler.clone().dial(id, address).await;
            assert_eq!(dialler.zenoh.info().routers_zid().await.count(), routers);
            dialler.close().await;
        }
        listener.close().await;
    }
}
