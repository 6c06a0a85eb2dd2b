//! Tells runners their memory budgets, as the ledger decides them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use exo_types::runner::ToRunner;
use exo_types::{RunnerId, RunnerStatus};
use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio::time::{sleep, timeout};

use super::ledger::{Ledger, Order};
use super::runner::Runner;
use crate::cluster::Cluster;

/// How long a runner waits for the others to give memory back, which takes each of them a step.
/// It is within the time that the watchdog allows for a start.
const WAIT_LIMIT: Duration = Duration::from_secs(50);
/// After this it starts with its reservation alone, if that much is free already.
const SHARE_WAIT: Duration = Duration::from_secs(5);
const READING_PERIOD: Duration = Duration::from_secs(2);

#[derive(Default)]
pub(super) struct Budgets(Mutex<Accounts>);

#[derive(Default)]
struct Accounts {
    ledger: Ledger<RunnerId>,
    members: HashMap<RunnerId, Member>,
}

struct Member {
    runner: Arc<Runner>,
    /// Takes its first budget.
    start: Option<oneshot::Sender<u64>>,
}

impl Budgets {
    /// The runner's first budget, once that much is free. Whatever the result, it has an account
    /// until [`Self::on_exited`].
    pub async fn join(
        &self,
        cluster: &Cluster,
        runner: &Arc<Runner>,
        reservation: u64,
    ) -> Result<u64, RunnerStatus> {
        let (start, mut budget) = oneshot::channel();
        let room = read_room(cluster);
        self.update(|accounts| {
            let member = Member { runner: Arc::clone(runner), start: Some(start) };
            accounts.members.insert(runner.id.clone(), member);
            accounts.ledger.on_reading(room);
            accounts.ledger.join(runner.id.clone(), reservation);
        });
        let mut answer = timeout(SHARE_WAIT, &mut budget).await;
        if answer.is_err() {
            self.update(|accounts| accounts.ledger.on_overdue(&runner.id));
            answer = timeout(WAIT_LIMIT - SHARE_WAIT, budget).await;
        }
        match answer {
            Ok(Ok(bytes)) => Ok(bytes),
            Ok(Err(_)) | Err(_) => Err(RunnerStatus::failed(self.who_is_in_the_way(), false)),
        }
    }

    fn who_is_in_the_way(&self) -> String {
        let Accounts { ledger, members } = &*self.0.lock();
        let model_of = |id: &RunnerId| members[id].runner.instance.model_id().to_string();
        let models: Vec<_> = ledger.over_budget().map(model_of).collect();
        format!(
            "the memory that it needs was not given back within {} s by {}, on the same node",
            WAIT_LIMIT.as_secs(),
            models.join(" and ")
        )
    }

    pub fn on_applied(&self, id: &RunnerId) {
        self.update(|accounts| accounts.ledger.on_applied(id));
    }

    pub fn on_stopping(&self, id: &RunnerId) {
        self.update(|accounts| accounts.ledger.on_stopping(id));
    }

    pub fn on_exited(&self, id: &RunnerId) {
        self.update(|accounts| {
            accounts.ledger.on_exited(id);
            accounts.members.remove(id);
        });
    }

    /// With the process itself.
    pub fn granted_bytes(&self, id: &RunnerId) -> u64 {
        self.0.lock().ledger.granted_bytes(id)
    }

    /// Other programs take memory and free it. Never returns.
    pub async fn follow_the_room(&self, cluster: &Cluster) {
        loop {
            sleep(READING_PERIOD).await;
            if !self.0.lock().ledger.is_empty() {
                let room = read_room(cluster);
                self.update(|accounts| accounts.ledger.on_reading(room));
            }
        }
    }

    fn update(&self, change: impl FnOnce(&mut Accounts)) {
        let mut accounts = self.0.lock();
        change(&mut accounts);
        for (id, order) in accounts.ledger.poll() {
            let member = accounts.members.get_mut(&id).expect("every account has a member");
            // A runner that has gone is about to lose its account.
            match order {
                Order::Start(bytes) => {
                    let _ = member.start.take().expect("a runner starts once").send(bytes);
                }
                Order::Resize(bytes) => {
                    let _ = member.runner.send(&ToRunner::SetBudget { bytes });
                }
            }
        }
    }
}

/// Until the node has measured it, runners get their reservations alone.
fn read_room(cluster: &Cluster) -> u64 {
    cluster.read(|machine| machine.room()).unwrap_or(0)
}
