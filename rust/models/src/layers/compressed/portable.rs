//! The cache on its way between instances: the pool's new entries, and the last rows of `recent`.

use std::ops::Range;
use std::sync::Arc;

use exo_kernels::{Cpu, RowPages};
use mlx_rs::Dtype;

use super::CompressedShape;
use super::with_kernels::Pages;
use super::with_mlx::Buffers;
use crate::cache::{Shared, StateKey};
use crate::layers::kv::ArrayKv;
use crate::portable::{Incoming, Outgoing, Portable};
use crate::weights::Weights;
use crate::{Cache, CacheSpan, Result};

const RECENT: u32 = 0;
const POOL: u32 = 1;

pub(super) enum Stored {
    Pages(Arc<Cpu>, StateKey<Shared<Pages>>),
    Buffers(Dtype, StateKey<Buffers>),
}

struct Lists {
    shape: CompressedShape,
    stored: Stored,
    exports: bool,
}

pub(super) fn declare(weights: &Weights, shape: &CompressedShape, stored: Stored) {
    weights.declare_portable(Lists {
        shape: shape.clone(),
        stored,
        exports: weights.is_first_rank(),
    });
}

impl Lists {
    /// Each list that the span adds to, with its new rows and their width.
    fn additions(&self, span: &CacheSpan) -> impl Iterator<Item = (u32, Range<usize>, usize)> {
        let shape = &self.shape;
        let entries = shape.entries(span.tokens.start)..shape.entries(span.tokens.end);
        let recent = (RECENT, span.within(Some(shape.reach())), shape.recent_width());
        [recent, (POOL, entries, shape.entry_width())]
            .into_iter()
            .filter(|(_, rows, _)| !rows.is_empty())
    }
}

impl Portable for Lists {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut Outgoing) -> Result<()> {
        for (list, rows, _) in self.additions(span).filter(|_| self.exports) {
            match &self.stored {
                Stored::Pages(_, key) => {
                    let (pages, mut values) = (cache.state(key).lock(), Vec::new());
                    for row in rows {
                        values.extend(
                            if list == POOL { &pages.pool } else { &pages.recent }.row(row),
                        );
                        if let Some(indexer) = self.shape.indexer.filter(|_| list == POOL) {
                            values.extend(pages.index_keys.read(row, indexer.width));
                        }
                    }
                    out.write(list, 0, &values, Dtype::Float32);
                }
                Stored::Buffers(_, key) => {
                    let Buffers { recent, pool, .. } = cache.state(key);
                    let [buffer] = if list == POOL { pool } else { recent }.visible(rows.start)?;
                    out.write(list, 0, &ArrayKv::by_head(&buffer, rows.len())?[0], buffer.dtype());
                }
            }
        }
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &Incoming) -> Result<()> {
        for (list, rows, width) in self.additions(span) {
            let values = from.read(list, 0, rows.len() * width)?;
            match &self.stored {
                Stored::Pages(cpu, key) => {
                    let pages = &mut *cache.state(key).lock();
                    pages.ratio = self.shape.ratio;
                    if list == RECENT {
                        if pages.recent.rows() != rows.start {
                            pages.recent = RowPages::starting_at(rows.start);
                        }
                        values.chunks(width).for_each(|row| pages.recent.push(row));
                        continue;
                    }
                    for (entry, key) in
                        values.chunks(width).map(|it| it.split_at(self.shape.head_width))
                    {
                        pages.pool.push(entry);
                        if !key.is_empty() {
                            cpu.append_latent(&mut pages.index_keys, key);
                        }
                    }
                }
                Stored::Buffers(dtype, key) => {
                    let Buffers { recent, pool, ratio } = cache.state(key);
                    *ratio = self.shape.ratio;
                    let buffer = if list == POOL { pool } else { recent };
                    buffer.skip_to(rows.start);
                    buffer.append(
                        [ArrayKv::buffer(&values, 1, rows.len(), *dtype)?],
                        rows.start,
                        0,
                    )?;
                    buffer.evaluate()?;
                }
            }
        }
        Ok(())
    }
}
