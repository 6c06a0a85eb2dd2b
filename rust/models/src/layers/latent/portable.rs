//! The cache on its way between instances: for each token its latent, then the indexer's key.

use std::sync::Arc;

use exo_kernels::Cpu;
use mlx_rs::Dtype;

use super::Shape;
use super::with_kernels::Pages;
use crate::cache::{Shared, StateKey};
use crate::layers::kv::ArrayKv;
use crate::portable::{Incoming, Outgoing, Portable};
use crate::weights::Weights;
use crate::{Cache, CacheSpan, Result};

pub(super) enum Stored {
    Pages(Arc<Cpu>, StateKey<Shared<Pages>>),
    Buffer(Dtype, StateKey<ArrayKv>),
}

struct Latents {
    stored: Stored,
    token_width: usize,
    index_width: Option<usize>,
    exports: bool,
}

pub(super) fn declare(weights: &Weights, shape: Shape, stored: Stored) {
    weights.declare_portable(Latents {
        stored,
        token_width: shape.token_width(),
        index_width: shape.indexer.map(|indexer| indexer.width),
        exports: weights.is_first_rank(),
    });
}

impl Portable for Latents {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut Outgoing) -> Result<()> {
        match &self.stored {
            _ if !self.exports => {}
            Stored::Pages(_, key) => {
                let (pages, mut rows) = (cache.state(key).lock(), Vec::new());
                for position in span.tokens.clone() {
                    rows.extend(pages.tokens.read(position, self.token_width));
                    if let Some(width) = self.index_width {
                        rows.extend(pages.index_keys.read(position, width));
                    }
                }
                out.write(0, 0, &rows, Dtype::Float16);
            }
            Stored::Buffer(_, key) => {
                let [buffer] = cache.state(key).visible(span.tokens.start)?;
                out.write(0, 0, &ArrayKv::by_head(&buffer, span.tokens.len())?[0], buffer.dtype());
            }
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &Incoming) -> Result<()> {
        let (count, width) = (span.tokens.len(), self.token_width + self.index_width.unwrap_or(0));
        let rows = from.read(0, 0, count * width)?;
        match &self.stored {
            Stored::Pages(cpu, key) => {
                let mut pages = cache.state(key).lock();
                for (token, index_key) in
                    rows.chunks(width).map(|row| row.split_at(self.token_width))
                {
                    cpu.append_latent(&mut pages.tokens, token);
                    if self.index_width.is_some() {
                        cpu.append_latent(&mut pages.index_keys, index_key);
                    }
                }
                Ok(())
            }
            Stored::Buffer(dtype, key) => {
                let buffer = cache.state(key);
                buffer.append([ArrayKv::buffer(&rows, 1, count, *dtype)?], 0, 0)?;
                buffer.evaluate()
            }
        }
    }
}
