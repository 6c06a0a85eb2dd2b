//! The sequences of a step that one set of operations serves: one that is alone, or a batch.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use mlx_rs::{Array, ops};

use super::batcher::ListKey;
use super::rows::Rows;
use super::sequence::{Batch, SequenceKv};
use super::shape::{COLUMN_ALIGNMENT, ListShape, in_ring};
use super::{MAX_BATCHED_ROWS, TOKENS, index_array};
use crate::cache::step::Segment;
use crate::error::Result;
use crate::mlx::Memo;
use crate::mlx::ffi::{self, dim, dims};

/// It lasts for one step, and builds its offsets, indices and masks once for all layers.
pub(crate) struct Group {
    /// `width` for each sequence. One that has fewer rows, or is not in the step, is padded with
    /// queries whose results are dropped.
    pub(crate) queries: Rows,
    pub(crate) width: usize,
    /// The rows that are appended, which have no padding.
    pub(crate) tokens: Rows,
    /// For one that is alone: which of the step's segments it is.
    pub(crate) segment: Option<usize>,
    /// For a layer to keep its own masks in, by window and by whether images look ahead.
    pub(crate) bands: Memo<(Option<usize>, bool), Array>,
    /// What the last shared indexer chose, if it left any keys out.
    pub(crate) shared_top_k: RefCell<Option<SharedTopK>>,
    /// The last pool that a layer has offered to those after it.
    pub(crate) shared_pool: RefCell<Option<SharedPool>>,
    storage: Storage,
    /// Of each sequence's rows in the step.
    positions: Vec<Range<usize>>,
    masks: Memo<(ListShape, Range<usize>), Array>,
    head_masks: Memo<(ListShape, usize), Array>,
    write_indices: Memo<ListShape, [Array; 2]>,
}

/// The keys that an indexer chose for each block of a group's queries.
#[derive(Clone)]
pub(crate) struct SharedTopK {
    pub(crate) block_rows: usize,
    /// `[sequences, queries, 1, top_k]`, or unset for a block that keeps all of its keys.
    pub(crate) by_block: Vec<Option<Array>>,
}

#[derive(Clone)]
pub(crate) struct SharedPool {
    pub(crate) list: ListKey,
    /// The entries that the last indexer chose, if it left any out, and whether the query sees
    /// each. Both are `[sequences, queries, 1, top_k]`.
    pub(crate) chosen: Option<[Array; 2]>,
    /// `[sequences, queries, 1, blocks]`: the blocks of entries that later indexers choose within.
    pub(crate) candidates: Option<Array>,
}

enum Storage {
    Alone(SequenceKv),
    Batch(Rc<Batch>),
}

/// What some queries of each sequence may see of a list that has one buffer and one head.
pub(crate) struct Keys {
    /// `[sequences, 1, keys, width]`, or `[sequences, queries, keys, width]` if each has its own.
    pub(crate) vectors: Array,
    /// `[sequences, queries, 1, keys]`. Unset if all are seen.
    pub(crate) mask: Option<Array>,
}

impl Group {
    pub(super) fn alone(kv: SequenceKv, index: usize, segment: &Segment) -> Self {
        let rows = [Rows::of_sequence(segment), Rows::of_sequence(segment)];
        let group = Self::new(Storage::Alone(kv), rows, vec![segment.positions()]);
        Self { segment: Some(index), ..group }
    }

    /// `segments` has an entry for each of the batch's sequences.
    pub(super) fn of_batch(batch: Rc<Batch>, segments: &[Option<&Segment>]) -> Self {
        let present = || segments.iter().flatten().copied();
        let any = present().next().expect("a group has rows");
        let width = present().map(|segment| segment.rows.len()).fold(0, usize::max);
        let (mut queries, mut tokens) = (Vec::new(), Vec::new());
        for segment in segments {
            let first = tokens.len();
            if let Some(segment) = *segment {
                tokens.extend((0..segment.rows.len()).map(|at| (segment, at)));
            }
            queries.extend_from_slice(&tokens[first..]);
            queries.extend(std::iter::repeat_n((any, 0), width - (tokens.len() - first)));
        }
        let positions = segments.iter().map(|it| it.map_or(0..0, Segment::positions)).collect();
        let rows = [Rows::of_batch(&queries), Rows::of_batch(&tokens)];
        Self::new(Storage::Batch(batch), rows, positions)
    }

