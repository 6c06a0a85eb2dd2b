//! Starts an instance's idle timer again without a request, on whichever node has its rank 0.

use std::sync::Arc;
use std::time::Duration;

use exo_net::{Net, Stream, Traffic};
use exo_types::{KeepAlive, RunnerId};
use serde::{Deserialize, Serialize};

use crate::cluster::Cluster;
use crate::error::Result;
use crate::peer::{self, Interruption, decode, encode};
use crate::runners::Runners;
use crate::target::Target;
use crate::tasks::Tasks;

const SERVICE: &str = "renew";
const ANSWER_LIMIT: Duration = Duration::from_secs(10);

/// A stream's only message. Any answer means that it has taken effect.
#[derive(Serialize, Deserialize)]
struct Renewal {
    runner: RunnerId,
    keep_alive: Option<KeepAlive>,
}

pub(crate) struct Renewals {
    pub cluster: Arc<Cluster>,
    pub net: Net,
    pub runners: Arc<Runners>,
}

impl Renewals {
    pub fn serve(self: &Arc<Self>, tasks: &Tasks) -> Result<()> {
        let renewals = self.clone();
        let listener = self.net.listen(SERVICE)?;
        peer::serve(tasks, listener, "a renewal", move |stream| renewals.clone().answer(stream));
        Ok(())
    }

    pub async fn renew(
        &self,
        target: &Target,
        keep_alive: Option<KeepAlive>,
    ) -> Result<(), Interruption> {
        if target.node == self.cluster.id {
            return self.runners.get(&target.runner)?.renew(keep_alive);
        }
        let exchange = async {
            let node = target.node.as_str();
            let mut stream = self.net.open(node, SERVICE, Traffic::Interactive).await?;
            let renewal = Renewal { runner: target.runner.clone(), keep_alive };
            stream.sender.send(encode(&renewal)).await?;
            peer::receive(&mut stream).await.map(drop)
        };
        target.unless_lost(&self.cluster, peer::within(ANSWER_LIMIT, exchange)).await
    }

    async fn answer(self: Arc<Self>, mut stream: Stream) -> Result<(), Interruption> {
        let message = peer::within(ANSWER_LIMIT, peer::receive(&mut stream)).await?;
        let Renewal { runner, keep_alive } = decode(&message)?;
        self.runners.get(&runner)?.renew(keep_alive)?;
        stream.sender.send(encode(&())).await?;
        stream.sender.finish();
        Ok(())
    }
}
