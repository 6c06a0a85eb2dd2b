//! Carries one attempt at a reply between the node that was asked and the node that has rank 0.

use std::sync::Arc;
use std::time::Duration;

use exo_net::{Stream, Traffic};
use exo_types::generation::{GenerationEvent, GenerationRequest};
use exo_types::{CommandId, NodeId, RunnerId};
use serde::{Deserialize, Serialize};

use crate::driver::{Driver, encode};
use crate::error::{NodeError, Result};
use crate::runners::LocalReply;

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
}

/// Dropping it cancels the attempt.
pub(crate) enum Attempt {
    Local(LocalReply),
    Remote(Stream),
}

impl Attempt {
    /// Unset if the runner cannot be reached; an error if trying again would not help.
    pub async fn open(driver: &Arc<Driver>, node: &NodeId, call: Call) -> Result<Option<Self>> {
        if *node == driver.id {
            return Ok(LocalReply::open(driver, call).map(Self::Local));
        }
        let Ok(mut stream) = driver.net.open(node.as_str(), SERVICE, Traffic::Interactive).await
        else {
            return Ok(None);
        };
        match stream.sender.send(encode(&call)).await.map_err(NodeError::from) {
            Ok(()) => Ok(Some(Self::Remote(stream))),
            Err(error @ NodeError::Invalid(_)) => Err(error),
            Err(_) => Ok(None),
        }
    }

    /// The next events; none if the attempt has broken off.
    pub async fn next(&mut self) -> Vec<GenerationEvent> {
        match self {
            Self::Local(reply) => reply.next().await,
            Self::Remote(stream) => {
                let message = stream.receiver.recv().await.ok().flatten();
                message.and_then(|bytes| serde_json::from_slice(&bytes).ok()).unwrap_or_default()
            }
        }
    }
}

pub(crate) fn serve(driver: &Arc<Driver>) -> Result<()> {
    driver.serve(SERVICE, answer)
}

/// Any failure just ends the stream, which tells the caller to look for a runner again.
async fn answer(driver: Arc<Driver>, stream: Stream) -> Option<()> {
    let Stream { mut sender, mut receiver, .. } = stream;
    let call = tokio::time::timeout(CALL_LIMIT, receiver.recv()).await.ok()?.ok()??;
    let mut reply = LocalReply::open(&driver, serde_json::from_slice(&call).ok()?)?;
    loop {
        let events = tokio::select! {
            events = reply.next() => events,
            _ = sender.closed() => return None,
        };
        let is_over = events.last()?.is_last();
        sender.send(encode(&events)).await.ok()?;
        if is_over {
            sender.finish();
            return Some(());
        }
    }
}
