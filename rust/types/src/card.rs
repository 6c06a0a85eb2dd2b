//! Model cards: what the catalogue knows about a model before any of it is downloaded.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::sampling::SamplingTable;
use crate::{Memory, ModelId, ModelProfile};

/// Bounds the work that a card can ask of placement. Real models have about a hundred.
pub const MAX_LAYERS: usize = 4096;
/// 256 TiB.
pub const MAX_MODEL_BYTES: u64 = 1 << 48;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelCard {
    pub model_id: ModelId,
    pub storage_size: Memory,
    pub n_layers: usize,
    pub hidden_size: u32,
    pub supports_tensor: bool,
    pub num_key_value_heads: Option<u32>,
    pub tasks: Vec<ModelTask>,
    pub components: Option<Vec<Component>>,
    #[serde(default)]
    pub family: String,
    #[serde(default)]
    pub quantization: String,
    #[serde(default)]
    pub base_model: String,
    #[serde(default)]
    pub capabilities: Vec<String>,
    pub backends: Vec<Backend>,
    #[serde(default)]
    pub reasoning_dialect: ReasoningDialect,
    /// What the model is said to take; 0 when unknown. It bounds nothing: publishers often state
    /// less than a checkpoint allows, and a stored card may be older than its model's config.
    #[serde(default)]
    pub context_length: u32,
    /// The `context_length` that a user chose, which bounds the requests and the reservation of an
    /// instance made from this card. See [`Self::with_context_limit`].
    #[serde(skip_serializing_if = "Option::is_none")]
    pub context_limit: Option<u32>,
    #[serde(default)]
    pub uses_cfg: bool,
    /// Kept for exo's clients. Repository code is never run.
    #[serde(default = "trusted_by_default")]
    pub trust_remote_code: bool,
    #[serde(default)]
    pub is_custom: bool,
    pub vision: Option<Vision>,
    /// The publisher's repository that has DeepSeek's encoder script, which conversions leave out.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub encoder_repo: Option<ModelId>,
    /// The repository of a multi-token prediction head that is published apart from the model.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub draft_head_repo: Option<ModelId>,
    /// Set if the model is a LoRA adapter. The other figures then count this base too.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub adapter_base: Option<ModelId>,
    #[serde(default)]
    pub sampling_defaults: SamplingDefaults,
    /// Exact figures from the checkpoint, once they are known.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub profile: Option<Arc<ModelProfile>>,
}

