//! Intent in replicated storage: placed instances, custom cards and instance links.

use std::collections::BTreeMap;
use std::sync::Arc;

use exo_cluster::{Input, Intent, StoredState};
use exo_net::Net;
use exo_types::{CommandId, InstanceLink, LinkId, ModelCard, ModelId};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::cluster::{Cluster, wall_clock};
use crate::error::{NodeError, Result};
use crate::warnings::{Warning, WarningKind, Warnings};

const FORMAT: u32 = 1;
/// By the id of the command that placed each.
const INSTANCES: &str = "instances/";
/// Likewise, with the time. A key of its own, so that a deletion wins whatever the clocks say.
const DELETIONS: &str = "deleted_instances/";
/// By folder name. Null stands for a card that was deleted.
const CARDS: &str = "custom_model_cards/";
const LINKS: &str = "instance_links/";
/// Older deletions rest on the storage's own tombstones.
const MAX_DELETIONS: usize = 1024;

#[derive(Serialize, Deserialize)]
struct Record<T> {
    format: u32,
    value: T,
}

pub(crate) struct Store {
    net: Net,
    cluster: Arc<Cluster>,
    warnings: Arc<Warnings>,
    /// Keeps an older reading from reaching the machine after a newer one.
    reading: Mutex<()>,
}

impl Store {
    pub fn new(net: Net, cluster: Arc<Cluster>, warnings: Arc<Warnings>) -> Self {
        Self { net, cluster, warnings, reading: Mutex::new(()) }
    }

    /// Gives the machine what the storage holds now.
    pub fn reload(&self) {
        let _turn = self.reading.lock();
        let mut bad = Vec::new();
        let intents = self.read::<Arc<Intent>>(INSTANCES, &mut bad).into_values();
        let deleted = self.read::<i64>(DELETIONS, &mut bad).into_keys();
        let cards = self.read::<Option<Arc<ModelCard>>>(CARDS, &mut bad).into_values().flatten();
        let links = self.read::<InstanceLink>(LINKS, &mut bad).into_values();
        self.cluster.input(Input::Stored(StoredState {
            intents: intents.map(|intent| (intent.command_id.clone(), intent)).collect(),
            deleted: deleted.map(CommandId::from).collect(),
            cards: cards.map(|card| (card.model_id.clone(), card)).collect(),
            links: links.map(|link| (link.link_id.clone(), link)).collect(),
        }));
        if let Some(key) = bad.first() {
            let message = format!(
                "ignoring {} stored records, such as {key:.100}, that are damaged or from a newer \
                 exo",
                bad.len()
            );
            self.warnings.add(Warning::new(WarningKind::Storage, message));
        }
    }

    pub async fn put_intent(&self, intent: &Intent) -> Result<()> {
        self.put(format!("{INSTANCES}{}", intent.command_id), intent).await
    }

    pub async fn delete_intent(&self, command: &CommandId) -> Result<()> {
        // The oldest are dropped first, so a clock that is behind must not make this one look old.
        let newest = self.read::<i64>(DELETIONS, &mut Vec::new()).into_values().max().unwrap_or(0);
        let when = wall_clock().unix_micros().max(newest.saturating_add(1));
        self.put(format!("{DELETIONS}{command}"), when).await?;
        // The deletion stands; the rest only tidies up, and the next one tries again.
        if let Err(error) = self.tidy().await {
            tracing::warn!("cannot tidy the storage: {error}");
        }
        Ok(())
    }

    async fn tidy(&self) -> Result<()> {
        let deletions = self.read::<i64>(DELETIONS, &mut Vec::new());
        for command in self.net.storage().dump(INSTANCES).keys() {
            if deletions.contains_key(command) {
                self.net.storage().delete(&format!("{INSTANCES}{command}")).await?;
            }
        }
        let mut by_age: Vec<_> = deletions.into_iter().map(|(key, when)| (when, key)).collect();
        by_age.sort();
        for (_, command) in by_age.iter().rev().skip(MAX_DELETIONS) {
            self.net.storage().delete(&format!("{DELETIONS}{command}")).await?;
        }
        Ok(())
    }

    pub async fn put_card(&self, model: &ModelId, card: Option<&ModelCard>) -> Result<()> {
        self.put(format!("{CARDS}{}", model.folder_name()), card).await
    }

    pub fn is_card_deleted(&self, model: &ModelId) -> bool {
        let text = self.net.storage().get(&format!("{CARDS}{}", model.folder_name()));
        text.ok().flatten().and_then(|text| decode::<Option<ModelCard>>(&text)) == Some(None)
    }

    pub async fn put_link(&self, link: &InstanceLink) -> Result<()> {
        self.put(format!("{LINKS}{}", link.link_id), link).await
    }

    pub async fn delete_link(&self, id: &LinkId) -> Result<()> {
        Ok(self.net.storage().delete(&format!("{LINKS}{id}")).await?)
    }

    async fn put(&self, key: String, value: impl Serialize) -> Result<()> {
        let text = serde_json::to_string(&Record { format: FORMAT, value });
        let text = text.map_err(|error| NodeError::Invalid(error.to_string()))?;
        Ok(self.net.storage().put(&key, text).await?)
    }

    /// The keys of the records that cannot be read are added to `bad`.
    fn read<T: DeserializeOwned>(
        &self,
        prefix: &str,
        bad: &mut Vec<String>,
    ) -> BTreeMap<String, T> {
        let mut values = BTreeMap::new();
        for (key, text) in self.net.storage().dump(prefix) {
            match decode(&text) {
                Some(value) => {
                    values.insert(key, value);
                }
                None => bad.push(format!("{prefix}{key}")),
            }
        }
        values
    }
}

fn decode<T: DeserializeOwned>(text: &str) -> Option<T> {
    let record: Record<T> = serde_json::from_str(text).ok()?;
    (record.format == FORMAT).then_some(record.value)
}
