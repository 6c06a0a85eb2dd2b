//! Download commands, which go straight to the node that they concern.

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use exo_cluster::Machine;
use exo_cluster::timing::TICK;
use exo_types::{CommandId, Download, DownloadKind, ModelCard, ModelId, NodeId, Shard};
use serde::{Deserialize, Serialize};

use crate::driver::{Driver, encode, new_command_id};
use crate::error::{NodeError, Result};
use crate::node::Node;

const SERVICE: &str = "download-orders";
/// Deleting a large model can take this long.
const ANSWER_LIMIT: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
enum Order {
    Start(Shard),
    Cancel(ModelId),
    Delete(ModelId),
}

impl Node {
    pub async fn start_download(&self, node: &NodeId, shard: Shard) -> Result<CommandId> {
        self.order(node, Order::Start(shard)).await
    }

    /// Starts to download a whole model to this node. Its progress shows in the state.
    pub async fn pull(&self, model: &str) -> Result<ModelCard> {
        let card = self.driver.look_up(model).await?;
        self.start_download(self.id(), Shard::whole(Arc::new(card.clone()))).await?;
        Ok(card)
    }

    /// Stops a download and keeps what it has fetched.
    pub async fn cancel_download(&self, node: &NodeId, model_id: &str) -> Result<CommandId> {
        self.order(node, Order::Cancel(model_id.parse()?)).await
    }

    pub async fn delete_download(&self, node: &NodeId, model_id: &str) -> Result<CommandId> {
        self.order(node, Order::Delete(model_id.parse()?)).await
    }

    async fn order(&self, node: &NodeId, order: Order) -> Result<CommandId> {
        let driver = &self.driver;
        if node == self.id() {
            obey(driver, order).await?;
        } else if driver.read(|machine| machine.members().contains(node)) {
            let answer = driver.net.request(node.as_str(), SERVICE, encode(&order), ANSWER_LIMIT);
            serde_json::from_slice::<Result<()>>(&answer.await?).map_err(|error| {
                NodeError::Unavailable(format!("cannot read the answer of node {node}: {error}"))
            })??;
        } else {
            return Err(NodeError::NotFound(format!("node {node:.100} is not in the cluster")));
        }
        Ok(new_command_id())
    }
}

pub(crate) fn serve(driver: &Arc<Driver>) -> Result<()> {
    let (listener, owner) = (driver.net.listen(SERVICE)?, driver.clone());
    driver.spawn(listener.answer(move |_, order: Bytes| {
        let driver = owner.clone();
        async move {
            encode(&match serde_json::from_slice(&order) {
                Ok(order) => obey(&driver, order).await,
                Err(error) => Err(NodeError::Invalid(format!("not a download order: {error}"))),
            })
        }
    }));
    Ok(())
}

async fn obey(driver: &Driver, order: Order) -> Result<()> {
    match order {
        Order::Start(_) if !driver.config.downloads => {
            return Err(NodeError::Invalid(format!("node {} runs with --no-downloads", driver.id)));
        }
        Order::Start(shard) => {
            shard.model_card.validate().map_err(|error| NodeError::Invalid(error.to_string()))?;
            let model = shard.model_card.model_id.clone();
            driver.downloads.begin(shard);
            // Whoever asked looks at the state next, where an earlier failure may still stand.
            let has_failed = |it: &Arc<Download>| matches!(it.kind, DownloadKind::Failed { .. });
            let is_fresh = |machine: &Machine| {
                !machine.replica().state.download(&driver.id, &model).is_some_and(has_failed)
            };
            driver.wait_for(TICK, is_fresh).await;
        }
        Order::Cancel(model) => driver.downloads.cancel(&model),
        Order::Delete(model) => {
            let deleted = driver.downloads.delete(&model).await;
            deleted.map_err(|error| NodeError::Invalid(error.message))?;
        }
    }
    Ok(())
}
