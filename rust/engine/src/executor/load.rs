//! What a rank is to load.

use std::panic::resume_unwind;
use std::path::Path;
use std::thread;

use exo_models::{Backend, Model, Shard};
use exo_types::runner::EngineSettings;

use crate::budget::NodeBudget;
use crate::error::Result;

pub(crate) struct LoadSpec<'a> {
    pub(crate) folder: &'a Path,
    pub(crate) backend: &'a Backend,
    pub(crate) shard: Shard,
    pub(crate) settings: &'a EngineSettings,
    pub(crate) draft_model: DraftModel<'a>,
    /// Unset for a model in the caller's own process.
    pub(crate) node_budget: Option<&'a NodeBudget>,
    /// Takes the layers that are loaded, and their total.
    pub(crate) on_progress: &'a dyn Fn(usize, usize),
}

#[derive(Clone, Copy)]
pub(crate) enum DraftModel<'a> {
    None,
    /// A node names one draft model for all that it runs, and it will not suit them all.
    IfItSuits(&'a Path),
    Required(&'a Path),
}

impl LoadSpec<'_> {
    /// As it is now. A node may have changed it during the load.
    pub(crate) fn budget(&self) -> Option<u64> {
        self.node_budget.and_then(NodeBudget::latest).or(self.settings.memory_budget)
    }

    pub(crate) fn model(&self) -> Result<Model> {
        let shard = Shard { kv_8bit: self.settings.kv_8bit, ..self.shard.clone() };
        let adapter = self.settings.adapter_dir.as_deref();
        Ok(Model::load_adapted(self.folder, adapter, self.backend, shard, self.on_progress)?)
    }

    /// Runs `load_tokenizer` on another thread meanwhile. If both fail, the error is the model's.
    pub(crate) fn model_and_tokenizer<T: Send>(
        &self,
        load_tokenizer: impl FnOnce(&Path) -> Result<T> + Send,
    ) -> Result<(Model, T)> {
        let folder = self.folder;
        thread::scope(|scope| {
            let loading = scope.spawn(move || load_tokenizer(folder));
            let model = self.model();
            let tokenizer = loading.join().unwrap_or_else(|panic| resume_unwind(panic));
            Ok((model?, tokenizer?))
        })
    }
}
