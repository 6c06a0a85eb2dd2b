//! Divides a node's memory among its runners. It does no I/O and reads no clock.
//!
//! Each runner gets its reservation and an equal share of what is spare. A runner holds its old
//! budget until it has confirmed a smaller one, and nobody gets that memory until then, so the
//! budgets in force never add up to more than the room.

use std::collections::{BTreeMap, VecDeque};

use exo_types::runner::PROCESS_BYTES;

/// One part in this many of the spare memory goes to no runner. It is left for the system, the
/// node, and what a runner holds only for a moment, such as a picture as it is decoded.
const HEADROOM_DIVISOR: u64 = 5;
/// The room is the median of this many readings, since one taken as a runner exits is far off.
const READINGS: usize = 3;
/// Budgets follow the room once it has moved by half of the headroom, and at least by this.
const MIN_ROOM_CHANGE: u64 = 32 << 20;

/// The bytes of a runner's weights, scratch and caches together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Order {
    Start(u64),
    Resize(u64),
}

struct Account {
    reservation: u64,
    /// Unset until the runner may start.
    budget: Option<u64>,
    /// Sent, and not yet confirmed.
    next_budget: Option<u64>,
    /// It has been told to stop, and holds its budget until it has exited.
    is_leaving: bool,
    /// It has waited for its share, and would rather start with its reservation alone.
    is_overdue: bool,
}

impl Account {
    /// The most that the runner may be using.
    fn in_force(&self) -> Option<u64> {
        self.budget.max(self.next_budget)
    }
}

pub(super) struct Ledger<Id> {
    accounts: BTreeMap<Id, Account>,
    readings: VecDeque<u64>,
    /// What the budgets are a division of.
    room: u64,
}

impl<Id> Default for Ledger<Id> {
    fn default() -> Self {
        Self { accounts: BTreeMap::new(), readings: VecDeque::new(), room: 0 }
    }
}

impl<Id: Clone + Ord> Ledger<Id> {
    /// `room` is what is available now, plus what the runners hold.
    pub fn on_reading(&mut self, room: u64) {
        self.readings.truncate(READINGS - 1);
        self.readings.push_front(room);
        let tolerance = (self.spare() / HEADROOM_DIVISOR / 2).max(MIN_ROOM_CHANGE);
        if self.median_reading().abs_diff(self.room) > tolerance {
            self.room = self.median_reading();
        }
    }

    fn median_reading(&self) -> u64 {
        let mut readings = Vec::from(self.readings.clone());
        readings.sort_unstable();
        readings.get(readings.len().saturating_sub(1) / 2).copied().unwrap_or(0)
    }

    pub fn join(&mut self, id: Id, reservation: u64) {
        let account = Account {
            reservation,
            budget: None,
            next_budget: None,
            is_leaving: false,
            is_overdue: false,
        };
        self.accounts.insert(id, account);
        self.room = self.median_reading();
    }

    pub fn on_applied(&mut self, id: &Id) {
        if let Some(account) = self.accounts.get_mut(id) {
            account.budget = account.next_budget.take().or(account.budget);
        }
    }

    pub fn on_stopping(&mut self, id: &Id) {
        if let Some(account) = self.accounts.get_mut(id) {
            account.is_leaving = true;
        }
    }

    pub fn on_overdue(&mut self, id: &Id) {
        if let Some(account) = self.accounts.get_mut(id) {
            account.is_overdue = true;
        }
    }

    pub fn on_exited(&mut self, id: &Id) {
        self.accounts.remove(id);
        if self.accounts.is_empty() {
            // None is taken until the next runner comes.
            self.readings.clear();
        }
    }

    pub fn is_empty(&self) -> bool {
        self.accounts.is_empty()
    }

    /// With the process itself.
    pub fn granted_bytes(&self, id: &Id) -> u64 {
        let budget = self.accounts.get(id).and_then(Account::in_force);
        budget.map_or(0, |bytes| bytes.saturating_add(PROCESS_BYTES))
    }

    /// Those that others are waiting for.
    pub fn over_budget(&self) -> impl Iterator<Item = &Id> {
        let share = self.share();
        let is_over = move |account: &Account| match account.in_force() {
            Some(bytes) => account.is_leaving || bytes > account.reservation.saturating_add(share),
            None => false,
        };
        self.accounts.iter().filter(move |(_, account)| is_over(account)).map(|(id, _)| id)
    }

    /// What to tell the runners. To be called after every other call that changes the ledger.
    pub fn poll(&mut self) -> Vec<(Id, Order)> {
        let share = self.share();
        let may_grow = self.over_budget().next().is_none();
        let granted = self.accounts.keys().map(|id| self.granted_bytes(id));
        let mut free = granted.fold(self.room, u64::saturating_sub);
        let mut orders = Vec::new();
        for (id, account) in &mut self.accounts {
            if account.is_leaving || account.next_budget.is_some() {
                continue;
            }
            let target = account.reservation.saturating_add(share);
            match account.budget {
                None if may_grow => {
                    account.budget = Some(target);
                    orders.push((id.clone(), Order::Start(target)));
                }
                None if account.is_overdue
                    && account.reservation.saturating_add(PROCESS_BYTES) <= free =>
                {
                    free -= account.reservation + PROCESS_BYTES;
                    account.budget = Some(account.reservation);
                    orders.push((id.clone(), Order::Start(account.reservation)));
                }
                Some(budget) if target < budget || (target > budget && may_grow) => {
                    account.next_budget = Some(target);
                    orders.push((id.clone(), Order::Resize(target)));
                }
                None | Some(_) => {}
            }
        }
        orders
    }

    fn staying(&self) -> impl Iterator<Item = &Account> {
        self.accounts.values().filter(|account| !account.is_leaving)
    }

