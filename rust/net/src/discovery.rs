//! Multicast announcements on each interface.
//!
//! A node announces itself as it starts and then every second, and whoever hears a node that it
//! has no connection to dials it. IPv4 covers loopback and most networks; IPv6 covers a bare
//! cable, whose ends have only link-local addresses.
//!
//! zenoh 1.10.2's scouting cannot do this. It lists the interfaces once for each process (`IFACES`
//! in `zenoh-util`), so it misses a cable that is plugged in later. It uses one multicast group,
//! and joins an IPv6 one on the default interface only (`bind_mcast_port`). Its `Hello` has no room
//! for a namespace, and it would dial the peer itself, past `gate`.

use std::collections::{BTreeMap, HashSet};
use std::env::consts::OS;
use std::io;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, SocketAddrV6};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use socket2::{Domain, Socket, Type};
use tokio::net::UdpSocket;
use tokio_util::sync::DropGuard;

use crate::context::{Context, Identity};
use crate::error::{Error, Result, explain, is_local_network_denial};
use crate::event::Warning;
use crate::gate::Gate;
use crate::interfaces::LocalAddress;

const GROUP_V4: Ipv4Addr = Ipv4Addr::new(239, 255, 222, 137);
const GROUP_V6: Ipv6Addr = Ipv6Addr::new(0xff12, 0, 0, 0, 0, 0, 0xe0a1, 0xde89);
pub(crate) const MAX_DATAGRAM_BYTES: usize = 4096;
const RECEIVE_RETRY_PERIOD: Duration = Duration::from_secs(1);

#[derive(Serialize, Deserialize)]
struct Announcement {
    exo: Identity,
    port: u16,
}

pub(crate) struct Discovery {
    context: Arc<Context>,
    gate: Arc<Gate>,
    announcement: Vec<u8>,
    groups: BTreeMap<LocalAddress, Multicast>,
}

/// Announces and listens on one interface, in one address family.
struct Multicast {
    sender: Socket,
    group: SocketAddr,
    _listening: DropGuard,
}

impl Discovery {
    pub fn new(context: Arc<Context>, gate: Arc<Gate>, port: u16) -> Self {
        let announcement = serde_json::to_vec(&Announcement { exo: context.me.clone(), port });
        let announcement = announcement.expect("announcements are plain data");
        Self { context, gate, announcement, groups: BTreeMap::new() }
    }

    /// Opens and closes sockets to match the interfaces. One that fails is tried again at the
    /// next call: a new IPv6 address, for one, cannot be used for its first second or two.
    pub fn follow(&mut self, addresses: &[LocalAddress]) -> Result<()> {
        let wanted = multicast_addresses(addresses);
        self.groups.retain(|local, _| wanted.contains(&local));
        let port = self.context.config.discovery_port;
        for local in wanted {
            if self.groups.contains_key(local) {
                continue;
            }
            match self.open_multicast(local, port) {
                Ok(multicast) => {
                    self.groups.insert(local.clone(), multicast);
                }
                Err(error) if is_port_error(&error) => {
                    return Err(Error::binding("discovery", port, &error));
                }
                Err(error) => tracing::debug!("no discovery on {:?}: {error}", local.address),
            }
        }
        Ok(())
    }

    pub fn announce(&self) {
        let mut denial = None;
        let mut reached_network = false;
        for (local, multicast) in &self.groups {
            let ip = local.address.ip;
            match multicast.sender.send_to(&self.announcement, &multicast.group.into()) {
                Ok(_) => reached_network |= ip.is_ipv4() && !ip.is_loopback(),
                Err(error) if ip.is_ipv4() && is_local_network_denial(OS, &error) => {
                    denial = Some(error);
                }
                Err(error) => tracing::trace!("no announcement on {:?}: {error}", local.address),
            }
        }
        // A tunnel gives the same error, so it counts only when no network works.
        if !reached_network && let Some(error) = denial {
            let text = format!("cannot look for other nodes: {}", explain(OS, &error));
            self.context.warn_once(Warning::Network(text));
        }
    }

    fn open_multicast(&self, local: &LocalAddress, port: u16) -> io::Result<Multicast> {
        let (sender, receiver, group) = join_group(local, port)?;
        let listening = self.context.stop.child_token();
        let listen = listen(receiver, self.context.clone(), self.gate.clone());
        tokio::spawn(listening.clone().run_until_cancelled_owned(listen));
        Ok(Multicast { sender, group, _listening: listening.drop_guard() })
    }
}

