//! One runner's life: fetch its files, start it, relay what it says, and make sure that it ends.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;
use std::time::Duration;

use exo_cluster::{Input, RunnerEvent};
use exo_types::runner::{FromRunner, RunnerSpec, ToRunner};
use exo_types::{Backend, Instance, Rank, RunnerStatus, Shard};
use tokio::io::{AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::timeout;

use super::log::{Tail, read_line};
use super::{Footprint, Runner, tunnel};
use crate::driver::Driver;
use crate::traces;

const MAX_MESSAGE_BYTES: u64 = 16 << 20;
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

pub(super) async fn supervise(
    driver: &Arc<Driver>,
    runner: &Arc<Runner>,
    outgoing: UnboundedReceiver<ToRunner>,
) {
    let failure = match runner.stop.run_until_cancelled(start(driver, runner)).await {
        None => None,
        Some(Err(failure)) => Some(failure),
        Some(Ok((child, spec))) => run(driver, runner, child, spec, outgoing).await,
    };
    *runner.footprint.lock() = None;
    if let Some(failure) = failure {
        report(driver, runner, RunnerEvent::Failed(failure));
    }
    // Only now, so that the requests that this ends find the failure already in the state.
    *runner.replies.lock() = None;
    *runner.tunnels.lock() = None;
}

fn report(driver: &Arc<Driver>, runner: &Runner, event: RunnerEvent) {
    driver.input(Input::Runner(runner.id.clone(), event));
}

async fn start(driver: &Arc<Driver>, runner: &Runner) -> Result<(Child, RunnerSpec), RunnerStatus> {
    let fatal = |message: String| RunnerStatus::failed(message, true);
    let rank = runner.instance.rank_on(&driver.id);
    let rank = rank.ok_or_else(|| fatal("the instance has no rank on this node".into()))?;
    let Some((program, arguments)) = driver.config.runner_command.split_first() else {
        return Err(fatal(crate::NO_BACKEND.into()));
    };
    let model_dir = driver.downloads.ensure(rank.shard.clone()).await;
    let model_dir = model_dir.map_err(|it| RunnerStatus::failed(it.message, it.permanent))?;
    let tower_dir = match rank.shard.device_rank {
        0 => driver.downloads.ensure_tower(rank.shard).await,
        _ => None,
    };
    let draft_model = draft_folder(driver, rank).await;
    report(driver, runner, RunnerEvent::Prepared);
    runner.launch.notified().await;

    let child = Command::new(program)
        .args(arguments)
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        // Ctrl-C at the terminal is for the node, which then stops its runners in order.
        .process_group(0)
        .kill_on_drop(true)
        .spawn()
        .map_err(|error| {
            use std::io::ErrorKind::{NotFound, PermissionDenied};
            let permanent = matches!(error.kind(), NotFound | PermissionDenied);
            RunnerStatus::failed(format!("cannot start the runner {program}: {error}"), permanent)
        })?;
    let reserved_bytes = rank.shard.reserved_memory.unwrap_or_default().in_bytes;
    *runner.footprint.lock() = child.id().map(|pid| Footprint { pid, reserved_bytes });
    let mut spec = spec(driver, runner, rank, model_dir);
    spec.settings.draft_model = draft_model;
    spec.settings.tower_dir = tower_dir;
    Ok((child, spec))
}

/// Drafts only add speed, so a model runs without them if they cannot be had.
async fn draft_folder(driver: &Driver, rank: Rank<'_>) -> Option<PathBuf> {
    let is_wanted = driver.config.speculation && rank.shard.device_rank == 0;
    let name = driver.config.draft_model.as_ref().filter(|_| is_wanted)?;
    let folder = match driver.look_up(name).await {
        Ok(card) => {
            driver.downloads.ensure(Shard::whole(card.into())).await.map_err(|it| it.message)
        }
        Err(error) => Err(error.to_string()),
    };
    folder.inspect_err(|cause| tracing::warn!("cannot use the draft model {name}: {cause}")).ok()
}

fn spec(driver: &Arc<Driver>, runner: &Runner, rank: Rank<'_>, model_dir: PathBuf) -> RunnerSpec {
    let instance = &runner.instance;
    let budget = driver.read(|machine| machine.capacity()).budget(instance, &driver.id);
    let mut ring = instance.ring(&driver.id, driver.config.cluster_key.clone());
    if let Some(ring) = ring.as_mut().filter(|_| !driver.config.interfaces.is_empty())
        && let Some(own) = ring.hosts.get_mut(rank.shard.device_rank)
    {
        *own = dialled_address(instance, rank.shard.device_rank).unwrap_or(*own);
    }
    RunnerSpec {
        group: instance.runners().next().unwrap_or(rank.runner).to_string(),
        model_dir,
        rank: rank.shard.device_rank,
        world_size: rank.shard.world_size,
        split: rank.shard.split(),
        ring,
        settings: driver.config.engine_settings(budget),
    }
}

/// Where the previous rank looks for this one: with `--interface`, the only address to listen on.
fn dialled_address(instance: &Instance, rank: usize) -> Option<SocketAddr> {
    let ranks = instance.ranks();
    let previous = ranks.get(rank.checked_sub(1).or(ranks.len().checked_sub(1))?)?;
    Some((*instance.hosts_by_node().get(previous.node)?.get(rank)?).into())
}

/// Returns the failure, unless the runner ended because it was told to.
async fn run(
    driver: &Arc<Driver>,
    runner: &Arc<Runner>,
    mut child: Child,
    spec: RunnerSpec,
    outgoing: UnboundedReceiver<ToRunner>,
) -> Option<RunnerStatus> {
    let (stdin, stdout, stderr) = (child.stdin.take()?, child.stdout.take()?, child.stderr.take()?);
    let model = runner.instance.model_id();
    tracing::info!("starting rank {} of {} for {model}", spec.rank, spec.world_size);

    let _awake = child.id().and_then(|pid| prevent_idle_sleep(driver, pid));
    let mut tail = Tail::default();
    let (ending, status) = {
        let mut logging = std::pin::pin!(log_stderr(driver, runner, stderr, &mut tail));
        let mut living = std::pin::pin!(async {
            // Leaving this drops the runner's input, which tells it to exit.
            let ending = tokio::select! {
                ending = listen(driver, runner, stdout) => ending,
                ending = speak(stdin, spec, outgoing) => ending,
                () = runner.stop.cancelled() => Ending::Stopped,
            };
            (ending, reap(&mut child).await)
        });
        tokio::select! {
            () = &mut logging => living.await,
            result = &mut living => {
                // A stray grandchild could hold the pipe open.
                let _ = timeout(EXIT_LIMIT, logging).await;
                result
            }
        }
    };
    match ending {
        Ending::Stopped => None,
        Ending::Failed { message, permanent } => Some(tail.failure(message, permanent)),
        Ending::HungUp => {
            let how = status.map_or("it did not exit".into(), |status| status.to_string());
            Some(tail.failure(format!("the runner died ({how}){}", tail.quote()), false))
        }
    }
}

/// A Mac that nobody touches falls asleep, and takes every split model with it. The lid and the
/// Sleep command still work. `caffeinate` ends with the runner, even if this node is killed.
fn prevent_idle_sleep(driver: &Driver, runner: u32) -> Option<Child> {
    if !(driver.config.keep_awake && driver.config.backends.contains(&Backend::MlxMetal)) {
        return None;
    }
    let mut command = Command::new("caffeinate");
    command.args(["-i", "-w", &runner.to_string()]).process_group(0).kill_on_drop(true);
    command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
    command.spawn().inspect_err(|error| tracing::debug!("cannot run caffeinate: {error}")).ok()
}

async fn reap(child: &mut Child) -> Option<ExitStatus> {
    if let Ok(status) = timeout(EXIT_LIMIT, child.wait()).await {
        return status.ok();
    }
    child.start_kill().ok()?;
    timeout(KILL_LIMIT, child.wait()).await.ok()?.ok()
}

/// A broken pipe does not end this: it shows on the runner's output too, after any last words.
async fn speak(
    mut stdin: ChildStdin,
    spec: RunnerSpec,
    mut outgoing: UnboundedReceiver<ToRunner>,
) -> Ending {
    let mut next = Some(ToRunner::Start(Box::new(spec)));
    while let Some(message) = next {
        let mut line = match serde_json::to_vec(&message) {
            Ok(line) => line,
            // Only a folder whose name is not UTF-8 can cause this.
            Err(error) => {
                let message = format!("cannot describe the model to the runner: {error}");
                return Ending::Failed { message, permanent: true };
            }
        };
        line.push(b'\n');
        if let ToRunner::Prefill { frame, .. } = &message {
            line.extend_from_slice(frame.body());
        }
        if stdin.write_all(&line).await.is_err() {
            break;
        }
        next = outgoing.recv().await;
    }
    std::future::pending().await
}

async fn listen(driver: &Arc<Driver>, runner: &Arc<Runner>, stdout: ChildStdout) -> Ending {
    let (mut stdout, mut line) = (BufReader::new(stdout), Vec::new());
    while read_line(&mut stdout, MAX_MESSAGE_BYTES, &mut line).await {
        match serde_json::from_slice(&line) {
            Ok(FromRunner::Event { id, event }) => runner.deliver(id, event),
            Ok(FromRunner::Prefill { id, mut frame }) => {
                let Some(body) = frame.body_to_fill() else { break };
                if stdout.read_exact(body).await.is_err() {
                    break;
                }
                tunnel::forward(driver, runner, id, frame);
            }
            Ok(FromRunner::Trace(trace)) => traces::publish(driver, runner.instance.clone(), trace),
            Ok(FromRunner::Phase(phase)) => report(driver, runner, RunnerEvent::Phase(phase)),
            Ok(FromRunner::Heartbeat(heartbeat)) => {
                report(driver, runner, RunnerEvent::Heartbeat(heartbeat));
            }
            Ok(FromRunner::Failed { message, permanent }) => {
                return Ending::Failed { message, permanent };
            }
            // Something that the interpreter printed before the runner took over.
            Err(_) if !line.starts_with(b"{") => {
                driver.runners.log.append(&runner.id, &String::from_utf8_lossy(&line));
            }
            Err(error) if error.is_eof() => break,
            // The error's own text could quote a reply.
            Err(error) => {
                let message = format!("the runner sent a bad message (byte {})", error.column());
                return Ending::Failed { message, permanent: false };
            }
        }
    }
    Ending::HungUp
}

async fn log_stderr(driver: &Arc<Driver>, runner: &Runner, stderr: ChildStderr, tail: &mut Tail) {
    let (mut stderr, mut line) = (BufReader::new(stderr), Vec::new());
    while read_line(&mut stderr, MAX_STDERR_LINE_BYTES, &mut line).await {
        let line = String::from_utf8_lossy(&line);
        driver.runners.log.append(&runner.id, &line);
        tail.push(&line);
    }
}
