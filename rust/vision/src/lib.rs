//! Images on their way into a prompt: decoding, resizing and the tokens that stand for them.
//! Also the inputs and the files of image models. Never touches MLX or the network.
//!
//! A model's [`Processor`] turns a [`Picture`] into one or more views, such as tiles. Each view
//! goes through the tower alone, and fills one [`Span`] of the prompt.
//!
//! An error is a phrase that follows the name of the image or file at fault.

mod decoding;
mod edit;
mod output;
mod picture;
mod processor;
mod resize;
mod span;
#[cfg(test)]
mod tests;

pub use edit::Fit;
pub use output::convert;
pub use picture::{Digest, Picture};
pub use processor::{Family, Processor, Segment};
pub use resize::{Pixels, Size};
pub use span::{ImageSpan, Images, Layout, Span};

/// In one prompt.
pub const MAX_IMAGES: usize = 100;
