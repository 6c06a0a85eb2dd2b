//! Nemotron's head, which is published as an attention layer and a feed-forward layer.

use super::layer::Layout;
use crate::layers::Weights;

pub(super) fn layout<'a>(head: &Weights<'a>) -> Layout<'a> {
    let (first, second) = (head.at("layers.0"), head.at("layers.1"));
    Layout {
        enorm: first.at("enorm"),
        hnorm: first.at("hnorm"),
        eh_proj: first.at("eh_proj"),
        attention_norm: first.at("norm"),
        attention: first.at("mixer"),
        feed_forward_norm: second.at("norm"),
        final_norm: second.at("final_layernorm"),
        feed_forward: (second, "mixer"),
        norm_offset: 0.0,
    }
}
