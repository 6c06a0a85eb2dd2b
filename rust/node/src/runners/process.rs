//! Talks to a running process over its pipes, and makes sure that it ends.

use std::pin::pin;
use std::process::ExitStatus;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use exo_cluster::RunnerEvent;
use exo_types::RunnerStatus;
use exo_types::runner::{FromRunner, RunnerSpec, ToRunner};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};
use tokio::time::timeout;

use super::budgets::Budgets;
use super::log::{StderrLog, Tail, read_line};
use super::runner::{Line, Runner};
use super::suspects::Crash;
use super::tunnel::{self, Tunnel};
use crate::request_memory::{LARGE_REQUEST_BYTES, without_stalling};
use crate::traces::Traces;

/// The largest picture takes a little over 16 MiB in base64, if it does not compress.
const MAX_MESSAGE_BYTES: u64 = 24 << 20;
const MAX_STDERR_LINE_BYTES: u64 = 2048;
/// How long a runner has to exit by itself once its input is closed.
const EXIT_LIMIT: Duration = Duration::from_millis(500);
/// A process stuck in the kernel outlives SIGKILL, and must not hold up its successor for ever.
const KILL_LIMIT: Duration = Duration::from_secs(10);

/// Why the node stopped listening to a runner.
enum Ending {
    Stopped,
    HungUp,
    Failed { message: String, permanent: bool },
}

/// A runner, and where what it says goes.
pub(super) struct Process<'a> {
    pub runner: &'a Arc<Runner>,
    pub budgets: &'a Budgets,
    pub log: &'a StderrLog,
    pub traces: &'a Arc<Traces>,
    pub prefill_asks: &'a UnboundedSender<Tunnel>,
}

