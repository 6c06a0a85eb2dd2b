//! The tiny models: each one's config, and the shapes and scales of its tensors.
//!
//! `blueprints.jsonl` is written by `tests/models/blueprints.py`, from the models that the test
//! suite compares with mlx-lm and transformers.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use exo_checkpoint::parse_config;
use serde::Deserialize;
use serde_json::{Map, Value};

static ALL: LazyLock<Vec<Blueprint>> = LazyLock::new(|| {
    let parse = |line| serde_json::from_str(line).expect("the blueprints are well formed");
    include_str!("../blueprints.jsonl").lines().map(parse).collect()
});

#[derive(Deserialize)]
pub(crate) struct Blueprint {
    pub(crate) name: String,
    /// How long a sequence it takes to reach all that the model is there for.
    pub(crate) tokens: usize,
    config: Value,
    /// Changes to the config that make every token take all experts and all keys.
    keep_all: Map<String, Value>,
    /// The settings of its image processor, if it has a tower.
    pub(crate) processor: Option<Value>,
    pub(crate) tensors: BTreeMap<String, Tensor>,
}

/// The shape, the values' mean and standard deviation, and what they are.
#[derive(Deserialize)]
pub(crate) struct Tensor(pub(crate) Vec<usize>, pub(crate) f32, pub(crate) f32, pub(crate) Kind);

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Kind {
    Floats,
    /// One that MLX's converter would quantise.
    Matrix,
    /// For each token of the vocabulary, its experts.
    ExpertIds,
}

impl Blueprint {
    pub(crate) fn all() -> &'static [Self] {
        &ALL
    }

    pub(crate) fn named(name: &str) -> &'static Self {
        ALL.iter().find(|blueprint| blueprint.name == name).expect("a blueprint has that name")
    }

    /// A choice among experts or keys can tip on a rounding, and the two sides then differ by as
    /// much as a fault would make them. So only float32 `chooses`.
    pub(crate) fn config(&self, chooses: bool) -> Value {
        let config = parse_config(self.config.to_string().as_bytes());
        let mut config = config.expect("a blueprint's config is an object");
        for (key, value) in self.keep_all.iter().filter(|_| !chooses) {
            config[key] = value.clone();
        }
        config
    }
}
