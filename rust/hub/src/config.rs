//! Settings, as the environment gives them.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::time::Duration;

use exo_types::switch;

use crate::{Folders, HubError, Result};

const SWITCHES: [&str; 4] =
    ["EXO_OFFLINE", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_IMPLICIT_TOKEN", "EXO_ENABLE_IMAGE_MODELS"];

/// Looks a variable up; an empty one counts as unset.
struct Env<F>(F);

impl<F: Fn(&str) -> Option<OsString>> Env<F> {
    fn get(&self, name: &str) -> Option<OsString> {
        self.0(name).filter(|value| !value.is_empty())
    }

    fn text(&self, name: &str) -> Option<String> {
        Some(self.get(name)?.to_str()?.trim().to_owned())
    }

    fn either_case(&self, name: &str) -> Option<String> {
        self.text(name).or_else(|| self.text(&name.to_ascii_lowercase()))
    }

    fn switch(&self, name: &str) -> Result<bool> {
        let value = self.get(name).unwrap_or_default();
        match switch::parse(name, &value.to_string_lossy()) {
            Ok(is_on) => Ok(is_on.unwrap_or(false)),
            Err(error) => Err(HubError::invalid(error.to_string())),
        }
    }

    /// A value that [`check_switches`] refuses counts as on, which sends the Hub nothing more.
    fn flag(&self, name: &str) -> bool {
        debug_assert!(SWITCHES.contains(&name));
        self.switch(name).unwrap_or(true)
    }

    fn home(&self) -> PathBuf {
        self.get("HOME").map(PathBuf::from).or_else(std::env::home_dir).unwrap_or_default()
    }

    /// Expands `~`, and makes the path absolute so that runners and daemons agree on it.
    fn expand(&self, path: PathBuf) -> PathBuf {
        let path = path.strip_prefix("~").map(|rest| self.home().join(rest)).unwrap_or(path);
        std::path::absolute(&path).unwrap_or(path)
    }

    fn path(&self, name: &str) -> Option<PathBuf> {
        Some(self.expand(self.get(name)?.into()))
    }

    fn path_from_home(&self, name: &str) -> Option<PathBuf> {
        let path = PathBuf::from(self.get(name)?);
        Some(self.expand(self.home().join(path.strip_prefix("~").unwrap_or(&path))))
    }

    fn paths(&self, name: &str) -> Vec<PathBuf> {
        let list = self.get(name).unwrap_or_default();
        let paths = std::env::split_paths(&list).filter(|path| !path.as_os_str().is_empty());
        paths.map(|path| self.expand(path)).collect()
    }

    fn xdg(&self, name: &str, default: &str) -> PathBuf {
        self.path(name).unwrap_or_else(|| self.home().join(default))
    }
}

/// exo's own folders.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dirs {
    pub config: PathBuf,
    pub data: PathBuf,
    pub cache: PathBuf,
}

impl Dirs {
    /// `EXO_HOME` if it is set; otherwise the XDG folders on Linux and `~/.exo` elsewhere.
    pub fn from_env() -> Self {
        Self::from_vars(|name| std::env::var_os(name), std::env::consts::OS)
    }

    /// As [`Self::from_env`], for the given variables and operating system.
    pub fn from_vars(vars: impl Fn(&str) -> Option<OsString>, os: &str) -> Self {
        let env = Env(vars);
        match env
            .path_from_home("EXO_HOME")
            .or_else(|| (os != "linux").then(|| env.home().join(".exo")))
        {
            Some(root) => Self { config: root.clone(), data: root.clone(), cache: root },
            None => Self {
                config: env.xdg("XDG_CONFIG_HOME", ".config").join("exo"),
                data: env.xdg("XDG_DATA_HOME", ".local/share").join("exo"),
                cache: env.xdg("XDG_CACHE_HOME", ".cache").join("exo"),
            },
        }
    }
}

/// Refuses any of this crate's switches that is neither on nor off.
pub fn check_switches(vars: impl Fn(&str) -> Option<OsString>) -> Result<()> {
    let env = Env(vars);
    SWITCHES.iter().try_for_each(|name| env.switch(name).map(drop))
}

