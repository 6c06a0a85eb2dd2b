//! Finds out when a failed link between ranks works again, and warns of it until then.
//!
//! The link's sink listens on the port that failed, and its source tries to connect there.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use exo_cluster::{Input, failure};
use exo_net::link::mlx_address;
use exo_types::{
    FailedLink, Instance, LinkPath, NodeId, NodeNames, RunnerStatus, State, rdma_device,
};
use tokio::net::TcpStream;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use crate::cluster::Cluster;
use crate::warnings::{Warning, WarningKind};

const CHECK_PERIOD: Duration = Duration::from_millis(500);
const CONNECT_DEADLINE: Duration = Duration::from_secs(1);

pub(crate) async fn run(cluster: Arc<Cluster>) {
    let mut listeners = BTreeMap::new();
    let mut reported = BTreeSet::new();
    loop {
        let version = cluster.version();
        let duties = cluster.read(|machine| Duties::of(&cluster.id, &machine.replica().state));
        answer(&mut listeners, duties.listen_at);
        let restored = check(duties.check).await;
        if restored != reported {
            cluster.input(Input::RestoredLinks(restored.clone()));
            reported = restored;
        }
        if duties.has_failed_links {
            sleep(CHECK_PERIOD).await;
        } else if cluster.changed(version).await.is_err() {
            return;
        }
    }
}

/// One node's part in checking the failed links.
#[derive(Debug, Default, PartialEq)]
struct Duties {
    has_failed_links: bool,
    listen_at: BTreeSet<SocketAddr>,
    check: Vec<FailedLink>,
}

impl Duties {
    fn of(node: &NodeId, state: &State) -> Self {
        let mut duties =
            Self { has_failed_links: !state.failed_links.is_empty(), ..Self::default() };
        for link in &state.failed_links {
            let user = instance_on(link, state);
            // A rank answers for itself, and on macOS our listener would take its connections.
            if link.sink == *node && user.is_none() {
                duties.listen_at.extend(link.path.tcp_address());
            }
            // While ranks connect, MLX would take a check for its neighbour.
            let is_connecting = |id| state.runners.get(id) == Some(&RunnerStatus::Connecting);
            if link.source == *node && !user.is_some_and(|it| it.runners().any(is_connecting)) {
                duties.check.push(link.clone());
            }
        }
        duties
    }
}

/// The instance whose rank still has the link's port, as its own or as MLX's.
fn instance_on<'a>(link: &FailedLink, state: &'a State) -> Option<&'a Instance> {
    let address = link.path.tcp_address()?;
    let dials_it = |instance: &&Instance| {
        let hosts = instance.hosts_by_node().get(&link.source).into_iter().flatten();
        hosts.map(|&host| host.into()).any(|host| host == address || mlx_address(host) == address)
    };
    let instances = state.instances.values().map(Arc::as_ref);
    instances.filter(dials_it).find(|instance| failure(state, instance).is_none())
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
            // The address is gone, or the rank has yet to exit.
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
async fn check(links: Vec<FailedLink>) -> BTreeSet<(NodeId, LinkPath)> {
    let mut checks = JoinSet::new();
    for FailedLink { sink, path, .. } in links {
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

pub(crate) fn warnings(state: &State, names: &NodeNames) -> impl Iterator<Item = Warning> {
    state.failed_links.iter().map(|FailedLink { source, sink, path, cause }| {
        let remedy = match path {
            LinkPath::Tcp(_) => "check the network, and that no firewall blocks the ranks' ports",
            LinkPath::Rdma(_) => "check the cable",
        };
        let message = format!(
            "a rank on {} cannot reach {} {path}: {cause}. Models avoid that link until it works \
             again; {remedy}",
            names.of(source),
            names.of(sink),
        );
        Warning::new(WarningKind::FailedLink, message).about(sink)
    })
}

#[cfg(test)]
mod tests {
    use exo_types::{Host, InstanceKind, ModelCard, Shard, ShardAssignments};

    use super::*;

    #[test]
    fn checks_keep_out_of_the_way_of_ranks() {
        let (source, sink): (NodeId, NodeId) = ("a".into(), "b".into());
        let host = Host { ip: [192, 0, 2, 2].into(), port: 61000 };
        let path = LinkPath::Tcp(mlx_address(host.into()));
        let link =
            FailedLink { source: source.clone(), sink: sink.clone(), path, cause: "".into() };
        let card = Arc::new(ModelCard::new("a/b".parse().unwrap(), 100, 2, 8));
        let instance = Instance {
            instance_id: "i".into(),
            shard_assignments: ShardAssignments {
                model_id: card.model_id.clone(),
                runner_to_shard: [("r".into(), Shard::whole(card))].into(),
                node_to_runner: [(source.clone(), "r".into())].into(),
            },
            kind: InstanceKind::Ring {
                hosts_by_node: [(source.clone(), vec![host])].into(),
                ephemeral_port: host.port,
            },
        };
        let mut state = State { failed_links: vec![link], ..State::default() };
        let checks_and_listeners = |state: &State| {
            (Duties::of(&source, state).check.len(), Duties::of(&sink, state).listen_at.len())
        };
        assert_eq!(checks_and_listeners(&state), (1, 1));
        state.instances.insert("i".into(), Arc::new(instance));
        for (status, expected) in [
            (RunnerStatus::Connecting, (0, 0)),
            (RunnerStatus::Running, (1, 0)),
            (RunnerStatus::failed("broken", true), (1, 1)),
        ] {
            state.runners.insert("r".into(), status);
            assert_eq!(checks_and_listeners(&state), expected);
        }
    }
}
