//! Where each token is in the sequence, and how far its queries and keys are turned.

use std::iter::repeat_n;
use std::ops::Range;

use exo_checkpoint::diffusion::{Architecture, TransformerConfig};

use crate::diffusion::{Geometry, Grid, Patch};
use crate::error::{Error, Result};
use crate::ops::SequenceRope;

/// Z-Image pads its text and its picture to a multiple of this, with tokens that are attended to.
const PADDED_TO: usize = 32;
/// From one of FLUX.2's pictures to the next, on the first axis.
const FLUX2_FRAME_STEP: usize = 10;

/// A number for each of RoPE's axes. Only FLUX.2 has the fourth.
type Place = [f64; 4];

/// One prompt's sequence: the text, the picture, and then any inputs or padding.
pub struct Positions {
    pub(super) geometry: Geometry,
    pub(super) rope: SequenceRope,
    picture: Range<usize>,
    padding: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Kind {
    /// With any padding.
    Text,
    Picture,
    Inputs,
    /// The picture's.
    Padding,
}

/// The rows of the sequence that one array of the states has.
#[derive(Clone, Debug)]
pub(super) struct Segment {
    pub(super) kind: Kind,
    pub(super) rows: Range<usize>,
    /// Where all the tokens of its kind start.
    pub(super) origin: usize,
}

impl Positions {
    pub(super) fn new(config: &TransformerConfig, geometry: &Geometry) -> Result<Self> {
        let is_padded = config.architecture == Architecture::ZImage;
        let has_empty_grid = grids(geometry).any(|grid| grid.tokens() == 0);
        if geometry.text_tokens == 0 || has_empty_grid || (is_padded && geometry.input_tokens() > 0)
        {
            return Err(Error::Split(format!("its transformer cannot take {geometry:?}")));
        }
        let multiple = if is_padded { PADDED_TO } else { 1 };
        let (text, tokens) =
            (geometry.text_tokens.next_multiple_of(multiple), geometry.grid.tokens());
        let padding = tokens.next_multiple_of(multiple) - tokens;
        let mut places = places(config.architecture, geometry, text);
        places.extend(repeat_n(Place::default(), padding));
        let rope = rope(config, &places);
        Ok(Self { geometry: geometry.clone(), rope, picture: text..text + tokens, padding })
    }

    /// The text's come first, and then the patch's.
    pub(super) fn segments(&self, patch: &Patch) -> Result<Vec<Segment>> {
        let Range { start, end } = self.picture;
        let (own, inputs) = match patch {
            Patch::Whole => (start..end, self.geometry.input_tokens()),
            Patch::Tokens(tokens) if !tokens.is_empty() && tokens.end <= end - start => {
                (start + tokens.start..start + tokens.end, 0)
            }
            Patch::Tokens(tokens) => {
                let count = end - start;
                return Err(Error::Split(format!("{count} tokens have no patch {tokens:?}")));
            }
        };
        // It goes with the last patch, so that its keys are no older than the picture's.
        let padding = if own.end == end { self.padding } else { 0 };
        let segments = [
            Segment { kind: Kind::Text, rows: 0..start, origin: 0 },
            Segment { kind: Kind::Picture, rows: own, origin: start },
            Segment { kind: Kind::Inputs, rows: end..end + inputs, origin: end },
            Segment { kind: Kind::Padding, rows: end..end + padding, origin: end },
        ];
        Ok(segments.into_iter().filter(|segment| !segment.rows.is_empty()).collect())
    }
}

impl Segment {
    /// Runs of at most `size` rows. They are cut at the same places whatever the patch, so that
    /// each of a patch's lies within one of the whole picture's.
    pub(super) fn pieces(&self, size: usize) -> impl Iterator<Item = Range<usize>> {
        let Range { start, end } = self.rows;
        let firsts = (start - (start - self.origin) % size..end).step_by(size);
        firsts.map(move |first| first.max(start)..first.saturating_add(size).min(end))
    }
}

fn grids(geometry: &Geometry) -> impl Iterator<Item = &Grid> {
    [&geometry.grid].into_iter().chain(&geometry.input_grids)
}

/// Of `text` tokens, the picture's and the inputs'.
fn places(architecture: Architecture, geometry: &Geometry, text: usize) -> Vec<Place> {
    let reach = grids(geometry).map(|grid| grid.rows.max(grid.columns) / 2).max().unwrap_or(0);
    let of_text = |index: usize| match architecture {
        Architecture::Flux1 => [0; 4],
        Architecture::QwenImage => [reach + index; 4],
        Architecture::Flux2 => [0, 0, 0, index],
        Architecture::ZImage => [1 + index, 0, 0, 0],
    };
    let mut places: Vec<_> = (0..text).map(|index| of_text(index).map(|it| it as f64)).collect();
    for (index, &Grid { rows, columns }) in grids(geometry).enumerate() {
        // The picture's place on the first axis, and the row and the column that count as 0.
        let [frame, top, left] = match architecture {
            Architecture::Flux1 => [index, 0, 0],
            Architecture::QwenImage => [index, rows.div_ceil(2), columns.div_ceil(2)],
            Architecture::Flux2 => [FLUX2_FRAME_STEP * index, 0, 0],
            Architecture::ZImage => [1 + text, 0, 0],
        }
        .map(|it| it as f64);
        places.extend((0..rows * columns).map(|token| {
            [frame, (token / columns) as f64 - top, (token % columns) as f64 - left, 0.0]
        }));
    }
    places
}

fn rope(config: &TransformerConfig, places: &[Place]) -> SequenceRope {
    let mut pairs = Vec::new();
    for (axis, &size) in config.axes_dims.iter().enumerate() {
        let frequency = |first: usize| config.rope_theta.powf(-(first as f64) / size as f64);
        pairs.extend((0..size).step_by(2).map(|first| (axis, frequency(first))));
    }
    let mut table = vec![0.0; places.len() * config.head_dim];
    for (place, row) in places.iter().zip(table.chunks_exact_mut(config.head_dim)) {
        for (pair, &(axis, frequency)) in pairs.iter().enumerate() {
            let (sine, cosine) = (place[axis] * frequency).sin_cos();
            (row[pair], row[pairs.len() + pair]) = (cosine as f32, sine as f32);
        }
    }
    SequenceRope::new(pairs.len(), table.into())
}
