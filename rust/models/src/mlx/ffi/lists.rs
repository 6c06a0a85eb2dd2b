//! Calls that take and give lists of arrays.

use mlx_rs::Array;
use mlx_sys as sys;

use super::{check, operation};
use crate::error::Result;

/// A handle that is freed by the function beside it.
pub(super) struct Owned<T: Copy, R>(pub(super) T, pub(super) unsafe extern "C" fn(T) -> R);

impl<T: Copy, R> Drop for Owned<T, R> {
    fn drop(&mut self) {
        // SAFETY: each is made from a new handle and that type's function, which accepts null.
        unsafe { self.1(self.0) };
    }
}

/// `array`, made so that evaluating it evaluates `others` too.
pub(crate) fn depending<const N: usize>(array: &Array, others: [&Array; N]) -> Result<Array> {
    let others = others.map(Array::as_ptr);
    // SAFETY: the handles are live, and the list has the length given.
    unsafe {
        let list = |list| Owned(list, sys::mlx_vector_array_free);
        let array = list(sys::mlx_vector_array_new_value(array.as_ptr()));
        let others = list(sys::mlx_vector_array_new_data(others.as_ptr(), others.len()));
        let mut outputs = list(sys::mlx_vector_array_new());
        check(sys::mlx_depends(&raw mut outputs.0, array.0, others.0))?;
        operation(|result, _| sys::mlx_vector_array_get(result, outputs.0, 0))
    }
}
