//! Takes part of a cache out of a rank's layers as [records](super::records), and puts it back.

use super::records::{RecordReader, RecordWriter, index};
use super::span::{CachePart, CacheSpan};
use super::state::Cache;
use crate::error::{Error, Result};

/// How one layer's state leaves a cache and enters one.
pub(crate) trait CacheCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()>;
    /// The cache has everything before the span. After an error it can only be truncated.
    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()>;
}

pub(super) struct LayerCodec {
    /// The prefix of its weights.
    pub(super) name: String,
    /// Unset in a draft head, whose cache is never transferred.
    pub(super) layer: Option<usize>,
    pub(super) codec: Box<dyn CacheCodec>,
}

/// Of this rank's layers that have a state.
#[derive(Default)]
pub(crate) struct CacheCodecs(pub(super) Vec<LayerCodec>);

impl CacheCodecs {
    pub(crate) fn export(
        &self,
        cache: &mut Cache,
        span: &CacheSpan,
        bytes: &mut Vec<u8>,
    ) -> Result<()> {
        let mut writer = RecordWriter::new(bytes);
        for LayerCodec { name, codec, .. } in self.of(span.part) {
            writer.name = name;
            codec.export(cache, span, &mut writer)?;
        }
        writer.finish()
    }

    pub(crate) fn import(&self, cache: &mut Cache, span: &CacheSpan, bytes: &[u8]) -> Result<()> {
        // First, so that truncating after an error reaches the layers that came before it.
        cache.extend_to(span.tokens.end);
        let records = index(bytes).ok_or_else(|| Error::Transfer("it is cut short".into()))?;
        let mut reader = RecordReader::new(&records);
        for LayerCodec { name, codec, .. } in self.of(span.part) {
            reader.name = name;
            codec.import(cache, span, &reader)?;
        }
        reader.finish()
    }

    fn of(&self, part: CachePart) -> impl Iterator<Item = &LayerCodec> {
        self.0.iter().filter(move |codec| match part {
            CachePart::All | CachePart::History => true,
            CachePart::State { layer } => codec.layer == Some(layer),
        })
    }
}
