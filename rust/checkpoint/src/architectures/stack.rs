//! What an architecture makes of its config.

use crate::family::Family;
use crate::keys::Result;
use crate::layers::{AttentionConfig, LayerConfig, MixerConfig};
use crate::wiring::Wiring;

pub(crate) struct Stack {
    pub(crate) family: Family,
    pub(crate) wiring: Wiring,
    pub(crate) norm_eps: f32,
    pub(crate) layers: Vec<LayerConfig>,
    pub(crate) draft_layer: Option<LayerConfig>,
}

impl Stack {
    /// `layer` describes the layer with a given index.
    pub(super) fn new(
        family: Family,
        norm_eps: f32,
        num_layers: usize,
        layer: impl FnMut(usize) -> Result<LayerConfig>,
    ) -> Result<Self> {
        let layers = (0..num_layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { family, wiring: Wiring::LLAMA, norm_eps, layers, draft_layer: None })
    }

    /// For an architecture that is another with changes to its attention.
    pub(super) fn attentions_mut(&mut self) -> impl Iterator<Item = &mut AttentionConfig> {
        self.layers.iter_mut().filter_map(|layer| match &mut layer.mixer {
            Some(MixerConfig::Attention(attention)) => Some(attention),
            _ => None,
        })
    }

    /// For a multi-token prediction head that is one more layer like the last.
    pub(super) fn drafts_like_last_layer(self) -> Self {
        Self { draft_layer: self.layers.last().cloned(), ..self }
    }
}
