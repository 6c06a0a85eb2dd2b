//! An image model's work on tensors, in pieces that are short enough to cancel between.

mod arrays;
mod ends;
mod stage;

pub(crate) use self::arrays::{Arrays, noise};
pub(crate) use self::ends::{Decoding, Encoding, Ends, Prompts, blank_conditions};
pub(crate) use self::stage::Stage;
