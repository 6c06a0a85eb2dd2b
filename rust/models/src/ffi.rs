//! The calls into MLX that mlx-rs does not make for us. All of this crate's `unsafe` is here.

pub(crate) mod device;
mod lists;
pub(crate) mod metal;

use std::cell::RefCell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::{self, NonNull};
use std::slice;
use std::sync::Once;
use std::sync::atomic::{AtomicBool, Ordering};

use mlx_rs::{Array, Dtype, Stream};
use mlx_sys as sys;

pub(crate) use self::lists::depending;
use crate::{Error, Location, Result};

const NO_ARRAY: sys::mlx_array = sys::mlx_array { ctx: ptr::null_mut() };

thread_local! {
    static LAST_ERROR: RefCell<String> = const { RefCell::new(String::new()) };
}

/// Set by a kernel that panicked on MLX's thread, where nothing may unwind.
static KERNEL_PANICKED: AtomicBool = AtomicBool::new(false);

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

fn optional(array: Option<&Array>) -> sys::mlx_array {
    array.map_or(NO_ARRAY, Array::as_ptr)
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
    mlx_rs::transforms::eval(arrays)?;
    if KERNEL_PANICKED.swap(false, Ordering::Relaxed) {
        return Err(Error::Mlx("a CPU kernel panicked".into()));
    }
    Ok(())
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
    let array = array.contiguous()?;
    evaluate([&array])?;
    // SAFETY: the array is evaluated and contiguous, and lives until `read` has returned.
    Ok(read(unsafe {
        let data =
            if array.size() == 0 { ptr::null() } else { sys::mlx_array_data_uint8(array.as_ptr()) };
        slice::from_raw_parts(not_null(data.cast_mut().cast()), array.nbytes())
    }))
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
    let (mut start, mut stop) = (vec![0; array.ndim()], array.shape().to_vec());
    (start[axis], stop[axis]) = (dim(range.start), dim(range.end));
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

/// Quantised weights as MLX's operations take them. mlx-rs knows the affine mode only.
pub(crate) struct Quantized {
    pub(crate) codes: Array,
    pub(crate) scales: Array,
    pub(crate) biases: Option<Array>,
    pub(crate) mode: &'static CStr,
    pub(crate) group: usize,
    pub(crate) bits: usize,
}

impl Quantized {
    fn sizes(&self) -> [sys::mlx_optional_int; 2] {
        dims([self.group, self.bits]).map(|value| sys::mlx_optional_int { value, has_value: true })
    }

    /// `input * self^T`.
    pub(crate) fn multiply(&self, input: &Array) -> Result<Array> {
        self.product(input, true)
    }

    /// `input * self`, or with `self` transposed.
    pub(crate) fn product(&self, input: &Array, transposed: bool) -> Result<Array> {
        let ([group, bits], biases) = (self.sizes(), optional(self.biases.as_ref()));
        let (input, codes, scales) = (input.as_ptr(), self.codes.as_ptr(), self.scales.as_ptr());
        // SAFETY: the handles are live, and the biases may be null.
        operation(|result, stream| unsafe {
            sys::mlx_quantized_matmul(
                result,
                input,
                codes,
                scales,
                biases,
                transposed,
                group,
                bits,
                self.mode.as_ptr(),
                stream,
            )
        })
    }

    /// Of a stack of matrices: `input * self[indices]^T`, broadcast over the leading axes.
    pub(crate) fn gather(&self, input: &Array, indices: &Array, sorted: bool) -> Result<Array> {
        let ([group, bits], biases) = (self.sizes(), optional(self.biases.as_ref()));
        let (input, codes, scales) = (input.as_ptr(), self.codes.as_ptr(), self.scales.as_ptr());
        let (indices, mode) = (indices.as_ptr(), self.mode.as_ptr());
        // SAFETY: the handles are live, and the biases and the input's indices may be null.
        operation(|result, stream| unsafe {
            sys::mlx_gather_qmm(
                result, input, codes, scales, biases, NO_ARRAY, indices, true, group, bits, mode,
                sorted, stream,
            )
        })
    }

    /// The rows at `indices`, as floats of type `dtype`.
    pub(crate) fn rows(&self, indices: &Array, dtype: Dtype) -> Result<Array> {
        let take = |array: &Array| array.take_axis(indices, 0);
        let (codes, scales) = (take(&self.codes)?, take(&self.scales)?);
        let biases = self.biases.as_ref().map(take).transpose()?;
        let ([group, bits], mode) = (self.sizes(), self.mode.as_ptr());
        let (codes, scales, biases) = (codes.as_ptr(), scales.as_ptr(), optional(biases.as_ref()));
        let dtype = sys::mlx_optional_dtype { value: dtype.into(), has_value: true };
        // SAFETY: the handles are live, and the biases and the global scale may be null.
        operation(|result, stream| unsafe {
            sys::mlx_dequantize(
                result, codes, scales, biases, group, bits, mode, NO_ARRAY, dtype, stream,
            )
        })
    }
}

/// Adds one of our kernels to the graph, with float32 outputs of the given shapes.
///
/// `run` is called on MLX's CPU thread when an output is evaluated, with the row-major values of
/// each input. Inputs of another 32-bit type arrive as their bits. It must fill every output.
pub(crate) fn kernel<F>(inputs: &[&Array], shapes: &[[usize; 2]], run: F) -> Result<Vec<Array>>
where
    F: FnMut(&[&[f32]], &mut [&mut [f32]]) + Send + 'static,
{
    struct Payload<F> {
        run: F,
        inputs: Vec<usize>,
        outputs: Vec<usize>,
    }
    unsafe extern "C" fn call<F>(
        payload: *mut c_void,
        inputs: *const *const c_void,
        outputs: *const *mut c_void,
    ) where
        F: FnMut(&[&[f32]], &mut [&mut [f32]]),
    {
        // SAFETY: the shim passes our payload, on one thread, with a buffer of the recorded
        // length for each input and output. The outputs are newly allocated, so overlap nothing.
        let (run, inputs, mut outputs) = unsafe {
            let payload = &mut *payload.cast::<Payload<F>>();
            let input = |(at, &length)| {
                slice::from_raw_parts(not_null::<f32>((*inputs.add(at)).cast_mut()), length)
            };
            let output =
                |(at, &length)| slice::from_raw_parts_mut(not_null(*outputs.add(at)), length);
            let inputs: Vec<_> = payload.inputs.iter().enumerate().map(input).collect();
            (
                &mut payload.run,
                inputs,
                payload.outputs.iter().enumerate().map(output).collect::<Vec<_>>(),
            )
        };
        let _timing = crate::kernel_clock::start();
        if catch_unwind(AssertUnwindSafe(|| run(&inputs, &mut outputs))).is_err() {
            KERNEL_PANICKED.store(true, Ordering::Relaxed);
        }
    }
    unsafe extern "C" fn release<F>(payload: *mut c_void) {
        // SAFETY: the shim releases the box made below exactly once.
        drop(unsafe { Box::from_raw(payload.cast::<Payload<F>>()) });
    }

    assert!(inputs.iter().all(|input| input.item_size() == 4), "kernels take 32-bit inputs");
    let payload = Payload {
        run,
        inputs: inputs.iter().map(|input| input.size()).collect(),
        outputs: shapes.iter().map(|[rows, columns]| rows * columns).collect(),
    };
    let kernel = sys::exo_kernel {
        run: Some(call::<F>),
        drop: Some(release::<F>),
        payload: Box::into_raw(Box::new(payload)).cast(),
    };
    let inputs: Vec<_> = inputs.iter().map(|input| input.as_ptr()).collect();
    let shapes: Vec<_> = shapes.iter().copied().map(dims).collect();
    let mut outputs = vec![NO_ARRAY; shapes.len()];
    let stream = Stream::thread_local_or_default();
    // SAFETY: each list has the length given, and on success the output handles are ours.
    unsafe {
        let (into, shapes) = (outputs.as_mut_ptr(), shapes.as_ptr().cast());
        check(sys::exo_kernel_node(
            into,
            shapes,
            outputs.len(),
            inputs.as_ptr(),
            inputs.len(),
            kernel,
            stream.as_ptr(),
        ))?;
        Ok(outputs.into_iter().map(|output| Array::from_ptr(output)).collect())
    }
}

/// [`kernel`] with one output.
pub(crate) fn single_kernel(
    inputs: &[&Array],
    shape: [usize; 2],
    mut run: impl FnMut(&[&[f32]], &mut [f32]) + Send + 'static,
) -> Result<Array> {
    Ok(kernel(inputs, &[shape], move |inputs, outputs| run(inputs, outputs[0]))?.swap_remove(0))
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
