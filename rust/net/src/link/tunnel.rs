//! TLS around a ring's connections, when there is a cluster key. zenoh talks to our loopback end.
//!
//! `key` says why zenoh's own TLS link is not used. A ring's data flows one way, but keep-alives
//! flow back, so its connections too are read and written at the same time.

use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::copy_bidirectional_with_sizes;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::timeout;
use tokio_rustls::TlsStream;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::health::IdleConnections;
use crate::context::RUNTIME;
use crate::key::ClusterKey;

const BUFFER_BYTES: usize = 256 << 10;
const HANDSHAKE_DEADLINE: Duration = Duration::from_secs(10);
const ACCEPT_RETRY_PERIOD: Duration = Duration::from_millis(100);
const MAX_CONNECTIONS: usize = 64;

/// Joins each connection that proves the key to `zenoh`, until the guard is dropped. Those that
/// are open by then end when zenoh closes them.
pub(super) fn serve(key: &ClusterKey, at: SocketAddr, zenoh: SocketAddr) -> io::Result<DropGuard> {
    let listener = RUNTIME.block_on(TcpListener::bind(at))?;
    let stop = CancellationToken::new();
    RUNTIME.spawn(stop.clone().run_until_cancelled_owned(accept(listener, key.clone(), zenoh)));
    Ok(stop.drop_guard())
}

async fn accept(listener: TcpListener, key: ClusterKey, zenoh: SocketAddr) {
    let permits = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let idle = Arc::new(IdleConnections::default());
    loop {
        let permit = permits.clone().acquire_owned().await.expect("it is never closed");
        let (socket, from) = match listener.accept().await {
            Ok(accepted) => accepted,
            Err(error) => {
                tracing::debug!("cannot accept a ring connection: {error}");
                tokio::time::sleep(ACCEPT_RETRY_PERIOD).await;
                continue;
            }
        };
        let (key, idle) = (key.clone(), idle.clone());
        tokio::spawn(run_logged(from, async move {
            let _permit = permit;
            if timeout(HANDSHAKE_DEADLINE, socket.peek(&mut [0])).await.is_err() {
                idle.keep(socket);
                return Ok(());
            }
            socket.set_nodelay(true)?;
            let secured = timeout(HANDSHAKE_DEADLINE, key.accept(socket)).await??;
            splice(secured, TcpStream::connect(zenoh).await?).await
        }));
    }
}

/// Secures a connection, and returns a loopback address at which zenoh may take it over, once.
pub(super) fn offer(
    key: &ClusterKey,
    socket: std::net::TcpStream,
    deadline: Duration,
) -> io::Result<SocketAddr> {
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    let peer = socket.peer_addr()?;
    RUNTIME.block_on(async {
        let secured = timeout(deadline, key.connect(TcpStream::from_std(socket)?)).await??;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        tokio::spawn(run_logged(peer, async move {
            let (zenoh, _) = timeout(HANDSHAKE_DEADLINE, listener.accept()).await??;
            drop(listener);
            splice(secured, zenoh).await
        }));
        Ok(address)
    })
}

async fn run_logged(peer: SocketAddr, connection: impl Future<Output = io::Result<()>>) {
    match connection.await {
        Ok(()) => tracing::debug!("the ring connection with {peer} was closed"),
        Err(error) => tracing::debug!("the ring connection with {peer} ended: {error}"),
    }
}

async fn splice(mut secured: TlsStream<TcpStream>, mut zenoh: TcpStream) -> io::Result<()> {
    zenoh.set_nodelay(true)?;
    copy_bidirectional_with_sizes(&mut secured, &mut zenoh, BUFFER_BYTES, BUFFER_BYTES).await?;
    Ok(())
}
