//! Scales each token's queries by a factor that grows with its position.

use exo_checkpoint::QueryScaling;
use mlx_rs::Array;

use crate::cache::Step;
use crate::error::Result;
use crate::mlx::ffi;

/// A rotation commutes with the scaling. Within the first period it adds nothing to the graph.
pub(super) fn scaled(queries: Array, scaling: Option<QueryScaling>, step: &Step) -> Result<Array> {
    let applies =
        |scaling: &QueryScaling| step.positions().any(|at| scaling.first + at >= scaling.period);
    let Some(scaling) = scaling.filter(applies) else { return Ok(queries) };
    let factors: Vec<_> = step.positions().map(|at| scaling.factor(at)).collect();
    let factors = Array::from_slice(&factors, &ffi::dims([factors.len(), 1]));
    Ok(queries.multiply(factors.as_dtype(queries.dtype())?)?)
}
