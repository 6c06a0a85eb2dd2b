//! What a model's files say about it: its typed config, and its safetensors or GGUF headers.
//! Never touches MLX or the network.
//!
//! [`ModelConfig`] is the one source of what each layer is, what it caches and where a pipeline
//! may be cut. The catalogue, placement and the loader all read it.
//!
//! An error that is a `String` is a phrase that follows the name of the file at fault.

pub mod diffusion;

mod adapter;
mod architectures;
mod cache;
mod check;
mod dense;
mod draft_head;
mod embedding;
mod error;
mod family;
mod formats;
mod gguf;
mod header;
mod json;
mod keys;
mod layers;
mod missing;
mod model;
mod refusals;
mod role;
mod scorer;
mod tensors;
mod text_file;
mod tokenizer_files;
mod vision;
mod weight_files;
mod wiring;

pub use adapter::{
    ADAPTER_CONFIG, Adaptation, Adapter, AdapterConfig, Factor, ONLY_GENERATORS, Update,
    adapter_file, adapter_file_in, is_adapter_file, is_adapter_folder, module_key,
};
pub use architectures::{ARCHITECTURES, architecture, is_encoder};
pub use cache::{
    CacheCosts, CacheFormat, CacheSplit, CacheStorage, MAX_PREFILL_CHUNK, MAX_UNSETTLED_TOKENS,
    REWIND_TOKENS,
};
pub use check::{OPTIONAL_FILES, check_folder};
pub use dense::{DENSE_FOLDERS, DENSE_WEIGHTS, DenseConfig};
pub use draft_head::{AssistantConfig, AssistantLayer, Centroids, DraftHeadTensors};
pub use embedding::{EMBEDDING_FILES, EmbeddingSettings, Pooling};
pub use error::{CheckpointError, REPAIR_HINT};
pub use exo_gguf::TensorType as GgufType;
pub use family::{BertConfig, Family, Gemma4Config, HyperConnectionConfig, MpnetConfig};
pub use formats::{
    Encoding, GlobalScale, MIN_GROUP, Minifloat, Packing, QuantConfig, REQUANTIZED_GROUP,
    affine_group, as_loaded,
};
pub use gguf::{
    GGUF_SUFFIX, Gguf, GgufLayout, GgufModels, GgufPieces, GgufVocabulary, NestedTensors,
    TokenKind, WordRule, gguf_files, is_gguf, read_gguf_header,
};
pub use header::{Dtype, HeaderEntry, PREFIX_BYTES, header_length, parse_header};
pub use json::{parse_config, parse_json, read_config, read_json};
pub use layers::{
    Activation, AttentionConfig, AttentionNames, BlockIndexerConfig, CompressedConfig,
    FeedForwardConfig, IndexerConfig, IndexerSharing, LatentConfig, LatentIndexer, LayerConfig,
    LongRopeScaling, MixerConfig, MlpConfig, MoeConfig, MoeLayout, MoePaths, OutputGate, QkNorm,
    QueryScaling, RecurrentConfig, RecurrentRule, RopeConfig, RopeScaling, RouterConfig,
    ScoringFunc, ShortConvConfig, YarnScaling,
};
pub use layers::{CandidateBlocks, EngramConfig, PoolSharing};
pub use model::{ModelConfig, yarn_context};
pub use refusals::{
    FOREIGN_FORMATS, LayerTensor, TensorTypes, check_formats, check_job, check_nothing_lacks,
    check_nothing_strays, check_purpose, is_spare, unmerged,
};
pub use role::{Role, is_left_on_disk, is_routed_expert};
pub use scorer::Scorer;
pub use tensors::{Checkpoint, TensorData, TensorFile, TensorInfo, read_header};
pub use text_file::{read_template, read_text};
pub use tokenizer_files::TokenizerFormat;
pub use vision::{
    Gemma4VisionConfig, Idefics3VisionConfig, KimiVisionConfig, QwenVisionConfig, VitConfig,
};
pub use weight_files::{DRAFT_HEAD_FILE, INDEX_FILE, WeightFiles};
pub use wiring::Wiring;
