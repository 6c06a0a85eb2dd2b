//! Keeps a connection to a peer that the user named.

use std::env::consts::OS;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures::StreamExt;
use futures::stream::FuturesUnordered;

use super::{Gate, HandshakeError, REFUSED_RETRY_PERIOD};
use crate::context::Incarnation;
use crate::error::explain;
use crate::event::Warning;

const FIRST_RETRY_PERIOD: Duration = Duration::from_millis(50);
const MAX_RETRY_PERIOD: Duration = Duration::from_millis(500);
const RESOLVE_DEADLINE: Duration = Duration::from_secs(10);
/// Nodes start in any order, so a peer that is briefly absent is not worth a warning.
const QUIET_PERIOD: Duration = Duration::from_secs(5);

pub(crate) async fn keep_connected(gate: Arc<Gate>, name: String) {
    let mut period = FIRST_RETRY_PERIOD;
    // The start, or the end of the last connection.
    let mut since = Instant::now();
    let mut warned = None;
    loop {
        match dial(&gate, &name).await {
            Ok(peer) => {
                if let Some(warning) = warned.take() {
                    gate.context.resolve(|other| *other == warning);
                }
                gate.disconnected(peer).await;
                if since.elapsed() > QUIET_PERIOD {
                    period = FIRST_RETRY_PERIOD;
                }
                since = Instant::now();
            }
            // The same list of peers may be given to every node.
            Err(HandshakeError::Myself) => return,
            Err(HandshakeError::Refused(..)) => tokio::time::sleep(REFUSED_RETRY_PERIOD).await,
            Err(failure) if warned.is_none() && since.elapsed() > QUIET_PERIOD => {
                let cause = match &failure {
                    HandshakeError::Io(error) => explain(OS, error),
                    other => other.to_string(),
                };
                let warning = Warning::UnreachablePeer { peer: name.clone(), cause };
                gate.context.warn_once(warning.clone());
                warned = Some(warning);
            }
            Err(failure) => tracing::trace!("cannot reach the bootstrap peer {name}: {failure}"),
        }
        tokio::time::sleep(period).await;
        period = MAX_RETRY_PERIOD.min(period * 2);
    }
}

/// Tries all the name's addresses at once, since the first may be one that drops packets.
async fn dial(gate: &Arc<Gate>, name: &str) -> Result<Incarnation, HandshakeError> {
    let lookup = tokio::time::timeout(RESOLVE_DEADLINE, tokio::net::lookup_host(name));
    let addresses = lookup.await.map_err(io::Error::from)??;
    let mut attempts: FuturesUnordered<_> =
        addresses.map(|address| tokio::spawn(gate.clone().join(address))).collect();
    let mut failure = HandshakeError::Io(io::Error::other("the name has no address"));
    while let Some(attempt) = attempts.next().await {
        match attempt.map_err(io::Error::from)? {
            Ok(peer) => return Ok(peer),
            // An answer says more than a closed port at another of its addresses.
            Err(other) if matches!(failure, HandshakeError::Io(_)) => failure = other,
            Err(_) => {}
        }
    }
    Err(failure)
}