    /// Nothing, if other programs have taken memory that placement counted on.
    fn spare(&self) -> u64 {
        let needs = self.staying().map(|it| it.reservation.saturating_add(PROCESS_BYTES));
        needs.fold(self.room, u64::saturating_sub)
    }

    fn share(&self) -> u64 {
        let spare = self.spare();
        (spare - spare / HEADROOM_DIVISOR) / self.staying().count().max(1) as u64
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{Rng, SeedableRng};

    use super::Order::{Resize, Start};
    use super::*;

    const MIB: u64 = 1 << 20;

    /// Runner 0 has reserved 372 MiB of 1,500, and has started.
    fn with_one_runner() -> Ledger<usize> {
        let mut ledger = Ledger::default();
        ledger.on_reading(1500 * MIB);
        ledger.join(0, 372 * MIB);
        assert_eq!(ledger.poll(), [(0, Start(1172 * MIB))]);
        ledger
    }

    #[test]
    fn a_runner_starts_once_the_others_have_shrunk_and_they_grow_once_it_has_gone() {
        let mut ledger = with_one_runner();
        ledger.join(1, 372 * MIB);
        assert_eq!(ledger.poll(), [(0, Resize(572 * MIB))]);
        assert_eq!(ledger.poll(), []);
        ledger.on_applied(&0);
        assert_eq!(ledger.poll(), [(1, Start(572 * MIB))]);
        ledger.on_stopping(&1);
        assert_eq!(ledger.poll(), []);
        ledger.on_exited(&1);
        assert_eq!(ledger.poll(), [(0, Resize(1172 * MIB))]);
    }

    #[test]
    fn a_slow_runner_holds_up_only_those_that_need_its_memory() {
        let mut ledger = with_one_runner();
        ledger.join(1, 50 * MIB);
        ledger.join(2, 50 * MIB);
        assert!(matches!(ledger.poll()[..], [(0, Resize(_))]));
        ledger.on_overdue(&1);
        ledger.on_overdue(&2);
        assert_eq!(ledger.poll(), [(1, Start(50 * MIB))]);
        ledger.on_applied(&0);
        assert!(matches!(ledger.poll()[..], [(1, Resize(_)), (2, Start(_))]));
    }

    #[test]
    fn budgets_follow_other_programs_but_neither_noise_nor_one_stray_reading() {
        let mut ledger = with_one_runner();
        for room in [1450, 1550, 100, 1500, 1480, 9000, 1500, 1000] {
            ledger.on_reading(room * MIB);
            assert_eq!(ledger.poll(), [], "{room}");
        }
        ledger.on_reading(1000 * MIB);
        assert_eq!(ledger.poll(), [(0, Resize(772 * MIB))]);
        ledger.on_applied(&0);
        ledger.on_reading(0);
        ledger.on_reading(0);
        assert_eq!(ledger.poll(), [(0, Resize(372 * MIB))]);
    }

    /// As the runner itself knows it.
    #[derive(Default)]
    struct Simulated {
        reservation: u64,
        budget: Option<u64>,
        unread: Option<u64>,
        is_stopping: bool,
    }

    #[test]
    fn what_runners_may_use_never_passes_the_room_and_every_one_starts() {
        const ROOM: u64 = 4000 * MIB;
        for seed in 0..500 {
            let rng = &mut StdRng::seed_from_u64(seed);
            let mut ledger = Ledger::default();
            let mut runners: BTreeMap<usize, Simulated> = BTreeMap::new();
            // From turn 100 on, nobody comes or is stopped, and each runner answers in turn.
            for turn in 0..130 {
                let is_settling = turn >= 100;
                let id = if is_settling { turn % 6 } else { rng.gen_range(0..6) };
                let staying = runners.values().filter(|it| !it.is_stopping);
                let placed: u64 = staying.map(|it| it.reservation + PROCESS_BYTES).sum();
                let reservation = rng.gen_range(1..2000) * MIB;
                match runners.get_mut(&id) {
                    None if !is_settling && placed + reservation + PROCESS_BYTES <= ROOM => {
                        runners.insert(id, Simulated { reservation, ..Simulated::default() });
                        ledger.on_reading(ROOM);
                        ledger.join(id, reservation);
                    }
                    None => {}
                    Some(runner) if runner.is_stopping => {
                        runners.remove(&id);
                        ledger.on_exited(&id);
                    }
                    Some(runner) if !is_settling && rng.gen_bool(0.2) => {
                        runner.is_stopping = true;
                        ledger.on_stopping(&id);
                    }
                    Some(Simulated { budget: None, .. }) => ledger.on_overdue(&id),
                    Some(runner) => {
                        if let Some(bytes) = runner.unread.take() {
                            runner.budget = Some(bytes);
                            ledger.on_applied(&id);
                        }
                    }
                }
                for (id, order) in ledger.poll() {
                    let runner = runners.get_mut(&id).unwrap();
                    let (Start(bytes) | Resize(bytes)) = order;
                    assert!(bytes >= runner.reservation, "seed {seed}");
                    let earlier = match order {
                        Start(_) => runner.budget.replace(bytes),
                        Resize(_) => runner.unread.replace(bytes),
                    };
                    assert_eq!(earlier, None, "seed {seed}");
                }
                let in_force = runners.values().filter_map(|it| it.budget.max(it.unread));
                let total: u64 = in_force.map(|bytes| bytes + PROCESS_BYTES).sum();
                assert!(total <= ROOM, "seed {seed}, turn {turn}");
            }
            for runner in runners.values() {
                assert_eq!(runner.budget, Some(runner.reservation + ledger.share()), "seed {seed}");
            }
        }
    }
}
