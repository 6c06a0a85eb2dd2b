//! Which image the encoder works on. A prompt's prefill waits for the features of its images.

use exo_vision::{ImageSpan, Picture};

use super::Scheduler;
use crate::protocol::Slot;

impl Scheduler {
    /// The image that the oldest prompt which is held up needs next. It stays the same until
    /// [`Self::image_encoded`] is called or the prompt leaves, so that no work on it is lost.
    pub(crate) fn next_image(&mut self) -> Option<(Slot, ImageSpan)> {
        let chunk = self.limits.prefill_chunk;
        let held_up = || {
            let running = self.running.iter();
            running.filter_map(|it| Some((it.slot, it.next_unencoded_image(chunk)?)))
        };
        let begun = held_up().find(|(slot, _)| Some(*slot) == self.encoding_for);
        let (slot, image) = begun.or_else(|| held_up().next())?;
        self.encoding_for = Some(slot);
        Some((slot, image))
    }

    /// The file that an image of [`Self::next_image`] is a view of.
    pub(crate) fn picture(&self, image: ImageSpan) -> &Picture {
        let mut pictures = self.running.iter().flat_map(|sequence| &sequence.job.images.pictures);
        pictures.find(|picture| picture.digest == image.digest).expect("every view has its picture")
    }

    /// The image that [`Self::next_image`] has just given has its features.
    pub(crate) fn image_encoded(&mut self, image: ImageSpan) {
        let slot = self.encoding_for.take();
        let sequence = self.running.iter_mut().find(|sequence| Some(sequence.slot) == slot);
        sequence.expect("the image's sequence is running").encoded_until = image.span.end();
    }
}
