//! The states that a model's layers declare while they load.

use exo_checkpoint::CacheCosts;

use super::state::StateKey;
use super::transfer::{CacheCodec, CacheCodecs};

#[derive(Default)]
pub(crate) struct CacheRegistry {
    /// Of all states so far.
    pub(crate) costs: CacheCosts,
    pub(crate) codecs: CacheCodecs,
}

impl CacheRegistry {
    /// `name` is what the state's records are called in a transfer.
    pub(crate) fn declare<T, C: CacheCodec + 'static>(
        &mut self,
        name: &str,
        costs: &CacheCosts,
        codec: impl FnOnce(StateKey<T>) -> C,
    ) -> StateKey<T> {
        let CacheCodecs(codecs) = &mut self.codecs;
        assert!(codecs.iter().all(|(other, _)| other != name), "{name} has two states");
        let index = codecs.len();
        codecs.push((name.to_owned(), Box::new(codec(StateKey::new(index)))));
        self.costs.add(costs);
        StateKey::new(index)
    }
}
