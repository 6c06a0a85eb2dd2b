//! Refuses tensors that the loaded parts leave unread. Such a tensor is arithmetic that the model
//! was trained with, and would run without.
//!
//! Only the parts that this rank has read from are examined. Other ranks' layers, towers, draft
//! heads, a tied head's copy and heads for other tasks lie outside those.

use std::collections::{BTreeSet, HashSet};

use exo_checkpoint::{Adaptation, Checkpoint, LayerTensor, ModelConfig, Role, is_spare};

use crate::error::{Error, Result};

#[derive(Default)]
pub(crate) struct ReadLog {
    names: HashSet<String>,
    /// The keys of the adapter's updates.
    updates: HashSet<String>,
    /// The prefixes that have been read from since the last check, with the layer if it is one.
    unchecked: BTreeSet<(String, Option<usize>)>,
}

impl ReadLog {
    pub(super) fn note(&mut self, name: String) {
        let part = match LayerTensor::of(&name) {
            Some(tensor) => Some((&name[..name.len() - tensor.rest.len()], Some(tensor.layer))),
            // Such as the embedding or the final norm. Any other name may lie directly in the model.
            None => name
                .strip_suffix("weight")
                .filter(|module| module.ends_with('.'))
                .map(|module| (module, None)),
        };
        self.unchecked.extend(part.map(|(prefix, layer)| (prefix.to_owned(), layer)));
        self.names.insert(name);
    }

    pub(crate) fn has(&self, name: &str) -> bool {
        self.names.contains(name)
    }

    pub(super) fn note_update(&mut self, key: String) {
        self.updates.insert(key);
    }

    /// Once a rank has loaded all its parts, which are those for which `is_loaded` holds.
    pub(crate) fn check_updates(
        &self,
        adaptation: &Adaptation,
        is_loaded: impl Fn(Role) -> bool,
    ) -> Result<()> {
        let is_unread = |key: &str| {
            is_loaded(Role::of(key))
                && !self.updates.contains(key)
                && !is_spare(&adaptation.config, &format!("{key}.weight"))
        };
        match adaptation.updates.iter().find(|(key, _)| is_unread(key)) {
            None => Ok(()),
            Some((_, update)) => Err(Error::Tensor {
                name: format!("{:.200}", update.down.tensor.name),
                fault: format!(
                    "would go unread: that part of a {} cannot be adapted",
                    adaptation.config.model_type
                ),
            }),
        }
    }

    /// Once `layer` has been loaded. That may have looked into another layer, which is skipped.
    pub(crate) fn check(
        &mut self,
        checkpoint: &Checkpoint,
        config: &ModelConfig,
        layer: usize,
    ) -> Result<()> {
        let parts = std::mem::take(&mut self.unchecked);
        let parts = parts.iter().filter(|(_, of)| of.is_none_or(|of| of == layer));
        let mut names = parts.flat_map(|(prefix, _)| checkpoint.names_under(prefix));
        match names.find(|name| !self.names.contains(*name) && !is_spare(config, name)) {
            None => Ok(()),
            Some(name) => Err(Error::Tensor {
                name: format!("{name:.200}"),
                fault: format!(
                    "would go unread: the {} that config.json describes has no use for it, so \
                     the answers would be wrong",
                    config.model_type
                ),
            }),
        }
    }
}
