//! Divides a model between given ranks, and predicts the speed of the result.

use exo_types::{InstanceMeta, Sharding};

use super::links::Speed;
use super::model::{Model, ROOMY_CONTEXT, Share};
use super::pool::{Member, Pool};

/// Nodes within this factor of each other count as equally fast: measurements are noisy, and an
/// even split leaves more room for context and overlaps better when requests share the ranks.
const SAME_SPEED: f64 = 1.5;
/// One after attention and one after the feed-forward block.
const SUMS_PER_LAYER: f64 = 2.0;

#[derive(Clone, Debug)]
pub(super) struct Plan {
    /// The pool's members, by rank.
    pub ranks: Vec<usize>,
    pub shares: Vec<Share>,
    pub tokens_per_second: f64,
}

impl Plan {
    /// Unset if these ranks cannot hold the model with room for `context` tokens.
    pub fn new(
        model: &Model,
        pool: &Pool<'_>,
        sharding: Sharding,
        ranks: &[usize],
        context: u32,
    ) -> Option<Self> {
        let members: Vec<_> = ranks.iter().map(|&index| &pool.members[index]).collect();
        let divide = |context| match sharding {
            Sharding::Tensor if ranks.len() > 1 => divide_heads(model, &members, context),
            _ => divide_layers(model, &members, context),
        };
        let shares = divide(model.context_up_to(ROOMY_CONTEXT)).or_else(|| divide(context))?;
        let mut plan = Self { ranks: ranks.to_vec(), shares, tokens_per_second: 0.0 };
        plan.tokens_per_second = 1.0 / plan.seconds_per_token(model, pool).max(1e-9);
        Some(plan)
    }

    pub fn sharding(&self) -> Sharding {
        match self.shares[0] {
            Share::Layers(_) => Sharding::Pipeline,
            Share::Tensor { .. } => Sharding::Tensor,
        }
    }

    /// The longest context for which every rank has room.
    pub fn context(&self, model: &Model, pool: &Pool<'_>) -> u32 {
        let within = |(&member, share): (&usize, &Share)| {
            model.context_within(share, pool.members[member].budget)
        };
        self.ranks.iter().zip(&self.shares).map(within).min().unwrap_or(0)
    }

    /// Decoding is bound by reading the weights. A pipeline's ranks read one after another;
    /// tensor ranks read together, and then wait for each other twice a layer.
    fn seconds_per_token(&self, model: &Model, pool: &Pool<'_>) -> f64 {
        let count = self.ranks.len();
        let reads = self.ranks.iter().zip(&self.shares);
        let reads =
            reads.map(|(&i, share)| model.active_bytes(share) as f64 / pool.members[i].speed);
        let hops = |bytes: f64| {
            let hops = (0..count).filter(move |_| count > 1);
            let hops = hops.map(move |rank| (self.ranks[rank], self.ranks[(rank + 1) % count]));
            hops.map(move |(source, sink)| hop_seconds(pool, source, sink, bytes))
        };
        let bytes = model.activation_bytes();
        if self.sharding() == Sharding::Pipeline {
            return reads.sum::<f64>() + hops(bytes).sum::<f64>();
        }
        let sum = match pool.meta {
            InstanceMeta::MlxJaccl => Speed::RDMA.seconds(bytes * (count - 1) as f64),
            // A ring passes pieces round twice, at the pace of its slowest link.
            InstanceMeta::MlxRing => {
                2.0 * (count - 1) as f64 * hops(bytes / count as f64).fold(0.0, f64::max)
            }
        };
        reads.fold(0.0, f64::max) + SUMS_PER_LAYER * model.card.n_layers as f64 * sum
    }
}

pub(super) fn hop_seconds(pool: &Pool<'_>, source: usize, sink: usize, bytes: f64) -> f64 {
    let speed = match pool.meta {
        InstanceMeta::MlxJaccl => Some(Speed::RDMA),
        InstanceMeta::MlxRing => pool.route(source, sink).map(|route| route.speed),
    };
    speed.map_or(f64::INFINITY, |speed| speed.seconds(bytes))
}

