//! One reply, over as many attempts as it takes.

use std::time::Duration;

use exo_cluster::timing::TICK;
use exo_types::CommandId;
use exo_types::generation::{
    ErrorKind, Finish, GenerationError, GenerationEvent, GenerationRequest,
};
use tokio::sync::mpsc::Sender;
use tokio::time::timeout;

use super::routing::Router;
use crate::cluster::Cluster;
use crate::error::NodeError;
use crate::peer::Interruption;
use crate::relay::{Call, Relay};
use crate::target::Target;

/// A request that gets no further on this many runners may well be what kills them.
const MAX_RUNNERS_WITHOUT_PROGRESS: usize = 3;
/// Attempts, a tick apart, on a runner that the state shows as ready but that cannot be reached.
const MAX_ATTEMPTS_WITHOUT_PROGRESS: usize = 40;
/// A client that reads nothing for this long no longer keeps its model from being evicted.
const READER_LIMIT: Duration = Duration::from_secs(600);

type Ending = Result<Finish, GenerationError>;

pub(super) struct Session<'a> {
    pub cluster: &'a Cluster,
    pub relay: &'a Relay,
    pub command: &'a CommandId,
    pub traced: bool,
    /// Its `resume` holds the tokens that the client has.
    pub request: GenerationRequest,
    pub client: &'a Sender<GenerationEvent>,
    /// Whether the client has had `Started`, which each attempt sends again.
    pub has_started: bool,
}

impl Session<'_> {
    pub async fn run(mut self, mut router: Router<'_>) -> Ending {
        // The runner of each attempt since the client last got a token.
        let mut attempts_without_progress = Vec::new();
        loop {
            let target = router.find().await?;
            let delivered = self.request.resume.len();
            let cause = match self.attempt(&target).await {
                Ok(ending) => return ending,
                Err(cause) => cause,
            };
            if self.request.resume.len() > delivered {
                attempts_without_progress.clear();
            }
            let node = &target.node;
            if attempts_without_progress.last() != Some(&target.runner) {
                tracing::info!("a reply from node {node:.8} was interrupted: {cause}");
            }
            attempts_without_progress.push(target.runner.clone());
            // The state may not have heard of the loss yet.
            self.cluster.wait_for(TICK, |machine| !target.is_alive(machine)).await;

            let attempts = attempts_without_progress.len();
            let runners = attempts_without_progress.chunk_by(|a, b| a == b).count();
            if runners >= MAX_RUNNERS_WITHOUT_PROGRESS || attempts >= MAX_ATTEMPTS_WITHOUT_PROGRESS
            {
                let model = &router.card.model_id;
                let message = format!(
                    "the reply was cut off {attempts} times in a row: the runner of {model} on \
                     node {node} died or could not be reached (its log is in exo_log/runner_log \
                     there)"
                );
                return Err(GenerationError::new(ErrorKind::Unavailable, message));
            }
        }
    }

    /// Fails if another attempt may do better.
    async fn attempt(&mut self, target: &Target) -> Result<Ending, Interruption> {
        let call = Call {
            runner: target.runner.clone(),
            command: self.command.clone(),
            request: self.request.clone(),
            traced: self.traced,
        };
        let opened = target.unless_lost(self.cluster, self.relay.open(&target.node, call)).await;
        let mut attempt = match opened {
            // Such as a prompt that is too large for the link.
            Err(Interruption::Net(
                error @ (exo_net::Error::Invalid(_) | exo_net::Error::TooLarge { .. }),
            )) => return Ok(Err(NodeError::from(error).into())),
            opened => opened?,
        };
        loop {
            for event in target.unless_lost(self.cluster, attempt.next()).await? {
                let Ok(Ok(slot)) = timeout(READER_LIMIT, self.client.reserve()).await else {
                    let message = "the client stopped reading the reply";
                    return Ok(Err(GenerationError::new(ErrorKind::Cancelled, message)));
                };
                match event {
                    GenerationEvent::Finished(finish) => return Ok(Ok(finish)),
                    GenerationEvent::Failed(error) => return Ok(Err(error)),
                    GenerationEvent::Started { .. } if self.has_started => continue,
                    GenerationEvent::Started { .. } => self.has_started = true,
                    GenerationEvent::Token(ref token) => self.request.resume.push(token.id),
                    GenerationEvent::Embedding(ref vector) => {
                        self.request.resume.push(vector.index)
                    }
                    GenerationEvent::PrefillProgress { .. } => {}
                }
                slot.send(event);
            }
        }
    }
}
