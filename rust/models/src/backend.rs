//! What computes: our kernels, or MLX's own operations.

use std::env;
use std::fmt;
use std::num::NonZero;
use std::sync::Arc;
use std::thread::available_parallelism;

use exo_kernels::{Cpu, Isa};
use mlx_rs::{Device, DeviceType, memory};

use crate::{Location, Result, ffi};

/// Freed buffers that MLX may keep for reuse. Its default is all of the machine's memory.
const GPU_BUFFER_CACHE: usize = 1 << 30;
const CPU_BUFFER_CACHE: usize = 64 << 20;

#[derive(Clone)]
pub enum Backend {
    /// Our kernels inside MLX's graph, with activations in float32.
    Kernels(Arc<Cpu>),
    /// MLX's operations, with activations in the model's own type.
    Mlx { gpu: bool },
}

impl Backend {
    /// Loads MLX and takes its GPU if it has one. Otherwise `EXO_CPU_KERNELS` decides.
    pub fn start(location: &Location, threads: Option<usize>) -> Result<Self> {
        Self::with_setting(location, &env::var("EXO_CPU_KERNELS").unwrap_or_default(), threads)
    }

    /// `kernels` is `on` or empty, `off`, or the name of an instruction set.
    pub fn with_setting(
        location: &Location,
        kernels: &str,
        threads: Option<usize>,
    ) -> Result<Self> {
        ffi::start(location)?;
        if matches!(Device::try_default()?.get_type()?, DeviceType::Gpu) {
            memory::set_cache_limit(GPU_BUFFER_CACHE)?;
            // Unwired weights are paged out between steps, which slows large models severalfold.
            let wanted =
                !env::var("EXO_WIRE_MEMORY").is_ok_and(|value| value.eq_ignore_ascii_case("false"));
            if let Some(bytes) = ffi::recommended_working_set().filter(|_| wanted) {
                memory::set_wired_limit(bytes)?;
            }
            return Ok(Self::Mlx { gpu: true });
        }
        memory::set_cache_limit(CPU_BUFFER_CACHE)?;
        let isa = match kernels.trim().to_ascii_lowercase().as_str() {
            "off" => return Ok(Self::Mlx { gpu: false }),
            "" | "on" => Isa::best(),
            name => name.parse()?,
        };
        let threads = threads.unwrap_or_else(|| available_parallelism().map_or(1, NonZero::get));
        Ok(Self::Kernels(Arc::new(Cpu::new(isa, threads))))
    }

    pub fn is_gpu(&self) -> bool {
        matches!(self, Self::Mlx { gpu: true })
    }
}

impl fmt::Display for Backend {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Kernels(cpu) => {
                write!(formatter, "{} kernels, {} threads", cpu.isa().name(), cpu.threads())
            }
            Self::Mlx { gpu: true } => formatter.write_str("MLX on the GPU"),
            Self::Mlx { gpu: false } => formatter.write_str("MLX on the CPU"),
        }
    }
}
