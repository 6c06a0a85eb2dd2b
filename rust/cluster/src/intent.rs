//! What users have asked for, as opposed to what runs.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use exo_types::{
    CommandId, InstanceId, InstanceLink, InstanceMeta, KeepAlive, LinkId, ModelCard, ModelId,
    NodeId, Sharding,
};
use serde::{Deserialize, Serialize};

/// Why an instance exists, and all that is needed to place it again.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Intent {
    /// The command that made it. Deletions name this rather than the instance id, which a
    /// client may use again.
    #[serde(rename = "serial")]
    pub command_id: CommandId,
    pub instance_id: InstanceId,
    pub card: Arc<ModelCard>,
    pub sharding: Sharding,
    pub instance_meta: InstanceMeta,
    pub min_nodes: usize,
    /// Nodes that the user chose, used again whenever all of them are present.
    pub nodes: Vec<NodeId>,
    /// Made for a request rather than by a user: never stored, and evicted when idle and in
    /// the way.
    pub on_demand: bool,
    /// How long one that is loaded on demand may be idle, until a request says otherwise.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub keep_alive: Option<KeepAlive>,
}

/// This node's copy of the replicated storage.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct StoredState {
    /// By the command that made each.
    pub intents: BTreeMap<CommandId, Arc<Intent>>,
    /// The commands whose instances have been deleted.
    pub deleted: BTreeSet<CommandId>,
    pub cards: BTreeMap<ModelId, Arc<ModelCard>>,
    pub links: BTreeMap<LinkId, InstanceLink>,
}
