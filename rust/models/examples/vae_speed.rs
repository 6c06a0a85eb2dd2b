//! Times a pipeline's VAE, for `tests/bench/images_vae.py`:
//! `cargo run --release -p exo-models --example vae_speed FOLDER THREADS SIDE LATENTS PICTURE`.
//!
//! It decodes the float32 tokens in the file LATENTS, writes the bytes to PICTURE, and encodes them.

use std::time::Instant;
use std::{env, fs};

use exo_checkpoint::diffusion::Pipeline;
use exo_models::diffusion::{Grid, Vae};
use exo_models::{Backend, Location, ffi};
use exo_types::generation::ImageSize;
use mlx_rs::{Array, memory};
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

fn main() -> Result<()> {
    let arguments: Vec<_> = env::args().skip(1).collect();
    let [folder, threads, side, latents, picture] = &arguments[..] else {
        return Err("the arguments are FOLDER THREADS SIDE LATENTS PICTURE".into());
    };
    let location = Location::in_checkout().ok_or("MLX is not installed in .venv")?;
    let backend = Backend::start(&location, Some(threads.parse()?))?;
    let pipeline = Pipeline::open(folder)?;
    let vae = Vae::load(&pipeline, &backend)?;
    let size = ImageSize::new(side.parse()?, side.parse()?);
    let (grid, bytes) = (Grid::of(size), fs::read(latents)?);
    let values: Vec<_> = bytes.as_chunks().0.iter().map(|&it| f32::from_le_bytes(it)).collect();
    let shape = ffi::dims([grid.tokens(), values.len() / grid.tokens()]);

    let mut decoding = vae.start_decoding(&Array::from_slice(&values, &shape), grid)?;
    let (pixels, decode) = measure(|| vae.advance_decoding(&mut decoding))?;
    drop(decoding);
    fs::write(picture, &pixels.values)?;
    let mut encoding = vae.start_encoding(&pixels)?;
    let (_, encode) = measure(|| vae.advance_encoding(&mut encoding))?;

    let (backend, values) = (backend.to_string(), pipeline.vae()?.scratch_values(size));
    let report =
        json!({"backend": backend, "scratch_values": values, "decode": decode, "encode": encode});
    println!("{report}");
    Ok(())
}

fn measure<T>(mut advance: impl FnMut() -> exo_models::Result<Option<T>>) -> Result<(T, Value)> {
    memory::reset_peak_memory()?;
    let (before, began, mut longest) = (memory::active_memory()?, Instant::now(), 0.0_f64);
    loop {
        let piece = Instant::now();
        let result = advance()?;
        longest = longest.max(piece.elapsed().as_secs_f64());
        if let Some(result) = result {
            let (seconds, bytes) = (began.elapsed().as_secs_f64(), memory::peak_memory()? - before);
            return Ok((result, json!({"seconds": seconds, "bytes": bytes, "piece": longest})));
        }
    }
}
