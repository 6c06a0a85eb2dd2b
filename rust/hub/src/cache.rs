use std::collections::VecDeque;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

const MAX_ENTRIES: usize = 16;
/// Long enough for a preview, the placement that follows it and the start of its download.
const LIFETIME: Duration = Duration::from_secs(120);

/// The last few answers to a slow question.
pub(crate) struct Recent<K, V>(Mutex<VecDeque<(K, V, Instant)>>);

impl<K: PartialEq, V: Clone> Recent<K, V> {
    pub fn new() -> Self {
        Self(Mutex::default())
    }

    pub fn get(&self, wanted: &K) -> Option<V> {
        let mut entries = self.0.lock();
        entries.retain(|(_, _, added)| added.elapsed() < LIFETIME);
        entries.iter().find(|(key, ..)| key == wanted).map(|(_, value, _)| value.clone())
    }

    pub fn insert(&self, key: K, value: V) {
        let mut entries = self.0.lock();
        entries.push_front((key, value, Instant::now()));
        entries.truncate(MAX_ENTRIES);
    }

    pub fn remove(&self, unwanted: &K) {
        self.0.lock().retain(|(key, ..)| key != unwanted);
    }
}
