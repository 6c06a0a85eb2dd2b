//! The GGUF container: its header, and its blocks of weights repacked into MLX's formats.
//! Never touches MLX, and knows no architecture.

mod blocks;
mod header;
mod table;
mod tensor_type;

pub use header::{Header, HeaderError, List, MAGIC, Tensor, Value, prefix_lengths};
pub use table::{Half, HeadOrder, Part, Table, TableReader};
pub use tensor_type::{GROUP, TensorType};
