//! An input that a graph is built on before its values are known.

use std::ptr;

use mlx_rs::{Array, Dtype};
use mlx_sys as sys;

use super::array_from;
use crate::error::Result;

/// It holds zeros until it is filled. Nothing that is built on it may be evaluated before then.
pub struct Placeholder(Array);

impl Placeholder {
    pub fn new(shape: &[usize], dtype: Dtype) -> Result<Self> {
        let zeros = array_from(shape, dtype, |bytes| {
            bytes.fill(0);
            Ok(())
        });
        zeros.map(Self)
    }

    pub fn array(&self) -> &Array {
        &self.0
    }

    pub fn fill(self, bytes: &[u8]) {
        assert!(!bytes.is_empty() && bytes.len() == self.0.nbytes(), "the values fit the array");
        // SAFETY: the buffer has that many bytes. MLX gives it to no other array while we hold this
        // one, and reads it only in an evaluation, which has not begun.
        unsafe {
            let buffer = sys::mlx_array_data_uint8(self.0.as_ptr()).cast_mut();
            ptr::copy_nonoverlapping(bytes.as_ptr(), buffer, bytes.len());
        }
    }
}
