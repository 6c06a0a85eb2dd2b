//! Keeps requests' traces as files that Perfetto opens, on every node that has tracing on.

mod chrome;
mod folder;
mod stats;

use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use exo_net::{Net, Traffic};
use exo_types::trace::Trace;
use exo_types::{Instance, NodeId};

use self::chrome::LabelledTrace;
pub use self::folder::TraceFolder;
pub(crate) use self::folder::name;
use crate::cluster::Cluster;
use crate::error::Result;
use crate::peer::{self, Interruption, decode, encode};
use crate::tasks::{Tasks, blocking};

const SERVICE: &str = "trace";
const SENDING_LIMIT: Duration = Duration::from_secs(60);

/// Shares the traces that this node's runners record, and keeps those that it is sent.
pub(crate) struct Traces {
    pub cluster: Arc<Cluster>,
    pub net: Net,
    pub tasks: Tasks,
    /// Unset unless tracing is on.
    pub folder: Option<TraceFolder>,
}

impl Traces {
    pub fn serve(self: &Arc<Self>) -> Result<()> {
        if self.folder.is_none() {
            return Ok(());
        }
        let traces = self.clone();
        self.tasks.spawn(self.net.listen(SERVICE)?.answer(move |_, message| {
            let traces = traces.clone();
            async move {
                traces.keep(message).await;
                Bytes::new()
            }
        }));
        Ok(())
    }

    /// Sends the trace to every member of the cluster, this node included.
    pub fn publish(self: &Arc<Self>, instance: &Instance, trace: Trace) {
        let (nodes, members) = self.cluster.read(|machine| {
            let ranks = instance.ranks().into_iter();
            let nodes = ranks.map(|rank| (rank.node.to_string(), machine.names().of(rank.node)));
            (nodes.collect(), machine.members())
        });
        let model = instance.model_id().to_string();
        let message = encode(&LabelledTrace { trace, model, nodes });
        for member in members {
            let traces = self.clone();
            let message = message.clone();
            self.tasks.spawn(async move {
                // A node that has tracing off refuses it.
                if let Err(cause) = peer::within(SENDING_LIMIT, traces.send(&member, message)).await
                {
                    tracing::debug!("node {member:.8} did not take a trace: {cause}");
                }
            });
        }
    }

    async fn send(&self, node: &NodeId, message: Bytes) -> Result<(), Interruption> {
        if *node == self.cluster.id {
            self.keep(message).await;
            return Ok(());
        }
        let mut stream = self.net.open(node.as_str(), SERVICE, Traffic::Bulk).await?;
        stream.sender.send(message).await?;
        // The other node would take our leaving for giving up.
        stream.receiver.recv().await?;
        Ok(())
    }

    async fn keep(&self, message: Bytes) {
        let Some(folder) = self.folder.clone() else { return };
        let write = move || match decode::<LabelledTrace>(&message) {
            Ok(labelled) => folder.keep(&labelled.trace.name, &encode(&chrome::write(&labelled))),
            Err(cause) => tracing::warn!("cannot keep a trace: {cause}"),
        };
        // It fails only if the node is stopping.
        let _ = blocking(write).await;
    }
}
