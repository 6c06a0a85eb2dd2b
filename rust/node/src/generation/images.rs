//! How far a request's pictures have got. One whose runner is lost begins again on the next.

use exo_types::generation::{ImagePreview, ImageProgress, ImageStage};

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct ImagesSent {
    /// The picture, its steps and its stage.
    furthest: Option<(u32, u32, ImageStage)>,
    /// The picture, and the preview's place among its own.
    last_preview: Option<(u32, u32)>,
}

impl ImagesSent {
    /// Work that is only done again changes nothing, so a request that always dies at one point is
    /// given up.
    pub fn on_progress(&mut self, progress: &ImageProgress) {
        let reached = (progress.index, progress.steps_done, progress.stage);
        self.furthest = self.furthest.max(Some(reached));
    }

    /// False if the client has it already.
    pub fn admit(&mut self, preview: &ImagePreview) -> bool {
        let place = Some((preview.image.index, preview.partial_index));
        let is_new = place > self.last_preview;
        self.last_preview = self.last_preview.max(place);
        is_new
    }
}
