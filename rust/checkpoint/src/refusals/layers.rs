//! Whether the tensors' names make up the model that the config describes.

use std::collections::{BTreeMap, BTreeSet};

use super::adapters;
use crate::keys::Result;
use crate::model::ModelConfig;
use crate::role::Role;

/// Parts of the names in a multi-token prediction head that is stored as a layer past the last.
const DRAFT_HEAD_PARTS: [&str; 3] = ["hnorm", "eh_proj", "shared_head"];

/// The parts of a name such as `model.layers.7.mlp.up_proj.weight`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LayerTensor<'a> {
    /// `model.layers`.
    pub list: &'a str,
    pub layer: usize,
    /// `mlp.up_proj.weight`.
    pub rest: &'a str,
}

impl<'a> LayerTensor<'a> {
    pub fn of(name: &'a str) -> Option<Self> {
        let Role::Layer(layer) = Role::of(name) else { return None };
        let (list, rest) = name.split_once(&format!(".{layer}."))?;
        Some(Self { list, layer, rest })
    }
}

/// The tensors of one list of layers, with their full names.
pub(super) type LayerList<'a> = Vec<(&'a str, LayerTensor<'a>)>;

/// A checkpoint may have several lists of layers, such as a speech encoder's beside the language
/// model's. Any that is long enough may be the model's, so this fails only if each of those does.
pub(super) fn check_lists<'a>(
    model: &ModelConfig,
    names: impl IntoIterator<Item = &'a str>,
    check: impl Fn(&LayerList<'a>) -> Result<()>,
) -> Result<()> {
    let mut verdict = Ok(());
    for list in lists(names).iter().filter(|list| first_gap(list) >= model.layers.len()) {
        match check(list) {
            Ok(()) => return Ok(()),
            refusal => verdict = verdict.and(refusal),
        }
    }
    verdict
}

fn lists<'a>(names: impl IntoIterator<Item = &'a str>) -> Vec<LayerList<'a>> {
    let mut lists = BTreeMap::<_, LayerList>::new();
    for name in names {
        if let Some(tensor) = LayerTensor::of(name) {
            lists.entry(tensor.list).or_default().push((name, tensor));
        }
    }
    lists.into_values().collect()
}

/// The first layer that has no tensor.
fn first_gap(list: &LayerList) -> usize {
    let layers: BTreeSet<usize> = list.iter().map(|(_, tensor)| tensor.layer).collect();
    layers.into_iter().enumerate().take_while(|(expected, layer)| expected == layer).count()
}

/// Refuses an adapter's tensors, and more layers than the config has. `names` may be only some.
pub fn check_nothing_strays(model: &ModelConfig, names: &[&str]) -> Result<()> {
    let is_of_text =
        |name: &&str| !matches!(Role::of(name), Role::Vision | Role::OtherTower | Role::DraftHead);
    names.iter().copied().filter(is_of_text).try_for_each(adapters::check_tensor)?;
    let count = model.layers.len();
    check_lists(model, names.iter().copied(), |list| {
        let surplus = || list.iter().filter(|(_, tensor)| tensor.layer >= count);
        let is_of_head = |part: &str| DRAFT_HEAD_PARTS.contains(&part) || part.contains("mtp");
        let may_be_head = model.draft_layer.is_some()
            || surplus().any(|(_, tensor)| tensor.rest.split('.').any(is_of_head));
        match surplus().next() {
            Some((name, _)) if !may_be_head => Err(format!(
                "tensor {name:.200} would go unread, since num_hidden_layers in config.json is \
                 {count}"
            )),
            _ => Ok(()),
        }
    })
}

/// Refuses a checkpoint that lacks a whole part. `names` are all that it has.
pub fn check_nothing_lacks(model: &ModelConfig, generates: bool, names: &[&str]) -> Result<()> {
    let gap = lists(names.iter().copied()).iter().map(first_gap).max().unwrap_or(0);
    let count = model.layers.len();
    let has = |role| names.iter().any(|name| Role::of(name) == role);
    let lack = if gap < count {
        format!("layer {gap} of the {count} that config.json gives")
    } else if !model.is_encoder() && !has(Role::Embedding) {
        "the embedding".to_owned()
    } else if generates && model.tie_word_embeddings == Some(false) && !has(Role::Head) {
        "lm_head, without which it cannot generate text".to_owned()
    } else {
        return Ok(());
    };
    Err(format!("its weights have no tensor for {lack}"))
}
