//! The size to which each family brings a picture. The order of the floating-point operations
//! decides borderline cases, so it is that of the publishers' processors.

use crate::Size;

/// Qwen was not trained on anything narrower.
const MOST_ELONGATED: usize = 200;

#[derive(Clone, Copy, Debug)]
pub(super) enum Sizing {
    /// Scaled to a `longest` side, then stretched to whole tiles, or to one unless it `splits`.
    Tiles { longest: Option<usize>, tile: usize, splits: bool },
    /// The nearest whole tokens, with an area in pixels between these.
    Area { least: usize, most: usize },
    /// As many whole tokens as fit in this many.
    Budget { tokens: usize },
    /// Only shrunk, to so many patches in all and on one side. Padding completes the tokens.
    Bounded { patches: usize, side: usize },
}

/// The long side and the short one.
type Sides = [usize; 2];

impl Sizing {
    /// The sizes that a picture goes through. Most families have the same one twice.
    pub(super) fn steps(self, size: Size, patch: usize, merge: usize) -> Result<[Size; 2], String> {
        let cell = patch * merge;
        let is_wide = size.width >= size.height;
        let long = size.width.max(size.height);
        let short = size.width.min(size.height);
        let sides = [long, short];
        let steps = match self {
            Self::Tiles { longest, tile, splits } => {
                let scaled = longest.map_or(sides, |long| with_long_side(sides, long, is_wide));
                let tiled = if splits { whole_tiles(scaled, tile, is_wide) } else { [tile; 2] };
                [scaled, tiled]
            }
            Self::Area { .. } if long > MOST_ELONGATED * short => {
                return Err(format!("is over {MOST_ELONGATED} times as long as it is wide"));
            }
            Self::Area { least, most } => [within_area(sides, cell, least, most); 2],
            Self::Budget { tokens } => [within_tokens(sides, cell, tokens); 2],
            Self::Bounded { patches, side } => [within_patches(sides, patch, patches, side); 2],
        };
        Ok(steps.map(|[long, short]| {
            if is_wide {
                Size { width: long, height: short }
            } else {
                Size { width: short, height: long }
            }
        }))
    }
}

/// The short side that keeps the picture's shape at a new long side.
fn short_side([long, short]: Sides, new_long: usize, is_wide: bool) -> usize {
    if is_wide {
        (new_long as f64 / (long as f64 / short as f64)) as usize
    } else {
        (new_long as f64 * (short as f64 / long as f64)) as usize
    }
}

fn with_long_side(sides: Sides, long: usize, is_wide: bool) -> Sides {
    [long, short_side(sides, long, is_wide).next_multiple_of(2).max(1)]
}

fn whole_tiles(sides: Sides, tile: usize, is_wide: bool) -> Sides {
    let long = sides[0].next_multiple_of(tile);
    [long, short_side(sides, long, is_wide).max(1).next_multiple_of(tile)]
}

fn within_area(sides: Sides, cell: usize, least: usize, most: usize) -> Sides {
    let area = (sides[0] * sides[1]) as f64;
    let lengths = sides.map(|side| side as f64);
    let unit = cell as f64;
    let nearest = lengths.map(|side| (side / unit).round_ties_even() as usize * cell);
    let nearest_area = nearest[0] * nearest[1];
    if nearest_area > most {
        let excess = (area / most as f64).sqrt();
        lengths.map(|side| (side / excess / unit).floor().max(1.0) as usize * cell)
    } else if nearest_area < least {
        let lack = (least as f64 / area).sqrt();
        lengths.map(|side| (side * lack / unit).ceil() as usize * cell)
    } else {
        nearest
    }
}

fn within_tokens(sides: Sides, cell: usize, tokens: usize) -> Sides {
    let [long, short] = sides;
    let scale = ((tokens * cell * cell) as f64 / (long * short) as f64).sqrt();
    match sides.map(|side| (scale * side as f64 / cell as f64) as usize) {
        [_, 0] => [(long / short).min(tokens) * cell, cell],
        cells => cells.map(|count| count * cell),
    }
}

fn within_patches(sides: Sides, patch: usize, patches: usize, patches_a_side: usize) -> Sides {
    let [long, short] = sides;
    let longest = patches_a_side * patch;
    let found = (long / patch).max(1) * (short / patch).max(1);
    let for_area = (patches as f64 / found as f64).sqrt();
    let scale = for_area.min(longest as f64 / long as f64).min(1.0);
    sides.map(|length| ((length as f64 * scale) as usize).clamp(1, longest))
}