    fn new(storage: Storage, [queries, tokens]: [Rows; 2], positions: Vec<Range<usize>>) -> Self {
        Self {
            queries,
            width: positions.iter().map(Range::len).fold(0, usize::max),
            tokens,
            segment: None,
            bands: Memo::default(),
            shared_top_k: RefCell::default(),
            shared_pool: RefCell::default(),
            storage,
            positions,
            masks: Memo::default(),
            head_masks: Memo::default(),
            write_indices: Memo::default(),
        }
    }

    pub(crate) fn sequences(&self) -> usize {
        self.positions.len()
    }

    /// The length of the longest sequence, after the step.
    pub(crate) fn end(&self) -> usize {
        self.positions.iter().map(|positions| positions.end).fold(0, usize::max)
    }

    /// From the split heads of `queries` to `[sequences, width, heads, _]`.
    pub(crate) fn by_sequence(&self, heads: &Array) -> Result<Array> {
        Ok(match self.storage {
            Storage::Alone(_) => heads.swap_axes(1, 2)?,
            Storage::Batch(_) => {
                heads.reshape(&[-1, dim(self.width), heads.dim(1), heads.dim(3)])?
            }
        })
    }

    /// The inverse of [`Self::by_sequence`].
    pub(crate) fn by_query(&self, heads: &Array) -> Result<Array> {
        Ok(match self.storage {
            Storage::Alone(_) => heads.swap_axes(1, 2)?,
            Storage::Batch(_) => heads.reshape(&[-1, heads.dim(2), 1, heads.dim(3)])?,
        })
    }

    /// The sequence and the number of each row that the step appends to a list.
    pub(crate) fn appended(&self, key: &ListKey) -> impl Iterator<Item = (usize, usize)> + Clone {
        let (shape, sequences) = (key.shape, self.positions.iter().enumerate());
        sequences.flat_map(move |(at, new)| shape.appended(new).map(move |row| (at, row)))
    }

    /// `new` has the split heads of the [`Self::appended`] rows for each of the list's buffers, or
    /// nothing if there are no such rows.
    pub(crate) fn append(&self, key: &ListKey, new: &[Array]) -> Result<()> {
        match &self.storage {
            Storage::Alone(_) if new.is_empty() => Ok(()),
            Storage::Alone(kv) => {
                let kept = key.shape.first_kept(self.positions[0].start);
                kv.with_list(key, |list| list.append(new, kept))
            }
            Storage::Batch(batch) => {
                let list = &mut *batch.lists[key.index].borrow_mut();
                list.extend(self.positions.iter().map(|new| key.shape.appended(new)));
                list.clear_stale()?;
                if new.is_empty() {
                    return Ok(());
                }
                let indices = self.write_indices.get(key.shape, || {
                    let (rows, columns) = (self.appended(key), key.shape.columns(batch.capacity));
                    let sequences = index_array(rows.clone().map(|(sequence, _)| sequence));
                    Ok([sequences, index_array(rows.map(|(_, row)| row % columns))])
                })?;
                list.write(&indices, new)
            }
        }
    }

    /// The columns of a list that the queries `block` of any sequence see. They count rows for a
    /// sequence that is alone.
    pub(crate) fn columns(&self, key: &ListKey, block: &Range<usize>) -> Range<usize> {
        match &self.storage {
            Storage::Alone(_) => {
                let visible = |query| key.shape.visible(self.positions[0].start + query);
                visible(block.start).start..visible(block.end - 1).end
            }
            Storage::Batch(batch) => {
                let used = key.shape.length(self.end()).next_multiple_of(COLUMN_ALIGNMENT);
                0..used.min(key.shape.columns(batch.capacity))
            }
        }
    }

    /// `[sequences, heads, columns, width]` of each buffer, for the [`Self::columns`] of `block`.
    pub(crate) fn read(&self, key: &ListKey, block: &Range<usize>) -> Result<Vec<Array>> {
        let columns = self.columns(key, block);
        match &self.storage {
            Storage::Alone(kv) => kv.with_list(key, |list| list.rows(&columns)),
            Storage::Batch(batch) => {
                let list = batch.lists[key.index].borrow();
                list.buffers().iter().map(|it| ffi::narrow(it, TOKENS, columns.clone())).collect()
            }
        }
    }

