//! Runs of elementwise operations as one GPU kernel each.

use std::cell::RefCell;
use std::mem::ManuallyDrop;

use mlx_rs::Array;
use mlx_rs::error::Exception;
use mlx_rs::transforms::compile::compile;

use crate::mlx::Device;
use crate::ops::spec::{Activation, ScoringFunc};

type Compiled = Box<dyn FnMut(&[Array]) -> Result<Vec<Array>, Exception>>;

/// Names a function, with every value that it captures.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Fusion {
    Activation(Activation),
    AddGated,
    Rotation,
    RouterScores(ScoringFunc),
    RouterWeights { scale: f32 },
    ScaledSilu,
}

thread_local! {
    /// Never dropped, as MLX's own thread state may go first.
    static COMPILED: ManuallyDrop<RefCell<Vec<(Fusion, Compiled)>>> =
        const { ManuallyDrop::new(RefCell::new(Vec::new())) };
}

/// Gives `function(operands)`, which must not depend on their shapes.
pub(super) fn fused(
    device: Device,
    name: Fusion,
    operands: &[Array],
    function: impl Fn(&[Array]) -> Result<Array, Exception> + 'static,
) -> Result<Array, Exception> {
    // There, MLX would compile by running a C++ compiler.
    if device == Device::Cpu {
        return function(operands);
    }
    COMPILED.with(|functions| {
        let functions = &mut *functions.borrow_mut();
        let index = functions.iter().position(|(known, _)| *known == name).unwrap_or_else(|| {
            let function = move |operands: &[Array]| function(operands).map(|output| vec![output]);
            functions.push((name, Box::new(compile(function, true))));
            functions.len() - 1
        });
        Ok(functions[index].1(operands)?.remove(0))
    })
}
