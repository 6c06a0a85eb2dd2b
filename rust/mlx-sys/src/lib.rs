//! MLX's C API, loaded at run time from an official MLX wheel.
//!
//! This crate replaces the published `mlx-sys` for mlx-rs. Nothing links to MLX, so a program
//! starts without it and one build serves the CPU, Metal and CUDA wheels. Call [`load`] before
//! any other function.

mod library;

pub use bindings::*;
pub use library::{LoadError, Location, load};

#[allow(nonstandard_style, clippy::all, clippy::undocumented_unsafe_blocks)]
mod bindings {
    include!(concat!(env!("OUT_DIR"), "/bindings.rs"));
}

/// mlx-rs seeds its global random state from this Apple function.
#[cfg(not(target_vendor = "apple"))]
#[unsafe(no_mangle)] // No other library defines the name off Apple's systems.
extern "C" fn mach_approximate_time() -> u64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as u64)
}
