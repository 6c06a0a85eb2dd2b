//! What a user has chosen for a model: other names for it, and defaults for its requests.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::generation::{GenerationError, GenerationRequest, Prompt, lenient};
use crate::sampling::Sampling;
use crate::{ModelCard, ModelId, ModelTask};

pub const MAX_ALIAS_BYTES: usize = 128;
pub const MAX_SYSTEM_BYTES: usize = 64 << 10;

/// Ollama's clients add this to a name that has no tag.
const LATEST: &str = ":latest";

/// A model's own settings, or, under another name, an alias's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ModelSettings {
    pub name: String,
    /// Never an alias, so there are no chains and no cycles.
    pub model: ModelId,
    pub system: Option<String>,
    pub sampling: SamplingSettings,
    pub context_length: Option<u32>,
}

/// The fields of [`Sampling`] that suit every request to a model.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct SamplingSettings {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub temperature: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub top_p: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "lenient::count_or_all")]
    pub top_k: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub min_p: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub repetition_penalty: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none", deserialize_with = "lenient::count_or_all")]
    pub repetition_context_size: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub presence_penalty: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub frequency_penalty: Option<f64>,
}

impl SamplingSettings {
    fn or(self, base: Self) -> Self {
        Self {
            temperature: self.temperature.or(base.temperature),
            top_p: self.top_p.or(base.top_p),
            top_k: self.top_k.or(base.top_k),
            min_p: self.min_p.or(base.min_p),
            repetition_penalty: self.repetition_penalty.or(base.repetition_penalty),
            repetition_context_size: self.repetition_context_size.or(base.repetition_context_size),
            presence_penalty: self.presence_penalty.or(base.presence_penalty),
            frequency_penalty: self.frequency_penalty.or(base.frequency_penalty),
        }
    }

    fn fill(self, given: &mut Sampling) {
        given.temperature = given.temperature.or(self.temperature);
        given.top_p = given.top_p.or(self.top_p);
        given.top_k = given.top_k.or(self.top_k);
        given.min_p = given.min_p.or(self.min_p);
        given.repetition_penalty = given.repetition_penalty.or(self.repetition_penalty);
        given.repetition_context_size =
            given.repetition_context_size.or(self.repetition_context_size);
        given.presence_penalty = given.presence_penalty.or(self.presence_penalty);
        given.frequency_penalty = given.frequency_penalty.or(self.frequency_penalty);
    }
}

impl ModelSettings {
    /// Those of a model for which nothing is set.
    pub fn unset(model: ModelId) -> Self {
        let (name, sampling) = (model.to_string(), SamplingSettings::default());
        Self { name, model, system: None, sampling, context_length: None }
    }

    pub fn is_alias(&self) -> bool {
        self.name != self.model.as_str()
    }

    /// Takes from `base` what is unset here.
    #[must_use]
    pub fn or(self, base: &Self) -> Self {
        Self {
            system: self.system.or_else(|| base.system.clone()),
            sampling: self.sampling.or(base.sampling),
            context_length: self.context_length.or(base.context_length),
            ..self
        }
    }

    /// Fills in what the request leaves out. This comes before the card's defaults.
    pub fn apply_to(self, request: &mut GenerationRequest) {
        self.sampling.fill(&mut request.sampling);
        if let Prompt::Chat(chat) = &mut request.prompt {
            chat.default_system = chat.default_system.take().or(self.system);
        }
    }

    /// Refuses what is out of range, or would do nothing for the model of this card.
    pub fn validate(&self, card: &ModelCard) -> Result<(), GenerationError> {
        let mut sampling = Sampling::default();
        self.sampling.fill(&mut sampling);
        sampling.validate()?;
        let bytes = self.system.as_ref().map_or(0, String::len);
        if bytes > MAX_SYSTEM_BYTES {
            let message =
                format!("the system prompt has {bytes} bytes; the limit is {MAX_SYSTEM_BYTES}");
            return Err(GenerationError::invalid("system", message));
        }
        if !card.tasks.contains(&ModelTask::TextGeneration) {
            let refuse = |field, what| {
                let message = format!("{} does not generate text, so it has no {what}", self.model);
                Err(GenerationError::invalid(field, message))
            };
            if self.system.is_some() {
                return refuse("system", "system prompt");
            }
            if self.sampling != SamplingSettings::default() {
                return refuse("sampling", "sampling settings");
            }
        }
        match self.context_length.and_then(|length| self.fault_in_context(length, card)) {
            Some(message) => Err(GenerationError::invalid("context_length", message)),
            None => Ok(()),
        }
    }

