//! One blocking call from a name to a folder, for notebooks and scripts.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use exo_checkpoint::diffusion::is_pipeline_folder;
use exo_checkpoint::{ADAPTER_CONFIG, Adapter, is_adapter_folder, is_gguf};
use exo_types::{ModelCard, ModelId};

use crate::adapters::named_base;
use crate::{
    Dirs, DownloadProgress, ErrorKind, Hub, HubConfig, HubError, Need, Result, check_switches,
};

const REPORT_PERIOD: Duration = Duration::from_millis(100);

/// [`Hub::fetch_blocking`] with the environment's settings; `offline` adds to `EXO_OFFLINE`.
pub fn fetch_blocking(
    name: &str,
    offline: bool,
    on_progress: impl FnMut(&DownloadProgress) -> ControlFlow<()>,
) -> Result<PathBuf> {
    check_switches(|name| std::env::var_os(name))?;
    Hub::new(HubConfig::from_env(&Dirs::from_env().data, offline)).fetch_blocking(name, on_progress)
}

/// As [`fetch_blocking`], for a `part` of the model that its card may keep in another repository.
pub fn fetch_part_blocking(
    name: &str,
    part: impl FnOnce(&ModelCard) -> Option<ModelId>,
    patience: Duration,
    offline: bool,
    on_progress: impl FnMut(&DownloadProgress) -> ControlFlow<()>,
) -> Result<Option<PathBuf>> {
    let hub = Hub::new(HubConfig::from_env(&Dirs::from_env().data, offline));
    let repo = hub.resolve(name, &[]).ok().and_then(|card| part(&card));
    repo.map(|repo| hub.fetch_part_blocking(&repo, patience, on_progress)).transpose()
}

/// The name of the base to fetch for the adapter that was asked for as `name` and lies in `dir`:
/// the one `given`, or else its own. Unset if `dir` is no adapter and none is given. A base that
/// has yet to be downloaded is refused now if the adapter does not fit it.
pub fn find_base_blocking(
    name: &str,
    dir: &Path,
    given: Option<&str>,
    offline: bool,
    on_progress: impl FnMut(&DownloadProgress) -> ControlFlow<()>,
) -> Result<Option<String>> {
    if given.is_none() && !is_adapter_folder(dir) {
        return Ok(None);
    }
    let hub = Hub::new(HubConfig::from_env(&Dirs::from_env().data, offline));
    let adapter = Adapter::open(dir)?;
    let refuse = |reason| HubError::invalid(format!("cannot use the adapter {name}: {reason}"));
    let base = match (given, &adapter.config.base) {
        (Some(given), _) => given.to_owned(),
        // Only an adapter that was given by its path may point to another path.
        (None, Some(path)) if dir == expanded(name) && is_model_path(&expanded(path)) => {
            path.clone()
        }
        (None, _) if dir == expanded(name) => {
            named_base(&adapter.config).map_err(refuse)?.to_string()
        }
        (None, _) => {
            hub.base_of(&hub.identify(name, &hub.all_cards(&[]))?, &adapter.config)?.to_string()
        }
    };
    if is_model_path(&expanded(&base)) {
        return Ok(Some(base));
    }
    let model = hub.identify(&base, &hub.all_cards(&[]));
    // What the trainer called a folder must not pass for the short name of some other model.
    if given.is_none() && !base.contains('/') && !model.as_ref().is_ok_and(|it| it.as_str() == base)
    {
        return Err(refuse(format!("its base, {base}, is not here; load that with `adapter=`")));
    }
    if let Ok(model) = model
        && hub.folders().find(&model).is_none()
        // The download says best what is wrong with a base.
        && let Ok(description) = hub.block_on(&model, hub.describe_base(&model), on_progress)?
    {
        description.check_adapter(&adapter).map_err(refuse)?;
    }
    Ok(Some(base))
}

