//! How long a model that was loaded on demand may be idle.

use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_json::Value;

/// A century. Anything longer is for ever, which keeps sums of times in range.
const MAX_SECONDS: f64 = 100.0 * 365.0 * 86_400.0;

/// Read as Ollama's `keep_alive` is: seconds, or a Go duration such as `1h30m`, and for ever if it
/// is negative. Days, `never` and seconds in a string are taken too. Written as seconds, or -1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeepAlive {
    For(Duration),
    Forever,
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0:.60} is not a duration such as 90s, 5m or 1h30m, a number of seconds, or never")]
pub struct InvalidDuration(String);

impl KeepAlive {
    pub fn duration(self) -> Option<Duration> {
        match self {
            Self::For(duration) => Some(duration),
            Self::Forever => None,
        }
    }

    fn from_seconds(seconds: f64) -> Self {
        if (0.0..=MAX_SECONDS).contains(&seconds) {
            Self::For(Duration::from_secs_f64(seconds.abs()))
        } else {
            Self::Forever
        }
    }
}

fn unit_seconds(unit: &str) -> Option<f64> {
    Some(match unit {
        "ns" => 1e-9,
        // The micro sign, and the Greek letter.
        "us" | "\u{b5}s" | "\u{3bc}s" => 1e-6,
        "ms" => 1e-3,
        "s" => 1.0,
        "m" => 60.0,
        "h" => 3600.0,
        "d" => 86_400.0,
        _ => return None,
    })
}

/// Of a text without a sign.
fn total_seconds(mut text: &str) -> Option<f64> {
    let is_numeral = |symbol: char| symbol.is_ascii_digit() || symbol == '.';
    if text.chars().all(is_numeral) {
        return text.parse().ok();
    }
    let mut total = 0.0;
    while !text.is_empty() {
        let (number, rest) = text.split_at(text.find(|symbol| !is_numeral(symbol))?);
        let (unit, rest) = rest.split_at(rest.find(is_numeral).unwrap_or(rest.len()));
        total += number.parse::<f64>().ok()? * unit_seconds(unit)?;
        text = rest;
    }
    Some(total)
}

impl FromStr for KeepAlive {
    type Err = InvalidDuration;

    fn from_str(given: &str) -> Result<Self, InvalidDuration> {
        let seconds = match given.trim() {
            "never" => Some(-1.0),
            text => match text.strip_prefix('-') {
                Some(unsigned) => total_seconds(unsigned).map(|seconds| -seconds),
                None => total_seconds(text.strip_prefix('+').unwrap_or(text)),
            },
        };
        seconds.map(Self::from_seconds).ok_or_else(|| InvalidDuration(format!("{given:?}")))
    }
}

impl Serialize for KeepAlive {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_f64(self.duration().map_or(-1.0, |duration| duration.as_secs_f64()))
    }
}

impl<'de> Deserialize<'de> for KeepAlive {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let parsed = match Value::deserialize(input)? {
            Value::String(text) => text.parse(),
            other => other
                .as_f64()
                .map(Self::from_seconds)
                .ok_or_else(|| InvalidDuration(other.to_string())),
        };
        parsed.map_err(de::Error::custom)
    }
}
