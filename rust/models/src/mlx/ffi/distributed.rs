//! MLX's collectives.

use std::ffi::CStr;
use std::ptr;

use mlx_rs::{Array, Dtype, Stream};
use mlx_sys as sys;

use super::{check, dim, dims, operation};
use crate::error::Result;

/// A handle to MLX's distributed group, which lasts as long as the process.
#[derive(Clone, Copy)]
pub(crate) struct Collective(sys::mlx_distributed_group);

impl Collective {
    /// Blocks until every rank has arrived.
    pub(crate) fn join(backend: &CStr) -> Result<Self> {
        let mut group = sys::mlx_distributed_group { ctx: ptr::null_mut() };
        // SAFETY: an empty handle is valid, and the name is a C string.
        check(unsafe { sys::mlx_distributed_init(&raw mut group, true, backend.as_ptr()) })?;
        Ok(Self(group))
    }

    // The ring and JACCL back ends both run on the CPU stream, whatever device computes.

    pub(crate) fn sum(self, array: &Array) -> Result<Array> {
        // SAFETY: the handles are live.
        operation(|result, _| unsafe {
            sys::mlx_distributed_all_sum(result, array.as_ptr(), self.0, Stream::cpu().as_ptr())
        })
    }

    pub(crate) fn send(self, array: &Array, rank: usize) -> Result<Array> {
        // SAFETY: the handles are live.
        operation(|result, _| unsafe {
            sys::mlx_distributed_send(
                result,
                array.as_ptr(),
                dim(rank),
                self.0,
                Stream::cpu().as_ptr(),
            )
        })
    }

    pub(crate) fn receive(self, shape: [usize; 2], dtype: Dtype, rank: usize) -> Result<Array> {
        let shape = dims(shape);
        // SAFETY: the handles are live, and the shape has two entries.
        operation(|result, _| unsafe {
            sys::mlx_distributed_recv(
                result,
                shape.as_ptr(),
                2,
                dtype.into(),
                dim(rank),
                self.0,
                Stream::cpu().as_ptr(),
            )
        })
    }
}
