//! The health of the links between the ranks of an instance.

use std::fmt;
use std::net::{IpAddr, SocketAddr};

use serde::{Deserialize, Serialize};

use crate::NodeId;

/// What a rank knows of its links to the others. It says so whenever this changes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkStatus {
    /// It does not listen yet, so a rank that cannot reach it says nothing about their link.
    #[default]
    Closed,
    Up,
    /// It listens, but cannot reach `rank`. It keeps trying.
    Down {
        rank: usize,
        path: LinkPath,
        cause: String,
    },
}

/// How one rank reaches another.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkPath {
    /// The address that it dials.
    Tcp(SocketAddr),
    /// Its own RDMA interface, such as `rdma_en2`.
    Rdma(String),
}

impl LinkPath {
    pub fn tcp_address(&self) -> Option<SocketAddr> {
        match self {
            Self::Tcp(address) => Some(*address),
            Self::Rdma(_) => None,
        }
    }

    pub fn ip(&self) -> Option<IpAddr> {
        self.tcp_address().map(|address| address.ip())
    }
}

impl fmt::Display for LinkPath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tcp(address) => write!(f, "at {address}"),
            Self::Rdma(interface) => write!(f, "through {interface}"),
        }
    }
}

/// A link on which one rank could not reach another. Placement avoids it while it is listed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FailedLink {
    pub source: NodeId,
    pub sink: NodeId,
    pub path: LinkPath,
    pub cause: String,
}

/// The network device behind an RDMA interface: `en2` for `rdma_en2`.
pub fn rdma_device(interface: &str) -> &str {
    interface.trim_start_matches("rdma_")
}
