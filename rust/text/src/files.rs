//! What a model's folder says about its text: special tokens, stop tokens and chat templates.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use exo_checkpoint::{
    Adapter, CheckpointError, Gguf, REPAIR_HINT, TokenizerFormat, parse_json, read_template,
    read_text,
};
use exo_types::sampling::{Sampling, SamplingTable};
use serde_json::{Map, Value};

/// A file of the model is missing or cannot be understood.
#[derive(Debug, thiserror::Error)]
#[error("{}: {reason}", path.display())]
pub struct TextError {
    pub path: PathBuf,
    pub reason: String,
    /// The file is not at fault, and another try may succeed.
    pub is_transient: bool,
}

impl TextError {
    pub(crate) fn new(path: &Path, reason: impl Display) -> Self {
        Self { path: path.to_owned(), reason: reason.to_string(), is_transient: false }
    }

    /// For a file that is there, but cannot be parsed.
    pub(crate) fn damaged(path: &Path, reason: impl Display) -> Self {
        Self::new(path, format!("{reason}; {REPAIR_HINT}"))
    }

    /// For a fault that was found in `place`, a file or the model's folder.
    pub(crate) fn of_checkpoint(place: &Path, error: CheckpointError) -> Self {
        match error {
            CheckpointError::Broken { path, reason } => Self::damaged(&path, reason),
            CheckpointError::Io { path, source } => Self::new(&path, source),
            CheckpointError::Missing { path, clue: None } => Self::new(&path, "not found"),
            CheckpointError::Missing { path, clue: Some(clue) } => {
                Self::new(&path, format!("not found; {clue}"))
            }
            other => Self::new(place, other),
        }
    }
}

/// A text file without its byte-order mark, or `None` if there is no such file.
pub fn read(path: &Path) -> Result<Option<String>, TextError> {
    read_text(path).map_err(|error| TextError::of_checkpoint(path, error))
}

pub fn read_required(path: &Path) -> Result<String, TextError> {
    read(path)?.ok_or_else(|| TextError::new(path, "not found"))
}

/// A JSON object, or null if there is no such file.
pub fn read_json(path: &Path) -> Result<Value, TextError> {
    let Some(text) = read(path)? else { return Ok(Value::Null) };
    match parse_json(text.as_bytes()) {
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(TextError::damaged(path, "it is not a JSON object")),
        Err(reason) => Err(TextError::damaged(path, reason)),
    }
}

/// What a GGUF model has in place of `tokenizer_config.json`. Unset for any other model.
pub fn gguf_tokenizer_config(path: &Path) -> Result<Option<Value>, TextError> {
    let settings = |gguf: Gguf| gguf.vocabulary().map(|vocabulary| vocabulary.settings);
    let settings = Gguf::open(path).and_then(|gguf| gguf.map(settings).transpose());
    settings.map_err(|error| TextError::of_checkpoint(path, error))
}

pub struct TemplateSource {
    pub path: PathBuf,
    pub text: String,
}

pub struct ModelFiles {
    pub dir: PathBuf,
    pub config: Value,
    generation: Value,
    /// `tokenizer_config.json`.
    pub tokenizer: Value,
    /// `bos_token` and its like, as templates see them.
    pub special_tokens: Map<String, Value>,
    /// If set, everything comes from there, and no file beside it is read.
    pub gguf: Option<Gguf>,
    /// Set for a model with an adapter.
    sources: Option<Sources>,
}

/// Whose files have each thing: the adapter's, or else the base's.
struct Sources {
    /// Unset for the base's, to which the adapter's settings may add tokens.
    tokenizer: Option<Arc<ModelFiles>>,
    templates: Arc<ModelFiles>,
    embedding_rows: Option<usize>,
}

impl ModelFiles {
    pub fn read(dir: &Path) -> Result<Self, TextError> {
        let fault = |error| TextError::of_checkpoint(dir, error);
        if let Some(gguf) = Gguf::open(dir).map_err(fault)? {
            return Self::of_gguf(dir, gguf).map_err(fault);
        }
        Self::of_folder(dir)
    }

    /// Those of the base in `dir`, under those that the adapter has.
    pub fn read_adapted(dir: &Path, adapter: &Path) -> Result<Self, TextError> {
        let fault = |error| TextError::of_checkpoint(adapter, error);
        let (mut files, own) = (Self::read(dir)?, Arc::new(Self::of_folder(adapter)?));
        if !own.tokenizer.is_null() {
            files.tokenizer = own.tokenizer.clone();
        }
        if !own.generation.is_null() {
            files.generation = own.generation.clone();
        }
        files.special_tokens.extend(own.special_tokens.clone());
        // Half a tokenizer is an error. SentencePiece's alone is a copy of the base's.
        let has_tokenizer = TokenizerFormat::first_in(adapter).map_err(fault)?.is_some();
        let has_template = own.template("default")?.is_some();
        files.sources = Some(Sources {
            tokenizer: has_tokenizer.then(|| Arc::clone(&own)),
            templates: if has_template { own } else { Arc::new(Self::read(dir)?) },
            embedding_rows: Adapter::open(adapter).map_err(fault)?.vocab_size(),
        });
        Ok(files)
    }

    /// The files that the tokenizer is made from.
    pub fn of_tokenizer(&self) -> &Self {
        self.sources.as_ref().and_then(|sources| sources.tokenizer.as_deref()).unwrap_or(self)
    }