/// Whether the variables forbid requests to the Hub.
pub fn is_offline(vars: impl Fn(&str) -> Option<OsString>) -> bool {
    let env = Env(vars);
    env.flag("EXO_OFFLINE") || env.flag("HF_HUB_OFFLINE")
}

#[derive(Clone)]
pub enum TokenSource {
    Given(String),
    /// Read at each request, so that logging in needs no restart.
    File(PathBuf),
    Disabled,
}

/// Not `Debug`, since it holds the token.
#[derive(Clone)]
pub struct HubConfig {
    pub folders: Folders,
    pub endpoint: String,
    /// Sent to the endpoint only, never to a host that it redirects to.
    pub token: TokenSource,
    /// Certificates to trust besides the system's.
    pub ca_file: Option<PathBuf>,
    /// For every request, except to the hosts in the comma-separated `no_proxy`.
    pub proxy: Option<String>,
    pub no_proxy: String,
    /// Makes no request to the Hub. Peers are still asked.
    pub offline: bool,
    /// Replaces the cards that are built in.
    pub resources_dir: Option<PathBuf>,
    pub custom_cards_dir: PathBuf,
    pub list_image_models: bool,
    /// The wait after a first failure; it doubles with each further one.
    pub retry_delay: Duration,
    /// How long the Hub may stay silent in the middle of an answer.
    pub idle_timeout: Duration,
    /// A larger file is fetched in ranges, since the Hub's storage refuses to send 50 GB at once.
    pub max_request_bytes: u64,
}

impl HubConfig {
    /// `offline` adds to [`is_offline`].
    pub fn from_env(data_dir: &Path, offline: bool) -> Self {
        let config = Self::from_vars(|name| std::env::var_os(name), data_dir);
        Self { offline: offline || config.offline, ..config }
    }

    /// As [`Self::from_env`], for the given variables.
    pub fn from_vars(vars: impl Fn(&str) -> Option<OsString>, data_dir: &Path) -> Self {
        let env = Env(&vars);
        let hf_home = env
            .path("HF_HOME")
            .unwrap_or_else(|| env.xdg("XDG_CACHE_HOME", ".cache").join("huggingface"));
        let default_root =
            env.path("EXO_DEFAULT_MODELS_DIR").unwrap_or_else(|| data_dir.join("models"));
        let hf_cache = env.path("HF_HUB_CACHE").or_else(|| env.path("HUGGINGFACE_HUB_CACHE"));
        let token = match env.text("HF_TOKEN").or_else(|| env.text("HUGGING_FACE_HUB_TOKEN")) {
            _ if env.flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") => TokenSource::Disabled,
            Some(token) => TokenSource::Given(token),
            None => TokenSource::File(env.path("HF_TOKEN_PATH").unwrap_or(hf_home.join("token"))),
        };
        Self {
            folders: Folders::new(
                default_root,
                env.paths("EXO_MODELS_DIRS"),
                env.paths("EXO_MODELS_READ_ONLY_DIRS"),
                hf_cache.unwrap_or_else(|| hf_home.join("hub")),
                data_dir.join("linked_models"),
            ),
            endpoint: env.text("HF_ENDPOINT").unwrap_or_else(|| "https://huggingface.co".into()),
            token,
            ca_file: env.path("SSL_CERT_FILE"),
            proxy: ["HTTPS_PROXY", "HTTP_PROXY", "ALL_PROXY"]
                .iter()
                .find_map(|name| env.either_case(name)),
            no_proxy: env.either_case("NO_PROXY").unwrap_or_default(),
            offline: is_offline(&vars),
            resources_dir: env.path_from_home("EXO_RESOURCES_DIR"),
            custom_cards_dir: data_dir.join("custom_model_cards"),
            list_image_models: env.get("EXO_ENABLE_IMAGE_MODELS").is_none()
                || env.flag("EXO_ENABLE_IMAGE_MODELS"),
            retry_delay: Duration::from_millis(500),
            idle_timeout: Duration::from_secs(60),
            max_request_bytes: 16 << 30,
        }
    }
}
