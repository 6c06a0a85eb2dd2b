//! How often each kind of draft token turns out right.

use std::collections::BTreeMap;

/// About how many of the latest verdicts count, in a reply and in all of an instance's.
const REPLY_MEMORY: f64 = 48.0;
const INSTANCE_MEMORY: f64 = 256.0;
/// A reply starts from the instance's rate, and that from a prior. Each is worth this many verdicts.
const PRIOR_WEIGHT: f64 = 6.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Draft {
    pub(super) token: u32,
    pub(super) kind: Kind,
}

/// A source of drafts, and a grade of what is known to make them likelier.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Kind {
    /// Graded by how long the match has held.
    Lookup(usize),
    /// The longest token of a text that the grammar forces.
    Forced,
    /// Graded by how many of the head's own drafts it rests on.
    Head(usize),
    /// Graded by the draft model's own probability for it.
    Model(usize),
    /// One that the draft model has yet to make.
    AnyModel,
}

impl Kind {
    pub(super) fn lookup(num_copied: usize) -> Self {
        Self::Lookup([1, 3, 8].iter().filter(|&&least| num_copied >= least).count())
    }

    pub(super) fn head(depth: usize) -> Self {
        Self::Head(depth.min(3))
    }

    pub(super) fn model(probability: f32) -> Self {
        Self::Model([0.25, 0.5, 0.8].iter().filter(|&&least| probability >= least).count())
    }

    fn prior(self) -> f64 {
        match self {
            Self::Lookup(grade) => [0.3, 0.5, 0.7, 0.85][grade],
            Self::Forced => 0.85,
            Self::Head(grade) => [0.75, 0.65, 0.55, 0.5][grade],
            Self::Model(grade) => [0.4, 0.55, 0.75, 0.9][grade],
            Self::AnyModel => 0.65,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Tally {
    right: f64,
    all: f64,
}

#[derive(Default)]
pub(super) struct Acceptance(BTreeMap<Kind, Tally>);

impl Acceptance {
    /// For a reply's own tallies. A draft is judged whether or not it was sent to be verified.
    pub(super) fn record(&mut self, instance: &mut Self, kind: Kind, is_right: bool) {
        self.add(kind, is_right, REPLY_MEMORY);
        instance.add(kind, is_right, INSTANCE_MEMORY);
        if matches!(kind, Kind::Model(_)) {
            self.record(instance, Kind::AnyModel, is_right);
        }
    }

    /// That a reply's next such draft is right, if all before it are.
    pub(super) fn chance(&self, instance: &Self, kind: Kind) -> f64 {
        self.rate(kind, instance.rate(kind, kind.prior()))
    }

    fn add(&mut self, kind: Kind, is_right: bool, memory: f64) {
        let tally = self.0.entry(kind).or_default();
        let kept = 1.0 - 1.0 / memory;
        tally.right = kept * tally.right + f64::from(is_right);
        tally.all = kept * tally.all + 1.0;
    }

    fn rate(&self, kind: Kind, prior: f64) -> f64 {
        let Tally { right, all } = self.0.get(&kind).copied().unwrap_or_default();
        (right + PRIOR_WEIGHT * prior) / (all + PRIOR_WEIGHT)
    }
}
