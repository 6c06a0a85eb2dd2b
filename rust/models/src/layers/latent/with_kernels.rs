//! The layer as one graph node. Queries always meet the latents themselves, so that a row's
//! result is the same in a prompt and in a reply.

use std::ops::Range;
use std::rc::Rc;
use std::sync::Arc;

use exo_kernels::{Cpu, LatentPages, Rotation, Visible};
use mlx_rs::Array;

use super::portable::{self, Stored};
use super::{INDEX_EPSILON, Inputs, Parts, Shape};
use crate::cache::{KernelState, Shared, StateKey};
use crate::layers::Rope;
use crate::layers::per_head::{PackedPerHead, StoredPerHead};
use crate::weights::Weights;
use crate::{Result, Step, ffi};

/// Rows that attend together. Each needs scratch of several latents for every head.
const BLOCK_ROWS: usize = 32;

pub(super) struct OnKernels {
    layer: Arc<Layer>,
    ropes: [Rc<Rope>; 2],
    cache: StateKey<Shared<Pages>>,
}

struct Layer {
    cpu: Arc<Cpu>,
    shape: Shape,
    norm: Vec<f32>,
    index_norm: Option<[Vec<f32>; 2]>,
    keys: PackedPerHead,
    values: PackedPerHead,
}

#[derive(Clone, Default)]
pub(super) struct Pages {
    pub(super) tokens: LatentPages,
    pub(super) index_keys: LatentPages,
}

impl KernelState for Pages {
    fn keep_first(&mut self, tokens: usize) -> Result<()> {
        self.tokens.truncate(tokens);
        self.index_keys.truncate(tokens);
        Ok(())
    }
}

impl OnKernels {
    pub(super) fn new(
        weights: &Weights,
        cpu: &Arc<Cpu>,
        parts: Parts,
        [keys, values]: &[StoredPerHead; 2],
    ) -> Result<Self> {
        let index_norm = match &parts.index_norm {
            Some([weight, bias]) => Some([ffi::to_floats(weight)?, ffi::to_floats(bias)?]),
            None => None,
        };
        let layer = Layer {
            cpu: Arc::clone(cpu),
            shape: parts.shape,
            norm: ffi::to_floats(&parts.norm)?,
            index_norm,
            keys: keys.pack(cpu)?,
            values: values.pack(cpu)?,
        };
        let cache = weights.declare_state(&parts.shape.costs(size_of::<u16>(), LatentPages::PAGE));
        portable::declare(weights, parts.shape, Stored::Pages(Arc::clone(cpu), cache.clone()));
        Ok(Self { layer: Arc::new(layer), ropes: parts.ropes, cache })
    }

    pub(super) fn forward(&self, inputs: &Inputs, step: &mut Step) -> Result<Array> {
        let (layer, states) = (Arc::clone(&self.layer), step.lend(&self.cache));
        let angles =
            self.ropes.each_ref().map(|rope| (rope.pairs(), rope.interleaved, rope.table(step)));
        let Inputs { queries, tokens, index_keys, contest } = inputs;
        let optional = index_keys.iter().chain(contest.iter().flatten());
        let arrays: Vec<_> = [queries, tokens].into_iter().chain(optional).collect();
        let width = layer.shape.heads * layer.shape.value_width;
        ffi::single_kernel(&arrays, [step.rows(), width], move |inputs, output| {
            let [rotation, index_rotation] =
                angles.each_ref().map(|(pairs, interleaved, table)| {
                    Some(Rotation { pairs: *pairs, interleaved: *interleaved, table })
                });
            let pass = Pass { layer: &layer, inputs, rotation, index_rotation };
            let (mut sequences, mut seen) = (states.lock(), Vec::new());
            for (rows, pages) in &mut sequences {
                let before = pages.tokens.tokens();
                rows.clone().for_each(|row| pass.remember(row, pages));
                let pages: &Pages = pages;
                seen.extend((1..=rows.len()).map(|count| (pages, before + count)));
            }
            let blocks = seen.chunks(BLOCK_ROWS).zip(output.chunks_mut(BLOCK_ROWS * width));
            for (first, (seen, output)) in (0..).step_by(BLOCK_ROWS).zip(blocks) {
                pass.attend(first..first + seen.len(), seen, output);
            }
        })
    }
}

