//! Builds a node from its parts, stops it, and reads its view of the cluster.

use std::collections::BTreeMap;
use std::sync::Arc;

use exo_cluster::HistoryEntry;
use exo_hub::{Hub, HubConfig};
use exo_net::Net;
use exo_types::runner::SchedulerStats;
use exo_types::{Instance, NodeId, State};
use serde::Serialize;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::awake::Work;
use crate::catalog::Catalog;
use crate::cluster::{CLUSTER_TOPIC, Cluster};
use crate::config::NodeConfig;
use crate::disk_cache::DiskCache;
use crate::download_orders::DownloadOrders;
use crate::downloads::Downloads;
use crate::error::{NodeError, Result};
use crate::feeds::Feeds;
use crate::generation::Generator;
use crate::home::Home;
use crate::image_store::ImageStore;
use crate::instances::Instances;
use crate::links::Links;
use crate::logs::{LogSource, Logs};
use crate::model_settings::Settings;
use crate::names::{Names, own_name};
use crate::power::PowerMeter;
use crate::prefill::Prefill;
use crate::probes::{self, Sources};
use crate::relay::Relay;
use crate::renewal::Renewals;
use crate::responses::Responses;
use crate::revisions::Revisions;
use crate::runners::{Runners, StderrLog, Supervisor};
use crate::store::Store;
use crate::tasks::{Tasks, blocking};
use crate::traces::{TraceFolder, Traces};
use crate::warnings::{Warning, WarningKind, Warnings, below_min_nodes};

/// A member of a cluster. Clones share it, and dropping the last one stops it.
///
/// Wherever a method takes a model's name, an alias or an unambiguous short one will do.
#[derive(Clone)]
pub struct Node(Arc<Parts>);

