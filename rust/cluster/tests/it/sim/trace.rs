//! Shows what happened in a seed that is replayed alone.

use exo_cluster::{Action, Change, Message};
use exo_types::{EventKind, Instance};

use super::Sim;

impl Sim {
    pub(super) fn print_actions(&self, host: usize, actions: &[Action]) {
        let print = |line: String| println!("{:8.3} host{host}: {line}", self.now.as_secs_f64());
        for action in actions {
            match action {
                Action::Broadcast(Message::Batch { changes, .. }) => {
                    changes.iter().filter_map(|change| self.describe(change)).for_each(print);
                }
                Action::Launch(runner) => print(format!("launch {runner:.4}")),
                Action::Stop(runner) => print(format!("stop {runner:.4}")),
                _ => {}
            }
        }
    }

    fn describe(&self, change: &Change) -> Option<String> {
        let event = match change {
            Change::Event(event) => &event.kind,
            Change::Access(node, access) => {
                return Some(format!("host{} has {access:?}", self.index(node)));
            }
            Change::Handover(id, Some(handover)) => {
                let successor = handover.successor().map(|it| self.layout(it));
                let obstacle = &handover.obstacle;
                return Some(format!("{id:.4} has successor {successor:?}, obstacle {obstacle:?}"));
            }
            _ => return None,
        };
        Some(match event {
            EventKind::InstanceCreated { instance } => format!("place {}", self.layout(instance)),
            EventKind::InstanceWaiting { instance_id, waiting } => {
                format!("{instance_id:.4} waits: {}", waiting.reason)
            }
            EventKind::InstanceDeleted { instance_id, .. } => format!("delete {instance_id:.4}"),
            EventKind::RunnerStatusUpdated { runner_id, runner_status } => {
                format!("{runner_id:.4} is {runner_status:?}")
            }
            EventKind::FailedLinksChanged { links } => format!("failed links: {links:?}"),
            EventKind::NodeTimedOut { node_id } => format!("host{} left", self.index(node_id)),
            _ => return None,
        })
    }

    fn layout(&self, instance: &Instance) -> String {
        let mut text = format!("{:.4} of {}:", instance.instance_id, instance.model_id());
        for rank in instance.ranks() {
            let memory = rank.shard.reserved_memory.unwrap_or_default();
            text += &format!(" {:.4} on host{} ({memory})", rank.runner, self.index(rank.node));
        }
        text
    }
}
