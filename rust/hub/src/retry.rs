//! When to try the Hub again.

use std::time::Duration;

use crate::{HubError, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RetryPolicy {
    /// Someone is waiting for the answer.
    Interactive,
    Download,
}

pub(crate) struct Failure {
    pub error: HubError,
    /// How long the server asked us to stay away.
    pub retry_after: Option<Duration>,
}

impl From<HubError> for Failure {
    fn from(error: HubError) -> Self {
        Self { error, retry_after: None }
    }
}

pub(crate) struct Retries {
    tries: u32,
    longest_wait: Duration,
    first_wait: Duration,
    failures: u32,
}

impl Retries {
    pub fn new(policy: RetryPolicy, first_wait: Duration) -> Self {
        let (tries, first_wait, longest_wait) = match policy {
            RetryPolicy::Interactive => (3, first_wait / 4, Duration::from_secs(5)),
            RetryPolicy::Download => (6, first_wait, Duration::from_secs(300)),
        };
        Self { tries, longest_wait, first_wait, failures: 0 }
    }

    /// Forgets the failures so far; called when an attempt got further than any before it.
    pub fn reset(&mut self) {
        self.failures = 0;
    }

    /// Waits until the next try is due, or gives the error back if there is to be none.
    pub async fn after(&mut self, Failure { error, retry_after }: Failure) -> Result<()> {
        let backoff =
            (self.first_wait * (1 << self.failures)).mul_f64(1.0 + rand::random::<f64>() / 4.0);
        let wait = backoff.max(retry_after.unwrap_or_default());
        self.failures += 1;
        if error.is_permanent() || self.failures >= self.tries || wait > self.longest_wait {
            return Err(error);
        }
        tracing::debug!("{error}; trying again in {wait:.1?}");
        tokio::time::sleep(wait).await;
        Ok(())
    }

    pub async fn run<T, F: Future<Output = Result<T, Failure>>>(
        mut self,
        attempt: impl Fn() -> F,
    ) -> Result<T> {
        loop {
            match attempt().await {
                Ok(value) => return Ok(value),
                Err(failure) => self.after(failure).await?,
            }
        }
    }
}
