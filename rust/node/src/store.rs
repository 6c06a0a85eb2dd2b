//! Intent in replicated storage: placed instances, custom cards, instance links and settings.

use std::collections::BTreeMap;
use std::sync::Arc;

use exo_cluster::{Input, Intent, StoredState};
use exo_net::Net;
use exo_types::settings::{ModelSettings, SettingsTable, alias_key};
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
/// By folder name.
const REVISIONS: &str = "revisions/";
/// Under this, `models/` by folder name and `aliases/` by `alias_key`.
const SETTINGS: &str = "model_settings/";
const MAX_SETTINGS: usize = 1024;
/// A quarter of the storage, so that system prompts leave room for placements.
const MAX_SETTINGS_BYTES: usize = 8 << 20;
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
    /// Kept from the machine, whose state is public, since they hold system prompts.
    settings: Mutex<Arc<SettingsTable>>,
}

impl Store {
    pub fn new(net: Net, cluster: Arc<Cluster>, warnings: Arc<Warnings>) -> Self {
        Self { net, cluster, warnings, reading: Mutex::new(()), settings: Mutex::default() }
    }

    /// Gives the machine what the storage holds now.
    pub fn reload(&self) {
        let _turn = self.reading.lock();
        let mut bad = Vec::new();
        let intents = self.read::<Arc<Intent>>(INSTANCES, &mut bad).into_values();
        let deleted = self.read::<i64>(DELETIONS, &mut bad).into_keys();
        let cards = self.read::<Option<Arc<ModelCard>>>(CARDS, &mut bad).into_values().flatten();
        let links = self.read::<InstanceLink>(LINKS, &mut bad).into_values();
        let settings = self.read::<ModelSettings>(SETTINGS, &mut bad).into_values().collect();
        *self.settings.lock() = Arc::new(settings);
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

    pub fn revisions<T: DeserializeOwned>(&self) -> Vec<T> {
        self.read(REVISIONS, &mut Vec::new()).into_values().collect()
    }

    pub async fn put_revision(
        &self,
        model: &ModelId,
        choice: Option<impl Serialize>,
    ) -> Result<()> {
        let key = format!("{REVISIONS}{}", model.folder_name());
        match choice {
            Some(choice) => self.put(key, choice).await,
            None => Ok(self.net.storage().delete(&key).await?),
        }
    }

    pub async fn put_link(&self, link: &InstanceLink) -> Result<()> {
        self.put(format!("{LINKS}{}", link.link_id), link).await
    }

    pub async fn delete_link(&self, id: &LinkId) -> Result<()> {
        Ok(self.net.storage().delete(&format!("{LINKS}{id}")).await?)
    }

    pub fn settings(&self) -> Arc<SettingsTable> {
        self.settings.lock().clone()
    }

    pub async fn put_settings(&self, entry: &ModelSettings) -> Result<()> {
        let (key, text) = (settings_key(entry), encode(entry)?);
        check_room(&self.net.storage().dump(SETTINGS), &key, text.len())?;
        self.net.storage().put(&format!("{SETTINGS}{key}"), text).await?;
        self.reload();
        Ok(())
    }

    pub async fn delete_settings(&self, entry: &ModelSettings) -> Result<()> {
        self.net.storage().delete(&format!("{SETTINGS}{}", settings_key(entry))).await?;
        self.reload();
        Ok(())
    }

    async fn put(&self, key: String, value: impl Serialize) -> Result<()> {
        let text = encode(value)?;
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

fn settings_key(entry: &ModelSettings) -> String {
    if entry.is_alias() {
        format!("aliases/{}", alias_key(&entry.name))
    } else {
        format!("models/{}", entry.model.folder_name())
    }
}

/// Two halves of a cluster may each have used the room, so a record that does not grow always fits.
fn check_room(settings: &BTreeMap<String, String>, key: &str, bytes: usize) -> Result<()> {
    let before = settings.get(key).map_or(0, String::len);
    let total = settings.values().map(String::len).sum::<usize>() - before + bytes;
    let limit = if !settings.contains_key(key) && settings.len() >= MAX_SETTINGS {
        format!("{MAX_SETTINGS} entries")
    } else if bytes > before && total > MAX_SETTINGS_BYTES {
        format!("{} MiB", MAX_SETTINGS_BYTES >> 20)
    } else {
        return Ok(());
    };
    Err(NodeError::Invalid(format!("aliases and settings are limited to {limit}; delete some")))
}

fn encode(value: impl Serialize) -> Result<String> {
    let text = serde_json::to_string(&Record { format: FORMAT, value });
    text.map_err(|error| NodeError::Invalid(error.to_string()))
}

fn decode<T: DeserializeOwned>(text: &str) -> Option<T> {
    let record: Record<T> = serde_json::from_str(text).ok()?;
    (record.format == FORMAT).then_some(record.value)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn settings_at_a_limit_can_be_changed_but_not_added_to() {
        let filled = |count: usize, bytes: usize| -> BTreeMap<_, _> {
            (0..count).map(|index| (index.to_string(), "x".repeat(bytes))).collect()
        };
        let refusal = |outcome: Result<()>| outcome.unwrap_err().to_string();
        assert_eq!(check_room(&filled(MAX_SETTINGS - 1, 1), "new", 1), Ok(()));
        assert_eq!(check_room(&filled(MAX_SETTINGS, 1), "0", 9), Ok(()));
        assert!(refusal(check_room(&filled(MAX_SETTINGS, 1), "new", 1)).contains("1024 entries"));

        let half = MAX_SETTINGS_BYTES / 2;
        assert_eq!(check_room(&filled(1, half), "new", half), Ok(()));
        assert_eq!(check_room(&filled(3, half), "0", half), Ok(()));
        assert!(refusal(check_room(&filled(2, half), "0", half + 1)).contains("8 MiB"));
    }
}