    /// Unset if the queries `block` see nothing of the list.
    pub(crate) fn keys(&self, key: &ListKey, block: &Range<usize>) -> Result<Option<Keys>> {
        if self.columns(key, block).is_empty() {
            return Ok(None);
        }
        let vectors = self.read(key, block)?.remove(0);
        let mask = match self.storage {
            Storage::Alone(_) if block.len() == 1 => None,
            // A prompt's masks are too large to keep.
            _ if self.width > MAX_BATCHED_ROWS => Some(self.make_mask(key, block)?),
            _ => Some(self.mask(key, block)?),
        };
        Ok(Some(Keys { vectors, mask }))
    }

    /// `[sequences, width, 1, 1]`: where the rows end that each query sees of a list. Padding sees
    /// none.
    pub(crate) fn visible_ends(&self, key: &ListKey) -> Result<Array> {
        let ends = self.positions.iter().flat_map(|positions| {
            let seen = positions.clone().map(|at| key.shape.visible(at).end);
            seen.chain(std::iter::repeat(0)).take(self.width)
        });
        Ok(index_array(ends).reshape(&dims([self.sequences(), self.width, 1, 1]))?)
    }

    /// `[count, width]` of a list with one buffer and one head, by sequence and number.
    pub(crate) fn gather(
        &self,
        key: &ListKey,
        rows: impl Iterator<Item = (usize, usize)>,
    ) -> Result<Array> {
        let (buffer, first) = match &self.storage {
            Storage::Alone(kv) => {
                kv.with_list(key, |it| (it.buffers()[0].clone(), it.held().start))
            }
            Storage::Batch(batch) => (batch.lists[key.index].borrow().buffers()[0].clone(), 0),
        };
        let columns = buffer.shape()[TOKENS] as usize;
        let indices = rows.map(|(sequence, row)| sequence * columns + (row - first) % columns);
        Ok(buffer.reshape(&[-1, buffer.dim(3)])?.take_axis(index_array(indices), 0)?)
    }

    /// A batch's mask for attention by `heads` heads: `[sequences, heads or 1, width, columns]`.
    pub(crate) fn mask_by_head(&self, key: &ListKey, heads: usize) -> Result<Array> {
        self.head_masks.get((key.shape, heads), || {
            let mask = self.mask(key, &(0..self.width))?;
            if self.width > 1 {
                return Ok(mask.swap_axes(1, 2)?);
            }
            // Metal's fused attention would make this copy in every layer.
            let shape = [mask.dim(0), dim(heads), 1, mask.dim(3)];
            Ok(ops::broadcast_to(&mask, &shape)?.contiguous()?)
        })
    }

    fn mask(&self, key: &ListKey, block: &Range<usize>) -> Result<Array> {
        self.masks.get((key.shape, block.clone()), || self.make_mask(key, block))
    }

    /// See [`Keys::mask`].
    fn make_mask(&self, key: &ListKey, block: &Range<usize>) -> Result<Array> {
        let (shape, columns) = (key.shape, self.columns(key, block));
        let Storage::Batch(batch) = &self.storage else {
            let seen = block.clone().map(|query| shape.visible(self.positions[0].start + query));
            let by_query = |bounds: Array| bounds.reshape(&[1, -1, 1, 1]);
            let rows = ops::arange::<_, i32>(dim(columns.start), dim(columns.end), None)?;
            let mask = rows.lt(by_query(index_array(seen.clone().map(|seen| seen.end)))?)?;
            if !matches!(shape, ListShape::Window { .. } | ListShape::Chunked { .. }) {
                return Ok(mask);
            }
            let starts = by_query(index_array(seen.map(|seen| seen.start)))?;
            return Ok(mask.logical_and(rows.ge(starts)?)?);
        };
        let ring = shape.columns(batch.capacity);
        let mut mask = vec![false; self.sequences() * block.len() * columns.len()];
        let mut lines = mask.chunks_exact_mut(columns.len());
        for positions in &self.positions {
            for (query, line) in block.clone().zip(&mut lines) {
                // Padding sees one column, which keeps it finite and lets Metal skip the rest.
                let seen = positions.clone().nth(query).map_or(0..1, |at| shape.visible(at));
                in_ring(&seen, ring).for_each(|range| line[range].fill(true));
            }
        }
        Ok(Array::from_slice(&mask, &dims([self.sequences(), block.len(), 1, columns.len()])))
    }
}
