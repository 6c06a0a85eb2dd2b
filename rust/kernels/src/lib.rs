//! Threaded SIMD kernels over slices of `f32`. Knows nothing of MLX or of any one model.
//!
//! Each kernel is written once, against [`simd::Simd`], and compiled for every instruction set.
//! A row's result has the same bits whatever other rows are in its batch and however many
//! threads run, so batching, chunking and caching never change an answer.

mod attention;
mod conv;
mod elementwise;
mod experts;
mod gathered;
mod isa;
mod latent;
mod matmul;
mod matrix;
mod memory;
mod pool;
mod recurrent;
mod routing;
mod simd;
mod soft_cap;

pub use attention::{
    Attention, BlockIndexer, ChosenBlocks, KvPages, PackedHead, Rotation, Sequence,
};
pub use conv::{Conv, ConvBand, ConvKind, ConvNorm};
pub use elementwise::Activation;
pub use experts::{Mlp, Projection};
pub use gathered::RowPages;
pub use isa::{Isa, IsaError};
pub use latent::{Indexer, LatentAttention, LatentPages, Visible};
pub use matmul::Product;
pub use matmul::tiles::{TileShape, Tiles};
pub use matrix::{Float, FormatError, Matrix, Nested, Source};
pub use memory::Arena;
pub use recurrent::{
    RecurrentInputs, RecurrentParams, RecurrentSequence, RecurrentShape, RecurrentState, Rule,
};
pub use routing::{ExpertChoice, Routing, ScoringFunc};

/// An instruction set and the threads to run it on. Every kernel is a method of this type.
pub struct Cpu {
    isa: Isa,
    tiles: Option<matmul::tiles::TileKernels>,
    pool: pool::Pool,
}

impl Cpu {
    /// `threads` counts the caller, who takes part in every kernel.
    ///
    /// # Panics
    /// If this machine lacks `isa`.
    pub fn new(isa: Isa, threads: usize) -> Self {
        assert!(isa.is_available(), "this CPU has no {}", isa.name());
        let cpu = Self { isa, tiles: None, pool: pool::Pool::new(threads) };
        if isa == Isa::Amx { cpu.with_amx() } else { cpu }
    }

    /// Not `Amx` if that was asked for, but failed its trial.
    pub fn isa(&self) -> Isa {
        self.isa
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }
}
