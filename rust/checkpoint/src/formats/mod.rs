//! Quantisations that other tools write, and that the loader repacks into MLX's: FP8, NVFP4, MXFP4,
//! AWQ and GPTQ. The checks before a download, placement and the loader all recognise them here.

mod config;
mod encoding;
mod size;

pub use self::config::{Packing, QuantConfig};
pub use self::encoding::{Encoding, GlobalScale, Minifloat};
pub use self::size::{MIN_GROUP, REQUANTIZED_GROUP, affine_group, as_loaded};