struct Parts {
    config: Arc<NodeConfig>,
    cluster: Arc<Cluster>,
    warnings: Arc<Warnings>,
    catalog: Arc<Catalog>,
    instances: Arc<Instances>,
    links: Links,
    model_settings: Settings,
    logs: Arc<Logs>,
    disk_cache: Arc<DiskCache>,
    download_orders: Arc<DownloadOrders>,
    generator: Arc<Generator>,
    runners: Arc<Runners>,
    responses: Arc<Responses>,
    image_store: Arc<ImageStore>,
    traces: TraceFolder,
    stop: CancellationToken,
    stopped: CancellationToken,
    _stop_on_drop: DropGuard,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ClusterSummary {
    pub master: NodeId,
    /// Workers or not.
    pub nodes: Vec<NodeId>,
    /// Those of the nodes that run models.
    pub workers: Vec<NodeId>,
    /// For each of the nodes, a name that no other shows.
    pub names: BTreeMap<NodeId, String>,
    /// Sentences for the user: refused peers, instances that wait or have failed, and the like.
    pub warnings: Vec<String>,
    /// The same warnings, for programs.
    pub warning_details: Vec<Warning>,
}

impl Node {
    /// Returns a node that is its own master until it finds a more senior one.
    pub async fn start(config: NodeConfig) -> Result<Self> {
        config.validate()?;
        let config = Arc::new(config);
        let folder = config.folders.data.clone();
        let home = blocking(move || Home::claim(&folder)).await??;
        let id = home.id.clone();
        let (name, names) = (own_name(&config).await, Names::default());
        let (net, events) = Net::start(config.net_config(&id)).await.map_err(startup_error)?;
        net.subscribe(CLUSTER_TOPIC);
        let hub = Hub::new(HubConfig::from_env(&config.folders.data, config.offline));
        let downloads = Downloads::start(id.clone(), hub.clone(), &net, &names, config.downloads);
        let downloads = downloads.await.map_err(startup_error)?;

        let warnings = Arc::new(Warnings::default());
        if let Some(message) = &home.warning {
            warnings.add(Warning::new(WarningKind::Storage, message));
        }
        let tasks = Tasks::on_current_runtime();
        // From here on, a failure to start also undoes what has started.
        let stop_on_drop = tasks.stop.clone().drop_guard();
        let (is_offline, stop) = (hub.config().offline, tasks.stop.clone());
        let (cluster, runner_actions) =
            Cluster::new(id, name.clone(), names.clone(), &config, is_offline, net.clone(), stop);
        let stopped = close_when_stopped(
            tasks.clone(),
            cluster.clone(),
            net.clone(),
            downloads.clone(),
            home,
        );

        let store = Arc::new(Store::new(net.clone(), cluster.clone(), warnings.clone()));
        let catalog = Arc::new(Catalog {
            hub: hub.clone(),
            cluster: cluster.clone(),
            store: store.clone(),
            downloads: downloads.clone(),
            tasks: tasks.clone(),
            is_worker: config.worker,
        });
        let runners = Arc::new(Runners::default());
        let renewals = Arc::new(Renewals {
            cluster: cluster.clone(),
            net: net.clone(),
            runners: runners.clone(),
        });
        let instances = Arc::new(Instances {
            renewals: renewals.clone(),
            cluster: cluster.clone(),
            store: store.clone(),
            catalog: catalog.clone(),
            tasks: tasks.clone(),
        });
        let links = Links {
            cluster: cluster.clone(),
            store: store.clone(),
            enabled: config.disaggregation,
        };
        let model_settings = Settings::new(catalog.clone());
        let disk_cache = Arc::new(DiskCache {
            cluster: cluster.clone(),
            net: net.clone(),
            folder: config.folders.disk_cache(),
        });
        let logs = Arc::new(Logs {
            cluster: cluster.clone(),
            net: net.clone(),
            folder: config.folders.logs(),
        });
        let revisions = Revisions::start(
            cluster.clone(),
            store.clone(),
            net.clone(),
            hub.clone(),
            downloads.clone(),
            tasks.clone(),
        )?;
        let download_orders = Arc::new(DownloadOrders {
            cluster: cluster.clone(),
            net: net.clone(),
            catalog: catalog.clone(),
            downloads: downloads.clone(),
            instances: instances.clone(),
            revisions: revisions.clone(),
            tasks: tasks.clone(),
            enabled: config.downloads,
        });
        let trace_folder = TraceFolder::new(config.folders.cache.join("traces"));
        let traces = Arc::new(Traces {
            cluster: cluster.clone(),
            net: net.clone(),
            tasks: tasks.clone(),
            folder: config.tracing.then(|| trace_folder.clone()),
        });
        let relay = Arc::new(Relay {
            config: config.clone(),
            cluster: cluster.clone(),
            net: net.clone(),
            runners: runners.clone(),
            memory: Arc::default(),
        });
        let prefill = Arc::new(Prefill {
            cluster: cluster.clone(),
            net: net.clone(),
            runners: runners.clone(),
            enabled: config.disaggregation,
        });
        let generator = Arc::new(Generator::new(
            config.clone(),
            cluster.clone(),
            catalog.clone(),
            relay.clone(),
            renewals.clone(),
            revisions.clone(),
            tasks.clone(),
        ));
        let responses =
            Responses::start(&config, net.clone(), names, tasks.clone(), relay.memory.clone())
                .await?;
        let image_store = ImageStore::start(config.folders.cache.join("images"), &tasks);

        if config.worker {
            let sources = Sources {
                name,
                config: config.clone(),
                net: net.clone(),
                hub,
                catalog: catalog.clone(),
                downloads: downloads.clone(),
                runners: runners.clone(),
            };
            probes::start(&tasks, cluster.clone(), sources);
        }
        relay.serve(&tasks)?;
        renewals.serve(&tasks)?;
        traces.serve()?;
        disk_cache.serve(&tasks)?;
        logs.serve(&tasks)?;
        download_orders.serve(&tasks)?;
        let supervisor = Supervisor {
            config: config.clone(),
            cluster: cluster.clone(),
            catalog: catalog.clone(),
            downloads: downloads.clone(),
            revisions,
            traces,
            runners: runners.clone(),
            log: StderrLog::new(LogSource::Runners.path(&config.folders.logs())),
            prefill_asks: prefill.serve(&tasks)?,
        };
        supervisor.start(&tasks, runner_actions);
        let work = Work {
            cluster: cluster.clone(),
            runners: runners.clone(),
            generator: generator.clone(),
            downloads: downloads.clone(),
        };
        work.keep_awake(&config, &tasks);
        let feeds = Feeds {
            config: config.clone(),
            cluster: cluster.clone(),
            warnings: warnings.clone(),
            tasks: tasks.clone(),
        };
        feeds.start(&net, events, store, &downloads)?;

        Ok(Self(Arc::new(Parts {
            config,
            cluster,
            warnings,
            catalog,
            instances,
            links,
            model_settings,
            logs,
            disk_cache,
            download_orders,
            generator,
            runners,
            responses,
            image_store,
            traces: trace_folder,
            stop: tasks.stop,
            stopped,
            _stop_on_drop: stop_on_drop,
        })))
    }

