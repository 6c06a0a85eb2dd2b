use mlx_rs::Array;

use crate::cache::Step;
use crate::error::Result;

/// The sublayer through which tokens see earlier ones: attention, or a recurrence.
pub(crate) trait Mixer {
    /// The output for `input`, plus `residual`. All three are `[rows, hidden_size]`.
    fn forward_onto(
        &self,
        input: &Array,
        residual: Option<&Array>,
        step: &mut Step,
    ) -> Result<Array>;
}
