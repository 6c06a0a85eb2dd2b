//! A trace's file: Chrome's trace event format, with our version and labels in `otherData`.

use exo_types::trace::Trace;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

const FORMAT_VERSION: u32 = 1;
/// The phase of an event that has a start and a duration.
const COMPLETE: &str = "X";

/// A trace, with what its runner does not know.
#[derive(Serialize, Deserialize)]
pub(super) struct LabelledTrace {
    pub trace: Trace,
    pub model: String,
    /// The id and the name of each rank's node.
    pub nodes: Vec<(String, String)>,
}

/// A span as a file has it. exo 0.3's files have categories of their own.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct RecordedSpan {
    pub name: String,
    pub start_us: i64,
    pub duration_us: i64,
    pub rank: i64,
    pub category: String,
}

/// Written to follow the file's name.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Unreadable {
    #[error("was written by a later version of exo")]
    LaterVersion,
    #[error("is not a trace")]
    Malformed,
}

/// Each rank is a thread, and the links from them are the threads after those.
pub(super) fn write(LabelledTrace { trace, model, nodes }: &LabelledTrace) -> Value {
    let link_thread = |rank: usize| nodes.len() + rank;
    let mut events = Vec::new();
    for span in &trace.spans {
        events.push(json!({
            "name": span.name,
            "cat": span.category,
            "ph": COMPLETE,
            "ts": span.start_us,
            "dur": span.duration_us,
            "pid": 0,
            "tid": if span.on_link { link_thread(span.rank) } else { span.rank },
            "args": {"rank": span.rank},
        }));
    }
    let has_links = trace.spans.iter().any(|span| span.on_link);
    for (rank, (_, name)) in nodes.iter().enumerate() {
        events.push(thread_name(rank, format!("Rank {rank}: {name}")));
        if has_links {
            let next = (rank + 1) % nodes.len();
            events.push(thread_name(link_thread(rank), format!("Link from rank {rank} to {next}")));
        }
    }
    let nodes: Vec<_> = nodes.iter().map(|(id, name)| json!({"id": id, "name": name})).collect();
    json!({
        "otherData": {"version": FORMAT_VERSION, "model": model, "nodes": nodes},
        "traceEvents": events,
    })
}

fn thread_name(thread: usize, name: String) -> Value {
    json!({"name": "thread_name", "ph": "M", "pid": 0, "tid": thread, "args": {"name": name}})
}

pub(super) fn read(contents: &[u8]) -> Result<Vec<RecordedSpan>, Unreadable> {
    let file: Value = serde_json::from_slice(contents).map_err(|_| Unreadable::Malformed)?;
    // exo 0.3 wrote the same events, with no version.
    let version = &file["otherData"]["version"];
    if !version.is_null() && *version != FORMAT_VERSION {
        return Err(Unreadable::LaterVersion);
    }
    let mut spans = Vec::new();
    for event in file["traceEvents"].as_array().ok_or(Unreadable::Malformed)? {
        if event["ph"].as_str().ok_or(Unreadable::Malformed)? == COMPLETE {
            spans.push(read_span(event).ok_or(Unreadable::Malformed)?);
        }
    }
    Ok(spans)
}

fn read_span(event: &Value) -> Option<RecordedSpan> {
    // The format allows fractions of a microsecond.
    let whole = |value: &Value| value.as_i64().or(value.as_f64().map(|number| number as i64));
    Some(RecordedSpan {
        name: event["name"].as_str()?.to_owned(),
        start_us: whole(&event["ts"])?,
        duration_us: whole(&event["dur"])?,
        rank: event["args"]["rank"].as_i64()?,
        category: event["cat"].as_str()?.to_owned(),
    })
}
