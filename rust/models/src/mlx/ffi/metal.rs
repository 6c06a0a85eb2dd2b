//! Metal kernels of our own. The calls exist on every system, and fail where Metal does not.

use std::ffi::{CStr, CString};
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};

use mlx_rs::{Array, Dtype};
use mlx_sys as sys;

use super::lists::Owned;
use super::{check, dims, operation};
use crate::error::{Error, Result};

#[cfg(test)]
pub(crate) fn is_available() -> bool {
    let mut available = false;
    // SAFETY: it writes one value.
    unsafe { sys::mlx_metal_is_available(&raw mut available) == 0 && available }
}

/// A kernel's body. MLX writes the signature, from the arguments of each launch.
pub(crate) struct Program {
    pub(crate) name: &'static str,
    pub(crate) body: String,
    pub(crate) inputs: &'static [&'static CStr],
    pub(crate) outputs: &'static [&'static CStr],
}

pub(crate) struct Launch<'a> {
    pub(crate) inputs: &'a [&'a Array],
    pub(crate) outputs: &'a [([usize; 2], Dtype)],
    /// In threads. The first axis is a whole number of SIMD groups.
    pub(crate) grid: [usize; 3],
    /// Threads in a thread group, all along the first axis.
    pub(crate) threads: usize,
}

pub(crate) trait Kernel {
    fn launch(&self, launch: &Launch) -> Result<Vec<Array>>;
}

/// Metal compiles the source when a launch is first evaluated, and reports faults in it then.
pub(crate) fn compile(program: &Program) -> Result<Box<dyn Kernel>> {
    let text = |text: &str| CString::new(text).map_err(|error| Error::Mlx(error.to_string()));
    // MLX keeps one compiled kernel under each name.
    let variant = BuildHasherDefault::<DefaultHasher>::new().hash_one(&program.body);
    let (name, body) = (text(&format!("exo_{}_{variant:x}", program.name))?, text(&program.body)?);
    let [inputs, outputs] = [program.inputs, program.outputs].map(|names| {
        let mut names: Vec<_> = names.iter().map(|name| name.as_ptr()).collect();
        // SAFETY: the list holds that many C strings, which MLX copies.
        let list = unsafe { sys::mlx_vector_string_new_data(names.as_mut_ptr(), names.len()) };
        Owned(list, sys::mlx_vector_string_free)
    });
    let (name, body, header) = (name.as_ptr(), body.as_ptr(), c"".as_ptr());
    // SAFETY: the lists and C strings outlive the call, and MLX copies them.
    let kernel = unsafe {
        sys::mlx_fast_metal_kernel_new(name, inputs.0, outputs.0, body, header, true, false)
    };
    check(kernel.ctx.is_null().into())?;
    Ok(Box::new(Owned(kernel, sys::mlx_fast_metal_kernel_free)))
}

impl Kernel for Owned<sys::mlx_fast_metal_kernel, ()> {
    fn launch(&self, launch: &Launch) -> Result<Vec<Array>> {
        let arrays: Vec<_> = launch.inputs.iter().map(|input| input.as_ptr()).collect();
        let ([x, y, z], [threads]) = (dims(launch.grid), dims([launch.threads]));
        let stream = mlx_rs::Stream::thread_local_or_default();
        // SAFETY: the handles are live, and each list has the length given. The kernel's own
        // reads and writes are in bounds if the launch has the shapes that its program expects.
        unsafe {
            let config = sys::mlx_fast_metal_kernel_config_new();
            let config = Owned(config, sys::mlx_fast_metal_kernel_config_free);
            for &(shape, dtype) in launch.outputs {
                let shape = dims(shape);
                check(sys::mlx_fast_metal_kernel_config_add_output_arg(
                    config.0,
                    shape.as_ptr(),
                    shape.len(),
                    dtype.into(),
                ))?;
            }
            check(sys::mlx_fast_metal_kernel_config_set_grid(config.0, x, y, z))?;
            check(sys::mlx_fast_metal_kernel_config_set_thread_group(config.0, threads, 1, 1))?;
            let inputs = sys::mlx_vector_array_new_data(arrays.as_ptr(), arrays.len());
            let inputs = Owned(inputs, sys::mlx_vector_array_free);
            let mut outputs = Owned(sys::mlx_vector_array_new(), sys::mlx_vector_array_free);
            let into = &raw mut outputs.0;
            check(sys::mlx_fast_metal_kernel_apply(
                into,
                self.0,
                inputs.0,
                config.0,
                stream.as_ptr(),
            ))?;
            let output =
                |at| operation(|result, _| sys::mlx_vector_array_get(result, outputs.0, at));
            (0..launch.outputs.len()).map(output).collect()
        }
    }
}
