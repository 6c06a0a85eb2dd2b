//! The transformer that predicts a step's velocity, or one stage's blocks of it.
//!
//! A pass is [`Transformer::embed`] on the first stage, [`Transformer::block`] for each block in
//! turn, and [`Transformer::project`] on the last. The caller evaluates what they give.
//!
//! Its [`States`] are the step's vectors, the text's rows, the patch's, and then those of any inputs
//! or padding that go with the patch. None is empty.

mod block;
mod input;
mod kept;
mod output;
mod positions;
mod stream;
#[cfg(test)]
mod tests;
mod vectors;

use std::ops::Range;

use exo_checkpoint::diffusion::{Component, Pipeline, TransformerConfig};
use mlx_rs::{Array, Dtype};

use self::block::Block;
use self::input::Input;
pub use self::kept::KeptKv;
use self::output::Output;
pub use self::positions::Positions;
use super::loading::ComponentContext;
use super::{Conditioning, Geometry, Patch, States};
use crate::error::{Error, Result};
use crate::mlx::ffi;
use crate::ops::Backend;

/// What one pass starts from. The arrays may have any type of float.
#[derive(Clone, Copy)]
pub struct StepInputs<'a> {
    /// `[the patch's tokens, token_width]`.
    pub latents: &'a Array,
    /// `[tokens, token_width]` for each of an edit's inputs. Only [`Patch::Whole`] reads them.
    pub input_latents: &'a [Array],
    pub conditioning: &'a Conditioning,
    pub sigma: f32,
    /// The plan's `embedded_guidance`.
    pub guidance: Option<f32>,
}

pub struct Transformer {
    config: TransformerConfig,
    dtype: Dtype,
    weight_bytes: u64,
    first_block: usize,
    input: Option<Input>,
    blocks: Vec<Block>,
    output: Option<Output>,
}

impl Transformer {
    /// With the input layers if `blocks` start at the first, and the output layer if they end at the
    /// last.
    pub fn load(pipeline: &Pipeline, blocks: Range<usize>, backend: &Backend) -> Result<Self> {
        let config = &pipeline.config.transformer;
        let count = config.num_blocks();
        if blocks.start > blocks.end || blocks.end > count {
            return Err(Error::Split(format!("it has {count} blocks, so not {blocks:?}")));
        }
        let mut context =
            ComponentContext::new(pipeline, Component::Transformer, backend).without_float16();
        // Z-Image is published in float32, which would double its memory, though it runs in 16 bits.
        if backend.is_gpu() {
            context = context.in_bfloat16();
        }
        let root = context.root();
        let input = (blocks.start == 0).then(|| Input::load(&root, config)).transpose()?;
        let loaded = blocks.clone().map(|index| Block::load(&root, config, index));
        let loaded = loaded.collect::<Result<_>>()?;
        let output = (blocks.end == count).then(|| Output::load(&root, config)).transpose()?;
        Ok(Self {
            config: config.clone(),
            dtype: root.dtype(),
            weight_bytes: context.finish(|part| pipeline.holds(part, &blocks, false))?,
            first_block: blocks.start,
            input,
            blocks: loaded,
            output,
        })
    }

    pub fn blocks(&self) -> Range<usize> {
        self.first_block..self.first_block + self.blocks.len()
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weight_bytes
    }

    /// Of the states that it gives. It takes those of any type of float, as from another back end.
    pub fn dtype(&self) -> Dtype {
        self.dtype
    }

    /// Once for each prompt.
    pub fn positions(&self, geometry: &Geometry) -> Result<Positions> {
        Positions::new(&self.config, geometry)
    }

    /// Of each array of the states, which is the same before and after every block.
    pub fn state_shapes(&self, positions: &Positions, patch: &Patch) -> Result<Vec<[usize; 2]>> {
        let segments = positions.segments(patch)?;
        let rows = segments.iter().map(|segment| [segment.rows.len(), self.config.hidden_size]);
        Ok([vectors::shape(&self.config)].into_iter().chain(rows).collect())
    }

    pub fn embed(
        &self,
        inputs: StepInputs,
        positions: &Positions,
        patch: &Patch,
    ) -> Result<States> {
        let input = self.input.as_ref().ok_or_else(|| self.lacks("the input layers"))?;
        input.forward(&self.config, inputs, positions, patch).map(|arrays| States { arrays })
    }

    /// `index` counts from the model's first block.
    ///
    /// The whole picture fills `kept`, if that is given. A patch needs it filled: it overwrites its
    /// own keys and values there, and attends to all of them and to the text's.
    pub fn block(
        &self,
        index: usize,
        states: States,
        positions: &Positions,
        patch: &Patch,
        kept: Option<&mut KeptKv>,
    ) -> Result<States> {
        let block = index.checked_sub(self.first_block).and_then(|own| self.blocks.get(own));
        let block = block.ok_or_else(|| self.lacks(&format!("block {index}")))?;
        let mut arrays = self.checked(states, positions, patch)?;
        let kept = KeptKv::of_block(kept, index, positions, patch)?;
        let (vectors, hidden) = arrays.split_first_mut().expect("the shapes have been checked");
        block.forward(vectors, &positions.segments(patch)?, hidden, positions, kept)?;
        Ok(States { arrays })
    }

    /// The velocity `[the patch's tokens, token_width]` in float32, with the sign for
    /// `latents += (next_sigma - sigma) * velocity`.
    pub fn project(&self, states: States) -> Result<Array> {
        let output = self.output.as_ref().ok_or_else(|| self.lacks("the output layer"))?;
        let [vectors, _text, picture, ..] = &states.arrays[..] else {
            return Err(Error::Split("the states lack the picture's".into()));
        };
        let rows = picture.shape().first().map_or(1, |&rows| rows.max(1) as usize);
        output.forward(
            &fitted(vectors, vectors::shape(&self.config), self.dtype, "states")?,
            &fitted(picture, [rows, self.config.hidden_size], self.dtype, "states")?,
        )
    }

    /// They may have come from another rank.
    fn checked(&self, states: States, positions: &Positions, patch: &Patch) -> Result<Vec<Array>> {
        let (shapes, count) = (self.state_shapes(positions, patch)?, states.arrays.len());
        if count != shapes.len() {
            return Err(Error::Split(format!("{count} states came, not {}", shapes.len())));
        }
        let arrays = states.arrays.iter().zip(shapes);
        arrays.map(|(array, shape)| fitted(array, shape, self.dtype, "states")).collect()
    }

    fn lacks(&self, part: &str) -> Error {
        Error::Split(format!("the stage with blocks {:?} does not hold {part}", self.blocks()))
    }
}

/// `array` in the activations' type, so that it does not widen them, if it has this shape.
fn fitted(array: &Array, shape: [usize; 2], dtype: Dtype, what: &str) -> Result<Array> {
    if array.shape() != ffi::dims(shape) {
        let found = array.shape();
        return Err(Error::Split(format!("{what} of shape {found:?} came, not {shape:?}")));
    }
    Ok(array.as_dtype(dtype)?)
}
