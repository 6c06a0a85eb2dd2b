//! The activations that pass from one pipeline rank to the next.

use exo_models::Group;
use exo_models::ffi::{self, Placeholder};
use mlx_rs::{Array, Dtype, transforms};

use crate::error::{Error, Result};
use crate::protocol::Activations;

/// `[rows, width]`, in the type that they were computed in. They may not be evaluated yet.
pub(crate) struct HiddenStates(pub(super) Array);

impl HiddenStates {
    pub(crate) fn describe(&self) -> Activations {
        let shape = [self.0.dim(0) as usize, self.0.dim(1) as usize];
        Activations { shape, dtype: self.0.dtype().into() }
    }

    /// Sets MLX's operations going, and does not wait for them.
    pub(crate) fn queue(&self) -> Result<()> {
        Ok(transforms::async_eval([&self.0])?)
    }

    pub(crate) fn evaluate(&self) -> Result<()> {
        Ok(ffi::evaluate([&self.0])?)
    }

    pub(crate) fn with_bytes(&self, read: impl FnOnce(&[u8]) -> Result<()>) -> Result<()> {
        ffi::with_bytes(&self.0, read)?
    }

    pub(crate) fn start_sending(&self, group: Group, to_rank: usize) -> Result<()> {
        group.start_sending(&self.0, to_rank)?;
        Ok(())
    }
}

/// Hidden states that the rank before is still computing. A graph may be built on them, but it is
/// evaluated only after [`Self::receive`], since Metal kills work that waits for five seconds.
pub(crate) struct IncomingStates(Source);

enum Source {
    Link(Placeholder),
    Group(Array),
}

impl IncomingStates {
    pub(crate) fn over_link(activations: Activations) -> Result<Self> {
        let placeholder = Placeholder::new(&activations.shape, float_type(activations)?)?;
        Ok(Self(Source::Link(placeholder)))
    }

    pub(crate) fn over_group(
        activations: Activations,
        group: Group,
        from_rank: usize,
    ) -> Result<Self> {
        let array = group.receive(activations.shape, float_type(activations)?, from_rank)?;
        Ok(Self(Source::Group(array)))
    }

    /// Those of the given rows, which ascend.
    pub(crate) fn select(&self, rows: &[u32]) -> Result<HiddenStates> {
        let array = match &self.0 {
            Source::Link(placeholder) => placeholder.array(),
            Source::Group(array) => array,
        };
        if rows.len() == array.dim(0) as usize {
            return Ok(HiddenStates(array.clone()));
        }
        Ok(HiddenStates(array.take_axis(Array::from_slice(rows, &[ffi::dim(rows.len())]), 0)?))
    }

    /// Takes them from the link's `payload`, or else spins a core until the group has them.
    pub(crate) fn receive(self, payload: &[u8]) -> Result<()> {
        match self.0 {
            Source::Link(placeholder) if placeholder.array().nbytes() == payload.len() => {
                placeholder.fill(payload);
                Ok(())
            }
            Source::Link(_) => Err(Error::ring("the activations do not match their shape")),
            Source::Group(array) => Ok(ffi::evaluate([&array])?),
        }
    }
}

pub(super) fn float_type(activations: Activations) -> Result<Dtype> {
    match Dtype::try_from(activations.dtype) {
        Ok(float @ (Dtype::Float32 | Dtype::Float16 | Dtype::Bfloat16)) => Ok(float),
        _ => Err(Error::ring("the activations are not floats")),
    }
}
