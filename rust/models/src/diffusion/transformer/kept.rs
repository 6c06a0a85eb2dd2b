//! The keys and values that stand for the rest of the picture while a patch is computed.

use std::collections::BTreeMap;

use super::positions::Positions;
use crate::diffusion::{Geometry, Patch};
use crate::error::{Error, Result};
use crate::mlx::ffi;
use crate::ops::Piece;

/// Those of one prompt, for all of a stage's blocks. Each prompt of CFG needs its own.
///
/// They are evaluated with the states of the block that wrote them.
#[derive(Default)]
pub struct KeptKv {
    geometry: Option<Geometry>,
    blocks: BTreeMap<usize, BlockKv>,
}

/// Of the picture and what follows it, in order. The text's are never kept.
#[derive(Default)]
pub(super) struct BlockKv(Vec<Piece<2>>);

impl KeptKv {
    pub fn bytes(&self) -> u64 {
        let pieces = self.blocks.values().flat_map(|block| &block.0);
        pieces.flat_map(|piece| &piece.arrays).map(|array| array.nbytes() as u64).sum()
    }

    /// Empty for the whole picture, and full for a patch.
    pub(super) fn of_block<'a>(
        kept: Option<&'a mut Self>,
        index: usize,
        positions: &Positions,
        patch: &Patch,
    ) -> Result<Option<&'a mut BlockKv>> {
        let geometry = Some(&positions.geometry);
        if *patch != Patch::Whole {
            let kept = kept.filter(|kept| kept.geometry.as_ref() == geometry);
            let block = kept.and_then(|kept| kept.blocks.get_mut(&index));
            let fault = || format!("a patch reached block {index} before its whole picture did");
            return block.map(Some).ok_or_else(|| Error::Split(fault()));
        }
        let Some(kept) = kept else { return Ok(None) };
        if kept.geometry.as_ref() != geometry {
            *kept = Self { geometry: geometry.cloned(), blocks: BTreeMap::new() };
        }
        let block = kept.blocks.entry(index).or_default();
        block.0.clear();
        Ok(Some(block))
    }
}

impl BlockKv {
    /// `fresh` either lies within one piece, or follows them all.
    pub(super) fn write(&mut self, fresh: Piece<2>) -> Result<()> {
        match self.0.iter_mut().find(|piece| piece.rows.contains(&fresh.rows.start)) {
            None => self.0.push(fresh),
            Some(piece) if piece.rows == fresh.rows => *piece = fresh,
            Some(piece) => {
                for (array, update) in piece.arrays.iter_mut().zip(&fresh.arrays) {
                    *array = ffi::overwrite(array, 0, fresh.rows.start - piece.rows.start, update)?;
                }
            }
        }
        Ok(())
    }

    pub(super) fn pieces(&self) -> &[Piece<2>] {
        &self.0
    }
}
