//! The runner's end of its pipes to the node.

use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver};
use std::thread;
use std::time::Instant;

use exo_types::runner::{FromRunner, HEARTBEAT_PERIOD, ToRunner};

use super::log;
use crate::output::Outbox;
use crate::progress::ProgressMeter;

/// Takes standard output for itself. Whatever a library prints goes to the log instead.
pub(super) fn start_writer(progress: ProgressMeter) -> io::Result<Outbox> {
    let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
    // SAFETY: both descriptors are open, and descriptor 1 stays valid.
    if unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } < 0 {
        return Err(io::Error::last_os_error());
    }
    let (sender, messages) = mpsc::channel();
    thread::Builder::new().name("exo-outbox".into()).spawn(move || {
        // It returns after a failure has been reported, or when the node has gone.
        write_all(&messages, BufWriter::new(output), &progress).ok();
        exit(1)
    })?;
    Ok(Outbox::new(sender))
}

/// From any thread. The process exits once this has been written.
pub(super) fn fail(outbox: &Outbox, message: String, permanent: bool) {
    let _logging = log::to_stderr();
    tracing::error!("{message}");
    outbox.send(FromRunner::Failed { message, permanent });
}

fn write_all(
    messages: &Receiver<FromRunner>,
    mut output: impl Write,
    progress: &ProgressMeter,
) -> io::Result<()> {
    let mut next_heartbeat = Instant::now();
    loop {
        let first = match next_heartbeat.checked_duration_since(Instant::now()) {
            Some(wait) => messages.recv_timeout(wait).ok(),
            None => {
                next_heartbeat = Instant::now() + HEARTBEAT_PERIOD;
                Some(FromRunner::Heartbeat(progress.heartbeat()))
            }
        };
        for message in first.into_iter().chain(messages.try_iter()) {
            serde_json::to_writer(&mut output, &message)?;
            output.write_all(b"\n")?;
            match message {
                FromRunner::Prefill { frame, .. } => output.write_all(frame.body())?,
                FromRunner::Failed { .. } => return output.flush(),
                _ => {}
            }
        }
        output.flush()?;
    }
}

/// Hands each of the node's messages to `take`, with the length of its line, and ends the process
/// when the pipe closes.
pub(super) fn read_all(outbox: &Outbox, mut take: impl FnMut(ToRunner, usize)) {
    let mut input = io::stdin().lock();
    loop {
        // A new buffer each time, so that one long prompt's is not kept.
        let mut line = String::new();
        if !input.read_line(&mut line).is_ok_and(|count| count > 0) {
            exit(0);
        }
        let mut message = match serde_json::from_str(&line) {
            Ok(message) => message,
            Err(error) => {
                // The error itself could quote a prompt.
                let column = error.column();
                return fail(
                    outbox,
                    format!("cannot read the node's message at column {column}"),
                    false,
                );
            }
        };
        if let ToRunner::Prefill { frame, .. } = &mut message
            && frame.body_to_fill().is_none_or(|body| input.read_exact(body).is_err())
        {
            exit(0);
        }
        take(message, line.len());
    }
}

/// Skips destructors: MLX's would wait for a thread that may be stuck in a collective.
pub(super) fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}
