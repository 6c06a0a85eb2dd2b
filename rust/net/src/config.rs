use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::error::{Error, Result, check_size};

/// Node ids and namespaces travel in one discovery datagram.
pub(crate) const MAX_NAME_BYTES: usize = 255;
const MIN_SILENCE_LIMIT: Duration = Duration::from_millis(100);
const MAX_SILENCE_LIMIT: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub struct NetConfig {
    pub node_id: String,
    /// Only nodes with equal namespaces join each other.
    pub namespace: String,
    /// The TCP port for peers; 0 picks a free one.
    pub port: u16,
    /// The UDP port for announcements, which the nodes of one host share.
    pub discovery_port: u16,
    /// Limits discovery, listening and probing; empty means all. `lo` and `lo0` both name the
    /// loopback interface.
    pub interfaces: Vec<String>,
    /// `HOST:PORT` of peers to dial, and to dial again whenever the connection is lost.
    pub bootstrap_peers: Vec<String>,
    pub cluster_key: Option<String>,
    /// Where [`Storage`](crate::Storage) is kept; in memory only if unset.
    pub storage_file: Option<PathBuf>,
    /// A peer not heard for this long is reported as [`Loss::Silent`](crate::Loss::Silent).
    /// It sets the rate of heartbeats too, so all nodes should use the same value.
    pub silence_limit: Duration,
}

impl NetConfig {
    pub fn new(node_id: impl Into<String>, namespace: impl Into<String>) -> Self {
        Self {
            node_id: node_id.into(),
            namespace: namespace.into(),
            port: 52414,
            discovery_port: 52413,
            interfaces: Vec::new(),
            bootstrap_peers: Vec::new(),
            cluster_key: None,
            storage_file: None,
            silence_limit: Duration::from_secs(3),
        }
    }

    pub(crate) fn check(&self) -> Result<()> {
        check_size("the node id", self.node_id.len(), MAX_NAME_BYTES)?;
        check_size("the namespace", self.namespace.len(), MAX_NAME_BYTES)?;
        let problem = if self.node_id.is_empty() {
            "the node id is empty".to_owned()
        } else if self.discovery_port == 0 {
            "the discovery port cannot be 0, since all nodes must agree on it".to_owned()
        } else if !(MIN_SILENCE_LIMIT..=MAX_SILENCE_LIMIT).contains(&self.silence_limit) {
            format!("the silence limit must be from {MIN_SILENCE_LIMIT:?} to {MAX_SILENCE_LIMIT:?}")
        } else if let Some(peer) = self.bootstrap_peers.iter().find(|peer| !is_host_port(peer)) {
            format!("the bootstrap peer {peer:?} is not HOST:PORT, such as 192.168.1.5:52414")
        } else {
            return Ok(());
        };
        Err(Error::Invalid(problem))
    }
}

fn is_host_port(text: &str) -> bool {
    let Some((host, port)) = text.rsplit_once(':') else { return false };
    let is_name =
        !host.is_empty() && host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    let is_ipv6 = text.parse::<std::net::SocketAddrV6>().is_ok();
    (is_name || is_ipv6) && port.parse::<u16>().is_ok_and(|port| port != 0)
}

/// Leaves the cluster key out, so that it cannot reach a log.
impl fmt::Debug for NetConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("NetConfig")
            .field("node_id", &self.node_id)
            .field("namespace", &self.namespace)
            .field("port", &self.port)
            .field("interfaces", &self.interfaces)
            .finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::is_host_port;

    #[test]
    fn bootstrap_peers_need_a_host_and_a_port() {
        for good in ["10.0.0.1:52414", "studio.local:1", "[::1]:52414", "[fe80::1%2]:9"] {
            assert!(is_host_port(good), "{good}");
        }
        for bad in ["", "host", ":1", "host:0", "host:65536", "::1:5", "tcp/host:1", "a b:1"] {
            assert!(!is_host_port(bad), "{bad}");
        }
    }
}
