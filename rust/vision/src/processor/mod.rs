//! How one model wants its images: their sizes, their values and the tokens around them.

mod settings;
mod sizing;

use self::sizing::Sizing;
use crate::resize::Filter;
use crate::{Pixels, Size};

/// Which tower a model has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    Gemma4,
    Idefics3,
    Kimi,
    Qwen,
}

#[derive(Clone, Debug)]
pub struct Processor {
    pub family: Family,
    /// The side of a patch, in pixels.
    pub patch: usize,
    /// The side of the square of patches that becomes one token.
    pub merge: usize,
    /// What the chat template writes for an image.
    pub placeholder: u32,
    /// The token under each of a span's positions.
    pub filler: u32,
    /// See [`crate::Images::indivisible`].
    pub indivisible: bool,
    /// The tokens that open and close an image, where the template does not write them.
    brackets: Option<[u32; 2]>,
    sizing: Sizing,
    filter: Filter,
    /// By channel: what a byte is multiplied by, and what is then added.
    levels: [(f32, f32); 3],
}

/// Part of what replaces a placeholder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Piece {
    Text(String),
    Token(u32),
    /// The next view, with its size in tokens.
    View(Size),
}

impl Processor {
    /// The side of the square of pixels that becomes one token.
    fn cell(&self) -> usize {
        self.patch * self.merge
    }

    /// What stands in the prompt for a picture of this size.
    pub fn pieces(&self, size: Size) -> Result<Vec<Piece>, String> {
        let (cell, last) = (self.cell(), self.sizing.steps(size, self.patch, self.merge)?[1]);
        let view = |Size { width, height }| {
            Piece::View(Size { width: width.div_ceil(cell), height: height.div_ceil(cell) })
        };
        let Sizing::Tiles { tile, .. } = self.sizing else {
            let [open, close] = [0, 1].map(|at| self.brackets.map(|ids| Piece::Token(ids[at])));
            return Ok(open.into_iter().chain([view(last)]).chain(close).collect());
        };
        const EDGE: &str = "<fake_token_around_image>";
        let (square, mut pieces) = (view(Size { width: tile, height: tile }), Vec::new());
        if last.width.max(last.height) > tile {
            for row in 1..=last.height / tile {
                for column in 1..=last.width / tile {
                    pieces.push(Piece::Text(format!("{EDGE}<row_{row}_col_{column}>")));
                    pieces.push(square.clone());
                }
                pieces.push(Piece::Text("\n".into()));
            }
            pieces.push(Piece::Text("\n".into()));
        }
        pieces.extend([
            Piece::Text(format!("{EDGE}<global-img>")),
            square,
            Piece::Text(EDGE.into()),
        ]);
        Ok(pieces)
    }

    /// One for each [`Piece::View`].
    pub fn views(&self, pixels: Pixels) -> Result<Vec<Pixels>, String> {
        let steps = self.sizing.steps(pixels.size, self.patch, self.merge)?;
        let whole = steps.into_iter().fold(pixels, |it, size| it.resized(size, self.filter));
        let Size { width, height } = whole.size;
        match self.sizing {
            Sizing::Tiles { tile, .. } if width.max(height) > tile => {
                let square = Size { width: tile, height: tile };
                let corners = (0..height / tile)
                    .flat_map(|row| (0..width / tile).map(move |column| (column, row)));
                let mut views: Vec<_> =
                    corners.map(|(x, y)| whole.window(x * tile, y * tile, square)).collect();
                views.push(whole.resized(square, self.filter));
                Ok(views)
            }
            _ => {
                let [width, height] = [width, height].map(|it| it.next_multiple_of(self.cell()));
                Ok(vec![whole.window(0, 0, Size { width, height })])
            }
        }
    }

    /// The row and column of each of a view's patches. Those of one token are neighbours.
    pub fn places(&self, size: Size) -> Vec<[usize; 2]> {
        let (merge, columns) = (self.merge, size.width / self.cell());
        let place = |index: usize| {
            let (token, inner) = (index / (merge * merge), index % (merge * merge));
            [token / columns * merge + inner / merge, token % columns * merge + inner % merge]
        };
        (0..size.width * size.height / (self.patch * self.patch)).map(place).collect()
    }

    /// `[patch][row][column][channel]`, in the order of [`Self::places`].
    pub fn patches(&self, view: &Pixels) -> Vec<f32> {
        let (pixels, mut values) = (view.values.as_chunks::<3>().0, Vec::new());
        values.reserve_exact(view.values.len());
        for [row, column] in self.places(view.size) {
            for y in row * self.patch..(row + 1) * self.patch {
                for pixel in &pixels[y * view.size.width + column * self.patch..][..self.patch] {
                    let channels = pixel.iter().zip(self.levels);
                    values.extend(channels.map(|(&it, (gain, bias))| f32::from(it) * gain + bias));
                }
            }
        }
        values
    }
}
