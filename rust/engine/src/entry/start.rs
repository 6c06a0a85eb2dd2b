//! Chooses the service that suits a model, and starts it on rank 0.

use std::path::Path;
use std::sync::Arc;

use exo_checkpoint::diffusion::is_pipeline_folder;
use exo_models::{Backend, Model, ModelInfo, Shard};
use exo_types::generation::{ErrorKind, GenerationError};
use exo_types::runner::EngineSettings;

use crate::budget::NodeBudget;
use crate::diffusion;
use crate::embed::{Embedder, Reranker};
use crate::error::{Error, Result};
use crate::executor::{DraftModel, LoadSpec};
use crate::generate::Leader;
use crate::progress::ProgressMeter;
use crate::ring::{Packet, Ring};
use crate::service::{AnyClient, EventLoop, Service};

pub(super) type PacketSink = Box<dyn Fn(Packet) + Send + Sync>;

pub(super) struct Setup<'a> {
    pub(super) folder: &'a Path,
    pub(super) backend: &'a Backend,
    pub(super) settings: &'a EngineSettings,
    pub(super) draft_model: DraftModel<'a>,
    /// Unset for a model in the caller's own process.
    pub(super) node: Option<&'a dyn NodeLink>,
}

/// What a runner adds to the start.
pub(super) trait NodeLink {
    fn progress(&self) -> ProgressMeter;
    fn budget(&self) -> &NodeBudget;
    /// Meets the other ranks, if there are any, and says which part of the model is this rank's.
    fn connect(&self, deliver: PacketSink, backend: &Backend) -> Result<(Option<Ring>, Shard)>;
    fn on_loading(&self, layers_loaded: usize, total_layers: usize);
    /// Every weight is evaluated.
    fn on_loaded(&self, info: &ModelInfo, backend: &Backend) -> Result<()>;
}

pub(super) struct Started {
    pub(super) client: Arc<dyn AnyClient>,
    pub(super) info: ModelInfo,
    /// Runs the event loop on this thread, until it is stopped or fails.
    pub(super) serve: Box<dyn FnOnce() -> Result<()>>,
}

/// A new kind of work gets its branch here.
pub(super) fn start(setup: &Setup<'_>) -> Result<Started> {
    if is_pipeline_folder(setup.folder) {
        return start_service::<diffusion::Leader>(setup);
    }
    match Model::embedding_settings(setup.folder) {
        Ok(Some(settings)) if settings.scorer.is_some() => start_service::<Reranker>(setup),
        Ok(Some(_)) => start_service::<Embedder>(setup),
        // Loading the model says best what is wrong with a folder.
        Ok(None) | Err(_) => start_service::<Leader>(setup),
    }
}

fn start_service<S: Service>(setup: &Setup<'_>) -> Result<Started> {
    let Setup { folder, backend, settings, draft_model, node } = *setup;
    let event_loop = EventLoop::<S>::new(node.map(|node| node.progress()).unwrap_or_default());
    let (ring, shard) = match node {
        Some(node) => node.connect(Box::new(event_loop.packet_sink()), backend)?,
        None => (None, Shard::default()),
    };
    let on_progress = &|layers_loaded, total_layers| {
        if let Some(node) = node {
            node.on_loading(layers_loaded, total_layers);
        }
    };
    let node_budget = node.map(|node| node.budget());
    let spec = LoadSpec { folder, backend, shard, settings, draft_model, node_budget, on_progress };
    let (loaded, info) = S::load(spec)?;
    if let Some(node) = node {
        node.on_loaded(&info, backend)?;
    }

    let (mut service, preprocessor) = S::start(loaded, ring, settings, &event_loop)?;
    let has_node = node.is_some();
    if let Some(budget) = node_budget {
        service.warm_up(&event_loop)?;
        budget.subscribe(Box::new(event_loop.budget_sink()));
        event_loop.run_until_idle(&mut service)?;
    }
    let client = Arc::new(event_loop.client(preprocessor));
    let serve = Box::new(move || {
        let error = event_loop.run(&mut service);
        // A node resumes its requests on another runner, which a failure sent here would prevent.
        if !has_node {
            service.fail_all(&GenerationError::new(ErrorKind::Internal, error.to_string()));
        }
        if matches!(error, Error::Stopped) { Ok(()) } else { Err(error) }
    });
    Ok(Started { client, info, serve })
}
