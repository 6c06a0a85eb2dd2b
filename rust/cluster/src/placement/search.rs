//! Looks for the best ring of nodes.
//!
//! Rings grow node by node, in order of preference, and each set of nodes is tried once. The work
//! is bounded: a small cluster is searched in full, and a large one where the best rings lie.

use std::collections::{BTreeSet, HashSet};
use std::ops::ControlFlow;

use exo_types::{InstanceMeta, NodeId, Sharding};

use super::model::Model;
use super::plan::Plan;
use super::pool::{Member, Pool};
use super::speed::hop_seconds;
use super::{PlacementError, diffusion, error};

/// Shared between all ring sizes and orders of preference.
const MAX_STEPS: usize = 120_000;
/// Likewise; a plan counts once for each of its ranks.
const MAX_PLANNED_RANKS: usize = 12_000;
/// A pipeline that does not fit is tried in every order, up to this many ranks.
const MAX_PERMUTED: usize = 4;
/// A longer one is tried with this many of its ranks as the first.
const MAX_ROTATIONS: usize = 8;
const MAX_UNTANGLING_PASSES: usize = 4;

/// A node is fast if no other is this many times faster.
const FAST_NODE: f64 = 2.0;
/// More nodes are more that can fail, so they have to be this much faster than fewer.
const MORE_NODES_MUST_GAIN: f64 = 1.25;
/// Nodes that hold the download win, unless others are this many times faster.
const DOWNLOAD_IS_WORTH: f64 = 2.0;
/// A smaller difference between two rings is noise.
const CLEARLY_BETTER: f64 = 1.05;

/// A set of the pool's members, one bit each.
type Set = u128;

pub(super) struct Search<'a> {
    pub model: &'a Model,
    pub pool: &'a Pool<'a>,
    pub sharding: Sharding,
    required: Set,
    /// Those that each member can have as a neighbour.
    linked: Vec<Set>,
    /// Seconds for a hop there and back; infinite between members that are not linked.
    hops: Vec<Vec<f64>>,
    /// The members by memory, by speed and by download, the required ones first.
    orders: Vec<Vec<usize>>,
}

/// The outcome for one size of ring.
struct Choice {
    plan: Plan,
    /// The speed of the fastest ring, which need not be the chosen one.
    fastest: f64,
}

