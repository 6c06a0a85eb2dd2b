//! A recurrent layer as three Metal kernels, used only once they have agreed with the plain
//! operations on the machine at hand.

use exo_kernels::{Recurrence, RecurrentInputs, RecurrentShape, Rule};
use mlx_rs::{Array, Dtype};

use super::{Memory, Parameters, named, plain};
use crate::Result;
use crate::ffi::metal::{Kernel, Launch, Program};
use crate::layers::shaders::{Compile, LANES, Noise, agree, constants};

/// The most lanes that share a row of a matrix. More would spend their time on shuffles.
const LARGEST_TEAM: usize = 8;

pub(super) struct Metal {
    convolve: Box<dyn Kernel>,
    scan: Box<dyn Kernel>,
    norm: Box<dyn Kernel>,
}

fn team(shape: &RecurrentShape) -> usize {
    LARGEST_TEAM.min(1 << shape.key_width.trailing_zeros())
}

fn declarations(shape: &RecurrentShape, dtype: Dtype) -> String {
    let activation = match dtype {
        Dtype::Bfloat16 => "bfloat16_t",
        Dtype::Float16 => "half",
        _ => "float",
    };
    let (delta, shortest, longest) = match shape.rule {
        Rule::Delta => (true, 0.0, 0.0),
        Rule::Mamba { shortest_step, longest_step } => (false, shortest_step, longest_step),
    };
    let sizes = [
        ("HEADS", shape.heads()),
        ("GROUP_HEADS", shape.heads_per_group),
        ("KEY_WIDTH", shape.key_width),
        ("VALUE_WIDTH", shape.value_width),
        ("GROUP_WIDTH", shape.group_width()),
        ("NORM_WIDTH", shape.norm_width()),
        ("WIDTH", shape.width()),
        ("GROUP_CHANNELS", shape.group_channels()),
        ("CHANNELS", shape.channels()),
        ("TAPS", shape.taps),
        ("TEAM", team(shape)),
    ];
    let floats = [
        ("EPSILON", shape.epsilon),
        ("LENGTH_EPSILON", Rule::LENGTH_EPSILON),
        ("SHORTEST_STEP", shortest),
        ("LONGEST_STEP", longest),
    ];
    let constants = constants(&sizes, &floats);
    format!("typedef {activation} Activation;\nconstexpr bool DELTA = {delta};\n{constants}")
}

impl Metal {
    /// Fails if the kernels do, or if they give other results than the plain operations.
    pub(super) fn checked(shape: &RecurrentShape, dtype: Dtype, compile: Compile) -> Result<Self> {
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
                include_str!("convolve.metal"),
                &[
                    c"channels",
                    c"steps",
                    c"strengths",
                    c"history",
                    c"weights",
                    c"filter_bias",
                    c"rates",
                    c"step_bias",
                ],
                &[c"mixed", c"paces", c"next_history"],
            )?,
            scan: compile(
                "scan",
                include_str!("scan.metal"),
                &[c"mixed", c"paces", c"matrices", c"skips"],
                &[c"readings", c"next_matrices"],
            )?,
            norm: compile(
                "norm",
                include_str!("norm.metal"),
                &[c"readings", c"gates", c"weights"],
                &[c"output"],
            )?,
        })
    }

    /// As [`plain::advance`]. The memory comes from the same launches as the output, so it is
    /// evaluated with it.
    pub(super) fn advance(
        &self,
        layer: &Parameters,
        inputs: RecurrentInputs<&Array>,
        memory: &Memory,
    ) -> Result<(Array, Memory)> {
        let RecurrentInputs { channels, gates, steps, strengths } = inputs;
        let Parameters { shape, filter, filter_bias, rates, step_bias, skips, norm } = layer;
        let (rows, [history, matrices]) = (channels.dim(0) as usize, Memory::shapes(shape));
        let wide = |shape| (shape, Dtype::Float32);
        let mut convolved = self.convolve.launch(&Launch {
            inputs: &[
                channels,
                steps,
                strengths,
                &memory.history,
                filter,
                filter_bias,
                rates,
                step_bias,
            ],
            outputs: &[[rows, shape.channels()], [rows, 2 * shape.heads()], history].map(wide),
            grid: [LANES, 2 * shape.groups + shape.heads(), rows],
            threads: LANES,
        })?;
        let mut scanned = self.scan.launch(&Launch {
            inputs: &[&convolved[0], &convolved[1], &memory.matrices, skips],
            outputs: &[[rows, shape.width()], matrices].map(wide),
            grid: [(shape.width() * team(shape)).next_multiple_of(LANES), 1, 1],
            threads: 4 * LANES,
        })?;
        let mut output = self.norm.launch(&Launch {
            inputs: &[&scanned[0], gates, norm],
            outputs: &[([rows, shape.width()], gates.dtype())],
            grid: [LANES, shape.width() / shape.norm_width(), rows],
            threads: LANES,
        })?;
        let memory = Memory { history: convolved.remove(2), matrices: scanned.remove(1) };
        Ok((output.remove(0), memory))
    }

    /// Runs a short prompt and then one more token both ways.
    fn compare(&self, shape: &RecurrentShape, dtype: Dtype) -> Result<()> {
        let mut noise = Noise::default();
        let layer = Parameters::new(&any_layer(&mut noise, shape));
        let (mut ours, mut theirs) = (Memory::empty(shape)?, Memory::empty(shape)?);
        for rows in [shape.taps + 1, 1] {
            let inputs = any_inputs(&mut noise, shape, rows, dtype)?;
            let (found, expected);
            (found, ours) = self.advance(&layer, named(|at| &inputs[at]), &ours)?;
            (expected, theirs) = plain::advance(&layer, named(|at| &inputs[at]), &theirs)?;
            agree("output", &found, &expected)?;
            agree("history", &ours.history, &theirs.history)?;
            agree("state", &ours.matrices, &theirs.matrices)?;
        }
        Ok(())
    }
}

pub(super) fn any_layer(noise: &mut Noise, shape: &RecurrentShape) -> Recurrence {
    let skip = if shape.rule == Rule::Delta { 0.0 } else { 1.0 };
    Recurrence {
        shape: *shape,
        filter: noise.between(-1.0, 1.0, shape.taps * shape.channels()),
        filter_bias: noise.between(-0.5, 0.5, shape.channels()),
        rates: noise.between(-0.5, 0.0, shape.heads()),
        step_bias: noise.between(-1.0, 1.0, shape.heads()),
        skips: noise.between(-skip, skip, shape.heads()),
        norm: noise.between(0.5, 1.5, shape.width()),
    }
}

pub(super) fn any_inputs(
    noise: &mut Noise,
    shape: &RecurrentShape,
    rows: usize,
    dtype: Dtype,
) -> Result<Vec<Array>> {
    let widths = [shape.channels(), shape.width(), shape.heads(), shape.heads()];
    widths.into_iter().map(|width| Ok(noise.array([rows, width]).as_dtype(dtype)?)).collect()
}
