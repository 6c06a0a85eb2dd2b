//! RoPE's settings that a file has only as tensors, with a divisor for each pair's frequency.

use std::collections::BTreeMap;
use std::f64::consts::TAU;

use serde_json::{Value, json};

use super::config::{head_dim, theta};
use super::metadata::Section;
use crate::keys::Result;

const PLAIN: &str = "rope_freqs.weight";
const LONG: &str = "rope_factors_long.weight";
const SHORT: &str = "rope_factors_short.weight";
pub(super) const DIVISOR_TENSORS: [&str; 3] = [PLAIN, LONG, SHORT];
/// A pair that is slowed this much does not rotate.
const STILL: f32 = 1e20;

/// `divisors` has those of [`DIVISOR_TENSORS`] that the file has.
pub(super) fn add_scaling(
    keys: Section,
    divisors: &BTreeMap<String, Vec<f32>>,
    config: &mut Value,
) -> Result<()> {
    let is_alone = config["rope_scaling"].is_null();
    match DIVISOR_TENSORS.map(|name| divisors.get(name)) {
        [None, None, None] => {}
        [Some(plain), None, None] if is_alone && 2 * plain.len() == head_dim(keys)? => {
            match config.pointer_mut("/rope_parameters/full_attention") {
                Some(full) => full["partial_rotary_factor"] = rotating_share(plain)?.into(),
                None => config["rope_scaling"] = llama3_scaling(keys, plain)?,
            }
        }
        [None, Some(long), Some(short)] if is_alone => {
            if !long.iter().chain(short).all(|factor| factor.is_normal() && *factor > 0.0) {
                return Err("its LongRoPE factors must be positive".into());
            }
            config["rope_scaling"] = json!({
                "rope_type": "longrope",
                "long_factor": long,
                "short_factor": short,
                "original_max_position_embeddings":
                    keys.size("rope.scaling.original_context_length")?,
                "attention_factor": keys.number("rope.scaling.attn_factor")?.unwrap_or(1.0),
            });
        }
        _ => return Err("its tensors for RoPE do not fit its other settings".into()),
    }
    Ok(())
}

fn rotating_share(divisors: &[f32]) -> Result<f64> {
    let rotating = divisors.iter().take_while(|divisor| **divisor == 1.0).count();
    if !divisors[rotating..].iter().all(|divisor| *divisor > STILL) {
        return Err(format!("{PLAIN} holds another RoPE scaling than Gemma 4's"));
    }
    Ok(rotating as f64 / divisors.len() as f64)
}

/// Finds the settings that give these divisors.
fn llama3_scaling(keys: Section, divisors: &[f32]) -> Result<Value> {
    let (low, high) = (1.0, 4.0);
    let factor = f64::from(divisors.last().copied().unwrap_or(1.0));
    let theta = theta(keys)?;
    let fits = |context: &f64| {
        divisors.iter().enumerate().all(|(pair, &given)| {
            let turns = context / (TAU * theta.powf(pair as f64 / divisors.len() as f64));
            let kept = ((turns - low) / (high - low)).clamp(0.0, 1.0);
            (f64::from(given) * (kept + (1.0 - kept) / factor) - 1.0).abs() < 1e-4
        })
    };
    let context = (4..=24).map(|power| f64::from(1 << power)).find(fits);
    let context =
        context.ok_or_else(|| format!("{PLAIN} holds another RoPE scaling than Llama 3's"))?;
    Ok(json!({
        "rope_type": "llama3",
        "factor": factor,
        "original_max_position_embeddings": context,
        "low_freq_factor": low,
        "high_freq_factor": high,
    }))
}
