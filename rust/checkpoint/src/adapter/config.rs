//! `adapter_config.json`, as PEFT or mlx-lm writes it.

use fancy_regex::{Regex, RegexBuilder};
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::keys::{Keys, Result, Size};

const MAX_PATTERNS: usize = 4096;
const MAX_PATTERN_BYTES: usize = 1 << 20;
const MAX_BACKTRACKS: usize = 10_000;

/// They change what an adapter computes. So, by PEFT's habit, does a new `use_…` or `…_config`.
const UNSUPPORTED_KEYS: [&str; 4] =
    ["lora_bias", "layer_replication", "trainable_token_indices", "alora_invocation_tokens"];
/// Of that form, but honoured or only for training.
const ACCEPTED_KEYS: [&str; 10] = [
    "use_rslora",
    "use_dora",
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
    "velora_config",
];
/// The others, such as PiSSA, take the adapter's first value out of the base's weights.
const PLAIN_INITS: [&str; 3] = ["gaussian", "eva", "orthogonal"];
/// PEFT runs a decoder under either.
const TASKS: [&str; 2] = ["CAUSAL_LM", "SEQ_2_SEQ_LM"];

#[derive(Debug)]
pub struct AdapterConfig {
    /// The base, as the trainer called it: a Hub id or a path.
    pub base: Option<String>,
    pub base_revision: Option<String>,
    pub(super) is_dora: bool,
    pub(super) trainer: Trainer,
}

#[derive(Debug)]
pub(super) enum Trainer {
    Peft(Peft),
    MlxLm { scale: f32 },
}

#[derive(Debug)]
pub(super) struct Peft {
    ranks: ByModule<usize>,
    alphas: ByModule<f32>,
    is_rank_stabilised: bool,
    pub(super) target_parameters: Vec<String>,
    /// The modules that were trained as copies, to which nothing is tied.
    pub(super) untied_modules: Vec<String>,
}

/// The value of the first pattern that matches the end of a module's name, or else the default.
#[derive(Debug)]
struct ByModule<T> {
    patterns: Vec<(Regex, T)>,
    default: T,
}

#[derive(Deserialize)]
struct PeftKeys {
    peft_type: String,
    task_type: Option<String>,
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    r: Option<Size>,
    lora_alpha: Option<f32>,
    #[serde(default)]
    rank_pattern: Map<String, Value>,
    #[serde(default)]
    alpha_pattern: Map<String, Value>,
    #[serde(default)]
    use_rslora: bool,
    #[serde(default)]
    use_dora: bool,
    #[serde(default)]
    modules_to_save: Vec<String>,
    #[serde(default)]
    ensure_weight_tying: bool,
    #[serde(default)]
    target_parameters: Vec<String>,
}

#[derive(Deserialize)]
struct MlxKeys {
    model: Option<String>,
    fine_tune_type: Option<String>,
    /// Before there was a `fine_tune_type`.
    #[serde(default)]
    use_dora: bool,
}

#[derive(Deserialize)]
struct MlxParameters {
    scale: f32,
}

impl AdapterConfig {
    /// The error names the key at fault.
    pub fn parse(config: &Value) -> Result<Self> {
        if config.get("peft_type").is_some() {
            Self::of_peft(config)
        } else if let Some(parameters) = Keys(config).section("lora_parameters") {
            Self::of_mlx_lm(Keys(config).read()?, parameters.read()?)
        } else {
            Err("it has neither PEFT's peft_type nor mlx-lm's lora_parameters".into())
        }
    }

    fn of_mlx_lm(keys: MlxKeys, MlxParameters { scale }: MlxParameters) -> Result<Self> {
        let is_dora = match keys.fine_tune_type.as_deref() {
            None | Some("lora") => keys.use_dora,
            Some("dora") => true,
            Some(other) => return Err(format!("fine_tune_type {other:?} is not supported")),
        };
        let base = keys.model.filter(|name| !name.is_empty());
        Ok(Self { base, base_revision: None, is_dora, trainer: Trainer::MlxLm { scale } })
    }

