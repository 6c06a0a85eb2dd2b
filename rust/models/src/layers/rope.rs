//! Rotary position embeddings. Every kind of scaling comes down to one period for each pair.

use std::cell::RefCell;
use std::f64::consts::TAU;
use std::iter::repeat;
use std::sync::Arc;

use mlx_rs::{Array, fast};

use super::Angles;
use crate::cache::Segment;
use crate::config::Config;
use crate::{Error, Result, Step, ffi};

/// Shared by all layers that rotate alike, so that a step's angles are computed once.
pub(crate) struct Rope {
    /// For each pair, the tokens over which it turns by one radian.
    periods: Vec<f32>,
    /// Set when the periods are plain powers of it, for which MLX has a faster kernel.
    base: Option<f32>,
    pub(super) interleaved: bool,
    /// Multiplies the rotated dimensions.
    amplitude: f32,
    period_array: Array,
    /// Set for multimodal positions: how many pairs follow a token's time, row and column.
    sections: Option<[usize; 3]>,
    latest_table: RefCell<(Vec<Coordinates>, Arc<[f32]>)>,
}

type Coordinates = [usize; 3];

impl Rope {
    /// Rotates the share of each head that `partial_rotary_factor` gives, or else `share`.
    pub(crate) fn partial(config: Config, head_width: usize, share: f64) -> Result<Self> {
        let share = rotated_share(config, share)?;
        // The term keeps a share that was computed from a width from falling just short of it.
        Self::new(config, (head_width as f64 * share + 1e-6) as usize, false)
    }

    /// Rotates the first `width` dimensions, as `rope_parameters` or the older keys say.
    pub(crate) fn new(config: Config, width: usize, interleaved: bool) -> Result<Self> {
        if width == 0 || !width.is_multiple_of(2) {
            return Err(Error::Config(format!("{width} dimensions cannot be rotated in pairs")));
        }
        let scaling = config
            .section("rope_scaling")
            .or(config.section("rope_parameters"))
            .unwrap_or(Config(&serde_json::Value::Null));
        let newer = config.section("rope_parameters").unwrap_or(scaling);
        let base: f64 = newer.or("rope_theta", config.or("rope_theta", 10_000.0)?)?;
        let kind: String = scaling.or("rope_type", scaling.or("type", "default".into())?)?;

        let plain = (0..width / 2).map(|pair| base.powf(2.0 * pair as f64 / width as f64));
        let (periods, amplitude): (Vec<f64>, f64) = match kind.as_str() {
            // Dynamic scaling starts past the stated context, where no request is let in.
            "default" | "dynamic" | "mrope" => (plain.collect(), 1.0),
            "linear" => {
                let factor: f64 = scaling.get("factor")?;
                (plain.map(|period| period * factor).collect(), 1.0)
            }
            // The periods are those of the whole head, and the slow pairs stand still.
            "proportional" => {
                let turning = (rotated_share(config, 1.0)? * width as f64 / 2.0) as usize;
                let factor: f64 = scaling.or("factor", 1.0)?;
                let periods = plain.take(turning).map(|period| period * factor);
                (periods.chain(repeat(f64::INFINITY)).take(width / 2).collect(), 1.0)
            }
            "llama3" => (llama3(scaling, plain)?, 1.0),
            "yarn" | "deepseek_yarn" => yarn(scaling, base, plain)?,
            _ => {
                return Err(Error::Config(format!(
                    "RoPE scaling of type {kind:?} is not supported"
                )));
            }
        };
        if !periods.iter().all(|period| *period > 0.0) {
            return Err(Error::Config("rope_theta and the RoPE scaling must be positive".into()));
        }
        let periods: Vec<_> = periods.into_iter().map(|period| period as f32).collect();
        Ok(Self {
            period_array: Array::from_slice(&periods, &[ffi::dim(periods.len())]),
            base: matches!(kind.as_str(), "default" | "dynamic" | "mrope").then_some(base as f32),
            periods,
            interleaved,
            amplitude: amplitude as f32,
            sections: Self::sections(config)?,
            latest_table: RefCell::new((Vec::new(), Arc::new([]))),
        })
    }

    pub(crate) fn sections(config: Config) -> Result<Option<[usize; 3]>> {
        let scaling = config.section("rope_scaling").or(config.section("rope_parameters"));
        scaling.map_or(Ok(None), |scaling| scaling.optional("mrope_section"))
    }

    /// The axes take turns until the rows and the columns have had their share.
    fn axis(&self, pair: usize) -> usize {
        if self.sections.is_some_and(|sections| pair / 3 < sections[pair % 3]) {
            pair % 3
        } else {
            0
        }
    }

    pub(super) fn coordinates(&self, segment: &Segment, position: usize) -> Coordinates {
        if self.sections.is_some() { segment.layout.coordinates(position) } else { [position; 3] }
    }

    /// Whether the step has rows that [`Self::apply`] cannot rotate.
    pub(super) fn needs_table(&self, step: &Step) -> bool {
        self.sections.is_some() && step.has_images()
    }

