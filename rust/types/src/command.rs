//! Commands: what a node asks of the master, or of another node's downloader.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::union;
use crate::{
    CommandId, Instance, InstanceId, InstanceLink, InstanceMeta, LinkId, ModelCard, ModelId,
    NodeId, Shard, Sharding, TaskParams,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Command {
    pub command_id: CommandId,
    #[serde(skip_serializing)]
    pub kind: CommandKind,
}
union!(struct Command);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum CommandKind {
    TestCommand,
    TextGeneration { task_params: TaskParams },
    ImageGeneration { task_params: TaskParams },
    ImageEdits { task_params: TaskParams },
    PlaceInstance(PlaceInstance),
    CreateInstance { instance: Arc<Instance> },
    DeleteInstance { instance_id: InstanceId },
    TaskCancelled { cancelled_command_id: CommandId },
    TaskFinished { finished_command_id: CommandId },
    SendInputChunk { chunk: Value },
    AddCustomModelCard { model_card: Arc<ModelCard> },
    DeleteCustomModelCard { model_id: ModelId },
    SetInstanceLink(InstanceLink),
    DeleteInstanceLink { link_id: LinkId },
    RequestEventLog { since_idx: i64 },
    StartDownload { target_node_id: NodeId, shard_metadata: Shard },
    CancelDownload { target_node_id: NodeId, model_id: ModelId },
    DeleteDownload { target_node_id: NodeId, model_id: ModelId },
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlaceInstance {
    pub model_card: Arc<ModelCard>,
    #[serde(default)]
    pub sharding: Sharding,
    #[serde(default)]
    pub instance_meta: InstanceMeta,
    #[serde(default = "one_node")]
    pub min_nodes: usize,
}

fn one_node() -> usize {
    1
}

impl PlaceInstance {
    /// A pipeline over the ring, on as few as one node.
    pub fn new(model_card: Arc<ModelCard>) -> Self {
        let (sharding, instance_meta) = Default::default();
        Self { model_card, sharding, instance_meta, min_nodes: one_node() }
    }
}
