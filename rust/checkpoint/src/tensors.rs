//! The tensors of a model folder, as its safetensors or GGUF headers describe them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Cursor, Read, Seek};
use std::ops::{Bound, Range};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use exo_gguf::Table;

use crate::adapter::Adaptation;
use crate::error::CheckpointError;
use crate::gguf::{Gguf, NestedTensors, nested_tensors};
use crate::header::{Dtype, HeaderEntry, PREFIX_BYTES, header_length, parse_header};
use crate::weight_files::{DRAFT_HEAD_FILE, WeightFiles};

/// Where one tensor's little-endian, row-major data is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct TensorInfo {
    pub path: Arc<Path>,
    pub dtype: Dtype,
    pub shape: Vec<usize>,
    /// From the start of the file; within it, and exactly as long as `shape` and `dtype` imply.
    /// Not necessarily aligned.
    pub bytes: Range<u64>,
    /// Set for a GGUF file's tensor. Its `bytes` are then of what this makes from the file.
    repacked: Option<Arc<Table>>,
}

impl TensorInfo {
    fn of_gguf(path: &Path, entry: HeaderEntry, table: &Table) -> Self {
        let stored = Self::stored(&path.into(), entry.dtype, entry.shape, entry.bytes);
        Self { repacked: Some(Arc::new(table.clone())), ..stored }
    }

    /// Set for the codes of a GGUF file's K-quant.
    pub fn nested(&self) -> Option<NestedTensors<Self>> {
        nested_tensors(self.repacked.as_ref()?, |entry, table| {
            Self::of_gguf(&self.path, entry, table)
        })
    }

    pub(crate) fn stored(
        path: &Arc<Path>,
        dtype: Dtype,
        shape: Vec<usize>,
        bytes: Range<u64>,
    ) -> Self {
        Self { path: Arc::clone(path), dtype, shape, bytes, repacked: None }
    }
}

/// The validated headers of a folder's weights. No file stays open.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    dir: PathBuf,
    tensors: BTreeMap<String, TensorInfo>,
    /// Tensors that the index places in a shard which is not here.
    elsewhere: BTreeMap<String, PathBuf>,
    absent_files: Vec<PathBuf>,
    indexed: bool,
    /// The data of every tensor, for a checkpoint that has no files.
    memory: Option<Arc<[u8]>>,
    pub(crate) adaptation: Option<Arc<Adaptation>>,
}

/// What [`TensorInfo::bytes`] counts from the start of.
pub trait TensorFile: Read + Seek {}

impl<T: Read + Seek> TensorFile for T {}

/// One tensor's bytes, which several threads can read at once. It keeps its file open.
pub struct TensorData {
    source: DataSource,
    start: u64,
}

enum DataSource {
    File(File),
    Memory(Arc<[u8]>),
}

impl TensorData {
    /// Fills `bytes` from `offset` on. They are within the tensor.
    pub fn read_at(&self, offset: u64, bytes: &mut [u8]) -> io::Result<()> {
        let start = self.start + offset;
        match &self.source {
            DataSource::File(file) => file.read_exact_at(bytes, start),
            DataSource::Memory(data) => (&data[start as usize..]).read_exact(bytes),
        }
    }
}

impl Checkpoint {
    /// Reads one file or several shards, with or without an index. A shard may be absent, as on a
    /// pipeline rank that fetched only its own; [`Self::tensor`] then fails for what it holds.
    pub fn open(dir: impl AsRef<Path>) -> Result<Self, CheckpointError> {
        let dir = dir.as_ref();
        match Gguf::open(dir)? {
            Some(gguf) => Self::of_gguf(dir, &gguf),
            None => Self::of_files(dir, WeightFiles::in_folder(dir)?.or_missing(dir)?),
        }
    }

