//! Copies bytes between a peer's connection and the local zenoh router.

use std::collections::VecDeque;
use std::io;
use std::time::Duration;

use bytes::{Buf, Bytes};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::time::timeout;

const CHUNK_BYTES: usize = 128 << 10;
/// zenoh stops serving all its peers while one of them takes no data. So we take the data and
/// hold it for that peer, up to far more than the windows of its streams allow.
const MAX_BACKLOG_BYTES: usize = 160 << 20;
/// Time for the peer to read our last bytes, which closing at once could discard.
const LINGER: Duration = Duration::from_secs(1);

/// Returns when either side closes, or the peer is silent for `silence_limit`.
pub(super) async fn splice(
    mut peer: TcpStream,
    mut zenoh: TcpStream,
    silence_limit: Duration,
) -> io::Result<()> {
    zenoh.set_nodelay(true)?;
    let ((from_peer, to_peer), (from_zenoh, to_zenoh)) = (peer.split(), zenoh.split());
    tokio::select! {
        result = inward(from_peer, to_zenoh, silence_limit) => result,
        result = outward(from_zenoh, to_peer) => result,
    }
}

async fn inward(
    mut peer: ReadHalf<'_>,
    mut zenoh: WriteHalf<'_>,
    limit: Duration,
) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    while timeout(limit, peer.read_buf(&mut chunk)).await?? > 0 {
        zenoh.write_all(&chunk).await?;
        chunk.clear();
    }
    Ok(())
}

async fn outward(mut zenoh: ReadHalf<'_>, mut peer: WriteHalf<'_>) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    let (mut backlog, mut backlog_bytes) = (VecDeque::<Bytes>::new(), 0);
    let mut is_open = true;
    while is_open || !backlog.is_empty() {
        let oldest = backlog.front().map_or(&[][..], |oldest| oldest);
        tokio::select! {
            biased;
            written = peer.write(oldest), if !oldest.is_empty() => {
                let written = written?;
                backlog_bytes -= written;
                backlog[0].advance(written);
                if backlog[0].is_empty() {
                    backlog.pop_front();
                }
            }
            read = zenoh.read_buf(&mut chunk), if is_open && backlog_bytes < MAX_BACKLOG_BYTES => {
                is_open = read? > 0;
                // An error here shows again when the backlog is written.
                let written = if backlog.is_empty() { peer.try_write(&chunk).unwrap_or(0) } else { 0 };
                if written < chunk.len() {
                    backlog_bytes += chunk.len() - written;
                    backlog.push_back(Bytes::copy_from_slice(&chunk[written..]));
                }
                chunk.clear();
            }
        }
    }
    peer.shutdown().await?;
    tokio::time::sleep(LINGER).await;
    Ok(())
}