impl Hub {
    /// The folder for a Hub id, a short name or a path, after downloading it if need be. For a GGUF
    /// model, it may be a file.
    ///
    /// While it downloads, `on_progress` runs on this thread ten times a second. `Break` stops
    /// with [`ErrorKind::Cancelled`] and keeps what has arrived. Not to be called from async code.
    pub fn fetch_blocking(
        &self,
        name: &str,
        mut on_progress: impl FnMut(&DownloadProgress) -> ControlFlow<()>,
    ) -> Result<PathBuf> {
        let path = expanded(name);
        if is_model_path(&path) {
            return Ok(path);
        }
        let cards = self.all_cards(&[]);
        let model = match self.identify(name, &cards) {
            Ok(model) => model,
            _ if path.is_dir() => return Ok(path),
            _ if is_clearly_path(&path) => {
                let message = format!("{} is not a folder or a GGUF file", path.display());
                return Err(HubError::not_found(message));
            }
            other => other?,
        };
        let folder = self.download_blocking(&model, &Need::All, &mut on_progress);
        let folder = folder.map_err(|error| self.with_suggestion(error, name, &[]))?;
        if let Some(card) =
            cards.iter().find(|it| it.model_id == model && it.encoder_repo.is_some())
        {
            self.block_on(&model, self.add_encoder(card, &folder), on_progress)?;
        }
        Ok(folder)
    }

    /// As [`Self::fetch_blocking`], for a repository that holds a part of a model. It gives up once
    /// nothing has arrived for as long as its `patience`.
    pub fn fetch_part_blocking(
        &self,
        repo: &ModelId,
        patience: Duration,
        mut on_progress: impl FnMut(&DownloadProgress) -> ControlFlow<()>,
    ) -> Result<PathBuf> {
        let (mut bytes, mut since, mut has_stalled) = (0, Instant::now(), false);
        let folder = self.download_blocking(repo, &Need::Part, |progress| {
            let arrived = progress.downloaded.in_bytes;
            let is_being_hashed = arrived > 0 && arrived == progress.total.in_bytes;
            if arrived != bytes || is_being_hashed {
                (bytes, since) = (arrived, Instant::now());
            }
            has_stalled = since.elapsed() > patience;
            if has_stalled { ControlFlow::Break(()) } else { on_progress(progress) }
        });
        if has_stalled {
            let message = format!("nothing of {repo} has arrived for {patience:?}");
            return Err(HubError::unavailable(message));
        }
        folder
    }

    fn download_blocking(
        &self,
        model: &ModelId,
        need: &Need,
        on_progress: impl FnMut(&DownloadProgress) -> ControlFlow<()>,
    ) -> Result<PathBuf> {
        if let Some(folder) = self.folders().find_for(model, need) {
            return Ok(folder.dir);
        }
        self.block_on(model, self.download(model, need), on_progress)?
    }

    /// Runs a `download` for the model on this thread.
    pub(crate) fn block_on<T>(
        &self,
        model: &ModelId,
        download: impl Future<Output = T>,
        mut on_progress: impl FnMut(&DownloadProgress) -> ControlFlow<()>,
    ) -> Result<T> {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        let runtime = runtime
            .map_err(|error| HubError::unavailable(format!("cannot start a download: {error}")))?;
        let result = runtime.block_on(async {
            let mut download = std::pin::pin!(download);
            loop {
                if let Ok(result) = tokio::time::timeout(REPORT_PERIOD, &mut download).await {
                    return Ok(result);
                }
                if on_progress(&self.progress(model).unwrap_or_default()).is_break() {
                    return Err(HubError::new(
                        ErrorKind::Cancelled,
                        format!("the download of {model} was cancelled"),
                    ));
                }
            }
        });
        // A name lookup cannot be interrupted, and must not hold Ctrl-C up.
        runtime.shutdown_timeout(REPORT_PERIOD);
        result
    }
}

pub(crate) fn expanded(name: &str) -> PathBuf {
    let in_home = name.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    in_home.unwrap_or_else(|| name.into())
}

/// Such a path wins over a model of the same name.
pub(crate) fn is_model_path(path: &Path) -> bool {
    is_gguf(path)
        || is_pipeline_folder(path)
        || ["config.json", ADAPTER_CONFIG].iter().any(|name| path.join(name).exists())
}

pub(crate) fn is_clearly_path(path: &Path) -> bool {
    path.is_absolute() || path.starts_with(".") || path.starts_with("..") || path.exists()
}
