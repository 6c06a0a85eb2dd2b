//! One reply, over as many attempts as it takes.

use exo_cluster::timing::TICK;
use exo_types::generation::{
    ErrorKind, Finish, GenerationError, GenerationEvent, GenerationRequest,
};
use exo_types::{CommandId, ModelId, ModelTask, RunnerId};

use super::images::ImagesSent;
use super::routing::{Router, name_the_limit};
use crate::cluster::Cluster;
use crate::error::NodeError;
use crate::event_queue::Sender;
use crate::peer::Interruption;
use crate::relay::{Attempt, Call, Relay};
use crate::revisions::Revisions;
use crate::target::Target;

/// A runner's node refuses a request that has crashed it. This is for the deaths that it cannot put
/// down to one: a kill for want of memory, a hang, or the crash of another rank.
const MAX_RUNNERS_WITHOUT_PROGRESS: usize = 3;
/// Attempts, a tick apart, on a runner that the state shows as ready but that cannot be reached.
const MAX_ATTEMPTS_WITHOUT_PROGRESS: usize = 40;

type Ending = Result<Finish, GenerationError>;

pub(super) struct Session<'a> {
    pub cluster: &'a Cluster,
    pub relay: &'a Relay,
    pub revisions: &'a Revisions,
    pub command: &'a CommandId,
    pub traced: bool,
    /// Its `resume` holds the tokens that the client has.
    pub request: GenerationRequest,
    pub client: &'a Sender,
    /// Whether the client has had `Started`, which each attempt sends again.
    pub has_started: bool,
    /// How many of the prompt's tokens the client has. An attempt sends them all again, unless the
    /// reply has begun.
    pub num_echoed: usize,
    pub images: ImagesSent,
}

/// What has gone wrong since the client last got a token, or a picture got further.
#[derive(Default)]
struct Setbacks {
    attempts: usize,
    /// Those that were given the request. A suspect may lose one while it waits for its turn.
    runners: Vec<RunnerId>,
    /// Whether one of them gave it no token; see `runners::suspects`.
    is_suspect: bool,
}

impl Setbacks {
    fn on_reached(&mut self, runner: &RunnerId) {
        if self.runners.last() != Some(runner) {
            self.runners.push(runner.clone());
        }
    }

    fn are_too_many(&self) -> bool {
        self.runners.len() >= MAX_RUNNERS_WITHOUT_PROGRESS
            || self.attempts >= MAX_ATTEMPTS_WITHOUT_PROGRESS
    }
}

