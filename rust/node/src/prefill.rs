//! Connects a decoding instance to a linked one that prefills for it. Whatever goes wrong, the
//! decoder is only told that the transfer is over, and computes the rest itself.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use exo_net::{Net, Stream, Traffic};
use exo_types::prefill::Frame;
use tokio::sync::mpsc;

use crate::cluster::Cluster;
use crate::error::Result;
use crate::peer::{self, Interruption, decode, encode};
use crate::runners::{Runners, Tunnel};
use crate::target::{Target, prefiller_for};
use crate::tasks::Tasks;

const SERVICE: &str = "prefill";
/// For a prefilling instance whose queue is long. One that has died or frozen is noticed sooner.
const SILENCE_LIMIT: Duration = Duration::from_secs(120);

pub(crate) struct Prefill {
    pub cluster: Arc<Cluster>,
    pub net: Net,
    pub runners: Arc<Runners>,
    /// Whether this node's own runners may have their prompts prefilled elsewhere.
    pub enabled: bool,
}

impl Prefill {
    /// Answers other nodes' decoders, and those of this node whose tunnels are sent to the result.
    /// A runner opens at most one tunnel for each of its requests, which bounds that queue.
    pub fn serve(self: Arc<Self>, tasks: &Tasks) -> Result<mpsc::UnboundedSender<Tunnel>> {
        let prefill = self.clone();
        let listener = self.net.listen(SERVICE)?;
        peer::serve(tasks, listener, "a prefill", move |stream| prefill.clone().answer(stream));

        let (sender, mut decoders) = mpsc::unbounded_channel();
        let spawner = tasks.clone();
        tasks.spawn(async move {
            while let Some(decoder) = decoders.recv().await {
                spawner.spawn(self.clone().fetch(decoder));
            }
        });
        Ok(sender)
    }

    async fn fetch(self: Arc<Self>, decoder: Tunnel) {
        if !self.enabled {
            return;
        }
        let target = self.cluster.read(|machine| prefiller_for(machine, decoder.instance_id()));
        let Some(target) = target else { return };
        let transfer = async { splice(End::Runner(decoder), self.connect(&target).await?).await };
        if let Err(cause) = target.unless_lost(&self.cluster, transfer).await {
            let node = self.cluster.name(&target.node);
            tracing::warn!(
                "node {node} did not finish prefilling a prompt, so its decoder will: {cause}"
            );
        }
    }

    async fn connect(&self, target: &Target) -> Result<End, Interruption> {
        if target.node == self.cluster.id {
            return Tunnel::to_prefiller(self.runners.get(&target.runner)?).map(End::Runner);
        }
        let mut stream = self.net.open(target.node.as_str(), SERVICE, Traffic::Bulk).await?;
        stream.sender.send(encode(&target.runner)).await?;
        Ok(End::Node(stream))
    }

    async fn answer(self: Arc<Self>, mut stream: Stream) -> Result<(), Interruption> {
        let runner = peer::within(SILENCE_LIMIT, peer::receive(&mut stream)).await?;
        let tunnel = Tunnel::to_prefiller(self.runners.get(&decode(&runner)?)?)?;
        splice(End::Node(stream), End::Runner(tunnel)).await
    }
}

enum End {
    Runner(Tunnel),
    /// Each message is a frame's JSON, a newline and the frame's body.
    Node(Stream),
}

impl End {
    async fn send(&mut self, frame: Frame) -> Result<(), Interruption> {
        match self {
            Self::Runner(tunnel) => tunnel.send(frame),
            Self::Node(stream) => {
                let message = [&encode(&frame)[..], b"\n", frame.body()].concat();
                Ok(stream.sender.send(message.into()).await?)
            }
        }
    }

    /// Cancel-safe.
    async fn receive(&mut self) -> Result<Frame, Interruption> {
        let message = match self {
            Self::Runner(tunnel) => return tunnel.receive().await,
            Self::Node(stream) => peer::receive(stream).await?,
        };
        let newline = message.iter().position(|&byte| byte == b'\n');
        let newline = newline.ok_or(Interruption::Malformed)?;
        let mut frame: Frame = decode(&message[..newline])?;
        let body = &message[newline + 1..];
        match frame.body_to_fill() {
            Some(room) if room.len() == body.len() => room.copy_from_slice(body),
            _ => return Err(Interruption::Malformed),
        }
        Ok(frame)
    }
}

/// Passes frames both ways. It succeeds only if it is the decoder that ends the transfer.
async fn splice(mut decoder: End, mut prefiller: End) -> Result<(), Interruption> {
    loop {
        let step = peer::within(SILENCE_LIMIT, pass_frame(&mut decoder, &mut prefiller)).await?;
        if step.is_break() {
            return Ok(());
        }
    }
}

async fn pass_frame(
    decoder: &mut End,
    prefiller: &mut End,
) -> Result<ControlFlow<()>, Interruption> {
    tokio::select! {
        biased;
        frame = decoder.receive() => match frame? {
            Frame::Closed => return Ok(ControlFlow::Break(())),
            frame => prefiller.send(frame).await?,
        },
        frame = prefiller.receive() => match frame? {
            Frame::Closed => return Err(Interruption::Closed),
            frame => decoder.send(frame).await?,
        },
    }
    Ok(ControlFlow::Continue(()))
}
