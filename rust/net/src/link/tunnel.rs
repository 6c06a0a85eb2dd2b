//! TLS around a ring's connections, when there is a cluster key. zenoh talks to our loopback end.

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
    let (key, stop) = (key.clone(), CancellationToken::new());
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    RUNTIME.spawn(stop.clone().run_until_cancelled_owned(async move {
        while let Ok(place) = room.clone().acquire_owned().await {
            let Ok((socket, _)) = listener.accept().await else {
                tokio::time::sleep(ACCEPT_RETRY_PERIOD).await;
                continue;
            };
            let key = key.clone();
            tokio::spawn(async move {
                let _place = place;
                socket.set_nodelay(true)?;
                let secured = timeout(HANDSHAKE_DEADLINE, key.accept(socket)).await??;
                carry(secured, TcpStream::connect(zenoh).await?).await
            });
        }
    }));
    Ok(stop.drop_guard())
}

/// Secures a connection, and returns a loopback address at which zenoh may take it over, once.
pub(super) fn offer(
    key: &ClusterKey,
    socket: std::net::TcpStream,
    deadline: Duration,
) -> io::Result<SocketAddr> {
    socket.set_nodelay(true)?;
    socket.set_nonblocking(true)?;
    RUNTIME.block_on(async {
        let secured = timeout(deadline, key.connect(TcpStream::from_std(socket)?)).await??;
        let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
        let address = listener.local_addr()?;
        tokio::spawn(async move {
            let (zenoh, _) = timeout(HANDSHAKE_DEADLINE, listener.accept()).await??;
            drop(listener);
            carry(secured, zenoh).await
        });
        Ok(address)
    })
}

async fn carry(mut secured: TlsStream<TcpStream>, mut zenoh: TcpStream) -> io::Result<()> {
    zenoh.set_nodelay(true)?;
    copy_bidirectional_with_sizes(&mut secured, &mut zenoh, BUFFER_BYTES, BUFFER_BYTES)
        .await
        .map(drop)
}
