//! Rank 0's vision tower, and the features that it has made.
//!
//! A view is encoded in slices between the steps, so that other replies go on and the watchdog
//! sees progress. Its features are held for the sequence until its prefill has passed them.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use exo_models::{Encoding, Tower, ffi};
use exo_vision::{Digest, ImageSpan, Picture, Pixels};
use mlx_rs::Array;

use crate::error::{Error, Result};
use crate::protocol::{Capacity, Slot, StepPlan};

/// The feature cache takes one part in this many of the cache memory, up to so many bytes.
const FEATURE_CACHE_DIVISOR: u64 = 8;
const MAX_FEATURE_CACHE_BYTES: u64 = 256 << 20;

/// A file, and one of its views.
type ViewKey = (Digest, usize);

/// Those of a plan's image rows, in order.
#[derive(Default)]
pub(crate) struct ImageFeatures(pub(super) Vec<Array>);

#[derive(PartialEq, Eq)]
pub(crate) enum EncoderProgress {
    Unfinished,
    /// The sequence has the view's features.
    Finished,
}

struct ViewInProgress {
    key: ViewKey,
    encoding: Encoding,
    began: Instant,
}

pub(crate) struct ImageEncoder {
    tower: Tower,
    /// Those of the latest picture, so that its tiles share one decoding.
    decoded_views: Option<(Digest, Vec<Pixels>)>,
    in_progress: Option<ViewInProgress>,
    /// Most recently used first.
    feature_cache: VecDeque<(ViewKey, Array)>,
    feature_cache_bytes: u64,
    /// By sequence and the start of the span.
    held: HashMap<(Slot, usize), Array>,
}

impl ImageEncoder {
    /// Takes its memory out of `capacity`.
    pub(crate) fn new(tower: Tower, capacity: &mut Capacity) -> Self {
        let feature_cache_bytes =
            MAX_FEATURE_CACHE_BYTES.min(capacity.bytes / FEATURE_CACHE_DIVISOR);
        capacity.bytes -= feature_cache_bytes;
        Self {
            tower,
            decoded_views: None,
            in_progress: None,
            feature_cache: VecDeque::new(),
            feature_cache_bytes,
            held: HashMap::new(),
        }
    }

    /// Does a slice of the work on one view of `picture`, for the sequence in `slot`.
    pub(crate) fn encode_next_slice(
        &mut self,
        slot: Slot,
        image: ImageSpan,
        picture: &Picture,
    ) -> Result<EncoderProgress> {
        let key = (image.digest, image.view);
        let features = match self.take_cached(key) {
            Some(features) => Some(features),
            None => self.advance(key, picture)?,
        };
        let Some(features) = features else { return Ok(EncoderProgress::Unfinished) };
        self.held.insert((slot, image.span.start), features.clone());
        self.feature_cache.push_front((key, features));
        while self.cached_bytes() > self.feature_cache_bytes {
            self.feature_cache.pop_back();
        }
        Ok(EncoderProgress::Finished)
    }

    fn take_cached(&mut self, key: ViewKey) -> Option<Array> {
        let index = self.feature_cache.iter().position(|(cached, _)| *cached == key)?;
        self.feature_cache.remove(index).map(|(_, features)| features)
    }

    fn cached_bytes(&self) -> u64 {
        self.feature_cache.iter().map(|(_, features)| features.nbytes() as u64).sum()
    }

    fn advance(&mut self, key: ViewKey, picture: &Picture) -> Result<Option<Array>> {
        let Some(view) = self.in_progress.as_mut().filter(|view| view.key == key) else {
            self.in_progress = Some(self.begin(key, picture)?);
            return Ok(None);
        };
        let Some(features) = self.tower.advance(&mut view.encoding)? else { return Ok(None) };
        let seconds = view.began.elapsed().as_secs_f64();
        tracing::info!("encoded {} tokens of an image in {seconds:.2} s", features.dim(0));
        self.in_progress = None;
        Ok(Some(features))
    }

    fn begin(&mut self, key: ViewKey, picture: &Picture) -> Result<ViewInProgress> {
        let (digest, view) = key;
        let began = Instant::now();
        let views = match self.decoded_views.take() {
            Some((decoded, views)) if decoded == digest => views,
            _ => {
                let pixels = picture.pixels().map_err(Error::Image)?;
                self.tower.processor.views(pixels).map_err(Error::Image)?
            }
        };
        let encoding = self.tower.start(&views[view])?;
        if view + 1 < views.len() {
            self.decoded_views = Some((digest, views));
        }
        Ok(ViewInProgress { key, encoding, began })
    }

    pub(crate) fn features_for(&mut self, plan: &StepPlan) -> Result<ImageFeatures> {
        let mut parts = Vec::new();
        for entry in &plan.entries {
            for span in &entry.images.spans {
                let run = span.within(&(entry.position..entry.end()));
                let key = (entry.slot, span.start);
                let whole = self.held.get(&key).expect("a span is planned only once it is encoded");
                parts.push(ffi::narrow(whole, 0, run.start - span.start..run.end - span.start)?);
                if run.end == span.end() {
                    self.held.remove(&key);
                }
            }
        }
        Ok(ImageFeatures(parts))
    }

    /// Drops what was held for sequences that have left.
    pub(crate) fn retain(&mut self, is_running: impl Fn(Slot) -> bool) {
        self.held.retain(|(slot, _), _| is_running(*slot));
    }

    /// Nobody waits for the view in progress any more.
    pub(crate) fn abandon_view(&mut self) {
        self.in_progress = None;
    }
}
