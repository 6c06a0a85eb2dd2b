//! A recurrent layer as three Metal kernels, used only once they have agreed with the plain
//! operations on the machine at hand.

use mlx_rs::{Array, Dtype};

use super::arrays::{ArrayParams, StateArrays, Tokens};
use super::plain;
use crate::error::Result;
use crate::mlx::ffi;
use crate::mlx::ffi::metal::{Kernel, Launch, Program};
use crate::mlx::shaders::{Compile, LANES, Noise, agree, constants};
use crate::ops::spec::{RecurrentInputs, RecurrentParams, RecurrentShape, Rule};

/// The most lanes that share a row of a matrix. More would spend their time on shuffles.
const LARGEST_TEAM: usize = 8;

/// The columns of [`table`]. MLX puts an input of fewer values in another address space, so a
/// batch of one would be compiled apart from the kernel that was checked.
const TABLE_WIDTH: usize = 8;

pub(crate) struct MetalRecurrence {
    convolve: Box<dyn Kernel>,
    scan: Box<dyn Kernel>,
    norm: Box<dyn Kernel>,
}

fn team(shape: &RecurrentShape) -> usize {
    LARGEST_TEAM.min(1 << shape.key_head_dim.trailing_zeros())
}

fn declarations(shape: &RecurrentShape, dtype: Dtype) -> String {
    let activation = match dtype {
        Dtype::Bfloat16 => "bfloat16_t",
        Dtype::Float16 => "half",
        _ => "float",
    };
    let (lower_bound, dt_min, dt_max) = match shape.rule {
        Rule::GatedDelta => (None, 0.0, 0.0),
        Rule::KimiDelta { lower_bound } => (lower_bound, 0.0, 0.0),
        Rule::Mamba { dt_min, dt_max } => (None, dt_min, dt_max),
    };
    let sizes = [
        ("HEADS", shape.heads()),
        ("GROUP_HEADS", shape.heads_per_group),
        ("DECAYS", shape.decays()),
        ("HEAD_DECAYS", shape.decays_per_head()),
        ("KEY_HEAD_DIM", shape.key_head_dim),
        ("VALUE_HEAD_DIM", shape.value_head_dim),
        ("GROUP_WIDTH", shape.group_width()),
        ("NORM_WIDTH", shape.norm_width()),
        ("WIDTH", shape.width()),
        ("GROUP_CHANNELS", shape.group_channels()),
        ("CHANNELS", shape.channels()),
        ("CONV_KERNEL", shape.conv_kernel),
        ("TEAM", team(shape)),
        ("UNSETTLED_WIDTH", StateArrays::widths(shape)[2]),
        ("TABLE_WIDTH", TABLE_WIDTH),
    ];
    let floats = [
        ("EPSILON", shape.epsilon),
        ("L2_NORM_EPSILON", Rule::L2_NORM_EPSILON),
        ("DT_MIN", dt_min),
        ("DT_MAX", dt_max),
        ("LOWER_BOUND", lower_bound.unwrap_or(0.0)),
    ];
    let flags = [
        ("DELTA", shape.rule.is_delta()),
        ("KIMI", shape.rule.is_kimi_delta()),
        ("BOUNDED", lower_bound.is_some()),
    ];
    let flags = flags.map(|(name, holds)| format!("constexpr bool {name} = {holds};\n")).concat();
    let constants = constants(&sizes, &floats);
    format!("typedef {activation} Activation;\n{flags}{constants}")
}

/// A row for each sequence, as `sequence.metal` reads it.
fn table(state: &StateArrays, sequences: &[Tokens]) -> Array {
    let (mut first_row, mut first_token, mut first_held, mut first_kept) = (0, 0, 0, 0);
    let mut values = Vec::with_capacity(sequences.len() * TABLE_WIDTH);
    for (tokens, num_held) in sequences.iter().zip(&state.num_unsettled) {
        values.extend(ffi::dims([tokens.count(), tokens.replayed, tokens.settling]));
        values.extend(ffi::dims([first_row, first_token, first_held, first_kept, 0]));
        first_row += tokens.rows;
        first_token += tokens.count();
        first_held += num_held;
        first_kept += tokens.unsettled();
    }
    Array::from_slice(&values, &ffi::dims([sequences.len(), TABLE_WIDTH]))
}

