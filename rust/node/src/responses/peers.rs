//! What nodes ask of each other about stored responses. Each question has a stream of its own.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use exo_net::{Stream, Traffic};
use futures::future::join_all;
use futures::stream::{FuturesUnordered, StreamExt};
use serde::{Deserialize, Serialize};

use super::folder::Deletion;
use super::name::{Id, Name};
use super::{Responses, may_block};
use crate::error::{NodeError, Result};
use crate::peer::{self, Interruption, decode, encode};

const SERVICE: &str = "responses";
/// For an exchange that carries files.
const TRANSFER_LIMIT: Duration = Duration::from_secs(20);
/// For any other.
const ANSWER_LIMIT: Duration = Duration::from_secs(3);
const RETRY_PERIOD: Duration = Duration::from_secs(5);

/// The answer is one message. A node that cannot do what is asked ends the stream without one.
#[derive(Serialize, Deserialize)]
enum Ask {
    /// Answered with whether the node has the file, and then with its contents if so.
    Read(Name),
    /// Followed by the contents of the response's files.
    Keep(Id),
    /// The files are in use, so copies of them must not be evicted.
    Touch(Vec<Name>),
    /// Answered with whether the node had any of them.
    Delete(Vec<Deletion>),
}

impl Responses {
    pub(super) fn serve(self: &Arc<Self>) -> Result<()> {
        let responses = self.clone();
        peer::serve(&self.tasks, self.net.listen(SERVICE)?, "a stored response", move |stream| {
            peer::within(TRANSFER_LIMIT, may_block(responses.clone().answer(stream)))
        });
        self.tasks.spawn(self.clone().spread_deletions());
        Ok(())
    }

    async fn answer(self: Arc<Self>, mut stream: Stream) -> Result<(), Interruption> {
        let failed = |error| {
            tracing::warn!("{}", self.disk_error(error));
            Interruption::Closed
        };
        let mut contents = None;
        let is_found = match decode(&peer::receive(&mut stream).await?)? {
            Ask::Read(name) => {
                contents = self.folder.lock().read(name).map_err(failed)?;
                contents.is_some()
            }
            Ask::Keep(_) if !self.is_enabled => return Err(Interruption::Closed),
            Ask::Keep(id) => {
                for name in id.files() {
                    let contents = peer::receive(&mut stream).await?;
                    self.folder.lock().write(name, &contents).map_err(failed)?;
                }
                true
            }
            Ask::Touch(names) => {
                let mut folder = self.folder.lock();
                names.into_iter().for_each(|name| folder.touch(name));
                true
            }
            Ask::Delete(deletions) => self.delete_here(&deletions).map_err(failed)?,
        };
        stream.sender.send(encode(&is_found)).await?;
        if let Some(contents) = contents {
            stream.sender.send(contents).await?;
        }
        stream.sender.finish();
        Ok(())
    }

    fn peers(&self) -> Vec<String> {
        self.net.peers().borrow().iter().cloned().collect()
    }

    /// Returns the answer, and the stream for what follows it.
    async fn ask(
        &self,
        node: &str,
        ask: &Ask,
        files: &[Bytes],
    ) -> Result<(bool, Stream), Interruption> {
        let mut stream = self.net.open(node, SERVICE, Traffic::Bulk).await?;
        stream.sender.send(encode(ask)).await?;
        for contents in files {
            stream.sender.send(contents.clone()).await?;
        }
        let answer = decode(&peer::receive(&mut stream).await?)?;
        Ok((answer, stream))
    }

    /// From whichever peer answers first. None means that every peer has said that it lacks it.
    pub(super) async fn read_from_peers(&self, name: Name) -> Result<Option<Bytes>> {
        let read = |node: String| async move {
            let exchange = async {
                match self.ask(&node, &Ask::Read(name), &[]).await? {
                    (true, mut stream) => peer::receive(&mut stream).await.map(Some),
                    (false, _) => Ok(None),
                }
            };
            peer::within(TRANSFER_LIMIT, exchange).await.map_err(|cause| {
                let node = self.names.of(&node);
                NodeError::Unavailable(format!(
                    "a stored response may be on node {node}, which did not answer: {cause}"
                ))
            })
        };
        let mut answers: FuturesUnordered<_> = self.peers().into_iter().map(read).collect();
        let mut outcome = Ok(None);
        while let Some(answer) = answers.next().await {
            match answer {
                Ok(None) => {}
                Ok(Some(_)) => return answer,
                Err(_) => outcome = answer,
            }
        }
        outcome
    }

    /// Gives a copy to the next node in the order of ids that takes one.
    pub(super) async fn copy_to_a_peer(&self, id: Id, files: &[Bytes]) {
        let mut peers = self.peers();
        let earlier = peers.partition_point(|node| node.as_str() < self.net.node_id());
        peers.rotate_left(earlier);
        for node in peers {
            match peer::within(TRANSFER_LIMIT, self.ask(&node, &Ask::Keep(id), files)).await {
                Ok(_) => return,
                Err(cause) => tracing::debug!("node {node:.8} did not take a response: {cause}"),
            }
        }
    }

    pub(super) async fn touch_on_peers(&self, names: Vec<Name>) {
        let ask = Ask::Touch(names);
        let peers = self.peers();
        // The next turn repeats it, so a failure matters little.
        join_all(peers.iter().map(|node| peer::within(ANSWER_LIMIT, self.ask(node, &ask, &[]))))
            .await;
    }

    /// Returns whether any peer had the response. One that does not answer is told later.
    pub(super) async fn delete_on_peers(&self, deletion: Deletion) -> bool {
        let ask = Ask::Delete(vec![deletion]);
        let peers = self.peers();
        let answers = join_all(peers.iter().map(|node| self.tell(node, &ask))).await;
        answers.contains(&true)
    }

    async fn tell(&self, node: &str, deletions: &Ask) -> bool {
        match peer::within(ANSWER_LIMIT, self.ask(node, deletions, &[])).await {
            Ok((had_any, _)) => had_any,
            Err(cause) => {
                tracing::debug!("node {node:.8} has yet to hear of deleted responses: {cause}");
                self.uninformed.lock().insert(node.to_owned());
                self.has_uninformed.notify_one();
                false
            }
        }
    }

    /// Sends all recorded deletions to each node that joins or has missed one.
    async fn spread_deletions(self: Arc<Self>) {
        let mut peers = self.net.peers();
        let mut present = BTreeSet::new();
        loop {
            let before = std::mem::replace(&mut present, peers.borrow_and_update().clone());
            let uninformed = std::mem::take(&mut *self.uninformed.lock());
            let due =
                present.iter().filter(|node| !before.contains(*node) || uninformed.contains(*node));
            let deletions = may_block(async { self.folder.lock().deletions() }).await;
            if !deletions.is_empty() {
                let ask = Ask::Delete(deletions);
                join_all(due.map(|node| self.tell(node, &ask))).await;
            }
            let retry = async {
                self.has_uninformed.notified().await;
                tokio::time::sleep(RETRY_PERIOD).await;
            };
            tokio::select! {
                () = retry => {}
                changed = peers.changed() => if changed.is_err() { return },
            }
        }
    }
}
