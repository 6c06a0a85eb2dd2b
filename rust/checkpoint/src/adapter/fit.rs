//! Finds the place in a base of each of an adapter's tensors, from names and shapes alone.

use std::collections::BTreeMap;

use super::Adapter;
use super::config::Trainer;
use super::experts::Experts;
use super::modules::Module;
use super::names::{HEAD, is_of_experts, is_table, module_key, split_last};
use super::update::Update;
use crate::family::Family;
use crate::header::{Dtype, HeaderEntry};
use crate::keys::Result;
use crate::layers::MixerConfig;
use crate::model::ModelConfig;
use crate::role::Role;

/// A tensor of the base: its name, and its type and shape unless it is in an absent shard.
pub(super) type BaseTensor<'a> = (&'a str, Option<(Dtype, &'a [usize])>);

/// An adapter in the terms of one base.
pub(super) struct Fit {
    pub updates: BTreeMap<String, Update>,
    /// By the name that the base gives each.
    pub replacements: BTreeMap<String, HeaderEntry>,
    pub vocab_size: usize,
    pub is_tied: bool,
    /// The base's embedding, if the head keeps its weights while the adapter replaces them.
    pub head_source: Option<String>,
}

struct Base<'a> {
    config: &'a ModelConfig,
    /// By key.
    tensors: BTreeMap<String, BaseTensor<'a>>,
}

impl<'a> Base<'a> {
    /// The base's own name for a module.
    fn module(&self, key: &str) -> Option<&'a str> {
        let prefix = format!("{key}.");
        let under = self.tensors.range(prefix.clone()..);
        let mut under = under.take_while(|(name, _)| name.starts_with(&prefix));
        under.find(|(name, _)| split_last(name).0 == key).map(|(_, (name, _))| split_last(name).0)
    }

    /// Whether nothing rules out that the module's weight has this shape. Packed codes tell little.
    fn may_have_shape(&self, key: &str, shape: &[usize]) -> bool {
        match self.tensors.get(&format!("{key}.weight")).and_then(|(_, stored)| *stored) {
            Some((Dtype::F32 | Dtype::F16 | Dtype::BF16, stored)) => stored == shape,
            Some((Dtype::U32, stored)) => stored.first() == shape.first(),
            _ => true,
        }
    }

    fn is_tied(&self) -> bool {
        self.config.tie_word_embeddings.unwrap_or_else(|| self.module(HEAD).is_none())
    }
}

fn no_place(name: &str) -> String {
    format!("its base has no place for {name:.200}, and may be another model or in another layout")
}

fn misfit(name: &str, shape: &[usize]) -> String {
    format!("{name:.200} is for a weight of shape {shape:?}, and the base's has another")
}

