//! What a node with some settings would find on this machine, learnt without starting one.

use std::path::PathBuf;

use exo_hub::HubConfig;
use exo_types::{NodeId, NodeInfo};
use serde::Serialize;

use crate::config::{Folders, NodeConfig};
use crate::error::{NodeError, Result};
use crate::{home, probes};

#[derive(Debug, Serialize)]
pub struct Survey {
    pub namespace: String,
    pub zenoh_port: u16,
    pub discovery_port: u16,
    pub folders: Folders,
    /// Where models are downloaded.
    pub models: PathBuf,
    /// Unset until a node has run in this home.
    pub node_id: Option<NodeId>,
    pub network: exo_net::survey::Survey,
    /// Unset except on a Mac.
    pub thunderbolt: Option<Vec<NodeInfo>>,
    /// Of the Thunderbolt ports.
    pub rdma_addresses: Vec<exo_net::InterfaceAddress>,
}

/// Writes nothing, and leaves a running node undisturbed. Fails if the settings are unusable.
pub async fn survey(config: NodeConfig) -> Result<Survey> {
    config.validate()?;
    let network = exo_net::survey::survey(config.net_config(&"unused".into()));
    let (network, thunderbolt) = tokio::join!(network, probes::thunderbolt());
    let NodeConfig { namespace, zenoh_port, discovery_port, folders, .. } = config;
    Ok(Survey {
        network: network.map_err(|error| NodeError::Config(error.to_string()))?,
        models: HubConfig::from_env(&folders.data, true).folders.default_root().into(),
        node_id: home::stored_id(&folders.data),
        namespace,
        zenoh_port,
        discovery_port,
        folders,
        rdma_addresses: probes::rdma_addresses(thunderbolt.as_deref().unwrap_or_default()),
        thunderbolt,
    })
}
