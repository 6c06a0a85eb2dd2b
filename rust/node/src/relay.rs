//! Carries one attempt at a reply between the node that was asked and the node that has rank 0.

use std::sync::Arc;
use std::time::Duration;

use exo_net::{Net, Stream, Traffic};
use exo_types::generation::{GenerationEvent, GenerationRequest};
use exo_types::{CommandId, NodeId, RunnerId, TaskId};
use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::config::NodeConfig;
use crate::error::Result;
use crate::event_queue::picture_bytes;
use crate::peer::{self, Interruption, decode, encode};
use crate::request_memory::{LARGE_REQUEST_BYTES, REQUEST_COPIES, RequestMemory, without_stalling};
use crate::runners::{LocalReply, Runners, Submission};
use crate::target::prefiller_for;
use crate::tasks::Tasks;
use crate::traces;

const SERVICE: &str = "generate";
/// For a prompt to arrive once its stream is open.
const CALL_LIMIT: Duration = Duration::from_secs(60);

/// A stream's first message. Lists of events come back.
#[derive(Serialize, Deserialize)]
pub(crate) struct Call {
    pub runner: RunnerId,
    pub command: CommandId,
    pub request: GenerationRequest,
    #[serde(default)]
    pub traced: bool,
    /// It may be what ended its last runner. It waits for its turn, and the answer starts with an
    /// empty list when that has come.
    #[serde(default)]
    pub suspect: bool,
}

pub(crate) struct Relay {
    pub config: Arc<NodeConfig>,
    pub cluster: Arc<Cluster>,
    pub net: Net,
    pub runners: Arc<Runners>,
    pub memory: Arc<RequestMemory>,
}

/// Dropping it cancels the attempt.
pub(crate) enum Attempt {
    Local(LocalReply),
    Remote(Stream),
}

impl Relay {
    pub fn serve(self: &Arc<Self>, tasks: &Tasks) -> Result<()> {
        let relay = self.clone();
        let listener = self.net.listen(SERVICE)?;
        peer::serve(tasks, listener, "a reply", move |stream| relay.clone().answer(stream));
        Ok(())
    }

    pub async fn open(&self, node: &NodeId, call: Call) -> Result<Attempt, Interruption> {
        if *node == self.cluster.id {
            return self.open_locally(call).await.map(Attempt::Local);
        }
        let mut stream = self.net.open(node.as_str(), SERVICE, Traffic::Interactive).await?;
        stream.sender.send(encode(&call)).await?;
        Ok(Attempt::Remote(stream))
    }

    async fn open_locally(&self, call: Call) -> Result<LocalReply, Interruption> {
        let Call { runner, command, request, traced, suspect } = call;
        let runner = self.runners.get(&runner)?;
        let permit = runner.suspects.admit(suspect).await.ok_or(Interruption::RunnerGone)?;
        let task = TaskId::from_random(rand::random());
        let is_traced = (traced || self.config.tracing) && !request.count_only;
        let trace = is_traced.then(|| traces::name(&command, &task));
        let instance = &runner.instance.instance_id;
        let linked = self.config.disaggregation
            && self.cluster.read(|machine| prefiller_for(machine, instance)).is_some();
        LocalReply::open(runner, Submission { task, command, request, linked, trace }, permit)
    }

    /// Any failure just ends the stream, which tells the caller to look for a runner again.
    async fn answer(self: Arc<Self>, mut stream: Stream) -> Result<(), Interruption> {
        let message = peer::within(CALL_LIMIT, peer::receive(&mut stream)).await?;
        let is_large = message.len() >= LARGE_REQUEST_BYTES;
        let memory = self.memory.reservation();
        let decoding = async move { decode::<Call>(&message) };
        let call = without_stalling(|| is_large, decoding).await?;
        if let Err(refusal) = memory.resize(REQUEST_COPIES * call.request.size_in_bytes()) {
            stream.sender.send(encode(&[GenerationEvent::Failed(refusal)])).await?;
            stream.sender.finish();
            return Ok(());
        }
        let is_suspect = call.suspect;
        let mut reply = tokio::select! {
            reply = without_stalling(|| is_large, self.open_locally(call)) => reply?,
            _ = stream.sender.closed() => return Err(Interruption::Closed),
        };
        if is_suspect {
            stream.sender.send(encode(&Vec::<GenerationEvent>::new())).await?;
        }
        loop {
            let events = tokio::select! {
                events = reply.next() => events?,
                _ = stream.sender.closed() => return Err(Interruption::Closed),
            };
            let has_picture = events.last().and_then(picture_bytes).is_some();
            let message = without_stalling(|| has_picture, async { encode(&events) }).await;
            stream.sender.send(message).await?;
            if events.last().is_some_and(GenerationEvent::is_last) {
                stream.sender.finish();
                return Ok(());
            }
        }
    }
}

impl Attempt {
    /// The events that have come since the last call.
    pub async fn next(&mut self) -> Result<Vec<GenerationEvent>, Interruption> {
        match self {
            Self::Local(reply) => reply.next().await,
            Self::Remote(stream) => {
                let message = peer::receive(stream).await?;
                let is_large = message.len() >= LARGE_REQUEST_BYTES;
                without_stalling(|| is_large, async { decode(&message) }).await
            }
        }
    }
}