/// One address for each interface and address family.
pub(crate) fn multicast_addresses(addresses: &[LocalAddress]) -> Vec<&LocalAddress> {
    let mut served = HashSet::new();
    addresses
        .iter()
        .filter(|local| local.address.ip.is_ipv4() || local.address.needs_scope())
        .filter(|local| served.insert((local.index, local.address.ip.is_ipv4())))
        .collect()
}

/// A sender and a receiver on one interface, and the address of their group.
pub(crate) fn join_group(
    local: &LocalAddress,
    port: u16,
) -> io::Result<(Socket, UdpSocket, SocketAddr)> {
    let source = local.with_port(0);
    let open = || {
        let socket = Socket::new(Domain::for_address(source), Type::DGRAM, None)?;
        socket.set_nonblocking(true).map(|()| socket)
    };
    let sender = open()?;
    let receiver = open()?;
    sender.bind(&source.into())?;
    receiver.set_reuse_address(true)?;
    receiver.set_reuse_port(true)?;
    let group = match local.address.ip {
        IpAddr::V4(ip) => {
            sender.set_multicast_if_v4(&ip)?;
            // Linux alone also delivers what other sockets joined on other interfaces.
            #[cfg(target_os = "linux")]
            let _ = receiver.set_multicast_all_v4(false);
            receiver.join_multicast_v4(&GROUP_V4, &ip)?;
            SocketAddr::from((GROUP_V4, port))
        }
        IpAddr::V6(_) => {
            sender.set_multicast_if_v6(local.index)?;
            receiver.join_multicast_v6(&GROUP_V6, local.index)?;
            SocketAddrV6::new(GROUP_V6, port, 0, local.index).into()
        }
    };
    // Bound to the group, the socket takes no unicast from other interfaces.
    receiver.bind(&group.into())?;
    Ok((sender, UdpSocket::from_std(receiver.into())?, group))
}

/// Who announces itself in a datagram, and where it listens.
pub(crate) fn read_announcement(
    datagram: &[u8],
    mut from: SocketAddr,
) -> Option<(Identity, SocketAddr)> {
    let Announcement { exo: peer, port } = serde_json::from_slice(datagram).ok()?;
    from.set_port(port);
    peer.is_well_formed().then_some((peer, from))
}

pub(crate) fn is_port_error(error: &io::Error) -> bool {
    matches!(error.kind(), io::ErrorKind::AddrInUse | io::ErrorKind::PermissionDenied)
}

async fn listen(socket: UdpSocket, context: Arc<Context>, gate: Arc<Gate>) {
    let mut datagram = vec![0; MAX_DATAGRAM_BYTES];
    loop {
        let (length, from) = match socket.recv_from(&mut datagram).await {
            Ok(received) => received,
            Err(error) => {
                tracing::debug!("cannot receive announcements: {error}");
                tokio::time::sleep(RECEIVE_RETRY_PERIOD).await;
                continue;
            }
        };
        let Some((peer, address)) = read_announcement(&datagram[..length], from) else { continue };
        if peer.incarnation == context.me.incarnation {
            continue;
        }
        match context.me.refusal_of(&peer) {
            Some(reason) => context.report_refusal(&peer, address.ip(), reason),
            None => gate.on_discovered(peer.incarnation, address),
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::config::MAX_NAME_BYTES;
    use crate::corruption::{damaged, damages, identities};

    const FROM: SocketAddr = SocketAddr::new(IpAddr::V4(Ipv4Addr::new(192, 0, 2, 1)), 9);

    fn datagram(exo: &Identity, port: u16) -> Vec<u8> {
        serde_json::to_vec(&Announcement { exo: exo.clone(), port }).unwrap()
    }

    proptest! {
        #![proptest_config(crate::seeded_cases(500))]

        #[test]
        fn any_announcement_fits_a_datagram_and_is_read_back(peer in identities(), port: u16) {
            let datagram = datagram(&peer, port);
            prop_assert!(datagram.len() <= MAX_DATAGRAM_BYTES);
            let address = SocketAddr::new(FROM.ip(), port);
            prop_assert_eq!(read_announcement(&datagram, FROM), Some((peer, address)));
        }

        #[test]
        fn a_damaged_announcement_is_ignored_or_within_limits(
            peer in identities(),
            damages in damages(),
        ) {
            let datagram = damaged(datagram(&peer, 1), &damages);
            if let Some((read, address)) = read_announcement(&datagram, FROM) {
                prop_assert!(read.node.len().max(read.namespace.len()) <= MAX_NAME_BYTES);
                prop_assert_eq!(address.ip(), FROM.ip());
            }
        }
    }
}
