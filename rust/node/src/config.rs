//! What a node is told at its start, and the environment variables behind the defaults.

use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use exo_net::NetConfig;
use exo_types::runner::{DiskCacheSettings, EngineSettings, MAX_DRAFT_TOKENS};
use exo_types::{Backend, KeepAlive, MAX_NODE_NAME_CHARS, NodeId, switch};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{NodeError, Result};
use crate::names;

const DEFAULT_NAMESPACE: &str = "exo";
const DEFAULT_ZENOH_PORT: u16 = 52414;
const DEFAULT_DISCOVERY_PORT: u16 = 52413;
const DEFAULT_DISK_CACHE_GB: f64 = 10.0;
const STORAGE_FILE: &str = "storage.json";
/// Longer than the cluster's own limit, so that a blip which it rides out breaks no stream.
const LINK_SILENCE_LIMIT: Duration = Duration::from_secs(10);

/// Where a node keeps its files.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Folders {
    pub config: PathBuf,
    pub data: PathBuf,
    pub cache: PathBuf,
}

impl Folders {
    /// Follows `EXO_HOME`, and on Linux the XDG variables.
    pub fn from_env() -> Result<Self> {
        let exo_hub::Dirs { config, data, cache } = exo_hub::Dirs::from_env();
        Ok(Self { config, data, cache })
    }

    pub fn under(home: impl Into<PathBuf>) -> Self {
        let home = home.into();
        Self { config: home.clone(), data: home.clone(), cache: home }
    }

    pub fn pidfile(&self) -> PathBuf {
        self.cache.join("exo.pid")
    }

    pub fn logs(&self) -> PathBuf {
        self.cache.join("exo_log")
    }

    pub fn disk_cache(&self) -> PathBuf {
        self.cache.join("prefix_cache")
    }
}

/// Model folders and the Hub's settings are not here: `exo_hub` reads them from the environment.
#[derive(Clone, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct NodeConfig {
    pub folders: Folders,
    /// Unset, the node goes by its machine's name.
    pub node_name: Option<String>,
    pub namespace: String,
    pub zenoh_port: u16,
    pub discovery_port: u16,
    /// `HOST:PORT` of peers that multicast cannot find.
    pub bootstrap_peers: Vec<String>,
    /// Empty means every interface.
    pub interfaces: Vec<String>,
    pub cluster_key: Option<String>,
    pub force_master: bool,
    /// Without it the node runs no model and is absent from the topology.
    pub worker: bool,
    /// See `exo_cluster::Config::is_visitor`. Only exo's own commands set it.
    #[serde(rename = "_visitor", default, skip_serializing_if = "std::ops::Not::not")]
    pub visitor: bool,
    pub downloads: bool,
    pub offline: bool,
    pub batch: bool,
    pub speculation: bool,
    /// How many draft tokens a run has. Unset, that follows from measured costs.
    pub draft_tokens: Option<usize>,
    /// A small model that drafts tokens for every model with the same vocabulary.
    pub draft_model: Option<String>,
    /// The size of a cached key or value: 16, or 8.
    pub kv_bits: u32,
    /// The most that the prefix cache may take of the disk, in GB; 0 turns it off.
    pub disk_cache: f64,
    /// How long a model that was loaded on demand may be idle, unless a request says.
    pub idle_unload: Option<KeepAlive>,
    /// Whether the Responses API's responses are kept on this node's disk.
    pub store_responses: bool,
    pub max_concurrent_requests: usize,
    pub fast_synch: Option<bool>,
    pub threads: Option<usize>,
    /// Reported as the available memory, in MiB, instead of the measured figure.
    pub memory_override_mb: Option<u64>,
    pub macmon_path: Option<PathBuf>,
    /// Whether a Mac is kept from idle sleep while this node has work.
    pub keep_awake: bool,
    pub disaggregation: bool,
    /// Whether requests that this node is asked or leads are traced, and traces kept here.
    pub tracing: bool,
    /// Whether a prompt's images may be fetched from this machine or its own network.
    pub private_image_urls: bool,
    /// The program and arguments that start a runner.
    pub runner_command: Vec<String>,
    /// What the runner can compute on; empty when MLX is not installed.
    pub backends: Vec<Backend>,
}

impl NodeConfig {
    pub fn from_env() -> Result<Self> {
        Self::from_variables(Folders::from_env()?, |name| std::env::var(name).ok())
    }

    /// `from_env` with some fields replaced. A null keeps the field, and `home` sets all three
    /// folders.
    pub fn from_env_with(overrides: Map<String, Value>) -> Result<Self> {
        let mut config = Self::from_env()?;
        for (key, value) in overrides {
            if !value.is_null() {
                let refuse = |error| NodeError::Config(format!("{key}: {error}"));
                config = config.with(&key, value).map_err(refuse)?;
            }
        }
        Ok(config)
    }

    fn with(self, key: &str, value: Value) -> serde_json::Result<Self> {
        if key == "home" {
            let home: PathBuf = serde_json::from_value(value)?;
            return Ok(Self { folders: Folders::under(home), ..self });
        }
        let mut fields = serde_json::to_value(self)?;
        fields[key] = value;
        serde_json::from_value(fields)
    }

