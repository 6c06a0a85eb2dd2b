//! Runs the system's tools, none of which may hang the node.

use std::ffi::OsStr;
use std::process::Stdio;
use std::time::Duration;

use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

const RUN_LIMIT: Duration = Duration::from_secs(15);
const SILENCE_LIMIT: Duration = Duration::from_secs(30);

fn quiet(program: &OsStr, arguments: &[&str]) -> Command {
    let mut command = Command::new(program);
    command.args(arguments).stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::null());
    command.kill_on_drop(true);
    command
}

/// What the program printed, if it exists and succeeded in time.
pub(super) async fn output(program: &str, arguments: &[&str]) -> Option<String> {
    let output =
        timeout(RUN_LIMIT, quiet(program.as_ref(), arguments).output()).await.ok()?.ok()?;
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// Keeps `latest` at the program's last line, and unset while it is down. A program that exits or
/// falls silent is started again; one that is not installed is not.
pub(super) async fn follow<T>(
    program: &OsStr,
    arguments: &[&str],
    parse: fn(&str) -> Option<T>,
    latest: &watch::Sender<Option<T>>,
) {
    while let Ok(mut child) = quiet(program, arguments).spawn() {
        let Some(stdout) = child.stdout.take() else { return };
        let mut lines = BufReader::new(stdout).lines();
        while let Ok(Ok(Some(line))) = timeout(SILENCE_LIMIT, lines.next_line()).await {
            latest.send_replace(parse(&line));
        }
        drop(child);
        latest.send_replace(None);
        sleep(SILENCE_LIMIT).await;
    }
}
