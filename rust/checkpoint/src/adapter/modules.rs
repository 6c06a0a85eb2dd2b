//! Sorts an adapter's tensors by the module that each changes.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::config::{AdapterConfig, Trainer};
use super::names::{is_table, module_key};
use super::update::{Factor, Update};
use crate::header::{Dtype, HeaderEntry};
use crate::keys::Result;
use crate::role::Role;

/// How a trainer stores a module's two factors.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Layout {
    Peft,
    PeftEmbedding,
    MlxLm,
}

#[derive(Clone, Copy)]
enum Part {
    A,
    B(Layout),
    Magnitude,
}

/// By the end of a tensor's name.
const PARTS: [(&str, Part); 9] = [
    (".lora_A.weight", Part::A),
    (".lora_B.weight", Part::B(Layout::Peft)),
    (".lora_embedding_A", Part::A),
    (".lora_embedding_B", Part::B(Layout::PeftEmbedding)),
    (".lora_magnitude_vector", Part::Magnitude),
    (".lora_magnitude_vector.weight", Part::Magnitude),
    (".lora_a", Part::A),
    (".lora_b", Part::B(Layout::MlxLm)),
    (".m", Part::Magnitude),
];

/// A module with a low-rank update.
#[derive(Debug)]
pub(super) struct Module {
    /// As the patterns in the config see it.
    pub name: String,
    pub key: String,
    pub layout: Layout,
    pub a: Arc<HeaderEntry>,
    pub b: Arc<HeaderEntry>,
    pub magnitude: Option<Arc<HeaderEntry>>,
}

#[derive(Debug, Default)]
pub(super) struct Contents {
    pub modules: Vec<Module>,
    /// Tensors that take the place of the base's, by key.
    pub replacements: BTreeMap<String, HeaderEntry>,
    pub changes_tower: bool,
}

#[derive(Default)]
struct Found {
    a: Option<Arc<HeaderEntry>>,
    b: Option<(Arc<HeaderEntry>, Layout)>,
    magnitude: Option<Arc<HeaderEntry>>,
}

impl Contents {
    pub fn new(config: &AdapterConfig, tensors: Vec<HeaderEntry>) -> Result<Self> {
        let mut contents = Self::default();
        let mut found = BTreeMap::<String, Found>::new();
        let names: BTreeSet<String> = tensors.iter().map(|tensor| tensor.name.clone()).collect();
        for tensor in tensors.into_iter().filter(|tensor| !is_leftover(&tensor.name, &names)) {
            // A raw state dict has the adapter's name, which `save_pretrained` takes out.
            let name = tensor.name.replace(".default.", ".");
            let name = name.strip_suffix(".default").unwrap_or(&name);
            match Role::of(name) {
                Role::Vision => {
                    contents.changes_tower = true;
                    continue;
                }
                // Neither has a part in any answer.
                Role::OtherTower | Role::DraftHead => continue,
                _ => check_floats(&tensor)?,
            }
            let part = PARTS.iter().find_map(|(end, part)| Some((name.strip_suffix(end)?, *part)));
            let is_repeated = match part {
                None => contents.replacements.insert(module_key(name), tensor).is_some(),
                Some((module, part)) => {
                    let (slots, tensor) = (found.entry(module.into()).or_default(), tensor.into());
                    match part {
                        Part::A => slots.a.replace(tensor).is_some(),
                        Part::B(layout) => slots.b.replace((tensor, layout)).is_some(),
                        Part::Magnitude => slots.magnitude.replace(tensor).is_some(),
                    }
                }
            };
            if is_repeated {
                return Err(format!("it has tensor {name:.200} under two names"));
            }
        }
        for (name, slots) in found {
            contents.modules.push(Module::new(config, &name, slots)?);
        }
        if contents.modules.is_empty() && !contents.changes_tower {
            return Err("it has no LoRA tensors".into());
        }
        Ok(contents)
    }
}

