//! Which files a rank needs before it can load.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::path::Path;

use exo_checkpoint::diffusion::Listing;
use exo_checkpoint::{
    DRAFT_HEAD_FILE, DraftHeadTensors, ModelConfig, Role, WeightFiles, read_config,
};

/// How much of a model is wanted. The small files always are.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Need {
    All,
    /// A pipeline rank's share of a model that has `total` layers.
    Layers {
        layers: Range<usize>,
        total: usize,
    },
    /// A rank's share of an image model. Rank 0 `leads`, with the text encoders and the VAE.
    Blocks {
        blocks: Range<usize>,
        leads: bool,
    },
    /// What a pipeline's last rank adds to its share to draft tokens: the embedding, and any
    /// multi-token prediction head among the model's files.
    DraftHead,
    /// All of a repository that holds only a part of another's model, such as its vision tower.
    Part,
}

impl Need {
    /// The weight files that can be left for later, going by the index in `dir`. `expected` has
    /// at least those that are not there yet.
    pub(crate) fn unneeded_files(&self, dir: &Path, expected: &[String]) -> BTreeSet<String> {
        let index = || WeightFiles::in_folder(dir).unwrap_or_default().index;
        match self {
            Self::All | Self::Part => BTreeSet::new(),
            Self::Layers { layers, total } => unneeded_by_rank(dir, &index(), layers, *total),
            Self::Blocks { blocks, leads } => {
                let mut listing = Listing::of_names_in(dir);
                listing.files.extend(expected.iter().cloned());
                listing.unneeded_files(blocks, *leads)
            }
            Self::DraftHead => unneeded_by_draft_head(dir, &index()),
        }
    }
}

/// Tensor name to file name.
type Index = BTreeMap<String, String>;

fn unneeded_by_rank(
    dir: &Path,
    index: &Index,
    layers: &Range<usize>,
    total: usize,
) -> BTreeSet<String> {
    // Only an explicit `false` is trusted, since the default differs between architectures.
    let untied = index.keys().any(|tensor| Role::of(tensor) == Role::Head)
        && read_config(dir).is_ok_and(|config| config["tie_word_embeddings"] == false);
    let is_first = layers.start == 0;
    let is_last = layers.end >= total;
    let mut unneeded = files_without(index, |tensor| match Role::of(tensor) {
        Role::Layer(layer) => layers.contains(&layer),
        Role::Embedding => is_first || (is_last && !untied),
        Role::FinalNorm | Role::Head => is_last,
        Role::Vision | Role::OtherTower => is_first,
        Role::DraftHead => false,
        Role::Unknown => true,
    });
    unneeded.insert(DRAFT_HEAD_FILE.to_owned());
    unneeded
}

fn unneeded_by_draft_head(dir: &Path, index: &Index) -> BTreeSet<String> {
    let config = read_config(dir).ok().and_then(|config| ModelConfig::parse(&config).ok());
    let head = config.and_then(|it| DraftHeadTensors::find(&it, index.keys().map(String::as_str)));
    files_without(index, |tensor| {
        Role::of(tensor) == Role::Embedding || head.as_ref().is_some_and(|it| it.contains(tensor))
    })
}

fn files_without(index: &Index, is_needed: impl Fn(&str) -> bool) -> BTreeSet<String> {
    let own: BTreeSet<&String> =
        index.iter().filter(|(tensor, _)| is_needed(tensor)).map(|(_, file)| file).collect();
    index.values().filter(|file| !own.contains(file)).cloned().collect()
}