impl Process<'_> {
    /// Returns the failure, unless the runner ended because it was told to.
    pub async fn run(
        &self,
        mut child: Child,
        spec: RunnerSpec,
        outgoing: UnboundedReceiver<Line>,
    ) -> Option<RunnerStatus> {
        let stdin = child.stdin.take().expect("a runner's input is piped");
        let stdout = child.stdout.take().expect("a runner's output is piped");
        let stderr = child.stderr.take().expect("a runner's errors are piped");
        let model = self.runner.instance.model_id();
        tracing::info!("starting rank {} of {} for {model}", spec.rank, spec.world_size);

        let world_size = spec.world_size;
        let mut tail = Tail::default();
        let (ending, status) = {
            let mut logging = pin!(self.log_stderr(stderr, &mut tail));
            let mut running = pin!(async {
                // Leaving this drops the runner's input, which tells it to exit.
                let ending = tokio::select! {
                    ending = self.read_messages(stdout) => ending,
                    ending = write_messages(stdin, spec, outgoing) => ending,
                    () = self.runner.stop.cancelled() => Ending::Stopped,
                };
                (ending, reap(&mut child).await)
            });
            tokio::select! {
                () = &mut logging => running.await,
                result = &mut running => {
                    // A stray grandchild could hold the pipe open.
                    let _ = timeout(EXIT_LIMIT, logging).await;
                    result
                }
            }
        };
        match ending {
            Ending::Stopped => None,
            Ending::Failed { message, permanent } => {
                // A rank of several also fails when it loses another.
                if world_size == 1 && !permanent {
                    self.refuse_culprit(Crash::Error, &message);
                }
                Some(tail.failure(message, permanent))
            }
            Ending::HungUp => {
                let how = status.map_or("it did not exit".into(), |status| status.to_string());
                if let Some(crash) = status.and_then(|status| Crash::of_exit(status, world_size)) {
                    self.refuse_culprit(crash, &how);
                }
                Some(tail.failure(format!("the runner died ({how}){}", tail.quote()), false))
            }
        }
    }

    fn refuse_culprit(&self, crash: Crash, cause: &str) {
        // The culprit's permit must not pass to a request that would count as sent to this runner.
        self.runner.suspects.close();
        // It may have been prefilling for a linked instance.
        let has_other_work = self.runner.tunnels.lock().as_ref().is_some_and(|it| !it.is_empty());
        if !has_other_work && let Some(id) = self.runner.suspects.culprit(crash) {
            self.runner.deliver(id, crash.refusal(cause));
        }
    }

    async fn read_messages(&self, stdout: ChildStdout) -> Ending {
        let runner = self.runner;
        let mut stdout = BufReader::new(stdout);
        let mut line = Vec::new();
        while read_line(&mut stdout, MAX_MESSAGE_BYTES, &mut line).await {
            let is_large = line.len() >= LARGE_REQUEST_BYTES;
            match without_stalling(|| is_large, async { serde_json::from_slice(&line) }).await {
                Ok(FromRunner::Event { id, event }) => runner.deliver(id, event),
                Ok(FromRunner::Prefill { id, mut frame }) => {
                    let Some(body) = frame.body_to_fill() else { break };
                    if stdout.read_exact(body).await.is_err() {
                        break;
                    }
                    tunnel::forward(runner, id, frame, self.prefill_asks);
                }
                Ok(FromRunner::Trace(trace)) => self.traces.publish(&runner.instance, trace),
                Ok(FromRunner::Phase(phase)) => runner.report(RunnerEvent::Phase(phase)),
                Ok(FromRunner::Link(status)) => runner.report(RunnerEvent::Link(status)),
                Ok(FromRunner::Heartbeat(beat)) => {
                    *runner.scheduler_stats.lock() = beat.scheduler;
                    runner.report(RunnerEvent::Heartbeat(beat));
                }
                Ok(FromRunner::BudgetApplied) => self.budgets.on_applied(&runner.id),
                Ok(FromRunner::GpuMemory { bytes }) => {
                    runner.gpu_bytes.store(bytes, Ordering::Relaxed);
                }
                Ok(FromRunner::Failed { message, permanent }) => {
                    return Ending::Failed { message, permanent };
                }
                // Something that the interpreter printed before the runner took over.
                Err(_) if !line.starts_with(b"{") => {
                    self.log.append(&runner.id, &String::from_utf8_lossy(&line));
                }
                Err(error) if error.is_eof() => break,
                // The error's own text could quote a reply.
                Err(error) => {
                    let message =
                        format!("the runner sent a bad message (byte {})", error.column());
                    return Ending::Failed { message, permanent: false };
                }
            }
        }
        Ending::HungUp
    }

    async fn log_stderr(&self, stderr: ChildStderr, tail: &mut Tail) {
        let mut stderr = BufReader::new(stderr);
        let mut line = Vec::new();
        while read_line(&mut stderr, MAX_STDERR_LINE_BYTES, &mut line).await {
            let line = String::from_utf8_lossy(&line);
            self.log.append(&self.runner.id, &line);
            tail.push(&line);
        }
    }
}

/// A broken pipe does not end this: it shows on the runner's output too, after any last words.
async fn write_messages(
    mut stdin: ChildStdin,
    spec: RunnerSpec,
    mut outgoing: UnboundedReceiver<Line>,
) -> Ending {
    let mut next = match ToRunner::Start(Box::new(spec)).to_line() {
        Ok(line) => Some(Line(line)),
        Err(error) => {
            let message = format!("cannot describe the model to the runner: {error}");
            return Ending::Failed { message, permanent: true };
        }
    };
    while let Some(Line(line)) = next {
        if stdin.write_all(&line).await.is_err() {
            break;
        }
        next = outgoing.recv().await;
    }
    std::future::pending().await
}

/// Unset if the process could not be made to exit.
async fn reap(child: &mut Child) -> Option<ExitStatus> {
    if let Ok(status) = timeout(EXIT_LIMIT, child.wait()).await {
        return status.ok();
    }
    if let Err(error) = child.start_kill() {
        tracing::warn!("cannot kill a runner: {error}");
        return None;
    }
    match timeout(KILL_LIMIT, child.wait()).await {
        Ok(status) => status.ok(),
        Err(_) => {
            tracing::warn!("a runner is still there {} s after SIGKILL", KILL_LIMIT.as_secs());
            None
        }
    }
}