impl<'a> Search<'a> {
    pub fn new(
        model: &'a Model,
        pool: &'a Pool<'a>,
        sharding: Sharding,
        required_nodes: &BTreeSet<NodeId>,
    ) -> Result<Self, PlacementError> {
        let mut required = 0;
        for node in required_nodes {
            required |= 1 << pool.index_of(node).ok_or_else(|| error::unusable(pool, node))?;
        }
        let all = || 0..pool.members.len();
        let linked_to =
            |a| all().filter(|&b| pool.are_linked(a, b, sharding)).map(|b| 1 << b).sum();
        let linked: Vec<Set> = all().map(linked_to).collect();
        let hop = |a: usize, b: usize| {
            let seconds = |source, sink| hop_seconds(pool, source, sink, model.activation_bytes());
            if linked[a] & 1 << b == 0 { f64::INFINITY } else { seconds(a, b) + seconds(b, a) }
        };
        let hops = all().map(|a| all().map(|b| hop(a, b)).collect()).collect();
        let keys: [fn(&Member<'_>) -> f64; 3] = [
            |member| member.budget as f64,
            |member| member.rates.bytes,
            |member| member.downloaded,
        ];
        let mut orders = Vec::new();
        for key in keys {
            let mut order: Vec<usize> = all().collect();
            order.sort_by(|&a, &b| key(&pool.members[b]).total_cmp(&key(&pool.members[a])));
            order.sort_by_key(|member| required & 1 << member == 0);
            if !orders.contains(&order) {
                orders.push(order);
            }
        }
        Ok(Self { model, pool, sharding, required, linked, hops, orders })
    }

    pub fn required_count(&self) -> usize {
        self.required.count_ones() as usize
    }

    /// The best plan on `fewest` nodes or more.
    pub fn best_from(&self, fewest: usize) -> Option<Plan> {
        self.model.tiers.iter().find_map(|&context| {
            let mut best: Option<Choice> = None;
            for size in fewest..=self.pool.members.len() {
                let Some(choice) = self.choose(size, context) else { continue };
                let to_beat = best.as_ref().map_or(0.0, |best| best.fastest * MORE_NODES_MUST_GAIN);
                if choice.fastest > to_beat {
                    let is_final = self.is_hard_to_beat(&choice);
                    best = Some(choice);
                    if is_final {
                        break;
                    }
                }
            }
            best.map(|choice| choice.plan)
        })
    }

    pub fn best_of_size(&self, size: usize) -> Option<Plan> {
        let mut tiers = self.model.tiers.iter();
        tiers.find_map(|&context| self.choose(size, context)).map(|choice| choice.plan)
    }

    /// Whether `size` nodes form a ring, whatever their memory.
    pub fn has_ring(&self, size: usize) -> bool {
        let mut found = false;
        self.walk(&self.orders[0], size, 0, &mut |_, _| {
            found = true;
            ControlFlow::Break(())
        });
        found
    }

    fn is_hard_to_beat(&self, choice: &Choice) -> bool {
        // Unless runs of drafts overlap, no pipeline is faster than its best node would be alone.
        // An image model's is, but it too takes no more nodes than it needs unless it is asked to.
        let alone = |member| Plan::speed_alone(self.model, self.pool, member);
        let ceiling = (0..self.pool.members.len()).map(alone).fold(0.0, f64::max);
        if choice.plan.ranks.len() == 1 {
            choice.fastest * FAST_NODE >= ceiling
        } else {
            self.sharding == Sharding::Pipeline && choice.fastest * MORE_NODES_MUST_GAIN >= ceiling
        }
    }

    fn choose(&self, size: usize, context: u32) -> Option<Choice> {
        if !self.model.can_split(self.sharding, size) {
            return None;
        }
        let least_bytes = self.model.need(&self.model.whole(), context);
        let mut tried = HashSet::new();
        let mut plans = Vec::new();
        for order in &self.orders {
            let mut ranks_left = self.portion(MAX_PLANNED_RANKS);
            self.walk(order, size, least_bytes, &mut |set, ring| {
                if tried.insert(set) {
                    plans.extend(self.plan(ring, context, &mut ranks_left));
                }
                if ranks_left > 0 || size == 1 {
                    ControlFlow::Continue(())
                } else {
                    ControlFlow::Break(())
                }
            });
        }
        let fastest = plans.iter().map(|plan| plan.speed).fold(0.0, f64::max);
        self.preferred(plans).map(|plan| Choice { plan, fastest })
    }

    /// One walk's part of a bound.
    fn portion(&self, bound: usize) -> usize {
        bound / (self.pool.members.len() * self.orders.len()).max(1)
    }

    fn plan(&self, ring: &[usize], context: u32, ranks_left: &mut usize) -> Option<Plan> {
        let mut ring = ring.to_vec();
        self.untangle(&mut ring);
        let Self { model, pool, sharding, .. } = *self;
        if model.image.is_none() {
            let attempt = |ranks: &[usize]| Plan::new(model, pool, sharding, ranks, context);
            return self.in_some_order(ring, ranks_left, attempt);
        }
        // Two halves are exact where a pipeline is not, and send far less.
        let ways = diffusion::can_halve(model, ring.len()).then_some(true).into_iter();
        ways.chain([false]).find_map(|halved| {
            let attempt = |ranks: &[usize]| diffusion::plan(model, pool, ranks, halved, context);
            self.in_some_order(ring.clone(), ranks_left, attempt)
        })
    }

    fn in_some_order(
        &self,
        mut ring: Vec<usize>,
        ranks_left: &mut usize,
        attempt: impl Fn(&[usize]) -> Option<Plan>,
    ) -> Option<Plan> {
        let count = ring.len();
        for _ in 0..count.min(MAX_ROTATIONS) {
            *ranks_left = ranks_left.saturating_sub(count);
            let plan = attempt(&ring);
            if plan.is_some() || self.sharding == Sharding::Tensor {
                return plan;
            }
            // Layers differ in size, and the ends hold more, so another order may fit.
            if count <= MAX_PERMUTED {
                let others = permutations(&ring).into_iter().skip(1);
                return others
                    .filter(|ranks| self.is_ring(ranks))
                    .find_map(|ranks| attempt(&ranks));
            }
            if *ranks_left == 0 {
                break;
            }
            ring.rotate_left(1);
        }
        None
    }

    fn is_ring(&self, ranks: &[usize]) -> bool {
        let next = ranks.iter().cycle().skip(1);
        ranks.iter().zip(next).all(|(&a, &b)| self.linked[a] & 1 << b != 0)
    }

    /// Reverses stretches of the ring while that puts it on faster links.
    fn untangle(&self, ring: &mut [usize]) {
        let count = ring.len();
        for _ in 0..MAX_UNTANGLING_PASSES {
            let mut changed = false;
            for first in 1..count {
                for last in first + 1..count {
                    let before = ring[first - 1];
                    let after = ring[(last + 1) % count];
                    let cost = |a: usize, b: usize| self.hops[before][a] + self.hops[b][after];
                    if cost(ring[last], ring[first]) * CLEARLY_BETTER
                        < cost(ring[first], ring[last])
                    {
                        ring[first..=last].reverse();
                        changed = true;
                    }
                }
            }
            if !changed {
                return;
            }
        }
    }

    /// Of the plans that are about as good as the best: most downloaded, then one with a leaf,
    /// which leaves well-connected nodes for models that need a ring, then most memory.
    fn preferred(&self, plans: Vec<Plan>) -> Option<Plan> {
        let mean = |plan: &Plan, of: fn(&Member<'_>) -> f64| {
            let members = plan.ranks.iter().map(|&member| &self.pool.members[member]);
            members.map(of).sum::<f64>() / plan.ranks.len() as f64
        };
        let downloaded = |plan: &Plan| mean(plan, |member| member.downloaded);
        let memory = |plan: &Plan| mean(plan, |member| member.budget as f64);
        let has_leaf = |plan: &Plan| plan.ranks.iter().any(|&i| self.pool.members[i].is_leaf);
        let score = |plan: &Plan| plan.speed * DOWNLOAD_IS_WORTH.powf(downloaded(plan));
        let best = plans.iter().map(score).fold(0.0, f64::max);
        plans.into_iter().filter(|plan| score(plan) * CLEARLY_BETTER >= best).min_by(|a, b| {
            (downloaded(b).total_cmp(&downloaded(a)))
                .then(has_leaf(b).cmp(&has_leaf(a)))
                .then(memory(b).total_cmp(&memory(a)))
        })
    }

    /// Calls `visit` with rings of `size` members whose budgets reach `least_bytes`, until it
    /// breaks.
    fn walk(&self, order: &[usize], size: usize, least_bytes: u64, visit: Visit<'_>) {
        let mut walk = Walk {
            search: self,
            order,
            size,
            least_bytes,
            visit,
            path: Vec::with_capacity(size),
            seen: HashSet::new(),
            steps_left: self.portion(MAX_STEPS),
        };
        // A ring is grown from its first member in this order, so later rings do without it.
        let mut allowed: Set = order.iter().map(|member| 1 << member).sum();
        for &start in order {
            allowed &= !(1 << start);
            walk.step(start, 0, allowed, 0);
        }
    }
}

/// Starts with the order given.
fn permutations(items: &[usize]) -> Vec<Vec<usize>> {
    let Some((&last, rest)) = items.split_last() else { return vec![Vec::new()] };
    let insertions = |order: Vec<usize>| {
        (0..=order.len()).rev().map(move |at| [&order[..at], &[last], &order[at..]].concat())
    };
    permutations(rest).into_iter().flat_map(insertions).collect()
}

type Visit<'a> = &'a mut dyn FnMut(Set, &[usize]) -> ControlFlow<()>;

struct Walk<'a, 'v> {
    search: &'a Search<'a>,
    order: &'a [usize],
    size: usize,
    least_bytes: u64,
    visit: Visit<'v>,
    path: Vec<usize>,
    /// Paths through the same members to the same last one have the same continuations.
    seen: HashSet<(Set, usize)>,
    steps_left: usize,
}

impl Walk<'_, '_> {
    fn step(&mut self, member: usize, used: Set, mut allowed: Set, bytes: u64) {
        let Search { pool, linked, required, .. } = self.search;
        if self.steps_left == 0 {
            return;
        }
        self.steps_left -= 1;
        let used = used | 1 << member;
        let bytes = bytes + pool.members[member].budget;
        allowed &= !used;
        if pool.meta == InstanceMeta::MlxJaccl {
            // JACCL needs a cable between every two ranks.
            allowed &= linked[member];
        }
        let to_add = self.size - self.path.len() - 1;
        let missing = required & !used;
        if missing & !allowed != 0
            || missing.count_ones() as usize > to_add
            || (allowed.count_ones() as usize) < to_add
            || bytes + self.most_bytes(allowed, to_add) < self.least_bytes
            || !self.seen.insert((used, member))
        {
            return;
        }
        self.path.push(member);
        if to_add > 0 {
            let next = allowed & linked[member];
            for &next in self.order.iter().filter(|&other| next & 1 << other != 0) {
                self.step(next, used, allowed, bytes);
            }
        } else if (self.size == 1 || linked[member] & 1 << self.path[0] != 0)
            && (self.visit)(used, &self.path).is_break()
        {
            self.steps_left = 0;
        }
        self.path.pop();
    }

    /// The pool is sorted by budget, so the lowest bits are the largest members.
    fn most_bytes(&self, mut set: Set, count: usize) -> u64 {
        let mut bytes = 0;
        for _ in 0..count {
            bytes += self.search.pool.members[set.trailing_zeros() as usize].budget;
            set &= set - 1;
        }
        bytes
    }
}
