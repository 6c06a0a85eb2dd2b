//! Intent in replicated storage: placed instances, custom cards and instance links.

use std::collections::BTreeMap;
use std::sync::Arc;

use exo_cluster::{Input, Intent, Stored};
use exo_net::Net;
use exo_types::{CommandId, InstanceLink, LinkId, ModelCard, ModelId};
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::driver::{Driver, wall_clock};
use crate::error::{NodeError, Result};

const FORMAT: u32 = 1;
/// By serial.
const INSTANCES: &str = "instances/";
/// By serial, with the time. A key of its own, so that a deletion wins whatever the clocks say.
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
    /// Keeps an older reading from reaching the machine after a newer one.
    reading: Mutex<()>,
}

impl Store {
    pub fn new(net: Net) -> Self {
        Self { net, reading: Mutex::new(()) }
    }

    pub async fn put_intent(&self, intent: &Intent) -> Result<()> {
        self.put(format!("{INSTANCES}{}", intent.serial), intent).await
    }

    pub async fn delete_intent(&self, serial: &CommandId) -> Result<()> {
        self.put(format!("{DELETIONS}{serial}"), wall_clock().unix_micros()).await?;
        // The deletion stands; the rest only tidies up, and the next one tries again.
        if let Err(error) = self.tidy().await {
            tracing::warn!("cannot tidy the storage: {error}");
        }
        Ok(())
    }

    async fn tidy(&self) -> Result<()> {
        let deletions = self.read::<i64>(DELETIONS, &mut Vec::new());
        for serial in self.net.storage().dump(INSTANCES).keys() {
            if deletions.contains_key(serial) {
                self.net.storage().delete(&format!("{INSTANCES}{serial}")).await?;
            }
        }
        let mut by_age: Vec<_> = deletions.into_iter().map(|(key, when)| (when, key)).collect();
        by_age.sort();
        for (_, serial) in by_age.iter().rev().skip(MAX_DELETIONS) {
            self.net.storage().delete(&format!("{DELETIONS}{serial}")).await?;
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

    fn read<T: DeserializeOwned>(
        &self,
        prefix: &str,
        bad: &mut Vec<String>,
    ) -> BTreeMap<String, T> {
        let mut values = BTreeMap::new();
        for (key, text) in self.net.storage().dump(prefix) {
            match decode(&text) {
                Some(value) => _ = values.insert(key, value),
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

/// Gives the machine what the storage holds now.
pub(crate) fn reload(driver: &Arc<Driver>) {
    let (store, mut bad) = (&driver.store, Vec::new());
    let _turn = store.reading.lock();
    let intents = store.read::<Arc<Intent>>(INSTANCES, &mut bad).into_values();
    let deleted = store.read::<i64>(DELETIONS, &mut bad).into_keys();
    let cards = store.read::<Option<Arc<ModelCard>>>(CARDS, &mut bad).into_values().flatten();
    let links = store.read::<InstanceLink>(LINKS, &mut bad).into_values();
    driver.input(Input::Stored(Stored {
        intents: intents.map(|intent| (intent.serial.clone(), intent)).collect(),
        deleted: deleted.map(CommandId::from).collect(),
        cards: cards.map(|card| (card.model_id.clone(), card)).collect(),
        links: links.map(|link| (link.link_id.clone(), link)).collect(),
    }));
    if let Some(key) = bad.first() {
        driver.warnings.add(format!(
            "ignoring {} stored records, such as {key:.100}, that are damaged or from a newer exo",
            bad.len()
        ));
    }
}
