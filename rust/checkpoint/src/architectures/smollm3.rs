//! SmolLM3: Llama, but every few layers one has no positions.

use serde::Deserialize;

use super::llama;
use super::stack::Stack;
use crate::keys::{Keys, PerLayer, Result, Size};
use crate::layers::attention::WindowKeys;

#[derive(Deserialize)]
struct Config {
    /// Despite its name, 1 for a layer that rotates.
    no_rope_layers: PerLayer<u8>,
    no_rope_layer_interval: Option<Size>,
    #[serde(default)]
    use_sliding_window: bool,
}

pub(super) fn parse(keys: Keys, num_layers: usize) -> Result<Stack> {
    let config: Config = keys.read()?;
    let windows: WindowKeys = keys.read()?;
    let interval = config.no_rope_layer_interval.map_or(4, Size::get);
    let mut stack = llama::parse(keys, num_layers)?;
    for (layer, attention) in stack.attentions_mut().enumerate() {
        let rotates = match config.no_rope_layers.get("no_rope_layers", layer)? {
            Some(&listed) => listed != 0,
            None => !(layer + 1).is_multiple_of(interval),
        };
        attention.rope = attention.rope.filter(|_| rotates);
        attention.sliding_window =
            if config.use_sliding_window { windows.window(layer, !rotates)? } else { None };
    }
    Ok(stack)
}