    fn fault_in_context(&self, length: u32, card: &ModelCard) -> Option<String> {
        let (model, longest) = (&self.model, card.model_context().unwrap_or(0));
        if self.is_alias() {
            Some(format!(
                "an alias shares its model's instances, so it has no context length of its own; \
                 set that on {model}"
            ))
        } else if card.makes_images() {
            Some(format!("{model} is an image model, and has no context length"))
        } else if length == 0 {
            Some("context_length must be at least 1".into())
        } else if longest != 0 && length > longest {
            Some(format!("context_length is {length}, but {model} allows at most {longest}"))
        } else {
            None
        }
    }
}

pub fn without_latest(mut name: &str) -> &str {
    while let Some((start, end)) = name.split_at_checked(name.len().saturating_sub(LATEST.len()))
        && end.eq_ignore_ascii_case(LATEST)
    {
        name = start;
    }
    name
}

/// The same for every spelling of one alias.
pub fn alias_key(name: &str) -> String {
    without_latest(name).to_ascii_lowercase()
}

/// An alias that passes is safe in a URL, on a terminal and as a key of the storage.
pub fn check_alias(name: &str) -> Result<(), GenerationError> {
    let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"._-:@".contains(&byte);
    let fault = if name.contains('/') {
        "a name with '/' is a repository's id".into()
    } else if !(1..=MAX_ALIAS_BYTES).contains(&name.len()) {
        format!("it must have 1 to {MAX_ALIAS_BYTES} characters")
    } else if !name.bytes().all(is_allowed) {
        "only letters, digits, '.', '_', '-', ':' and '@' are allowed".into()
    } else if !name.starts_with(|first: char| first.is_ascii_alphanumeric()) {
        "it must start with a letter or a digit".into()
    } else {
        return Ok(());
    };
    let shown: String = name.chars().take(MAX_ALIAS_BYTES).collect();
    Err(GenerationError::invalid("name", format!("{shown:?} cannot be an alias: {fault}")))
}

/// Every model's settings, and every alias.
#[derive(Debug, Default)]
pub struct SettingsTable {
    models: BTreeMap<ModelId, ModelSettings>,
    /// By [`alias_key`].
    aliases: BTreeMap<String, ModelSettings>,
}

impl FromIterator<ModelSettings> for SettingsTable {
    fn from_iter<I: IntoIterator<Item = ModelSettings>>(entries: I) -> Self {
        let mut table = Self::default();
        for entry in entries {
            if entry.is_alias() {
                table.aliases.insert(alias_key(&entry.name), entry);
            } else {
                table.models.insert(entry.model.clone(), entry);
            }
        }
        table
    }
}

impl SettingsTable {
    /// The models' entries, then the aliases.
    pub fn entries(&self) -> impl Iterator<Item = &ModelSettings> {
        self.models.values().chain(self.aliases.values())
    }

    pub fn alias(&self, name: &str) -> Option<&ModelSettings> {
        self.aliases.get(&alias_key(name))
    }

    pub fn of_model(&self, id: &str) -> Option<&ModelSettings> {
        self.models.get(id)
    }

    /// The id that an alias stands for. Any other name stays as it is.
    pub fn unalias<'a>(&'a self, name: &'a str) -> &'a str {
        self.alias(name).map_or(name, |alias| alias.model.as_str())
    }

    /// What applies to a request that reached `model` by this `name`.
    pub fn effective(&self, name: &str, model: &ModelId) -> ModelSettings {
        let own = self.models.get(model).cloned();
        let own = own.unwrap_or_else(|| ModelSettings::unset(model.clone()));
        match self.alias(name).filter(|alias| alias.model == *model) {
            Some(alias) => alias.clone().or(&own),
            None => own,
        }
    }

    /// Lays the model's context length over its card, in place of any that a card file gave.
    pub fn bound_context(&self, card: &mut ModelCard) {
        let chosen = self.models.get(&card.model_id).and_then(|entry| entry.context_length);
        card.context_limit = chosen.or(card.context_limit);
    }
}
