//! One rank's share of every plan: its caches, its layers and, on the last rank, the draws.

use std::collections::HashMap;

use exo_models::{Backend, Cache, CacheSpan, Model, Step, ffi};
use mlx_rs::{Array, ops, transforms};

use crate::plan::{CacheChange, Draw, Entry, Feed, Outcome, Plan, Sample, Slot};
use crate::sampling::DeviceDraw;
use crate::{Error, Result};

pub(crate) struct Stage {
    pub(crate) model: Model,
    /// Whether steps are left running while the host goes on. Our kernels use every core, so
    /// there would be nothing to gain with them.
    pub(crate) asynchronous: bool,
    caches: HashMap<Slot, Cache>,
    /// The tokens that the latest step draws on the device.
    pending_tokens: HashMap<Slot, Array>,
}

/// A step whose draws may still be computing.
pub(crate) struct Running {
    hidden: Option<Array>,
    draws: Vec<Drawing>,
}

enum Drawing {
    OnDevice(DeviceDraw),
    OnHost { logits: Array, draw: Draw, guessed: Vec<u32> },
}

impl Stage {
    pub(crate) fn new(model: Model, backend: &Backend) -> Self {
        let asynchronous = matches!(backend, Backend::Mlx { .. });
        Self { model, asynchronous, caches: HashMap::new(), pending_tokens: HashMap::new() }
    }

    /// Builds this rank's layers over the plan, from `hidden` or else from the plan's tokens.
    /// Gives `None` if the plan has no entries. The result must be evaluated, or given to
    /// [`Self::start_draws`], before the next call.
    pub(crate) fn forward(&mut self, plan: &Plan, hidden: Option<Array>) -> Result<Option<Array>> {
        self.forward_seeing(plan, hidden, &[])
    }

    /// As [`Self::forward`], for the rank that has the `features` of the plan's image rows.
    pub(crate) fn forward_seeing(
        &mut self,
        plan: &Plan,
        hidden: Option<Array>,
        features: &[Array],
    ) -> Result<Option<Array>> {
        plan.changes.iter().try_for_each(|change| self.apply(*change))?;
        if plan.entries.is_empty() {
            return Ok(None);
        }
        let tokens = self.tokens(&plan.entries)?;
        let mut caches: Vec<_> = plan
            .entries
            .iter()
            .map(|entry| self.caches.remove(&entry.slot).unwrap_or_default())
            .collect();
        let mut step = Step::new(tokens);
        for (cache, entry) in caches.iter_mut().zip(&plan.entries) {
            cache.truncate(entry.position)?;
            if cache.tokens() != entry.position {
                return Err(out_of_step(entry.slot));
            }
            step.push_with_images(cache, entry.feed.rows(), entry.images.clone());
        }
        let embed = || self.model.insert_images(self.model.embed(&step)?, &step, features);
        let hidden = hidden.map_or_else(embed, Ok)?;
        let hidden = self.model.forward(&hidden, &mut step)?;
        self.caches.extend(plan.entries.iter().map(|entry| entry.slot).zip(caches));
        Ok(Some(hidden))
    }

    fn apply(&mut self, change: CacheChange) -> Result<()> {
        match change {
            CacheChange::Free(slot) => drop(self.caches.remove(&slot)),
            CacheChange::Fork { from, to, tokens } => {
                let mut cache = self.caches.get(&from).ok_or_else(|| out_of_step(from))?.fork();
                cache.truncate(tokens)?;
                self.caches.insert(to, cache);
            }
        }
        Ok(())
    }

    fn tokens(&self, entries: &[Entry]) -> Result<Array> {
        let array = |tokens: &[u32]| Array::from_slice(tokens, &[ffi::dim(tokens.len())]);
        if entries.iter().all(|entry| entry.feed != Feed::Pending) {
            return Ok(array(
                &entries.iter().flat_map(|entry| entry.feed.tokens()).copied().collect::<Vec<_>>(),
            ));
        }
        let part = |entry: &Entry| match &entry.feed {
            Feed::Tokens(tokens) => Ok(array(tokens)),
            Feed::Pending => {
                self.pending_tokens.get(&entry.slot).cloned().ok_or_else(|| out_of_step(entry.slot))
            }
        };
        Ok(ops::concatenate(&entries.iter().map(part).collect::<Result<Vec<_>>>()?, 0)?)
    }

