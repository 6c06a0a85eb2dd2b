//! Times blocks of an image model's transformer, for `tests/bench/images_block.py`.
//!
//! `image_block FOLDER THREADS TEXT_TOKENS GRID_SIDE BLOCK` runs the block once for each line of its
//! input, and answers with the seconds that it took.

use std::time::Instant;

use exo_checkpoint::diffusion::Pipeline;
use exo_models::diffusion::{Geometry, Grid, Patch, States, Transformer};
use exo_models::{Backend, Location, ffi};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut arguments = std::env::args().skip(1);
    let pipeline = Pipeline::open(arguments.next().ok_or("it needs a folder")?)?;
    let numbers = arguments.map(|it| it.parse()).collect::<Result<Vec<usize>, _>>()?;
    let [threads, text_tokens, side, index] = numbers[..] else {
        return Err("it needs the threads, the text's tokens, the grid's side and a block".into());
    };
    let location = Location::in_checkout().ok_or("MLX is not installed in .venv")?;
    let backend = Backend::start(&location, Some(threads))?;
    let transformer = Transformer::load(&pipeline, index..index + 1, &backend)?;

    let grid = Grid { rows: side, columns: side };
    let positions = transformer.positions(&Geometry { text_tokens, grid, input_grids: vec![] })?;
    let (mut arrays, key) = (Vec::new(), mlx_rs::random::key(0)?);
    for shape in transformer.state_shapes(&positions, &Patch::Whole)? {
        let noise = mlx_rs::random::normal::<f32>(&ffi::dims(shape), None, None, &key)?;
        arrays.push(noise.as_dtype(transformer.dtype())?);
    }
    ffi::evaluate(&arrays)?;

    for line in std::io::stdin().lines() {
        line?;
        let (states, began) = (States { arrays: arrays.clone() }, Instant::now());
        ffi::evaluate(&transformer.block(index, states, &positions, &Patch::Whole, None)?.arrays)?;
        println!("{}", began.elapsed().as_secs_f64());
    }
    Ok(())
}