    fn from_variables(folders: Folders, lookup: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let text = |name: &str| lookup(name).filter(|value| !value.is_empty());
        let switch = |name: &str| {
            switch::parse(name, &text(name).unwrap_or_default())
                .map_err(|error| NodeError::Config(error.to_string()))
        };
        exo_hub::check_switches(|name| lookup(name).map(Into::into))
            .map_err(|error| NodeError::Config(error.to_string()))?;
        // Runners read it, but a mistake should show at the start.
        switch("EXO_WIRE_MEMORY")?;
        let peers = text("EXO_BOOTSTRAP_PEERS").unwrap_or_default();
        let peers = peers.split(',').map(str::trim).filter(|peer| !peer.is_empty());
        Ok(Self {
            folders,
            node_name: text("EXO_NODE_NAME"),
            namespace: text("EXO_ZENOH_NAMESPACE")
                .or_else(|| text("EXO_LIBP2P_NAMESPACE"))
                .unwrap_or_else(|| DEFAULT_NAMESPACE.into()),
            zenoh_port: DEFAULT_ZENOH_PORT,
            discovery_port: DEFAULT_DISCOVERY_PORT,
            bootstrap_peers: peers.map(String::from).collect(),
            interfaces: Vec::new(),
            cluster_key: text("EXO_CLUSTER_KEY"),
            force_master: false,
            worker: true,
            visitor: false,
            downloads: true,
            offline: exo_hub::is_offline(|name| lookup(name).map(Into::into)),
            speculation: true,
            draft_tokens: number("EXO_DRAFT_TOKENS", text)?,
            draft_model: None,
            kv_bits: 16,
            disk_cache: gigabytes("EXO_DISK_CACHE", text)?.unwrap_or(DEFAULT_DISK_CACHE_GB),
            idle_unload: text("EXO_IDLE_UNLOAD")
                .map(|value| value.parse())
                .transpose()
                .map_err(|error| NodeError::Config(format!("EXO_IDLE_UNLOAD: {error}")))?,
            store_responses: switch("EXO_STORE_RESPONSES")?.unwrap_or(true),
            batch: !switch("EXO_NO_BATCH")?.unwrap_or(false),
            max_concurrent_requests: number("EXO_MAX_CONCURRENT_REQUESTS", text)?
                .unwrap_or(EngineSettings::default().max_concurrent_requests),
            fast_synch: switch("EXO_FAST_SYNCH")?,
            threads: number("EXO_THREADS", text)?,
            memory_override_mb: number("OVERRIDE_MEMORY_MB", text)?,
            macmon_path: text("EXO_MACMON_PATH").map(PathBuf::from),
            keep_awake: switch("EXO_KEEP_AWAKE")?.unwrap_or(true),
            disaggregation: switch("ENABLE_DISAGGREGATION")?.unwrap_or(false),
            tracing: switch("EXO_TRACING_ENABLED")?.unwrap_or(false),
            private_image_urls: switch("EXO_ALLOW_PRIVATE_IMAGE_URLS")?.unwrap_or(false),
            runner_command: Vec::new(),
            backends: Vec::new(),
        })
    }

    pub(crate) fn validate(&self) -> Result<()> {
        let problem = if self.max_concurrent_requests == 0 {
            "max_concurrent_requests (EXO_MAX_CONCURRENT_REQUESTS) must be at least 1"
        } else if !self.node_name.as_deref().is_none_or(names::is_usable) {
            &format!(
                "node_name (--node-name, EXO_NODE_NAME) must be one line of 1 to \
                 {MAX_NODE_NAME_CHARS} characters"
            )
        } else if self.threads == Some(0) {
            "threads (--threads, EXO_THREADS) must be at least 1"
        } else if self.draft_tokens.is_some_and(|count| !(1..=MAX_DRAFT_TOKENS).contains(&count)) {
            &format!("draft_tokens (EXO_DRAFT_TOKENS) must be between 1 and {MAX_DRAFT_TOKENS}")
        } else if !matches!(self.kv_bits, 8 | 16) {
            "kv_bits (--kv-bits) must be 8 or 16"
        } else if self.disk_cache < 0.0 {
            "disk_cache (--disk-cache) must be 0 or more"
        } else if self.runner_command.is_empty() && !self.backends.is_empty() {
            "a node with a back end needs a runner_command"
        } else {
            return Ok(());
        };
        Err(NodeError::Config(problem.into()))
    }

    pub(crate) fn net_config(&self, id: &NodeId) -> NetConfig {
        NetConfig {
            port: self.zenoh_port,
            discovery_port: self.discovery_port,
            interfaces: self.interfaces.clone(),
            bootstrap_peers: self.bootstrap_peers.clone(),
            cluster_key: self.cluster_key.clone(),
            silence_limit: LINK_SILENCE_LIMIT,
            storage_file: Some(self.folders.data.join(STORAGE_FILE)),
            ..NetConfig::new(id.as_str(), &self.namespace)
        }
    }

