//! Finds a model's files on every node, and deletes them.

use std::collections::BTreeSet;
use std::sync::Arc;

use exo_cluster::Machine;
use exo_cluster::timing::COMMAND_DEADLINE;
use exo_hub::{FolderId, LocalCopy};
use exo_types::{InstanceId, ModelId, NodeId};
use futures::future::join_all;
use serde::{Deserialize, Serialize};

use super::{ANSWER_LIMIT, DownloadOrders, Order};
use crate::error::{NodeError, Result};
use crate::tasks::blocking;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ModelCopy {
    pub node_id: NodeId,
    #[serde(flatten)]
    pub local: LocalCopy,
    pub downloading: bool,
    /// An earlier copy is the same folder, as another node sees it.
    pub shared: bool,
}

/// A copy as its node reports it.
pub(super) type Found = (ModelCopy, Option<FolderId>);

/// A model's files, and the instances that deleting them stops.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct ModelFiles {
    pub model_id: ModelId,
    pub copies: Vec<ModelCopy>,
    pub instances: Vec<InstanceId>,
}

impl DownloadOrders {
    /// On one node, or on all.
    pub async fn files(&self, name: &str, node: Option<&NodeId>) -> Result<ModelFiles> {
        // A short name may be of a model that only a peer has.
        self.members().await;
        self.files_of(self.identify(name).await?, node).await
    }

    /// Stops the model's instances and downloads, and deletes its files but for those that are
    /// read-only. Returns what there was. A short name could fit another model than was meant, so
    /// this takes none.
    pub async fn remove(
        self: &Arc<Self>,
        model_id: &str,
        node: Option<NodeId>,
    ) -> Result<ModelFiles> {
        let mut model: ModelId = model_id.parse()?;
        // A Mac finds the folder by an id in any case, which no instance has.
        if let Ok(known) = self.identify(model_id).await
            && known.as_str().eq_ignore_ascii_case(model_id)
        {
            model = known;
        }
        let files = self.files_of(model, node.as_ref()).await?;
        let orders = self.clone();
        self.tasks
            .run_detached(async move { orders.delete_all(&files).await.map(|()| files) })
            .await
    }

    async fn delete_all(&self, files: &ModelFiles) -> Result<()> {
        let model = &files.model_id;
        let writable = files.copies.iter().filter(|copy| !copy.local.read_only);
        let nodes: BTreeSet<&NodeId> = writable.map(|copy| &copy.node_id).collect();
        if nodes.is_empty() {
            let ModelCopy { node_id, local, .. } = &files.copies[0];
            let node = self.cluster.name(node_id);
            return Err(NodeError::Invalid(format!(
                "{model} is in {} on node {node}, which exo only reads; remove it there",
                local.path
            )));
        }
        // An instance that stayed would fetch the files again.
        for instance in &files.instances {
            unless_gone(self.instances.delete(instance.clone()).await)?;
        }
        // Nodes may share a folder, so all stop writing before any deletes.
        let cancels = nodes.iter().map(|node| self.send(node, Order::Cancel(model.clone())));
        join_all(cancels.collect::<Vec<_>>()).await;
        let deletions = nodes.iter().map(|node| self.delete_on(node, model));
        join_all(deletions.collect::<Vec<_>>()).await.into_iter().collect::<Result<()>>()?;
        self.forget_if_deleted(model).await?;

        // The deletion is done either way; waiting only lets the caller see it in the lists.
        let keeps = |node| files.copies.iter().any(|it| it.node_id == node && it.local.read_only);
        let is_gone = |machine: &Machine| {
            let shows = |node| machine.replica().state.download(node, model);
            let is_shown = |node| shows(node).is_some_and(|download| download.is_complete());
            nodes.iter().all(|&node| keeps(node.clone()) || !is_shown(node))
        };
        self.cluster.wait_for(COMMAND_DEADLINE, is_gone).await;
        Ok(())
    }

    async fn delete_on(&self, node: &NodeId, model: &ModelId) -> Result<()> {
        let name = self.cluster.name(node);
        unless_gone(self.send(node, Order::Delete(model.clone())).await)
            .map_err(|error| error.prefixed(&format!("node {name} has not deleted {model}")))
    }

