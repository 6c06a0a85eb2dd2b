//! The list of files that make up one revision of a model.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use exo_checkpoint::diffusion::{is_pipeline, is_pipeline_folder};
use exo_checkpoint::{
    DENSE_FOLDERS, DENSE_WEIGHTS, DRAFT_HEAD_FILE, GGUF_SUFFIX, GgufModels, INDEX_FILE,
    WeightFiles, adapter_file, is_adapter_file, unmerged,
};
use exo_types::ModelId;
use serde::{Deserialize, Serialize};

use crate::hash::FileHash;
use crate::{HubError, Result, gguf, pipelines};

/// Kept in the model's folder, where it pins the revision across restarts.
pub(crate) const MANIFEST_FILE: &str = ".exo-manifest.json";
/// For a model whose id names none.
pub(crate) const DEFAULT_REVISION: &str = "main";
const FORMAT_VERSION: u32 = 1;
/// Keeps a manifest within one message between peers.
const MAX_FILES: usize = 2048;
const MAX_NAME_BYTES: usize = 200;
/// 16 TiB: no real file is larger, and sums of sizes cannot overflow.
const MAX_FILE_BYTES: u64 = 1 << 44;

/// How the names of a model's small files start, by extension.
const SUPPORT_FILES: [(&str, &[&str]); 6] = [
    (
        "json",
        &[
            "config",
            "tokenizer",
            "vocab",
            "added_tokens",
            "special_tokens_map",
            "chat_template",
            "modules",
            "tekken",
        ],
    ),
    ("txt", &["merges", "vocab"]),
    ("jinja", &[""]),
    ("model", &[""]),
    // These encoders hold the fixed passages of their prompts. They are read, and never run.
    ("py", &["encoding_dsv", "encoding_k3"]),
    ("tiktoken", &[""]),
];
/// The folders in which a model keeps such files, besides its top level.
pub(crate) const SUPPORT_FOLDERS: [&str; 6] = [
    "additional_chat_templates",
    "1_Pooling",
    "1_LogitScore",
    DENSE_FOLDERS[0],
    DENSE_FOLDERS[1],
    "encoding",
];

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Manifest {
    version: u32,
    /// The Hub's commit. Unset for a folder that someone copied or edited, which only peers have.
    pub revision: Option<String>,
    pub files: Vec<FileEntry>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct FileEntry {
    pub name: String,
    pub size: u64,
    pub hash: Option<FileHash>,
    /// The repository's subfolder that has this GGUF file. Here it lies beside the manifest.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub remote_folder: Option<String>,
}

#[derive(Serialize, Deserialize)]
struct Stored {
    folder: String,
    #[serde(flatten)]
    manifest: Manifest,
}

impl FileEntry {
    pub fn is_weights(&self) -> bool {
        is_weights_name(&self.name)
    }

    /// From the model's folder in its repository.
    pub fn remote_path(&self) -> String {
        let folder = self.remote_folder.as_ref();
        folder.map_or_else(|| self.name.clone(), |folder| format!("{folder}/{}", self.name))
    }

    /// Whether nothing that is known tells the two apart.
    pub fn may_equal(&self, other: &Self) -> bool {
        let conflict =
            matches!((&self.hash, &other.hash), (Some(ours), Some(theirs)) if ours != theirs);
        self.name == other.name && self.size == other.size && !conflict
    }

    /// Whether `dir` holds this file. Small files may have any size, since users edit them.
    pub fn is_in(&self, dir: &Path) -> bool {
        file_size(&dir.join(&self.name)).is_some_and(|size| size == self.size || !self.is_weights())
    }

    /// How much of this file `dir` holds, finished or not.
    pub fn bytes_in(&self, dir: &Path) -> u64 {
        let size = || file_size(&partial_path(dir, &self.name)).unwrap_or(0).min(self.size);
        if self.is_in(dir) { self.size } else { size() }
    }
}

impl Manifest {
    /// Picks the model's files out of a repository's `listing`, given the text of its index.
    pub fn select(
        revision: Option<String>,
        mut listing: Vec<FileEntry>,
        index: Option<&[u8]>,
    ) -> Result<Self, String> {
        let names = listing.iter().map(|file| file.name.as_str());
        let adapter = adapter_file(names.clone());
        let gguf = GgufModels::unless_safetensors(names.clone());
        let is_gguf = gguf.count() > 0;
        let weights = if is_gguf {
            WeightFiles { files: gguf.choose(None)?.into_iter().collect(), ..Default::default() }
        } else {
            WeightFiles::choose(names, index)
                .map_err(|reason| format!("its {INDEX_FILE} is broken: {reason}"))?
        };
        let adapter =
            adapter.map_err(|it| if weights.files.is_empty() { it } else { unmerged(&it) })?;
        if let Some(absent) =
            weights.files.iter().find(|name| !listing.iter().any(|file| file.name == **name))
        {
            return Err(format!("it lacks {absent}"));
        }
        listing.retain(|FileEntry { name, .. }| {
            weights.files.contains(name)
                || adapter == Some(name.as_str())
                || !is_gguf && (is_support_name(name) || name == DRAFT_HEAD_FILE)
        });
        Self::new(revision, listing)
    }

    pub fn new(revision: Option<String>, mut files: Vec<FileEntry>) -> Result<Self, String> {
        files.sort_by(|a, b| a.name.cmp(&b.name));
        files.dedup_by(|a, b| a.name == b.name);
        let manifest = Self { version: FORMAT_VERSION, revision, files };
        manifest.check()?;
        Ok(manifest)
    }

    /// Must pass before a manifest from the Hub, a peer or the disk is used to form paths.
    pub fn check(&self) -> Result<(), String> {
        if self.version != FORMAT_VERSION {
            return Err(format!(
                "its list of files has format {}, not {FORMAT_VERSION}",
                self.version
            ));
        }
        if self.files.len() > MAX_FILES {
            return Err(format!("it has more than {MAX_FILES} files"));
        }
        if let Some(revision) = self.revision.as_deref().filter(|revision| !is_plain_name(revision))
        {
            return Err(format!("{revision:?} is not a revision"));
        }
        // Names that differ only in case are one file on a Mac.
        let mut seen = BTreeSet::new();
        for file in &self.files {
            if !is_model_file(&file.name)
                || file.remote_folder.as_deref().is_some_and(|folder| !is_plain_name(folder))
                || file.size > MAX_FILE_BYTES
                || !seen.insert(file.name.to_lowercase())
            {
                return Err(format!("{:?} cannot be one of a model's files", file.name));
            }
        }
        if !self.files.iter().any(FileEntry::is_weights) {
            return Err(
                "it has no safetensors or GGUF weights (PyTorch files are not supported)".into()
            );
        }
        if self.is_gguf() || self.is_adapter() || self.is_pipeline() {
            return Ok(());
        }
        self.file("config.json").map(drop).ok_or_else(|| "it has no config.json".into())
    }

    /// The manifest stored in `dir`, unless it is unusable or came along with a copy of another
    /// model's folder.
    pub fn stored(dir: &Path) -> Option<Self> {
        let Stored { folder, manifest } =
            serde_json::from_slice(&std::fs::read(dir.join(MANIFEST_FILE)).ok()?).ok()?;
        (dir.ends_with(folder) && manifest.check().is_ok()).then_some(manifest)
    }

    /// The text that [`Self::stored`] reads.
    pub fn to_stored(&self, model: &ModelId) -> Vec<u8> {
        let stored = Stored { folder: model.folder_name(), manifest: self.clone() };
        serde_json::to_vec_pretty(&stored).expect("a manifest is plain data")
    }

    /// Describes a complete folder as it is: the stored manifest, unless the user changed a file.
    pub fn of_folder(dir: &Path) -> Result<Self> {
        let unchanged = |file: &FileEntry| file_size(&dir.join(&file.name)) == Some(file.size);
        if let Some(stored) = Self::stored(dir).filter(|stored| stored.files.iter().all(unchanged))
        {
            return Ok(stored);
        }
        let unusable =
            |reason| HubError::invalid(format!("cannot use {}: {reason}", dir.display()));
        if is_pipeline_folder(dir) {
            return pipelines::manifest_of(dir).map_err(unusable);
        }
        let listing = model_files_in(dir).chain(gguf::shard_names(dir)).filter_map(|name| {
            let size = file_size(&gguf::file_of(dir, &name)?)?;
            Some(FileEntry { name, size, hash: None, remote_folder: None })
        });
        let index = std::fs::read(dir.join(INDEX_FILE)).ok();
        Self::select(None, listing.collect(), index.as_deref()).map_err(unusable)
    }

    /// Releases and mirrors may list one commit differently, and two commits may have the same files.
    pub fn is_same(&self, other: &Self) -> bool {
        let has_hashes = self.files.iter().all(|file| file.hash.is_some());
        if self.revision == other.revision {
            self.revision.as_deref().is_some_and(is_commit) || self.files == other.files
        } else {
            has_hashes && self.files == other.files
        }
    }

    /// Its files are then the model's shards, in order.
    pub fn is_gguf(&self) -> bool {
        self.files.iter().all(|file| file.name.ends_with(GGUF_SUFFIX))
    }

    /// Whether it is an image model's.
    pub fn is_pipeline(&self) -> bool {
        is_pipeline(self.files.iter().map(|file| file.name.as_str()))
    }

    /// Whether its only weights are an adapter's.
    pub fn is_adapter(&self) -> bool {
        self.files.iter().all(|file| !file.is_weights() || is_adapter_file(&file.name))
    }

    /// Not an adapter that lies beside a model's own. That comes with the small files, since the
    /// model must not load until it can be compared with it.
    pub fn is_own_weights(&self, file: &FileEntry) -> bool {
        file.is_weights() && (!is_adapter_file(&file.name) || self.is_adapter())
    }

    pub fn file(&self, name: &str) -> Option<&FileEntry> {
        self.files.iter().find(|file| file.name == name)
    }

    pub fn total_bytes(&self) -> u64 {
        self.files.iter().map(|file| file.size).sum()
    }
}

pub(crate) fn partial_path(dir: &Path, name: &str) -> PathBuf {
    dir.join(format!("{name}.partial"))
}

/// Follows links, as the Hugging Face cache needs.
pub(crate) fn file_size(path: &Path) -> Option<u64> {
    std::fs::metadata(path)
        .ok()
        .filter(|metadata| metadata.is_file())
        .map(|metadata| metadata.len())
}

pub(crate) fn names_in(dir: &Path) -> impl Iterator<Item = String> + use<> {
    let entries = std::fs::read_dir(dir).into_iter().flatten();
    entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok())
}

