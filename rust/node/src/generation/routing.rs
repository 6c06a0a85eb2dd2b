//! Finds the runner for a request, waiting for an instance or asking for one as need be.

use std::sync::Arc;
use std::time::{Duration, Instant};

use exo_cluster::timing::{ARRIVAL_TIME, COMMAND_DEADLINE, DISCOVERY_WAIT, TICK};
use exo_cluster::{Command, Intent, Machine, Refusal};
use exo_types::generation::{ErrorKind, GenerationError, GenerationRequest};
use exo_types::{CommandId, InstanceId, KeepAlive, ModelCard, ModelId, ModelTask};

use super::affinity::Fingerprint;
use super::requests::Requests;
use crate::catalog::Catalog;
use crate::cluster::{Cluster, Wait};
use crate::error::{NodeError, Result};
use crate::instances::intent_for;
use crate::target::{Availability, Target, availability, task_count};

/// For an instance that is downloading or loading.
const LOAD_LIMIT: Duration = Duration::from_secs(30 * 60);
/// For an instance that has lost its nodes to find others.
const ROOM_LIMIT: Duration = Duration::from_secs(10);
/// For models that were loaded on demand to fall idle and give way.
const BUSY_LIMIT: Duration = Duration::from_secs(120);
/// An instance that has a whole prompt cached is as good as one with this many fewer requests.
const CACHED_PROMPT_WORTH: usize = 3;

/// Orders a model's instances for a request; the least is chosen.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Preference {
    /// `cost` is in hundredths of a request.
    Ready {
        only_prefills: bool,
        /// The tokens by which the request may be too long for it.
        shortfall: usize,
        cost: usize,
        is_remote: bool,
    },
    Loading,
    Unplaced,
}

/// Why there is no runner yet.
struct Obstacle {
    /// What the client is told if it lasts.
    reason: String,
    /// How long the model may have no nodes for this reason. Unset if it has some.
    unplaced_limit: Option<Duration>,
}

pub(super) struct Router<'a> {
    pub card: Arc<ModelCard>,
    /// For an instance that has to be loaded.
    pub keep_alive: Option<KeepAlive>,
    cluster: &'a Cluster,
    catalog: &'a Catalog,
    requests: &'a Requests,
    /// Unset when the model is only to be loaded.
    request: Option<&'a CommandId>,
    prompt: Fingerprint,
    /// More than the request's tokens, as a rule. Only a runner can count them.
    most_tokens: usize,
    /// The longest context that has refused the request.
    refused_context: usize,
    /// The command that placed the instance which this request last counted on.
    relied_on: Option<CommandId>,
}

impl<'a> Router<'a> {
    pub async fn new(
        cluster: &'a Cluster,
        catalog: &'a Catalog,
        requests: &'a Requests,
        name: &str,
        task: Option<ModelTask>,
    ) -> Result<Self> {
        let mut card = catalog.resolve(name).await;
        if matches!(card, Err(NodeError::NotFound(_)))
            && await_peers(cluster).await == PeerKnowledge::Grew
        {
            card = catalog.resolve(name).await;
        }
        let card = card.map_err(|error| match error {
            NodeError::NotFound(reason) => {
                not_found(reason + &how_to_get(catalog.store.settings().unalias(name)))
            }
            NodeError::Invalid(reason) => GenerationError::invalid("model", reason).into(),
            other => other,
        })?;
        check_task(&card, task)?;
        Ok(Self {
            card,
            keep_alive: None,
            cluster,
            catalog,
            requests,
            request: None,
            prompt: Fingerprint::default(),
            most_tokens: 0,
            refused_context: 0,
            relied_on: None,
        })
    }

    /// From now on, prefers the runners that have this open request's prompt cached, and counts the
    /// request against the one that it finds.
    pub fn route_for(&mut self, id: &'a CommandId, request: &GenerationRequest) {
        self.request = Some(id);
        let reply_tokens = request.max_tokens.unwrap_or(0) as usize;
        self.most_tokens = request.size_in_bytes().saturating_add(reply_tokens);
        if request.use_prefix_cache {
            self.prompt = Fingerprint::of(&request.prompt);
        }
    }

