//! What ranks do together. Both of the two run each of these at once.

use exo_models::{Backend, Partition, ffi};
use mlx_rs::{Array, Dtype};

use crate::blueprint::Blueprint;
use crate::formats::{Float, Format};
use crate::models::Trial;
use crate::{Error, Rank, Result};

const DTYPES: [Dtype; 3] = [Dtype::Float32, Dtype::Bfloat16, Dtype::Float16];
/// One token's activations, and a chunk's, which MLX's ring sends in segments.
const SHAPES: [[usize; 2]; 2] = [[1, 576], [129, 1024]];

#[derive(Clone, Copy)]
pub(crate) enum Collective {
    AllSum,
    SendAndReceive,
    TensorParallel,
}

impl Collective {
    pub(crate) const ALL: [Self; 3] = [Self::AllSum, Self::SendAndReceive, Self::TensorParallel];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::AllSum => "all_sum",
            Self::SendAndReceive => "send and receive",
            Self::TensorParallel => "tensor parallelism",
        }
    }

    pub(crate) fn run(self, backend: &Backend, rank: Rank) -> Result<String> {
        match self {
            Self::AllSum => each_array(|shape, dtype| {
                let sum = rank.group.sum(&on_device(shape, dtype, rank.index + 1)?)?;
                Ok((sum, 3))
            }),
            Self::SendAndReceive => each_array(|shape, dtype| {
                let (own, other) = (on_device(shape, dtype, rank.index + 1)?, 1 - rank.index);
                if rank.index == 0 {
                    rank.group.start_sending(&own, other)?;
                }
                let received = rank.group.receive(shape, dtype, other)?;
                ffi::evaluate([&received])?;
                if rank.index == 1 {
                    ffi::evaluate([&rank.group.start_sending(&own, other)?])?;
                }
                Ok((received, other + 1))
            }),
            Self::TensorParallel => {
                let partition =
                    Partition { group: rank.group, rank: rank.index, shares: vec![1, 1] };
                let trial = Trial::new(Blueprint::named("experts"), Format::dense(Float::Bfloat16));
                trial.run(backend, Some(partition))
            }
        }
    }
}

/// Small whole numbers, which every type holds exactly.
fn pattern([rows, columns]: [usize; 2], factor: usize) -> Vec<f32> {
    (0..rows * columns).map(|at| (at % 61 * factor) as f32).collect()
}

/// The result of an operation, so that on a GPU the collective must wait for another stream.
fn on_device(shape: [usize; 2], dtype: Dtype, factor: usize) -> Result<Array> {
    let ones = Array::from_slice(&pattern(shape, 1), &ffi::dims(shape));
    Ok(ones.multiply(Array::from_f32(factor as f32))?.as_dtype(dtype)?)
}

/// `exchange` gives an array, and the factor of the pattern that it should hold. All are run before
/// any is judged, so that the ranks stay in step whatever each finds.
fn each_array(exchange: impl Fn([usize; 2], Dtype) -> Result<(Array, usize)>) -> Result<String> {
    let mut wrong = Vec::new();
    for shape in SHAPES {
        for dtype in DTYPES {
            let (found, factor) = exchange(shape, dtype)?;
            if ffi::to_floats(&found)? != pattern(shape, factor) {
                wrong.push(format!("{shape:?} of {dtype:?}"));
            }
        }
    }
    if !wrong.is_empty() {
        return Err(Error::Mismatch(format!("the values are wrong for {}", wrong.join(", "))));
    }
    Ok("every value is exact".into())
}
