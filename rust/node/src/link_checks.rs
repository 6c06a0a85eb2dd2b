//! Finds out when a failed link between ranks works again, and warns of it until then.
//!
//! The link's sink listens on the port that failed, and its source tries to connect there.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use exo_cluster::Input;
use exo_types::{FailedLink, LinkPath, NodeId, State, rdma_device};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::cluster::Cluster;
use crate::journal::name;
use crate::warnings::{Warning, WarningKind};

const CHECK_PERIOD: Duration = Duration::from_millis(500);
const CONNECT_DEADLINE: Duration = Duration::from_secs(1);

pub(crate) async fn run(cluster: Arc<Cluster>) {
    let mut listeners = BTreeMap::new();
    let mut reported = BTreeSet::new();
    loop {
        let version = cluster.version();
        let links = cluster.read(|machine| machine.replica().state.failed_links.clone());
        let incoming = links.iter().filter(|link| link.sink == cluster.id);
        answer(&mut listeners, incoming.filter_map(|link| link.path.tcp_address()).collect());
        let restored = check(links.iter().filter(|link| link.source == cluster.id)).await;
        if restored != reported {
            cluster.input(Input::RestoredLinks(restored.clone()));
            reported = restored;
        }
        if !links.is_empty() {
            sleep(CHECK_PERIOD).await;
        } else if cluster.changed(version).await.is_err() {
            return;
        }
    }
}

/// Listens at exactly these addresses. The kernel answers; this only empties its queues.
fn answer(listeners: &mut BTreeMap<SocketAddr, TcpListener>, addresses: BTreeSet<SocketAddr>) {
    listeners.retain(|address, _| addresses.contains(address));
    for address in addresses {
        if let Some(listener) = listeners.get(&address) {
            while listener.accept().is_ok() {}
            continue;
        }
        match listen(address) {
            Ok(listener) => drop(listeners.insert(address, listener)),
            // The address is gone, or the rank still listens there and answers for us.
            Err(error) => tracing::trace!("cannot listen at {address}: {error}"),
        }
    }
}

fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let listener = TcpListener::bind(address)?;
    listener.set_nonblocking(true)?;
    Ok(listener)
}

/// The links that work, by sink.
async fn check(links: impl Iterator<Item = &FailedLink>) -> BTreeSet<(NodeId, LinkPath)> {
    let mut checks = JoinSet::new();
    for FailedLink { sink, path, .. } in links.cloned() {
        checks.spawn(async move { works(&path).await.then_some((sink, path)) });
    }
    checks.join_all().await.into_iter().flatten().collect()
}

async fn works(path: &LinkPath) -> bool {
    match path {
        LinkPath::Tcp(address) => {
            matches!(timeout(CONNECT_DEADLINE, TcpStream::connect(address)).await, Ok(Ok(_)))
        }
        LinkPath::Rdma(interface) => exo_net::has_ipv4(rdma_device(interface)),
    }
}

pub(crate) fn warnings(state: &State) -> impl Iterator<Item = Warning> {
    state.failed_links.iter().map(|FailedLink { source, sink, path, cause }| {
        let remedy = match path {
            LinkPath::Tcp(_) => "check the network, and that no firewall blocks the ranks' ports",
            LinkPath::Rdma(_) => "check the cable",
        };
        let message = format!(
            "a rank on {} cannot reach {} {path}: {cause}. Models avoid that link until it works \
             again; {remedy}",
            name(state, source),
            name(state, sink),
        );
        Warning::new(WarningKind::FailedLink, message).about(sink)
    })
}