impl Fit {
    pub fn new<'a>(
        adapter: &Adapter,
        config: &'a ModelConfig,
        tensors: impl Iterator<Item = BaseTensor<'a>>,
    ) -> Result<Self> {
        let base = Base { config, tensors: tensors.map(|it| (module_key(it.0), it)).collect() };
        let mut fit = Self {
            updates: BTreeMap::new(),
            replacements: BTreeMap::new(),
            vocab_size: adapter.vocab_size().unwrap_or(config.vocab_size),
            is_tied: base.is_tied(),
            head_source: None,
        };
        for (key, tensor) in &adapter.contents.replacements {
            let name = fit.place_of(&base, key, tensor)?;
            fit.replacements.insert(name, tensor.clone());
        }
        fit.tie_saved_head(&base);
        fit.settle_head(adapter, &base)?;
        for module in &adapter.contents.modules {
            for (key, update) in fit.updates_of(adapter, &base, module)? {
                if fit.updates.insert(key, update).is_some() {
                    return Err(format!("it adapts {:.200} twice", module.name));
                }
            }
        }
        Ok(fit)
    }

    /// For a base whose converter has made neighbours of the rows that RoPE pairs, as llama.cpp's
    /// does for Llama. The adapter has them half a head apart.
    pub fn interleave(&mut self, config: &ModelConfig) -> Result<()> {
        let head_of = |module: &str| {
            let Role::Layer(layer) = Role::of(module) else { return None };
            let Some(MixerConfig::Attention(attention)) = &config.layers.get(layer)?.mixer else {
                return None;
            };
            matches!(split_last(module).1, "q_proj" | "k_proj").then_some(attention.head_dim)
        };
        for (key, update) in &mut self.updates {
            update.interleaved_head = head_of(key);
        }
        match self.replacements.iter().find(|(name, _)| head_of(split_last(name).0).is_some()) {
            Some((_, tensor)) => {
                Err(format!("{:.200} is not supported over this GGUF file", tensor.name))
            }
            None => Ok(()),
        }
    }

    /// The base's name for a tensor that the adapter has trained in full.
    fn place_of(&self, base: &Base, key: &str, tensor: &HeaderEntry) -> Result<String> {
        let HeaderEntry { name, shape, .. } = tensor;
        let (module, last) = split_last(key);
        let refusal = || format!("modules_to_save is not supported for {name:.200}");
        if last == "weight" && (module == HEAD || Role::of(key) == Role::Embedding) {
            if *shape != [self.vocab_size, base.config.hidden_size] {
                return Err(misfit(name, shape));
            }
            let place = base.module(module).or((module == HEAD).then_some(HEAD));
            return place.map(|place| format!("{place}.weight")).ok_or_else(|| no_place(name));
        }
        let place = base.module(module).ok_or_else(|| no_place(name))?;
        let is_router = module.ends_with("gate") || module.contains("router");
        // Their conversions shift the weights of norms, and an adapter does not say which it has.
        let may_be_shifted = matches!(base.config.family, Family::Qwen3Next | Family::Step3p5);
        let stored = base.tensors.get(key).map(|(_, stored)| *stored);
        let fits = match (shape.len(), stored) {
            _ if is_of_experts(key) => return Err(refusal()),
            (1, _) if may_be_shifted && module.contains("norm") => return Err(refusal()),
            (1, None) => return Err(no_place(name)),
            (1, Some(stored)) => stored.is_none_or(|(_, stored)| stored == shape),
            (2, _) if is_router && last == "weight" => base.may_have_shape(module, shape),
            _ => return Err(refusal()),
        };
        if fits { Ok(format!("{place}.{last}")) } else { Err(misfit(name, shape)) }
    }

    /// PEFT saves the weights under a head that it adapts. A tied head's are the embedding's too.
    fn tie_saved_head(&mut self, base: &Base) {
        let replaced = |role| self.replacements.iter().find(|(name, _)| is_weight_of(role, name));
        let mut tensors = base.tensors.values().map(|(name, _)| *name);
        if self.is_tied
            && replaced(Role::Embedding).is_none()
            && let Some((name, tensor)) = replaced(Role::Head)
            && tensor.name.contains(".base_layer.")
            && let Some(table) = tensors.find(|name| Role::of(name) == Role::Embedding)
        {
            let (name, tensor) = (name.clone(), tensor.clone());
            self.replacements.remove(&name);
            self.replacements.insert(format!("{}.weight", split_last(table).0), tensor);
        }
    }

    /// PEFT trains a copy of each of `modules_to_save`, which unties a head from its embedding.
    fn settle_head(&mut self, adapter: &Adapter, base: &Base) -> Result<()> {
        let replaced = |role| self.replacements.keys().find(|name| is_weight_of(role, name));
        let (embedding, has_head) = (replaced(Role::Embedding), replaced(Role::Head).is_some());
        let embedding = embedding.map(|name| split_last(name).0.to_owned());
        let is_copy = |module: &&String| match &adapter.config.trainer {
            Trainer::Peft(peft) => {
                let (_, name) = split_last(module);
                peft.untied_modules.iter().any(|saved| name.ends_with(split_last(saved).1))
            }
            Trainer::MlxLm { .. } => false,
        };
        if self.is_tied && !has_head {
            self.head_source = embedding.as_ref().filter(is_copy).cloned();
        }
        self.is_tied &= !has_head && self.head_source.is_none();
        let lack = match embedding {
            _ if self.vocab_size == base.config.vocab_size => return Ok(()),
            Some(_) if has_head || self.is_tied => return Ok(()),
            Some(_) => "head",
            None => "embedding",
        };
        Err(format!("it has {} tokens, and no {lack} for them", self.vocab_size))
    }

    fn updates_of(
        &self,
        adapter: &Adapter,
        base: &Base,
        module: &Module,
    ) -> Result<Vec<(String, Update)>> {
        let Module { key, name, .. } = module;
        let layer = match Role::of(key) {
            Role::Layer(layer) if layer >= base.config.layers.len() => return Err(no_place(name)),
            Role::Layer(layer) => Some(layer),
            _ => None,
        };
        if is_of_experts(key) {
            let moe = layer.and_then(|layer| base.config.moe(layer));
            let experts = Experts::new(&adapter.config, base.config, moe.ok_or(no_place(name))?);
            return experts.updates(module, &adapter.contents.modules);
        }
        let mut update = module.update(&adapter.config)?;
        update.base_name = base.module(key).map(str::to_owned);
        let is_of_tokens = key == HEAD || Role::of(key) == Role::Embedding;
        let (parent, last) = split_last(key);
        // MLX's conversions keep this matrix as two stacks.
        let is_split = last == "kv_b_proj" && base.module(&format!("{parent}.embed_q")).is_some();
        if update.base_name.is_none() && key != HEAD && !is_split {
            return Err(no_place(name));
        }
        let fits = if is_of_tokens {
            update.shape == [self.vocab_size, base.config.hidden_size]
        } else {
            base.may_have_shape(key, &update.shape)
        };
        if !fits {
            return Err(misfit(name, &update.shape));
        }
        if key == HEAD && self.is_tied && update.magnitude.is_some() {
            return Err("DoRA on a tied lm_head is not supported".into());
        }
        let mut updates = vec![(key.clone(), update.clone())];
        // mlx-lm projects with the adapted table. PEFT stores an update for the head if it has one.
        let is_mlx = matches!(adapter.config.trainer, Trainer::MlxLm { .. });
        if is_mlx && self.is_tied && is_of_tokens && is_table(key) {
            updates.push((HEAD.into(), update));
        }
        Ok(updates)
    }
}

pub(super) fn is_weight_of(role: Role, tensor: &str) -> bool {
    Role::of(tensor) == role && split_last(tensor).1 == "weight"
}
