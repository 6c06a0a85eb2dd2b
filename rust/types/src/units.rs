//! Sizes and times.

use std::fmt;
use std::time::Duration;

use chrono::{DateTime, SecondsFormat, SubsecRound, Timelike, Utc};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

/// A size. It displays in binary units, such as `1.5 GiB`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Memory {
    pub in_bytes: u64,
}

impl From<u64> for Memory {
    fn from(in_bytes: u64) -> Self {
        Self { in_bytes }
    }
}

impl fmt::Display for Memory {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        const UNITS: [(&str, u64); 4] =
            [("TiB", 1 << 40), ("GiB", 1 << 30), ("MiB", 1 << 20), ("KiB", 1 << 10)];
        match UNITS.iter().find(|(_, size)| self.in_bytes >= *size) {
            Some((unit, size)) => {
                write!(formatter, "{:.1} {unit}", self.in_bytes as f64 / *size as f64)
            }
            None => write!(formatter, "{} B", self.in_bytes),
        }
    }
}

/// A moment, to the microsecond. Written in ISO 8601.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Timestamp(DateTime<Utc>);

impl Timestamp {
    /// A time outside the calendar's range becomes the epoch.
    pub fn from_unix_micros(micros: i64) -> Self {
        Self(DateTime::from_timestamp_micros(micros).unwrap_or_default())
    }

    pub fn unix_micros(self) -> i64 {
        self.0.timestamp_micros()
    }

    #[must_use]
    pub fn after(self, duration: Duration) -> Self {
        let micros = i64::try_from(duration.as_micros()).unwrap_or(i64::MAX);
        Self::from_unix_micros(self.unix_micros().saturating_add(micros))
    }

    /// Events carry their time in this form, which is Python's `str(datetime)`.
    pub(crate) fn serialize_spaced<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(&self.0.format("%Y-%m-%d %H:%M:%S%.6f+00:00"))
    }
}

impl From<DateTime<Utc>> for Timestamp {
    fn from(time: DateTime<Utc>) -> Self {
        Self(time.trunc_subsecs(6))
    }
}

impl Serialize for Timestamp {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        let whole = self.0.nanosecond() == 0;
        let precision = if whole { SecondsFormat::Secs } else { SecondsFormat::Micros };
        out.serialize_str(&self.0.to_rfc3339_opts(precision, true))
    }
}

impl<'de> Deserialize<'de> for Timestamp {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let time = String::deserialize(input)?.parse::<DateTime<Utc>>();
        time.map(Self::from).map_err(|error| de::Error::custom(format!("not an ISO time: {error}")))
    }
}
