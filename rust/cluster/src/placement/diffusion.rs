//! Divides an image model's blocks between ranks, and predicts the time of a picture.
//!
//! A step is arithmetic on thousands of tokens, so reading the weights takes no time to speak of.
//! A joint block has twice the weights of a single one, but each token goes through half of them:
//! all blocks cost alike.

use std::cmp::Reverse;
use std::ops::Range;

use exo_types::{Backend, ImageProfile, Memory, Shard, ShardKind};

use super::drafters::Drafters;
use super::model::{Model, ROOM_TO_PATCH, Share};
use super::plan::{Plan, levelled_rates};
use super::pool::{Member, Pool};
use super::speed::hop_seconds;

/// One that has arrived, and one that is being sent.
const STATES_IN_FLIGHT: u64 = 2;
/// Attention's four matrices, and an MLP that is four times as wide as the states.
const SQUARE_MATRICES_PER_BLOCK: f64 = 12.0;
/// For a card without a profile: 1024x1024 pixels, and a prompt.
const USUAL_TOKENS: u32 = 4096 + 512;

/// What one rank of an image model holds.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Stage {
    pub blocks: Range<usize>,
    /// Rank 0 has the text encoders and the VAE.
    pub leads: bool,
    /// Whether each of CFG's two prompts has a pipeline of its own.
    pub is_of_half: bool,
    /// Our kernels' activations have 32 bits, where a profile counts 16.
    pub is_on_cpu: bool,
}

impl Stage {
    pub fn whole(model: &Model) -> Self {
        Self { blocks: 0..model.card.n_layers, leads: true, is_of_half: false, is_on_cpu: false }
    }

    /// Unset for a kind that the model does not have, or a place that is not the rank's.
    pub fn of_shard(model: &Model, shard: &Shard) -> Option<Self> {
        let (blocks, size) = (shard.layers(), shard.world_size);
        let is_of_half = shard.kind != ShardKind::Pipeline;
        let is_legal = !blocks.is_empty()
            && blocks.end <= model.card.n_layers
            && (!is_of_half
                || can_halve(model, size) && shard.kind == cfg_kind(shard.device_rank, size));
        is_legal.then_some(Self {
            blocks,
            leads: shard.device_rank == 0,
            is_of_half,
            is_on_cpu: false,
        })
    }

    pub fn on(self, member: &Member<'_>) -> Self {
        Self { is_on_cpu: member.backend == Backend::MlxCpu, ..self }
    }

    pub fn kind(&self, rank: usize, world_size: usize) -> ShardKind {
        if self.is_of_half { cfg_kind(rank, world_size) } else { ShardKind::Pipeline }
    }

    /// How many prompts go through it in a step.
    fn prompts(&self, model: &Model) -> u64 {
        1 + u64::from(model.card.uses_cfg && !self.is_of_half)
    }

    fn scaled(&self, bytes: u64) -> u64 {
        if self.is_on_cpu { 2 * bytes } else { bytes }
    }

    pub fn ends_bytes(&self, image: &ImageProfile) -> u64 {
        if self.leads { image.text_encoder_bytes + image.vae_bytes } else { 0 }
    }

    /// A pipeline of one stage patches nothing, and so keeps no keys.
    pub fn kept_kv_bytes(&self, model: &Model, image: &ImageProfile) -> u64 {
        let count = self.blocks.len();
        let kept = if count < model.card.n_layers { count as u64 * self.prompts(model) } else { 0 };
        self.scaled(kept * image.kept_kv_bytes)
    }

    pub fn scratch_bytes(&self, image: &ImageProfile) -> u64 {
        let for_blocks = image.block_scratch_bytes + STATES_IN_FLIGHT * image.state_bytes;
        self.scaled(for_blocks.max(if self.leads { image.ends_scratch_bytes } else { 0 }))
    }
}

pub(super) fn can_halve(model: &Model, ranks: usize) -> bool {
    model.card.uses_cfg && ranks > 0 && ranks.is_multiple_of(2)
}

pub(super) fn cfg_kind(rank: usize, world_size: usize) -> ShardKind {
    let half = world_size / 2;
    ShardKind::Cfg {
        cfg_rank: rank / half,
        cfg_world_size: 2,
        pipeline_rank: rank % half,
        pipeline_world_size: half,
    }
}

/// Unset if these ranks, in this order, cannot hold the model so.
pub(super) fn plan(
    model: &Model,
    pool: &Pool<'_>,
    ranks: &[usize],
    halved: bool,
    context: u32,
) -> Option<Plan> {
    let members = pool.select(ranks);
    let stages_each = if halved { ranks.len() / 2 } else { ranks.len() };
    let mut stages = Vec::new();
    for (half, members) in members.chunks(stages_each).enumerate() {
        let first = Stage { leads: half == 0, is_of_half: halved, ..Stage::whole(model) };
        stages.extend(divide(model, members, &first, context)?);
    }
    Some(with_stages(model, pool, ranks, stages))
}

pub(super) fn with_stages(
    model: &Model,
    pool: &Pool<'_>,
    ranks: &[usize],
    stages: Vec<Stage>,
) -> Plan {
    let members = pool.select(ranks);
    let stages: Vec<_> = stages.into_iter().zip(&members).map(|(it, node)| it.on(node)).collect();
    let speed = 1.0 / seconds_per_image(model, pool, ranks, &stages).max(1e-9);
    let shares = stages.into_iter().map(Share::Blocks).collect();
    Plan { ranks: ranks.to_vec(), shares, drafters: Drafters::default(), speed }
}