/// The ranks in groups of about equal speed, fastest first.
fn speed_classes(members: &[&Member<'_>]) -> Vec<Vec<usize>> {
    let mut by_speed: Vec<usize> = (0..members.len()).collect();
    by_speed.sort_by(|&a, &b| members[b].speed.total_cmp(&members[a].speed));
    let mut classes: Vec<Vec<usize>> = Vec::new();
    for rank in by_speed {
        match classes.last_mut() {
            Some(class) if members[class[0]].speed <= members[rank].speed * SAME_SPEED => {
                class.push(rank);
            }
            _ => classes.push(vec![rank]),
        }
    }
    classes
}

/// The bytes that each rank would take if layers could be cut anywhere: faster ranks fill up
/// first, and equally fast ones in proportion to their room.
fn ideal_bytes(members: &[&Member<'_>], total: f64, scratch: u64) -> Vec<f64> {
    let room = |rank: usize| members[rank].budget.saturating_sub(scratch) as f64;
    let mut ideal = vec![0.0; members.len()];
    let mut left = total;
    for class in speed_classes(members) {
        let class_room: f64 = class.iter().map(|&rank| room(rank)).sum();
        let taken = left.min(class_room);
        for rank in class {
            ideal[rank] = taken * room(rank) / class_room.max(1.0);
        }
        left -= taken;
    }
    ideal
}

/// Finds a division whenever these ranks, in this order, have one.
fn divide_layers(model: &Model, members: &[&Member<'_>], context: u32) -> Option<Vec<Share>> {
    let bounds = &model.bounds;
    let end = bounds.len() - 1;
    let share = |from: usize, to: usize| Share::Layers(bounds[from]..bounds[to]);
    let fits = |rank: usize, from, to| {
        let (Member { budget, disk_bytes, .. }, share) = (members[rank], share(from, to));
        // A rank fetches only the files that hold its layers, unless it is the only one.
        let has_disk =
            disk_bytes.is_none_or(|bytes| members.len() > 1 && model.weights(&share) <= bytes);
        has_disk && model.need(&share, context) <= *budget
    };

    // `viable[rank]` lists, descending, the bounds from which this and the later ranks can hold
    // the rest. Each earlier rank needs a part of its own, so a rank starts no lower than that.
    let mut viable = vec![Vec::new(); members.len()];
    viable.push(vec![end]);
    for rank in (0..members.len()).rev() {
        let mut later = viable[rank + 1].iter().copied().peekable();
        let mut nearest = later.next()?;
        let starts = (rank..nearest).rev().filter(|&from| {
            while let Some(closer) = later.next_if(|&to| to > from) {
                nearest = closer;
            }
            (rank > 0 || from == 0) && fits(rank, from, nearest)
        });
        viable[rank] = starts.collect();
    }
    viable[0].first()?;

    let scratch = model.scratch(context);
    let held = |from, to| (model.need(&share(from, to), context) - scratch) as f64;
    let tied = if members.len() > 1 { model.profile.tied_bytes as f64 } else { 0.0 };
    let ideal = ideal_bytes(members, held(0, end) + tied, scratch);
    let mut from = 0;
    let mut target = 0.0;
    let mut shares = Vec::with_capacity(members.len());
    for rank in 0..members.len() {
        target += ideal[rank];
        let miss = |to: &usize| (held(0, *to) - target).abs();
        let ends = viable[rank + 1].iter().rev().copied().skip_while(|&to| to <= from);
        let ends = ends.take_while(|&to| fits(rank, from, to));
        let to = ends.min_by(|a, b| miss(a).total_cmp(&miss(b)))?;
        shares.push(share(from, to));
        from = to;
    }
    Some(shares)
}

/// Hands out the heads one by one, each to the rank with room that would finish first.
fn divide_heads(model: &Model, members: &[&Member<'_>], context: u32) -> Option<Vec<Share>> {
    // Every tensor rank needs every file.
    if members.iter().any(|member| member.disk_bytes.is_some()) {
        return None;
    }
    let of = model.tensor_units(members.len())?;
    let need = |units| model.need(&Share::Tensor { units, of }, context);
    let fixed = need(0);
    let per_unit = (need(1) - fixed).max(1);
    let room = |member: &&Member<'_>| member.budget.saturating_sub(fixed) / per_unit;
    let room: Vec<u64> = members.iter().map(room).collect();
    if room.contains(&0) {
        return None;
    }
    let mut speeds = vec![0.0; members.len()];
    for class in speed_classes(members) {
        for &rank in &class {
            speeds[rank] = members[class[0]].speed;
        }
    }
    let mut units = vec![1_u32; members.len()];
    for _ in members.len()..of as usize {
        let finish = |&rank: &usize| f64::from(units[rank] + 1) / speeds[rank];
        let open = (0..members.len()).filter(|&rank| u64::from(units[rank]) < room[rank]);
        let rank = open.min_by(|a, b| finish(a).total_cmp(&finish(b)))?;
        units[rank] += 1;
    }
    Some(units.into_iter().map(|units| Share::Tensor { units, of }).collect())
}