impl Session<'_> {
    pub async fn run(mut self, mut router: Router<'_>) -> Ending {
        let mut setbacks = Setbacks::default();
        let mut last_runner = None;
        let mut commit = None;
        loop {
            let target = router.find().await?;
            let model = &router.card.model_id;
            if self.request.resume.is_empty() {
                commit = self.revisions.chosen_commit(model);
            } else {
                self.check_revision(model, commit.as_deref())?;
            }
            let before = (self.request.resume.len(), self.images);
            let runners_reached = setbacks.runners.len();
            let cause = match self.attempt(&target, &mut setbacks).await {
                Ok(Err(refusal)) if refusal.kind == ErrorKind::ContextLengthExceeded => {
                    if router.on_too_long(&target) {
                        continue;
                    }
                    return Err(name_the_limit(refusal, &target));
                }
                Ok(ending) => return ending,
                Err(cause) => cause,
            };
            if (self.request.resume.len(), self.images) != before {
                setbacks = Setbacks::default();
                setbacks.on_reached(&target.runner);
            } else if setbacks.runners.len() > runners_reached {
                setbacks.is_suspect = true;
            }
            setbacks.attempts += 1;

            let node = self.cluster.name(&target.node);
            if last_runner.as_ref() != Some(&target.runner) {
                tracing::info!("a reply from node {node} was interrupted: {cause}");
                last_runner = Some(target.runner.clone());
            }
            // The state may not have heard of the loss yet.
            self.cluster.wait_for(TICK, |machine| !target.is_alive(machine)).await;

            if setbacks.are_too_many() {
                let attempts = setbacks.attempts;
                let model = &router.card.model_id;
                let message = format!(
                    "the reply was cut off {attempts} times in a row: the runner of {model} on \
                     node {node} died or could not be reached (`exo logs --runners {:.8}` shows \
                     its output)",
                    target.node
                );
                return Err(GenerationError::new(ErrorKind::Unavailable, message));
            }
        }
    }

    /// For a reply that began while `commit` was chosen. Another revision can continue a text whose
    /// tokens it reads alike, but its vectors and scores do not compare with those already given.
    fn check_revision(&self, model: &ModelId, commit: Option<&str>) -> Result<(), GenerationError> {
        let upgrade =
            self.revisions.choice(model).filter(|it| Some(it.revision.commit()) != commit);
        let is_text = self.request.prompt.task() == ModelTask::TextGeneration;
        if upgrade.is_none_or(|choice| is_text && choice.keeps_vocabulary) {
            return Ok(());
        }
        let message = format!(
            "{model} was upgraded to a revision that cannot continue this reply; send it again"
        );
        Err(GenerationError::new(ErrorKind::Unavailable, message))
    }

    /// Fails if another attempt may do better.
    async fn attempt(
        &mut self,
        target: &Target,
        setbacks: &mut Setbacks,
    ) -> Result<Ending, Interruption> {
        let call = Call {
            runner: target.runner.clone(),
            command: self.command.clone(),
            request: self.request.clone(),
            traced: self.traced,
            suspect: setbacks.is_suspect,
        };
        let opened = target.unless_lost(self.cluster, self.relay.open(&target.node, call)).await;
        let mut attempt = match opened {
            // Such as a prompt that is too large for the link.
            Err(Interruption::Net(
                error @ (exo_net::Error::Invalid(_) | exo_net::Error::TooLarge { .. }),
            )) => return Ok(Err(NodeError::from(error).into())),
            opened => opened?,
        };
        // Another node says when a suspect's turn has come.
        if !setbacks.is_suspect || matches!(attempt, Attempt::Local(_)) {
            setbacks.on_reached(&target.runner);
        }
        loop {
            let events = target.unless_lost(self.cluster, attempt.next()).await?;
            setbacks.on_reached(&target.runner);
            for mut event in events {
                match event {
                    GenerationEvent::Finished(finish) => return Ok(Ok(finish)),
                    GenerationEvent::Failed(error) => return Ok(Err(error)),
                    GenerationEvent::Started { .. } if self.has_started => continue,
                    GenerationEvent::Started { .. } => self.has_started = true,
                    GenerationEvent::PromptTokens { ref mut start, ref mut tokens } => {
                        let num_repeated = self.num_echoed.saturating_sub(*start as usize);
                        if num_repeated >= tokens.len() {
                            continue;
                        }
                        tokens.drain(..num_repeated);
                        *start += num_repeated as u32;
                        self.num_echoed += tokens.len();
                    }
                    GenerationEvent::Token(ref mut token) => {
                        let max_calls = self.request.max_tool_calls();
                        token.tool_calls.retain(|delta| (delta.index as usize) < max_calls);
                        self.request.resume.push(token.id);
                    }
                    GenerationEvent::Embedding(ref vector) => {
                        self.request.resume.push(vector.index)
                    }
                    GenerationEvent::Score { index, .. } => self.request.resume.push(index),
                    GenerationEvent::Image(ref image) => self.request.resume.push(image.index),
                    GenerationEvent::ImageProgress(ref progress) => {
                        self.images.on_progress(progress)
                    }
                    GenerationEvent::ImagePreview(ref preview) => {
                        if !self.images.admit(preview) {
                            continue;
                        }
                    }
                    GenerationEvent::PrefillProgress { .. } => {}
                }
                // If the client has gone, `Generator` is about to drop this session.
                self.client.send(event).await;
            }
        }
    }
}
