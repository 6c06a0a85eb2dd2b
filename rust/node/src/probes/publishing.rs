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

/// While nothing happens, only one reading in this many is sent.
const READINGS_PER_SEND_AT_REST: u32 = 3;
/// A change in memory or disk of up to one part in this many is not worth a reading of its own.
const NOTABLE_CHANGE: u64 = 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Urgency {
    Now,
    WithHeartbeat,
    /// No request is running, so a reading like the last may be left out.
    AtRest,
}

#[derive(Default)]
pub(super) struct Publisher {
    /// As last sent.
    links: Vec<LinkMeasurement>,
    /// Likewise.
    readings: Telemetry,
    left_out: u32,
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
        let Some(readings) = self.readings_to_send(telemetry, urgency) else { return Ok(()) };
        let readings = serde_json::to_string(readings).expect("telemetry has only text keys");
        match urgency {
            Urgency::Now => net.values().set(READINGS_KEY, readings),
            _ => net.values().set_with_heartbeat(READINGS_KEY, readings),
        }
    }

    fn readings_to_send(&mut self, telemetry: &Telemetry, urgency: Urgency) -> Option<&Telemetry> {
        let may_wait = urgency == Urgency::AtRest && self.left_out + 1 < READINGS_PER_SEND_AT_REST;
        if may_wait && are_alike(&self.readings, telemetry) {
            self.left_out += 1;
            return None;
        }
        self.left_out = 0;
        self.readings = Telemetry { links: Vec::new(), ..telemetry.clone() };
        Some(&self.readings)
    }
}

/// Whether placement and the progress of downloads would be much the same with either.
fn are_alike(a: &Telemetry, b: &Telemetry) -> bool {
    let sizes = |it: &Telemetry| {
        let gpu = it.compute.gpu_available.unwrap_or_default();
        let disk = it.disk.map(|disk| disk.available).unwrap_or_default();
        [it.memory.ram_available, it.held, gpu, it.gpu_held, disk].map(|size| size.in_bytes)
    };
    let speeds =
        |it: &Telemetry| [it.compute.bytes_per_second, it.compute.multiply_adds_per_second];
    a.downloads == b.downloads
        && speeds(a) == speeds(b)
        && sizes(a).into_iter().zip(sizes(b)).all(|(a, b)| a.abs_diff(b) <= a / NOTABLE_CHANGE)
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn readings_are_left_out_only_at_rest_and_while_memory_is_steady() {
        let mut publisher = Publisher::default();
        let mut is_sent = |mebibytes: u64, urgency| {
            let mut telemetry = Telemetry::default();
            telemetry.memory.ram_available = (mebibytes << 20).into();
            publisher.readings_to_send(&telemetry, urgency).is_some()
        };
        let at_rest = [1000, 1001, 1002, 1003, 1040, 1080].map(|it| is_sent(it, Urgency::AtRest));
        assert_eq!(at_rest, [true, false, false, true, false, true]);
        assert!(is_sent(1080, Urgency::WithHeartbeat) && is_sent(1080, Urgency::Now));
    }

    #[test]
    fn links_are_kept_from_one_reading_to_the_next() {
        let link = r#"[{"sink": "b", "ip": "192.0.2.1", "round_trip_us": 5}]"#;
        let mut parts = Parts::default();
        assert_eq!(parts.update(LINKS_KEY, link).unwrap(), None);
        for _ in 0..2 {
            let telemetry = parts.update(READINGS_KEY, "{}").unwrap().unwrap();
            assert_eq!(telemetry.links[0].round_trip_us, 5);
        }
        assert_eq!(parts.update(LINKS_KEY, "[]").unwrap().unwrap().links, []);
    }
}
