//! Carries `exo_hub`'s requests between nodes, one stream each.

use std::io;
use std::time::Duration;

use bytes::Bytes;
use exo_hub::{Hub, Peers};
use exo_net::{Listener, Net, Stream, Traffic};
use futures::stream::{self, BoxStream, StreamExt, TryStreamExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio::time::timeout;

use crate::names::Names;

pub(super) const SERVICE: &str = "models";
/// Further requests wait their turn. A peer copies eight files of a model at once.
const MAX_REQUESTS: usize = 512;
const QUEUED_FRAMES: usize = 2;
/// For a peer to state its request, and to take each frame.
const PEER_TIMEOUT: Duration = Duration::from_secs(60);

pub(super) struct Link(pub Net, pub Names);

impl Peers for Link {
    fn own_id(&self) -> &str {
        self.0.node_id()
    }

    fn ids(&self) -> Vec<String> {
        self.0.peers().borrow().iter().cloned().collect()
    }

    fn name(&self, peer: &str) -> String {
        self.1.of(peer)
    }

    fn request(&self, peer: &str, request: Bytes) -> BoxStream<'static, io::Result<Bytes>> {
        let (net, peer) = (self.0.clone(), peer.to_owned());
        let answer = async move {
            let Stream { mut sender, receiver, .. } =
                net.open(&peer, SERVICE, Traffic::Bulk).await?;
            sender.send(request).await?;
            sender.finish();
            exo_net::Result::Ok(stream::try_unfold(receiver, |mut receiver| async {
                exo_net::Result::Ok(receiver.recv().await?.map(|frame| (frame, receiver)))
            }))
        };
        stream::once(answer).try_flatten().map_err(io::Error::other).boxed()
    }
}

/// Answers peers until it is dropped.
pub(super) async fn serve(hub: Hub, mut listener: Listener) {
    let mut requests = JoinSet::new();
    loop {
        tokio::select! {
            stream = listener.accept(), if requests.len() < MAX_REQUESTS => match stream {
                Some(stream) => drop(requests.spawn(answer(hub.clone(), stream))),
                None => return,
            },
            Some(_) = requests.join_next() => {}
        }
    }
}

async fn answer(hub: Hub, Stream { mut sender, mut receiver, .. }: Stream) {
    let Ok(Ok(Some(request))) = timeout(PEER_TIMEOUT, receiver.recv()).await else { return };
    let (frames, mut queue) = mpsc::channel(QUEUED_FRAMES);
    let forward = async move {
        while let Some(frame) = queue.recv().await {
            let Ok(Ok(())) = timeout(PEER_TIMEOUT, sender.send(frame)).await else { return };
        }
        sender.finish();
    };
    tokio::join!(hub.serve(&request, frames), forward);
}
