//! How telemetry travels between nodes: as two last values.
//!
//! A node's links grow with the cluster and seldom change. Sent with each second's readings, they
//! would have every node parse the whole cluster's links each second.

use std::collections::HashMap;

use exo_cluster::Telemetry;
use exo_net::{Inbox, LastValue, Net};
use exo_types::LinkMeasurement;

const READINGS_KEY: &str = "telemetry/readings";
const LINKS_KEY: &str = "telemetry/links";
const BOTH_KEYS: &str = "telemetry/*";

#[derive(Clone, Copy)]
pub(super) enum Urgency {
    Now,
    WithHeartbeat,
}

#[derive(Default)]
pub(super) struct Publisher {
    /// As last published.
    links: Vec<LinkMeasurement>,
}

impl Publisher {
    pub fn publish(
        &mut self,
        net: &Net,
        telemetry: &Telemetry,
        urgency: Urgency,
    ) -> exo_net::Result<()> {
        if telemetry.links != self.links {
            let links = serde_json::to_string(&telemetry.links).expect("links are plain data");
            net.values().set(LINKS_KEY, links)?;
            self.links = telemetry.links.clone();
        }
        let readings = Telemetry { links: Vec::new(), ..telemetry.clone() };
        let readings = serde_json::to_string(&readings).expect("telemetry has only text keys");
        match urgency {
            Urgency::Now => net.values().set(READINGS_KEY, readings),
            Urgency::WithHeartbeat => net.values().set_with_heartbeat(READINGS_KEY, readings),
        }
    }
}

/// Puts the other nodes' telemetry together again.
pub(crate) struct PeerTelemetry {
    own_id: String,
    values: Inbox<LastValue>,
    peers: HashMap<String, Parts>,
}

#[derive(Default)]
struct Parts {
    readings: Option<Telemetry>,
    links: Vec<LinkMeasurement>,
}

impl PeerTelemetry {
    pub fn watch(net: &Net) -> exo_net::Result<Self> {
        let values = net.values().watch(BOTH_KEYS)?;
        Ok(Self { own_id: net.node_id().to_owned(), values, peers: HashMap::new() })
    }

    /// A node and its telemetry, whenever either part changes. Unset once networking has stopped.
    pub async fn next(&mut self) -> Option<(String, serde_json::Result<Box<Telemetry>>)> {
        loop {
            let LastValue { node, key, value } = self.values.recv().await?;
            if node == self.own_id {
                continue;
            }
            // Values go only when their node does.
            let Some(value) = value else {
                self.peers.remove(&node);
                continue;
            };
            let parts = self.peers.entry(node.clone()).or_default();
            if let Some(telemetry) = parts.update(&key, &value).transpose() {
                return Some((node, telemetry));
            }
        }
    }
}

impl Parts {
    /// Unset until the readings have come.
    fn update(&mut self, key: &str, value: &str) -> serde_json::Result<Option<Box<Telemetry>>> {
        if key == LINKS_KEY {
            self.links = serde_json::from_str(value)?;
        } else {
            self.readings = Some(serde_json::from_str(value)?);
        }
        let whole = |readings| Box::new(Telemetry { links: self.links.clone(), ..readings });
        Ok(self.readings.clone().map(whole))
    }
}
