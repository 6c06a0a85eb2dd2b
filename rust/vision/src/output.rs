//! The files of pictures that a model has made. They hold RGB, and no metadata.

use exo_types::generation::ImageFormat;
use image::codecs::jpeg::JpegEncoder;
use image::codecs::png::PngEncoder;
use image::codecs::webp::WebPEncoder;
use image::{ExtendedColorType, ImageEncoder, ImageResult};

use crate::{Picture, Pixels};

/// Pillow's.
const DEFAULT_JPEG_QUALITY: u32 = 75;
/// A WebP loses one more low bit of each value for this much less quality.
const QUALITY_PER_BIT: u32 = 25;

impl Pixels {
    /// `quality` is from 0 to 100. Unset, only a JPEG loses anything.
    pub fn encode(&self, format: ImageFormat, quality: Option<u32>) -> Result<Vec<u8>, String> {
        let mut file = Vec::new();
        let written = match format {
            ImageFormat::Png => self.write(PngEncoder::new(&mut file)),
            ImageFormat::Jpeg => {
                let quality = quality.unwrap_or(DEFAULT_JPEG_QUALITY).clamp(1, 100) as u8;
                self.write(JpegEncoder::new_with_quality(&mut file, quality))
            }
            // The encoder is lossless, so a file gets smaller only by having fewer levels.
            ImageFormat::Webp => {
                let bits = (100 - quality.unwrap_or(100).min(100)).div_ceil(QUALITY_PER_BIT);
                self.without_low_bits(bits).write(WebPEncoder::new_lossless(&mut file))
            }
        };
        written.map_err(|error| format!("cannot be encoded: {error}"))?;
        Ok(file)
    }

    fn write(&self, encoder: impl ImageEncoder) -> ImageResult<()> {
        let (width, height) = (self.size.width as u32, self.size.height as u32);
        encoder.write_image(&self.values, width, height, ExtendedColorType::Rgb8)
    }

    fn without_low_bits(&self, bits: u32) -> Self {
        let step = 1 << bits;
        let rounded = |&value: &u8| ((u32::from(value) + step / 2) / step * step).min(255) as u8;
        Self { size: self.size, values: self.values.iter().map(rounded).collect() }
    }
}

/// The same picture in another format.
pub fn convert(file: &[u8], format: ImageFormat) -> Result<Vec<u8>, String> {
    Picture::new(file.to_vec())?.pixels()?.encode(format, None)
}
