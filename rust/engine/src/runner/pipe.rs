//! The runner's end of its pipes to the node.

use std::fs::File;
use std::io::{self, BufRead, BufWriter, Read, Write};
use std::os::fd::AsFd;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;
use std::time::Instant;

use exo_types::runner::{FromRunner, HEARTBEAT_PERIOD, Heartbeat, Phase, ToRunner};

use super::Pulse;

/// Never blocks. The queue is bounded by the tokens that the open requests may still produce,
/// and by the pieces of caches that may be in flight.
#[derive(Clone)]
pub(crate) struct Outbox(Sender<FromRunner>);

impl Outbox {
    /// Takes standard output for itself. Whatever a library prints goes to the log instead.
    pub(super) fn start(pulse: Pulse) -> io::Result<Self> {
        let output = File::from(io::stdout().as_fd().try_clone_to_owned()?);
        // SAFETY: both descriptors are open, and descriptor 1 stays valid.
        if unsafe { libc::dup2(libc::STDERR_FILENO, libc::STDOUT_FILENO) } < 0 {
            return Err(io::Error::last_os_error());
        }
        let (sender, messages) = mpsc::channel();
        thread::Builder::new().name("exo-outbox".into()).spawn(move || {
            // It returns after a failure has been reported, or when the node has gone.
            write_all(&messages, BufWriter::new(output), &pulse).ok();
            exit(1)
        })?;
        Ok(Self(sender))
    }

    pub(crate) fn send(&self, message: FromRunner) {
        // The receiver ends only with the process.
        self.0.send(message).ok();
    }

    pub(super) fn phase(&self, phase: Phase) {
        self.send(FromRunner::Phase(phase));
    }

    /// The process exits once this has been written.
    pub(super) fn fail(&self, message: String, permanent: bool) {
        eprintln!("exo runner: {message}");
        self.send(FromRunner::Failed { message, permanent });
    }
}

fn write_all(
    messages: &Receiver<FromRunner>,
    mut output: impl Write,
    pulse: &Pulse,
) -> io::Result<()> {
    let mut next_beat = Instant::now();
    loop {
        let first = match next_beat.checked_duration_since(Instant::now()) {
            Some(wait) => messages.recv_timeout(wait).ok(),
            None => {
                next_beat = Instant::now() + HEARTBEAT_PERIOD;
                let (stalled, slowest) = pulse.read();
                Some(FromRunner::Heartbeat(Heartbeat {
                    stalled_ms: stalled.as_millis() as u64,
                    slowest_step_ms: slowest.as_millis() as u64,
                }))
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

/// Hands each of the node's messages to `take`, and ends the process when the pipe closes.
pub(super) fn listen(outbox: &Outbox, mut take: impl FnMut(ToRunner)) {
    let (mut input, mut line) = (io::stdin().lock(), String::new());
    while input.read_line(&mut line).is_ok_and(|count| count > 0) {
        match serde_json::from_str(&std::mem::take(&mut line)) {
            Ok(ToRunner::Prefill { id, mut frame }) => {
                if frame.body_to_fill().is_none_or(|body| input.read_exact(body).is_err()) {
                    break;
                }
                take(ToRunner::Prefill { id, frame });
            }
            Ok(message) => take(message),
            // The error itself could quote a prompt.
            Err(error) => {
                return outbox.fail(
                    format!("cannot read the node's message at column {}", error.column()),
                    false,
                );
            }
        }
    }
    exit(0)
}

/// Skips destructors: MLX's would wait for a thread that may be stuck in a collective.
pub(super) fn exit(status: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(status) }
}