    fn of_peft(config: &Value) -> Result<Self> {
        let keys: PeftKeys = Keys(config).read()?;
        if !keys.peft_type.eq_ignore_ascii_case("LORA") {
            return Err(format!("peft_type {:?} is not supported, only LORA", keys.peft_type));
        }
        if let Some(task) = keys.task_type.filter(|task| !TASKS.contains(&task.as_str())) {
            return Err(format!("task_type {task:?} is not supported, only CAUSAL_LM"));
        }
        let init = config["init_lora_weights"].as_str();
        if let Some(init) = init.filter(|init| !PLAIN_INITS.contains(init)) {
            return Err(format!(
                "init_lora_weights {init:?} is not supported, as it may change the base's weights"
            ));
        }
        let mut entries = config.as_object().into_iter().flatten();
        if let Some((key, _)) = entries.find(|(key, value)| is_unsupported(key) && is_set(value)) {
            return Err(format!("{key:.100} is not supported"));
        }
        let rank = |value: &Value| value.as_u64()?.try_into().ok();
        let alpha = |value: &Value| value.as_f64().map(|alpha| alpha as f32);
        // 8 is PEFT's default for both.
        let (r, lora_alpha) = (keys.r.map_or(8, Size::get), keys.lora_alpha.unwrap_or(8.0));
        let peft = Peft {
            ranks: ByModule::new("rank_pattern", &keys.rank_pattern, r, rank)?,
            alphas: ByModule::new("alpha_pattern", &keys.alpha_pattern, lora_alpha, alpha)?,
            is_rank_stabilised: keys.use_rslora,
            target_parameters: keys.target_parameters,
            untied_modules: if keys.ensure_weight_tying {
                Vec::new()
            } else {
                keys.modules_to_save
            },
        };
        Ok(Self {
            base: keys.base_model_name_or_path.filter(|name| !name.is_empty()),
            base_revision: keys.revision,
            is_dora: keys.use_dora,
            trainer: Trainer::Peft(peft),
        })
    }

    /// What multiplies the update of `module`, whose tensors have this `rank`.
    pub(super) fn scale(&self, module: &str, rank: usize) -> Result<f32> {
        let scale = match &self.trainer {
            Trainer::MlxLm { scale } => *scale,
            Trainer::Peft(peft) => {
                let stated = peft.ranks.get(module)?;
                if stated != rank {
                    return Err(format!(
                        "{module:.200} has rank {rank}, where r and rank_pattern give {stated}"
                    ));
                }
                let rank = rank as f32;
                peft.alphas.get(module)? / if peft.is_rank_stabilised { rank.sqrt() } else { rank }
            }
        };
        if scale.is_finite() {
            Ok(scale)
        } else {
            Err(format!("{module:.200} has no finite scale"))
        }
    }
}

fn is_unsupported(key: &str) -> bool {
    let is_variant = key.starts_with("use_") || key.ends_with("_config");
    UNSUPPORTED_KEYS.contains(&key) || is_variant && !ACCEPTED_KEYS.contains(&key)
}

fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
        _ => true,
    }
}

impl<T: Copy> ByModule<T> {
    fn new(
        key: &str,
        patterns: &Map<String, Value>,
        default: T,
        number: impl Fn(&Value) -> Option<T>,
    ) -> Result<Self> {
        if patterns.len() > MAX_PATTERNS {
            return Err(format!("{key} has more than {MAX_PATTERNS} entries"));
        }
        let compile = |(pattern, value): (&String, &Value)| {
            let regex = RegexBuilder::new(&format!(r"(?:^|\.)(?:{pattern})$"))
                .delegate_size_limit(MAX_PATTERN_BYTES)
                .backtrack_limit(MAX_BACKTRACKS)
                .build()
                .map_err(|error| format!("{key}: {pattern:.200} is no pattern: {error}"))?;
            let value = number(value).ok_or(format!("{key}: {pattern:.200} needs a number"))?;
            Ok((regex, value))
        };
        Ok(Self { patterns: patterns.iter().map(compile).collect::<Result<_>>()?, default })
    }

    fn get(&self, module: &str) -> Result<T> {
        for (regex, value) in &self.patterns {
            let fault = |error| format!("the pattern {:.200} failed: {error}", regex.as_str());
            if regex.is_match(module).map_err(fault)? {
                return Ok(*value);
            }
        }
        Ok(self.default)
    }
}
