//! A block of any family: each token goes through its stream, and all meet in the attention.

use std::ops::Range;

use exo_checkpoint::diffusion::{Architecture, BlockKind, TransformerConfig};
use mlx_rs::{Array, ops};

use super::kept::BlockKv;
use super::positions::{Kind, Positions, Segment};
use super::stream::Stream;
use crate::error::Result;
use crate::layers::Weights;
use crate::mlx::ffi;
use crate::ops::{AttentionShape, JointAttentionOp, Piece};

pub(super) struct Block {
    streams: Streams,
    attention: Box<dyn JointAttentionOp>,
    zero_cond_t: bool,
}

enum Streams {
    /// The text's, and that of everything else.
    Joint(Box<[Stream; 2]>),
    Single(Box<Stream>),
    /// The other tokens take no part.
    TextOnly(Box<Stream>),
    ImageOnly(Box<Stream>),
}

impl Block {
    pub(super) fn load(root: &Weights, config: &TransformerConfig, index: usize) -> Result<Self> {
        let (kind, prefix) = config.block(index);
        let weights = &root.at(prefix);
        let streams = match (kind, config.architecture) {
            (BlockKind::Joint, _) => Streams::Joint(Stream::joint(weights, config)?.into()),
            (BlockKind::NoiseRefiner, _) => {
                Streams::ImageOnly(Stream::sandwich(weights, config, true)?.into())
            }
            (BlockKind::Single, Architecture::ZImage) => {
                Streams::Single(Stream::sandwich(weights, config, true)?.into())
            }
            (BlockKind::Single, _) => Streams::Single(Stream::parallel(weights, config)?.into()),
        };
        Self::new(weights, config, streams)
    }

    /// Z-Image's.
    pub(super) fn context_refiner(weights: &Weights, config: &TransformerConfig) -> Result<Self> {
        let stream = Stream::sandwich(weights, config, false)?;
        Self::new(weights, config, Streams::TextOnly(stream.into()))
    }

    fn new(weights: &Weights, config: &TransformerConfig, streams: Streams) -> Result<Self> {
        // Unlike a matrix, it is never quantised.
        let stored = weights.float_type(match config.architecture {
            Architecture::ZImage => "attention.norm_q.weight",
            _ => "attn.norm_q.weight",
        })?;
        let shape = AttentionShape::new(config.num_heads, config.head_dim);
        let attention = weights.ops.joint_attention(weights, shape, stored);
        Ok(Self { streams, attention, zero_cond_t: config.zero_cond_t })
    }

    fn stream(&self, kind: Kind) -> Option<&Stream> {
        let is_text = kind == Kind::Text;
        match &self.streams {
            Streams::Joint(streams) => Some(&streams[usize::from(!is_text)]),
            Streams::Single(stream) => Some(stream),
            Streams::TextOnly(stream) => is_text.then_some(stream),
            Streams::ImageOnly(stream) => (!is_text).then_some(stream),
        }
    }

    /// Replaces `hidden`, which has an array for each segment.
    pub(super) fn forward(
        &self,
        vectors: &Array,
        segments: &[Segment],
        hidden: &mut [Array],
        positions: &Positions,
        mut kept: Option<&mut BlockKv>,
    ) -> Result<()> {
        let (mut queries, mut keys_and_values, mut started) = (Vec::new(), Vec::new(), Vec::new());
        for (segment, hidden) in segments.iter().zip(hidden) {
            let Some(stream) = self.stream(segment.kind) else { continue };
            let clean = self.zero_cond_t && segment.kind == Kind::Inputs;
            let modulation = stream.modulation(vectors, clean)?;
            let mut inputs = Vec::new();
            for rows in segment.pieces(self.attention.piece_rows()) {
                let input = ffi::narrow(hidden, 0, counted_from(segment.rows.start, &rows))?;
                let [query, key, value] = stream.project(&input, &modulation)?;
                queries.push(Piece { rows: rows.clone(), arrays: [query] });
                let fresh = Piece { rows, arrays: [key, value] };
                match &mut kept {
                    Some(kept) if segment.kind != Kind::Text => kept.write(fresh)?,
                    _ => keys_and_values.push(fresh),
                }
                inputs.push(input);
            }
            started.push((stream, modulation, inputs, hidden));
        }
        keys_and_values.extend(kept.iter().flat_map(|kept| kept.pieces()).cloned());

        let attended = self.attention.forward(&queries, &keys_and_values, &positions.rope)?;
        let mut attended = attended.iter();
        for (stream, modulation, inputs, hidden) in started {
            let pieces = inputs.iter().zip(&mut attended);
            let outputs =
                pieces.map(|(input, attended)| stream.finish(input, attended, &modulation));
            *hidden = ops::concatenate(&outputs.collect::<Result<Vec<_>>>()?, 0)?;
        }
        Ok(())
    }
}

fn counted_from(first: usize, rows: &Range<usize>) -> Range<usize> {
    rows.start - first..rows.end - first
}
