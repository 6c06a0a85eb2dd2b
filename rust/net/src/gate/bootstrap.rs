//! Keeps a connection to a peer that the user named.

use std::env::consts::OS;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::{Failure, Gate, REFUSED_RETRY_PERIOD};
use crate::context::Incarnation;
use crate::error::explain;
use crate::event::Warning;

const FIRST_RETRY_PERIOD: Duration = Duration::from_millis(50);
const MAX_RETRY_PERIOD: Duration = Duration::from_millis(500);
const RESOLVE_DEADLINE: Duration = Duration::from_secs(10);
/// Nodes start in any order, so a peer that is briefly absent is not worth a warning.
const QUIET_PERIOD: Duration = Duration::from_secs(5);

pub(crate) async fn keep_connected(gate: Arc<Gate>, name: String) {
    let (mut period, mut since, mut warned) = (FIRST_RETRY_PERIOD, Instant::now(), None);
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
            Err(Failure::Myself) => return,
            Err(Failure::Refused(..)) => tokio::time::sleep(REFUSED_RETRY_PERIOD).await,
            Err(failure) if warned.is_none() && since.elapsed() > QUIET_PERIOD => {
                let cause = match &failure {
                    Failure::Io(error) => explain(OS, error),
                    other => other.to_string(),
                };
                let warning = Warning::Network(format!(
                    "cannot reach the bootstrap peer {name}, still trying: {cause}; check that \
                     exo runs there with that --zenoh-port"
                ));
                gate.context.warn_once(warned.insert(warning).clone());
            }
            Err(_) => {}
        }
        tokio::time::sleep(period).await;
        period = MAX_RETRY_PERIOD.min(period * 2);
    }
}

/// Tries all the name's addresses at once, since the first may be one that drops packets.
async fn dial(gate: &Arc<Gate>, name: &str) -> Result<Incarnation, Failure> {
    let lookup = tokio::time::timeout(RESOLVE_DEADLINE, tokio::net::lookup_host(name));
    let addresses = lookup.await.map_err(io::Error::from)??;
    let mut attempts: futures::stream::FuturesUnordered<_> =
        addresses.map(|address| tokio::spawn(gate.clone().join(address))).collect();
    let mut failure = Failure::Io(io::Error::other("the name has no address"));
    while let Some(attempt) = futures::StreamExt::next(&mut attempts).await {
        match attempt.map_err(io::Error::from)? {
            Ok(peer) => return Ok(peer),
            // An answer says more than a closed port at another of its addresses.
            Err(other) if matches!(failure, Failure::Io(_)) => failure = other,
            Err(_) => {}
        }
    }
    Err(failure)
}
