//! Gives the logs of this node to the others, and fetches theirs.

mod files;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use exo_net::Net;
use exo_types::NodeId;
use serde::Serialize;

pub use self::files::{LogExcerpt, LogQuery, LogSource, read_log};
use crate::cluster::Cluster;
use crate::error::{NodeError, Result};
use crate::peer::{decode, encode};
use crate::tasks::{Tasks, blocking};

const SERVICE: &str = "logs";
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

#[derive(Debug, Serialize)]
pub struct NodeLog {
    pub node: NodeId,
    pub name: String,
    #[serde(flatten)]
    pub excerpt: LogExcerpt,
}

pub struct Logs {
    pub(crate) cluster: Arc<Cluster>,
    pub(crate) net: Net,
    pub(crate) folder: PathBuf,
}

impl Logs {
    pub(crate) fn serve(self: &Arc<Self>, tasks: &Tasks) -> Result<()> {
        let logs = self.clone();
        tasks.spawn(self.net.listen(SERVICE)?.answer(move |_, message| {
            let logs = logs.clone();
            async move {
                encode(&match decode(&message) {
                    Ok(query) => logs.read_here(query).await,
                    Err(cause) => Err(NodeError::Unavailable(cause.to_string())),
                })
            }
        }));
        Ok(())
    }

    /// Of the node with that name or id, or else of this one.
    pub async fn read(&self, node: Option<&str>, query: LogQuery) -> Result<NodeLog> {
        query.validate()?;
        let node = match node {
            Some(node) => self.cluster.find_member(node)?,
            None => self.cluster.id.clone(),
        };
        let name = self.cluster.name(&node);
        if node == self.cluster.id {
            return Ok(NodeLog { node, name, excerpt: self.read_here(query).await? });
        }
        let ask = async {
            let answer = self.net.request(node.as_str(), SERVICE, encode(&query), ANSWER_LIMIT);
            decode::<Result<LogExcerpt>>(&answer.await?)
        };
        let cause = match ask.await {
            Ok(Ok(excerpt)) => return Ok(NodeLog { node, name, excerpt }),
            Ok(Err(error)) => error.to_string(),
            Err(cause) => cause.to_string(),
        };
        Err(NodeError::Unavailable(format!("cannot get the log of {name}: {cause}")))
    }

    async fn read_here(&self, query: LogQuery) -> Result<LogExcerpt> {
        let folder = self.folder.clone();
        blocking(move || read_log(&folder, &query)).await?
    }
}