    pub async fn find(&mut self) -> Result<Target> {
        let start = Instant::now();
        let model = self.card.model_id.clone();
        let mut unplaced_since = None;
        loop {
            let version = self.cluster.version();
            let obstacle = match self.cluster.read(|machine| self.choose(machine)) {
                Some(Availability::Ready(target)) => return Ok(target),
                Some(Availability::Loading) => {
                    Obstacle { reason: format!("{model} is still loading"), unplaced_limit: None }
                }
                Some(Availability::Unplaced(reason)) => Obstacle {
                    reason: format!("{model} is waiting for nodes: {reason}"),
                    unplaced_limit: Some(self.cluster.read(room_limit)),
                },
                None => self.place_on_demand().await?,
            };
            let has_waited_for_nodes = match obstacle.unplaced_limit {
                Some(limit) => unplaced_since.get_or_insert_with(Instant::now).elapsed() > limit,
                None => {
                    unplaced_since = None;
                    false
                }
            };
            if has_waited_for_nodes || start.elapsed() > LOAD_LIMIT {
                return Err(NodeError::Unavailable(obstacle.reason));
            }
            if let Ok(changed) = tokio::time::timeout(TICK, self.cluster.changed(version)).await {
                changed?;
            }
        }
    }

    /// For a request that was too long for the target. True if another instance takes more, which
    /// [`Self::find`] then prefers.
    pub fn on_too_long(&mut self, target: &Target) -> bool {
        let context = limit_of(target);
        // It was chosen again, so the longer one has gone.
        if context <= self.refused_context {
            return false;
        }
        self.refused_context = context;
        self.cluster.read(|machine| {
            self.candidates(machine).any(|(_, intent)| limit(&intent.card) > context)
        })
    }

    fn candidates<'m>(
        &self,
        machine: &'m Machine,
    ) -> impl Iterator<Item = (Availability, &'m Arc<Intent>)> {
        let intents = machine.replica().intents.values();
        intents
            .filter(|intent| intent.card.model_id == self.card.model_id)
            .filter_map(move |intent| Some((availability(machine, &intent.instance_id)?, intent)))
    }

    /// The ready instance that is least busy and has most of the prompt cached, or else one worth
    /// waiting for. The machine's lock makes the choice and its record one step.
    fn choose(&mut self, machine: &Machine) -> Option<Availability> {
        let (best, intent) = self.candidates(machine).min_by_key(|(found, intent)| {
            (limit(&intent.card) <= self.refused_context, self.preference(machine, found))
        })?;
        self.relied_on = Some(intent.command_id.clone());
        if let (Availability::Ready(target), Some(request)) = (&best, self.request) {
            self.requests.assign(request, &target.runner, &self.prompt);
        }
        Some(best)
    }

    fn preference(&self, machine: &Machine, availability: &Availability) -> Preference {
        let target = match availability {
            Availability::Ready(target) => target,
            Availability::Loading => return Preference::Loading,
            Availability::Unplaced(_) => return Preference::Unplaced,
        };
        // The state lags, so by it alone a burst from this node would all go to one instance.
        let load = task_count(machine, target).max(self.requests.count_on(&target.runner));
        let uncached = 100 - self.requests.percent_cached(&target.runner, &self.prompt);
        Preference::Ready {
            only_prefills: only_prefills(machine, &target.instance.instance_id),
            shortfall: self.most_tokens.saturating_sub(limit_of(target)),
            cost: 100 * load + CACHED_PROMPT_WORTH * uncached,
            is_remote: target.node != self.cluster.id,
        }
    }

    /// Asks for an instance, and returns what to say if there is still none after the wait.
    async fn place_on_demand(&self) -> Result<Obstacle> {
        let model = &self.card.model_id;
        let unloaded =
            Obstacle { reason: format!("{model} does not stay loaded"), unplaced_limit: None };
        // An instance that failed for good has more to say than that its files are missing.
        let has_failed = self.cluster.read(|machine| {
            machine.replica().intents.values().any(|intent| intent.card.model_id == *model)
        });
        if !has_failed && self.relied_on.is_none() && !self.catalog.is_downloaded(model).await? {
            if await_peers(self.cluster).await == PeerKnowledge::Grew {
                return Ok(unloaded);
            }
            let message = format!("No instance found for model {model}, and it is not downloaded");
            let cause = self.catalog.why_not_downloaded(model).await?;
            let cause = cause.map(|cause| format!(": {cause}")).unwrap_or_default();
            return Err(not_found(message + &cause + &how_to_get(model.as_str())));
        }
        let context_limit = self.catalog.context_limit(model).await;
        let card = ModelCard { context_limit, ..ModelCard::clone(&self.card) };
        let card = self.catalog.with_profile(card).await;
        let intent =
            Arc::new(Intent { on_demand: true, keep_alive: self.keep_alive, ..intent_for(card) });
        let command = Command { intent, layout: None, replaces: self.relied_on.clone() };
        match self.cluster.command(command).await? {
            Ok(_) => Ok(unloaded),
            Err(busy @ Refusal::Busy(_)) => {
                // Busy models change the state all the time, and each try is a placement.
                tokio::time::sleep(TICK / 5).await;
                Ok(Obstacle { reason: busy.to_string(), unplaced_limit: Some(BUSY_LIMIT) })
            }
            Err(Refusal::Failed(why)) => {
                Err(NodeError::Unavailable(format!("{model} failed: {why}")))
            }
            Err(refusal) => Err(refusal.into()),
        }
    }
}