    /// Never with no copy.
    async fn files_of(&self, model: ModelId, node: Option<&NodeId>) -> Result<ModelFiles> {
        let members = self.members().await;
        // An instance that is waiting has no rank yet, but would get one on the only node.
        let host = node.filter(|_| members.len() > 1);
        let nodes = node.map_or(members, |node| BTreeSet::from([node.clone()]));
        let copies = self.copies_on(&nodes, &model).await?;
        if copies.is_empty() {
            return Err(not_downloaded(&model, node.map(|node| self.cluster.name(node))));
        }
        Ok(ModelFiles { instances: self.instances_using(&model, host), model_id: model, copies })
    }

    /// A model that is not known here, or too broken for a card, has an id all the same.
    pub(super) async fn identify(&self, name: &str) -> Result<ModelId> {
        match (self.catalog.resolve(name).await, ModelId::new(name)) {
            (Ok(card), _) => Ok(card.model_id.clone()),
            (Err(_), Ok(model)) if name.contains('/') => Ok(model),
            (Err(error), _) => Err(error),
        }
    }

    /// The model's own and its adapters', with a rank on `node` if that is given.
    pub(super) fn instances_using(
        &self,
        model: &ModelId,
        node: Option<&NodeId>,
    ) -> Vec<InstanceId> {
        self.cluster.read(|machine| {
            let replica = machine.replica();
            let is_there = |id: &InstanceId| {
                let instance = replica.state.instances.get(id);
                node.is_none_or(|node| instance.is_some_and(|it| it.rank_on(node).is_some()))
            };
            let users = replica.intents.iter().filter(|(id, intent)| {
                [&intent.card.model_id, intent.card.weights_id()].contains(&model) && is_there(id)
            });
            users.map(|(id, _)| id.clone()).collect()
        })
    }

    /// A node that has just started first has time to find its peers.
    pub(super) async fn members(&self) -> BTreeSet<NodeId> {
        self.cluster.settle().await;
        self.cluster.read(Machine::members)
    }

    /// The state will not do: it has one folder a node, and none of a node that is no worker.
    pub(super) async fn copies_on(
        &self,
        nodes: &BTreeSet<NodeId>,
        model: &ModelId,
    ) -> Result<Vec<ModelCopy>> {
        let ask = |node| self.ask::<Vec<Found>>(node, Order::List(model.clone()), ANSWER_LIMIT);
        let answers = join_all(nodes.iter().map(ask).collect::<Vec<_>>()).await;
        let mut seen = BTreeSet::new();
        let mark = |(copy, folder): Found| {
            // Only what is deleted is counted.
            let is_freed = !copy.local.read_only && !copy.local.linked;
            ModelCopy { shared: is_freed && folder.is_some_and(|it| !seen.insert(it)), ..copy }
        };
        Ok(answers
            .into_iter()
            .collect::<Result<Vec<_>>>()?
            .into_iter()
            .flatten()
            .map(mark)
            .collect())
    }

    pub(super) async fn copies_here(&self, model: &ModelId) -> Result<Vec<Found>> {
        let (hub, id) = (self.catalog.hub.clone(), model.clone());
        let find = move || {
            hub.folders().copies(&id).into_iter().map(|it| (it.folder_id(), it)).collect::<Vec<_>>()
        };
        let mut copies = blocking(find).await?;
        let downloading = self.downloads.is_running(model);
        // A download may run or fail before it has a folder.
        if copies.is_empty() && (downloading || self.downloads.has_failed(model)) {
            let dir = self.catalog.hub.folders().default_root().join(model.folder_name());
            copies.push((
                None,
                LocalCopy { path: dir.to_string_lossy().into(), ..Default::default() },
            ));
        }
        let describe = |(folder, local): (_, LocalCopy)| {
            let (node_id, downloading) = (self.cluster.id.clone(), downloading && !local.read_only);
            (ModelCopy { node_id, local, downloading, shared: false }, folder)
        };
        Ok(copies.into_iter().map(describe).collect())
    }
}

pub(super) fn not_downloaded(model: &ModelId, node_name: Option<String>) -> NodeError {
    let place = node_name.map_or("any node".to_owned(), |name| format!("node {name}"));
    let hint = if model.as_str().contains('/') { "" } else { "; give an id in full" };
    NodeError::NotFound(format!("{model} is not downloaded on {place}{hint}"))
}

/// Someone else may have been first.
fn unless_gone<T>(result: Result<T>) -> Result<()> {
    match result {
        Ok(_) | Err(NodeError::NotFound(_)) => Ok(()),
        Err(error) => Err(error),
    }
}
