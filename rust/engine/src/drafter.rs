//! A small model on rank 0 that guesses the next tokens of a large one.
//!
//! It runs every plan that the ranks run, so its caches fork and shrink just as theirs do. A bad
//! guess costs time only: the large model draws every token itself.

use std::path::Path;

use exo_models::{Backend, Model, ModelInfo, Shard};
use exo_vision::Layout;

use crate::memory::Capacity;
use crate::plan::{Draw, Entry, Feed, Outcome, Plan, Slot};
use crate::stage::Stage;
use crate::{Error, Result};

pub(crate) struct Drafter(Stage);

impl Drafter {
    /// Takes its memory out of `capacity`.
    pub(crate) fn load(
        folder: &Path,
        backend: &Backend,
        target: &ModelInfo,
        capacity: &mut Capacity,
    ) -> Result<Self> {
        let model = Model::load(folder, backend, Shard::default(), |_, _| ())?;
        let ModelInfo { vocab_size, weight_bytes, cache, .. } = model.info();
        let fault = if *vocab_size != target.vocab_size {
            format!("it has {vocab_size} tokens, not {}", target.vocab_size)
        } else if cache.rewind.into_iter().chain(target.cache.rewind).any(|tokens| tokens == 0) {
            "a recurrent layer cannot take a wrong guess back".into()
        } else if *weight_bytes > capacity.bytes / 2 {
            "there is too little memory for it".into()
        } else {
            capacity.bytes -= weight_bytes;
            capacity.costs.add(cache);
            return Ok(Self(Stage::new(model, backend)));
        };
        Err(Error::Draft(format!("{} cannot draft for this model: {fault}", folder.display())))
    }

    /// Replaces the blanks that the scheduler left in `plan` with guesses.
    pub(crate) fn fill(&mut self, plan: &mut Plan) -> Result<()> {
        let mut changes = plan.changes.clone();
        // Round 0 feeds what is known. Each later round feeds one guess, and draws the next.
        for round in 0.. {
            let mut asking = Vec::new();
            let mut entries = Vec::new();
            for (index, entry) in plan.entries.iter().enumerate() {
                entries.extend(
                    part(entry, round)
                        .inspect(|part| asking.extend(part.draw.as_ref().map(|_| index))),
                );
            }
            if entries.is_empty() && changes.is_empty() {
                break;
            }
            let outcome =
                self.run(Plan { changes: std::mem::take(&mut changes), entries, traced: false })?;
            for (index, samples) in asking.into_iter().zip(outcome) {
                if let (Feed::Tokens(tokens), [guess]) =
                    (&mut plan.entries[index].feed, &samples[..])
                {
                    tokens[round + 1] = guess.token;
                }
            }
        }
        Ok(())
    }

    /// Reads tokens that the large model got from a linked instance.
    pub(crate) fn catch_up(&mut self, slot: Slot, position: usize, tokens: Vec<u32>) -> Result<()> {
        let entries = vec![Entry {
            slot,
            position,
            feed: Feed::Tokens(tokens),
            images: Layout::default(),
            draw: None,
        }];
        self.run(Plan { entries, ..Plan::default() }).map(drop)
    }

    fn run(&mut self, plan: Plan) -> Result<Outcome> {
        let hidden = self.0.forward(&plan, None)?;
        self.0.start_draws(plan, hidden)?.finish()
    }
}

/// What the draft model does of `entry` in one round, if anything. It is shown no images.
fn part(entry: &Entry, round: usize) -> Option<Entry> {
    let Some(draw) = entry.draw.as_ref().filter(|draw| draw.drafted) else {
        return (round == 0).then(|| Entry {
            draw: None,
            images: Layout::default(),
            ..entry.clone()
        });
    };
    let tokens = entry.feed.tokens().get(..=round)?;
    // With the same random draw, two similar distributions tend to give the same token.
    let next = (round < draw.guesses).then(|| {
        let mut next = Draw { guesses: 0, index: draw.index + round, ..draw.clone() };
        next.sampler.top_logprobs = None;
        next.history.extend(&tokens[1..]);
        next
    });
    Some(Entry {
        slot: entry.slot,
        position: entry.position + round,
        feed: Feed::Tokens(vec![tokens[round]]),
        images: Layout::default(),
        draw: next,
    })
}
