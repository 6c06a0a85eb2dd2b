//! What a node reports about itself.

use std::net::IpAddr;

use serde::{Deserialize, Serialize, Serializer};

use crate::json::{Splice, union};
use crate::{Backend, LinkMeasurement, Memory};

/// One report. The latest of each kind is all that matters.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub enum NodeInfo {
    MemoryUsage(MemoryUsage),
    MacmonMetrics {
        system_profile: SystemProfile,
        memory: MemoryUsage,
    },
    MacThunderboltIdentifiers {
        idents: Vec<ThunderboltInterface>,
    },
    MacThunderboltConnections {
        conns: Vec<ThunderboltConnection>,
    },
    NodeNetworkInterfaces {
        ifaces: Vec<NetworkInterface>,
    },
    ThunderboltBridgeInfo {
        status: ThunderboltBridge,
    },
    RdmaCtlStatus(RdmaCtl),
    NodeDiskUsage {
        disk_usage: DiskUsage,
    },
    MiscData {
        friendly_name: String,
    },
    StaticNodeInformation {
        model: String,
        chip: String,
        os_version: String,
        os_build_version: String,
    },
    NodeBackends {
        backends: Vec<Backend>,
    },
    NodeConfig,
    /// Our addition.
    NodeCompute(NodeCompute),
    /// Our addition: all of the node's current measurements.
    NodeLinks {
        links: Vec<LinkMeasurement>,
    },
}
union!(input NodeInfo);

impl Serialize for NodeInfo {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        // exo writes this one without a wrapper.
        if let Self::MemoryUsage(usage) = self {
            return usage.serialize(serializer);
        }
        let mut out = Splice::new(serializer);
        out.record();
        Self::serialize(self, &mut out)?;
        out.finish()
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeIdentity {
    pub model_id: String,
    pub chip_id: String,
    pub friendly_name: String,
    pub os_version: String,
    pub os_build_version: String,
}

impl Default for NodeIdentity {
    fn default() -> Self {
        let unknown = || "Unknown".to_owned();
        Self {
            model_id: unknown(),
            chip_id: unknown(),
            friendly_name: unknown(),
            os_version: unknown(),
            os_build_version: unknown(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct MemoryUsage {
    pub ram_total: Memory,
    pub ram_available: Memory,
    pub swap_total: Memory,
    pub swap_available: Memory,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct DiskUsage {
    pub total: Memory,
    pub available: Memory,
}

/// Usage from 0 to 1, degrees Celsius and watts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct SystemProfile {
    pub gpu_usage: f64,
    pub temp: f64,
    pub sys_power: f64,
    pub pcpu_usage: f64,
    pub ecpu_usage: f64,
}

/// How fast a node runs a model, and the limits on its memory beyond RAM.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeCompute {
    /// How fast its best back end reads weights, which sets the speed of decoding.
    pub bytes_per_second: Option<u64>,
    /// Free memory on the CUDA device.
    pub gpu_available: Option<Memory>,
    /// Metal's recommended working set, for all models together.
    pub working_set: Option<Memory>,
    /// Measured on a CPU, in products of many rows. It sets the speed of prefill.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub multiply_adds_per_second: Option<u64>,
    /// Those on which a CPU was measured, and on which its runners compute.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub threads: Option<usize>,
    /// Whether it runs with `--no-speculation`.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub no_speculation: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_model: Option<DraftModelProfile>,
}

/// What placement needs to know of a node's `--draft-model`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct DraftModelProfile {
    pub vocab_size: u32,
    pub layers: u32,
    pub bytes: u64,
    /// Read for each draft token.
    pub active_bytes: u64,
    /// Of the caches that no window bounds.
    pub kv_bytes_per_token: u64,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeNetwork {
    pub interfaces: Vec<NetworkInterface>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NetworkInterface {
    pub name: String,
    /// May end in a zone, as in `fe80::1%eth0`.
    pub ip_address: String,
    #[serde(default)]
    pub interface_type: InterfaceType,
}

impl NetworkInterface {
    pub fn ip(&self) -> Option<IpAddr> {
        self.ip_address.split('%').next()?.parse().ok()
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum InterfaceType {
    Wifi,
    Ethernet,
    MaybeEthernet,
    Thunderbolt,
    #[default]
    #[serde(other)]
    Unknown,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct NodeThunderbolt {
    pub interfaces: Vec<ThunderboltInterface>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThunderboltInterface {
    pub rdma_interface: String,
    pub domain_uuid: String,
    #[serde(default)]
    pub link_speed: String,
}

/// A cable between two Thunderbolt domains.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThunderboltConnection {
    pub source_uuid: String,
    pub sink_uuid: String,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThunderboltBridge {
    pub enabled: bool,
    pub exists: bool,
    pub service_name: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct RdmaCtl {
    pub enabled: bool,
}
