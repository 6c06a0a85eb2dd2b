//! A GGUF model, seen as a conversion for MLX: a config, and tensors that are repacked as they are
//! read. So nothing above this crate has a second way to load, split or run a model.
//!
//! Wherever this crate takes a model's folder, it also takes the path of a GGUF file.

mod architectures;
mod config;
mod files;
mod fused;
mod metadata;
mod names;
mod nested;
mod rope;
mod tables;
mod vocabulary;

use std::collections::{BTreeMap, BTreeSet};
use std::io::Read;
use std::path::{Path, PathBuf};

use exo_gguf::{Header, Part, Table, Tensor, TensorType};
use serde_json::{Value, json};

use self::architectures::Architecture;
pub use self::files::{gguf_files, is_gguf, read_gguf_header};
use self::metadata::Section;
pub use self::names::{GGUF_SUFFIX, GgufModels};
pub use self::nested::NestedTensors;
pub(crate) use self::nested::nested_tensors;
use self::tables::{Translator, in_layer, layers_with};
pub use self::vocabulary::{GgufPieces, GgufVocabulary, TokenKind, WordRule};
use crate::error::CheckpointError;
use crate::header::HeaderEntry;
use crate::keys::Result;
use crate::model::ModelConfig;

/// A divisor for each pair of the widest head.
const MAX_ROPE_BYTES: u64 = 4096;

/// What the headers of a model's shards say. The model can run, unless a tensor is wrong.
pub struct GgufLayout {
    /// As from [`crate::parse_config`]. Only [`Gguf::open`] adds the RoPE scaling that is in
    /// tensors, such as Llama 3's.
    pub config: Value,
    metadata: BTreeMap<String, exo_gguf::Value>,
    /// Each with the number of its shard.
    tables: Vec<(usize, HeaderEntry, Table)>,
    rope_divisors: BTreeMap<String, (usize, Tensor)>,
}

impl GgufLayout {
    /// From the header of each shard, in order.
    pub fn new(headers: Vec<Header>) -> Result<Self> {
        check_shards(&headers)?;
        let mut tensors = Vec::new();
        let mut metadata = None;
        for (shard, header) in headers.into_iter().enumerate() {
            metadata.get_or_insert(header.metadata);
            tensors.extend(header.tensors.into_iter().map(|tensor| (shard, tensor)));
        }
        let metadata = metadata.unwrap_or_default();
        let keys = model_keys(&metadata)?;
        let architecture = architectures::find(keys.prefix)?;
        let tensors = unfused(keys, &architecture, tensors)?;
        let config = (architecture.config)(keys, config::common(keys, architecture.reads)?)?;
        let config = config::merged(config, implied_keys(&metadata, &architecture, &tensors)?);
        ModelConfig::parse(&config)?;
        vocabulary::scheme(vocabulary::tokenizer_keys(&metadata))?;

        let translator = Translator::new(keys, &architecture, &tensors);
        let (layers, blocks) = (config::layer_count(keys)?, keys.size("block_count")?);
        let (mut tables, mut rope_divisors, mut names) =
            (Vec::new(), BTreeMap::new(), BTreeSet::new());
        for (shard, tensor) in tensors {
            match in_layer(&tensor.name) {
                Some((layer, _)) if layer >= blocks => {
                    return Err(format!("tensor {} is past its {blocks} layers", tensor.name));
                }
                // A multi-token prediction head changes no reply.
                Some((layer, _)) if layer >= layers => {}
                None if rope::DIVISOR_TENSORS.contains(&tensor.name.as_str()) => {
                    rope_divisors.insert(tensor.name.clone(), (shard, tensor));
                }
                _ => {
                    for (entry, table) in translator.tables(&tensor)? {
                        if !names.insert(entry.name.clone()) {
                            return Err(format!("it has tensor {} twice", tensor.name));
                        }
                        tables.push((shard, entry, table));
                    }
                }
            }
        }
        Ok(Self { config, metadata, tables, rope_divisors })
    }

    /// As they will be in memory. Each entry's `bytes` start at 0.
    pub fn tensors(&self) -> impl Iterator<Item = &HeaderEntry> {
        self.tables.iter().map(|(_, entry, _)| entry)
    }
}

/// The architecture's section, if the file is a model at all.
fn model_keys(all: &BTreeMap<String, exo_gguf::Value>) -> Result<Section<'_>> {
    let general = Section { all, prefix: "general" };
    if let Some(kind) = general.text("type")?.filter(|kind| *kind != "model") {
        return Err(format!("it is no model: its general.type is {kind:.100}"));
    }
    if (Section { all, prefix: "prism.hadamard" }).has("version") {
        return Err("weights under a Hadamard transform are not supported".into());
    }
    Ok(Section { all, prefix: general.required("architecture", general.text("architecture")?)? })
}

