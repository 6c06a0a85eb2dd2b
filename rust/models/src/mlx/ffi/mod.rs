//! The calls into MLX that mlx-rs does not make for us. All of this crate's `unsafe` is here.

pub(crate) mod device;
mod distributed;
mod indexing;
mod kernel;
mod lists;
pub(crate) mod metal;
mod placeholder;
mod quantized;

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Mutex, Once, PoisonError};

use mlx_rs::{Array, Dtype, Stream};
use mlx_sys::{self as sys, Location};

pub(crate) use self::distributed::Collective;
pub(crate) use self::indexing::{Region, overwrite_region, region, scatter_tokens};
pub(crate) use self::kernel::{kernel, single_kernel};
pub(crate) use self::lists::depending;
pub use self::placeholder::Placeholder;
pub(crate) use self::quantized::Quantized;
use crate::error::{Error, Result};

const NO_ARRAY: sys::mlx_array = sys::mlx_array { ctx: ptr::null_mut() };

thread_local! {
    static LAST_ERROR: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Set by a kernel that panicked, since nothing may unwind through the shim.
static KERNEL_PANICKED: AtomicBool = AtomicBool::new(false);

/// Why a kernel could not do its work, as when it lost another rank.
static KERNEL_FAILURE: Mutex<Option<String>> = Mutex::new(None);

/// The next [`evaluate`] fails with the first reason given.
pub(crate) fn report_kernel_failure(reason: String) {
    KERNEL_FAILURE.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(reason);
}

/// Loads MLX and routes its errors to both mlx-rs and us.
pub(crate) fn start(location: &Location) -> Result<()> {
    unsafe extern "C" {
        /// mlx-rs's handler, which it exports.
        fn default_mlx_error_handler(message: *const c_char, data: *mut c_void);
    }
    unsafe extern "C" fn handler(message: *const c_char, data: *mut c_void) {
        // SAFETY: MLX passes a C string that lasts for the call.
        unsafe {
            LAST_ERROR.set(CStr::from_ptr(message).to_string_lossy().into_owned());
            default_mlx_error_handler(message, data);
        }
    }
    static HANDLER: Once = Once::new();
    sys::load(location)?;
    // mlx-rs installs its handler on first use, which must come before ours.
    mlx_rs::Device::try_default()?;
    // SAFETY: the handler needs no data.
    HANDLER
        .call_once(|| unsafe { sys::mlx_set_error_handler(Some(handler), ptr::null_mut(), None) });
    Ok(())
}

fn check(status: c_int) -> Result<()> {
    if status == 0 { Ok(()) } else { Err(Error::Mlx(LAST_ERROR.take())) }
}

/// Makes an array with a C function that takes the result first and the stream last.
fn operation(call: impl FnOnce(*mut sys::mlx_array, sys::mlx_stream) -> c_int) -> Result<Array> {
    let mut result = NO_ARRAY;
    check(call(&raw mut result, Stream::thread_local_or_default().as_ptr()))?;
    // SAFETY: on success the handle is new, and ours.
    Ok(unsafe { Array::from_ptr(result) })
}

pub fn dims<const N: usize>(sizes: [usize; N]) -> [i32; N] {
    sizes.map(dim)
}

/// MLX counts in `i32`. Sizes from a checkpoint are checked against that when it is read.
pub fn dim(size: usize) -> i32 {
    i32::try_from(size).expect("a dimension fits an i32")
}

/// `[rows, width]` of activations.
pub(crate) fn matrix_shape(array: &Array) -> [usize; 2] {
    [array.dim(0) as usize, array.dim(1) as usize]
}

pub(crate) fn size_of(dtype: Dtype) -> usize {
    // SAFETY: it takes no pointer.
    unsafe { sys::mlx_dtype_size(dtype.into()) }
}

/// Evaluates arrays, and reports a failure of one of our kernels too.
pub fn evaluate<'a>(arrays: impl IntoIterator<Item = &'a Array>) -> Result<()> {
    let arrays: Vec<_> = arrays.into_iter().collect();
    kernel::run_kernels(&arrays)?;
    mlx_rs::transforms::eval(arrays)?;
    if KERNEL_PANICKED.swap(false, Ordering::Relaxed) {
        return Err(Error::Mlx("a CPU kernel panicked".into()));
    }
    match KERNEL_FAILURE.lock().unwrap_or_else(PoisonError::into_inner).take() {
        Some(reason) => Err(Error::Mlx(reason)),
        None => Ok(()),
    }
}

