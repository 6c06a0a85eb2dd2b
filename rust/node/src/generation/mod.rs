//! Replies, as the node that was asked sees them: it finds or loads an instance, and when a runner
//! is lost it carries on elsewhere from the tokens that the client already has.

mod affinity;
mod images;
mod pictures;
mod requests;
mod routing;
mod session;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use exo_cluster::timing::TICK;
use exo_types::generation::{
    ErrorKind, Finish, GenerationError, GenerationEvent, GenerationRequest, Prompt,
};
use exo_types::{CommandId, InstanceId, KeepAlive, ModelTask};

use self::images::ImagesSent;
use self::requests::Requests;
use self::routing::Router;
use self::session::Session;
use crate::catalog::Catalog;
use crate::cluster::{Cluster, new_command_id};
use crate::config::NodeConfig;
use crate::error::{NodeError, Result};
use crate::event_queue;
use crate::relay::Relay;
use crate::renewal::Renewals;
use crate::request_memory::{
    LARGE_REQUEST_BYTES, REQUEST_COPIES, RequestMemory, Reservation, without_stalling,
};
use crate::revisions::Revisions;
use crate::target::is_on_demand;
use crate::tasks::Tasks;

/// More than any context holds, so that a text never waits for its reader.
const MAX_UNREAD_EVENTS: usize = 1 << 24;
/// Once a reply has started, its request is only freed, or sent again after a fault. For a smaller
/// request than this, that is not worth a change of thread for every token.
const HUGE_REQUEST_BYTES: usize = 8 << 20;

/// At renewing an instance that the state shows as ready, but that is going or cannot be reached.
const MAX_RENEWALS: usize = 10;

/// Answers the requests that this node is asked.
pub struct Generator {
    config: Arc<NodeConfig>,
    cluster: Arc<Cluster>,
    catalog: Arc<Catalog>,
    relay: Arc<Relay>,
    renewals: Arc<Renewals>,
    revisions: Arc<Revisions>,
    tasks: Tasks,
    requests: Requests,
    reply_memory: Arc<RequestMemory>,
}

/// A request and its size. Clones are cheap, so its `n` choices can start without copying it.
#[derive(Clone)]
pub struct SharedRequest {
    request: Arc<GenerationRequest>,
    bytes: usize,
}

impl SharedRequest {
    pub fn new(request: GenerationRequest) -> Self {
        Self { bytes: request.size_in_bytes(), request: Arc::new(request) }
    }

    /// Of one copy.
    pub fn bytes(&self) -> usize {
        self.bytes
    }
}

/// The events of one reply. Dropping it cancels the reply.
pub struct Generation {
    events: event_queue::Receiver,
    has_started: Arc<AtomicBool>,
}

impl Generation {
    /// Unset after the last event. Cancel-safe.
    pub async fn next(&mut self) -> Option<GenerationEvent> {
        let event = self.events.next().await;
        self.has_started.store(true, Ordering::Relaxed);
        event
    }
}

impl Generator {
    pub(crate) fn new(
        config: Arc<NodeConfig>,
        cluster: Arc<Cluster>,
        catalog: Arc<Catalog>,
        relay: Arc<Relay>,
        renewals: Arc<Renewals>,
        revisions: Arc<Revisions>,
        tasks: Tasks,
    ) -> Self {
        Self {
            config,
            cluster,
            catalog,
            relay,
            renewals,
            revisions,
            tasks,
            requests: Requests::default(),
            reply_memory: Arc::default(),
        }
    }

    /// An empty part of the budget for requests. A server sizes it to cover the request that it
    /// passes to `generate`, which itself reserves only for the images that it fetches and the
    /// system prompt that it adds.
    pub fn reservation(&self) -> Reservation {
        self.relay.memory.reservation()
    }

    /// An empty part of the budget for replies that a server has not yet sent.
    pub fn reply_reservation(&self) -> Reservation {
        self.reply_memory.reservation()
    }

    /// Whether a request has been open at any time since the last call.
    pub(crate) fn take_activity(&self) -> bool {
        self.requests.take_activity()
    }

    /// Starts a reply, loading the model first if it is downloaded and has no instance. Every
    /// failure is the reply's last event, and a refusal comes before `Started`.
    pub fn generate(
        self: &Arc<Self>,
        id: CommandId,
        request: SharedRequest,
        choice: u32,
    ) -> Generation {
        let (client, events) = event_queue::channel(MAX_UNREAD_EVENTS);
        let has_started = Arc::new(AtomicBool::new(false));
        let generation = Generation { events, has_started: has_started.clone() };
        let cancel = match self.requests.open(&id) {
            Ok(cancel) => cancel,
            Err(error) => {
                client.finish(GenerationEvent::Failed(error));
                return generation;
            }
        };
        let generator = self.clone();
        self.tasks.spawn_to_completion(async move {
            let cancelled = GenerationError::new(ErrorKind::Cancelled, "the request was cancelled");
            let SharedRequest { request, bytes } = request;
            let images = generator.reservation();
            let reply = async {
                let request = Arc::unwrap_or_clone(request).for_choice(choice);
                generator.reply(&id, request, &images, &client).await
            };
            let unless_cancelled = async {
                tokio::select! {
                    biased;
                    () = generator.tasks.stop.cancelled() => Err(NodeError::Stopped.into()),
                    () = cancel.cancelled() => Err(cancelled),
                    () = client.closed() => Err(cancelled),
                    result = reply => result,
                }
            };
            let is_large = || {
                let has_started = has_started.load(Ordering::Relaxed);
                let least = if has_started { HUGE_REQUEST_BYTES } else { LARGE_REQUEST_BYTES };
                bytes + images.bytes() >= least
            };
            let result = without_stalling(is_large, unless_cancelled).await;
            generator.requests.close(&id);
            client.finish(match result {
                Ok(finish) => GenerationEvent::Finished(finish),
                Err(error) => GenerationEvent::Failed(error),
            });
        });
        generation
    }

