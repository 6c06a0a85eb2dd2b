//! What each part of an image model takes, and which files a rank needs.

use std::collections::BTreeSet;
use std::ops::Range;

use exo_types::generation::ImageSize;
use exo_types::{ImageProfile, LayerProfile, ModelProfile};

use super::component::{Component, Layout, StoredTensor};
use super::pipeline::Pipeline;
use super::plan::Grid;
use super::text_encoder::{T5Config, TextEncoderConfig, TowerConfig};
use super::transformer::TransformerConfig;
use super::vae::{VaeConfig, VaeKind};
use crate::header::Dtype;
use crate::layers::{AttentionConfig, FeedForwardConfig, LayerConfig, MixerConfig, MlpConfig};

/// The size of an activation in a profile.
const PROFILE_VALUE_BYTES: u64 = 2;

/// An edit's default size follows its input, and rounding each side can take it past a megapixel.
const LARGEST_FITTED: ImageSize = ImageSize::new(1088, 1056);

/// The least that MLX's attention takes where it has no fused kernel: scores and their softmax.
const UNFUSED_SCORE_VALUES: u64 = 2 << 21;

/// What a rank holds either all or none of.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    /// With any vision tower.
    TextEncoders,
    /// Without its encoder, unless the family edits.
    Vae,
    /// The transformer's layers before its blocks.
    Input,
    Block(usize),
    Output,
}

// Scratch is counted in values, which take 4 bytes on our kernels and usually 2 on MLX's operations.
impl TransformerConfig {
    /// Of the states that pass between blocks. `tokens` are text, picture and inputs together.
    pub fn state_values(&self, tokens: usize) -> u64 {
        tokens as u64 * self.hidden_size as u64
    }

    /// Of the keys and values that one block keeps for one prompt, for patched steps.
    pub fn kept_kv_values(&self, tokens: usize) -> u64 {
        2 * self.state_values(tokens)
    }

    /// For one block with its states, whose attention never holds all its scores.
    ///
    /// It counts every array that a block makes, since a GPU may have them all queued at once. Our
    /// kernels go through the rows in pieces, and take about a third of it.
    pub fn scratch_values(&self, tokens: usize) -> u64 {
        let mlp = 3 * tokens as u64 * self.intermediate_size as u64;
        16 * self.state_values(tokens) + mlp + UNFUSED_SCORE_VALUES
    }
}

impl VaeConfig {
    /// Of one band of a feature map. The VAE computes a band at a time.
    pub const BAND_VALUES: usize = 1 << 22;
    /// The temporaries of the bands in progress, or a block of attention's scores, in bands.
    pub const WORKING_BANDS: u64 = 32;

    /// Of the feature maps that decoding or encoding holds at once. A group norm needs all of its
    /// input first, so that is whole, and so is the connection around its residual block.
    pub fn map_values(&self, size: ImageSize) -> u64 {
        let is_qwen = self.kind == VaeKind::QwenImage;
        let of_level = |level: usize| {
            let width = self.decoder_widths[level].max(self.encoder_widths[level]);
            let channels = match self.decoder_widths.get(level + 1) {
                // A level of the decoder starts with what the upsampler before it gave.
                Some(&before) => (2 * width).max(if is_qwen { before / 2 } else { before }),
                // Attention has its input and output, and keys and values in float32.
                None => 8 * width,
            };
            (size.pixels() >> (2 * level)).saturating_mul(channels as u64)
        };
        (0..self.decoder_widths.len()).map(of_level).max().unwrap_or(0)
    }

    /// For decoding or encoding a picture.
    pub fn scratch_values(&self, size: ImageSize) -> u64 {
        let maps = self.map_values(size);
        maps.saturating_add(Self::WORKING_BANDS * maps.min(Self::BAND_VALUES as u64))
    }
}

/// What the size of an encoder layer's activations depends on.
struct EncoderLayer {
    hidden_size: usize,
    intermediate_size: usize,
    num_heads: usize,
    head_dim: usize,
}

impl EncoderLayer {
    /// Attention that is not fused works in blocks of about this many scores.
    const BLOCK_SCORES: u64 = 1 << 26;

    /// The residuals and their norms, the projections and their rotations, the steps of an unfused
    /// activation, and a block's scores with their softmax.
    fn scratch_values(self, tokens: u64) -> u64 {
        let all_heads = self.num_heads * self.head_dim;
        let per_token = 4 * self.hidden_size + 12 * all_heads + 4 * self.intermediate_size;
        let scores = (self.num_heads as u64 * tokens * tokens).min(Self::BLOCK_SCORES);
        tokens * per_token as u64 + 2 * scores
    }
}

