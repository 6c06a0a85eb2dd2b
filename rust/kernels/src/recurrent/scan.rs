//! The recurrence itself, on a tile of a group's matrices that fits the first-level cache.
//!
//! Lanes run along the values and the loop along the keys, so no sum crosses lanes. A token
//! takes one pass over the tile, which also finds `kv_mem`, the state times the next key.

use std::ops::Range;

use super::{RecurrentShape, Rule};
use crate::simd::{Kernel, LANES, Simd};

/// Vectors side by side in a tile: enough independent sums to hide their latency.
pub(super) const TILE: usize = 2;

/// A tile's entries for one dimension of the key.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(super) struct TileRow(pub(super) [[f32; LANES]; TILE]);

/// The values that one vector of a tile stands for, all of one head.
pub(super) struct Column {
    head: usize,
    /// Within the group. Empty for a vector that only fills the last tile.
    pub(super) values: Range<usize>,
}

impl Column {
    pub(super) fn new(shape: &RecurrentShape, vector: usize) -> Self {
        let per_head = shape.value_head_dim.div_ceil(LANES);
        let head = vector / per_head;
        if head >= shape.heads_per_group {
            return Self { head: 0, values: 0..0 };
        }
        let start = head * shape.value_head_dim + vector % per_head * LANES;
        Self { head, values: start..(start + LANES).min((head + 1) * shape.value_head_dim) }
    }
}

pub(super) struct Scan<'a> {
    pub(super) shape: &'a RecurrentShape,
    pub(super) columns: [Column; TILE],
    /// `[row][channel]` of the group, convolved.
    pub(super) conv_out: &'a [f32],
    /// For each row, and each head of the group: its decays, and then `beta`.
    pub(super) decay_and_beta: &'a [f32],
    pub(super) tile_state: &'a mut [TileRow],
    /// `[row][value]` of the group.
    pub(super) read: &'a mut [f32],
}

impl Kernel for Scan<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, simd: S) {
        match self.shape.rule {
            Rule::GatedDelta => self.scan::<S, true>(simd),
            Rule::KimiDelta { .. } => self.scan_with_key_decays(simd),
            Rule::Mamba { .. } => self.scan::<S, false>(simd),
        }
    }
}

impl Scan<'_> {
    #[inline(always)]
    fn scan<S: Simd, const DELTA: bool>(self, simd: S) {
        let Self { shape, columns, conv_out, decay_and_beta, tile_state, read } = self;
        let (channels, keys) = (shape.group_channels(), shape.key_head_dim);
        let rows = conv_out.len() / channels;
        let key = |row: usize| &conv_out[row * channels + keys..][..keys];
        let zeros = [simd.splat(0.0); TILE];

        let mut kv_mem = zeros;
        if DELTA {
            for (entries, &key) in tile_state.iter().zip(key(0)) {
                for (sum, entries) in kv_mem.iter_mut().zip(&entries.0) {
                    *sum = simd.fma(simd.load(entries), simd.splat(key), *sum);
                }
            }
        }
        for (row, conv_out) in conv_out.chunks_exact(channels).enumerate() {
            let (mut decays, mut written) = (zeros, zeros);
            for (at, Column { head, values }) in columns.iter().enumerate() {
                let first = 2 * (row * shape.heads_per_group + head);
                let (decay, beta) = (decay_and_beta[first], decay_and_beta[first + 1]);
                decays[at] = simd.splat(decay);
                let mut value = simd.load_some(&conv_out[2 * keys..][values.clone()]);
                if DELTA {
                    value = simd.sub(value, simd.mul(decays[at], kv_mem[at]));
                }
                written[at] = simd.mul(value, simd.splat(beta));
            }
            let mut sums = zeros;
            kv_mem = zeros;
            let factors = conv_out.iter().zip(key(row)).zip(key((row + 1).min(rows - 1)));
            for (entries, ((&query, &key), &next_key)) in tile_state.iter_mut().zip(factors) {
                for (at, entries) in entries.0.iter_mut().enumerate() {
                    let decayed = simd.mul(simd.load(entries), decays[at]);
                    let updated = simd.fma(written[at], simd.splat(key), decayed);
                    *entries = simd.lanes(updated);
                    sums[at] = simd.fma(updated, simd.splat(query), sums[at]);
                    if DELTA {
                        kv_mem[at] = simd.fma(updated, simd.splat(next_key), kv_mem[at]);
                    }
                }
            }
            for (column, sum) in columns.iter().zip(sums) {
                simd.store_some(&mut read[row * shape.group_width()..][column.values.clone()], sum);
            }
        }
    }

    /// A decay cannot be taken out of the sum over the keys, so `kv_mem` is of the decayed state.
    #[inline(always)]
    fn scan_with_key_decays<S: Simd>(self, simd: S) {
        let Self { shape, columns, conv_out, decay_and_beta, tile_state, read } = self;
        let (channels, keys) = (shape.group_channels(), shape.key_head_dim);
        let rows = conv_out.len() / channels;
        let keys_and_decays = |row: usize| {
            conv_out[row * channels + keys..][..keys]
                .iter()
                .zip(&decay_and_beta[row * (keys + 1)..])
        };
        let zeros = [simd.splat(0.0); TILE];

        let mut kv_mem = zeros;
        for (entries, (key, decay)) in tile_state.iter().zip(keys_and_decays(0)) {
            for (sum, entries) in kv_mem.iter_mut().zip(&entries.0) {
                *sum = simd.fma(simd.load(entries), simd.splat(key * decay), *sum);
            }
        }
        for (row, conv_out) in conv_out.chunks_exact(channels).enumerate() {
            let beta = simd.splat(decay_and_beta[row * (keys + 1) + keys]);
            let mut written = zeros;
            for (at, column) in columns.iter().enumerate() {
                let value = simd.load_some(&conv_out[2 * keys..][column.values.clone()]);
                written[at] = simd.mul(simd.sub(value, kv_mem[at]), beta);
            }
            let mut sums = zeros;
            kv_mem = zeros;
            let next = keys_and_decays((row + 1).min(rows - 1)).map(|(key, decay)| key * decay);
            let factors = conv_out.iter().zip(keys_and_decays(row)).zip(next);
            for (entries, ((&query, (&key, &decay)), next)) in tile_state.iter_mut().zip(factors) {
                for (at, entries) in entries.0.iter_mut().enumerate() {
                    let decayed = simd.mul(simd.load(entries), simd.splat(decay));
                    let updated = simd.fma(written[at], simd.splat(key), decayed);
                    *entries = simd.lanes(updated);
                    sums[at] = simd.fma(updated, simd.splat(query), sums[at]);
                    kv_mem[at] = simd.fma(updated, simd.splat(next), kv_mem[at]);
                }
            }
            for (column, sum) in columns.iter().zip(sums) {
                simd.store_some(&mut read[row * shape.group_width()..][column.values.clone()], sum);
            }
        }
    }
}
