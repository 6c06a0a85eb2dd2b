//! Download commands, which go straight to the node that they concern.

mod removal;
mod upgrade;

use std::sync::Arc;
use std::time::{Duration, Instant};

use bytes::Bytes;
use exo_cluster::timing::TICK;
use exo_cluster::{Input, Machine};
use exo_hub::Revision;
use exo_net::Net;
use exo_types::{CommandId, Download, DownloadKind, ModelCard, ModelId, NodeId, Shard};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub use self::removal::{ModelCopy, ModelFiles};
pub use self::upgrade::{Upgraded, UpgradedNode};
use crate::catalog::Catalog;
use crate::cluster::{Cluster, new_command_id};
use crate::downloads::{Downloads, PullStatus};
use crate::error::{NodeError, Result};
use crate::instances::Instances;
use crate::peer::encode;
use crate::revisions::Revisions;
use crate::tasks::Tasks;

const SERVICE: &str = "download-orders";
/// Deleting a large model can take this long.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);
const PROGRESS_PERIOD: Duration = Duration::from_millis(200);
/// A download that is neither running nor done after this long has been cancelled.
const IDLE_LIMIT: Duration = Duration::from_secs(10);

#[derive(Serialize, Deserialize)]
enum Order {
    Start(Shard),
    Cancel(ModelId),
    Delete(ModelId),
    List(ModelId),
    Stage(ModelId, Revision),
    /// Of `Stage`.
    Progress(ModelId),
    /// To this commit.
    Switch(ModelId, String),
}

/// How a download to this node stands. Sizes are bytes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum PullProgress {
    Downloading { downloaded: u64, total: u64 },
    Completed,
    Failed { message: String },
    Cancelled,
}

pub struct DownloadOrders {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) net: Net,
    pub(crate) catalog: Arc<Catalog>,
    pub(crate) downloads: Downloads,
    pub(crate) instances: Arc<Instances>,
    pub(crate) revisions: Arc<Revisions>,
    pub(crate) tasks: Tasks,
    /// Whether this node may download.
    pub(crate) enabled: bool,
}

impl DownloadOrders {
    pub async fn start(&self, node: &NodeId, shard: Shard) -> Result<CommandId> {
        self.send(node, Order::Start(shard)).await
    }

    /// Stops a download and keeps what it has fetched.
    pub async fn cancel(&self, node: &NodeId, model_id: &str) -> Result<CommandId> {
        self.send(node, Order::Cancel(model_id.parse()?)).await
    }

    pub async fn delete(&self, node: &NodeId, model_id: &str) -> Result<CommandId> {
        let model: ModelId = model_id.parse()?;
        let command = self.send(node, Order::Delete(model.clone())).await?;
        self.forget_if_deleted(&model).await?;
        Ok(command)
    }

    /// Starts to download a whole model to this node, or to repair its copy.
    pub async fn pull(&self, model: &str) -> Result<ModelCard> {
        let settings = self.catalog.store.settings();
        let model = settings.unalias(model);
        let card = self.catalog.hub.card_to_pull(model, &self.catalog.known_cards()).await?;
        self.start(&self.cluster.id, Shard::whole(Arc::new(card.clone()))).await?;
        Ok(card)
    }

    /// Waits for the next report on a model that is being pulled. Calls in a loop give five a
    /// second. It reads the state, so a model that it calls complete can be listed and loaded.
    pub async fn pull_progress(&self, model_id: &str) -> Result<PullProgress> {
        let model: ModelId = model_id.parse()?;
        let began = Instant::now();
        while began.elapsed() <= IDLE_LIMIT {
            // Sleeping first lets the failure of an earlier attempt leave the state.
            tokio::time::sleep(PROGRESS_PERIOD).await;
            let state = self.cluster.read(Machine::observed_state);
            match state.download(&self.cluster.id, &model).map(|download| &download.kind) {
                Some(DownloadKind::Ongoing { download_progress }) => {
                    return Ok(PullProgress::Downloading {
                        downloaded: download_progress.downloaded.in_bytes,
                        total: download_progress.total.in_bytes,
                    });
                }
                Some(DownloadKind::Completed { total, .. }) => {
                    return Ok(match self.downloads.pull_status(&model) {
                        PullStatus::Running { done_bytes } => PullProgress::Downloading {
                            downloaded: done_bytes.min(total.in_bytes),
                            total: total.in_bytes,
                        },
                        PullStatus::Failed(message) => PullProgress::Failed { message },
                        PullStatus::Done => PullProgress::Completed,
                    });
                }
                Some(DownloadKind::Failed { error_message }) => {
                    return Ok(PullProgress::Failed { message: error_message.clone() });
                }
                Some(DownloadKind::Pending { .. }) | None => {}
            }
        }
        Ok(PullProgress::Cancelled)
    }