impl TextEncoderConfig {
    /// The most that a prompt of so many ids takes at once. Float16 weights have float32
    /// activations, for which MLX also makes copies of one layer's matrices; those are not counted.
    pub fn scratch_values(&self, tokens: usize) -> u64 {
        let tokens = tokens as u64;
        let (layer, masks) = match self {
            // Each head has a position bias of its own.
            Self::ClipAndT5 { t5, .. } => {
                let T5Config { hidden_size, intermediate_size, num_heads, head_dim, .. } = *t5;
                (EncoderLayer { hidden_size, intermediate_size, num_heads, head_dim }, num_heads)
            }
            Self::Qwen25Vl { decoder, .. } | Self::Qwen3 { decoder, .. } => {
                let LayerConfig {
                    mixer: Some(MixerConfig::Attention(AttentionConfig { num_heads, head_dim, .. })),
                    feed_forward:
                        Some(FeedForwardConfig::Dense(MlpConfig { intermediate_size, .. })),
                } = decoder.layers[0]
                else {
                    unreachable!("Qwen2's and Qwen3's layers attend, and are dense");
                };
                let hidden_size = decoder.hidden_size;
                (EncoderLayer { hidden_size, intermediate_size, num_heads, head_dim }, 1)
            }
        };
        let mut most = layer.scratch_values(tokens) + masks as u64 * tokens * tokens;
        // One picture may be nearly all of the prompt.
        if let Self::Qwen25Vl { tower: Some(tower), .. } = self {
            let TowerConfig { hidden_size, intermediate_size, num_heads, merge_size, .. } = *tower;
            let head_dim = hidden_size / num_heads;
            let layer = EncoderLayer { hidden_size, intermediate_size, num_heads, head_dim };
            most = most.max(layer.scratch_values(tokens * merge_size.pow(2) as u64));
        }
        // The result, and the states or pictures that are kept for it.
        most + 2 * tokens * self.widths().0 as u64
    }
}

impl Pipeline {
    fn tensors(&self) -> impl Iterator<Item = (Part, &StoredTensor)> {
        self.components.iter().flat_map(move |(component, stored)| {
            stored.tensors.iter().map(move |(name, tensor)| {
                let part = match component {
                    Component::Transformer => self.config.transformer.part_of(name),
                    Component::TextEncoder | Component::TextEncoder2 => Some(Part::TextEncoders),
                    Component::Vae => Some(Part::Vae),
                };
                (part.expect("a tensor without a place is refused"), tensor)
            })
        })
    }

    /// Of the tensors that are read, as they are stored. Absent files count for nothing.
    pub fn weight_bytes(&self, part: Part) -> u64 {
        self.tensors().filter(|(of, _)| *of == part).map(|(_, tensor)| tensor.bytes()).sum()
    }

    /// Of all its tensors, spare ones included.
    pub fn stored_bytes(&self, component: Component) -> u64 {
        self.stored_bytes.get(&component).copied().unwrap_or(0)
    }

    /// Whether a rank with these blocks holds `part`. Only rank 0 `leads`.
    pub fn holds(&self, part: Part, blocks: &Range<usize>, leads: bool) -> bool {
        match part {
            Part::TextEncoders | Part::Vae => leads,
            Part::Input => blocks.start == 0,
            Part::Block(block) => blocks.contains(&block),
            Part::Output => blocks.end == self.config.transformer.num_blocks(),
        }
    }

    /// All that such a rank needs for [`Self::open`] and to load, as paths from the folder.
    pub fn files_of_rank(&self, blocks: &Range<usize>, leads: bool) -> BTreeSet<String> {
        let held = self.tensors().filter(|(part, _)| self.holds(*part, blocks, leads));
        let mut files: BTreeSet<_> = held.map(|(_, tensor)| tensor.file.clone()).collect();
        files.extend(self.config_files.iter().cloned());
        if leads {
            files.extend(self.tokenizer_files.iter().cloned());
        }
        // With neither config nor index, only the headers say what the model is.
        for stored in self.components.values() {
            if stored.layout == Layout::Mflux && !stored.is_indexed {
                files.extend(stored.files.iter().cloned());
            }
        }
        files
    }

    /// For placement, of one that [`Self::describe`] gave.
    pub fn profile(&self) -> ModelProfile {
        let (family, transformer) = (self.config.family, &self.config.transformer);
        let text_tokens = family.prompt.typical_tokens();
        let (pictures, size) =
            if family.edits.is_some() { (2, LARGEST_FITTED) } else { (1, ImageSize::DEFAULT) };
        let tokens = text_tokens + pictures * Grid::of(size).tokens();
        let ends_scratch = self.ends.as_ref().map_or(0, |(text_encoder, vae)| {
            text_encoder.scratch_values(text_tokens).max(vae.scratch_values(size))
        });
        let mut layers = vec![LayerProfile::default(); transformer.num_blocks()];
        for (part, tensor) in self.tensors() {
            if let Part::Block(block) = part {
                layers[block].bytes += tensor.bytes();
                layers[block].active_bytes += tensor.bytes();
            }
        }
        let is_float32 =
            |it: &StoredTensor| it.entry.as_ref().is_some_and(|it| it.dtype == Dtype::F32);
        let image = ImageProfile {
            text_encoder_bytes: self.weight_bytes(Part::TextEncoders),
            vae_bytes: self.weight_bytes(Part::Vae),
            tokens: tokens as u32,
            steps: family.steps[1],
            sync_steps: family.sync_steps,
            state_bytes: PROFILE_VALUE_BYTES * transformer.state_values(tokens),
            kept_kv_bytes: PROFILE_VALUE_BYTES * transformer.kept_kv_values(tokens),
            block_scratch_bytes: PROFILE_VALUE_BYTES * transformer.scratch_values(tokens),
            ends_scratch_bytes: PROFILE_VALUE_BYTES * ends_scratch,
            is_float32: self.components[&Component::Transformer].tensors.values().all(is_float32),
        };
        ModelProfile {
            layers,
            embedding_bytes: self.weight_bytes(Part::Input),
            head_bytes: self.weight_bytes(Part::Output),
            image: Some(image),
            ..ModelProfile::default()
        }
    }
}
