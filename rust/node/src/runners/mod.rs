//! This node's runner processes, and the requests that they serve.

mod budgets;
mod launch;
mod ledger;
mod log;
mod process;
mod reply;
mod runner;
mod supervisor;
mod suspects;
mod tunnel;

pub(crate) use self::log::StderrLog;
pub(crate) use self::reply::{LocalReply, Submission};
pub(crate) use self::runner::{Footprint, Runners};
pub(crate) use self::supervisor::Supervisor;
pub(crate) use self::tunnel::Tunnel;
