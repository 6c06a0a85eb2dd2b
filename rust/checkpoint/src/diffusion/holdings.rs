//! What a folder lacks, and what a rank can do without. Only names and indexes tell, so that a
//! download can ask before any weights are there.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::Path;

use super::component::{Component, Layout};
use super::files::{Listing, TOKENIZERS, files_in};
use super::pipeline::architecture_of;
use crate::keys::Result;
use crate::text_file::read_required;

impl Listing {
    /// Without headers, and without the texts that cannot be read.
    pub fn of_names_in(dir: &Path) -> Self {
        let mut listing = Self::new("", files_in(dir));
        for file in listing.config_files() {
            if let Ok(text) = read_required(&dir.join(&file)) {
                listing.texts.insert(file, text.into_bytes());
            }
        }
        listing
    }

    pub(super) fn has_tokenizer(&self, folder: &str) -> bool {
        let has = |name: &str| self.files.contains(&format!("{folder}/{name}"));
        has("tokenizer.json") || (has("vocab.json") && has("merges.txt"))
    }

    /// The weights and tokenizers that are not among the files. Where nothing says what a
    /// component's weights are called, one name stands for them.
    pub fn missing_files(&self) -> Vec<String> {
        let has_two_encoders = [Component::TextEncoder2.folder(), TOKENIZERS[1]]
            .iter()
            .any(|folder| self.names_in(folder).next().is_some());
        let mut missing = Vec::new();
        for component in Component::ALL {
            if component == Component::TextEncoder2 && !has_two_encoders {
                continue;
            }
            let mut names = self.weights(component).map(|(_, it)| it.files).unwrap_or_default();
            if names.is_empty() {
                names.insert("model.safetensors".to_owned());
            }
            let paths = names.iter().map(|name| format!("{}/{name}", component.folder()));
            missing.extend(paths.filter(|path| !self.files.contains(path)));
        }
        let tokenizers = TOKENIZERS.iter().take(1 + usize::from(has_two_encoders));
        let absent = tokenizers.filter(|folder| !self.has_tokenizer(folder));
        missing.extend(absent.map(|folder| format!("{folder}/tokenizer.json")));
        missing
    }

    /// The weight files that a rank with these blocks does not read. Only rank 0 `leads`.
    pub fn unneeded_files(&self, blocks: &Range<usize>, leads: bool) -> BTreeSet<String> {
        let mut unneeded = self.files_of_other_blocks(blocks).unwrap_or_default();
        for component in Component::ALL {
            if leads || component == Component::Transformer {
                continue;
            }
            let Ok((layout, weights)) = self.weights(component) else { continue };
            // With neither config nor index, only the headers say what the model is.
            if layout == Layout::Diffusers || !weights.index.is_empty() {
                let folder = component.folder();
                unneeded.extend(weights.files.iter().map(|name| format!("{folder}/{name}")));
            }
        }
        unneeded
    }

    fn files_of_other_blocks(&self, blocks: &Range<usize>) -> Result<BTreeSet<String>> {
        let stored = self.stored(Component::Transformer)?;
        let architecture = architecture_of(&stored)?;
        let index_in = |list: &str, name: &str| {
            let rest = name.strip_prefix(list)?.strip_prefix('.')?;
            rest.split('.').next()?.parse::<u16>().ok().map(usize::from)
        };
        let lists = architecture.block_lists();
        let [num_first, num_single] = lists.map(|list| {
            let indices = stored.tensors.keys().filter_map(|name| index_in(list, name));
            indices.max().map_or(0, |last| last + 1)
        });
        let [_, output_modules] = architecture.end_modules();
        let is_held = |name: &str| {
            let single = || Some(num_first + index_in(lists[1], name)?);
            match index_in(lists[0], name).or_else(single) {
                Some(block) => blocks.contains(&block),
                None if output_modules.iter().any(|module| name.starts_with(module)) => {
                    blocks.end >= num_first + num_single
                }
                None => blocks.start == 0,
            }
        };
        let held = stored.tensors.iter().filter(|(name, _)| is_held(name));
        let own: BTreeSet<_> = held.map(|(_, tensor)| tensor.file.clone()).collect();
        Ok(&stored.files - &own)
    }
}
