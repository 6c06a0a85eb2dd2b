//! Events: the changes that the master orders and every node folds into its `State`.

use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::json::union;
use crate::{
    CommandId, Connection, Download, EventId, FailedLink, Instance, InstanceId, InstanceLink,
    LinkId, ModelCard, ModelId, NodeId, NodeInfo, RunnerId, RunnerStatus, Task, TaskId, TaskStatus,
    Timestamp, WaitingInstance,
};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexedEvent {
    /// One more than the `last_event_applied_idx` of the state that it applies to.
    pub idx: i64,
    pub event: Event,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(remote = "Self")]
pub struct Event {
    pub event_id: EventId,
    #[serde(skip_serializing)]
    pub kind: EventKind,
}
union!(struct Event);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum EventKind {
    TestEvent,
    TaskCreated {
        task_id: TaskId,
        task: Task,
    },
    TaskDeleted {
        task_id: TaskId,
    },
    TaskStatusUpdated {
        task_id: TaskId,
        task_status: TaskStatus,
    },
    TaskFailed {
        task_id: TaskId,
        error_type: String,
        error_message: String,
    },
    /// Also replaces an earlier placement of the same instance.
    InstanceCreated {
        instance: Arc<Instance>,
    },
    InstanceDeleted {
        instance_id: InstanceId,
        /// Our addition: it was loaded on demand, and its keep-alive has run out.
        #[serde(default, skip_serializing_if = "std::ops::Not::not")]
        was_idle: bool,
    },
    /// Our addition: the instance loses its placement, if it has one, but keeps its links.
    InstanceWaiting {
        instance_id: InstanceId,
        waiting: WaitingInstance,
    },
    RunnerStatusUpdated {
        runner_id: RunnerId,
        runner_status: RunnerStatus,
    },
    NodeDownloadProgress {
        download_progress: Arc<Download>,
    },
    /// Our addition: the node has nothing of the model any more.
    NodeDownloadRemoved {
        node_id: NodeId,
        model_id: ModelId,
    },
    NodeGatheredInfo {
        node_id: NodeId,
        #[serde(serialize_with = "Timestamp::serialize_spaced")]
        when: Timestamp,
        info: NodeInfo,
    },
    NodeTimedOut {
        node_id: NodeId,
    },
    TopologyEdgeCreated {
        conn: Connection,
    },
    TopologyEdgeDeleted {
        conn: Connection,
    },
    /// Our addition: replaces the list.
    FailedLinksChanged {
        links: Vec<FailedLink>,
    },
    CustomModelCardAdded {
        model_card: Arc<ModelCard>,
    },
    CustomModelCardDeleted {
        model_id: ModelId,
    },
    InstanceLinkCreated {
        link: InstanceLink,
    },
    InstanceLinkDeleted {
        link_id: LinkId,
    },
    // The rest occur in exo's logs and change nothing, so their payloads are kept as given.
    TaskAcknowledged {
        task_id: TaskId,
    },
    ChunkGenerated {
        command_id: CommandId,
        chunk: Value,
    },
    InputChunkReceived {
        command_id: CommandId,
        chunk: Value,
    },
    TracesCollected {
        task_id: TaskId,
        rank: usize,
        traces: Vec<Value>,
    },
    TracesMerged {
        task_id: TaskId,
        traces: Vec<Value>,
    },
}
