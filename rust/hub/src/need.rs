//! Which files a rank needs before it can load.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use exo_checkpoint::{Role, WeightFiles, read_config};

/// How much of a model is wanted. The small files always are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Need {
    All,
    /// A pipeline rank's share of a model that has `total` layers.
    Layers {
        layers: Range<usize>,
        total: usize,
    },
    /// All of a repository that holds only the vision tower of another.
    Tower,
}

impl Need {
    /// The weight files that can be left for later, going by the index in `dir`. Without an index
    /// there are none.
    pub(crate) fn unneeded_files(&self, dir: &Path) -> BTreeSet<String> {
        let Self::Layers { layers, total } = self else { return BTreeSet::new() };
        let index = WeightFiles::in_folder(dir).unwrap_or_default().index;
        // Only an explicit `false` is trusted, since the default differs between architectures.
        let untied = index.keys().any(|tensor| Role::of(tensor) == Role::Head)
            && read_config(dir).is_ok_and(|config| config["tie_word_embeddings"] == false);
        let is_first = layers.start == 0;
        let is_last = layers.end >= *total;
        let needed = |tensor: &str| match Role::of(tensor) {
            Role::Layer(layer) => layers.contains(&layer),
            Role::Embedding => is_first || (is_last && !untied),
            Role::FinalNorm | Role::Head => is_last,
            Role::Vision | Role::OtherTower => is_first,
            Role::Unknown => true,
        };
        let own: BTreeSet<&String> =
            index.iter().filter(|(tensor, _)| needed(tensor)).map(|(_, file)| file).collect();
        index.values().filter(|file| !own.contains(file)).cloned().collect()
    }
}