struct Pass<'a> {
    layer: &'a Layer,
    /// The fields of [`Inputs`] that are set, in order.
    inputs: &'a [&'a [f32]],
    rotation: Option<Rotation<'a>>,
    index_rotation: Option<Rotation<'a>>,
}

impl Pass<'_> {
    fn remember(&self, row: usize, pages: &mut Pages) {
        let Layer { cpu, shape, norm, index_norm, .. } = self.layer;
        let mut token = vec![0.0; shape.token_width()];
        let given = &self.inputs[1][row * token.len()..][..token.len()];
        let (latent, positional) = token.split_at_mut(shape.latent_width);
        cpu.rms_norm(&given[..latent.len()], norm, shape.epsilon, latent);
        Rotation::copy(self.rotation, row, &given[latent.len()..], positional);
        cpu.append_latent(&mut pages.tokens, &token);

        let Some([weight, bias]) = index_norm else { return };
        let given = &self.inputs[2][row * weight.len()..][..weight.len()];
        let mean = given.iter().sum::<f32>() / given.len() as f32;
        let mut key: Vec<_> = given.iter().map(|value| value - mean).collect();
        let mut normal = vec![0.0; key.len()];
        cpu.rms_norm(&key, weight, INDEX_EPSILON, &mut normal);
        normal.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
        Rotation::copy(self.index_rotation, row, &normal, &mut key);
        cpu.append_latent(&mut pages.index_keys, &key);
    }

    /// The positions that each row keeps, unless all rows keep all of theirs.
    fn choose(&self, rows: Range<usize>, seen: &[(&Pages, usize)]) -> Option<Vec<Vec<u32>>> {
        let (indexer, &[_, _, _, given, weights]) = (self.layer.shape.indexer?, self.inputs) else {
            return None;
        };
        let heads = rows.start * indexer.heads..rows.end * indexer.heads;
        let mut queries = vec![0.0; heads.len() * indexer.width];
        for (head, query) in heads.clone().zip(queries.chunks_exact_mut(indexer.width)) {
            let given = &given[head * indexer.width..][..indexer.width];
            Rotation::copy(self.index_rotation, head / indexer.heads, given, query);
        }
        let keys: Vec<_> =
            seen.iter().map(|(pages, count)| Visible::First(&pages.index_keys, *count)).collect();
        Some(self.layer.cpu.choose_tokens(&indexer, &queries, &weights[heads], &keys))
    }

    /// `seen` has each row's pages, and how many of their tokens come no later than it.
    fn attend(&self, rows: Range<usize>, seen: &[(&Pages, usize)], output: &mut [f32]) {
        let Layer { cpu, shape, keys, values, .. } = self.layer;
        let Shape { heads, latent_width, key_width, positional_width, scale, .. } = *shape;
        let count = heads * rows.len();
        let (mut plain, mut positional) =
            (Vec::with_capacity(count * key_width), vec![0.0; count * positional_width]);
        for (at, positional) in positional.chunks_exact_mut(positional_width).enumerate() {
            let (head, row) = (at / rows.len(), rows.start + at % rows.len());
            let query = &self.inputs[0][(row * heads + head) * shape.query_width()..];
            plain.extend_from_slice(&query[..key_width]);
            Rotation::copy(self.rotation, row, &query[key_width..shape.query_width()], positional);
        }
        let chosen = self.choose(rows, seen);
        let visible = seen.iter().enumerate().map(|(row, (pages, count))| match &chosen {
            Some(chosen) => Visible::Chosen(&pages.tokens, &chosen[row]),
            None => Visible::First(&pages.tokens, *count),
        });
        let attention =
            exo_kernels::LatentAttention { heads, latent_width, positional_width, scale };
        let (queries, mut latents) = (keys.multiply(cpu, &plain), vec![0.0; count * latent_width]);
        let visible: Vec<_> = visible.collect();
        cpu.attend_latents(&attention, [&queries, &positional], &visible, &mut latents);
        values.multiply_into_rows(cpu, &latents, output);
    }
}
