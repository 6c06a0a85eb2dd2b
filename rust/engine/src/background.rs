//! Threads for the work that a request needs beside its steps.

use std::io;
use std::thread::{self, JoinHandle};

/// Parsers and decoders recurse. What is not touched costs nothing.
const STACK_BYTES: usize = 16 << 20;
const LOW_NICENESS: libc::c_int = 5;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Priority {
    Normal,
    /// It gets a quarter of a core that it shares with the step.
    Low,
}

pub(crate) fn spawn(
    name: &str,
    priority: Priority,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(move || {
        // Only on Linux is niceness a thread's own. A Mac's steps run on its GPU.
        if priority == Priority::Low && cfg!(target_os = "linux") {
            // SAFETY: `nice` takes no pointer, and a failure changes nothing.
            unsafe { libc::nice(LOW_NICENESS) };
        }
        work();
    })
}
