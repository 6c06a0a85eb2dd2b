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

impl Sizing {
    /// The sizes that a picture goes through. Most families have the same one twice.
    pub(super) fn steps(self, size: Size, patch: usize, merge: usize) -> Result<[Size; 2], String> {
        let (cell, is_wide) = (patch * merge, size.width >= size.height);
        let sides @ [long, short] = [size.width.max(size.height), size.width.min(size.height)];
        let oriented = |[long, short]: [usize; 2]| match is_wide {
            true => Size { width: long, height: short },
            false => Size { width: short, height: long },
        };
        let area = (long * short) as f64;
        let last = match self {
            Self::Tiles { longest, tile, splits } => {
                let beside = |new: usize, [long, short]: [usize; 2]| match is_wide {
                    true => (new as f64 / (long as f64 / short as f64)) as usize,
                    false => (new as f64 * (short as f64 / long as f64)) as usize,
                };
                let first = longest
                    .map_or(sides, |long| [long, beside(long, sides).next_multiple_of(2).max(1)]);
                let long = first[0].next_multiple_of(tile);
                let tiled = [long, beside(long, first).max(1).next_multiple_of(tile)];
                return Ok([first, if splits { tiled } else { [tile; 2] }].map(oriented));
            }
            Self::Area { .. } if long > MOST_ELONGATED * short => {
                return Err(format!("is over {MOST_ELONGATED} times as long as it is wide"));
            }
            Self::Area { least, most } => {
                let cells = |count: &dyn Fn(f64) -> f64| {
                    sides.map(|side| count(side as f64) as usize * cell)
                };
                let unit = cell as f64;
                let nearest = cells(&|side| (side / unit).round_ties_even());
                match nearest[0] * nearest[1] {
                    found if found > most => {
                        let excess = (area / most as f64).sqrt();
                        cells(&|side| (side / excess / unit).floor().max(1.0))
                    }
                    found if found < least => {
                        let lack = (least as f64 / area).sqrt();
                        cells(&|side| (side * lack / unit).ceil())
                    }
                    _ => nearest,
                }
            }
            Self::Budget { tokens } => {
                let scale = ((tokens * cell * cell) as f64 / area).sqrt();
                match sides.map(|side| (scale * side as f64 / cell as f64) as usize) {
                    [_, 0] => [(long / short).min(tokens) * cell, cell],
                    cells => cells.map(|count| count * cell),
                }
            }
            Self::Bounded { patches, side } => {
                let found = (long / patch).max(1) * (short / patch).max(1);
                let for_area = (patches as f64 / found as f64).sqrt();
                let scale = for_area.min((side * patch) as f64 / long as f64).min(1.0);
                sides.map(|length| ((length as f64 * scale) as usize).clamp(1, side * patch))
            }
        };
        Ok([oriented(last); 2])
    }
}