    /// Ends replies and runners, leaves the cluster and frees the home folder and the ports.
    pub async fn shutdown(&self) {
        self.0.stop.cancel();
        self.0.stopped.cancelled().await;
    }

    pub fn id(&self) -> &NodeId {
        &self.0.cluster.id
    }

    pub fn config(&self) -> &NodeConfig {
        &self.0.config
    }

    pub fn catalog(&self) -> &Arc<Catalog> {
        &self.0.catalog
    }

    pub fn instances(&self) -> &Arc<Instances> {
        &self.0.instances
    }

    pub fn links(&self) -> &Links {
        &self.0.links
    }

    pub fn model_settings(&self) -> &Settings {
        &self.0.model_settings
    }

    pub fn logs(&self) -> &Logs {
        &self.0.logs
    }

    pub fn disk_cache(&self) -> &DiskCache {
        &self.0.disk_cache
    }

    pub fn downloads(&self) -> &Arc<DownloadOrders> {
        &self.0.download_orders
    }

    pub fn generator(&self) -> &Arc<Generator> {
        &self.0.generator
    }

    pub fn responses(&self) -> &Arc<Responses> {
        &self.0.responses
    }

    pub fn image_store(&self) -> &Arc<ImageStore> {
        &self.0.image_store
    }

    /// The traces on this node's disk, whether or not it records new ones.
    pub fn traces(&self) -> &TraceFolder {
        &self.0.traces
    }

    /// Starts to measure the energy that the cluster uses.
    pub fn power_meter(&self) -> PowerMeter {
        PowerMeter::start(self.0.cluster.clone())
    }

    pub fn cluster(&self) -> ClusterSummary {
        self.0.cluster.read(|machine| {
            let (members, names) = (machine.members(), machine.names());
            let mut warnings = self.0.warnings.with_those_of(&machine.replica().state, names);
            warnings.extend(below_min_nodes(machine.replica()));
            ClusterSummary {
                master: machine.master().clone(),
                names: members.iter().map(|node| (node.clone(), names.of(node))).collect(),
                nodes: members.into_iter().collect(),
                workers: machine.workers().into_iter().collect(),
                warnings: warnings.iter().map(|warning| warning.message.clone()).collect(),
                warning_details: warnings,
            }
        })
    }

    /// What has happened to the cluster since this node started, oldest first.
    pub fn history(&self) -> Vec<HistoryEntry> {
        self.0.cluster.read(|machine| machine.history().entries().cloned().collect())
    }

    /// The state, with every node's latest telemetry laid over it.
    pub fn state(&self) -> State {
        self.0.cluster.read(|machine| machine.observed_state())
    }

    /// For each instance whose rank 0 is on this node, as of its last heartbeat.
    pub fn scheduler_stats(&self) -> Vec<(Arc<Instance>, SchedulerStats)> {
        self.0.runners.scheduler_stats()
    }

    /// The body of `/state`.
    pub fn state_json(&self) -> String {
        exo_types::json::to_camel(&self.state()).expect("the state has only text keys")
    }

    /// The body of `/events`: the last [`exo_cluster::EVENT_TAIL`] since this node's snapshot.
    pub fn events_json(&self) -> String {
        let events: Vec<_> = self.0.cluster.read(|machine| machine.events().cloned().collect());
        serde_json::to_string(&events).expect("events have only text keys")
    }

    /// Grows whenever the state changes, telemetry aside.
    pub fn version(&self) -> u64 {
        self.0.cluster.version()
    }

    /// Waits until the version is past `since`, and returns it.
    pub async fn changed(&self, since: u64) -> Result<u64> {
        self.0.cluster.changed(since).await
    }
}

fn startup_error(error: exo_net::Error) -> NodeError {
    match error {
        exo_net::Error::Invalid(reason) => NodeError::Config(reason),
        other => NodeError::Startup(other.to_string()),
    }
}

/// Returns a token that is cancelled once the node has stopped and let go of its home.
fn close_when_stopped(
    tasks: Tasks,
    cluster: Arc<Cluster>,
    net: Net,
    downloads: Downloads,
    home: Home,
) -> CancellationToken {
    let stopped = CancellationToken::new();
    let announcement = stopped.clone().drop_guard();
    tokio::spawn(async move {
        tasks.stop.cancelled().await;
        cluster.say_farewell();
        // Leaving at once lets the others place this node's instances while its runners exit.
        tokio::join!(net.shutdown(), downloads.shutdown(), tasks.join());
        drop(home);
        drop(announcement);
    });
    stopped
}
