//! What a [`Machine`](crate::Machine) asks its driver to do.

use std::sync::Arc;

use exo_types::{CommandId, Instance, NodeId, RunnerId};

use crate::protocol::{Message, Outcome};

#[derive(Debug)]
pub enum Action {
    Send(NodeId, Message),
    /// To every other node.
    Broadcast(Message),
    /// Fetch this rank's files. Its `RunnerEvent`s follow. A successor's rank is never launched.
    Prepare {
        runner: RunnerId,
        instance: Arc<Instance>,
    },
    Launch(RunnerId),
    /// End the fetch or the process, by force if need be.
    Stop(RunnerId),
    /// A success is given only once this node's replica shows the instance.
    Answer(CommandId, Outcome),
}
