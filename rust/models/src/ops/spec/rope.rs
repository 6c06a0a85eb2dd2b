//! Rotary position embeddings. Every kind of scaling comes down to one number for each pair.

use std::cell::RefCell;
use std::sync::Arc;

use mlx_rs::{Array, Dtype};

use crate::cache::{Segment, Step};
use crate::mlx::{Memo, ffi};

/// A token's time, row and column. They are equal for text.
type Coordinates = [usize; 3];

/// Shared by all layers that rotate alike, so that a step's table is computed once.
pub(crate) struct Rope {
    /// As MLX takes them: a pair turns by `position / freq`. They are one over `inv_freq`.
    freqs: Vec<f32>,
    pub(in crate::ops) freq_array: Array,
    /// Set when `freqs` are plain powers of it, for which MLX has a faster kernel.
    pub(in crate::ops) base: Option<f32>,
    pub(in crate::ops) interleaved: bool,
    /// Multiplies the rotated dimensions.
    pub(in crate::ops) attention_factor: f32,
    /// That factor for each dimension of a head, by the head's size and type.
    pub(in crate::ops) factor_arrays: Memo<(i32, Dtype), Array>,
    /// Set for multimodal positions: how many pairs follow each of a token's [`Coordinates`].
    mrope_section: Option<[usize; 3]>,
    latest_table: RefCell<(Vec<Coordinates>, Arc<[f32]>)>,
}

/// Cosines and sines with a row for each token, for positions that need not be a plain count.
#[derive(Clone)]
pub(crate) struct RopeTable {
    pub(crate) pairs: usize,
    /// Whether a pair is two neighbours, rather than one dimension from each half.
    pub(crate) interleaved: bool,
    /// For each row, `pairs` cosines and then `pairs` sines.
    pub(crate) values: Arc<[f32]>,
}

impl Rope {
    pub(crate) fn new(
        freqs: Vec<f32>,
        base: Option<f32>,
        interleaved: bool,
        attention_factor: f32,
        mrope_section: Option<[usize; 3]>,
    ) -> Self {
        Self {
            freq_array: Array::from_slice(&freqs, &[ffi::dim(freqs.len())]),
            freqs,
            base,
            interleaved,
            attention_factor,
            factor_arrays: Memo::default(),
            mrope_section,
            latest_table: RefCell::new((Vec::new(), Arc::new([]))),
        }
    }

    pub(in crate::ops) fn pairs(&self) -> usize {
        self.freqs.len()
    }

    /// Which coordinate a pair follows. They alternate until rows and columns have had their share.
    fn axis(&self, pair: usize) -> usize {
        match self.mrope_section {
            Some(section) if pair / 3 < section[pair % 3] => pair % 3,
            _ => 0,
        }
    }

    pub(in crate::ops) fn is_multimodal(&self) -> bool {
        self.mrope_section.is_some()
    }

    fn coordinates(&self, segment: &Segment, position: usize) -> Coordinates {
        match self.mrope_section {
            Some(_) => segment.layout.coordinates(position),
            None => [position; 3],
        }
    }

    pub(in crate::ops) fn table(&self, step: &Step) -> RopeTable {
        let pairs = self.pairs();
        let (coordinates, table) = &mut *self.latest_table.borrow_mut();
        let wanted = step.segments.iter().flat_map(|segment| {
            segment.positions().map(|position| self.coordinates(segment, position))
        });
        if !wanted.clone().eq(coordinates.iter().copied()) {
            *coordinates = wanted.collect();
            *table = self.values(coordinates, |pair| self.axis(pair));
        }
        RopeTable { pairs, interleaved: self.interleaved, values: Arc::clone(table) }
    }

    /// As Qwen2.5-VL rotates: the pairs that follow time come first, then the row's and the column's.
    pub(crate) fn table_in_sections(&self, coordinates: &[Coordinates]) -> RopeTable {
        let pairs = self.pairs();
        let [time, rows, _] = self.mrope_section.unwrap_or([pairs, 0, 0]);
        let axis = |pair| usize::from(pair >= time) + usize::from(pair >= time + rows);
        RopeTable { pairs, interleaved: self.interleaved, values: self.values(coordinates, axis) }
    }

    /// Those of a [`RopeTable`]. `axis` says which coordinate a pair follows.
    fn values(&self, coordinates: &[Coordinates], axis: impl Fn(usize) -> usize) -> Arc<[f32]> {
        let pairs = self.pairs();
        let mut values = vec![0.0; coordinates.len() * 2 * pairs];
        for (token, row) in coordinates.iter().zip(values.chunks_exact_mut(2 * pairs)) {
            for (pair, &freq) in self.freqs.iter().enumerate() {
                let position = token[axis(pair)];
                let (sine, cosine) = (position as f64 / f64::from(freq)).sin_cos();
                row[pair] = cosine as f32 * self.attention_factor;
                row[pairs + pair] = sine as f32 * self.attention_factor;
            }
        }
        values.into()
    }
}