/// Makes an array whose bytes `fill` writes in place. It must write all of them.
pub fn array_from(
    shape: &[usize],
    dtype: Dtype,
    fill: impl FnOnce(&mut [u8]) -> Result<()>,
) -> Result<Array> {
    let shape: Vec<_> = shape.iter().copied().map(dim).collect();
    let mut data = ptr::null_mut();
    // SAFETY: the pointers are to live values, and `shape` has the length given.
    let array = operation(|result, _| unsafe {
        sys::exo_array_uninitialized(
            result,
            &raw mut data,
            shape.as_ptr(),
            shape.len(),
            dtype.into(),
        )
    })?;
    // SAFETY: the buffer is this new array's alone, and has that many bytes.
    fill(unsafe { slice::from_raw_parts_mut(not_null(data), array.nbytes()) })?;
    Ok(array)
}

/// Lends the row-major bytes of an array, which is evaluated first.
pub fn with_bytes<T>(array: &Array, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
    evaluate([array])?;
    // Even a copy that MLX finds needless costs a trip to its thread or the GPU.
    let array = if is_row_major(array) { array.clone() } else { array.contiguous()? };
    evaluate([&array])?;
    // SAFETY: the array is evaluated and contiguous, and lives until `read` has returned.
    Ok(read(unsafe {
        let data =
            if array.size() == 0 { ptr::null() } else { sys::mlx_array_data_uint8(array.as_ptr()) };
        slice::from_raw_parts(not_null(data.cast_mut().cast()), array.nbytes())
    }))
}

/// Of an array that has been evaluated.
fn is_row_major(array: &Array) -> bool {
    let mut expected = 1;
    array.shape().iter().zip(array.strides()).rev().all(|(&size, &stride)| {
        let is_dense = size == 1 || stride == expected;
        expected *= size as usize;
        is_dense
    })
}

pub fn to_floats(array: &Array) -> Result<Vec<f32>> {
    with_bytes(&array.as_dtype(Dtype::Float32)?, |bytes| bytemuck::cast_slice(bytes).to_vec())
}

/// An empty array has no buffer, but an empty slice needs a pointer.
fn not_null<T>(data: *mut c_void) -> *mut T {
    NonNull::new(data.cast()).unwrap_or(NonNull::<u64>::dangling().cast()).as_ptr()
}

/// Start, stop and strides that select `range` of one axis.
fn bounds(array: &Array, axis: usize, range: Range<usize>) -> [Vec<i32>; 3] {
    let mut start = vec![0; array.ndim()];
    let mut stop = array.shape().to_vec();
    start[axis] = dim(range.start);
    stop[axis] = dim(range.end);
    [start, stop, vec![1; array.ndim()]]
}

/// A view of part of one axis. It adds nothing to the graph if that is the whole axis.
pub fn narrow(array: &Array, axis: usize, range: Range<usize>) -> Result<Array> {
    let [start, stop, step] = bounds(array, axis, range);
    let rank = start.len();
    // SAFETY: the three lists have `rank` entries each.
    operation(|result, stream| unsafe {
        sys::mlx_slice(
            result,
            array.as_ptr(),
            start.as_ptr(),
            rank,
            stop.as_ptr(),
            rank,
            step.as_ptr(),
            rank,
            stream,
        )
    })
}

/// `array` with `update` written from `start` on. MLX writes in place if nothing else holds it.
pub fn overwrite(array: &Array, axis: usize, start: usize, update: &Array) -> Result<Array> {
    let [start, stop, step] = bounds(array, axis, start..start + update.shape()[axis] as usize);
    let (rank, array, update) = (start.len(), array.as_ptr(), update.as_ptr());
    // SAFETY: the three lists have `rank` entries each.
    operation(|result, stream| unsafe {
        sys::mlx_slice_update(
            result,
            array,
            update,
            start.as_ptr(),
            rank,
            stop.as_ptr(),
            rank,
            step.as_ptr(),
            rank,
            stream,
        )
    })
}

/// Whether MLX gave this attention to one kernel, which keeps no scores in memory.
pub(crate) fn is_fused_attention(output: &Array) -> bool {
    // SAFETY: the handle is live.
    unsafe { sys::exo_is_fused_attention(output.as_ptr()) }
}

/// Sets a variable that MLX reads, since some of its settings have no other form.
pub fn set_variable(name: &str, value: impl AsRef<std::ffi::OsStr>) {
    // SAFETY: Rust's own readers of the environment take the same lock. MLX reads it only
    // during calls from this thread, and a runner has no other foreign code that does. In a
    // notebook's process, only a start on CUDA comes here, and only once.
    unsafe { std::env::set_var(name, value) };
}
