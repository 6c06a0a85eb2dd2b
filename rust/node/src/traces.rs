//! Keeps requests' traces as files that Perfetto opens, on every node that has tracing on.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use exo_net::Traffic;
use exo_types::trace::{Span, Trace};
use exo_types::{CommandId, Instance, TaskId};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::driver::{Driver, blocking, encode};
use crate::error::Result;

const SERVICE: &str = "trace";
const FORMAT_VERSION: u32 = 1;
/// The oldest traces go first.
const MAX_TRACES: usize = 256;
const MAX_FOLDER_BYTES: u64 = 128 << 20;
const MAX_NAME_BYTES: usize = 128;
const SENDING_LIMIT: Duration = Duration::from_secs(60);

/// A trace, with what its runner does not know.
#[derive(Serialize, Deserialize)]
struct Labelled {
    trace: Trace,
    model: String,
    /// The id and the name of each rank's node.
    nodes: Vec<(String, String)>,
}

fn is_fit_for_a_file(name: &str) -> bool {
    let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name.bytes().all(is_plain)
}

/// The reply's id, which its client knows, unless a Python caller chose an odd one.
pub(crate) fn name(command: &CommandId, task: &TaskId) -> String {
    let is_fit =
        is_fit_for_a_file(command.as_str()) && command.as_str().len() <= MAX_NAME_BYTES / 2;
    if is_fit { command.to_string() } else { task.to_string() }
}

pub(crate) fn publish(driver: &Arc<Driver>, instance: Arc<Instance>, trace: Trace) {
    let (nodes, members) = driver.read(|machine| {
        let identities = &machine.replica().state.node_identities;
        let nodes = instance.ranks().into_iter().map(|rank| {
            let name = identities.get(rank.node).map(|it| it.friendly_name.clone());
            (rank.node.to_string(), name.unwrap_or_default())
        });
        (nodes.collect(), machine.members())
    });
    let message = encode(&Labelled { trace, model: instance.model_id().to_string(), nodes });
    for member in members {
        let (owner, message) = (driver.clone(), message.clone());
        let deliver = async move {
            if member == owner.id {
                return keep(&owner, message).await;
            }
            let mut stream = owner.net.open(member.as_str(), SERVICE, Traffic::Bulk).await.ok()?;
            stream.sender.send(message).await.ok()?;
            // The other node would take our leaving for giving up.
            stream.receiver.recv().await.ok().map(drop)
        };
        driver.spawn(async move { _ = timeout(SENDING_LIMIT, deliver).await });
    }
}

pub(crate) fn serve(driver: &Arc<Driver>) -> Result<()> {
    if driver.config.tracing {
        let (listener, owner) = (driver.net.listen(SERVICE)?, driver.clone());
        driver.spawn(listener.answer(move |_, message| {
            let driver = owner.clone();
            async move {
                keep(&driver, message).await;
                Bytes::new()
            }
        }));
    }
    Ok(())
}

async fn keep(driver: &Driver, message: Bytes) -> Option<()> {
    let folder = driver.config.tracing.then(|| driver.config.folders.cache.join("traces"))?;
    let store = move || {
        let labelled: Labelled = serde_json::from_slice(&message).ok()?;
        let name = Some(&labelled.trace.name).filter(|name| is_fit_for_a_file(name))?;
        let stored = write(&folder, name, &encode(&chrome_trace(&labelled)));
        stored
            .inspect_err(|error| {
                tracing::warn!("cannot keep a trace in {}: {error}", folder.display())
            })
            .ok()
    };
    blocking(store).await.ok()?
}

/// Each rank is a thread, and the links from them are the threads after those.
fn chrome_trace(Labelled { trace, model, nodes }: &Labelled) -> Value {
    let span = |Span { name, category, rank, on_link, start_us, duration_us }: &Span| {
        json!({
            "name": name, "cat": category, "ph": "X", "ts": start_us, "dur": duration_us,
            "pid": 0, "tid": thread(*rank, *on_link, nodes.len()), "args": {"rank": rank},
        })
    };
    let label = |thread: usize, name: String| json!({"name": "thread_name", "ph": "M", "pid": 0, "tid": thread, "args": {"name": name}});
    let mut events: Vec<_> = trace.spans.iter().map(span).collect();
    for (rank, (_, name)) in nodes.iter().enumerate() {
        events.push(label(rank, format!("Rank {rank}: {name}")));
        if trace.spans.iter().any(|span| span.on_link) {
            let link = format!("Link from rank {rank} to {}", (rank + 1) % nodes.len());
            events.push(label(thread(rank, true, nodes.len()), link));
        }
    }
    let nodes: Vec<_> = nodes.iter().map(|(id, name)| json!({"id": id, "name": name})).collect();
    json!({"otherData": {"version": FORMAT_VERSION, "model": model, "nodes": nodes}, "traceEvents": events})
}

fn thread(rank: usize, on_link: bool, ranks: usize) -> usize {
    rank + if on_link { ranks } else { 0 }
}

/// A reader sees a whole file or none.
fn write(folder: &Path, name: &str, contents: &[u8]) -> io::Result<()> {
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    fs::create_dir_all(folder)?;
    let unfinished = folder.join("unfinished");
    fs::write(&unfinished, contents)?;
    fs::rename(unfinished, folder.join(format!("trace_{name}.json")))?;

    let files = fs::read_dir(folder)?.flatten().filter_map(|file| {
        let (name, facts) = (file.file_name().into_string().ok()?, file.metadata().ok()?);
        let is_trace = name.starts_with("trace_") && name.ends_with(".json");
        is_trace.then_some((facts.modified().ok()?, facts.len(), file.path()))
    });
    let (mut files, mut bytes): (Vec<_>, _) = (files.collect(), 0);
    files.sort();
    for (newer, (_, size, path)) in files.iter().rev().enumerate() {
        bytes += size;
        if newer >= MAX_TRACES || bytes > MAX_FOLDER_BYTES {
            // The API may have deleted it meanwhile.
            _ = fs::remove_file(path);
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_folder_is_bounded_and_only_traces_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let count = || fs::read_dir(&folder).unwrap().count();
        fs::write(folder.path().join("notes.json"), "mine").unwrap();
        (0..MAX_TRACES + 5)
            .for_each(|it| write(folder.path(), &format!("{it:04}"), b"{}").unwrap());
        assert_eq!(count(), MAX_TRACES + 1);
        assert!(!folder.path().join("trace_0000.json").exists());

        let large = fs::File::create(folder.path().join("trace_large.json")).unwrap();
        large.set_len(MAX_FOLDER_BYTES).unwrap();
        write(folder.path(), "newest", b"{}").unwrap();
        assert!(folder.path().join("trace_newest.json").exists() && count() == 2);
    }

    #[test]
    fn a_name_cannot_leave_the_folder() {
        let task = TaskId::from_random(1);
        assert_eq!(name(&"reply-1".into(), &task), "reply-1");
        for odd in ["../x", "", "a.b", &"x".repeat(100)] {
            assert_eq!(name(&odd.into(), &task), task.as_str());
        }
    }
}