fn unfused(
    keys: Section,
    architecture: &Architecture,
    tensors: Vec<(usize, Tensor)>,
) -> Result<Vec<(usize, Tensor)>> {
    let attending = layers_with(&tensors, "attn_output.weight");
    // Qwen3.5 has that name for its recurrent layers.
    let keeps_qkv =
        !architecture.reorders_heads && architecture.names.iter().any(|it| it.0 == "attn_qkv");
    let mut all = Vec::new();
    for (shard, tensor) in tensors {
        let attends = in_layer(&tensor.name).is_some_and(|(layer, _)| attending.contains(&layer));
        let parts = fused::parts(keys, tensor, attends && !keeps_qkv)?;
        all.extend(parts.into_iter().map(|part| (shard, part)));
    }
    Ok(all)
}

/// What GGUF leaves to the tensors and the vocabulary to say.
fn implied_keys(
    all: &BTreeMap<String, exo_gguf::Value>,
    architecture: &Architecture,
    tensors: &[(usize, Tensor)],
) -> Result<Value> {
    let count = |role: &str| layers_with(tensors, role).len();
    let tokenizer = vocabulary::tokenizer_keys(all);
    let keys = json!({
        "vocab_size": tokenizer.required("tokens", tokenizer.list("tokens")?)?.count,
        "tie_word_embeddings": !tensors.iter().any(|(_, tensor)| tensor.name == "output.weight"),
    });
    Ok(config::merged(keys, (architecture.by_tensors)(&count)?))
}

/// Renaming can hide that a file is a shard, or mix two series.
fn check_shards(headers: &[Header]) -> Result<()> {
    let tensors: usize = headers.iter().map(|header| header.tensors.len()).sum();
    for (shard, header) in headers.iter().enumerate() {
        let keys = Section { all: &header.metadata, prefix: "split" };
        let number = keys.optional_size("no")?.unwrap_or(0) + 1;
        let count = keys.optional_size("count")?.unwrap_or(1);
        if (number, count) != (shard + 1, headers.len()) {
            return Err(format!(
                "file {} of {} says that it is shard {number} of {count}; keep the names that end \
                 in -00001-of-{count:05}.gguf and so on",
                shard + 1,
                headers.len()
            ));
        }
        if let Some(stated) = keys.optional_size("tensors.count")?.filter(|it| *it != tensors) {
            return Err(format!("its shards have {tensors} tensors, and should have {stated}"));
        }
    }
    Ok(())
}

/// A GGUF model on disk.
pub struct Gguf {
    pub files: Vec<PathBuf>,
    pub layout: GgufLayout,
}

impl Gguf {
    /// Unset for a model in another format.
    pub fn open(path: &Path) -> Result<Option<Self>, CheckpointError> {
        let files = gguf_files(path)?;
        let Some(first) = files.first() else { return Ok(None) };
        let unsupported = |reason| CheckpointError::Unsupported { dir: first.clone(), reason };
        let headers = files.iter().map(|file| read_gguf_header(file)).collect::<Result<_, _>>()?;
        let mut layout = GgufLayout::new(headers).map_err(unsupported)?;
        let mut divisors = BTreeMap::new();
        for (name, (shard, tensor)) in std::mem::take(&mut layout.rope_divisors) {
            divisors.insert(name, read_divisors(&files[shard], tensor)?);
        }
        let keys = model_keys(&layout.metadata).map_err(unsupported)?;
        rope::add_scaling(keys, &divisors, &mut layout.config).map_err(unsupported)?;
        Ok(Some(Self { files, layout }))
    }

    pub fn vocabulary(&self) -> Result<GgufVocabulary<'_>, CheckpointError> {
        GgufVocabulary::read(&self.layout.metadata).map_err(CheckpointError::broken(&self.files[0]))
    }

    /// Each with its file.
    pub(crate) fn tables(&self) -> impl Iterator<Item = (&Path, &HeaderEntry, &Table)> {
        let tables = self.layout.tables.iter();
        tables.map(|(shard, entry, table)| (self.files[*shard].as_path(), entry, table))
    }
}

fn read_divisors(path: &Path, tensor: Tensor) -> Result<Vec<f32>, CheckpointError> {
    if tensor.kind != TensorType::F32 || tensor.bytes.end - tensor.bytes.start > MAX_ROPE_BYTES {
        return Err(CheckpointError::broken(path)(format!("{} is no short F32 list", tensor.name)));
    }
    let mut bytes = Vec::new();
    let reader = Table { tensor, part: Part::Stored, order: None }.open(path);
    reader.and_then(|mut it| it.read_to_end(&mut bytes)).map_err(CheckpointError::io(path))?;
    Ok(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect())
}
