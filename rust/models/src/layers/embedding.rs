use std::rc::Rc;
use std::sync::Arc;

use mlx_rs::{Array, Dtype};

use super::matrix::Matrix;
use super::{Linear, Stored};
use crate::weights::Weights;
use crate::{Result, ffi};

pub(crate) struct Embedding {
    table: Rc<Matrix>,
    dtype: Dtype,
}

impl Embedding {
    pub(crate) fn load(weights: &Weights, vocabulary: usize, width: usize) -> Result<Self> {
        Ok(Self {
            table: Rc::new(Matrix::load(&Stored::find(weights, [vocabulary, width])?, None)?),
            dtype: weights.loader.dtype,
        })
    }

    pub(crate) fn from_array(weights: &Weights, table: Array) -> Result<Self> {
        ffi::evaluate([&table])?;
        let table = Rc::new(Matrix::Dense(table).for_backend(weights)?);
        Ok(Self { table, dtype: weights.loader.dtype })
    }

    /// The same weights as a projection onto the vocabulary.
    pub(crate) fn tied(&self) -> Linear {
        Linear::sharing(&self.table)
    }

    pub(crate) fn forward(&self, tokens: &Array) -> Result<Array> {
        match &*self.table {
            Matrix::Dense(table) => Ok(table.take_axis(tokens, 0)?),
            Matrix::Quantized(table) => table.rows(tokens, self.dtype),
            Matrix::Packed(_, table) => {
                let table = Arc::clone(table);
                ffi::single_kernel(
                    &[tokens],
                    [tokens.size(), table.columns()],
                    move |inputs, output| {
                        for (token, row) in
                            inputs[0].iter().zip(output.chunks_exact_mut(table.columns()))
                        {
                            table.read_row(token.to_bits() as usize, row);
                        }
                    },
                )
            }
        }
    }
}
