//! Connects a decoding instance to a linked one that prefills for it. Whatever goes wrong, the
//! decoder is only told that the transfer is over, and computes the rest itself.

use std::sync::Arc;
use std::time::Duration;

use exo_net::{Stream, Traffic};
use exo_types::InstanceId;
use exo_types::prefill::Frame;
use rand::random;
use tokio::time::timeout;

use crate::driver::{Driver, encode};
use crate::error::Result;
use crate::generation::{Target, ready, unless_lost};
use crate::runners::Tunnel;

const SERVICE: &str = "prefill";
/// For a prefilling instance whose queue is long. One that has died or frozen is noticed sooner.
const SILENCE_LIMIT: Duration = Duration::from_secs(120);

/// The least busy instance that prefills for `decoder` and is ready.
pub(crate) fn choose(driver: &Driver, decoder: &InstanceId) -> Option<Target> {
    if !driver.config.disaggregation {
        return None;
    }
    driver.read(|machine| {
        let state = &machine.replica().state;
        let links = || state.instance_links.values();
        // Two instances that prefilled for each other could each fill up waiting for the other.
        if links().any(|link| link.prefill_instances.contains(decoder)) {
            return None;
        }
        let own = links().filter(|link| link.decode_instances.contains(decoder));
        let candidates = own.flat_map(|link| &link.prefill_instances).filter_map(|id| {
            let tasks = state.tasks.values().filter(|task| task.instance_id == *id).count();
            Some((tasks, ready(machine, id)?))
        });
        // The state lags, so a burst would otherwise all go to the first.
        candidates.min_by_key(|(tasks, _)| (*tasks, random::<u32>())).map(|(_, target)| target)
    })
}

pub(crate) async fn fetch(driver: Arc<Driver>, decoder: InstanceId, tunnel: Tunnel) {
    let Some(target) = choose(&driver, &decoder) else { return };
    let transfer = async {
        let other = if target.node == driver.id {
            End::Runner(Tunnel::to_prefill(&driver, &target.runner)?)
        } else {
            let stream = driver.net.open(target.node.as_str(), SERVICE, Traffic::Bulk);
            let mut stream = stream.await.ok()?;
            stream.sender.send(encode(&target.runner)).await.ok()?;
            End::Node(stream)
        };
        splice(End::Runner(tunnel), other).await
    };
    if unless_lost(&driver, &target, transfer).await.flatten().is_none() {
        let node = &target.node;
        tracing::warn!("node {node:.8} did not finish prefilling a prompt, so its decoder will");
    }
}

pub(crate) fn serve(driver: &Arc<Driver>) -> Result<()> {
    driver.serve(SERVICE, answer)
}

async fn answer(driver: Arc<Driver>, mut stream: Stream) -> Option<()> {
    let runner = timeout(SILENCE_LIMIT, stream.receiver.recv()).await.ok()?.ok()??;
    let tunnel = Tunnel::to_prefill(&driver, &serde_json::from_slice(&runner).ok()?)?;
    splice(End::Node(stream), End::Runner(tunnel)).await
}

enum End {
    Runner(Tunnel),
    Node(Stream),
}

impl End {
    async fn send(&mut self, frame: Frame) -> Option<()> {
        match self {
            Self::Runner(tunnel) => tunnel.send(frame),
            Self::Node(stream) => {
                let message = [&encode(&frame)[..], b"\n", frame.body()].concat();
                stream.sender.send(message.into()).await.ok()
            }
        }
    }

    /// Cancel-safe.
    async fn receive(&mut self) -> Option<Frame> {
        let message = match self {
            Self::Runner(tunnel) => return tunnel.receive().await,
            Self::Node(stream) => stream.receiver.recv().await.ok()??,
        };
        let mut parts = message.splitn(2, |&byte| byte == b'\n');
        let (mut frame, body): (Frame, _) =
            (serde_json::from_slice(parts.next()?).ok()?, parts.next()?);
        frame.body_to_fill().filter(|room| room.len() == body.len())?.copy_from_slice(body);
        Some(frame)
    }
}

/// Unset unless it was the decoder that ended the transfer.
async fn splice(mut decoder: End, mut prefiller: End) -> Option<()> {
    loop {
        let pass_one = async {
            tokio::select! {
                biased;
                frame = decoder.receive() => match frame? {
                    Frame::Closed => Some(true),
                    frame => prefiller.send(frame).await.map(|()| false),
                },
                frame = prefiller.receive() => match frame? {
                    Frame::Closed => None,
                    frame => decoder.send(frame).await.map(|()| false),
                },
            }
        };
        if timeout(SILENCE_LIMIT, pass_one).await.ok()?? {
            return Some(());
        }
    }
}