    fn of_gguf(dir: &Path, gguf: &Gguf) -> Result<Self, CheckpointError> {
        let mut checkpoint = Self::of_files(dir, WeightFiles::default())?;
        for (path, entry, table) in gguf.tables() {
            let info = TensorInfo::of_gguf(path, entry.clone(), table);
            checkpoint.tensors.insert(entry.name.clone(), info);
        }
        Ok(checkpoint)
    }

    /// Tensors by name, each with its file and, if that is here, its entry in the header.
    pub(crate) fn of_entries(
        dir: &Path,
        entries: impl Iterator<Item = (String, PathBuf, Option<HeaderEntry>)>,
    ) -> Self {
        let mut checkpoint = Self::of_files(dir, WeightFiles::default()).expect("no file is read");
        for (name, path, entry) in entries {
            if let Some(HeaderEntry { dtype, shape, bytes, .. }) = entry {
                let info = TensorInfo::stored(&path.into(), dtype, shape, bytes);
                checkpoint.tensors.insert(name, info);
            } else {
                checkpoint.elsewhere.insert(name, path);
            }
        }
        checkpoint
    }

    /// The tensors in [`DRAFT_HEAD_FILE`], if the folder has that. Their names may be the model's.
    pub fn open_draft_head_file(dir: &Path) -> Result<Option<Self>, CheckpointError> {
        let files = [DRAFT_HEAD_FILE.to_owned()].into();
        let open = || Self::of_files(dir, WeightFiles { files, index: BTreeMap::new() });
        dir.join(DRAFT_HEAD_FILE).exists().then(open).transpose()
    }

    fn of_files(dir: &Path, weights: WeightFiles) -> Result<Self, CheckpointError> {
        let mut checkpoint = Self {
            dir: dir.to_owned(),
            tensors: BTreeMap::new(),
            elsewhere: BTreeMap::new(),
            absent_files: Vec::new(),
            indexed: !weights.index.is_empty(),
            memory: None,
            adaptation: None,
        };
        for file in &weights.files {
            let path: Arc<Path> = dir.join(file).into();
            if path.exists() {
                checkpoint.add_shard(&path, file, &weights)?;
            } else {
                checkpoint.absent_files.push(path.to_path_buf());
            }
        }
        for (name, file) in weights.index {
            let path = dir.join(file);
            if !checkpoint.tensors.contains_key(&name) && checkpoint.absent_files.contains(&path) {
                checkpoint.elsewhere.insert(name, path);
            }
        }
        Ok(checkpoint)
    }

    /// Adds the tensors of a file in a subfolder, each under the name `FOLDER.TENSOR`.
    pub fn add_module(&mut self, folder: &str, file: &str) -> Result<(), CheckpointError> {
        let path: Arc<Path> = self.dir.join(folder).join(file).into();
        for HeaderEntry { name, dtype, shape, bytes } in read_header(&path)? {
            let info = TensorInfo::stored(&path, dtype, shape, bytes);
            self.tensors.insert(format!("{folder}.{name}"), info);
        }
        Ok(())
    }

    /// The `bytes` of each entry are a range of `data`.
    pub fn in_memory(entries: Vec<HeaderEntry>, data: Vec<u8>) -> Self {
        let path: Arc<Path> = Path::new("memory").into();
        let tensors = entries.into_iter().map(|HeaderEntry { name, dtype, shape, bytes }| {
            (name, TensorInfo::stored(&path, dtype, shape, bytes))
        });
        Self {
            dir: path.to_path_buf(),
            tensors: tensors.collect(),
            elsewhere: BTreeMap::new(),
            absent_files: Vec::new(),
            indexed: false,
            memory: Some(data.into()),
            adaptation: None,
        }
    }

    pub fn file_of(&self, tensor: &TensorInfo) -> io::Result<Box<dyn TensorFile>> {
        Ok(match (&self.memory, &tensor.repacked) {
            (Some(data), _) => Box::new(Cursor::new(Arc::clone(data))),
            (None, Some(table)) => Box::new(table.open(&tensor.path)?),
            (None, None) => Box::new(File::open(&tensor.path)?),
        })
    }

