//! The Responses API's stored responses, which any node can serve.
//!
//! They hold prompts, so they are neither cluster state nor replicated storage. Each is on the disk
//! of the node that answered and of one other. A node that lacks one asks all its peers, and keeps
//! what it gets. Only what a turn adds is stored with it, and a conversation is read by following
//! the chain back, which counts as a use of every turn on every node.
//!
//! Items are JSON objects, of which only `type` and `id` are read here.

mod folder;
mod lookup;
mod name;
mod peers;

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::Bytes;
use exo_cluster::timing::DISCOVERY_WAIT;
use exo_net::{MAX_MESSAGE_BYTES, Net};
use parking_lot::Mutex;
use tokio::sync::{Notify, oneshot};
use tokio::time::{Instant, sleep_until, timeout};

use self::folder::{Deletion, Folder, Limits};
use self::lookup::Lookup;
use self::name::{Id, Name, Part};
use crate::config::NodeConfig;
use crate::error::{NodeError, Result};
use crate::names::Names;
use crate::request_memory::{RequestMemory, without_stalling};
use crate::tasks::{Tasks, blocking};

const LIMITS: Limits = Limits {
    files: 20_000,
    bytes: 1 << 30,
    age: Duration::from_secs(30 * 24 * 60 * 60),
    deletions: 10_000,
};
const EXPIRY_PERIOD: Duration = Duration::from_secs(60 * 60);
/// How long a reply's end waits for its second copy, which then goes on in the background.
const COPY_WAIT: Duration = Duration::from_secs(1);
/// For all that one request refers to.
const LOOKUP_LIMIT: Duration = Duration::from_secs(60);

const WHY_MISSING: &str = "It was made with `store: false` or by another server, has been deleted \
    or has expired, or is only on nodes that are down.";

pub struct Responses {
    path: PathBuf,
    /// Otherwise this node writes no response, and still reads those of others.
    is_enabled: bool,
    folder: Mutex<Folder>,
    net: Net,
    names: Names,
    tasks: Tasks,
    memory: Arc<RequestMemory>,
    /// By then a node that has just started has met its peers.
    discovery_end: Instant,
    /// Peers that may have missed a deletion.
    uninformed: Mutex<BTreeSet<String>>,
    has_uninformed: Notify,
}

/// A response to store. All JSON is compact, so that it has no line breaks of its own.
pub struct NewResponse<'a> {
    pub id: &'a str,
    pub previous_id: Option<&'a str>,
    /// The response as the client got it.
    pub json: &'a [u8],
    /// The request's own items, one to a line. References stay references.
    pub input: &'a [u8],
    /// One item to a line.
    pub output: &'a [u8],
}

/// The contents of a [`Part::Turn`].
struct Turn<'a> {
    previous: Option<Id>,
    json: &'a [u8],
    input: &'a [u8],
}

impl<'a> Turn<'a> {
    fn parse(contents: &'a [u8]) -> Self {
        let mut sections = contents.splitn(3, |&byte| byte == b'\n');
        let mut next = || sections.next().unwrap_or_default();
        let previous = std::str::from_utf8(next()).ok().and_then(Id::of_response);
        Self { previous, json: next(), input: next() }
    }
}

impl Responses {
    pub(crate) async fn start(
        config: &NodeConfig,
        net: Net,
        names: Names,
        tasks: Tasks,
        memory: Arc<RequestMemory>,
    ) -> Result<Arc<Self>> {
        let path = config.folders.data.join("responses");
        let to_open = path.clone();
        let responses = Arc::new(Self {
            path,
            is_enabled: config.store_responses,
            folder: Mutex::new(blocking(|| Folder::open(to_open, LIMITS)).await?),
            net,
            names,
            tasks,
            memory,
            discovery_end: Instant::now() + DISCOVERY_WAIT,
            uninformed: Mutex::default(),
            has_uninformed: Notify::new(),
        });
        responses.serve()?;
        let expiring = responses.clone();
        responses.tasks.spawn(async move {
            loop {
                tokio::time::sleep(EXPIRY_PERIOD).await;
                may_block(async { expiring.folder.lock().trim() }).await;
            }
        });
        Ok(responses)
    }

    pub fn is_enabled(&self) -> bool {
        self.is_enabled
    }

    /// Returns once the response is on this node's disk, and usually on another's.
    pub async fn put(self: &Arc<Self>, response: NewResponse<'_>) -> Result<()> {
        assert!(self.is_enabled, "a node that stores no responses was given one");
        let id = Id::of_response(response.id).expect("a node makes its responses' ids");
        let files = may_block(async { self.write(id, &response) }).await?;

        // A peer that has stalled must not make the copies that wait for it pile up.
        let memory = self.memory.reservation();
        if memory.resize(files.iter().map(Bytes::len).sum()).is_ok() {
            let responses = self.clone();
            let (copying, copied) = oneshot::channel::<()>();
            self.tasks.spawn(async move {
                responses.copy_to_a_peer(id, &files).await;
                drop((memory, copying));
            });
            let _ = timeout(COPY_WAIT, copied).await;
        }
        Ok(())
    }

    /// A response's JSON.
    pub async fn get(&self, id: &str) -> Result<Vec<u8>> {
        let name = Name(Id::of_response(id).ok_or_else(|| not_found(id))?, Part::Turn);
        may_block(async {
            let contents = self.read(name).await?.ok_or_else(|| not_found(id))?;
            Ok(Turn::parse(&contents).json.to_vec())
        })
        .await
    }