impl MetalRecurrence {
    /// Fails if the kernels do, or if they give other results than the plain operations.
    pub(crate) fn checked(shape: &RecurrentShape, dtype: Dtype, compile: Compile) -> Result<Self> {
        let metal = Self::new(shape, dtype, compile)?;
        metal.compare(shape, dtype)?;
        Ok(metal)
    }

    fn new(shape: &RecurrentShape, dtype: Dtype, compile: Compile) -> Result<Self> {
        let declarations = declarations(shape, dtype);
        let compile = |name, body: &str, inputs, outputs| {
            compile(&Program { name, body: format!("{declarations}{body}"), inputs, outputs })
        };
        Ok(Self {
            convolve: compile(
                "convolve",
                concat!(include_str!("sequence.metal"), include_str!("convolve.metal")),
                &[
                    c"table",
                    c"channels",
                    c"dt",
                    c"beta",
                    c"conv_state",
                    c"unsettled",
                    c"weights",
                    c"conv_bias",
                    c"A",
                    c"dt_bias",
                ],
                &[c"conv_out", c"decay_and_beta", c"next_conv_state", c"next_unsettled"],
            )?,
            scan: compile(
                "scan",
                concat!(include_str!("sequence.metal"), include_str!("scan.metal")),
                &[c"table", c"conv_out", c"decay_and_beta", c"ssm_state", c"D"],
                &[c"readings", c"next_ssm_state"],
            )?,
            norm: compile(
                "norm",
                include_str!("norm.metal"),
                &[c"readings", c"gates", c"weights"],
                &[c"output"],
            )?,
        })
    }

    /// As [`plain::advance`]. The state comes from the same launches as the output, so it is
    /// evaluated with it.
    pub(crate) fn advance(
        &self,
        params: &ArrayParams,
        inputs: RecurrentInputs<&Array>,
        state: &StateArrays,
        sequences: &[Tokens],
    ) -> Result<(Array, StateArrays)> {
        let RecurrentInputs { channels, gates, dt, beta } = inputs;
        let ArrayParams { shape, conv_weight, conv_bias, a, dt_bias, d, norm } = params;
        let (rows, batch) = (channels.dim(0) as usize, sequences.len());
        let counts = sequences.iter().map(Tokens::count);
        let (tokens, longest) = (counts.clone().sum(), counts.max().unwrap_or(0));
        let num_unsettled: Vec<_> = sequences.iter().map(Tokens::unsettled).collect();
        let kept: usize = num_unsettled.iter().sum();
        let [conv_width, ssm_width, unsettled_width] = StateArrays::widths(shape);
        let table = &table(state, sequences);
        // Metal needs a buffer for every argument, even one that is not read or written.
        let held = state.unsettled.as_ref().unwrap_or(channels);
        let next_unsettled = if kept == 0 { [1, 1] } else { [kept, unsettled_width] };

        let wide = |shape| (shape, Dtype::Float32);
        let conv_state = &state.conv_state;
        let mut convolved = self.convolve.launch(&Launch {
            inputs: &[
                table,
                channels,
                dt,
                beta,
                conv_state,
                held,
                conv_weight,
                conv_bias,
                a,
                dt_bias,
            ],
            outputs: &[
                wide([tokens, shape.channels()]),
                wide([tokens, shape.decays() + shape.heads()]),
                wide([batch, conv_width]),
                (next_unsettled, channels.dtype()),
            ],
            grid: [longest * LANES, 2 * shape.groups + shape.heads(), batch],
            threads: LANES,
        })?;
        let mut scanned = self.scan.launch(&Launch {
            inputs: &[table, &convolved[0], &convolved[1], &state.ssm_state, d],
            outputs: &[[rows, shape.width()], [batch, ssm_width]].map(wide),
            grid: [(shape.width() * team(shape)).next_multiple_of(LANES), 1, batch],
            threads: 4 * LANES,
        })?;
        let mut output = self.norm.launch(&Launch {
            inputs: &[&scanned[0], gates, norm],
            outputs: &[([rows, shape.width()], gates.dtype())],
            grid: [LANES, shape.width() / shape.norm_width(), rows],
            threads: LANES,
        })?;
        let unsettled = convolved.pop().filter(|_| kept > 0);
        let (conv_state, ssm_state) = (convolved.remove(2), scanned.remove(1));
        Ok((output.remove(0), StateArrays { conv_state, ssm_state, unsettled, num_unsettled }))
    }