    /// Cancels a reply that was started on this node.
    pub fn cancel(&self, id: &CommandId) -> Result<()> {
        self.requests.cancel(id)
    }

    /// The length of the request's prompt, even past the context. The model is loaded if need be,
    /// since only its runner has the tokenizer, but nothing is computed.
    pub async fn count_tokens(self: &Arc<Self>, mut shared: SharedRequest) -> Result<u32> {
        let request = Arc::make_mut(&mut shared.request);
        request.count_only = true;
        // The prompt will not be in the runner's cache, so routing must not remember it.
        request.use_prefix_cache = false;
        // For a runner of an earlier release, which generates instead.
        request.max_tokens = Some(1);
        let mut generation = self.generate(new_command_id(), shared, 0);
        while let Some(event) = generation.next().await {
            match event {
                GenerationEvent::Started { prompt_tokens } => return Ok(prompt_tokens),
                GenerationEvent::Failed(error) => return Err(error.into()),
                _ => {}
            }
        }
        Err(GenerationError::new(ErrorKind::Internal, "the runner gave no count").into())
    }

    /// Waits until an instance of a downloaded model is ready, placing one as a request would.
    /// With a `task`, a model that was not made for it is refused. It counts as a use.
    pub async fn load(
        &self,
        model: &str,
        task: Option<ModelTask>,
        keep_alive: Option<KeepAlive>,
    ) -> Result<InstanceId> {
        let load = async {
            let mut router = self.router(model, task).await?;
            router.keep_alive = keep_alive.or(self.config.idle_unload);
            self.find_and_renew(router, keep_alive).await
        };
        self.tasks.stop.run_until_cancelled(load).await.unwrap_or(Err(NodeError::Stopped))
    }

    async fn find_and_renew(
        &self,
        mut router: Router<'_>,
        keep_alive: Option<KeepAlive>,
    ) -> Result<InstanceId> {
        let mut attempts = 0;
        loop {
            let target = router.find().await?;
            let id = &target.instance.instance_id;
            // One that has just gone is neither, and its renewal fails.
            let is_placed = self.cluster.read(|it| target.is_alive(it) && !is_on_demand(it, id));
            if is_placed {
                return Ok(id.clone());
            }
            let Err(cause) = self.renewals.renew(&target, keep_alive).await else {
                return Ok(id.clone());
            };
            attempts += 1;
            if attempts == MAX_RENEWALS {
                return Err(NodeError::Unavailable(format!("cannot reach instance {id}: {cause}")));
            }
            self.cluster.wait_for(TICK, |machine| !target.is_alive(machine)).await;
        }
    }

    async fn router(&self, model: &str, task: Option<ModelTask>) -> Result<Router<'_>> {
        Router::new(&self.cluster, &self.catalog, &self.requests, model, task).await
    }

    async fn reply(
        &self,
        id: &CommandId,
        mut request: GenerationRequest,
        images: &Reservation,
        client: &event_queue::Sender,
    ) -> Result<Finish, GenerationError> {
        request.validate()?;
        let mut router = self.router(&request.model, Some(request.prompt.task())).await?;
        let settings =
            self.catalog.store.settings().effective(&request.model, &router.card.model_id);
        let system_memory = self.reservation();
        system_memory.resize(REQUEST_COPIES * settings.system.as_ref().map_or(0, String::len))?;
        settings.apply_to(&mut request);
        request.model = router.card.model_id.to_string();
        request.normalize(Some(&router.card));
        let seed = match request.prompt {
            // Clients are told a picture's seed, which JavaScript would round if it were larger.
            Prompt::Image(_) => rand::random::<u32>().into(),
            _ => rand::random(),
        };
        request.sampling.seed.get_or_insert(seed);
        router.keep_alive = request.keep_alive.or(self.config.idle_unload);
        router.route_for(id, &request);
        pictures::embed(&mut request, &router.card, self.config.private_image_urls, images).await?;

        let max_tool_calls = request.max_tool_calls();
        let session = Session {
            cluster: &self.cluster,
            relay: &self.relay,
            revisions: &self.revisions,
            command: id,
            traced: self.config.tracing,
            request,
            client,
            has_started: false,
            num_echoed: 0,
            images: ImagesSent::default(),
        };
        let mut finish = session.run(router).await?;
        finish.tool_calls.truncate(max_tool_calls);
        Ok(finish)
    }
}
