//! `Model.load`: finds or downloads a model's files, and starts its engine.

use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};
use std::time::Duration;

use exo_engine::LocalEngine;
use exo_hub::{Dirs, Hub, HubConfig};
use exo_types::runner::EngineSettings;
use exo_types::{ModelCard, ModelId};
use parking_lot::Mutex;
use pyo3::prelude::*;
use pyo3_stub_gen::derive::gen_stub_pymethods;

use super::Model;
use crate::download::{download, hub_error};
use crate::error::Kind;
use crate::runner::locate_mlx;
use crate::runtime::blocking;

/// A draft head only adds speed, so a load gives up on one whose download stalls for this long.
const DRAFT_HEAD_PATIENCE: Duration = Duration::from_secs(5);

/// Stopped before the interpreter exits, since MLX must not be torn down in the middle of a step.
static ENGINES: Mutex<Vec<Weak<LocalEngine>>> = Mutex::new(Vec::new());

#[gen_stub_pymethods]
#[pymethods]
impl Model {
    /// Loads a folder, a GGUF file, a Hub id or a short name such as "smollm2-135m", downloading if
    /// need be. A LoRA adapter loads with the base that it names.
    ///
    /// `adapter` is the folder or Hub id of a LoRA adapter from PEFT or mlx-lm, to apply to `model`.
    /// `threads` defaults to every core. `kernels` overrides `EXO_CPU_KERNELS`: "on", "off" or an
    /// instruction set. `memory_budget` bounds weights and caches together, in bytes. `kv_bits` is
    /// 16 or 8. `draft` names a small model with the same vocabulary, which drafts tokens.
    /// `draft_head` is the folder of a multi-token prediction head that is published apart.
    /// Up to `max_concurrent_requests` replies share a step, and the rest wait.
    #[staticmethod]
    #[pyo3(signature = (model, *, adapter=None, threads=None, kernels=None, memory_budget=None, kv_bits=16, draft=None, draft_head=None, offline=false, max_concurrent_requests=8))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keyword arguments")]
    fn load(
        py: Python<'_>,
        model: PathBuf,
        adapter: Option<PathBuf>,
        threads: Option<usize>,
        kernels: Option<String>,
        memory_budget: Option<u64>,
        kv_bits: u32,
        draft: Option<PathBuf>,
        draft_head: Option<PathBuf>,
        offline: bool,
        max_concurrent_requests: usize,
    ) -> PyResult<Self> {
        if threads.is_some_and(|count| !(1..=1024).contains(&count)) {
            return Err(Kind::InvalidRequest.raise("threads must be between 1 and 1024"));
        }
        if max_concurrent_requests == 0 {
            return Err(Kind::InvalidRequest.raise("max_concurrent_requests must be at least 1"));
        }
        if !matches!(kv_bits, 8 | 16) {
            return Err(
                Kind::InvalidRequest.raise(format!("kv_bits must be 8 or 16, not {kv_bits}"))
            );
        }
        let location = locate_mlx(py)?.map_err(|remedy| Kind::Unavailable.raise(remedy))?;
        let own_name = model.to_string_lossy().into_owned();
        let adapter = adapter.map(|adapter| adapter.to_string_lossy().into_owned());
        let Files { name, folder, adapter_dir } = Files::fetch(py, &own_name, adapter, offline)?;
        let card = py.detach(|| find_card(&name, &folder));
        let tower_dir = fetch_part(
            py,
            name.clone(),
            "vision tower",
            ModelCard::tower_repo,
            Duration::MAX,
            offline,
        )?;
        let head_repo = |card: &ModelCard| card.draft_head_repo.clone();
        let draft_head_dir = match draft_head {
            Some(folder) if !folder.is_dir() => {
                let message =
                    format!("draft_head must be a folder, and {} is not", folder.display());
                return Err(Kind::InvalidRequest.raise(message));
            }
            Some(folder) => Some(folder),
            None => {
                fetch_part(py, name.clone(), "draft head", head_repo, DRAFT_HEAD_PATIENCE, offline)?
            }
        };
        let draft_model = draft
            .map(|draft| fetch(py, draft.to_string_lossy().into_owned(), offline))
            .transpose()?;
        let settings = EngineSettings {
            threads,
            memory_budget,
            draft_model,
            tower_dir,
            draft_head_dir,
            adapter_dir,
            kv_8bit: kv_bits == 8,
            max_concurrent_requests,
            ..EngineSettings::default()
        };
        let engine = blocking(py, move || LocalEngine::start(location, folder, kernels, settings))?;
        let engine = Arc::new(engine.map_err(|cause| Kind::Unavailable.raise(cause))?);
        let mut engines = ENGINES.lock();
        engines.retain(|engine| engine.strong_count() > 0);
        engines.push(Arc::downgrade(&engine));
        Ok(Self { name: own_name, card, engine })
    }
}

/// The card that a node would use for a model that was asked for as `name` and lies in `folder`.
/// A folder has one if it is called as a model's download would be. Blocks.
fn find_card(name: &str, folder: &Path) -> Option<ModelCard> {
    let hub = Hub::new(HubConfig::from_env(&Dirs::from_env().data, true));
    if folder != Path::new(name)
        && let Ok(card) = hub.resolve(name, &[])
    {
        return Some(card);
    }
    let is_its_folder =
        |id: &ModelId| folder.ends_with(id.folder_name()) || folder.ends_with(id.as_str());
    hub.cards(&[]).into_iter().find(|card| is_its_folder(&card.model_id))
}

/// Where a model's weights are, and its adapter if it has one.
struct Files {
    /// Of the model that has the weights.
    name: String,
    folder: PathBuf,
    adapter_dir: Option<PathBuf>,
}

impl Files {
    /// An adapter comes first, since it is small and may rule its base out.
    fn fetch(
        py: Python<'_>,
        model: &str,
        adapter: Option<String>,
        offline: bool,
    ) -> PyResult<Self> {
        let given_base = adapter.is_some().then(|| model.to_owned());
        let first = adapter.unwrap_or_else(|| model.to_owned());
        let folder = fetch(py, first.clone(), offline)?;
        let dir = folder.clone();
        let base = download(py, move |go_on| {
            exo_hub::find_base_blocking(&first, &dir, given_base.as_deref(), offline, go_on)
        })?;
        Ok(match base.map_err(hub_error)? {
            None => Self { name: model.to_owned(), folder, adapter_dir: None },
            Some(name) => {
                Self { folder: fetch(py, name.clone(), offline)?, name, adapter_dir: Some(folder) }
            }
        })
    }
}

fn fetch(py: Python<'_>, name: String, offline: bool) -> PyResult<PathBuf> {
    download(py, move |go_on| exo_hub::fetch_blocking(&name, offline, go_on))?.map_err(hub_error)
}

/// A model runs without a part that its card keeps elsewhere, if that cannot be had.
fn fetch_part(
    py: Python<'_>,
    name: String,
    what: &str,
    repo: fn(&ModelCard) -> Option<ModelId>,
    patience: Duration,
    offline: bool,
) -> PyResult<Option<PathBuf>> {
    let folder = download(py, move |go_on| {
        exo_hub::fetch_part_blocking(&name, repo, patience, offline, go_on)
    })?;
    let warn = |cause: &_| tracing::warn!("cannot get the {what}: {cause}");
    Ok(folder.inspect_err(warn).unwrap_or_default())
}

#[pyfunction]
pub(super) fn stop_engines(py: Python<'_>) {
    let engines = std::mem::take(&mut *ENGINES.lock());
    py.detach(|| engines.iter().filter_map(Weak::upgrade).for_each(|engine| engine.stop()));
}
