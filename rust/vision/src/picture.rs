//! An image file from a request.

use std::io::Cursor;
use std::sync::Arc;

use base64::Engine;
use base64::prelude::BASE64_STANDARD_NO_PAD;
use image::metadata::Orientation;
use image::{DynamicImage, ImageDecoder, ImageError, ImageFormat, ImageReader, Limits};
use parking_lot::Mutex;

use crate::decoding::KeptViews;
use crate::{Pixels, Size};

const MAX_BYTES: usize = 20 << 20;
const MAX_PIXELS: usize = 64_000_000;
const MAX_SIDE: usize = 1 << 15;

pub type Digest = [u8; 32];

#[derive(Clone)]
pub struct Picture {
    bytes: Arc<[u8]>,
    format: ImageFormat,
    pub digest: Digest,
    /// Once it is upright.
    pub size: Size,
    /// What [`Self::prepare`] made, until the tower takes it.
    pub(crate) kept: Arc<Mutex<Option<KeptViews>>>,
}

impl std::fmt::Debug for Picture {
    fn fmt(&self, formatter: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(formatter, "{:?} of {:?}", self.format, self.size)
    }
}

impl Picture {
    /// Reads a data URL, and the file's header. The media type is ignored, as clients guess it.
    pub fn from_url(url: &str) -> Result<Self, String> {
        Self::from_url_within(url, MAX_BYTES)
    }

    /// With another limit on the file's size.
    pub fn from_url_within(url: &str, max_bytes: usize) -> Result<Self, String> {
        let is_base64 = |head: &str| {
            let head = head.to_ascii_lowercase();
            head.starts_with("data:") && head.ends_with(";base64")
        };
        let data = match url.split_once(',') {
            Some((head, data)) if is_base64(head) => data,
            _ => return Err("is not a URL of the form data:TYPE;base64,DATA".into()),
        };
        let digits = || data.bytes().filter(|byte| !byte.is_ascii_whitespace() && *byte != b'=');
        let length = digits().count() * 3 / 4;
        if length > max_bytes {
            return Err(format!("has {length} bytes; the limit is {max_bytes}"));
        }
        let bytes = BASE64_STANDARD_NO_PAD.decode(digits().collect::<Vec<_>>());
        Self::new(bytes.map_err(|_| "is not valid base64")?)
    }

    pub(crate) fn new(bytes: Vec<u8>) -> Result<Self, String> {
        let format = image::guess_format(&bytes).ok().filter(ImageFormat::reading_enabled);
        let format = format.ok_or("is not a PNG, JPEG, WebP or GIF file")?;
        let (size, _, _) = open(&bytes, format)?;
        let digest = blake3::hash(&bytes).into();
        Ok(Self { bytes: bytes.into(), format, digest, size, kept: Arc::default() })
    }

    /// The first frame, upright, and on white where it is transparent.
    pub(crate) fn pixels(&self) -> Result<Pixels, String> {
        let (mut image, orientation) = self.decode()?;
        image.apply_orientation(orientation);
        if !image.color().has_alpha() {
            return Ok(Pixels { size: self.size, values: image.into_rgb8().into_raw() });
        }
        let on_white = |&[red, green, blue, alpha]: &[u8; 4]| {
            let shade = |value| (u32::from(255 - value) * u32::from(alpha) + 127) / 255;
            [red, green, blue].map(|value: u8| 255 - shade(value) as u8)
        };
        let values = image.into_rgba8().as_chunks().0.iter().flat_map(on_white).collect();
        Ok(Pixels { size: self.size, values })
    }

    fn decode(&self) -> Result<(DynamicImage, Orientation), String> {
        // The JPEG decoder would paint what is missing grey.
        if self.format == ImageFormat::Jpeg && !reaches_its_end(&self.bytes) {
            return Err("is cut short".into());
        }
        let (_, orientation, decoder) = open(&self.bytes, self.format)?;
        Ok((DynamicImage::from_decoder(decoder).map_err(broken)?, orientation))
    }
}

fn open(
    bytes: &[u8],
    format: ImageFormat,
) -> Result<(Size, Orientation, impl ImageDecoder), String> {
    let mut reader = ImageReader::with_format(Cursor::new(bytes), format);
    // For what a decoder allocates beside the picture, such as a GIF's oversized frame.
    reader.limits(Limits::default());
    let mut decoder = reader.into_decoder().map_err(broken)?;
    let (width, height) = decoder.dimensions();
    let (width, height) = (width as usize, height as usize);
    if width.min(height) == 0 {
        return Err("has no pixels".into());
    }
    if width.max(height) > MAX_SIDE || width * height > MAX_PIXELS {
        return Err(format!(
            "has {width}x{height} pixels; the limits are {MAX_PIXELS} in all and {MAX_SIDE} a side"
        ));
    }
    // Viewers show a picture whose EXIF data is broken as it is stored.
    let orientation = decoder.orientation().unwrap_or(Orientation::NoTransforms);
    let is_sideways = orientation.to_exif() >= 5;
    let size =
        if is_sideways { Size { width: height, height: width } } else { Size { width, height } };
    Ok((size, orientation, decoder))
}

fn broken(error: ImageError) -> String {
    format!("cannot be decoded: {error}")
}

/// Whether a JPEG file has its end marker. Segments are skipped, as a thumbnail has one too.
fn reaches_its_end(mut bytes: &[u8]) -> bool {
    loop {
        let skipped = match *bytes {
            [0xff, 0xd9, ..] => return true,
            [0xff, 0xc0..=0xcf | 0xda..=0xfe, high, low, ..] => {
                2 + usize::from(u16::from_be_bytes([high, low]))
            }
            _ => 1,
        };
        let Some(rest) = bytes.get(skipped..) else { return false };
        bytes = rest;
    }
}
