//! A gated convolution over each channel's last few inputs.

use crate::keys::{Result, Size};

/// Far above any real length.
const MAX_KERNEL: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ShortConvConfig {
    /// Tensor ranks divide this many equal groups of channels.
    pub num_groups: usize,
    pub group_channels: usize,
    /// How many tokens it sees, the current one included. At least 2.
    pub kernel: usize,
    /// Of the convolution and both projections.
    pub bias: bool,
}

impl ShortConvConfig {
    /// `key` is the kernel's, for error messages.
    pub(crate) fn new(
        channels: usize,
        num_groups: usize,
        (key, kernel): (&str, Size),
        bias: bool,
    ) -> Result<Self> {
        if !channels.is_multiple_of(num_groups) {
            return Err(format!("{channels} channels cannot form {num_groups} equal groups"));
        }
        match kernel.at_most(key, MAX_KERNEL)? {
            1 => Err(format!("{key} must be at least 2")),
            kernel => Ok(Self { num_groups, group_channels: channels / num_groups, kernel, bias }),
        }
    }

    pub fn channels(&self) -> usize {
        self.num_groups * self.group_channels
    }
}
