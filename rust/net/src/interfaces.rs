//! The addresses that this node may use.

use std::ffi::CString;
use std::net::{IpAddr, SocketAddr, SocketAddrV6};

use serde::{Deserialize, Serialize};

use crate::context::Context;
use crate::error::{Error, Result};
use crate::event::Warning;

const LOOPBACK_NAMES: [&str; 2] = ["lo", "lo0"];

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct InterfaceAddress {
    pub interface: String,
    pub ip: IpAddr,
}

impl InterfaceAddress {
    /// An IPv6 link-local address means nothing without the index of the interface to use,
    /// which differs from machine to machine.
    pub(crate) fn needs_scope(&self) -> bool {
        matches!(self.ip, IpAddr::V6(ip) if ip.is_unicast_link_local())
    }
}

/// The index tells apart two interfaces that had the same name, one after the other.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LocalAddress {
    pub address: InterfaceAddress,
    pub index: u32,
}

impl LocalAddress {
    pub fn with_port(&self, port: u16) -> SocketAddr {
        match self.address.ip {
            IpAddr::V6(ip) if self.address.needs_scope() => {
                SocketAddrV6::new(ip, port, 0, self.index).into()
            }
            ip => SocketAddr::new(ip, port),
        }
    }
}

/// The addresses of the running interfaces with these names, or of all if there are no names.
pub(crate) fn scan(names: &[String]) -> Vec<LocalAddress> {
    let is_chosen = |name: &str| {
        names.is_empty() || names.iter().any(|chosen| aliases(chosen).any(|alias| alias == name))
    };
    let mut found: Vec<_> = if_addrs::get_if_addrs()
        .inspect_err(|error| tracing::debug!("cannot list the network interfaces: {error}"))
        .unwrap_or_default()
        .into_iter()
        .filter(|found| is_chosen(&found.name) && (found.is_oper_up() || found.is_loopback()))
        .map(|found| LocalAddress {
            index: found.index.unwrap_or(0),
            address: InterfaceAddress { ip: found.ip(), interface: found.name },
        })
        .collect();
    found.sort();
    found
}

/// The addresses of the running interfaces with these names, whether or not a node uses them.
pub fn addresses_of(names: &[String]) -> Vec<InterfaceAddress> {
    let all = scan(&[]).into_iter().map(|found| found.address);
    all.filter(|address| names.contains(&address.interface)).collect()
}

/// Whether the interface is running and has an IPv4 address.
pub fn has_ipv4(name: &str) -> bool {
    addresses_of(&[name.to_owned()]).iter().any(|address| address.ip.is_ipv4())
}

/// A missing interface may be plugged in later, but if all are missing the names are wrong.
pub(crate) fn check_names(context: &Context) -> Result<()> {
    let names = &context.config.interfaces;
    let missing: Vec<_> = names.iter().filter(|name| !aliases(name).any(exists)).collect();
    let Some(first) = missing.first() else { return Ok(()) };
    if missing.len() == names.len() {
        let mut known: Vec<_> =
            scan(&[]).into_iter().map(|found| found.address.interface).collect();
        known.dedup();
        return Err(Error::Invalid(format!(
            "there is no network interface named {first:?}; this machine has {}",
            known.join(", ")
        )));
    }
    for name in missing {
        let text = format!("there is no network interface named {name:?}; waiting for it");
        context.warn_once(Warning::Network(text));
    }
    Ok(())
}

fn aliases(name: &str) -> impl Iterator<Item = &str> {
    let is_loopback = LOOPBACK_NAMES.contains(&name);
    LOOPBACK_NAMES.into_iter().filter(move |_| is_loopback).chain([name])
}

fn exists(name: &str) -> bool {
    // SAFETY: the pointer is to a NUL-terminated string that outlives the call.
    CString::new(name).is_ok_and(|name| unsafe { libc::if_nametoindex(name.as_ptr()) } != 0)
}
