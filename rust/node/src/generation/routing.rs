//! Finds the runner for a request, waiting for an instance or asking for one as need be.

use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_cluster::timing::{COMMAND_DEADLINE, DISCOVERY_WAIT, TICK};
use exo_cluster::{Command, Intent, Machine, Refusal, failure};
use exo_types::generation::{ErrorKind, GenerationError, GenerationRequest, Prompt};
use exo_types::{CommandId, Instance, InstanceId, ModelCard, ModelId, ModelTask, NodeId, RunnerId};

use super::affinity::Fingerprint;
use crate::driver::Driver;
use crate::error::{NodeError, Result};
use crate::instances::intent_for;

/// For an instance that is downloading or loading.
const LOAD_LIMIT: Duration = Duration::from_secs(30 * 60);
/// For an instance that has lost its nodes to find others.
const ROOM_LIMIT: Duration = Duration::from_secs(10);
/// For models that were loaded on demand to fall idle and give way.
const BUSY_LIMIT: Duration = Duration::from_secs(120);
/// An instance that has a whole prompt cached is as good as one with this many fewer requests.
const CACHED_PROMPT_WORTH: usize = 3;

/// Rank 0 of an instance that is ready.
pub(crate) struct Target {
    pub node: NodeId,
    pub runner: RunnerId,
    instance: Arc<Instance>,
}

impl Target {
    pub fn is_alive(&self, machine: &Machine) -> bool {
        let state = &machine.replica().state;
        state.runners.contains_key(&self.runner) && failure(state, &self.instance).is_none()
    }
}

/// An instance of the model, as far as a request is concerned; the best first.
enum Prospect {
    Ready(Target),
    Coming,
    Waiting(String),
}

pub(super) struct Router<'a> {
    pub card: Arc<ModelCard>,
    driver: &'a Arc<Driver>,
    command: &'a CommandId,
    prompt: Fingerprint,
    /// The serial of the instance that this request last counted on.
    relied_on: Option<CommandId>,
}

impl<'a> Router<'a> {
    pub async fn new(
        driver: &'a Arc<Driver>,
        command: &'a CommandId,
        request: &GenerationRequest,
    ) -> Result<Self> {
        let name = &request.model;
        let mut card = driver.resolve(name).await;
        if matches!(card, Err(NodeError::NotFound(_))) && await_peers(driver).await {
            card = driver.resolve(name).await;
        }
        let card = card.map_err(|error| match error {
            NodeError::NotFound(reason) => not_found(format!("{reason}{}", how_to_get(name))),
            NodeError::Invalid(reason) => GenerationError::invalid("model", reason).into(),
            other => other,
        })?;
        let (task, lack) = match request.prompt {
            Prompt::Embed(_) => (ModelTask::TextEmbedding, "is not an embedding model"),
            _ => (ModelTask::TextGeneration, "does not generate text"),
        };
        if !card.tasks.contains(&task) {
            let reason = format!("{} {lack}", card.model_id);
            return Err(GenerationError::invalid("model", reason).into());
        }
        let cached = request.use_prefix_cache.then(|| Fingerprint::of(&request.prompt));
        Ok(Self { card, driver, command, prompt: cached.unwrap_or_default(), relied_on: None })
    }

    pub async fn find(&mut self) -> Result<Target> {
        let (start, model) = (Instant::now(), self.card.model_id.clone());
        let mut changes = self.driver.version.subscribe();
        let mut homeless_since = None;
        loop {
            changes.mark_unchanged();
            let (limit, obstacle) = match self.driver.read(|machine| self.best(machine)) {
                Some((prospect, serial)) => {
                    self.relied_on = Some(serial);
                    match prospect {
                        Prospect::Ready(target) => return Ok(target),
                        Prospect::Coming => (None, format!("{model} is still loading")),
                        Prospect::Waiting(reason) => {
                            (Some(ROOM_LIMIT), format!("{model} is waiting for nodes: {reason}"))
                        }
                    }
                }
                None => match self.load().await? {
                    None => (None, format!("{model} does not stay loaded")),
                    Some(reason) => (Some(BUSY_LIMIT), reason),
                },
            };
            homeless_since = limit.map(|_| homeless_since.unwrap_or_else(Instant::now));
            if start.elapsed() > LOAD_LIMIT || homeless_since.map(|it| it.elapsed()) > limit {
                return Err(NodeError::Unavailable(obstacle));
            }
            _ = tokio::time::timeout(TICK, changes.changed()).await;
        }
    }