    /// A JSON list of the items that a response answered, earlier turns included.
    pub async fn input_items(self: &Arc<Self>, id: &str) -> Result<Vec<u8>> {
        let mut lookup = Lookup::new(self);
        let json = within_lookup_limit(async {
            Ok(json_list(&lookup.input(id).await?.ok_or_else(|| not_found(id))?))
        });
        json.await
    }

    /// JSON of two lists of items: the conversation that ends with `previous_id`, and the items in
    /// `references` that it does not have already.
    pub async fn context(
        self: &Arc<Self>,
        previous_id: Option<&str>,
        references: &[String],
    ) -> Result<Vec<u8>> {
        let mut lookup = Lookup::new(self);
        let json = within_lookup_limit(async {
            let history = match previous_id {
                Some(id) => lookup.conversation(id).await?,
                None => Vec::new(),
            };
            let mut referenced = Vec::new();
            for id in references {
                referenced.extend(lookup.item(id).await?);
            }
            Ok(json_list(&[json_list(&history), json_list(&referenced)]))
        });
        let json = json.await?;
        let (responses, in_use) = (self.clone(), lookup.into_opened());
        self.tasks.spawn(async move { responses.touch_on_peers(in_use).await });
        Ok(json)
    }

    /// Deletes every copy, those on nodes that are down once they return. So the deletion is
    /// recorded even when it fails with `NotFound`.
    pub async fn delete(self: &Arc<Self>, response_id: &str) -> Result<()> {
        let id = Id::of_response(response_id).ok_or_else(|| not_found(response_id))?;
        let deletion = (id, SystemTime::now());
        let responses = self.clone();
        let everywhere = self.tasks.run_detached(async move {
            let here = may_block(async { responses.delete_here(&[deletion]) }).await;
            let was_elsewhere = responses.delete_on_peers(deletion).await;
            Ok(here.map_err(|error| responses.disk_error(error))? || was_elsewhere)
        });
        if everywhere.await? { Ok(()) } else { Err(not_found(response_id)) }
    }

    /// Returns whether this node had any of them.
    fn delete_here(&self, deletions: &[Deletion]) -> io::Result<bool> {
        let mut folder = self.folder.lock();
        let had_any = deletions.iter().any(|(id, _)| folder.has(*id));
        folder.delete(deletions)?;
        Ok(had_any)
    }

    /// Returns the contents of its files.
    fn write(&self, id: Id, response: &NewResponse<'_>) -> Result<[Bytes; 2]> {
        let previous = response.previous_id.unwrap_or_default().as_bytes();
        let turn = [previous, response.json, response.input].join(&b'\n');
        if turn.len() > MAX_MESSAGE_BYTES {
            let limit = MAX_MESSAGE_BYTES >> 20;
            let message = format!("a response and its input may take {limit} MiB to store");
            return Err(NodeError::Storage(message));
        }
        let files = [turn.into(), Bytes::copy_from_slice(response.output)];
        let mut folder = self.folder.lock();
        for (name, contents) in id.files().into_iter().zip(&files) {
            folder.write(name, contents).map_err(|error| self.disk_error(error))?;
        }
        Ok(files)
    }

    /// Blocks while it uses the disk.
    async fn read(&self, name: Name) -> Result<Option<Bytes>> {
        {
            let mut folder = self.folder.lock();
            let contents = folder.read(name).map_err(|error| self.disk_error(error))?;
            if contents.is_some() || folder.is_deleted(name.0) {
                return Ok(contents);
            }
        }
        let may_lack_peers = Instant::now() < self.discovery_end;
        let mut contents = self.read_from_peers(name).await?;
        if contents.is_none() && may_lack_peers {
            sleep_until(self.discovery_end).await;
            contents = self.read_from_peers(name).await?;
        }
        if let Some(contents) = &contents
            && self.is_enabled
            && let Err(error) = self.folder.lock().write(name, contents)
        {
            tracing::warn!("{}", self.disk_error(error));
        }
        Ok(contents)
    }

    fn disk_error(&self, error: io::Error) -> NodeError {
        NodeError::Storage(format!("cannot use the folder {}: {error}", self.path.display()))
    }
}

/// Runs work that uses the folder, or copies a whole conversation, between its waits.
async fn may_block<T>(work: impl Future<Output = T>) -> T {
    without_stalling(|| true, work).await
}

async fn within_lookup_limit<T>(lookup: impl Future<Output = Result<T>>) -> Result<T> {
    timeout(LOOKUP_LIMIT, may_block(lookup)).await.unwrap_or_else(|_| {
        let seconds = LOOKUP_LIMIT.as_secs();
        Err(NodeError::Unavailable(format!(
            "the stored conversation did not arrive from the other nodes within {seconds} s"
        )))
    })
}

fn json_list(items: &[impl AsRef<[u8]>]) -> Vec<u8> {
    let mut list = vec![b'['];
    for (index, item) in items.iter().enumerate() {
        if index > 0 {
            list.push(b',');
        }
        list.extend_from_slice(item.as_ref());
    }
    list.push(b']');
    list
}

fn not_found(id: &str) -> NodeError {
    NodeError::NotFound(format!("Response with id '{id:.100}' not found. {WHY_MISSING}"))
}