    pub(crate) fn serve(self: &Arc<Self>, tasks: &Tasks) -> Result<()> {
        let orders = self.clone();
        tasks.spawn(self.net.listen(SERVICE)?.answer(move |_, message: Bytes| {
            let orders = orders.clone();
            async move {
                let outcome = match serde_json::from_slice(&message) {
                    Ok(order) => orders.obey(order).await,
                    Err(error) => Err(NodeError::Invalid(format!("not a download order: {error}"))),
                };
                encode(&outcome)
            }
        }));
        Ok(())
    }

    async fn send(&self, node: &NodeId, order: Order) -> Result<CommandId> {
        self.ask::<()>(node, order, ANSWER_LIMIT).await?;
        Ok(new_command_id())
    }

    async fn ask<T: DeserializeOwned>(
        &self,
        node: &NodeId,
        order: Order,
        limit: Duration,
    ) -> Result<T> {
        let unreadable = |error: serde_json::Error| {
            let node = self.cluster.name(node);
            NodeError::Unavailable(format!("cannot read the answer of node {node}: {error}"))
        };
        let outcome = if *node == self.cluster.id {
            self.obey(order).await
        } else if self.cluster.read(|machine| machine.members().contains(node)) {
            let answer = self.net.request(node.as_str(), SERVICE, encode(&order), limit);
            serde_json::from_slice(&answer.await?).map_err(unreadable)?
        } else {
            Err(NodeError::NotFound(format!("node {node:.100} is not in the cluster")))
        };
        serde_json::from_value(outcome?).map_err(unreadable)
    }

    async fn obey(&self, order: Order) -> Result<Value> {
        let node = &self.cluster.id;
        match order {
            Order::Start(_) if !self.enabled => {
                let node = self.cluster.name(node);
                return Err(NodeError::Invalid(format!("node {node} runs with --no-downloads")));
            }
            Order::Start(shard) => {
                let card = &shard.model_card;
                card.validate().map_err(|error| NodeError::Invalid(error.to_string()))?;
                let model = card.model_id.clone();
                // The pause has failed the launches that were waiting, and they can wait again.
                if self.downloads.is_paused(&model) {
                    self.cluster.input(Input::FilesArrived(model.clone()));
                }
                // A repair can be over before the model's status has changed.
                let (cluster, id) = (self.cluster.clone(), model.clone());
                self.downloads.begin(shard, move || cluster.input(Input::FilesArrived(id)));
                // Whoever asked looks at the state next, where an earlier failure may still stand.
                let has_failed =
                    |download: &Arc<Download>| matches!(download.kind, DownloadKind::Failed { .. });
                let is_fresh = |machine: &Machine| {
                    !machine.replica().state.download(node, &model).is_some_and(has_failed)
                };
                self.cluster.wait_for(TICK, is_fresh).await;
            }
            Order::Cancel(model) => self.downloads.cancel(&model),
            Order::List(model) => return Ok(json!(self.copies_here(&model).await?)),
            Order::Stage(model, revision) => {
                return Ok(json!(self.revisions.stage(&model, &revision).await?));
            }
            Order::Progress(model) => {
                let progress = self.catalog.hub.upgrade_progress(&model).unwrap_or_default();
                return Ok(json!((progress.downloaded.in_bytes, progress.total.in_bytes)));
            }
            Order::Switch(model, commit) => self.switch_here(&model, &commit).await?,
            Order::Delete(model) => {
                self.revisions.abandon(&model).await;
                if self.copies_here(&model).await?.is_empty() {
                    return Err(removal::not_downloaded(&model, Some(self.cluster.name(node))));
                }
                let deleted = self.downloads.delete(&model).await;
                deleted.map_err(|error| NodeError::Invalid(error.message))?;
            }
        }
        Ok(Value::Null)
    }
}