    /// Sets the step going. Logits are computed only for the rows that are drawn from.
    pub(crate) fn start_draws(&mut self, plan: Plan, hidden: Option<Array>) -> Result<Running> {
        let (mut rows, mut end) = (Vec::new(), 0);
        for entry in &plan.entries {
            end += entry.feed.rows() as u32;
            rows.extend(entry.draw.iter().flat_map(|draw| end - 1 - draw.guesses as u32..end));
        }
        let mut draws = Vec::new();
        if let Some(hidden) = hidden.as_ref().filter(|_| !rows.is_empty()) {
            let all_logits = self.model.logits(hidden, &rows)?;
            self.pending_tokens.clear();
            let mut row = 0;
            for Entry { slot, feed, draw, .. } in plan.entries {
                let Some(draw) = draw else { continue };
                let logits = ffi::narrow(&all_logits, 0, row..row + draw.guesses + 1)?;
                row += draw.guesses + 1;
                draws.push(
                    if self.asynchronous && draw.guesses == 0 && draw.sampler.runs_on_device() {
                        let drawn = draw.sampler.draw_on_device(&logits, draw.index)?;
                        self.pending_tokens.insert(slot, drawn.token.clone());
                        Drawing::OnDevice(drawn)
                    } else {
                        let guessed = feed.tokens()[feed.tokens().len() - draw.guesses..].to_vec();
                        Drawing::OnHost {
                            logits: logits.as_dtype(mlx_rs::Dtype::Float32)?,
                            draw,
                            guessed,
                        }
                    },
                );
            }
        }
        let running = Running { hidden: hidden.filter(|_| draws.is_empty()), draws };
        if self.asynchronous {
            transforms::async_eval(running.arrays())?;
        } else {
            ffi::evaluate(running.arrays())?;
        }
        Ok(running)
    }

    /// Appends this rank's part of a cache to `bytes`.
    pub(crate) fn export(
        &mut self,
        slot: Slot,
        span: &CacheSpan,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        let cache = self.caches.get_mut(&slot).filter(|cache| cache.tokens() >= span.tokens.end);
        Ok(self.model.export_cache(cache.ok_or_else(|| out_of_step(slot))?, span, bytes)?)
    }

    /// False if the bytes are not what this model needs, which is no fault of this instance.
    pub(crate) fn import(&mut self, slot: Slot, span: &CacheSpan, bytes: &[u8]) -> Result<bool> {
        let cache = self.caches.entry(slot).or_default();
        if cache.tokens() != span.tokens.start {
            return Err(out_of_step(slot));
        }
        match self.model.import_cache(cache, span, bytes) {
            Err(error @ exo_models::Error::Transfer(_)) => {
                eprintln!("exo runner: {error}");
                Ok(false)
            }
            result => Ok(result.map(|()| true)?),
        }
    }

    /// The logits after each of `tokens`, row by row, from a cache of their own.
    pub(crate) fn logits(&self, tokens: &[u32], chunk: usize) -> Result<Vec<f32>> {
        let (mut cache, mut logits) = (Cache::default(), Vec::new());
        for tokens in tokens.chunks(chunk) {
            let mut step = Step::new(Array::from_slice(tokens, &[ffi::dim(tokens.len())]));
            step.push(&mut cache, tokens.len());
            let hidden = self.model.embed(&step)?;
            let hidden = self.model.forward(&hidden, &mut step)?;
            let rows: Vec<_> = (0..tokens.len() as u32).collect();
            logits.extend(ffi::to_floats(&self.model.logits(&hidden, &rows)?)?);
        }
        Ok(logits)
    }
}

fn out_of_step(slot: Slot) -> Error {
    Error::Ring(format!("this rank's cache {slot} is not what the plan expects"))
}

impl Running {
    fn arrays(&self) -> impl Iterator<Item = &Array> {
        self.hidden.iter().chain(self.draws.iter().flat_map(|drawing| match drawing {
            Drawing::OnDevice(draw) => draw.arrays().to_vec(),
            Drawing::OnHost { logits, .. } => vec![logits],
        }))
    }

    /// Waits for the step. It adds nothing to the graph, which would queue behind the next one.
    pub(crate) fn finish(self) -> Result<Outcome> {
        ffi::evaluate(self.arrays())?;
        let samples = self.draws.into_iter().map(|drawing| match drawing {
            Drawing::OnDevice(draw) => draw
                .read()
                .map(|token| Sample { token, logprobs: Vec::new() })
                .into_iter()
                .collect(),
            Drawing::OnHost { logits, draw, guessed } => {
                draw_while_right(logits.as_slice(), draw, &guessed)
            }
        });
        Ok(samples.collect())
    }
}

/// Each row is drawn from exactly as it would be alone, so guessing cannot change a reply.
fn draw_while_right(logits: &[f32], mut draw: Draw, guessed: &[u32]) -> Vec<Sample> {
    let mut samples = Vec::new();
    for (offset, row) in logits.chunks_exact(logits.len() / (guessed.len() + 1)).enumerate() {
        let Some(sample) = draw.sampler.draw(&mut row.to_vec(), &draw.history, draw.index + offset)
        else {
            break;
        };
        let token = sample.token;
        samples.push(sample);
        if guessed.get(offset) != Some(&token) {
            break;
        }
        draw.history.push(token);
    }
    samples
}
