//! The three ways to adapt routed experts, each turned into an update for every expert's matrix.

use super::config::AdapterConfig;
use super::modules::{Layout, Module};
use super::names::{EXPERTS, split_last};
use super::update::{Factor, Update};
use crate::keys::Result;
use crate::layers::{Activation, MoeConfig, MoeLayout};
use crate::model::ModelConfig;

/// One layer's experts.
pub(super) struct Experts<'a> {
    config: &'a AdapterConfig,
    count: usize,
    /// Of their input and output.
    width: usize,
    intermediate: usize,
    is_gated: bool,
    /// Whether gate rows and up rows take turns in transformers' parameter.
    is_interleaved: bool,
}

impl<'a> Experts<'a> {
    pub fn new(config: &'a AdapterConfig, model: &ModelConfig, moe: &MoeConfig) -> Self {
        let width = match moe.layout {
            MoeLayout::Latent { size, .. } => size,
            _ => model.hidden_size,
        };
        Self {
            config,
            count: moe.router.num_experts,
            width,
            intermediate: moe.expert.intermediate_size,
            is_gated: moe.expert.activation != Activation::ReluSquared,
            is_interleaved: moe.layout == MoeLayout::GptOss,
        }
    }

    /// By key. `all` has the adapter's other modules too.
    pub fn updates(&self, module: &Module, all: &[Module]) -> Result<Vec<(String, Update)>> {
        if module.magnitude.is_some() {
            return Err("DoRA on routed experts is not supported".into());
        }
        let (parent, last) = split_last(&module.key);
        let updates = match module.layout {
            Layout::Peft if last == EXPERTS => self.of_parameter(module, all)?,
            Layout::MlxLm if split_last(parent).1 == EXPERTS => self.of_stack(module)?,
            _ => vec![(module.key.clone(), module.update(self.config)?)],
        };
        if updates.iter().all(|(key, update)| self.shape_of(key) == Some(update.shape)) {
            Ok(updates)
        } else {
            Err(format!("{:.200} does not fit the base's experts", module.name))
        }
    }

    fn shape_of(&self, key: &str) -> Option<[usize; 2]> {
        let (expert, projection) = split_last(key);
        split_last(expert).1.parse().ok().filter(|&number: &usize| number < self.count)?;
        match projection {
            "gate_proj" | "up_proj" => Some([self.intermediate, self.width]),
            "down_proj" => Some([self.width, self.intermediate]),
            _ => None,
        }
    }

    /// mlx-lm's `[experts, rank, inputs]`, whose first two axes were once joined, and
    /// `[experts, outputs, rank]`.
    fn of_stack(&self, module: &Module) -> Result<Vec<(String, Update)>> {
        let Module { a, b, .. } = module;
        let (&[count, outputs, rank], Some((&inputs, leading))) =
            (&b.shape[..], a.shape.split_last())
        else {
            return Err(module.misshapen());
        };
        if count != self.count || leading != [count, rank] && leading != [count * rank] {
            return Err(module.misshapen());
        }
        let (experts, projection) = split_last(&module.key);
        let scale = self.config.scale(&module.name, rank)?;
        let of_expert = |expert: usize| {
            let down = Factor::new(a, expert * rank * inputs, [inputs, 1]);
            let up = Factor::new(b, expert * outputs * rank, [1, rank]);
            (
                format!("{experts}.{expert}.{projection}"),
                plain([outputs, inputs], rank, down, up, scale),
            )
        };
        Ok((0..count).map(of_expert).collect())
    }

    /// PEFT's `target_parameters`. A is `[experts * rank, width]` and B `[width, rank * experts]`.
    /// Only their shapes tell which parameter they are for.
    fn of_parameter(&self, module: &Module, all: &[Module]) -> Result<Vec<(String, Update)>> {
        let Module { a, b, name, key, .. } = module;
        let (&[ranks, of_a], &[of_b, other]) = (&a.shape[..], &b.shape[..]) else {
            return Err(module.misshapen());
        };
        if ranks != other || !ranks.is_multiple_of(self.count) {
            return Err(module.misshapen());
        }
        // Their two parameters have the same widths.
        if !self.is_gated {
            return Err("target_parameters is not supported for experts without a gate".into());
        }
        let is_gate_up = self.is_gate_up(module).ok_or_else(|| module.misshapen())?;
        // PEFT's versions differ in which factor meets the input. A square matrix does not show it,
        // but of a layer's two only one can be square.
        let siblings = all.iter().filter(|other| other.key == *key);
        let orders: Vec<_> = siblings.filter_map(|it| self.is_a_first(it)).collect();
        let Some(&is_a_first) = orders.first().filter(|first| !orders.contains(&!**first)) else {
            return Err(format!(
                "target_parameters: the shapes of {name:.200} do not tell its inputs from its outputs"
            ));
        };
        let (rank, parameter) = (ranks / self.count, if is_gate_up { "gate_up" } else { "down" });
        let scale = self.config.scale(&format!("{name}.{parameter}_proj"), rank)?;
        let mut updates = Vec::new();
        for expert in 0..self.count {
            let a = Factor::new(a, expert * rank * of_a, [of_a, 1]);
            let b = Factor::new(b, expert, [self.count, ranks]);
            let ((down, inputs), (up, outputs)) =
                if is_a_first { ((a, of_a), (b, of_b)) } else { ((b, of_b), (a, of_a)) };
            let mut add = |projection, outputs, up| {
                let update = plain([outputs, inputs], rank, down.clone(), up, scale);
                updates.push((format!("{key}.{expert}.{projection}"), update));
            };
            if is_gate_up {
                let (first_up, step) = if self.is_interleaved { (1, 2) } else { (outputs / 2, 1) };
                add("gate_proj", outputs / 2, up.columns(0, step));
                add("up_proj", outputs / 2, up.columns(first_up, step));
            } else {
                add("down_proj", outputs, up);
            }
        }
        Ok(updates)
    }

    fn is_gate_up(&self, module: &Module) -> Option<bool> {
        let [of_a, of_b] = widths(module)?;
        let has =
            |inner| [of_a, of_b] == [self.width, inner] || [of_b, of_a] == [self.width, inner];
        (has(2 * self.intermediate) || has(self.intermediate)).then(|| !has(self.intermediate))
    }

    /// Unset for a square matrix.
    fn is_a_first(&self, module: &Module) -> Option<bool> {
        let [of_a, of_b] = widths(module)?;
        let inputs = if self.is_gate_up(module)? { self.width } else { self.intermediate };
        (of_a != of_b).then_some(of_a == inputs)
    }
}

fn widths(module: &Module) -> Option<[usize; 2]> {
    Some([*module.a.shape.last()?, *module.b.shape.first()?])
}

fn plain(shape: [usize; 2], rank: usize, down: Factor, up: Factor, scale: f32) -> Update {
    Update {
        shape,
        rank,
        down,
        up,
        scale,
        magnitude: None,
        base_name: None,
        interleaved_head: None,
    }
}