/// After a resize, PEFT saves a module that it trained in full twice more, and loads neither.
fn is_leftover(name: &str, all: &BTreeSet<String>) -> bool {
    let has_twin = |level| name.contains(level) && all.contains(&name.replace(level, "."));
    has_twin(".original_module.") || has_twin(".modules_to_save.")
}

fn check_floats(HeaderEntry { name, dtype, shape, .. }: &HeaderEntry) -> Result<()> {
    if !matches!(dtype, Dtype::F32 | Dtype::F16 | Dtype::BF16) {
        return Err(format!("tensor {name:.200} has type {dtype}, not F32, F16 or BF16"));
    }
    if shape.contains(&0) || i32::try_from(shape.iter().product::<usize>()).is_err() {
        return Err(format!("tensor {name:.200} cannot have the shape {shape:?}"));
    }
    Ok(())
}

impl Module {
    fn new(config: &AdapterConfig, name: &str, found: Found) -> Result<Self> {
        let Found { a: Some(a), b: Some((b, layout)), magnitude } = found else {
            return Err(format!("{name:.200} lacks one of its two LoRA tensors"));
        };
        if (layout == Layout::MlxLm) != matches!(config.trainer, Trainer::MlxLm { .. }) {
            return Err(format!(
                "tensor {:.200} is not of the library that wrote its config",
                b.name
            ));
        }
        if magnitude.is_some() != config.is_dora {
            return Err(format!("{name:.200} and the config disagree on whether it uses DoRA"));
        }
        let own = name.strip_prefix("base_model.model.").unwrap_or(name).replace(".base_layer", "");
        Ok(Self { name: own, key: module_key(name), layout, a, b, magnitude })
    }

    pub fn misshapen(&self) -> String {
        let Self { name, a, b, .. } = self;
        format!("the tensors of {name:.200} cannot have the shapes {:?} and {:?}", a.shape, b.shape)
    }

    /// For a module that is one matrix.
    pub fn update(&self, config: &AdapterConfig) -> Result<Update> {
        let (a, b) = (&self.a, &self.b);
        // Each factor with its width.
        let (rank, first, second) = match (self.layout, &a.shape[..], &b.shape[..]) {
            (Layout::MlxLm, &[of_a, rank], &[other, of_b]) if rank == other => {
                (rank, (Factor::new(a, 0, [1, rank]), of_a), (Factor::new(b, 0, [of_b, 1]), of_b))
            }
            (Layout::Peft | Layout::PeftEmbedding, &[rank, of_a], &[of_b, other])
                if rank == other =>
            {
                (rank, (Factor::new(a, 0, [of_a, 1]), of_a), (Factor::new(b, 0, [1, rank]), of_b))
            }
            _ => return Err(self.misshapen()),
        };
        // A token is the input of an embedding, but indexes the rows of its table.
        let is_table = is_table(&self.key);
        let ((down, inputs), (up, outputs)) =
            if is_table { (second, first) } else { (first, second) };
        if self.layout != Layout::MlxLm && is_table != (self.layout == Layout::PeftEmbedding) {
            return Err(format!("tensor {:.200} is of another kind of module", b.name));
        }
        match &self.magnitude {
            Some(_) if is_table => return Err("DoRA on an embedding is not supported".into()),
            Some(magnitude) if magnitude.shape != [outputs] => {
                return Err(format!("tensor {:.200} needs {outputs} values", magnitude.name));
            }
            _ => {}
        }
        // A router that is no module of its own is adapted as a parameter.
        let parameter = format!("{}.weight", self.name);
        let is_parameter = matches!(&config.trainer, Trainer::Peft(peft)
            if peft.target_parameters.iter().any(|target| ends_with_parts(&parameter, target)));
        let scale = config.scale(if is_parameter { &parameter } else { &self.name }, rank)?;
        let magnitude = self.magnitude.clone();
        Ok(Update {
            shape: [outputs, inputs],
            rank,
            down,
            up,
            scale,
            magnitude,
            base_name: None,
            interleaved_head: None,
        })
    }
}

fn ends_with_parts(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}
