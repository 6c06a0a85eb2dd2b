//! A small key-value store of which every node has a whole copy.

mod file;
mod replica;

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use tokio::sync::watch;

use self::replica::{Record, Replica, WriteStamp};
use crate::context::{Context, Incarnation, RUNTIME, unix_micros};
use crate::error::{Error, Result, check_size};
use crate::event::Warning;
use crate::names::{Pattern, check_key};
use crate::outbox::Outbox;
use crate::packet::{Packet, To};

/// Takes a digest, and answers with all the records if this node's is different.
pub(crate) const SYNC_SERVICE: &str = "@net/storage";
const MAX_VALUE_BYTES: usize = 4 << 20;
const MAX_BYTES: usize = 32 << 20;
/// Two halves of a split cluster may each have filled their copy.
const MAX_MERGED_BYTES: usize = 2 * MAX_BYTES;
const RECORDS_PACKET_BYTES: usize = 1 << 20;
/// No clock reads this much, and a later write must be able to count past any stamp.
const MAX_STAMP_MICROS: u64 = u64::MAX / 2;
const SAVE_RETRY_PERIOD: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum StoragePacket {
    Records(Vec<Record>),
    /// What the sender has; asks for anything newer.
    Index(BTreeMap<String, WriteStamp>),
}

/// The newest write to a key wins, deletions included. Writes go to all peers at once, and
/// copies that differ at a heartbeat are reconciled. Reads are local.
///
/// A value may take 4 MiB, and all of them 32 MiB.
#[derive(Clone)]
pub struct Storage(Arc<StorageInner>);

struct StorageInner {
    context: Arc<Context>,
    outbox: Arc<Outbox>,
    replica: Mutex<Replica>,
    /// The digest of what is on disk. Held throughout a write, before `replica`.
    saved: Mutex<u64>,
    changes: watch::Sender<()>,
}

impl Storage {
    pub(crate) fn open(context: Arc<Context>, outbox: Arc<Outbox>) -> Result<Self> {
        let mut replica = Replica::default();
        if let Some(path) = &context.config.storage_file {
            let loaded = file::load(path)?;
            replica = loaded.replica;
            if let Some(damage) = loaded.damage {
                context.warn_once(Warning::Storage(damage));
            }
        }
        let saved = Mutex::new(replica.digest());
        let replica = Mutex::new(replica);
        let changes = watch::Sender::new(());
        let storage = Self(Arc::new(StorageInner { context, outbox, replica, saved, changes }));
        storage.0.context.spawn(storage.clone().save_changes(storage.changes()));
        Ok(storage)
    }

    /// Returns once the value is on this node's disk. After an error nothing has changed.
    pub async fn put(&self, key: &str, value: String) -> Result<()> {
        check_size("the value", value.len(), MAX_VALUE_BYTES)?;
        self.write(key, Some(value)).await
    }

    /// As [`Storage::put`]. The deletion is recorded even if this node has never seen the key.
    pub async fn delete(&self, key: &str) -> Result<()> {
        self.write(key, None).await
    }

    pub fn get(&self, key: &str) -> Result<Option<String>> {
        check_key(key)?;
        Ok(self.0.replica.lock().get(key).map(str::to_owned))
    }

    /// The entries whose keys start with `prefix`, which is stripped from them.
    pub fn dump(&self, prefix: &str) -> BTreeMap<String, String> {
        self.select(|key| key.strip_prefix(prefix))
    }

    /// As [`Storage::dump`], for the keys that are known to have been deleted.
    pub fn deleted(&self, prefix: &str) -> BTreeSet<String> {
        let replica = self.0.replica.lock();
        let tombstones = replica.records().filter(|record| record.value.is_none());
        tombstones.filter_map(|record| Some(record.key.strip_prefix(prefix)?.to_owned())).collect()
    }

    pub fn matching(&self, pattern: &str) -> Result<BTreeMap<String, String>> {
        let pattern = Pattern::new(pattern)?;
        Ok(self.select(|key| pattern.matches(key).then_some(key)))
    }

    /// Marks every change, made here or by a peer.
    pub fn changes(&self) -> watch::Receiver<()> {
        self.0.changes.subscribe()
    }

    fn select(&self, name: impl Fn(&str) -> Option<&str>) -> BTreeMap<String, String> {
        let entry = |record: &Record| Some((name(&record.key)?.to_owned(), record.value.clone()?));
        self.0.replica.lock().records().filter_map(entry).collect()
    }

    async fn write(&self, key: &str, value: Option<String>) -> Result<()> {
        check_key(key)?;
        let inner = self.0.clone();
        let key = key.to_owned();
        RUNTIME.spawn_blocking(move || inner.write(key, value)).await.map_err(|_| Error::Closed)?
    }

