//! Divides a model between given ranks, so that each has room for its share.

use exo_types::{Memory, Sharding};

use super::diffusion;
use super::drafters::Drafters;
use super::model::{Model, ROOMY_CONTEXT, Share};
use super::pool::{Member, Pool};
use super::speed::{Prediction, Rates};

/// A pipeline's first division fills a node that reads this many times faster than the others.
const CLEARLY_FASTER: f64 = 1.5;
/// Measurements within this factor of each other count as equal, so that noise moves no share.
const SAME_SPEED: f64 = 1.2;

#[derive(Clone, Debug)]
pub(super) struct Plan {
    /// The pool's members, by rank.
    pub ranks: Vec<usize>,
    pub shares: Vec<Share>,
    pub drafters: Drafters,
    /// Tokens a second, or pictures.
    pub speed: f64,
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
        let members = pool.select(ranks);
        let roomy = model.context_up_to(ROOMY_CONTEXT);
        let shares = if sharding == Sharding::Tensor && ranks.len() > 1 {
            let divide = |context| divide_heads(model, &members, context);
            divide(roomy).or_else(|| divide(context))
        } else {
            let divide = |drafters, context| divide_layers(model, &members, drafters, context);
            let mut choices = Drafters::wanted(model, &members, sharding).fallbacks().into_iter();
            let shares = choices.find_map(|drafters| divide(drafters, roomy));
            shares.or_else(|| divide(Drafters::default(), context))
        };
        Some(Self::with_shares(model, pool, ranks, shares?))
    }

    pub fn with_shares(
        model: &Model,
        pool: &Pool<'_>,
        ranks: &[usize],
        shares: Vec<Share>,
    ) -> Self {
        let stages = shares.iter().map(|share| Some(model.stage(share)?.0.clone()));
        if let Some(stages) = stages.collect() {
            return diffusion::with_stages(model, pool, ranks, stages);
        }
        let drafters = Drafters::loaded(model, &pool.select(ranks), &shares);
        let speed = tokens_per_second(model, pool, ranks, &shares, drafters);
        Self { ranks: ranks.to_vec(), shares, drafters, speed }
    }

    /// On one member, if memory were no limit.
    pub fn speed_alone(model: &Model, pool: &Pool<'_>, member: usize) -> f64 {
        if model.image.is_some() {
            return Self::with_shares(model, pool, &[member], vec![model.whole()]).speed;
        }
        let drafters = Drafters::wanted(model, &pool.select(&[member]), Sharding::Pipeline);
        tokens_per_second(model, pool, &[member], &[model.whole()], drafters)
    }

    pub fn sharding(&self) -> Sharding {
        self.shares[0].sharding()
    }

    /// The longest context for which every rank has room.
    pub fn context(&self, model: &Model, pool: &Pool<'_>) -> u32 {
        let longest = |(rank, &member): (usize, &usize)| {
            let budget = pool.members[member].budget;
            model.longest_context(|context| self.need(model, rank, context) <= budget)
        };
        self.ranks.iter().enumerate().map(longest).min().unwrap_or(0)
    }

    pub fn reservation(&self, model: &Model, rank: usize, context: u32) -> Memory {
        self.need(model, rank, context.min(ROOMY_CONTEXT)).into()
    }

    fn need(&self, model: &Model, rank: usize, context: u32) -> u64 {
        model.need(&self.shares[rank], context).saturating_add(self.drafters.bytes(rank, context))
    }
}

fn tokens_per_second(
    model: &Model,
    pool: &Pool<'_>,
    ranks: &[usize],
    shares: &[Share],
    drafters: Drafters,
) -> f64 {
    let rates: Vec<Rates> = ranks.iter().map(|&member| pool.members[member].rates).collect();
    let prediction = Prediction { model, pool, ranks, rates: &rates, shares, drafters };
    1.0 / prediction.seconds_per_token().max(1e-9)
}

/// The ranks in groups whose speeds are within `factor` of the group's first, fastest first.
fn speed_classes(speeds: &[f64], factor: f64) -> Vec<Vec<usize>> {
    let mut by_speed: Vec<usize> = (0..speeds.len()).collect();
    by_speed.sort_by(|&a, &b| speeds[b].total_cmp(&speeds[a]));
    let mut classes: Vec<Vec<usize>> = Vec::new();
    for rank in by_speed {
        match classes.last_mut() {
            Some(class) if speeds[class[0]] <= speeds[rank] * factor => class.push(rank),
            _ => classes.push(vec![rank]),
        }
    }
    classes
}

/// The members' rates, with those that differ only by noise made equal.
pub(super) fn levelled_rates(members: &[&Member<'_>]) -> Vec<Rates> {
    let levelled = |rate: fn(Rates) -> f64| {
        let mut speeds: Vec<f64> = members.iter().map(|member| rate(member.rates)).collect();
        for class in speed_classes(&speeds, SAME_SPEED) {
            for &rank in &class {
                speeds[rank] = speeds[class[0]];
            }
        }
        speeds
    };
    let both = levelled(|it| it.bytes).into_iter().zip(levelled(|it| it.multiply_adds));
    both.map(|(bytes, multiply_adds)| Rates { bytes, multiply_adds }).collect()
}

/// The bytes that each rank would take if layers could be cut anywhere: faster ranks fill up
/// first, and equally fast ones in proportion to their room.
fn ideal_bytes(members: &[&Member<'_>], total: f64, scratch: u64) -> Vec<f64> {
    let room = |rank: usize| members[rank].budget.saturating_sub(scratch) as f64;
    let mut ideal = vec![0.0; members.len()];
    let mut left = total;
    let speeds: Vec<f64> = members.iter().map(|member| member.rates.bytes).collect();
    for class in speed_classes(&speeds, CLEARLY_FASTER) {
        let class_room: f64 = class.iter().map(|&rank| room(rank)).sum();
        let taken = left.min(class_room);
        for rank in class {
            ideal[rank] = taken * room(rank) / class_room.max(1.0);
        }
        left -= taken;
    }
    ideal
}

/// Finds a division whenever these ranks, in this order, have one. It goes by memory, and is
/// where balancing starts.
fn divide_layers(
    model: &Model,
    members: &[&Member<'_>],
    drafters: Drafters,
    context: u32,
) -> Option<Vec<Share>> {
    let bounds = &model.bounds;
    let end = bounds.len() - 1;
    let share = |from: usize, to: usize| Share::Layers(bounds[from]..bounds[to]);
    let fits = |rank: usize, from, to| {
        let (member, share) = (members[rank], share(from, to));
        // A rank fetches only the files that hold its layers, unless it is the only one.
        let has_disk = member.disk_bytes.is_none()
            || members.len() > 1 && member.can_store(model.weights(&share));
        has_disk && drafters.fit(model, rank, &share, context, member.budget)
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
    let rates = levelled_rates(members);
    let mut units = vec![1_u32; members.len()];
    for _ in members.len()..of as usize {
        let finish = |&rank: &usize| f64::from(units[rank] + 1) / rates[rank].bytes;
        let open = (0..members.len()).filter(|&rank| u64::from(units[rank]) < room[rank]);
        let rank = open.min_by(|a, b| finish(a).total_cmp(&finish(b)))?;
        units[rank] += 1;
    }
    Some(units.into_iter().map(|units| Share::Tensor { units, of }).collect())
}
