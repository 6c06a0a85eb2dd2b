//! Sampling as operations in MLX's graph, so that a GPU never waits for the host.
//!
//! Each stage is one set of operations for all of a step's rows, with their settings as arrays,
//! and is left out if no row needs it.

mod draw;
mod logprobs;
mod masks;
mod penalties;
mod top;

use std::rc::Rc;

use exo_models::ffi::{dim, dims};
use mlx_rs::{Array, Dtype};

use self::draw::Settings;
use self::logprobs::Logprobs;
pub(super) use self::logprobs::score;
use self::masks::Masks;
use self::penalties::Penalties;
use super::sequence::Row;
use super::token::DeviceTokens;
use crate::error::Result;
use crate::protocol::Sample;

/// Collects what the rows of one array of logits ask for.
pub(super) struct Batch<'a> {
    /// `[rows, vocab_size]`.
    logits: &'a Array,
    penalties: Penalties,
    masks: Masks,
    settings: Vec<Settings>,
    /// The rows that want log-probabilities, and of how many of the likeliest tokens.
    top_logprobs: Vec<(usize, usize)>,
}

impl<'a> Batch<'a> {
    pub(super) fn new(logits: &'a Array) -> Self {
        let [_, vocab_size] = shape(logits);
        Self {
            logits,
            penalties: Penalties::default(),
            masks: Masks::new(vocab_size),
            settings: Vec::new(),
            top_logprobs: Vec::new(),
        }
    }

    pub(super) fn num_rows(&self) -> usize {
        self.settings.len()
    }

    pub(super) fn push(&mut self, row: &Row) {
        let [_, vocab_size] = shape(self.logits);
        let number = self.num_rows();
        self.penalties.push(row, dim(number * vocab_size) as u32);
        self.masks.push(row.mask);
        self.settings.push(Settings::of(row, vocab_size));
        self.top_logprobs.extend(row.top_logprobs.map(|count| (number, count)));
    }

    pub(super) fn draw(self) -> Result<Draws> {
        assert_eq!(self.num_rows(), shape(self.logits)[0], "every row has been described");
        let adjusted = self.masks.apply(self.penalties.apply(self.logits)?)?;
        let (tokens, largest) = draw::draw(&adjusted, &self.settings)?;
        let mut logprobs = None;
        if let Some(count) = self.top_logprobs.iter().map(|&(_, count)| count).max() {
            // They are the model's own, before any setting.
            let rows: Vec<_> = self.top_logprobs.iter().map(|&(row, _)| row).collect();
            let logits = take_rows(self.logits, &rows)?.as_dtype(Dtype::Float32)?;
            logprobs = Some(Logprobs::new(&logits, &take_rows(&tokens, &rows)?, count)?);
        }
        let tokens = Rc::new(DeviceTokens::new(tokens));
        Ok(Draws { tokens, largest, logprobs, top_logprobs: self.top_logprobs })
    }
}

/// A token for each row, which may still be computing.
pub(super) struct Draws {
    pub(super) tokens: Rc<DeviceTokens>,
    /// Of each row's adjusted logits. MLX's maximum passes a NaN on, which its argmax does not.
    largest: Array,
    /// For the rows of `top_logprobs`.
    logprobs: Option<Logprobs>,
    top_logprobs: Vec<(usize, usize)>,
}

impl Draws {
    pub(super) fn arrays(&self) -> Vec<&Array> {
        let logprobs = self.logprobs.iter().flat_map(Logprobs::arrays);
        [&self.tokens.array, &self.largest].into_iter().chain(logprobs).collect()
    }

    /// `None` for a row whose logits were not numbers. Its arrays must have been evaluated.
    pub(super) fn read(&self) -> Result<Vec<Option<Sample>>> {
        let tokens = self.tokens.read()?;
        let sample = |(&token, largest): (&u32, &f32)| {
            largest.is_finite().then(|| Sample { token, logprobs: Vec::new(), rank: None })
        };
        let mut samples: Vec<_> = tokens.iter().zip(self.largest.as_slice()).map(sample).collect();
        if let Some(logprobs) = &self.logprobs {
            let asked = self.top_logprobs.iter().map(|&(row, count)| (tokens[row], count));
            for (&(row, _), logprobs) in self.top_logprobs.iter().zip(logprobs.read(asked)) {
                let both = samples[row].take().zip(logprobs);
                samples[row] = both.map(|(sample, logprobs)| Sample { logprobs, ..sample });
            }
        }
        Ok(samples)
    }
}

fn shape(matrix: &Array) -> [usize; 2] {
    [matrix.dim(0) as usize, matrix.dim(1) as usize]
}

/// mlx-rs does not export its own trait for this.
trait Element: Sized {
    fn array(values: &[Self], shape: &[i32]) -> Array;
}

impl Element for u32 {
    fn array(values: &[Self], shape: &[i32]) -> Array {
        Array::from_slice(values, shape)
    }
}

impl Element for f32 {
    fn array(values: &[Self], shape: &[i32]) -> Array {
        Array::from_slice(values, shape)
    }
}

fn vector<T: Element>(values: &[T]) -> Array {
    T::array(values, &[dim(values.len())])
}

/// `[rows, 1]`, which broadcasts along the vocabulary.
fn column<T: Element>(values: impl Iterator<Item = T>) -> Array {
    let values: Vec<_> = values.collect();
    T::array(&values, &dims([values.len(), 1]))
}

/// It adds nothing to the graph if `rows` are all of them, in order.
fn take_rows(array: &Array, rows: &[usize]) -> Result<Array> {
    if rows.iter().copied().eq(0..array.dim(0) as usize) {
        return Ok(array.clone());
    }
    let rows: Vec<_> = rows.iter().map(|&row| row as u32).collect();
    Ok(array.take_axis(vector(&rows), 0)?)
}
