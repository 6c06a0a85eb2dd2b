//! A runner's log is its standard error, which the node keeps and quotes when the runner dies.

use tracing::Level;
use tracing::subscriber::DefaultGuard;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::SubscriberExt;

/// For the calling thread, until the guard is dropped. The process's own subscriber queues lines
/// for Python, and a runner exits without waiting for that.
pub(super) fn to_stderr() -> DefaultGuard {
    let lines = tracing_subscriber::fmt::layer()
        .with_writer(std::io::stderr)
        .with_ansi(false)
        .with_target(false)
        .without_time();
    let our_crates = Targets::new().with_target("exo_", Level::INFO);
    tracing::subscriber::set_default(tracing_subscriber::registry().with(lines).with(our_crates))
}
