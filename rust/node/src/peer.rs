//! What the services between nodes share: their encoding, and the ways in which an exchange breaks.

use std::time::Duration;

use bytes::Bytes;
use exo_net::{Listener, Stream};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::tasks::Tasks;

/// Why a reply or a transfer ended early. It goes to the log, so it never quotes a message.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Interruption {
    #[error("the runner has exited, or has dropped the request")]
    RunnerGone,
    #[error("the runner has failed, or has left the cluster")]
    RunnerLost,
    #[error("the other end closed the stream")]
    Closed,
    #[error("nothing arrived for {} s", .0.as_secs())]
    Silence(Duration),
    #[error("a message could not be read")]
    Malformed,
    #[error(transparent)]
    Net(#[from] exo_net::Error),
}

pub(crate) fn encode(value: &impl Serialize) -> Bytes {
    serde_json::to_vec(value).expect("messages have only text keys").into()
}

pub(crate) fn decode<T: DeserializeOwned>(message: &[u8]) -> Result<T, Interruption> {
    serde_json::from_slice(message).map_err(|_| Interruption::Malformed)
}

/// The stream's next message. Cancel-safe.
pub(crate) async fn receive(stream: &mut Stream) -> Result<Bytes, Interruption> {
    stream.receiver.recv().await?.ok_or(Interruption::Closed)
}

pub(crate) async fn within<T>(
    limit: Duration,
    exchange: impl Future<Output = Result<T, Interruption>>,
) -> Result<T, Interruption> {
    tokio::time::timeout(limit, exchange).await.unwrap_or(Err(Interruption::Silence(limit)))
}

/// Gives each stream that a peer opens a task of its own. `what` names one in the log.
pub(crate) fn serve<F>(
    tasks: &Tasks,
    mut listener: Listener,
    what: &'static str,
    answer: impl Fn(Stream) -> F + Send + 'static,
) where
    F: Future<Output = Result<(), Interruption>> + Send + 'static,
{
    let spawner = tasks.clone();
    tasks.spawn(async move {
        while let Some(stream) = listener.accept().await {
            let peer = stream.peer.clone();
            let answering = answer(stream);
            spawner.spawn(async move {
                // Every cancelled request ends so, and the node that asked reports real faults.
                if let Err(cause) = answering.await {
                    tracing::debug!("{what} for node {peer:.8} ended early: {cause}");
                }
            });
        }
    });
}
