//! Rotary position embeddings, as `rope_parameters` or the older keys describe them.

use serde::Deserialize;
use serde_json::Value;

use crate::keys::{Keys, Result, missing};

const DEFAULT_THETA: f64 = 10_000.0;
/// The most pairs that LongRoPE can scale. Phi's heads have 48 or 64.
const MAX_LONG_ROPE_PAIRS: usize = 64;

/// Layers with equal configs can share their tables.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RopeConfig {
    /// How many of a head's dimensions rotate: even, and not 0.
    pub dims: usize,
    /// Whether a pair is two neighbours, which MLX calls traditional.
    pub interleaved: bool,
    pub theta: f64,
    pub scaling: RopeScaling,
    /// Set for multimodal positions: how many pairs follow a token's time, row and column.
    pub mrope_section: Option<[usize; 3]>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(clippy::large_enum_variant, reason = "configs are `Copy`, and a layer has only one")]
pub enum RopeScaling {
    None,
    Linear {
        factor: f64,
    },
    /// The frequencies are those of the whole head, and only this share of the pairs rotate.
    Proportional {
        factor: f64,
        partial_rotary_factor: f64,
    },
    Llama3 {
        factor: f64,
        original_max_position_embeddings: f64,
        low_freq_factor: f64,
        high_freq_factor: f64,
    },
    Yarn(YarnScaling),
    LongRope(LongRopeScaling),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct LongRopeScaling {
    /// What each pair is slowed by. Those past the last pair mean nothing.
    pub factors: [f32; MAX_LONG_ROPE_PAIRS],
    /// Multiplies the rotated dimensions.
    pub attention_factor: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct YarnScaling {
    pub factor: f64,
    pub original_max_position_embeddings: f64,
    pub beta_fast: f64,
    pub beta_slow: f64,
    /// Whether the ends of the blended range are rounded outwards to whole pairs.
    pub truncate: bool,
    /// Multiplies the rotated dimensions. From `mscale` and `mscale_all_dim` unless it is given.
    pub attention_factor: f64,
}

/// At the top level, and again in `rope_parameters`, which wins.
#[derive(Clone, Copy, Default, Deserialize)]
pub(crate) struct BaseKeys {
    pub(crate) rope_theta: Option<f64>,
    pub(crate) partial_rotary_factor: Option<f64>,
    pub(crate) max_position_embeddings: Option<f64>,
    /// Phi keeps LongRoPE's at the top level.
    pub(crate) original_max_position_embeddings: Option<f64>,
}

#[derive(Deserialize)]
struct ScalingKeys {
    rope_type: Option<String>,
    r#type: Option<String>,
    mrope_section: Option<[usize; 3]>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    truncate: Option<bool>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    attention_factor: Option<f64>,
    short_factor: Option<Vec<f32>>,
    long_factor: Option<Vec<f32>>,
}

impl ScalingKeys {
    fn kind(&self) -> &str {
        self.rope_type.as_deref().or(self.r#type.as_deref()).unwrap_or("default")
    }

    /// Phi-3's first configs called it `su` or `yarn`.
    fn is_long_rope(&self) -> bool {
        matches!(self.kind(), "longrope" | "su")
            || self.kind() == "yarn" && self.long_factor.is_some()
    }
}

/// The three places that hold RoPE's keys.
#[derive(Clone, Copy, Default)]
pub(crate) struct RopeKeys<'a> {
    pub(crate) top_level: BaseKeys,
    pub(crate) rope_scaling: Option<Keys<'a>>,
    pub(crate) rope_parameters: Option<Keys<'a>>,
}

impl<'a> RopeKeys<'a> {
    pub(crate) fn read(keys: Keys<'a>) -> Result<Self> {
        Ok(Self {
            top_level: keys.read()?,
            rope_scaling: keys.section("rope_scaling"),
            rope_parameters: keys.section("rope_parameters"),
        })
    }

    /// For an architecture whose `rope_theta` has a default of its own.
    pub(crate) fn or_theta(mut self, default: f64) -> Self {
        self.top_level.rope_theta.get_or_insert(default);
        self
    }

    /// Rotates the first `dims` dimensions.
    pub(crate) fn rope(&self, dims: usize, interleaved: bool) -> Result<RopeConfig> {
        if dims == 0 || !dims.is_multiple_of(2) {
            return Err(format!("{dims} dimensions cannot be rotated in pairs"));
        }
        let nested: BaseKeys = or_empty(self.rope_parameters.or(self.rope_scaling)).read()?;
        Ok(RopeConfig {
            dims,
            interleaved,
            theta: nested.rope_theta.or(self.top_level.rope_theta).unwrap_or(DEFAULT_THETA),
            scaling: self.long_rope(dims / 2)?.map_or_else(|| self.scaling(), Ok)?,
            mrope_section: self.mrope_section()?,
        })
    }

    /// Rotates the share of each head that `partial_rotary_factor` gives, or else `default`.
    pub(crate) fn partial_rope(&self, head_dim: usize, default: f64) -> Result<RopeConfig> {
        let share = self.partial_rotary_factor(default)?;
        // The term keeps a share that was computed from a width from falling just short of it.
        self.rope((head_dim as f64 * share + 1e-6) as usize, false)
    }

    pub(crate) fn mrope_section(&self) -> Result<Option<[usize; 3]>> {
        // A `rope_scaling` that someone added for YaRN may not repeat it.
        let parameters: ScalingKeys = or_empty(self.rope_parameters).read()?;
        Ok(self.scaling_keys()?.mrope_section.or(parameters.mrope_section))
    }

    /// The context that YaRN stretches the original one to, if it is used.
    pub(crate) fn yarn_context(&self) -> Option<usize> {
        let Ok(RopeScaling::Yarn(yarn)) = self.scaling() else { return None };
        Some((yarn.factor * yarn.original_max_position_embeddings) as usize)
    }

    /// What YaRN multiplies whole queries and keys by, rather than their rotated part.
    pub(crate) fn mscale_all_dim(&self) -> Result<f32> {
        let keys = self.scaling_keys()?;
        let weight = keys.mscale_all_dim.unwrap_or(0.0) as f32;
        let factor = keys.factor.unwrap_or(1.0) as f32;
        Ok(1.0 + 0.1 * weight * factor.max(1.0).ln())
    }

    fn scaling_keys(&self) -> Result<ScalingKeys> {
        or_empty(self.rope_scaling.or(self.rope_parameters)).read()
    }

    fn partial_rotary_factor(&self, default: f64) -> Result<f64> {
        let nested: BaseKeys = or_empty(self.rope_parameters).read()?;
        let given = nested.partial_rotary_factor.or(self.top_level.partial_rotary_factor);
        match given.unwrap_or(default) {
            share if share > 0.0 && share <= 1.0 => Ok(share),
            share => {
                Err(format!("partial_rotary_factor must be above 0 and at most 1, not {share}"))
            }
        }
    }

    /// transformers changes from the short factors to the long ones when a sequence outgrows the
    /// original context, and computes it again. Cached keys need one set, so the model's context
    /// chooses it, as in vLLM and llama.cpp.
    fn long_rope(&self, pairs: usize) -> Result<Option<RopeScaling>> {
        let keys = self.scaling_keys()?;
        if !keys.is_long_rope() {
            return Ok(None);
        }
        let original = self.top_level.original_max_position_embeddings;
        let original = original.or(keys.original_max_position_embeddings).filter(|&it| it > 1.0);
        let original = original.ok_or("original_max_position_embeddings must be above 1")?;
        let context = self.top_level.max_position_embeddings.unwrap_or(original);
        let (key, listed) = if context > original {
            ("long_factor", keys.long_factor)
        } else {
            ("short_factor", keys.short_factor)
        };
        let listed = listed.ok_or_else(|| missing(key))?;
        if listed.len() != pairs {
            return Err(format!("{key} must list {pairs} numbers, not {}", listed.len()));
        }
        if pairs > MAX_LONG_ROPE_PAIRS {
            return Err(format!("{key} may list at most {MAX_LONG_ROPE_PAIRS} numbers"));
        }
        let mut factors = [1.0; MAX_LONG_ROPE_PAIRS];
        factors[..pairs].copy_from_slice(&listed);
        let stretch = keys.factor.unwrap_or(context / original).max(1.0);
        let attention_factor =
            keys.attention_factor.unwrap_or((1.0 + stretch.log(original)).sqrt());
        Ok(Some(RopeScaling::LongRope(LongRopeScaling { factors, attention_factor })))
    }

    /// Any kind but LongRoPE, which depends on the size of a head.
    fn scaling(&self) -> Result<RopeScaling> {
        let keys = self.scaling_keys()?;
        let factor = || keys.factor.ok_or_else(|| missing("factor"));
        let original_context = keys.original_max_position_embeddings;
        let kind = keys.kind();
        Ok(match kind {
            // Dynamic scaling starts past the stated context, where no request is let in.
            "default" | "dynamic" | "mrope" => RopeScaling::None,
            "linear" => RopeScaling::Linear { factor: factor()? },
            "proportional" => RopeScaling::Proportional {
                factor: keys.factor.unwrap_or(1.0),
                partial_rotary_factor: self.partial_rotary_factor(1.0)?,
            },
            "llama3" => RopeScaling::Llama3 {
                factor: factor()?,
                original_max_position_embeddings: original_context.unwrap_or(8192.0),
                low_freq_factor: keys.low_freq_factor.unwrap_or(1.0),
                high_freq_factor: keys.high_freq_factor.unwrap_or(4.0),
            },
            "yarn" | "deepseek_yarn" => {
                let factor = factor()?;
                let original_context = original_context.or(self.top_level.max_position_embeddings);
                let mscale = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
                let from_mscales =
                    mscale(keys.mscale.unwrap_or(1.0)) / mscale(keys.mscale_all_dim.unwrap_or(0.0));
                RopeScaling::Yarn(YarnScaling {
                    factor,
                    original_max_position_embeddings: original_context.unwrap_or(4096.0),
                    beta_fast: keys.beta_fast.unwrap_or(32.0),
                    beta_slow: keys.beta_slow.unwrap_or(1.0),
                    truncate: keys.truncate.unwrap_or(true),
                    attention_factor: keys.attention_factor.unwrap_or(from_mscales),
                })
            }
            _ => return Err(format!("RoPE scaling of type {kind:?} is not supported")),
        })
    }
}

fn or_empty(section: Option<Keys>) -> Keys {
    section.unwrap_or(Keys(&Value::Null))
}
