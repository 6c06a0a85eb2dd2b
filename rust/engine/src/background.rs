//! Threads for the work that a request needs beside its steps.

use std::io;
use std::thread::{self, JoinHandle};

/// Parsers and decoders recurse. What is not touched costs nothing.
const STACK_BYTES: usize = 16 << 20;
/// Such a thread gets a quarter of a core that it shares with the step.
const NICENESS: libc::c_int = 5;

pub(crate) fn spawn(
    name: &str,
    work: impl FnOnce() + Send + 'static,
) -> io::Result<JoinHandle<()>> {
    thread::Builder::new().name(name.into()).stack_size(STACK_BYTES).spawn(move || {
        // Only on Linux is niceness a thread's own. A Mac's steps run on its GPU.
        if cfg!(target_os = "linux") {
            // SAFETY: `nice` takes no pointer, and a failure changes nothing.
            unsafe { libc::nice(NICENESS) };
        }
        work();
    })
}
