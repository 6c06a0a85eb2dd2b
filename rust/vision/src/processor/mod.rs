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
    resize: fn(Pixels, Size, Filter) -> Pixels,
    /// By channel: what a byte is multiplied by, and what is then added.
    levels: [(f32, f32); 3],
}

/// Part of what replaces a placeholder.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Segment {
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

    /// In tokens.
    fn grid(&self, Size { width, height }: Size) -> Size {
        Size { width: width.div_ceil(self.cell()), height: height.div_ceil(self.cell()) }
    }

    /// What stands in the prompt for a picture of this size.
    pub fn segments(&self, size: Size) -> Result<Vec<Segment>, String> {
        let [_, resized] = self.sizing.steps(size, self.patch, self.merge)?;
        if let Sizing::Tiles { tile, .. } = self.sizing {
            return Ok(self.tile_segments(resized, tile));
        }
        let view = Segment::View(self.grid(resized));
        Ok(match self.brackets {
            Some([open, close]) => vec![Segment::Token(open), view, Segment::Token(close)],
            None => vec![view],
        })
    }

    /// Each tile, if there are several, and then the whole picture at the size of one.
    fn tile_segments(&self, resized: Size, tile: usize) -> Vec<Segment> {
        const EDGE: &str = "<fake_token_around_image>";
        let view = Segment::View(self.grid(Size { width: tile, height: tile }));
        let mut segments = Vec::new();
        if resized.width.max(resized.height) > tile {
            for row in 1..=resized.height / tile {
                for column in 1..=resized.width / tile {
                    segments.push(Segment::Text(format!("{EDGE}<row_{row}_col_{column}>")));
                    segments.push(view.clone());
                }
                segments.push(Segment::Text("\n".into()));
            }
            segments.push(Segment::Text("\n".into()));
        }
        segments.push(Segment::Text(format!("{EDGE}<global-img>")));
        segments.push(view);
        segments.push(Segment::Text(EDGE.into()));
        segments
    }

    /// One for each [`Segment::View`].
    pub fn views(&self, mut pixels: Pixels) -> Result<Vec<Pixels>, String> {
        for size in self.sizing.steps(pixels.size, self.patch, self.merge)? {
            pixels = (self.resize)(pixels, size, self.filter);
        }
        let Size { width, height } = pixels.size;
        match self.sizing {
            Sizing::Tiles { tile, .. } if width.max(height) > tile => {
                let square = Size { width: tile, height: tile };
                let mut views = Vec::new();
                for row in 0..height / tile {
                    for column in 0..width / tile {
                        views.push(pixels.window(column * tile, row * tile, square));
                    }
                }
                views.push(pixels.resized(square, self.filter));
                Ok(views)
            }
            _ => {
                let padded = Size {
                    width: width.next_multiple_of(self.cell()),
                    height: height.next_multiple_of(self.cell()),
                };
                Ok(vec![pixels.window(0, 0, padded)])
            }
        }
    }

    /// The row and column of each of a view's patches. Those of one token are neighbours.
    pub fn places(&self, size: Size) -> Vec<[usize; 2]> {
        let merge = self.merge;
        let columns = size.width / self.cell();
        let place = |index: usize| {
            let token = index / (merge * merge);
            let inner = index % (merge * merge);
            [token / columns * merge + inner / merge, token % columns * merge + inner % merge]
        };
        (0..size.width * size.height / (self.patch * self.patch)).map(place).collect()
    }

    /// `[patch][row][column][channel]`, in the order of [`Self::places`].
    pub fn patches(&self, view: &Pixels) -> Vec<f32> {
        let (pixels, _) = view.values.as_chunks::<3>();
        let mut values = Vec::with_capacity(view.values.len());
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