    pub(crate) fn engine_settings(&self, memory_budget: Option<u64>) -> EngineSettings {
        let max_bytes = (self.disk_cache * 1e9) as u64;
        let disk_cache = DiskCacheSettings { folder: self.folders.disk_cache(), max_bytes };
        EngineSettings {
            disk_cache: (max_bytes > 0).then_some(disk_cache),
            threads: self.threads,
            max_concurrent_requests: if self.batch { self.max_concurrent_requests } else { 1 },
            memory_budget,
            fast_synch: self.fast_synch,
            speculation: self.speculation,
            draft_tokens: self.draft_tokens,
            kv_8bit: self.kv_bits == 8,
            ..EngineSettings::default()
        }
    }
}

fn number<T: FromStr>(name: &str, text: impl Fn(&str) -> Option<String>) -> Result<Option<T>> {
    let parse = |value: String| {
        let refuse = |_| NodeError::Config(format!("{name} must be a whole number, not {value:?}"));
        value.trim().parse().map_err(refuse)
    };
    text(name).map(parse).transpose()
}

fn gigabytes(name: &str, text: impl Fn(&str) -> Option<String>) -> Result<Option<f64>> {
    let parse = |value: String| {
        let size = value.trim().parse::<f64>().ok().filter(|size| size.is_finite() && *size >= 0.0);
        size.ok_or_else(|| {
            NodeError::Config(format!("{name} must be a number of GB, 0 or more, not {value:?}"))
        })
    };
    text(name).map(parse).transpose()
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn config(variables: &[(&str, &str)]) -> Result<NodeConfig> {
        NodeConfig::from_variables(Folders::under("/home"), |name| {
            variables.iter().find(|(key, _)| *key == name).map(|(_, value)| value.to_string())
        })
    }

    #[test]
    fn variables_set_the_defaults() {
        let config = config(&[
            ("EXO_LIBP2P_NAMESPACE", "lab"),
            ("EXO_BOOTSTRAP_PEERS", "a:1, b:2,"),
            ("EXO_OFFLINE", "TRUE"),
            ("ENABLE_DISAGGREGATION", "1"),
            ("EXO_NO_BATCH", "yes"),
            ("EXO_FAST_SYNCH", "false"),
        ])
        .unwrap();
        assert_eq!(config.namespace, "lab");
        assert_eq!(config.bootstrap_peers, ["a:1", "b:2"]);
        assert!(config.offline && config.disaggregation);
        let settings = config.engine_settings(None);
        assert_eq!((settings.max_concurrent_requests, settings.fast_synch), (1, Some(false)));
    }

    #[test]
    fn the_disk_cache_is_on_unless_its_size_is_zero() {
        let max_bytes = |size| {
            let config = config(&[("EXO_DISK_CACHE", size)])?;
            Ok::<_, NodeError>(config.engine_settings(None).disk_cache.map(|it| it.max_bytes))
        };
        assert_eq!(max_bytes(""), Ok(Some(10_000_000_000)));
        assert_eq!(max_bytes("0.5"), Ok(Some(500_000_000)));
        assert_eq!(max_bytes("0"), Ok(None));
        assert!(["-1", "nan", "inf", "2GB"].into_iter().all(|size| max_bytes(size).is_err()));
    }

    #[test]
    fn idle_unload_is_off_unless_a_duration_is_given() {
        let minute = Some(KeepAlive::For(Duration::from_secs(60)));
        assert_eq!(config(&[]).unwrap().idle_unload, None);
        assert_eq!(config(&[("EXO_IDLE_UNLOAD", "1m")]).unwrap().idle_unload, minute);
        assert_eq!(
            config(&[]).unwrap().with("idle_unload", json!(60)).unwrap().idle_unload,
            minute
        );
        let error = config(&[("EXO_IDLE_UNLOAD", "soon")]).err().unwrap().to_string();
        assert!(error.starts_with("EXO_IDLE_UNLOAD: \"soon\" is not a duration"), "{error}");
    }

    #[test]
    fn a_name_is_one_short_line() {
        let is_taken = |name: &str| config(&[("EXO_NODE_NAME", name)]).unwrap().validate().is_ok();
        assert!(["Zoë's Mac (attic)", &"é".repeat(64)].into_iter().all(is_taken));
        assert!(![" ", "a\nb", "\u{1b}[2J", &"x".repeat(65)].into_iter().any(is_taken));
    }

    #[test]
    fn bad_values_are_named() {
        let error = config(&[("EXO_THREADS", "many")]).err().unwrap();
        assert_eq!(error.to_string(), "EXO_THREADS must be a whole number, not \"many\"");
        assert!(config(&[("EXO_THREADS", "0")]).unwrap().validate().is_err());
        let drafts = |count| config(&[("EXO_DRAFT_TOKENS", count)]).unwrap().validate().is_ok();
        assert_eq!(["0", "1", "7", "8"].map(drafts), [false, true, true, false]);
        let error = config(&[]).unwrap().with("zenoh_prot", json!(1)).err().unwrap();
        assert!(error.to_string().contains("unknown field `zenoh_prot`"));
    }
}
