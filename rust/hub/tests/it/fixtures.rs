//! Tiny checkpoints, and machines that keep everything in a temporary folder.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use exo_hub::{Hub, HubConfig, Need};
use exo_types::ModelId;
use serde_json::{Value, json};
use tempfile::TempDir;

pub type Files = BTreeMap<String, Vec<u8>>;

pub const MODEL: &str = "acme/Tiny-Chat-1M";
pub const FOLDER: &str = "acme--Tiny-Chat-1M";
pub const INDEX: &str = "model.safetensors.index.json";
pub const LAYERS: usize = 4;
/// Elements of a layer's tensor: more than one frame between peers.
pub const LAYER_SIZE: usize = 300_000;

pub fn model() -> ModelId {
    MODEL.parse().unwrap()
}

pub fn layers(layers: std::ops::Range<usize>) -> Need {
    Need::Layers { layers, total: LAYERS }
}

/// Counts from 1. The embedding is in the first, layer `n` in `n + 2`, and the head in the last.
pub fn shard(number: usize) -> String {
    format!("model-{number:05}-of-00006.safetensors")
}

pub fn with_header(header: &Value, data: &[u8]) -> Vec<u8> {
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), data].concat()
}

/// One-dimensional BF16 tensors of these lengths, whose data depends on `seed`.
pub fn safetensors(tensors: &[(&str, usize)], seed: usize) -> Vec<u8> {
    let (mut header, mut end) = (json!({"__metadata__": {"format": "pt"}}), 0);
    for (name, length) in tensors {
        header[name] =
            json!({"dtype": "BF16", "shape": [length], "data_offsets": [end, end + 2 * length]});
        end += 2 * length;
    }
    with_header(&header, &(0..end).map(|at| ((at + seed) % 251) as u8).collect::<Vec<_>>())
}

pub fn config() -> Value {
    json!({
        "model_type": "llama", "architectures": ["LlamaForCausalLM"], "num_hidden_layers": LAYERS,
        "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2,
        "max_position_embeddings": 512, "tie_word_embeddings": false,
        "vocab_size": 16, "intermediate_size": 32,
    })
}

pub fn files(entries: &[(&str, &[u8])]) -> Files {
    entries.iter().map(|(name, data)| (name.to_string(), data.to_vec())).collect()
}

pub fn single_file(config: &Value, tensors: &[(&str, usize)]) -> Files {
    let (config, weights) = (config.to_string(), safetensors(tensors, 0));
    files(&[
        ("config.json", config.as_bytes()),
        ("tokenizer.json", b"{}"),
        ("model.safetensors", &weights),
    ])
}

/// A model in six shards with an index.
pub fn sharded(seed: usize) -> Files {
    let names: Vec<String> =
        (0..LAYERS).map(|layer| format!("model.layers.{layer}.mlp.weight")).collect();
    let mut shards = vec![vec![("model.embed_tokens.weight", 1000)]];
    shards.extend(names.iter().map(|name| vec![(name.as_str(), LAYER_SIZE)]));
    shards.push(vec![("model.norm.weight", 64), ("lm_head.weight", 1000)]);
    let mut model =
        files(&[("config.json", config().to_string().as_bytes()), ("tokenizer.json", b"{}")]);
    let mut index = json!({"weight_map": {}});
    for (number, tensors) in (1..).zip(&shards) {
        model.insert(shard(number), safetensors(tensors, seed + number));
        tensors.iter().for_each(|(name, _)| index["weight_map"][name] = shard(number).into());
    }
    model.insert(INDEX.into(), index.to_string().into());
    model
}

pub fn write(dir: &Path, files: &Files) {
    for (name, data) in files {
        let path = dir.join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(path, data).unwrap();
    }
}

pub fn names(dir: &Path) -> Vec<String> {
    let entries = std::fs::read_dir(dir)
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let mut names: Vec<String> = entries.filter(|name| name != ".exo-manifest.json").collect();
    names.sort();
    names
}

/// `dir` holds these files and no others.
#[track_caller]
pub fn assert_holds(dir: &Path, files: &Files) {
    assert_eq!(names(dir), files.keys().cloned().collect::<Vec<_>>());
    for (name, data) in files {
        assert!(std::fs::read(dir.join(name)).unwrap() == *data, "{name} differs");
    }
}

#[track_caller]
pub fn assert_says<T: std::fmt::Debug>(result: Result<T, impl ToString>, words: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(words.iter().all(|word| message.contains(word)), "{message:?} lacks some of {words:?}");
}

pub async fn until(condition: impl Fn() -> bool) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !condition() {
        assert!(Instant::now() < deadline, "the condition never held");
        tokio::time::sleep(Duration::from_millis(5)).await;
    }
}

pub struct Machine {
    pub home: TempDir,
    pub hub: Hub,
}

impl Machine {
    pub fn with(vars: &[(&str, &str)]) -> Self {
        Self::tuned(vars, |_| ())
    }

    pub fn tuned(vars: &[(&str, &str)], tune: impl FnOnce(&mut HubConfig)) -> Self {
        let home = TempDir::new().unwrap();
        let var = |name: &str| match vars.iter().find(|(key, _)| *key == name) {
            Some((_, value)) => Some(value.into()),
            None => (name == "HOME").then(|| home.path().into()),
        };
        let mut config = HubConfig::from_vars(var, home.path());
        config.retry_delay = Duration::from_millis(1);
        tune(&mut config);
        Self { hub: Hub::new(config), home }
    }

    pub fn online(endpoint: &str) -> Self {
        Self::with(&[("HF_ENDPOINT", endpoint)])
    }

    pub fn offline() -> Self {
        Self::with(&[("EXO_OFFLINE", "TRUE")])
    }

    pub fn path(&self, relative: &str) -> PathBuf {
        self.home.path().join(relative)
    }

    /// The model's folder in the default root.
    pub fn dir(&self) -> PathBuf {
        self.path("models").join(FOLDER)
    }

    pub fn partial_length(&self, name: &str) -> u64 {
        self.dir().join(format!("{name}.partial")).metadata().map_or(0, |file| file.len())
    }

    pub async fn download(&self) -> exo_hub::Result<PathBuf> {
        self.hub.download(&model(), &Need::All).await
    }
}