fn trusted_by_default() -> bool {
    true
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the card of {model_id} is invalid: {reason}")]
pub struct InvalidCard {
    pub model_id: ModelId,
    pub reason: String,
}

impl ModelCard {
    /// A text model for every back end, with no labels and no tensor support.
    pub fn new(model_id: ModelId, bytes: u64, n_layers: usize, hidden_size: u32) -> Self {
        Self {
            model_id,
            storage_size: bytes.into(),
            n_layers,
            hidden_size,
            supports_tensor: false,
            num_key_value_heads: None,
            tasks: vec![ModelTask::TextGeneration],
            components: None,
            family: String::new(),
            quantization: String::new(),
            base_model: String::new(),
            capabilities: Vec::new(),
            backends: vec![Backend::MlxMetal, Backend::MlxCpu, Backend::MlxCuda, Backend::Vllm],
            reasoning_dialect: ReasoningDialect::None,
            context_length: 0,
            context_limit: None,
            uses_cfg: false,
            trust_remote_code: false,
            is_custom: false,
            vision: None,
            encoder_repo: None,
            draft_head_repo: None,
            adapter_base: None,
            sampling_defaults: SamplingDefaults::default(),
            profile: None,
        }
    }

    /// The checks that go beyond field types.
    pub fn validate(&self) -> Result<(), InvalidCard> {
        let reason = if !(1..=MAX_LAYERS).contains(&self.n_layers) {
            Some(format!("n_layers must be between 1 and {MAX_LAYERS}, not {}", self.n_layers))
        } else if self.storage_size.in_bytes > MAX_MODEL_BYTES {
            Some(format!("storage_size must be at most {}", Memory::from(MAX_MODEL_BYTES)))
        } else if self.hidden_size == 0 {
            Some("hidden_size must be positive".into())
        } else if self.num_key_value_heads == Some(0) {
            Some("num_key_value_heads must be positive".into())
        } else if self.context_limit == Some(0) {
            Some("context_limit must be positive".into())
        } else {
            self.profile.as_ref().and_then(|profile| profile.fault(self.n_layers))
        };
        reason.map_or(Ok(()), |reason| Err(InvalidCard { model_id: self.model_id.clone(), reason }))
    }

    /// The most tokens that the model itself takes, if that is known.
    pub fn model_context(&self) -> Option<u32> {
        let of_checkpoint = self.profile.as_ref().map_or(0, |profile| profile.context_length);
        [of_checkpoint, self.context_length].into_iter().find(|&tokens| tokens > 0)
    }

    /// The most tokens that an instance made from this card takes, given the memory.
    pub fn context(&self) -> Option<u32> {
        self.model_context().into_iter().chain(self.context_limit).min()
    }

    /// The card for a `context_length` that a request gave, or why the model cannot have it.
    pub fn with_context_limit(self: Arc<Self>, tokens: Option<u32>) -> Result<Arc<Self>, String> {
        let Some(tokens) = tokens else { return Ok(self) };
        let id = &self.model_id;
        if self.makes_images() {
            return Err(format!("{id} makes images, and takes no context_length"));
        }
        if tokens == 0 {
            return Err("context_length must be at least 1".into());
        }
        if let Some(most) = self.model_context().filter(|&most| tokens > most) {
            return Err(format!("context_length must be at most {most} for {id}, not {tokens}"));
        }
        Ok(Arc::new(Self { context_limit: Some(tokens), ..Arc::unwrap_or_clone(self) }))
    }

    pub fn embeds(&self) -> bool {
        self.tasks.contains(&ModelTask::TextEmbedding)
    }

    pub fn makes_images(&self) -> bool {
        self.tasks.iter().any(|it| matches!(it, ModelTask::TextToImage | ModelTask::ImageToImage))
    }

    /// Whether it makes one result of a whole text, on one node: a vector or a score.
    pub fn pools(&self) -> bool {
        self.embeds() || self.tasks.contains(&ModelTask::TextRanking)
    }

    /// The model whose files have the weights: an adapter's base, or else this one.
    pub fn weights_id(&self) -> &ModelId {
        self.adapter_base.as_ref().unwrap_or(&self.model_id)
    }

    /// The repository of the vision tower, if that is not the model's own.
    pub fn tower_repo(&self) -> Option<ModelId> {
        ModelId::new(&self.vision.as_ref()?.weights_repo)
            .ok()
            .filter(|repo| repo != self.weights_id())
    }

    /// The repositories that hold only a part of this model, and are no models themselves.
    pub fn part_repos(&self) -> impl Iterator<Item = ModelId> + use<> {
        self.tower_repo().into_iter().chain(self.draft_head_repo.clone())
    }

    pub fn can_run(&self) -> bool {
        !self.tasks.is_empty()
    }

    /// The checkpoint's profile, or else an estimate from this card's figures.
    pub fn profile_or_estimate(&self) -> Arc<ModelProfile> {
        self.profile.clone().unwrap_or_else(|| Arc::new(ModelProfile::estimate(self)))
    }

    /// The one table that applies to a request. Tables are never merged.
    pub fn sampling_table(&self, enable_thinking: Option<bool>) -> SamplingTable {
        let defaults = &self.sampling_defaults;
        let for_mode = enable_thinking.and_then(|thinking| {
            if thinking { defaults.thinking.clone() } else { defaults.non_thinking.clone() }
        });
        for_mode.unwrap_or(SamplingTable {
            temperature: defaults.temperature,
            top_p: defaults.top_p,
            top_k: defaults.top_k,
            min_p: defaults.min_p,
            repetition_penalty: defaults.repetition_penalty,
            presence_penalty: defaults.presence_penalty,
            frequency_penalty: defaults.frequency_penalty,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum ModelTask {
    TextGeneration,
    TextEmbedding,
    TextRanking,
    TextToImage,
    ImageToImage,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Backend {
    MlxMetal,
    MlxCpu,
    MlxCuda,
    Vllm,
}

/// Which earlier reasoning a client should send back.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ReasoningDialect {
    #[default]
    None,
    /// That of the latest turn.
    PostLastUser,
    /// It is already inside the content.
    Suffix,
    /// All of it.
    Channel,
    /// All of it whenever tools are present.
    ToolConditional,
}

/// Read through [`ModelCard::sampling_table`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct SamplingDefaults {
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    pub top_k: Option<u32>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
    pub presence_penalty: Option<f64>,
    pub frequency_penalty: Option<f64>,
    pub thinking: Option<SamplingTable>,
    pub non_thinking: Option<SamplingTable>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Vision {
    pub image_token_id: u32,
    pub model_type: String,
    /// Empty means the model's own repository.
    #[serde(default)]
    pub weights_repo: String,
    pub image_token: Option<String>,
    pub processor_repo: Option<String>,
}

/// One part of an image model.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Component {
    pub component_name: String,
    pub component_path: String,
    pub storage_size: Memory,
    pub n_layers: Option<usize>,
    pub can_shard: bool,
    pub safetensors_index_filename: Option<String>,
}
