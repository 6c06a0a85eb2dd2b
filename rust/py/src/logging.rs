//! Forwards `tracing` events to Python's `logging`, under the logger `exo_rs`.
//!
//! A thread that logs only appends to a bounded queue. One thread of its own waits for the GIL.

use std::fmt::{Debug, Write};
use std::sync::Once;
use std::sync::atomic::{AtomicU8, Ordering};

use parking_lot::{Condvar, Mutex};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use tracing::field::{Field, Visit};
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

use crate::exit;
use crate::package::PACKAGE;

/// Records past this many are counted and dropped.
const MAX_QUEUED_RECORDS: usize = 4096;

const DEBUG: u8 = 10;
const INFO: u8 = 20;
const WARNING: u8 = 30;
const ERROR: u8 = 40;

struct Record {
    level: u8,
    target: &'static str,
    text: String,
}

struct Queue {
    records: Vec<Record>,
    dropped: usize,
}

static QUEUE: Mutex<Queue> = Mutex::new(Queue { records: Vec::new(), dropped: 0 });
static QUEUED: Condvar = Condvar::new();
/// The Python logger's level when it was last read.
static THRESHOLD: AtomicU8 = AtomicU8::new(INFO);

/// Starts collecting events. No thread starts yet, so that the process may still fork.
pub fn install() {
    // This fails only if the module is initialised twice, and then the first layer still serves.
    let _ = tracing::subscriber::set_global_default(tracing_subscriber::registry().with(ToQueue));
}

/// Reads the logger's level, which may have changed, and starts the forwarding thread once.
pub fn start(py: Python<'_>) -> PyResult<()> {
    static STARTED: Once = Once::new();
    static LOGGER: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let logger = LOGGER.get_or_try_init(py, || logger(py, PACKAGE).map(Bound::unbind))?;
    let level: i64 = logger.call_method0(py, intern!(py, "getEffectiveLevel"))?.extract(py)?;
    THRESHOLD.store(level.clamp(0, u8::MAX.into()) as u8, Ordering::Relaxed);
    STARTED.call_once(|| {
        let thread = std::thread::Builder::new().name("exo-log".into());
        // Without the thread, records still reach Python at exit.
        let _ = thread.spawn(forward);
    });
    Ok(())
}

fn logger<'py>(py: Python<'py>, name: &str) -> PyResult<Bound<'py, PyAny>> {
    py.import("logging")?.call_method1("getLogger", (name,))
}

fn forward() {
    let mut running = true;
    while running {
        QUEUED.wait_while(&mut QUEUE.lock(), |queue| queue.records.is_empty());
        running = false;
        exit::unless_exiting(|| running = Python::try_attach(flush).is_some());
    }
}

/// Hands over what is queued.
pub fn flush(py: Python<'_>) {
    if let Err(error) = deliver(py) {
        error.write_unraisable(py, None);
    }
}

fn deliver(py: Python<'_>) -> PyResult<()> {
    let empty = Queue { records: Vec::new(), dropped: 0 };
    let Queue { mut records, dropped } = std::mem::replace(&mut *QUEUE.lock(), empty);
    if dropped > 0 {
        let text = format!("{dropped} log lines were dropped, because Python was busy");
        records.push(Record { level: WARNING, target: "log", text });
    }
    for Record { level, target, text } in records {
        let name = format!("{PACKAGE}.{}", target.trim_start_matches("exo_").replace("::", "."));
        logger(py, &name)?.call_method1("log", (level, text))?;
    }
    Ok(())
}

/// Python's level for an event, or nothing if it is never forwarded. What libraries warn about,
/// we report in our own words, so their warnings are only for debugging.
fn python_level(metadata: &Metadata<'_>) -> Option<u8> {
    let ours = ["exo_", "_native"].iter().any(|name| metadata.target().starts_with(name));
    match (*metadata.level(), ours) {
        _ if !metadata.is_event() => None,
        (Level::ERROR, true) => Some(ERROR),
        (Level::WARN, true) => Some(WARNING),
        (Level::INFO, true) => Some(INFO),
        (Level::DEBUG, true) | (Level::ERROR | Level::WARN, false) => Some(DEBUG),
        _ => None,
    }
}

struct ToQueue;

impl<S: Subscriber> Layer<S> for ToQueue {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        python_level(metadata).map_or(Interest::never(), |_| Interest::sometimes())
    }

    fn enabled(&self, metadata: &Metadata<'_>, _: Context<'_, S>) -> bool {
        python_level(metadata).is_some_and(|level| level >= THRESHOLD.load(Ordering::Relaxed))
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let Some(level) = python_level(event.metadata()) else { return };
        let mut line = Line::default();
        event.record(&mut line);
        let text = line.message + &line.fields;
        let mut queue = QUEUE.lock();
        if queue.records.len() < MAX_QUEUED_RECORDS {
            queue.records.push(Record { level, target: event.metadata().target(), text });
        } else {
            queue.dropped += 1;
        }
        QUEUED.notify_one();
    }
}

#[derive(Default)]
struct Line {
    message: String,
    fields: String,
}

impl Visit for Line {
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        // Writing to a string cannot fail.
        let _ = match field.name() {
            "message" => write!(self.message, "{value:?}"),
            name => write!(self.fields, " {name}={value:?}"),
        };
    }
}
