//! A picture that an image model is to edit, resized as diffusers does it.

use crate::resize::Filter;
use crate::{Picture, Pixels, Size};

/// A size to resize to, and that of the middle part which is then kept.
#[derive(Clone, Copy, Debug)]
pub struct Fit {
    pub resized: Size,
    pub cropped: Size,
}

impl Picture {
    /// Decodes it once, and makes each from the original. It may take seconds.
    pub fn fitted(&self, fits: &[Fit]) -> Result<Vec<Pixels>, String> {
        let _turn = self.wait_for_turn();
        let originals = std::iter::repeat_n(self.pixels()?, fits.len());
        let fit = |(original, &Fit { resized, cropped }): (Pixels, &Fit)| {
            let left = (resized.width - cropped.width) / 2;
            let top = (resized.height - cropped.height) / 2;
            original.resized_in_cheaper_order(resized, Filter::Lanczos).window(left, top, cropped)
        };
        Ok(originals.zip(fits).map(fit).collect())
    }
}
