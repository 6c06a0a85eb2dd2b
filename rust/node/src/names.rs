//! This node's name, and every node's for the parts that have no other use for the cluster.

use std::sync::Arc;

use exo_types::{MAX_NODE_NAME_CHARS, NodeNames};
use parking_lot::Mutex;
use sysinfo::System;

use crate::config::NodeConfig;
use crate::probes;

/// What the user chose, or else what the machine is called.
pub(crate) async fn own_name(config: &NodeConfig) -> String {
    let name = match &config.node_name {
        Some(name) => Some(name.clone()),
        None => probes::computer_name().await.or_else(System::host_name),
    };
    let name = name.unwrap_or_else(|| "Unknown".into());
    name.trim().chars().take(MAX_NODE_NAME_CHARS).collect()
}

pub(crate) fn is_usable(name: &str) -> bool {
    let length = name.trim().chars().count();
    (1..=MAX_NODE_NAME_CHARS).contains(&length) && !name.contains(char::is_control)
}

/// A copy of the machine's names, which the cluster keeps current. Clones share it.
#[derive(Clone, Default)]
pub(crate) struct Names(Arc<Mutex<NodeNames>>);

impl Names {
    pub fn of(&self, node: &str) -> String {
        self.0.lock().of(&node.into())
    }

    pub fn set(&self, names: &NodeNames) {
        let mut copy = self.0.lock();
        if *copy != *names {
            copy.clone_from(names);
        }
    }
}
