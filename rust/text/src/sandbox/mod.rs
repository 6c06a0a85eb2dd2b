//! Runs templates and compiles grammars in a helper process, under limits on CPU time and memory.
//!
//! Neither library can be bounded from inside. minijinja's fuel is one budget for instructions and
//! bytes, and misses format widths and the printing, comparing and dropping of nested lists.
//! llguidance recurses once for each `$ref` and property, and copies schemas without counting them.
//! A thread that overflows its stack or allocates without end takes its process with it.

mod frames;
mod job;
mod worker;

use std::ffi::OsString;
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{self, Child, Command, Stdio};
use std::sync::OnceLock;
use std::time::Duration;

use parking_lot::Mutex;

pub use self::job::{Fault, GRAMMAR_LIMITS, Job};
use self::job::{Limits, Outcome, Output};
pub use self::worker::serve_sandbox;

const MAX_IDLE_WORKERS: usize = 4;
/// A worker enforces its own limits, so this is only for one that has been suspended.
const SILENCE_LIMIT: Duration = Duration::from_secs(120);

static COMMAND: OnceLock<(OsString, Vec<OsString>)> = OnceLock::new();

/// Names a program that calls [`serve_sandbox`]. It must be set before a model is loaded, and only
/// the first call counts.
pub fn set_sandbox_command(program: OsString, arguments: Vec<OsString>) {
    COMMAND.get_or_init(|| (program, arguments));
}

/// Starts a worker for each job that runs at the same time, and keeps a few for later jobs.
#[derive(Default)]
pub struct Sandbox {
    idle: Mutex<Vec<Worker>>,
}

impl Sandbox {
    pub fn run(&self, job: &Job<'_>) -> Result<Output, Fault> {
        match self.run_once(job) {
            // Its worker may have been killed from outside.
            Err(Fault::Unavailable(_)) => self.run_once(job),
            result => result,
        }
    }

    fn run_once(&self, job: &Job<'_>) -> Result<Output, Fault> {
        let mut worker = match self.take_idle() {
            Some(worker) => worker,
            None => Worker::start().map_err(|error| {
                Fault::Unavailable(format!("its helper process cannot be started: {error}"))
            })?,
        };
        let message = serde_json::to_vec(job).expect("a job has only text keys");
        let outcome = worker.run(job.limits(message.len()), &message);
        let Outcome { result, is_reusable } = outcome.map_err(|error| worker.explain(&error))?;
        let mut idle = self.idle.lock();
        if is_reusable && idle.len() < MAX_IDLE_WORKERS {
            idle.push(worker);
        }
        result
    }

    fn take_idle(&self) -> Option<Worker> {
        let mut idle = self.idle.lock();
        idle.retain_mut(Worker::is_usable);
        idle.pop()
    }
}

struct Worker {
    child: Child,
    socket: UnixStream,
    /// The process that started it. A fork of that process must leave it alone.
    parent: u32,
}

impl Worker {
    fn start() -> io::Result<Self> {
        let Some((program, arguments)) = COMMAND.get() else {
            return Err(io::Error::other("no command has been set for it"));
        };
        let (socket, theirs) = UnixStream::pair()?;
        socket.set_read_timeout(Some(SILENCE_LIMIT))?;
        socket.set_write_timeout(Some(SILENCE_LIMIT))?;
        let child = Command::new(program)
            .args(arguments)
            .stdin(OwnedFd::from(theirs))
            .stdout(Stdio::null())
            // A panic's message could quote a prompt.
            .stderr(Stdio::null())
            // Ctrl-C in a notebook is not for the worker.
            .process_group(0)
            .spawn()?;
        Ok(Self { child, socket, parent: process::id() })
    }

    fn run(&mut self, limits: Limits, job: &[u8]) -> io::Result<Outcome> {
        frames::write(&self.socket, &serde_json::to_vec(&limits)?)?;
        frames::write(&self.socket, job)?;
        Ok(serde_json::from_slice(&frames::read(&self.socket)?)?)
    }

    fn is_usable(&mut self) -> bool {
        self.parent == process::id() && matches!(self.child.try_wait(), Ok(None))
    }

    fn explain(&mut self, error: &io::Error) -> Fault {
        if matches!(error.kind(), ErrorKind::WouldBlock | ErrorKind::TimedOut) {
            let seconds = SILENCE_LIMIT.as_secs();
            return Fault::Unavailable(format!("its helper process was silent for {seconds} s"));
        }
        match self.stop() {
            Ok(status) => Fault::of_exit(status),
            Err(_) => Fault::Unavailable(format!("its helper process was lost: {error}")),
        }
    }

    /// A process that has begun to exit keeps its own status.
    fn stop(&mut self) -> io::Result<process::ExitStatus> {
        self.child.kill()?;
        self.child.wait()
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        if self.parent == process::id() {
            self.stop().ok();
        }
    }
}
