//! The states that a model's layers declare while they load.

use std::rc::Rc;

use exo_checkpoint::{CacheCosts, Role};

use super::kv::Batcher;
use super::state::StateKey;
use super::transfer::{CacheCodec, CacheCodecs, LayerCodec};

#[derive(Default)]
pub(crate) struct CacheRegistry {
    /// Of all states so far.
    pub(crate) costs: CacheCosts,
    pub(crate) codecs: CacheCodecs,
    pub(crate) batcher: Rc<Batcher>,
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
        assert!(codecs.iter().all(|other| other.name != name), "{name} has two states");
        let index = Batcher::STATE_INDEX + 1 + codecs.len();
        let layer = if let Role::Layer(layer) = Role::of(name) { Some(layer) } else { None };
        let codec = Box::new(codec(StateKey::new(index)));
        codecs.push(LayerCodec { name: name.to_owned(), layer, codec });
        self.costs.add(costs);
        StateKey::new(index)
    }
}
