//! Starting and stopping a node, and reading its view of the cluster.

use std::sync::Arc;
use std::time::Duration;

use exo_hub::{Hub, HubConfig};
use exo_net::{Net, NetConfig};
use exo_types::{NodeId, State};
use serde::Serialize;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::config::NodeConfig;
use crate::downloads::Downloads;
use crate::driver::{CLUSTER_TOPIC, Driver, blocking};
use crate::error::{NodeError, Result};
use crate::home::Home;
use crate::{feeds, prefill, probes, relay, traces, transfers};

const STORAGE_FILE: &str = "storage.json";
/// Longer than the cluster's own limit, so that a blip which it rides out breaks no stream.
const LINK_SILENCE_LIMIT: Duration = Duration::from_secs(10);

/// A member of a cluster. Clones share it, and dropping the last one stops it.
///
/// Wherever a method takes a model's name, an unambiguous short one will do.
#[derive(Clone)]
pub struct Node {
    pub(crate) driver: Arc<Driver>,
    stopped: CancellationToken,
    _stop_on_drop: Arc<DropGuard>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ClusterSummary {
    pub master: NodeId,
    /// Workers or not.
    pub nodes: Vec<NodeId>,
    /// Sentences for the user: refused peers, instances that wait or have failed, and the like.
    pub warnings: Vec<String>,
}

impl Node {
    /// Returns a node that is its own master until it finds a more senior one.
    pub async fn start(config: NodeConfig) -> Result<Self> {
        config.validate()?;
        let folder = config.folders.data.clone();
        let home = blocking(move || Home::claim(&folder)).await??;
        let failed = |error: exo_net::Error| match error {
            exo_net::Error::Invalid(reason) => NodeError::Config(reason),
            other => NodeError::Startup(other.to_string()),
        };
        let (net, events) = Net::start(net_config(&config, &home.id)).await.map_err(failed)?;
        net.subscribe(CLUSTER_TOPIC);
        let hub = Hub::new(HubConfig::from_env(&config.folders.data, config.offline));
        let downloads = Downloads::start(home.id.clone(), hub.clone(), &net, config.downloads);
        let downloads = downloads.await.map_err(failed)?;

        let driver = Arc::new(Driver::new(home.id.clone(), config, net, hub, downloads));
        let node = Self {
            driver: driver.clone(),
            stopped: CancellationToken::new(),
            _stop_on_drop: Arc::new(driver.stop.clone().drop_guard()),
        };
        home.warning.iter().for_each(|warning| driver.warnings.add(warning.clone()));
        tokio::spawn(close_when_stopped(driver.clone(), home, node.stopped.clone().drop_guard()));
        if driver.config.worker {
            probes::start(&driver);
        }
        relay::serve(&driver)?;
        prefill::serve(&driver)?;
        traces::serve(&driver)?;
        transfers::serve(&driver)?;
        feeds::start(&driver, events)?;
        Ok(node)
    }

    /// Ends replies and runners, leaves the cluster and frees the home folder and the ports.
    pub async fn shutdown(&self) {
        self.driver.stop.cancel();
        self.stopped.cancelled().await;
    }

    pub fn id(&self) -> &NodeId {
        &self.driver.id
    }

    pub fn config(&self) -> &NodeConfig {
        &self.driver.config
    }

    pub fn cluster(&self) -> ClusterSummary {
        self.driver.read(|machine| ClusterSummary {
            master: machine.master().clone(),
            nodes: machine.members().into_iter().collect(),
            warnings: self.driver.warnings.with_those_of(&machine.replica().state),
        })
    }

    /// The state, with every node's latest telemetry laid over it.
    pub fn state(&self) -> State {
        self.driver.read(|machine| machine.observed_state())
    }

    /// The body of `/state`.
    pub fn state_json(&self) -> String {
        exo_types::json::to_camel(&self.state()).expect("the state has only text keys")
    }

    /// The body of `/events`: the last [`exo_cluster::EVENT_TAIL`] since this node's snapshot.
    pub fn events_json(&self) -> String {
        let events: Vec<_> = self.driver.read(|machine| machine.events().cloned().collect());
        serde_json::to_string(&events).expect("events have only text keys")
    }

    /// Grows whenever the state changes, telemetry aside.
    pub fn version(&self) -> u64 {
        *self.driver.version.borrow()
    }

    /// Waits until the version is past `since`, and returns it.
    pub async fn changed(&self, since: u64) -> Result<u64> {
        let mut versions = self.driver.version.subscribe();
        let changed = async { versions.wait_for(|&it| it > since).await.map(|it| *it).ok() };
        self.driver.stop.run_until_cancelled(changed).await.flatten().ok_or(NodeError::Stopped)
    }
}

pub(crate) fn net_config(config: &NodeConfig, id: &NodeId) -> NetConfig {
    NetConfig {
        port: config.zenoh_port,
        discovery_port: config.discovery_port,
        interfaces: config.interfaces.clone(),
        bootstrap_peers: config.bootstrap_peers.clone(),
        cluster_key: config.cluster_key.clone(),
        silence_limit: LINK_SILENCE_LIMIT,
        storage_file: Some(config.folders.data.join(STORAGE_FILE)),
        ..NetConfig::new(id.as_str(), &config.namespace)
    }
}

async fn close_when_stopped(driver: Arc<Driver>, home: Home, _announce: DropGuard) {
    driver.stop.cancelled().await;
    // Leaving at once lets the others place this node's instances while its runners exit.
    tokio::join!(driver.net.shutdown(), driver.downloads.shutdown(), driver.tasks_ended());
    drop(home);
}
