//! One sequence's vectors for one layer, in half precision.

use std::ops::Range;
use std::sync::Arc;

use crate::Cpu;
use crate::attention::PageVector;
use crate::simd::{Kernel, LANES, Simd};

/// A clone shares every page until one side writes to it, so a cached prefix costs no copy.
#[derive(Clone, Default)]
pub struct LatentPages {
    /// Each `[token][dimension]`, with zeros that fill a token's last vector.
    pages: Vec<Arc<[[u16; LANES]]>>,
    tokens: usize,
}

impl LatentPages {
    /// Tokens in a page.
    pub const PAGE: usize = 64;

    pub fn tokens(&self) -> usize {
        self.tokens
    }

    /// The token at `position`, which has `width` values.
    pub fn read(&self, position: usize, width: usize) -> impl Iterator<Item = f32> {
        assert!(position < self.tokens);
        let page = &self.pages[position / Self::PAGE];
        let halves = page[position % Self::PAGE * width.div_ceil(LANES)..].as_flattened();
        halves[..width].iter().map(|&bits| half::f16::from_bits(bits).to_f32_const())
    }

    /// Keeps the first `tokens` tokens.
    pub fn truncate(&mut self, tokens: usize) {
        self.tokens = self.tokens.min(tokens);
        self.pages.truncate(self.tokens.div_ceil(Self::PAGE));
    }
}

/// The tokens that one row of a batch looks at.
#[derive(Clone, Copy)]
pub enum Visible<'a> {
    /// So many, from the start.
    First(&'a LatentPages, usize),
    /// Those at these positions.
    Chosen(&'a LatentPages, &'a [u32]),
}

impl Visible<'_> {
    pub(super) fn len(self) -> usize {
        match self {
            Self::First(_, count) => count,
            Self::Chosen(_, positions) => positions.len(),
        }
    }

    #[inline(always)]
    pub(super) fn position(self, index: usize) -> usize {
        match self {
            Self::First(..) => index,
            Self::Chosen(_, positions) => positions[index] as usize,
        }
    }

    /// Copies some of the tokens into `tile`, which has `vectors` entries for each.
    #[inline(always)]
    pub(super) fn widen<S: Simd>(
        self,
        simd: S,
        indices: Range<usize>,
        vectors: usize,
        tile: &mut [[f32; LANES]],
    ) {
        let (Self::First(pages, _) | Self::Chosen(pages, _)) = self;
        for (index, row) in indices.zip(tile.chunks_exact_mut(vectors)) {
            let position = self.position(index);
            assert!(position < pages.tokens);
            let page = &pages.pages[position / LatentPages::PAGE];
            let halves = &page[position % LatentPages::PAGE * vectors..][..vectors];
            for (lanes, halves) in row.iter_mut().zip(halves) {
                *lanes = simd.lanes(simd.load_f16(halves));
            }
        }
    }
}

impl Cpu {
    /// Adds one token. All tokens of a sequence must be equally wide.
    pub fn append_latent(&self, pages: &mut LatentPages, token: &[f32]) {
        let (vectors, slot) = (token.len().div_ceil(LANES), pages.tokens % LatentPages::PAGE);
        if slot == 0 {
            pages
                .pages
                .push(std::iter::repeat_n([0; LANES], LatentPages::PAGE * vectors).collect());
        }
        let page = Arc::make_mut(&mut pages.pages[pages.tokens / LatentPages::PAGE]);
        assert_eq!(page.len(), LatentPages::PAGE * vectors);
        self.run(Store { token, halves: &mut page[slot * vectors..] });
        pages.tokens += 1;
    }
}

struct Store<'a> {
    token: &'a [f32],
    halves: &'a mut [[u16; LANES]],
}

impl Kernel for Store<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        for (halves, lanes) in self.halves.iter_mut().zip(self.token.chunks(LANES)) {
            *halves = PageVector::store(simd, simd.load_some(lanes));
        }
    }
}
