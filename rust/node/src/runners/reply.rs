//! One request on a runner of this node.

use std::sync::Arc;

use exo_cluster::RunnerEvent;
use exo_types::generation::{ErrorKind, GenerationError, GenerationEvent, GenerationRequest};
use exo_types::runner::{RequestId, ToRunner};
use exo_types::{CommandId, TaskId};

use super::runner::{Line, Runner};
use super::suspects::Permit;
use crate::event_queue;
use crate::peer::Interruption;

/// Requests that one runner holds, running or queued. It also bounds the runner's outbox.
const MAX_OPEN_REQUESTS: usize = 1024;
/// A reply whose reader is this far behind is cut off, and resumes when the reader catches up.
const MAX_UNREAD_EVENTS: usize = 16_384;

/// A request, with the ids under which the state shows it and the fields of `ToRunner::Generate`.
pub(crate) struct Submission {
    pub task: TaskId,
    pub command: CommandId,
    pub request: GenerationRequest,
    pub linked: bool,
    pub trace: Option<String>,
}

/// Dropping it cancels the request.
pub(crate) struct LocalReply {
    runner: Arc<Runner>,
    id: RequestId,
    task: TaskId,
    events: event_queue::Receiver,
}

impl LocalReply {
    pub fn open(
        runner: Arc<Runner>,
        submission: Submission,
        permit: Permit,
    ) -> Result<Self, Interruption> {
        let Submission { task, command, request, linked, trace } = submission;
        let id = runner.new_request_id();
        let (kind, keep_alive) = (request.prompt.task(), request.keep_alive);
        let line = Line::of(&ToRunner::Generate { id, request: Box::new(request), linked, trace });
        let (sender, events) = event_queue::channel(MAX_UNREAD_EVENTS);
        {
            let mut replies = runner.replies.lock();
            let replies = replies.as_mut().ok_or(Interruption::RunnerGone)?;
            if replies.len() < MAX_OPEN_REQUESTS {
                runner.suspects.on_sent(id, permit);
                runner.send_line(line)?;
                replies.insert(id, sender);
            } else {
                let message = format!("the model already has {MAX_OPEN_REQUESTS} requests");
                let error = GenerationError::new(ErrorKind::Overloaded, message);
                sender.finish(GenerationEvent::Failed(error));
            }
        }
        runner.report(RunnerEvent::TaskStarted(task.clone(), command, kind));
        let reply = Self { runner, id, task, events };
        reply.runner.renew(keep_alive)?;
        Ok(reply)
    }

    /// The events that have come since the last call; at least one. Cancel-safe.
    pub async fn next(&mut self) -> Result<Vec<GenerationEvent>, Interruption> {
        self.events.next_several().await.ok_or(Interruption::RunnerGone)
    }
}

impl Drop for LocalReply {
    fn drop(&mut self) {
        self.runner.cancel(self.id);
        self.runner.report(RunnerEvent::TaskEnded(self.task.clone()));
    }
}