    /// The ready instance that is least busy and has most of the prompt cached, or else one worth
    /// waiting for, and its serial.
    fn best(&self, machine: &Machine) -> Option<(Prospect, CommandId)> {
        let mut requests = self.driver.requests.open.lock();
        let mut affinity = self.driver.requests.affinity.lock();
        let state = &machine.replica().state;
        let load = |target: &Target| {
            let tasks = state.tasks.values();
            let known = tasks.filter(|task| task.instance_id == target.instance.instance_id);
            // The state lags, so a burst from this node would all go to one instance.
            let own = requests.values().filter(|it| it.runner.as_ref() == Some(&target.runner));
            known.count().max(own.count())
        };
        let intents = machine.replica().intents.values();
        let intents = intents.filter(|intent| intent.card.model_id == self.card.model_id);
        let prospects = intents.filter_map(|it| Some((prospect(machine, &it.instance_id)?, it)));
        let (best, intent) = prospects.min_by_key(|(prospect, intent)| match prospect {
            Prospect::Ready(target) => (
                0,
                only_prefills(machine, &intent.instance_id),
                100 * load(target)
                    + CACHED_PROMPT_WORTH
                        * (100 - affinity.percent_known(&target.runner, &self.prompt)),
                target.node != self.driver.id,
            ),
            Prospect::Coming => (1, false, 0, false),
            Prospect::Waiting(_) => (2, false, 0, false),
        })?;
        if let (Prospect::Ready(target), Some(open)) = (&best, requests.get_mut(self.command)) {
            open.runner = Some(target.runner.clone());
            affinity.remember(&target.runner, &self.prompt);
        }
        Some((best, intent.serial.clone()))
    }

    /// Asks for an instance. Returns the reason if other models must fall idle first.
    async fn load(&self) -> Result<Option<String>> {
        let (driver, model) = (self.driver, &self.card.model_id);
        // An instance that failed for good has more to say than that its files are missing.
        let has_failed = driver.read(|machine| {
            machine.replica().intents.values().any(|intent| intent.card.model_id == *model)
        });
        if !has_failed && self.relied_on.is_none() && !driver.is_downloaded(model).await? {
            if await_peers(driver).await {
                return Ok(None);
            }
            let message = format!("No instance found for model {model}, and it is not downloaded");
            return Err(not_found(message + &how_to_get(model.as_str())));
        }
        let card = driver.with_profile(ModelCard::clone(&self.card)).await;
        let intent = Arc::new(Intent { on_demand: true, ..intent_for(card) });
        let command = Command { intent, layout: None, replaces: self.relied_on.clone() };
        match driver.command(command).await? {
            Ok(_) => Ok(None),
            Err(busy @ Refusal::Busy(_)) => {
                // Busy models change the state all the time, and each try is a placement.
                tokio::time::sleep(TICK / 5).await;
                Ok(Some(busy.to_string()))
            }
            Err(Refusal::Failed(why)) => {
                Err(NodeError::Unavailable(format!("{model} failed: {why}")))
            }
            Err(refusal) => Err(refusal.into()),
        }
    }
}

pub(crate) fn ready(machine: &Machine, id: &InstanceId) -> Option<Target> {
    match prospect(machine, id)? {
        Prospect::Ready(target) => Some(target),
        _ => None,
    }
}

/// Unset for an instance that has failed for good.
fn prospect(machine: &Machine, id: &InstanceId) -> Option<Prospect> {
    let state = &machine.replica().state;
    let Some(instance) = state.instances.get(id) else {
        return Some(Prospect::Waiting(state.waiting_instances.get(id)?.reason.clone()));
    };
    if failure(state, instance).is_some_and(|failure| failure.permanent) {
        return None;
    }
    if !state.is_serving(instance) || !instance.nodes().all(|it| state.topology.contains(it)) {
        return Some(Prospect::Coming);
    }
    let first = *instance.ranks().first()?;
    let (node, runner) = (first.node.clone(), first.runner.clone());
    Some(Prospect::Ready(Target { node, runner, instance: instance.clone() }))
}

fn only_prefills(machine: &Machine, id: &InstanceId) -> bool {
    let links = || machine.replica().state.instance_links.values();
    links().any(|link| link.prefill_instances.contains(id))
        && !links().any(|link| link.decode_instances.contains(id))
}

/// A node that has just started or changed master may not yet know what its peers have. Returns
/// whether there was anything to wait for, and it came.
async fn await_peers(driver: &Driver) -> bool {
    let is_settled = |machine: &Machine| machine.is_synced() && driver.uptime() >= DISCOVERY_WAIT;
    !driver.read(is_settled) && driver.wait_for(COMMAND_DEADLINE, is_settled).await
}

fn not_found(message: String) -> NodeError {
    let error = GenerationError::new(ErrorKind::ModelNotFound, message);
    GenerationError { param: Some("model".into()), ..error }.into()
}

fn how_to_get(name: &str) -> String {
    match ModelId::new(name) {
        Ok(model) if name.contains('/') => {
            format!(". Get it with `exo pull {model}` or POST /place_instance")
        }
        _ => ". GET /v1/models lists the known models".into(),
    }
}
