//! Models on disk and how they get there: checkpoints, model folders, the catalogue and
//! downloads. Never touches MLX or zenoh.

pub mod checkpoint;
