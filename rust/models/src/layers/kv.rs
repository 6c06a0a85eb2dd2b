//! Keys and values of earlier tokens, in the form that each back end reads fastest.

use std::sync::Arc;

use exo_kernels::KvPages;
use mlx_rs::{Array, ops};
use parking_lot::Mutex;

use crate::cache::State;
use crate::{Result, ffi};

/// Shared with the graph node that appends to it during evaluation.
#[derive(Default)]
pub(super) struct PagedKv(pub(super) Arc<Mutex<KvPages>>);

impl PagedKv {
    pub(super) const BLOCK: usize = 64;
}

impl State for PagedKv {
    fn fork(&self) -> Box<dyn State> {
        Box::new(Self(Arc::new(Mutex::new(self.0.lock().clone()))))
    }

    fn truncate(&mut self, tokens: usize) -> Result<()> {
        self.0.lock().truncate(tokens);
        Ok(())
    }
}

/// The axis of tokens in `[1, heads, tokens, width]`.
const TOKENS: usize = 2;

/// Buffers with room to spare, so that a token is written in place and nothing is copied.
#[derive(Clone, Default)]
pub(super) struct ArrayKv {
    buffers: Option<[Array; 2]>,
    /// The position of the buffers' first token, which moves up under a sliding window.
    first: usize,
    length: usize,
}

impl ArrayKv {
    pub(super) const BLOCK: usize = 256;

    /// Appends `[keys, values]`, and returns those from position `from` on. Positions before
    /// `kept` may be forgotten.
    pub(super) fn append(
        &mut self,
        new: [Array; 2],
        from: usize,
        kept: usize,
    ) -> Result<[Array; 2]> {
        let count = new[0].shape()[TOKENS] as usize;
        let [keys, values] = match self.buffers.take() {
            Some(buffers) if self.length + count <= buffers[0].shape()[TOKENS] as usize => buffers,
            old => {
                let dropped = kept.saturating_sub(self.first).min(self.length);
                let kept = dropped..self.length;
                (self.first, self.length) = (self.first + dropped, kept.len());
                let room = (self.length + count).next_multiple_of(Self::BLOCK) - self.length;
                let grow = |index: usize| -> Result<Array> {
                    let mut shape = new[index].shape().to_vec();
                    shape[TOKENS] = ffi::dim(room);
                    let empty = ops::zeros_dtype(&shape, new[index].dtype())?;
                    let Some(old) = &old else { return Ok(empty) };
                    Ok(ops::concatenate(
                        &[ffi::narrow(&old[index], TOKENS, kept.clone())?, empty],
                        TOKENS as i32,
                    )?)
                };
                [grow(0)?, grow(1)?]
            }
        };
        let write = |buffer: Array, new| ffi::overwrite(&buffer, TOKENS, self.length, new);
        let [keys, values] = [write(keys, &new[0])?, write(values, &new[1])?];
        self.length += count;
        let visible = |buffer| ffi::narrow(buffer, TOKENS, from - self.first..self.length);
        let visible = [visible(&keys)?, visible(&values)?];
        self.buffers = Some([keys, values]);
        Ok(visible)
    }
}

impl State for ArrayKv {
    fn fork(&self) -> Box<dyn State> {
        Box::new(self.clone())
    }

    fn truncate(&mut self, tokens: usize) -> Result<()> {
        self.first = self.first.min(tokens);
        self.length = self.length.min(tokens - self.first);
        // A fork's first write copies its buffers, so they should be no longer than it needs.
        let needed = (self.length + 1).next_multiple_of(Self::BLOCK);
        for buffer in self.buffers.iter_mut().flatten() {
            if buffer.shape()[TOKENS] as usize > needed + Self::BLOCK {
                *buffer = ffi::narrow(buffer, TOKENS, 0..needed)?;
            }
        }
        Ok(())
    }
}