    fn of_folder(dir: &Path) -> Result<Self, TextError> {
        let tokenizer = read_json(&dir.join("tokenizer_config.json"))?;
        let legacy = read_json(&dir.join("special_tokens_map.json"))?;
        let special_tokens = [&legacy, &tokenizer["extra_special_tokens"], &tokenizer]
            .into_iter()
            .filter_map(Value::as_object)
            .flatten()
            .filter(|(name, _)| name.ends_with("_token"))
            .filter_map(|(name, token)| {
                let text = token.as_str().or(token["content"].as_str())?;
                Some((name.clone(), text.into()))
            })
            .collect();
        Ok(Self {
            dir: dir.to_owned(),
            config: read_json(&dir.join("config.json"))?,
            generation: read_json(&dir.join("generation_config.json"))?,
            tokenizer,
            special_tokens,
            gguf: None,
            sources: None,
        })
    }

    pub fn of_gguf(dir: &Path, gguf: Gguf) -> Result<Self, CheckpointError> {
        let (tokenizer, generation) = gguf.vocabulary().map(|it| (it.settings, it.generation))?;
        let mut special_tokens = tokenizer.as_object().cloned().unwrap_or_default();
        special_tokens.retain(|_, token| token.is_string());
        let config = gguf.layout.config.clone();
        let (dir, gguf) = (dir.to_owned(), Some(gguf));
        Ok(Self { dir, config, generation, tokenizer, special_tokens, gguf, sources: None })
    }

    pub fn model_type(&self) -> Option<&str> {
        self.config["model_type"].as_str()
    }

    pub fn special_token(&self, name: &str) -> Option<&str> {
        self.special_tokens.get(name)?.as_str()
    }

    /// The rows of the model's embedding, which may be padded past the tokenizer's vocabulary.
    pub fn embedding_rows(&self) -> Option<usize> {
        if let Some(Sources { embedding_rows: Some(rows), .. }) = self.sources {
            return Some(rows);
        }
        let rows = self.config["text_config"]["vocab_size"].as_u64();
        rows.or(self.config["vocab_size"].as_u64())?.try_into().ok()
    }

    pub fn eos_ids(&self) -> impl Iterator<Item = u32> {
        [&self.config, &self.config["text_config"], &self.generation]
            .into_iter()
            .flat_map(|config| match &config["eos_token_id"] {
                Value::Array(ids) => ids.as_slice(),
                id => std::slice::from_ref(id),
            })
            .filter_map(|id| id.as_u64()?.try_into().ok())
    }

    /// What `generation_config.json` advises. A value that a request could not have is left out.
    pub fn sampling_defaults(&self) -> SamplingTable {
        let is_valid = |key: &str, value: &Value| {
            let sampling = serde_json::from_value::<Sampling>(serde_json::json!({ key: value }));
            sampling.is_ok_and(|sampling| sampling.validate().is_ok())
        };
        let number = |key: &str| {
            let value = self.generation.get(key).filter(|value| !value.is_null())?;
            let usable = match value.as_f64() {
                // -1 is vLLM's way to keep every token.
                Some(count) if key == "top_k" => (count.fract() == 0.0).then_some(count.max(0.0)),
                number => number.filter(|_| is_valid(key, value)),
            };
            if usable.is_none() {
                let path = self.dir.join("generation_config.json");
                tracing::warn!("{}: {key} cannot be {value}, and is ignored", path.display());
            }
            usable
        };
        let is_greedy = self.generation["do_sample"] == false;
        SamplingTable {
            temperature: if is_greedy { Some(0.0) } else { number("temperature") },
            top_p: number("top_p"),
            top_k: number("top_k").map(|count| count as u32),
            min_p: number("min_p"),
            repetition_penalty: number("repetition_penalty"),
            presence_penalty: number("presence_penalty"),
            frequency_penalty: number("frequency_penalty"),
        }
    }

    /// The added tokens that `tokenizer_config.json` lists, by rising id.
    pub fn added_tokens(&self) -> Vec<(u32, &str)> {
        let listed = self.tokenizer["added_tokens_decoder"].as_object().into_iter().flatten();
        let mut tokens: Vec<_> = listed
            .filter_map(|(id, token)| Some((id.parse().ok()?, token["content"].as_str()?)))
            .collect();
        tokens.sort_unstable();
        tokens
    }

    /// The chat template called `name`; a model with only one calls it `default`.
    pub fn template(&self, name: &str) -> Result<Option<TemplateSource>, TextError> {
        if let Some(sources) = &self.sources {
            return sources.templates.template(name);
        }
        if let Some(gguf) = &self.gguf {
            return embedded_template(&self.tokenizer, gguf.files[0].clone(), name);
        }
        let path = match name {
            "default" => self.dir.join("chat_template.jinja"),
            _ => self.dir.join(format!("additional_chat_templates/{name}.jinja")),
        };
        let text = read_template(&path).map_err(|error| TextError::of_checkpoint(&path, error))?;
        if let Some(text) = text {
            return Ok(Some(TemplateSource { path, text }));
        }
        let path = self.dir.join("tokenizer_config.json");
        if let Some(source) = embedded_template(&self.tokenizer, path, name)? {
            return Ok(Some(source));
        }
        let path = self.dir.join("chat_template.json");
        embedded_template(&read_json(&path)?, path, name)
    }
}

fn embedded_template(
    config: &Value,
    path: PathBuf,
    name: &str,
) -> Result<Option<TemplateSource>, TextError> {
    let text = match &config["chat_template"] {
        Value::Null => None,
        Value::String(text) => (name == "default").then_some(text.as_str()),
        Value::Array(named) => named
            .iter()
            .find(|entry| entry["name"] == name)
            .and_then(|entry| entry["template"].as_str()),
        Value::Object(named) => named.get(name).and_then(Value::as_str),
        _ => return Err(TextError::damaged(&path, "chat_template must be a string or a list")),
    };
    Ok(text.map(|text| TemplateSource { path, text: text.to_owned() }))
}