    pub(super) fn angles(&self, step: &Step) -> Angles {
        Angles { pairs: self.pairs(), interleaved: self.interleaved, table: self.table(step) }
    }

    pub(crate) fn into_periods(self) -> Vec<f32> {
        self.periods
    }

    pub(super) fn pairs(&self) -> usize {
        self.periods.len()
    }

    /// Rotates `[1, heads, tokens, width]`, whose first token is at `position`.
    pub(super) fn apply(&self, heads: &Array, position: usize) -> Result<Array> {
        let (width, periods) =
            (ffi::dim(2 * self.pairs()), self.base.is_none().then_some(&self.period_array));
        let rotated = fast::rope(
            heads,
            width,
            self.interleaved,
            self.base,
            1.0,
            ffi::dim(position),
            periods,
        )?;
        if self.amplitude == 1.0 {
            return Ok(rotated);
        }
        let factors: Vec<_> =
            (0..heads.dim(3)).map(|at| if at < width { self.amplitude } else { 1.0 }).collect();
        Ok(rotated
            .multiply(Array::from_slice(&factors, &[heads.dim(3)]).as_dtype(heads.dtype())?)?)
    }

    /// The cosines and sines of each row of the step, as our kernels take them.
    pub(super) fn table(&self, step: &Step) -> Arc<[f32]> {
        let (positions, table) = &mut *self.latest_table.borrow_mut();
        let wanted = step.segments.iter().flat_map(|segment| {
            segment.positions().map(|position| self.coordinates(segment, position))
        });
        if !wanted.clone().eq(positions.iter().copied()) {
            *positions = wanted.collect();
            let mut values = vec![0.0; positions.len() * 2 * self.pairs()];
            for (place, row) in positions.iter().zip(values.chunks_exact_mut(2 * self.pairs())) {
                for (pair, &period) in self.periods.iter().enumerate() {
                    let position = place[self.axis(pair)];
                    let (sine, cosine) = (position as f64 / f64::from(period)).sin_cos();
                    row[pair] = cosine as f32 * self.amplitude;
                    row[self.pairs() + pair] = sine as f32 * self.amplitude;
                }
            }
            *table = values.into();
        }
        Arc::clone(table)
    }
}

fn rotated_share(config: Config, default: f64) -> Result<f64> {
    const KEY: &str = "partial_rotary_factor";
    let share =
        config.section("rope_parameters").unwrap_or(config).or(KEY, config.or(KEY, default)?)?;
    if share > 0.0 && share <= 1.0 {
        return Ok(share);
    }
    Err(Error::Config(format!("{KEY} must be above 0 and at most 1, not {share}")))
}

/// Blends a period with its stretched form, by frequency; `kept` is clamped to between 0 and 1.
fn stretch(period: f64, factor: f64, kept: f64) -> f64 {
    let kept = kept.clamp(0.0, 1.0);
    period / (kept + (1.0 - kept) / factor)
}

/// Pairs that turn often within the original context keep their period; slow ones are stretched.
fn llama3(scaling: Config, plain: impl Iterator<Item = f64>) -> Result<Vec<f64>> {
    let (factor, context): (f64, f64) =
        (scaling.get("factor")?, scaling.or("original_max_position_embeddings", 8192.0)?);
    let (few, many): (f64, f64) =
        (scaling.or("low_freq_factor", 1.0)?, scaling.or("high_freq_factor", 4.0)?);
    let turns = |period: f64| context / (TAU * period);
    Ok(plain
        .map(|period| stretch(period, factor, (turns(period) - few) / (many - few).max(1e-9)))
        .collect())
}

/// Like `llama3`, but the blend is linear in the pair's index, and attention is sharpened.
fn yarn(
    scaling: Config,
    base: f64,
    plain: impl ExactSizeIterator<Item = f64>,
) -> Result<(Vec<f64>, f64)> {
    let (factor, context): (f64, f64) =
        (scaling.get("factor")?, scaling.or("original_max_position_embeddings", 4096.0)?);
    let pairs = plain.len() as f64;
    let pair_turning = |turns: f64| pairs * (context / (turns * TAU)).log(base);
    let (mut first, mut last) =
        (pair_turning(scaling.or("beta_fast", 32.0)?), pair_turning(scaling.or("beta_slow", 1.0)?));
    if scaling.or("truncate", true)? {
        (first, last) = (first.floor(), last.ceil());
    }
    let (first, last) = (first.max(0.0), last.min(2.0 * pairs - 1.0));
    let kept = |pair: usize| 1.0 - (pair as f64 - first) / (last - first).max(1e-3);
    let periods =
        plain.enumerate().map(|(pair, period)| stretch(period, factor, kept(pair))).collect();
    let sharpening = |weight: f64| 1.0 + 0.1 * weight * factor.max(1.0).ln();
    let amplitude =
        sharpening(scaling.or("mscale", 1.0)?) / sharpening(scaling.or("mscale_all_dim", 0.0)?);
    Ok((periods, scaling.or("attention_factor", amplitude)?))
}
