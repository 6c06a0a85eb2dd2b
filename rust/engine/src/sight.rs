//! Rank 0's vision tower, and the features that it has made.
//!
//! A view is encoded in slices between the steps, so that other replies go on and the watchdog
//! sees progress. Its features are lent to the sequence until they have been fed.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use exo_models::{Encoding, Tower, ffi};
use exo_vision::{Digest, Mark, Picture, Pixels};
use mlx_rs::Array;

use crate::memory::Capacity;
use crate::plan::{Plan, Slot};
use crate::{Error, Result};

/// Features are kept in this share of the cache memory, up to so many bytes.
const KEPT_SHARE: u64 = 8;
const MOST_KEPT_BYTES: u64 = 256 << 20;

/// A file, and one of its views.
type Key = (Digest, usize);

pub(crate) struct Sight {
    tower: Tower,
    /// Those of the latest picture, so that its tiles share one decoding.
    views: Option<(Digest, Vec<Pixels>)>,
    encoding: Option<(Key, Encoding, Instant)>,
    /// Most recently used first.
    kept: VecDeque<(Key, Array)>,
    room: u64,
    /// Whether the time for each view goes to the log, which only a runner has.
    logs: bool,
    /// By sequence and the start of the span.
    lent: HashMap<(Slot, usize), Array>,
}

impl Sight {
    /// Takes its memory out of `capacity`.
    pub(crate) fn new(tower: Tower, capacity: &mut Capacity, logs: bool) -> Self {
        let room = MOST_KEPT_BYTES.min(capacity.bytes / KEPT_SHARE);
        capacity.bytes -= room;
        let (views, encoding, kept, lent) = Default::default();
        Self { tower, views, encoding, kept, room, logs, lent }
    }

    /// Does a slice of the work on a view of `picture`. True once `slot` has its features.
    pub(crate) fn work(&mut self, slot: Slot, mark: Mark, picture: &Picture) -> Result<bool> {
        let key = (mark.digest, mark.view);
        let known = self.kept.iter().position(|(known, _)| *known == key);
        let features = match known.and_then(|index| self.kept.remove(index)) {
            Some((_, features)) => Some(features),
            None => self.encode(key, picture)?,
        };
        let Some(features) = features else { return Ok(false) };
        self.lent.insert((slot, mark.span.start), features.clone());
        self.kept.push_front((key, features));
        while self.kept.iter().map(|(_, it)| it.nbytes() as u64).sum::<u64>() > self.room {
            self.kept.pop_back();
        }
        Ok(true)
    }

    fn encode(&mut self, key: Key, picture: &Picture) -> Result<Option<Array>> {
        let Some((_, encoding, began)) = self.encoding.as_mut().filter(|(at, ..)| *at == key)
        else {
            let began = Instant::now();
            let views = match self.views.take().filter(|(digest, _)| *digest == key.0) {
                Some((_, views)) => views,
                None => (picture.pixels().and_then(|pixels| self.tower.processor.views(pixels)))
                    .map_err(Error::Image)?,
            };
            self.encoding = Some((key, self.tower.start(&views[key.1])?, began));
            self.views = (key.1 + 1 < views.len()).then_some((key.0, views));
            return Ok(None);
        };
        let Some(features) = self.tower.advance(encoding)? else { return Ok(None) };
        if self.logs {
            let (tokens, seconds) = (features.dim(0), began.elapsed().as_secs_f64());
            eprintln!("exo runner: encoded {tokens} tokens of an image in {seconds:.2} s");
        }
        self.encoding = None;
        Ok(Some(features))
    }

    /// The features of the plan's image rows, in order.
    pub(crate) fn features(&mut self, plan: &Plan) -> Result<Vec<Array>> {
        let mut parts = Vec::new();
        for entry in &plan.entries {
            for span in &entry.images.spans {
                let run = span.within(&(entry.position..entry.position + entry.feed.rows()));
                let key = (entry.slot, span.start);
                let whole = self.lent.get(&key).expect("a span is fed only once it is encoded");
                parts.push(ffi::narrow(whole, 0, run.start - span.start..run.end - span.start)?);
                if run.end == span.end() {
                    self.lent.remove(&key);
                }
            }
        }
        Ok(parts)
    }

    /// Drops what was held for sequences that have left, and any work unless some is `wanted`.
    pub(crate) fn tidy(&mut self, wanted: bool, runs: impl Fn(Slot) -> bool) {
        self.lent.retain(|(slot, _), _| runs(*slot));
        if !wanted {
            self.encoding = None;
        }
    }
}