/// A node that is back in time must not lose a request to the wait for its speed.
fn room_limit(machine: &Machine) -> Duration {
    if machine.has_newcomer() { ROOM_LIMIT + ARRIVAL_TIME } else { ROOM_LIMIT }
}

/// The context that a user gave the card's instances, if that is less than the model's.
fn limit(card: &ModelCard) -> usize {
    let limit = card.context_limit.filter(|_| card.context() != card.model_context());
    limit.map_or(usize::MAX, |tokens| tokens as usize)
}

fn limit_of(target: &Target) -> usize {
    target.instance.card().map_or(usize::MAX, |card| limit(card))
}

/// Adds the instance's own bound, if it has one, to its refusal of a request as too long.
pub(super) fn name_the_limit(mut refusal: GenerationError, target: &Target) -> GenerationError {
    let (tokens, model) = (limit_of(target), target.instance.model_id());
    if tokens < usize::MAX {
        refusal.message = format!(
            "{}. It was loaded with a context_length of {tokens}. To raise that, run \
             `exo stop {model}`, and give a larger one to `exo set --context-length` or to \
             POST /place_instance.",
            refusal.message.trim_end_matches('.')
        );
    }
    refusal
}

/// Without a `task`, any that exo runs will do.
fn check_task(card: &ModelCard, task: Option<ModelTask>) -> Result<(), GenerationError> {
    let model = card.model_id.as_str();
    match (task, card.tasks.first()) {
        _ if card.can_run() && task.is_none_or(|task| card.tasks.contains(&task)) => Ok(()),
        (Some(asked), Some(made_for)) => Err(made_for.refusal(model, asked)),
        _ => Err(GenerationError::invalid(
            "model",
            format!("{model} cannot be loaded for that task"),
        )),
    }
}

fn only_prefills(machine: &Machine, id: &InstanceId) -> bool {
    let links = || machine.replica().state.instance_links.values();
    links().any(|link| link.prefill_instances.contains(id))
        && !links().any(|link| link.decode_instances.contains(id))
}

#[derive(PartialEq, Eq)]
enum PeerKnowledge {
    /// A look-up that failed is worth repeating.
    Grew,
    Unchanged,
}

/// A node that has just started or changed master may not yet know what its peers have.
async fn await_peers(cluster: &Cluster) -> PeerKnowledge {
    let is_settled = |machine: &Machine| machine.is_synced() && cluster.uptime() >= DISCOVERY_WAIT;
    if cluster.read(is_settled) {
        return PeerKnowledge::Unchanged;
    }
    match cluster.wait_for(COMMAND_DEADLINE, is_settled).await {
        Wait::Met => PeerKnowledge::Grew,
        Wait::GaveUp => PeerKnowledge::Unchanged,
    }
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