    pub(crate) fn digest(&self) -> u64 {
        self.0.replica.lock().digest()
    }

    pub(crate) fn compare(&self, peer: Incarnation, digest: u64) {
        let replica = self.0.replica.lock();
        if replica.digest() != digest {
            self.0.send(To::One(peer), StoragePacket::Index(replica.index()));
        }
    }

    pub(crate) fn receive(&self, peer: Incarnation, packet: StoragePacket) {
        match packet {
            StoragePacket::Records(records) => self.0.merge(records),
            StoragePacket::Index(index) => {
                let records = self.0.replica.lock().newer_than(&index);
                self.0.send_records(peer, records);
            }
        }
    }

    pub(crate) fn sync_request(&self) -> Bytes {
        self.digest().to_be_bytes().to_vec().into()
    }

    pub(crate) fn sync_reply(&self, request: &Bytes) -> Bytes {
        if self.sync_request() == request {
            return Bytes::new();
        }
        let records: Vec<_> = self.0.replica.lock().records().cloned().collect();
        serde_json::to_vec(&records).expect("records are plain data").into()
    }

    pub(crate) fn take_sync_reply(&self, reply: &[u8]) {
        // An empty reply means that the copies are equal.
        if reply.is_empty() {
            return;
        }
        match serde_json::from_slice(reply) {
            Ok(records) => self.0.merge(records),
            Err(error) => tracing::debug!("ignoring records that cannot be decoded: {error}"),
        }
    }

    /// Writes what peers have changed since the last save, if anything.
    pub(crate) async fn save(&self) -> Result<()> {
        let inner = self.0.clone();
        RUNTIME.spawn_blocking(move || inner.save()).await.map_err(|_| Error::Closed)?
    }

    async fn save_changes(self, mut changes: watch::Receiver<()>) {
        while self.0.path().is_some() && changes.changed().await.is_ok() {
            while let Err(error) = self.save().await {
                self.0.context.warn_once(Warning::Storage(error.to_string()));
                tokio::time::sleep(SAVE_RETRY_PERIOD).await;
            }
        }
    }
}

impl StorageInner {
    fn path(&self) -> Option<&Path> {
        self.context.config.storage_file.as_deref()
    }

    fn send(&self, to: To, packet: StoragePacket) {
        self.outbox.send(to, Packet::Storage(packet));
    }

    fn write(&self, key: String, value: Option<String>) -> Result<()> {
        let mut saved = self.saved.lock();
        if self.context.stop.is_cancelled() {
            return Err(Error::Closed);
        }
        let now = WriteStamp { micros: unix_micros(), writer: self.context.me.incarnation.0 };
        let replica = self.replica.lock();
        let record = replica.next_record(key, value, now);
        if record.value.is_some() {
            check_size("the storage", replica.bytes_with(&record), MAX_BYTES)?;
        }
        let on_disk = self.path().map(|path| (path, replica.clone()));
        drop(replica);
        if let Some((path, mut next)) = on_disk {
            next.merge(record.clone());
            file::save(path, &next)?;
            *saved = next.digest();
        }
        let mut replica = self.replica.lock();
        replica.merge(record.clone());
        // Under the lock, so that no heartbeat announces the change before it is sent.
        self.send(To::Others, StoragePacket::Records(vec![record]));
        drop(replica);
        self.changes.send_replace(());
        Ok(())
    }

    fn save(&self) -> Result<()> {
        let mut saved = self.saved.lock();
        let Some(path) = self.path() else { return Ok(()) };
        if self.replica.lock().digest() == *saved {
            return Ok(());
        }
        let replica = self.replica.lock().clone();
        file::save(path, &replica)?;
        *saved = replica.digest();
        Ok(())
    }

    fn merge(&self, records: Vec<Record>) {
        let mut replica = self.replica.lock();
        let before = replica.digest();
        for record in records {
            if check_key(&record.key).is_ok()
                && record.stamp.micros <= MAX_STAMP_MICROS
                && replica.bytes_with(&record) <= MAX_MERGED_BYTES
            {
                replica.merge(record);
            }
        }
        if replica.digest() != before {
            self.changes.send_replace(());
        }
    }

    fn send_records(&self, peer: Incarnation, records: Vec<Record>) {
        let mut batch = Vec::new();
        let mut bytes = 0;
        let mut records = records.into_iter().peekable();
        while let Some(record) = records.next() {
            bytes += record.key.len() + record.value.as_ref().map_or(0, String::len);
            batch.push(record);
            if bytes >= RECORDS_PACKET_BYTES || records.peek().is_none() {
                self.send(To::One(peer), StoragePacket::Records(std::mem::take(&mut batch)));
                bytes = 0;
            }
        }
    }
}
