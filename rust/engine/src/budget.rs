//! A node changes a runner's memory budget at any time, and waits to hear that it has been met.

use exo_types::runner::FromRunner;
use parking_lot::Mutex;

use crate::output::Outbox;

pub(crate) struct BudgetChange {
    pub(crate) bytes: u64,
    /// Unset if the node has had its answer.
    node: Option<Outbox>,
}

impl BudgetChange {
    /// What was past the budget has been freed.
    pub(crate) fn confirm(&mut self) {
        if let Some(node) = self.node.take() {
            node.send(FromRunner::BudgetApplied);
        }
    }
}

type Listener = Box<dyn Fn(BudgetChange) + Send>;

enum Stage {
    /// The rank holds only what it has reserved, so it meets any budget. A load takes minutes, and
    /// must not keep the next runner waiting.
    Loading,
    /// It may hold more, and cannot give it back yet.
    Committed,
    Serving(Listener),
}

struct State {
    stage: Stage,
    /// The latest change before it serves.
    unapplied: Option<BudgetChange>,
}

pub(crate) struct NodeBudget {
    node: Outbox,
    state: Mutex<State>,
}

impl NodeBudget {
    pub(crate) fn new(node: Outbox) -> Self {
        Self { node, state: Mutex::new(State { stage: Stage::Loading, unapplied: None }) }
    }

    pub(crate) fn on_order(&self, bytes: u64) {
        let mut change = BudgetChange { bytes, node: Some(self.node.clone()) };
        let mut state = self.state.lock();
        match &state.stage {
            Stage::Loading => change.confirm(),
            Stage::Committed => {}
            Stage::Serving(listener) => return listener(change),
        }
        state.unapplied = Some(change);
    }

    /// Unset if there has been no change since the start.
    pub(crate) fn latest(&self) -> Option<u64> {
        self.state.lock().unapplied.as_ref().map(|change| change.bytes)
    }

    /// To be called before loading what the reservation does not cover.
    pub(crate) fn commit(&self) {
        self.state.lock().stage = Stage::Committed;
    }

    /// `listener` gets every change from now on, and first the latest one so far.
    pub(crate) fn subscribe(&self, listener: Listener) {
        let mut state = self.state.lock();
        if let Some(change) = state.unapplied.take() {
            listener(change);
        }
        state.stage = Stage::Serving(listener);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;

    use super::*;

    #[test]
    fn a_change_is_confirmed_once_and_at_once_only_within_the_reservation() {
        for is_committed in [false, true] {
            let (outbox, answers) = mpsc::channel();
            let budget = NodeBudget::new(Outbox::new(outbox));
            if is_committed {
                budget.commit();
            }
            budget.on_order(7);
            assert_eq!(answers.try_iter().count(), usize::from(!is_committed));
            assert_eq!(budget.latest(), Some(7));

            let (listener, changes) = mpsc::channel();
            budget.subscribe(Box::new(move |change| listener.send(change).unwrap()));
            let mut first = changes.try_recv().unwrap();
            first.confirm();
            assert_eq!((first.bytes, answers.try_iter().count()), (7, usize::from(is_committed)));

            budget.on_order(9);
            assert_eq!((changes.try_recv().unwrap().bytes, answers.try_iter().count()), (9, 0));
        }
    }
}