pub(crate) fn model_files_in(dir: &Path) -> impl Iterator<Item = String> {
    let nested = SUPPORT_FOLDERS
        .iter()
        .flat_map(|folder| names_in(&dir.join(folder)).map(move |name| format!("{folder}/{name}")));
    let weights = WeightFiles::in_folder(dir).unwrap_or_default().files;
    names_in(dir).chain(nested).chain(weights).filter(|name| is_model_file(name))
}

/// The only names that are ever fetched, written or shown to a peer. None can leave its folder.
pub(crate) fn is_model_file(name: &str) -> bool {
    is_weights_name(name) || is_support_name(name) || pipelines::is_small_file(name)
}

pub(crate) fn is_weights_name(name: &str) -> bool {
    // An index may place weights one folder down. A Dense module's count as a small file.
    let is_safetensors = name.splitn(2, '/').all(is_plain_name) && name.ends_with(".safetensors");
    (is_safetensors && !is_support_name(name))
        || (is_plain_name(name) && name.ends_with(GGUF_SUFFIX))
}

pub(crate) fn is_support_name(path: &str) -> bool {
    let name = match path.split_once('/') {
        // A few megabytes, which are fetched with the settings that name them.
        Some((folder, DENSE_WEIGHTS)) => return DENSE_FOLDERS.contains(&folder),
        // What DeepSeek V4.1 calls its encoder.
        Some(("encoding", "encoding.py")) => return true,
        Some((folder, name)) if SUPPORT_FOLDERS.contains(&folder) => name,
        _ => path,
    };
    let Some((stem, extension)) = name.rsplit_once('.').filter(|_| is_plain_name(name)) else {
        return false;
    };
    let known = |(kind, stems): &(&str, &[&str])| {
        *kind == extension && stems.iter().any(|s| stem.starts_with(s))
    };
    name == INDEX_FILE || name.ends_with("_config.json") || SUPPORT_FILES.iter().any(known)
}

pub(crate) fn is_plain_name(name: &str) -> bool {
    let odd = |c: char| c.is_control() || matches!(c, '/' | '\\');
    (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.starts_with('.') && !name.contains(odd)
}

pub(crate) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}
