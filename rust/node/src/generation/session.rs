//! One reply, over as many attempts as it takes.

use std::sync::Arc;
use std::time::Duration;

use exo_cluster::timing::TICK;
use exo_types::CommandId;
use exo_types::generation::{
    ErrorKind, Finish, GenerationError, GenerationEvent, GenerationRequest, Prompt,
};
use tokio::sync::mpsc::Sender;
use tokio::time::{sleep, timeout};

use super::pictures;
use super::routing::{Router, Target};
use crate::driver::Driver;
use crate::relay::{Attempt, Call};

/// A request that gets no further on this many runners may well be what kills them.
const MAX_RUNNERS_WITHOUT_PROGRESS: usize = 3;
/// Tries, a tick apart, of a runner that the state shows as ready but that cannot be reached.
const MAX_TRIES_WITHOUT_PROGRESS: usize = 40;
/// A client that reads nothing for this long no longer keeps its model from being evicted.
const READER_LIMIT: Duration = Duration::from_secs(600);

type Ending = Result<Finish, GenerationError>;

struct Session<'a> {
    driver: &'a Arc<Driver>,
    command: &'a CommandId,
    /// Its `resume` holds the tokens that the client has.
    request: GenerationRequest,
    client: &'a Sender<GenerationEvent>,
    has_started: bool,
}

pub(super) async fn run(
    driver: &Arc<Driver>,
    command: &CommandId,
    mut request: GenerationRequest,
    client: &Sender<GenerationEvent>,
) -> Ending {
    request.validate()?;
    let mut router = Router::new(driver, command, &request).await?;
    pictures::embed(&mut request, &router.card, driver.config.private_image_urls).await?;
    let thinking = match &request.prompt {
        Prompt::Chat(chat) => chat.enable_thinking,
        _ => None,
    };
    request.model = router.card.model_id.to_string();
    request.sampling = request.sampling.or_defaults(&router.card.sampling_table(thinking));
    request.sampling.seed.get_or_insert_with(rand::random);

    let mut session = Session { driver, command, request, client, has_started: false };
    let mut fruitless = Vec::new();
    loop {
        let target = router.find().await?;
        let sent = session.request.resume.len();
        if let Some(ending) = session.attempt(&target).await {
            return ending;
        }
        if session.request.resume.len() > sent {
            fruitless.clear();
        }
        fruitless.push(target.runner.clone());
        let runners = fruitless.chunk_by(|a, b| a == b).count();
        // The state may not have heard of the loss yet.
        driver.wait_for(TICK, |machine| !target.is_alive(machine)).await;
        if runners >= MAX_RUNNERS_WITHOUT_PROGRESS || fruitless.len() >= MAX_TRIES_WITHOUT_PROGRESS
        {
            let (model, node) = (&router.card.model_id, &target.node);
            let message = format!(
                "the reply was cut off {} times in a row: the runner of {model} on node {node} \
                 died or could not be reached (its log is in exo_log/runner_log there)",
                fruitless.len()
            );
            return Err(GenerationError::new(ErrorKind::Unavailable, message));
        }
    }
}

impl Session<'_> {
    /// Unset if the runner was lost before the reply ended.
    async fn attempt(&mut self, target: &Target) -> Option<Ending> {
        let (runner, command) = (target.runner.clone(), self.command.clone());
        let call = Call {
            runner,
            command,
            request: self.request.clone(),
            traced: self.driver.config.tracing,
        };
        let opening = Attempt::open(self.driver, &target.node, call);
        let mut attempt = match unless_lost(self.driver, target, opening).await? {
            Ok(attempt) => attempt?,
            Err(error) => return Some(Err(error.into())),
        };
        loop {
            let events = unless_lost(self.driver, target, attempt.next()).await?;
            if events.is_empty() {
                return None;
            }
            for event in events {
                let Ok(Ok(slot)) = timeout(READER_LIMIT, self.client.reserve()).await else {
                    let message = "the client stopped reading the reply";
                    return Some(Err(GenerationError::new(ErrorKind::Cancelled, message)));
                };
                match event {
                    GenerationEvent::Finished(finish) => return Some(Ok(finish)),
                    GenerationEvent::Failed(error) => return Some(Err(error)),
                    GenerationEvent::Started { .. } if self.has_started => continue,
                    GenerationEvent::Started { .. } => self.has_started = true,
                    GenerationEvent::Token(ref token) => self.request.resume.push(token.id),
                    GenerationEvent::Embedding(ref it) => self.request.resume.push(it.index),
                    GenerationEvent::PrefillProgress { .. } => {}
                }
                slot.send(event);
            }
        }
    }
}

/// Gives up on `work` if the runner has left the state and stays quiet. A frozen node closes no
/// stream, while a runner that still talks is only missing from a new master's first state.
pub(crate) async fn unless_lost<T>(
    driver: &Driver,
    target: &Target,
    work: impl Future<Output = T>,
) -> Option<T> {
    let lost = async {
        let mut misses = 0;
        while misses < 2 {
            sleep(TICK).await;
            misses = if driver.read(|machine| target.is_alive(machine)) { 0 } else { misses + 1 };
        }
    };
    tokio::select! {
        biased;
        value = work => Some(value),
        () = lost => None,
    }
}
