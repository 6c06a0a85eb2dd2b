//! A VAE's convolutions, the moments for its norms, and its attention.

use std::ops::Range;
use std::sync::Arc;

use exo_kernels::{Conv, ConvBand, ConvNorm, Cpu, PackedHead};
use mlx_rs::{Array, Dtype};

use super::attention::plain_attention;
use super::pack::Packer;
use crate::error::Result;
use crate::load::Tensors;
use crate::mlx::ffi;
use crate::ops::spec::{
    AttentionShape, ConvOp, ConvSpec, InputNorm, MapRows, OneHeadAttentionOp, UnaryOp,
};

pub(super) struct CpuConv {
    cpu: Arc<Cpu>,
    conv: Arc<Conv>,
}

impl CpuConv {
    pub(super) fn new(packer: &Packer, tensors: &Tensors, spec: ConvSpec) -> Result<Self> {
        let (cpu, bias) = (packer.cpu(), ffi::to_floats(&spec.bias)?);
        let rounds = spec.kernel.dtype() != Dtype::Float32;
        let conv = with_floats(&spec.kernel, |kernel| {
            cpu.pack_conv(&mut packer.arena(), spec.kind, kernel, bias, rounds)
        })?;
        let fault = |error| tensors.fault("weight", format!("cannot be loaded: {error}"));
        Ok(Self { cpu, conv: Arc::new(conv.map_err(fault)?) })
    }
}

fn with_floats<T>(array: &Array, read: impl FnOnce(&[f32]) -> T) -> Result<T> {
    ffi::with_bytes(&array.as_dtype(Dtype::Float32)?, |bytes| read(bytemuck::cast_slice(bytes)))
}

/// Where a kernel finds [`MapRows`] among its inputs.
struct Operand {
    bands: Range<usize>,
    rows: Range<usize>,
    row_values: usize,
    padding: [usize; 2],
}

impl Operand {
    fn added<'a>(map: &'a MapRows, inputs: &mut Vec<&'a Array>) -> Self {
        let bands = inputs.len()..inputs.len() + map.bands.len();
        inputs.extend(&map.bands);
        let row_values = map.width * map.bands[0].dim(1) as usize;
        Self { bands, rows: map.rows.clone(), row_values, padding: map.padding }
    }

    /// A row of padding is empty.
    fn rows<'a>(&self, inputs: &[&'a [f32]]) -> Vec<&'a [f32]> {
        let all = inputs[self.bands.clone()].iter().flat_map(|&band| band.chunks(self.row_values));
        let [above, below] = self.padding.map(|rows| std::iter::repeat_n(&[][..], rows));
        above.chain(all.take(self.rows.end).skip(self.rows.start)).chain(below).collect()
    }
}

impl ConvOp for CpuConv {
    fn forward(
        &self,
        input: &MapRows,
        norm: Option<&InputNorm>,
        residual: Option<&MapRows>,
    ) -> Result<Array> {
        let (cpu, conv, width) = (Arc::clone(&self.cpu), Arc::clone(&self.conv), input.width);
        let rows = input.rows.len() + input.padding.iter().sum::<usize>();
        let shape = conv.output_shape(rows, width);
        let mut inputs: Vec<_> = norm.into_iter().flat_map(|it| [&it.scale, &it.shift]).collect();
        let norm = norm.map(|norm| (norm.rms_eps, norm.silu));
        let input = Operand::added(input, &mut inputs);
        let residual = residual.map(|residual| Operand::added(residual, &mut inputs));
        ffi::single_kernel(&inputs, shape, move |inputs, output| {
            let norm = norm.map(|(rms_epsilon, silu)| ConvNorm {
                rms_epsilon,
                scale: inputs[0],
                shift: inputs[1],
                silu,
            });
            let (rows, residual) =
                (input.rows(inputs), residual.as_ref().map(|it| it.rows(inputs)));
            let band = ConvBand { rows: &rows, width, norm, residual: residual.as_deref() };
            cpu.convolve(&conv, &band, output);
        })
    }
}

pub(super) struct CpuChannelMoments(pub(super) Arc<Cpu>);

impl UnaryOp for CpuChannelMoments {
    fn forward(&self, input: &Array) -> Result<Array> {
        let (cpu, [_, channels]) = (Arc::clone(&self.0), ffi::matrix_shape(input));
        ffi::single_kernel(&[input], [2, channels], move |inputs, output| {
            cpu.channel_moments(inputs[0], output);
        })
    }
}

pub(super) struct CpuOneHeadAttention {
    pub(super) cpu: Arc<Cpu>,
    pub(super) shape: AttentionShape,
    pub(super) rounds: bool,
}

impl OneHeadAttentionOp for CpuOneHeadAttention {
    fn over(&self, keys: &Array, values: &Array) -> Result<Box<dyn UnaryOp>> {
        let attention = plain_attention(self.shape);
        let head = with_floats(keys, |keys| {
            with_floats(values, |values| self.cpu.pack_head(attention, [keys, values], self.rounds))
        })??;
        Ok(Box::new(KeysAndValues { cpu: Arc::clone(&self.cpu), head: Arc::new(head) }))
    }
}

#[derive(Clone)]
struct KeysAndValues {
    cpu: Arc<Cpu>,
    head: Arc<PackedHead>,
}

impl UnaryOp for KeysAndValues {
    fn forward(&self, queries: &Array) -> Result<Array> {
        let Self { cpu, head } = self.clone();
        ffi::single_kernel(&[queries], ffi::matrix_shape(queries), move |inputs, output| {
            cpu.attend_to_head(&head, inputs[0], output);
        })
    }
}
