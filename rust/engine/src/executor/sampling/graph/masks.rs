//! Grammars' masks, which are uploaded as bits and widened on the device.

use exo_models::ffi::{dims, narrow};
use mlx_rs::{Array, Dtype, ops};

use super::take_rows;
use crate::error::Result;

/// The eight bits of every byte, lowest first.
const BITS: [[bool; 8]; 256] = {
    let mut bits = [[false; 8]; 256];
    let mut index = 0;
    while index < 256 * 8 {
        bits[index / 8][index % 8] = (index / 8) >> (index % 8) & 1 == 1;
        index += 1;
    }
    bits
};

pub(super) struct Masks {
    vocab_size: usize,
    /// One mask after another.
    bytes: Vec<u8>,
    /// Each row's number among them.
    numbers: Vec<Option<usize>>,
}

impl Masks {
    pub(super) fn new(vocab_size: usize) -> Self {
        Self { vocab_size, bytes: Vec::new(), numbers: Vec::new() }
    }

    fn bytes_per_mask(&self) -> usize {
        self.vocab_size.div_ceil(8)
    }

    fn num_masks(&self) -> usize {
        self.bytes.len() / self.bytes_per_mask()
    }

    pub(super) fn push(&mut self, mask: Option<&[u32]>) {
        self.numbers.push(mask.map(|_| self.num_masks()));
        if let Some(mask) = mask {
            let end = self.bytes.len() + self.bytes_per_mask();
            self.bytes.extend(mask.iter().flat_map(|word| word.to_le_bytes()));
            // A padded head has more logits than there are tokens.
            self.bytes.resize(end, 0);
        }
    }

    pub(super) fn apply(mut self, logits: Array) -> Result<Array> {
        if self.bytes.is_empty() {
            return Ok(logits);
        }
        // The unconstrained rows share one more mask, which allows everything.
        let shared = self.num_masks();
        if self.numbers.contains(&None) {
            self.bytes.resize((shared + 1) * self.bytes_per_mask(), u8::MAX);
        }
        let numbers: Vec<_> = self.numbers.iter().map(|number| number.unwrap_or(shared)).collect();
        let bytes =
            Array::from_slice(&self.bytes, &dims([self.num_masks(), self.bytes_per_mask()]));
        let bytes = take_rows(&bytes.as_dtype(Dtype::Uint32)?, &numbers)?;
        let bits = Array::from_slice(BITS.as_flattened(), &[256, 8]).take_axis(bytes, 0)?;
        let allowed = narrow(&bits.flatten(1, 2)?, 1, 0..self.vocab_size)?;
        Ok(ops::select(allowed, logits, Array::from_f32(f32::NEG_INFINITY))?)
    }
}
