//! Copies bytes between a peer's connection and the local zenoh router.
//!
//! Outgoing bytes are buffered for each peer. zenoh 1.10.2's `route_data` pushes to one connection
//! after another on the caller's thread, and waits at a full one for up to `wait_before_close`. One
//! frozen peer would so hold up every other, heartbeats included, and they would time this node
//! out. Its alternative, `CongestionControl::Drop`, loses messages whenever a healthy peer is slow.
//!
//! `other_peers_do_not_wait_for_a_full_connection_to_time_out` fails without the buffer.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;

const CHUNK_BYTES: usize = 128 << 10;
/// For each peer, and far more than the windows of its streams allow.
const MAX_BACKLOG_BYTES: usize = 160 << 20;
/// Time for the peer to read our last bytes, which closing at once could discard.
const LINGER: Duration = Duration::from_secs(1);

pub(super) enum ClosedBy {
    Peer,
    LocalRouter,
}

/// Returns when either side closes. Fails if the peer is silent for `silence_limit`.
pub(super) async fn splice(
    peer: impl AsyncRead + AsyncWrite,
    mut zenoh: TcpStream,
    silence_limit: Duration,
) -> io::Result<ClosedBy> {
    zenoh.set_nodelay(true)?;
    let (from_peer, to_peer) = tokio::io::split(peer);
    let (from_zenoh, to_zenoh) = zenoh.split();
    tokio::select! {
        result = copy_in(from_peer, to_zenoh, silence_limit) => result.map(|()| ClosedBy::Peer),
        result = copy_out(from_zenoh, to_peer) => result.map(|()| ClosedBy::LocalRouter),
    }
}

async fn copy_in(
    mut peer: impl AsyncRead + Unpin,
    mut zenoh: WriteHalf<'_>,
    silence_limit: Duration,
) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    loop {
        let Ok(read) = timeout(silence_limit, peer.read_buf(&mut chunk)).await else {
            let reason = format!("the peer was silent for {silence_limit:?}");
            return Err(io::Error::new(io::ErrorKind::TimedOut, reason));
        };
        if read? == 0 {
            return Ok(());
        }
        zenoh.write_all(&chunk).await?;
        chunk.clear();
    }
}

async fn copy_out(mut zenoh: ReadHalf<'_>, mut peer: impl AsyncWrite + Unpin) -> io::Result<()> {
    // One permit for each byte in the backlog.
    let budget = &Semaphore::new(MAX_BACKLOG_BYTES);
    let (backlog, mut waiting) = mpsc::unbounded_channel();
    let read = async move {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        loop {
            let length = match zenoh.read_buf(&mut chunk).await {
                Ok(0) => return Ok(()),
                Ok(length) => length,
                // Not an error of the splice, so that what zenoh sent before still goes out.
                Err(error) => {
                    tracing::debug!("a loopback connection to zenoh broke: {error}");
                    return Ok(());
                }
            };
            let permits = budget.acquire_many(length as u32).await.expect("it is never closed");
            backlog.send((chunk.to_vec(), permits)).expect("the receiver outlives this future");
            chunk.clear();
        }
    };
    let write = async {
        while let Some((chunk, _permits)) = waiting.recv().await {
            peer.write_all(&chunk).await?;
            peer.flush().await?;
        }
        peer.shutdown().await
    };
    tokio::try_join!(biased; read, write)?;
    tokio::time::sleep(LINGER).await;
    Ok(())
}
