use std::io;

pub type Result<T> = std::result::Result<T, Error>;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// A setting, key or pattern that cannot be used.
    #[error("{0}")]
    Invalid(String),
    #[error("the {what} port {port} is already in use; stop what holds it or choose another port")]
    PortInUse { what: &'static str, port: u16 },
    #[error("cannot start networking: {0}")]
    Start(String),
    #[error("{0}")]
    Storage(String),
    #[error("{what} would take {size} bytes, and the limit is {limit}")]
    TooLarge { what: &'static str, size: usize, limit: usize },
    #[error("too many messages are waiting to be sent")]
    Congested,
    #[error("node {0} is not reachable")]
    PeerUnreachable(String),
    #[error("node {node} refused the stream: {reason}")]
    Refused { node: String, reason: String },
    #[error("the other end closed the stream")]
    StreamClosed,
    #[error("timed out {0}")]
    Timeout(String),
    /// The ring between runners could not be formed, or broke.
    #[error("{0}")]
    Link(String),
    #[error("networking has been shut down")]
    Closed,
}

impl Error {
    pub(crate) fn binding(what: &'static str, port: u16, error: &io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::AddrInUse => Self::PortInUse { what, port },
            _ => Self::Start(format!("cannot listen on the {what} port {port}: {error}")),
        }
    }

    pub(crate) fn start(error: impl std::fmt::Display) -> Self {
        Self::Start(error.to_string())
    }
}

pub(crate) fn check_size(what: &'static str, size: usize, limit: usize) -> Result<()> {
    if size > limit { Err(Error::TooLarge { what, size, limit }) } else { Ok(()) }
}

/// macOS answers with errno 65, "no route to host", when Local Network privacy blocks a process.
pub(crate) fn is_local_network_denial(os: &str, error: &io::Error) -> bool {
    os == "macos" && error.raw_os_error() == Some(65)
}

/// An I/O error's text, with the remedy where the system's own words mislead.
pub(crate) fn explain(os: &str, error: &io::Error) -> String {
    if !is_local_network_denial(os, error) {
        return error.to_string();
    }
    format!(
        "{error}. macOS gives this error to programs without Local Network access: allow the \
         app that starts exo in System Settings > Privacy & Security > Local Network, or start \
         exo from Terminal or SSH and keep that open. launchd, and a node left behind with \
         --legacy-daemon, nohup or tmux, have no such access"
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn errno_65_is_explained_on_macos_only() {
        let error = io::Error::from_raw_os_error(65);
        let text = explain("macos", &error);
        assert!(["Local Network", "launchd", "tmux"].iter().all(|word| text.contains(word)));
        assert_eq!(explain("linux", &error), error.to_string());
        assert!(!explain("macos", &io::Error::from_raw_os_error(61)).contains("Local Network"));
    }
}
