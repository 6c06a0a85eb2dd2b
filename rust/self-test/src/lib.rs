//! `exo doctor --self-test`: tiny seeded models and samplers on this machine's own device, each
//! compared with float32 on the CPU. Reads no file, and uses no network but loopback.
//!
//! A case may crash or hang where a driver is at fault, so the caller runs them in a child process.

mod blueprint;
mod cases;
mod collectives;
mod compare;
mod formats;
mod models;
mod noise;
mod sampling;
mod schedule;
#[cfg(test)]
mod tests;

use std::net::SocketAddrV4;

use exo_models::{Backend, Device, Group, Location};
use serde::Serialize;

use self::cases::Work;
pub use self::cases::{Case, cases};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Model(#[from] exo_models::Error),
    #[error(transparent)]
    Engine(#[from] exo_engine::Error),
    /// The device computed something, and it is wrong.
    #[error("{0}")]
    Mismatch(String),
}

impl From<mlx_rs::error::Exception> for Error {
    fn from(exception: mlx_rs::error::Exception) -> Self {
        Self::Model(exception.into())
    }
}

type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "status", content = "detail", rename_all = "lowercase")]
pub enum Verdict {
    Ok(String),
    Skip(String),
    Fail(String),
}

/// One of the two processes that a collective takes.
#[derive(Clone, Copy)]
struct Rank {
    group: Group,
    index: usize,
}

/// Stays on the thread that made it, as MLX's streams do.
pub struct SelfTest {
    backend: Backend,
    rank: Option<Rank>,
}

impl SelfTest {
    /// Starts MLX as a runner does.
    pub fn start(location: &Location, threads: Option<usize>) -> Result<Self> {
        Ok(Self { backend: Backend::start(location, threads)?, rank: None })
    }

    /// Becomes one of two ranks, for the cases that need them. Blocks until the other has.
    pub fn join(&mut self, rank: usize, hosts: [SocketAddrV4; 2]) -> Result<()> {
        self.rank = Some(Rank { group: Group::over_tcp(rank, &hosts)?, index: rank });
        Ok(())
    }

    pub fn run(&self, case: &Case) -> Verdict {
        let backend = &self.backend;
        let outcome = match (&case.work, self.rank) {
            (Work::Model(trial), _) => trial.run(backend, None),
            (Work::Sampler(requests), _) => sampling::agrees_with_host(requests),
            (Work::NonFiniteLogits, _) => sampling::notices_non_finite_logits(),
            (Work::Metal(kernel), _) if backend.device() == Device::Metal => {
                let agreement = || "it agrees with MLX's plain operations".to_owned();
                kernel.check().map(|()| agreement()).map_err(Error::from)
            }
            (Work::Metal(_), _) => return Verdict::Skip("it needs Metal".into()),
            (Work::Collective(collective), Some(rank)) => collective.run(backend, rank),
            (Work::Collective(_), None) => return Verdict::Skip("it needs two ranks".into()),
        };
        outcome.map_or_else(|error| Verdict::Fail(error.to_string()), Verdict::Ok)
    }
}
