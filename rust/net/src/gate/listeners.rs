//! The sockets that listen on the peer port.

use std::collections::HashMap;
use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

use super::Gate;
use crate::error::{Error, Result};
use crate::interfaces::LocalAddress;

const BACKLOG: i32 = 1024;
/// Accepting fails when descriptors run out, and would then spin.
const ACCEPT_RETRY_PERIOD: Duration = Duration::from_millis(100);

pub(crate) struct Listeners {
    gate: Arc<Gate>,
    port: u16,
    tasks: HashMap<SocketAddr, JoinHandle<()>>,
}

impl Listeners {
    pub fn new(gate: Arc<Gate>) -> Self {
        Self { port: gate.context.config.port, gate, tasks: HashMap::new() }
    }

    /// Settled by the first socket, if the configuration left it open.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Listens on all addresses with one socket, or on exactly those of the named interfaces.
    pub fn follow(&mut self, addresses: &[LocalAddress]) -> Result<()> {
        if self.gate.context.config.interfaces.is_empty() {
            return self.listen_everywhere().map_err(|error| self.explain(&error));
        }
        let wanted: Vec<_> = addresses.iter().map(|local| local.with_port(0)).collect();
        for (_, task) in self.tasks.extract_if(|address, _| !wanted.contains(address)) {
            task.abort();
        }
        for address in wanted {
            match self.listen(address) {
                // The address is not ready yet, or has just gone.
                Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {}
                result => result.map_err(|error| self.explain(&error))?,
            }
        }
        if self.port == 0 {
            return Err(Error::start("the named interfaces have no address to pick a port on"));
        }
        Ok(())
    }

    /// Returns once the port is free.
    pub async fn close(&mut self) {
        for (_, task) in self.tasks.drain() {
            task.abort();
            let _ = task.await;
        }
    }

    fn explain(&self, error: &io::Error) -> Error {
        Error::binding("zenoh", self.port, error)
    }

    fn listen_everywhere(&mut self) -> io::Result<()> {
        if !self.tasks.is_empty() {
            return Ok(());
        }
        self.serve((Ipv6Addr::UNSPECIFIED, 0).into(), bind_everywhere(self.port)?)
    }

    fn listen(&mut self, address: SocketAddr) -> io::Result<()> {
        if self.tasks.contains_key(&address) {
            return Ok(());
        }
        let mut endpoint = address;
        endpoint.set_port(self.port);
        self.serve(address, bind(endpoint)?)
    }

    fn serve(&mut self, address: SocketAddr, listener: TcpListener) -> io::Result<()> {
        self.port = listener.local_addr()?.port();
        self.tasks.insert(address, tokio::spawn(accept(listener, self.gate.clone())));
        Ok(())
    }
}

impl Drop for Listeners {
    fn drop(&mut self) {
        self.tasks.values().for_each(JoinHandle::abort);
    }
}

async fn accept(listener: TcpListener, gate: Arc<Gate>) {
    loop {
        match listener.accept().await {
            Ok((socket, address)) => gate.on_accepted(socket, address),
            Err(error) => {
                tracing::debug!("cannot accept a connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_PERIOD).await;
            }
        }
    }
}

/// In both address families, or in IPv4 alone on a machine without IPv6.
pub(crate) fn bind_everywhere(port: u16) -> io::Result<TcpListener> {
    match bind((Ipv6Addr::UNSPECIFIED, port).into()) {
        Err(error) if error.kind() != io::ErrorKind::AddrInUse => {
            bind((Ipv4Addr::UNSPECIFIED, port).into())
        }
        result => result,
    }
}

pub(crate) fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = Socket::new(Domain::for_address(address), Type::STREAM, None)?;
    if address.is_ipv6() {
        socket.set_only_v6(!address.ip().is_unspecified())?;
    }
    socket.set_reuse_address(true)?;
    socket.set_nonblocking(true)?;
    socket.bind(&address.into())?;
    socket.listen(BACKLOG)?;
    TcpListener::from_std(socket.into())
}
