//! Top-k routing: the choice of experts for each token.

use crate::Cpu;

/// Fewer logits than this take less time than handing them to another thread.
const LOGITS_PER_TASK: usize = 2 << 10;

/// What turns a router's logits into scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ScoringFunc {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

#[derive(Clone, Copy, Debug)]
pub struct Routing {
    pub experts: usize,
    /// How many experts a token goes to.
    pub top_k: usize,
    pub score: ScoringFunc,
    /// Experts form this many equal groups. A token stays within the `top_k_groups` whose best
    /// two scores have the highest sum.
    pub groups: usize,
    pub top_k_groups: usize,
    /// Whether the chosen scores are made to sum to one.
    pub normalize: bool,
    /// Multiplies the weights last.
    pub scale: f32,
}

impl Routing {
    /// Normalised, and without groups.
    pub fn new(experts: usize, top_k: usize, score: ScoringFunc) -> Self {
        Self { experts, top_k, score, groups: 1, top_k_groups: 1, normalize: true, scale: 1.0 }
    }

    fn scores(&self, logits: &[f32]) -> Vec<f32> {
        match self.score {
            ScoringFunc::Sigmoid => {
                logits.iter().map(|logit| (1.0 + (-logit).exp()).recip()).collect()
            }
            ScoringFunc::SqrtSoftplus => {
                let softplus = |logit: f32| logit.max(0.0) + (-logit.abs()).exp().ln_1p();
                logits.iter().map(|&logit| softplus(logit).sqrt()).collect()
            }
            ScoringFunc::Softmax => {
                let largest = logits.iter().copied().fold(f32::MIN, f32::max);
                let mut scores: Vec<_> =
                    logits.iter().map(|logit| (logit - largest).exp()).collect();
                let factor = scores.iter().sum::<f32>().recip();
                scores.iter_mut().for_each(|score| *score *= factor);
                scores
            }
        }
    }

    fn choose(&self, logits: &[f32], correction: Option<&[f32]>, choices: &mut [ExpertChoice]) {
        let scores = self.scores(logits);
        let corrected =
            |expert: usize| scores[expert] + correction.map_or(0.0, |terms| terms[expert]);
        let size = self.experts / self.groups;
        let members = |group: usize| group * size..(group + 1) * size;
        let selected = if self.top_k_groups < self.groups {
            let best_two =
                |group| best(members(group), 2, corrected).iter().map(|best| best.1).sum();
            let groups = best(0..self.groups, self.top_k_groups, best_two);
            best(groups.iter().flat_map(|group| members(group.0)), self.top_k, corrected)
        } else {
            best(0..self.experts, self.top_k, corrected)
        };
        choices.iter_mut().zip(selected).for_each(|(choice, (expert, _))| choice.expert = expert);
        self.weigh_by_scores(&scores, choices);
    }

    /// The choices of each row of `logits`, where its `experts` are given.
    pub fn weigh(&self, logits: &[f32], experts: impl Iterator<Item = usize>) -> Vec<ExpertChoice> {
        let mut choices: Vec<_> =
            experts.map(|expert| ExpertChoice { expert, weight: 0.0 }).collect();
        for (logits, choices) in logits.chunks(self.experts).zip(choices.chunks_mut(self.top_k)) {
            self.weigh_by_scores(&self.scores(logits), choices);
        }
        choices
    }

    fn weigh_by_scores(&self, scores: &[f32], choices: &mut [ExpertChoice]) {
        let total: f32 = choices.iter().map(|choice| scores[choice.expert]).sum();
        let factor = if self.normalize { self.scale / (total + 1e-20) } else { self.scale };
        choices.iter_mut().for_each(|choice| choice.weight = scores[choice.expert] * factor);
    }
}

/// The `count` candidates of the highest score, with it, best first. The earlier wins a tie.
fn best(
    candidates: impl Iterator<Item = usize>,
    count: usize,
    score: impl Fn(usize) -> f32,
) -> Vec<(usize, f32)> {
    let mut best: Vec<(usize, f32)> = Vec::with_capacity(count + 1);
    for candidate in candidates {
        let score = score(candidate);
        if best.len() < count || score > best[count - 1].1 {
            best.insert(best.partition_point(|other| other.1 >= score), (candidate, score));
            best.truncate(count);
        }
    }
    best
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ExpertChoice {
    pub expert: usize,
    pub weight: f32,
}

impl Cpu {
    /// `routing.top_k` choices for each row of `logits`. The `correction` is added to each
    /// expert's score for choosing, but is no part of its weight.
    pub fn route(
        &self,
        routing: &Routing,
        logits: &[f32],
        correction: Option<&[f32]>,
    ) -> Vec<ExpertChoice> {
        let Routing { experts, top_k, .. } = *routing;
        let mut choices = vec![ExpertChoice::default(); logits.len() / experts * top_k];
        let rows = LOGITS_PER_TASK.div_ceil(experts);
        self.pool.for_chunks(&mut choices, rows * top_k, |task, choices| {
            let logits = logits[task * rows * experts..].chunks_exact(experts);
            for (logits, choices) in logits.zip(choices.chunks_exact_mut(top_k)) {
                routing.choose(logits, correction, choices);
            }
        });
        choices
    }
}
