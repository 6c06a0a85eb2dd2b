//! Rank 0's vision tower, and the features that it has made.
//!
//! A view is encoded in slices between the steps, so that other replies go on and the watchdog
//! sees progress. Its features are held for the sequence until its prefill has passed them.

use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use exo_models::{Encoding, Tower, ffi};
use exo_vision::{Digest, ImageSpan, Picture};
use mlx_rs::Array;

use super::picture_decoder::{PictureDecoder, Waker};
use crate::error::Result;
use crate::protocol::{Slot, StepPlan};

/// A file, and one of its views.
type ViewKey = (Digest, usize);

/// Those of a plan's image rows, in order.
#[derive(Default)]
pub(crate) struct ImageFeatures(pub(super) Vec<Array>);

#[derive(PartialEq, Eq)]
pub(crate) enum EncoderProgress {
    /// Nothing was done. The waker is called once the picture is decoded.
    WaitingForPixels,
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
    decoder: PictureDecoder,
    in_progress: Option<ViewInProgress>,
    /// Most recently used first.
    feature_cache: VecDeque<(ViewKey, Array)>,
    feature_cache_bytes: u64,
    /// By sequence and the start of the span.
    held: HashMap<(Slot, usize), Array>,
}

impl ImageEncoder {
    pub(crate) fn new(tower: Tower, feature_cache_bytes: u64, waker: Waker) -> Self {
        Self {
            decoder: PictureDecoder::new(tower.processor.clone(), waker),
            tower,
            in_progress: None,
            feature_cache: VecDeque::new(),
            feature_cache_bytes,
            held: HashMap::new(),
        }
    }

    pub(crate) fn resize_feature_cache(&mut self, bytes: u64) {
        self.feature_cache_bytes = bytes;
        self.evict_until_fit();
    }

    fn evict_until_fit(&mut self) {
        while self.cached_bytes() > self.feature_cache_bytes {
            self.feature_cache.pop_back();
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
        if let Some(features) = self.take_cached(key) {
            return Ok(self.finish(slot, image, features));
        }
        let Some(view) = self.in_progress.as_mut().filter(|view| view.key == key) else {
            return self.begin(slot, image, picture);
        };
        let Some(features) = self.tower.advance(&mut view.encoding)? else {
            return Ok(EncoderProgress::Unfinished);
        };
        let seconds = view.began.elapsed().as_secs_f64();
        tracing::info!("encoded {} tokens of an image in {seconds:.2} s", features.dim(0));
        self.in_progress = None;
        Ok(self.finish(slot, image, features))
    }

    fn begin(
        &mut self,
        slot: Slot,
        image: ImageSpan,
        picture: &Picture,
    ) -> Result<EncoderProgress> {
        self.in_progress = None;
        let Some(pixels) = self.decoder.take_view(slot, picture, image.view)? else {
            return Ok(EncoderProgress::WaitingForPixels);
        };
        let began = Instant::now();
        let encoding = self.tower.start(&pixels)?;
        let key = (image.digest, image.view);
        self.in_progress = Some(ViewInProgress { key, encoding, began });
        Ok(EncoderProgress::Unfinished)
    }

    fn finish(&mut self, slot: Slot, image: ImageSpan, features: Array) -> EncoderProgress {
        self.held.insert((slot, image.span.start), features.clone());
        self.feature_cache.push_front(((image.digest, image.view), features));
        self.evict_until_fit();
        EncoderProgress::Finished
    }

    fn take_cached(&mut self, key: ViewKey) -> Option<Array> {
        let index = self.feature_cache.iter().position(|(cached, _)| *cached == key)?;
        self.feature_cache.remove(index).map(|(_, features)| features)
    }

    fn cached_bytes(&self) -> u64 {
        self.feature_cache.iter().map(|(_, features)| features.nbytes() as u64).sum()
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
        self.decoder.retain(is_running);
    }

    /// Nobody waits for the view in progress any more.
    pub(crate) fn abandon_view(&mut self) {
        self.in_progress = None;
    }
}
