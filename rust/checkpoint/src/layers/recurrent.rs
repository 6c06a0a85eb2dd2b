//! Layers whose state has one size whatever the length: the delta rules, and Mamba-2.

use serde_json::Value;

use crate::keys::{Result, Size};

/// Far above any real count or width. The loader lists rows group by group before it reads any.
const MAX_SIZE: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrentConfig {
    pub rule: RecurrentRule,
    /// The heads of a group share a query and a key. Tensor ranks divide the groups, or each
    /// keep the only one.
    pub num_groups: usize,
    /// Of values; a multiple of `num_groups`.
    pub num_heads: usize,
    /// Mamba's `ssm_state_size`.
    pub key_head_dim: usize,
    pub value_head_dim: usize,
    /// At least 2.
    pub conv_kernel: usize,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum RecurrentRule {
    GatedDelta,
    /// Each dimension of a key has its own decay, whose logarithm may have a `lower_bound`. A group
    /// has one head. The output's gate is a projection of low rank, unless `full_rank_gate`.
    KimiDelta {
        lower_bound: Option<f32>,
        full_rank_gate: bool,
    },
    Mamba2 {
        dt_min: f32,
        dt_max: f32,
        proj_bias: bool,
        conv_bias: bool,
    },
}

/// Mamba-2's `dt_min` and `dt_max`. A bound that is not a number is no bound.
pub(crate) fn time_step_bounds([lower, upper]: &[Value; 2]) -> Result<(f32, f32)> {
    let dt_min = lower.as_f64().map_or(0.0, |dt| dt.max(0.0) as f32);
    let dt_max = upper.as_f64().map_or(f32::MAX, |dt| f32::MAX.min(dt as f32));
    if dt_min > dt_max {
        return Err("time_step_limit must be in ascending order".into());
    }
    Ok((dt_min, dt_max))
}

/// A size, with its key for error messages.
type Named = (&'static str, Size);

pub(crate) struct RecurrentSizes {
    pub(crate) num_groups: Named,
    pub(crate) num_heads: Named,
    pub(crate) key_head_dim: Named,
    pub(crate) value_head_dim: Named,
    pub(crate) conv_kernel: Named,
}

impl RecurrentConfig {
    pub(crate) fn new(rule: RecurrentRule, sizes: RecurrentSizes) -> Result<Self> {
        let bounded = |(key, size): Named| size.at_most(key, MAX_SIZE);
        let config = Self {
            rule,
            num_groups: bounded(sizes.num_groups)?,
            num_heads: bounded(sizes.num_heads)?,
            key_head_dim: bounded(sizes.key_head_dim)?,
            value_head_dim: bounded(sizes.value_head_dim)?,
            conv_kernel: bounded(sizes.conv_kernel)?,
        };
        if !config.num_heads.is_multiple_of(config.num_groups) {
            return Err(format!(
                "{} ({}) must be a multiple of {} ({})",
                sizes.num_heads.0, config.num_heads, sizes.num_groups.0, config.num_groups
            ));
        }
        if config.conv_kernel < 2 {
            return Err(format!("{} must be at least 2", sizes.conv_kernel.0));
        }
        Ok(config)
    }

    pub fn heads_per_group(&self) -> usize {
        self.num_heads / self.num_groups
    }

    pub(crate) fn decays_per_head(&self) -> usize {
        if matches!(self.rule, RecurrentRule::KimiDelta { .. }) { self.key_head_dim } else { 1 }
    }
}
