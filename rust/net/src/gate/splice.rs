//! Copies bytes between a peer's connection and the local zenoh router.

use std::io;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::sync::{Semaphore, mpsc};
use tokio::time::timeout;

const CHUNK_BYTES: usize = 128 << 10;
/// zenoh stops serving all its peers while one of them takes no data. So we take the data and
/// hold it for that peer, up to far more than the windows of its streams allow.
const MAX_BACKLOG_BYTES: usize = 160 << 20;
/// Time for the peer to read our last bytes, which closing at once could discard.
const LINGER: Duration = Duration::from_secs(1);

/// Returns when either side closes, or the peer is silent for `silence_limit`.
pub(super) async fn splice(
    peer: impl AsyncRead + AsyncWrite,
    mut zenoh: TcpStream,
    silence_limit: Duration,
) -> io::Result<()> {
    zenoh.set_nodelay(true)?;
    let ((from_peer, to_peer), (from_zenoh, to_zenoh)) = (tokio::io::split(peer), zenoh.split());
    tokio::select! {
        result = inward(from_peer, to_zenoh, silence_limit) => result,
        result = outward(from_zenoh, to_peer) => result,
    }
}

async fn inward(
    mut peer: impl AsyncRead + Unpin,
    mut zenoh: WriteHalf<'_>,
    silence_limit: Duration,
) -> io::Result<()> {
    let mut chunk = Vec::with_capacity(CHUNK_BYTES);
    while timeout(silence_limit, peer.read_buf(&mut chunk)).await?? > 0 {
        zenoh.write_all(&chunk).await?;
        chunk.clear();
    }
    Ok(())
}

async fn outward(mut zenoh: ReadHalf<'_>, mut peer: impl AsyncWrite + Unpin) -> io::Result<()> {
    let room = &Semaphore::new(MAX_BACKLOG_BYTES);
    let (backlog, mut waiting) = mpsc::unbounded_channel();
    let read = async move {
        let mut chunk = Vec::with_capacity(CHUNK_BYTES);
        // If zenoh's end breaks, what it sent before still goes out.
        while zenoh.read_buf(&mut chunk).await.is_ok_and(|length| length > 0) {
            let _ = backlog.send((chunk.to_vec(), room.acquire_many(chunk.len() as u32).await));
            chunk.clear();
        }
        Ok(())
    };
    let write = async {
        while let Some((chunk, _room)) = waiting.recv().await {
            peer.write_all(&chunk).await?;
            peer.flush().await?;
        }
        peer.shutdown().await
    };
    tokio::try_join!(biased; read, write)?;
    tokio::time::sleep(LINGER).await;
    Ok(())
}
