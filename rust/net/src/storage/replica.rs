//! One node's copy of the storage. Merging the same records in any order gives the same copy.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

/// Only the newest deletions are remembered. An older one can be undone by a node that was away
/// for all of them.
const MAX_TOMBSTONES: usize = if cfg!(test) { 3 } else { 50_000 };
const ENTRY_OVERHEAD_BYTES: usize = 64;

/// Orders the writes to one key; the writer breaks ties.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub(crate) struct WriteStamp {
    pub micros: u64,
    pub writer: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Record {
    pub key: String,
    pub stamp: WriteStamp,
    /// `None` marks a deletion.
    pub value: Option<String>,
}

impl Record {
    fn bytes(&self) -> usize {
        self.value.as_ref().map_or(0, |value| self.key.len() + value.len() + ENTRY_OVERHEAD_BYTES)
    }

    fn digest(&self) -> u64 {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.stamp.micros.to_le_bytes()).update(&self.stamp.writer.to_le_bytes());
        let mut digest = [0; 8];
        hasher.update(self.key.as_bytes()).finalize_xof().fill(&mut digest);
        u64::from_le_bytes(digest)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Replica {
    records: BTreeMap<String, Record>,
    tombstones: BTreeSet<(WriteStamp, String)>,
    bytes: usize,
    digest: u64,
}

impl Replica {
    /// Equal for equal copies.
    pub fn digest(&self) -> u64 {
        self.digest
    }

    pub fn get(&self, key: &str) -> Option<&str> {
        self.records.get(key)?.value.as_deref()
    }

    pub fn records(&self) -> impl Iterator<Item = &Record> {
        self.records.values()
    }

    /// The size of the live values if `record` were merged.
    pub fn bytes_with(&self, record: &Record) -> usize {
        self.bytes - self.records.get(&record.key).map_or(0, Record::bytes) + record.bytes()
    }

    /// A write that follows the one seen here, even if this node's clock is behind.
    pub fn next_record(&self, key: String, value: Option<String>, now: WriteStamp) -> Record {
        let earliest = self.records.get(&key).map_or(0, |old| old.stamp.micros.saturating_add(1));
        Record { key, value, stamp: WriteStamp { micros: now.micros.max(earliest), ..now } }
    }

    pub fn index(&self) -> BTreeMap<String, WriteStamp> {
        self.records().map(|record| (record.key.clone(), record.stamp)).collect()
    }

    pub fn newer_than(&self, index: &BTreeMap<String, WriteStamp>) -> Vec<Record> {
        let is_newer = |record: &&Record| index.get(&record.key) < Some(&record.stamp);
        self.records().filter(is_newer).cloned().collect()
    }

    pub fn merge(&mut self, record: Record) {
        if self.records.get(&record.key).is_some_and(|old| old.stamp >= record.stamp) {
            return;
        }
        self.remove(&record.key);
        if record.value.is_none() {
            self.tombstones.insert((record.stamp, record.key.clone()));
        }
        self.bytes += record.bytes();
        self.digest ^= record.digest();
        self.records.insert(record.key.clone(), record);
        if self.tombstones.len() > MAX_TOMBSTONES
            && let Some((_, oldest)) = self.tombstones.pop_first()
        {
            self.remove(&oldest);
        }
    }

    fn remove(&mut self, key: &str) {
        if let Some(old) = self.records.remove(key) {
            self.bytes -= old.bytes();
            self.digest ^= old.digest();
            self.tombstones.remove(&(old.stamp, old.key));
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn pull(replicas: &mut [Replica], into: usize, from: usize) {
        for record in replicas[from].newer_than(&replicas[into].index()) {
            replicas[into].merge(record);
        }
    }

    #[test]
    fn a_write_beats_the_one_it_saw_even_with_a_slow_clock() {
        let mut replica = Replica::default();
        for (micros, value) in [(1000, Some("early")), (5, None), (0, Some("late"))] {
            let now = WriteStamp { micros, writer: micros };
            replica.merge(replica.next_record("k".to_owned(), value.map(str::to_owned), now));
            assert_eq!(replica.get("k"), value);
        }
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(300))]

        #[test]
        fn replicas_converge(
            steps in prop::collection::vec(
                (0..3usize, 0..3usize, "[a-f]", prop::option::of("[xy]{0,3}"), 0..20u64),
                0..40,
            )
        ) {
            let mut replicas = vec![Replica::default(); 3];
            for (step, (node, other, key, value, micros)) in steps.into_iter().enumerate() {
                let now = WriteStamp { micros, writer: step as u64 };
                let record = replicas[node].next_record(key, value, now);
                replicas[node].merge(record);
                pull(&mut replicas, other, node);
            }
            for _ in 0..4 {
                for (into, from) in [(0, 1), (0, 2), (1, 0), (2, 0)] {
                    pull(&mut replicas, into, from);
                }
            }
            prop_assert!(replicas[0] == replicas[1] && replicas[0] == replicas[2]);
            let mut rebuilt = Replica::default();
            replicas[0].records().for_each(|record| rebuilt.merge(record.clone()));
            prop_assert_eq!(&rebuilt, &replicas[0]);
        }
    }
}
