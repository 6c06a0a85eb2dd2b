//! Our CPU kernels as nodes of MLX's graph.

use std::ffi::c_void;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::slice;
use std::sync::atomic::Ordering;

use mlx_rs::{Array, Stream};
use mlx_sys as sys;

use super::{KERNEL_PANICKED, NO_ARRAY, check, dims, not_null};
use crate::error::Result;
use crate::mlx::kernel_clock;

/// Adds one of our kernels to the graph, with float32 outputs of the given shapes.
///
/// `run` is called when an output is evaluated, with the row-major values of each input: by
/// [`super::evaluate`] on its own thread, and otherwise on MLX's. Inputs of another 32-bit type
/// arrive as their bits. It must fill every output.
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
        let _timing = kernel_clock::start();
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

/// Runs the kernels that `arrays` depend on, on this thread.
pub(super) fn run_kernels(arrays: &[&Array]) -> Result<()> {
    let handles: Vec<_> = arrays.iter().map(|array| array.as_ptr()).collect();
    // SAFETY: the list has the length given, and its handles are live.
    check(unsafe { sys::exo_run_kernels(handles.as_ptr(), handles.len()) })
}