    /// For a tensor that is stored as it is presented.
    pub fn data_of(&self, tensor: &TensorInfo) -> io::Result<TensorData> {
        let source = match (&self.memory, &tensor.repacked) {
            (_, Some(_)) => return Err(io::Error::other("its rows cannot be read in place")),
            (Some(data), None) => DataSource::Memory(Arc::clone(data)),
            (None, None) => DataSource::File(File::open(&tensor.path)?),
        };
        Ok(TensorData { source, start: tensor.bytes.start })
    }

    fn add_shard(
        &mut self,
        path: &Arc<Path>,
        file: &str,
        weights: &WeightFiles,
    ) -> Result<(), CheckpointError> {
        for HeaderEntry { name, dtype, shape, bytes } in read_header(path)? {
            if let Some(earlier) = self.tensors.get(&name) {
                match weights.index.get(&name) {
                    Some(chosen) if chosen == file => {}
                    Some(_) => continue,
                    None => {
                        let reason = format!("tensor {name} is also in {}", earlier.path.display());
                        return Err(CheckpointError::broken(path)(reason));
                    }
                }
            }
            self.tensors.insert(name, TensorInfo::stored(path, dtype, shape, bytes));
        }
        Ok(())
    }

    /// Replaces a tensor, or removes it.
    pub(crate) fn set(&mut self, name: String, tensor: Option<TensorInfo>) {
        self.elsewhere.remove(&name);
        match tensor {
            Some(tensor) => self.tensors.insert(name, tensor),
            None => self.tensors.remove(&name),
        };
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    /// The error names the tensor, and the file too if the tensor is in an absent shard.
    pub fn tensor(&self, name: &str) -> Result<&TensorInfo, CheckpointError> {
        self.tensors.get(name).ok_or_else(|| {
            // Without an index, any absent shard could be the one.
            let suspect = self.absent_files.first().filter(|_| !self.indexed);
            match self.elsewhere.get(name).or(suspect) {
                Some(path) => {
                    CheckpointError::MissingShard { path: path.clone(), name: name.to_owned() }
                }
                None => {
                    CheckpointError::MissingTensor { dir: self.dir.clone(), name: name.to_owned() }
                }
            }
        })
    }

    /// Whether the model has this tensor, counting those that the index places in absent shards.
    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name) || self.elsewhere.contains_key(name)
    }

    /// Every name for which [`Self::contains`] holds.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tensors.keys().chain(self.elsewhere.keys()).map(String::as_str)
    }

    /// The tensors whose data is here, by name.
    pub fn tensors(&self) -> impl Iterator<Item = (&str, &TensorInfo)> {
        self.tensors.iter().map(|(name, info)| (name.as_str(), info))
    }

    /// The names of those that start with `prefix`.
    pub fn names_under<'a>(&'a self, prefix: &'a str) -> impl Iterator<Item = &'a str> {
        let later = self.tensors.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        later.map(|(name, _)| name.as_str()).take_while(move |name| name.starts_with(prefix))
    }

    /// The shards that the index or the numbering of the files calls for, but which are not here.
    pub fn absent_files(&self) -> &[PathBuf] {
        &self.absent_files
    }
}

/// Reads and validates the header of one safetensors file.
pub fn read_header(path: &Path) -> Result<Vec<HeaderEntry>, CheckpointError> {
    let (io, broken) = (CheckpointError::io(path), CheckpointError::broken(path));
    let mut file = File::open(path).map_err(&io)?;
    let size = file.metadata().map_err(&io)?.len();
    let mut prefix = Vec::new();
    file.by_ref().take(PREFIX_BYTES).read_to_end(&mut prefix).map_err(&io)?;
    let mut header = vec![0; header_length(&prefix, size).map_err(&broken)? as usize];
    file.read_exact(&mut header).map_err(&io)?;
    parse_header(&header, size).map_err(&broken)
}