/// One pipeline, whose slowest stage is as fast as memory allows. Blocks are allowed to the ranks
/// one by one, each to the rank that would finish first, until all have a place.
fn divide(
    model: &Model,
    members: &[&Member<'_>],
    first: &Stage,
    context: u32,
) -> Option<Vec<Stage>> {
    let (count, total) = (members.len(), model.card.n_layers);
    let rates = levelled_rates(members);
    let mut turns: Vec<(usize, usize)> =
        (0..count).flat_map(|rank| (2..=total).map(move |held| (rank, held))).collect();
    let finish = |&(rank, held): &(usize, usize)| held as f64 / rates[rank].multiply_adds;
    // The first rank has other work too.
    turns.sort_by(|a, b| finish(a).total_cmp(&finish(b)).then(Reverse(a.0).cmp(&Reverse(b.0))));

    let within = |turns: &[(usize, usize)]| {
        let mut allowed = vec![1; count];
        turns.iter().for_each(|&(rank, held)| allowed[rank] = held);
        fill(model, members, first, &allowed, context)
    };
    let mut best = within(&turns)?;
    let (mut too_few, mut enough) = (0, turns.len());
    while too_few < enough {
        let middle = (too_few + enough) / 2;
        match within(&turns[..middle]) {
            Some(stages) => (best, enough) = (stages, middle),
            None => too_few = middle + 1,
        }
    }
    Some(best)
}

/// Each rank takes as many blocks as it is allowed and has room for, and leaves one for each later
/// rank.
fn fill(
    model: &Model,
    members: &[&Member<'_>],
    first: &Stage,
    allowed: &[usize],
    context: u32,
) -> Option<Vec<Stage>> {
    let total = model.card.n_layers;
    let mut stages = Vec::new();
    let mut start = 0;
    for (rank, member) in members.iter().enumerate() {
        let leads = first.leads && rank == 0;
        let stage = |end| Stage { blocks: start..end, leads, ..first.clone() }.on(member);
        let fits = |stage: &Stage| {
            let share = Share::Blocks(stage.clone());
            // The only rank fetches every file.
            let is_alone = members.len() == 1 && !stage.is_of_half;
            let has_disk =
                member.disk_bytes.is_none() || !is_alone && member.can_store(model.weights(&share));
            has_disk && model.need(&share, context) <= member.budget
        };
        let later = members.len() - rank - 1;
        let most = (start + allowed[rank]).min(total.checked_sub(later)?);
        let least = if later == 0 { total } else { start + 1 };
        let stage = (least..=most).rev().map(stage).find(fits)?;
        start = stage.blocks.end;
        stages.push(stage);
    }
    Some(stages)
}

/// Of the steps alone, at the default size and quality. A synchronous step goes through the stages
/// in turn, and a patched one at the pace of the slowest stage or link.
fn seconds_per_image(model: &Model, pool: &Pool<'_>, ranks: &[usize], stages: &[Stage]) -> f64 {
    let image = model.image.unwrap_or_default();
    let tokens = f64::from(if image.tokens == 0 { USUAL_TOKENS } else { image.tokens });
    let width = f64::from(model.card.hidden_size);
    let multiply_adds = tokens * width * (SQUARE_MATRICES_PER_BLOCK * width + 2.0 * tokens);
    let steps = image.steps.max(1);
    let patches = pool.select(ranks).iter().zip(stages).all(|(member, stage)| {
        model.need(&Share::Blocks(stage.clone()), ROOM_TO_PATCH) <= member.budget
    });
    let sync_steps = if patches { image.sync_steps.min(steps) } else { steps };

    let pipeline_seconds = |(ranks, stages): (&[usize], &[Stage])| {
        let computing = ranks.iter().zip(stages).map(|(&member, stage)| {
            stage.blocks.len() as f64 * multiply_adds / pool.members[member].rates.multiply_adds
        });
        // The prediction that returns is a fiftieth of the states.
        let sending = ranks.windows(2).zip(stages).map(|(pair, stage)| {
            hop_seconds(pool, pair[0], pair[1], stage.scaled(image.state_bytes) as f64)
        });
        let parts: Vec<f64> = computing.chain(sending).collect();
        let slowest = parts.iter().copied().fold(0.0, f64::max);
        let synchronous = f64::from(sync_steps) * parts.iter().sum::<f64>();
        stages[0].prompts(model) as f64 * (synchronous + f64::from(steps - sync_steps) * slowest)
    };
    let stages_each = if stages[0].is_of_half { ranks.len() / 2 } else { ranks.len() };
    let pipelines = ranks.chunks(stages_each).zip(stages.chunks(stages_each));
    pipelines.map(pipeline_seconds).fold(0.0, f64::max)
}

/// The least that a stage needs, in words.
pub(super) fn sums(model: &Model, image: &ImageProfile, stage: &Stage) -> String {
    let share = Share::Blocks(stage.clone());
    let ends = stage.ends_bytes(image);
    let terms = [
        (ends, "text encoders and VAE, on one node"),
        (model.loaded_weights(&share) - ends, "transformer"),
        (stage.scratch_bytes(image), "scratch"),
    ];
    let terms = terms.into_iter().filter(|(bytes, _)| *bytes > 0);
    let terms: Vec<_> =
        terms.map(|(bytes, what)| format!("{} {what}", Memory::from(bytes))).collect();
    format!("{} ({})", Memory::from(model.need(&share, 0)), terms.join(" + "))
}
