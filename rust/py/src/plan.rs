//! `exo_rs.Plan`: a placement in a form that reads well in a notebook.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use exo_cluster::placement::{Placement, Placer, Request, needs};
use exo_hub::{Dirs, ErrorKind, Hub, HubConfig};
use exo_types::json::Camel;
use exo_types::runner::Split;
use exo_types::{Instance, InstanceId, Memory, ModelCard, PlaceInstance, Rank, State};
use pyo3::prelude::*;
use pyo3_stub_gen::derive::{gen_stub_pyclass, gen_stub_pymethods};
use serde_json::{Value, json};

use crate::error::{Error, Kind};
use crate::json::{Json, parse};

/// One way to run a model on a cluster, from `State.plan` or `State.plans`. Nothing is loaded.
#[gen_stub_pyclass]
#[pyclass(frozen, module = "exo_rs")]
pub(crate) struct Plan {
    instance: Instance,
    /// The predicted speed of one reply at a time; 0 for an image model, as is `context_tokens`.
    #[pyo3(get)]
    tokens_per_second: f64,
    /// The longest conversation for which every node has room.
    #[pyo3(get)]
    context_tokens: u32,
    /// For an image model, the predicted time of a picture's steps at the default size and quality.
    #[pyo3(get)]
    seconds_per_image: Option<f64>,
}

#[gen_stub_pymethods]
#[pymethods]
impl Plan {
    /// "Pipeline" or "Tensor".
    #[getter]
    fn sharding(&self) -> String {
        format!("{:?}", self.instance.sharding())
    }

    /// "MlxRing", or "MlxJaccl" for RDMA.
    #[getter]
    fn instance_meta(&self) -> String {
        format!("{:?}", self.instance.meta())
    }

    /// The nodes' ids, in the order of their ranks.
    #[getter]
    fn nodes(&self) -> Vec<String> {
        self.instance.ranks().iter().map(|rank| rank.node.to_string()).collect()
    }

    /// The bytes that each node would set aside, for weights, cache and scratch.
    #[getter]
    fn memory(&self) -> BTreeMap<String, u64> {
        needs(&self.instance).into_iter().map(|(node, bytes)| (node.to_string(), bytes)).collect()
    }

    /// What `Node.create_instance` and `POST /instance` take.
    #[getter]
    fn instance(&self) -> Json<Value> {
        Json(json!(Camel(&self.instance)))
    }

    fn __repr__(&self) -> String {
        let memory = needs(&self.instance);
        let describe = |rank: &Rank<'_>| {
            let share = match rank.shard.split() {
                Split::Pipeline { layers } | Split::Cfg { layers } => {
                    format!("{} layers", layers.len())
                }
                Split::Tensor { shares } => {
                    let (own, all) = (shares[rank.shard.device_rank], shares.iter().sum::<u32>());
                    format!("{own}/{all} of each layer")
                }
            };
            format!("{:.16} {share} in {}", rank.node, Memory::from(memory[rank.node]))
        };
        let ranks: Vec<_> = self.instance.ranks().iter().map(describe).collect();
        let (sharding, meta) = (self.sharding(), self.instance_meta());
        let speed = match self.seconds_per_image {
            Some(seconds) => format!("{seconds:.1} s a picture"),
            None => format!("{:.1} tokens/s", self.tokens_per_second),
        };
        format!("<Plan: {speed}, {sharding} on {meta}: {}>", ranks.join(", "))
    }
}

impl Plan {
    pub fn best(state: &State, command: PlaceInstance) -> Result<Self, Error> {
        let request =
            Request::new(command, InstanceId::from_random(rand::random()), rand::random());
        let placed = Placer::new(state).place(&request).map_err(|it| Kind::Placement.error(it))?;
        let Placement { instance, tokens_per_second, context_tokens, seconds_per_image, .. } =
            placed;
        Ok(Self { instance, tokens_per_second, context_tokens, seconds_per_image })
    }

    /// Fastest first.
    pub fn all(state: &State, card: &Arc<ModelCard>) -> Vec<Self> {
        let previews = Placer::new(state).previews(card, &BTreeSet::new(), rand::random());
        let plans = previews.into_iter().filter_map(|preview| {
            let instance = preview.instance?;
            // A lone rank is the same pipeline whatever was asked for.
            let is_as_asked =
                (instance.sharding(), instance.meta()) == (preview.sharding, preview.instance_meta);
            is_as_asked.then_some(Self {
                instance,
                tokens_per_second: preview.tokens_per_second.unwrap_or(0.0),
                context_tokens: preview.context_tokens.unwrap_or(0),
                seconds_per_image: preview.seconds_per_image,
            })
        });
        let mut plans: Vec<_> = plans.collect();
        let speed = |plan: &Self| plan.seconds_per_image.map_or(plan.tokens_per_second, f64::recip);
        plans.sort_by(|a, b| speed(b).total_cmp(&speed(a)));
        plans
    }
}

/// A `context_length` argument, which Python lets be negative or huge.
pub(crate) fn context_tokens(given: Option<i64>) -> PyResult<Option<u32>> {
    let Some(tokens) = given else { return Ok(None) };
    let refuse = |_| Kind::InvalidRequest.raise(format!("context_length cannot be {tokens}"));
    u32::try_from(tokens).map(Some).map_err(refuse)
}

/// A card as it is given, or the one that a name stands for here or in the state.
pub(crate) fn card(
    py: Python<'_>,
    state: &State,
    model: Value,
    context_length: Option<i64>,
) -> PyResult<Arc<ModelCard>> {
    let card = find_card(py, state, model)?.with_context_limit(context_tokens(context_length)?);
    card.map_err(|reason| Kind::InvalidRequest.raise(reason))
}

fn find_card(py: Python<'_>, state: &State, model: Value) -> PyResult<Arc<ModelCard>> {
    let Value::String(name) = model else {
        let card: ModelCard = parse("model", model)?;
        card.validate().map_err(|cause| Kind::InvalidRequest.raise(cause))?;
        return Ok(Arc::new(card));
    };
    let custom: Vec<_> = state.custom_model_cards.values().map(|it| (**it).clone()).collect();
    let hub = || Hub::new(HubConfig::from_env(&Dirs::from_env().data, true));
    py.detach(|| hub().resolve(&name, &custom)).map(Arc::new).map_err(|error| match error.kind() {
        ErrorKind::NotFound => Kind::ModelNotFound.raise(error),
        _ => Kind::InvalidRequest.raise(error),
    })
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Plan>()
}
