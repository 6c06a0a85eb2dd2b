//! Turns what ranks say of their links into the state's list of failed links, and decides when an
//! instance has waited long enough for one.
//!
//! Probes cannot keep placement off such a link: they are half a minute apart, and a firewall may
//! pass them and drop the ranks' ports. So a link stays listed until its source has connected to
//! the very port that failed, on which its sink listens meanwhile.

use std::collections::BTreeMap;
use std::time::Duration;

use exo_types::{
    EventKind, FailedLink, Instance, InstanceId, LinkPath, LinkStatus, NodeId, Rank, RunnerId,
    RunnerStatus,
};

use super::Round;
use crate::handover::Handover;
use crate::intent::Intent;
use crate::protocol::RunnerReport;
use crate::replica::failure;
use crate::timing::{Time, reload_grace};

/// A link is listed once it has been reported down for this long. A rank that has just begun to
/// listen is reached in less.
const LISTING_DELAY: Duration = Duration::from_secs(2);
/// Its instance is placed again after this long, and grace.
const OUTAGE_LIMIT: Duration = Duration::from_secs(3);
/// A link whose address or cable is gone stays listed for this long: placement has learnt of it by
/// then, and the user has had time to see the warning.
const GONE_LINK_TIME: Duration = Duration::from_secs(60);
/// Each takes down a placement that works, so a link that comes and goes earns only so many.
const MAX_EXCUSED_SUCCESSORS: u32 = 4;

type LinkKey = (NodeId, NodeId, LinkPath);

fn key(link: &FailedLink) -> LinkKey {
    (link.source.clone(), link.sink.clone(), link.path.clone())
}

/// What the master remembers of links. A successor starts its clocks afresh.
#[derive(Default)]
pub(super) struct LinkTracker {
    /// By the runner that reports each, as of this round.
    outages: BTreeMap<RunnerId, Outage>,
    listed_at: BTreeMap<LinkKey, Time>,
}

struct Outage {
    instance: InstanceId,
    link: FailedLink,
    since: Time,
    /// When the instance is to be placed again.
    deadline: Time,
}

impl Round<'_> {
    /// Call before the instances are reconciled.
    pub(super) fn review_links(&mut self) {
        let now = self.view.now;
        self.master.links.outages = self.reported_outages();
        let outages = &self.master.links.outages;

        let mut links = self.state().failed_links.clone();
        for outage in outages.values().filter(|outage| now >= outage.since + LISTING_DELAY) {
            if !links.iter().any(|link| key(link) == key(&outage.link)) {
                links.push(outage.link.clone());
            }
        }
        // A new connection may work where the rank's own does not, as from a new address.
        let is_waited_for = |link: &FailedLink| {
            outages.values().any(|outage| now < outage.deadline && key(&outage.link) == key(link))
        };
        links.retain(|link| is_waited_for(link) || self.is_still_failed(link));

        let before = std::mem::take(&mut self.master.links.listed_at);
        let listed_at = links.iter().map(key).map(|key| {
            let at = before.get(&key).copied().unwrap_or(now);
            (key, at)
        });
        self.master.links.listed_at = listed_at.collect();
        if links != self.state().failed_links {
            self.emit(EventKind::FailedLinksChanged { links });
        }
    }

    /// Why the instance must be placed again, if one of its links has been down for too long.
    pub(super) fn dead_link(&self, instance: &Instance) -> Option<String> {
        let mut outages = self.master.links.outages.values();
        let is_due =
            |it: &&Outage| it.instance == instance.instance_id && self.view.now >= it.deadline;
        let FailedLink { source, sink, path, cause } = &outages.find(is_due)?.link;
        let (source, sink) = (self.view.names.of(source), self.view.names.of(sink));
        Some(format!("its rank on node {source} cannot reach node {sink} {path}: {cause}"))
    }

    /// A successor that fails leaves its new nodes out for minutes. Here it is the link that is
    /// avoided, and they may have another, or this one may soon work.
    pub(super) fn on_dead_link(&mut self, intent: &Intent, reason: String) {
        let id = &intent.instance_id;
        let rejected = self.handover(id).rejected;
        self.on_loss(intent, reason);
        let handover = self.handover(id);
        if handover.failures <= MAX_EXCUSED_SUCCESSORS && self.log.replica.intents.contains_key(id)
        {
            self.set_handover(id, Handover { rejected, ..handover });
        }
    }

    fn reported_outages(&self) -> BTreeMap<RunnerId, Outage> {
        let mut outages = BTreeMap::new();
        for instance in self.state().instances.values() {
            if instance.nodes().count() == 1 || failure(self.state(), instance).is_some() {
                continue;
            }
            let ranks = instance.ranks();
            for rank in &ranks {
                if let Some(outage) = self.outage_of(rank, &ranks) {
                    outages.insert(rank.runner.clone(), outage);
                }
            }
        }
        outages
    }

    /// Unset if the far rank does not listen yet, or if either node is absent, which is a fault of
    /// its own.
    fn outage_of(&self, near: &Rank<'_>, ranks: &[Rank<'_>]) -> Option<Outage> {
        let report = self.report_of(near)?;
        let LinkStatus::Down { rank, path, cause } = &report.link else { return None };
        let far = ranks.get(*rank)?;
        if self.report_of(far)?.link == LinkStatus::Closed {
            return None;
        }
        let known = self.master.links.outages.get(near.runner);
        let since = known.map_or(self.view.now, |outage| outage.since);
        // There is nothing to save before the ranks have met, and RDMA does not resume.
        let grace = match (&report.status, path) {
            (RunnerStatus::Connecting, _) | (_, LinkPath::Rdma(_)) => Duration::ZERO,
            (_, LinkPath::Tcp(_)) => reload_grace(report.intent.card.storage_size.in_bytes),
        };
        let link = FailedLink {
            source: near.node.clone(),
            sink: far.node.clone(),
            path: path.clone(),
            cause: cause.clone(),
        };
        let instance = report.instance.instance_id.clone();
        Some(Outage { instance, link, since, deadline: since + OUTAGE_LIMIT + grace })
    }

    fn report_of(&self, rank: &Rank<'_>) -> Option<&RunnerReport> {
        let follower = self.master.followers.get(rank.node).filter(|it| it.admitted)?;
        follower.report.runners.get(rank.runner)
    }

    fn is_still_failed(&self, link: &FailedLink) -> bool {
        let FailedLink { source, sink, path, .. } = link;
        let state = self.state();
        if !state.topology.contains(source) || !state.topology.contains(sink) {
            return false;
        }
        let restored = self.master.followers.get(source).map(|it| &it.report.restored_links);
        if restored.is_some_and(|links| links.contains(&(sink.clone(), path.clone()))) {
            return false;
        }
        let mut interfaces = state.node_network.get(sink).into_iter().flat_map(|it| &it.interfaces);
        let has_address = path.ip().is_some_and(|ip| interfaces.any(|it| it.ip() == Some(ip)));
        let listed_at = self.master.links.listed_at.get(&key(link));
        has_address || listed_at.is_none_or(|&at| self.view.now < at + GONE_LINK_TIME)
    }
}