    /// Runs a batch both ways: two short prompts with draft tokens, and two steps before which
    /// some of those are taken back.
    fn compare(&self, shape: &RecurrentShape, dtype: Dtype) -> Result<()> {
        let mut noise = Noise::default();
        let params = ArrayParams::new(&any_params(&mut noise, shape));
        let mut ours = StateArrays::concatenate(vec![StateArrays::zeros(shape)?; 2])?;
        let mut theirs = ours.clone();
        let tokens = |replayed, rows, settling| Tokens { replayed, rows, settling };
        for sequences in &[
            [tokens(0, shape.conv_kernel + 1, shape.conv_kernel - 1), tokens(0, 3, 1)],
            [tokens(1, 1, 1), tokens(2, 1, 0)],
            [tokens(0, 1, 1), tokens(2, 1, 3)],
        ] {
            let rows = sequences.iter().map(|tokens| tokens.rows).sum();
            let inputs = any_inputs(&mut noise, shape, rows, dtype)?;
            let (found, expected);
            (found, ours) = self.advance(&params, named(&inputs), &ours, sequences)?;
            (expected, theirs) = plain::advance(&params, named(&inputs), &theirs, sequences)?;
            agree("output", &found, &expected)?;
            agree("conv_state", &ours.conv_state, &theirs.conv_state)?;
            agree("ssm_state", &ours.ssm_state, &theirs.ssm_state)?;
            if let (Some(found), Some(expected)) = (&ours.unsettled, &theirs.unsettled) {
                agree("unsettled input", found, expected)?;
            }
        }
        Ok(())
    }
}

pub(super) fn any_params(noise: &mut Noise, shape: &RecurrentShape) -> RecurrentParams {
    let d_limit = if shape.rule.is_delta() { 0.0 } else { 1.0 };
    RecurrentParams {
        shape: *shape,
        conv_weight: noise.between(-1.0, 1.0, shape.conv_kernel * shape.channels()),
        conv_bias: noise.between(-0.5, 0.5, shape.channels()),
        a: noise.between(-0.5, 0.0, shape.decays()),
        dt_bias: noise.between(-1.0, 1.0, shape.decays()),
        d: noise.between(-d_limit, d_limit, shape.heads()),
        norm: noise.between(0.5, 1.5, shape.width()),
    }
}

/// From [`any_inputs`].
pub(super) fn named(inputs: &[Array]) -> RecurrentInputs<&Array> {
    RecurrentInputs { channels: &inputs[0], gates: &inputs[1], dt: &inputs[2], beta: &inputs[3] }
}

pub(super) fn any_inputs(
    noise: &mut Noise,
    shape: &RecurrentShape,
    rows: usize,
    dtype: Dtype,
) -> Result<Vec<Array>> {
    let widths = [shape.channels(), shape.width(), shape.decays(), shape.heads()];
    widths.into_iter().map(|width| Ok(noise.array([rows, width]).as_dtype(dtype)?)).collect()
}
