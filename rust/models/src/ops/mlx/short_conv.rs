//! The short convolution. One gather finds the inputs that every row of the batch sees.

use std::ops::Range;

use mlx_rs::{Array, Dtype, ops};

use super::rewindable::Rewindable;
use crate::cache::{
    Cache, CacheCodec, CacheCosts, CacheSpan, MAX_UNSETTLED_TOKENS, RecordReader, RecordWriter,
    StateKey, Step, index_array,
};
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::ffi;
use crate::ops::spec::fields::CONV_STATE;
use crate::ops::spec::{ShortConvOp, ShortConvSpec, check_unsettled};

pub(crate) struct MlxShortConv {
    weight: Array,
    bias: Option<Array>,
    cache: StateKey<RecentInputs>,
}

/// A row for each of the last `kernel - 1` settled tokens, and then for each unsettled one.
type RecentInputs = Rewindable<Array>;

impl MlxShortConv {
    pub(crate) fn new(tensors: &Tensors, spec: ShortConvSpec) -> Self {
        let ShortConvSpec { weight, bias, groups } = spec;
        let [kernel, channels] = ffi::matrix_shape(&weight);
        let dtype = tensors.dtype();
        let bytes = (kernel - 1 + MAX_UNSETTLED_TOKENS) * channels * ffi::size_of(dtype);
        let group_shape = [kernel - 1, channels / groups.len()];
        let codec = |cache| ShortConvCodec { groups, group_shape, dtype, cache };
        let cache = tensors.declare_state(&CacheCosts::of_recurrent(bytes), codec);
        Self { weight, bias, cache }
    }
}

impl ShortConvOp for MlxShortConv {
    fn forward(&self, input: &Array, step: &mut Step) -> Result<Array> {
        check_unsettled(step)?;
        let [kernel, channels] = ffi::matrix_shape(&self.weight);
        let reach = kernel - 1;
        // The step's rows, and then what each sequence has kept.
        let (mut parts, mut next_row) = (vec![input.clone()], step.rows());
        let (mut windows, mut kept) = (Vec::new(), Vec::new());
        for segment in &mut step.segments {
            let (rows, replayed) = segment.state(&self.cache).clone().at(segment.position)?;
            let earlier = match rows {
                Some(rows) => rows,
                None => ops::zeros_dtype(&ffi::dims([reach, channels]), input.dtype())?,
            };
            let in_order: Vec<_> =
                (next_row..next_row + reach + replayed).chain(segment.rows.clone()).collect();
            windows.extend(in_order[replayed..].windows(kernel).flatten().copied());
            let unsettled = segment.unsettled().min(in_order.len() - reach);
            kept.push(in_order[in_order.len() - reach - unsettled..].to_vec());
            next_row += earlier.dim(0) as usize;
            parts.push(earlier);
        }
        let table = ops::concatenate(&parts, 0)?;
        let seen = table.take_axis(index_array(windows), 0)?;
        let seen = seen.reshape(&ffi::dims([step.rows(), kernel, channels]))?;
        let mut output = seen.multiply(&self.weight)?.sum_axis(1, false)?;
        if let Some(bias) = &self.bias {
            output = output.add(bias)?;
        }
        output = output.as_dtype(input.dtype())?;
        for (segment, kept) in step.segments.iter_mut().zip(kept) {
            let unsettled = kept.len() - reach;
            // A copy, and evaluated with the step, so that it keeps no prompt's rows alive.
            let rows = table.take_axis(index_array(kept), 0)?;
            output = ffi::depending(&output, [&rows])?;
            *segment.state(&self.cache) = Rewindable::after(segment, rows, unsettled);
        }
        Ok(output)
    }
}

struct ShortConvCodec {
    groups: Range<usize>,
    /// `[kernel - 1, channels of one group]`.
    group_shape: [usize; 2],
    dtype: Dtype,
    cache: StateKey<RecentInputs>,
}

impl CacheCodec for ShortConvCodec {
    fn export(&self, cache: &mut Cache, span: &CacheSpan, out: &mut RecordWriter) -> Result<()> {
        if !span.has_recurrent_state() {
            return Ok(());
        }
        let (rows, first) = cache.state(&self.cache).to_export(span.total)?;
        let [reach, width] = self.group_shape;
        let latest = ffi::narrow(rows, 0, first..first + reach)?;
        let by_group = latest.reshape(&ffi::dims([reach, self.groups.len(), width]))?;
        out.write_array(CONV_STATE, self.groups.clone(), by_group.swap_axes(0, 1)?);
        Ok(())
    }

    fn import(&self, cache: &mut Cache, span: &CacheSpan, from: &RecordReader) -> Result<()> {
        if !span.has_recurrent_state() {
            return Ok(());
        }
        let by_group =
            from.read_array(CONV_STATE, self.groups.clone(), self.group_shape, self.dtype)?;
        let rows = by_group.swap_axes(1, 2)?.reshape(&[ffi::dim(self.group_shape[0]), -1])?;
        from.evaluate_later([&rows]);
        *cache.state(&self.cache) = Rewindable::settled(rows, span.total);
        Ok(())
    }
}
