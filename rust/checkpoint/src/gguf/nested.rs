//! The second form of a K-quant, which exo's kernels take and MLX does not.

use exo_gguf::{GROUP, Part, Table, TensorType};

use crate::header::{Dtype, HeaderEntry};

/// A matrix with its file's own codes and scales: see [`Part::NestedFactors`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NestedTensors<T> {
    pub kind: TensorType,
    pub codes: T,
    pub factors: T,
}

/// Given the table of a tensor's codes for MLX. Unset for any other table or type.
pub(crate) fn nested_tensors<T>(
    flat: &Table,
    make: impl Fn(HeaderEntry, &Table) -> T,
) -> Option<NestedTensors<T>> {
    let kind = flat.tensor.kind;
    let bits = kind.nested_bits().filter(|_| flat.part == Part::Codes)?;
    let of = |part, words_per_group: usize| {
        let table = Table { part, ..flat.clone() };
        let mut shape = table.tensor.shape.clone();
        let columns = shape.last_mut().expect("a tensor has an axis");
        *columns = *columns / GROUP * words_per_group;
        let (name, bytes) = (table.tensor.name.clone(), 0..table.size() as u64);
        make(HeaderEntry { name, dtype: Dtype::U32, shape, bytes }, &table)
    };
    Some(NestedTensors {
        kind,
        codes: of(Part::NestedCodes, bits),
        factors: of(Part::NestedFactors, 2),
    })
}
