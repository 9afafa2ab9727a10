//! Sizes and durations, as people write them.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use bytesize::Unit;
use opweave_text::quoted;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::Error;

/// An amount of memory.
///
/// It parses from a number and a unit, ignoring case and a space between them: `Gi` and `GiB` are
/// binary, `G` and `GB` decimal, and likewise `K`, `M`, `T` and `P`. A bare number is refused,
/// since other tools read it as bytes, MiB or GiB.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(u64);

impl Size {
    /// So many bytes.
    pub const fn from_bytes(bytes: u64) -> Self {
        Self(bytes)
    }

    /// So many MiB.
    pub const fn from_mib(mib: u64) -> Self {
        Self(mib.saturating_mul(1 << 20))
    }

    /// The size in bytes.
    pub const fn bytes(self) -> u64 {
        self.0
    }

    /// The size in MiB, rounded up.
    pub const fn mib(self) -> u64 {
        self.0.div_ceil(1 << 20)
    }
}

// bytesize reads only the unit. Its own numbers saturate, and a fraction goes through floating
// point, which makes 4.1GB a byte short.
impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let bad = |why: &str| Error::new(format_args!("{} is not a size: {why}", quoted(text)));
        let trimmed = text.trim();
        let number_ends = trimmed.find(|c: char| !c.is_ascii_digit() && c != '.');
        let (number, unit) = trimmed.split_at(number_ends.unwrap_or(trimmed.len()));
        let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
        let digits = format!("{whole}{fraction}").parse::<u64>();
        let unit = unit.trim_start();
        if digits.is_ok() && unit.is_empty() {
            return Err(bad("it needs a unit, such as MiB or GiB"));
        }
        let (Ok(digits), Ok(unit)) = (digits, unit.parse::<Unit>()) else {
            return Err(bad("write a number and a unit, such as 512MiB or 1.5GB"));
        };
        let scale = u32::try_from(fraction.len()).ok();
        let bytes = scale
            .and_then(|places| 10u128.checked_pow(places))
            .map(|scale| (u128::from(digits) * u128::from(unit * 1u64)).div_ceil(scale));
        let bytes = bytes.and_then(|bytes| u64::try_from(bytes).ok());
        bytes.map(Self).ok_or_else(|| bad("it is out of range"))
    }
}

/// Uses the largest unit that loses nothing, where bytesize would round.
impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (prefix, power) in ['K', 'M', 'G', 'T', 'P'].into_iter().zip(1..6u32).rev() {
            for (base, suffix) in [(1024u64, "iB"), (1000, "B")] {
                let unit = base.pow(power);
                if self.0 != 0 && self.0.is_multiple_of(unit) {
                    return write!(f, "{}{prefix}{suffix}", self.0 / unit);
                }
            }
        }
        write!(f, "{}B", self.0)
    }
}

impl Serialize for Size {
    fn serialize<S: Serializer>(&self, output: S) -> Result<S::Ok, S::Error> {
        output.collect_str(self)
    }
}

impl<'de> Deserialize<'de> for Size {
    fn deserialize<D: Deserializer<'de>>(input: D) -> Result<Self, D::Error> {
        let text = Written::deserialize(input)?.into_text();
        text.parse().map_err(de::Error::custom)
    }
}

/// An amount as it is written: text, or a number that has left out its unit.
#[derive(Deserialize)]
#[serde(untagged, expecting = "write an amount with its unit")]
enum Written {
    Text(String),
    Number(f64),
}

impl Written {
    fn into_text(self) -> String {
        match self {
            Self::Text(text) => text,
            Self::Number(number) => number.to_string(),
        }
    }
}

/// Longer than any job, and short enough to add to a clock without overflow.
pub(crate) const MAX_DURATION: Duration = Duration::from_secs(36_525 * 86_400);

/// Parses a time such as `90s`, `10m`, `1h 30m`, `2days`, or Slurm's `2-12:00:00`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, Error> {
    let bad = |why: &str| Error::new(format_args!("{} is not a time: {why}", quoted(text)));
    let trimmed = text.trim();
    // humantime reads `10M` as ten months.
    let mut units = trimmed.split(|c: char| !c.is_alphabetic());
    if units.any(|unit| unit == "M") {
        return Err(bad("write `m` for minutes"));
    }
    let mut spelt = trimmed.to_lowercase();
    if trimmed.contains(':') {
        let (days, clock) = trimmed.split_once('-').unwrap_or(("0", trimmed));
        let is_number = |part: &str| !part.is_empty() && part.bytes().all(|it| it.is_ascii_digit());
        spelt = match Vec::from_iter([days].into_iter().chain(clock.split(':')))[..] {
            [d, h, m, s] if [d, h, m, s].into_iter().all(is_number) => {
                format!("{d}d {h}h {m}m {s}s")
            }
            // To Slurm, `12:30` is minutes and seconds.
            _ => {
                return Err(bad(
                    "write hours, minutes and seconds, as in 12:00:00 or 2-12:00:00",
                ));
            }
        };
    }
    if spelt.chars().all(|c| c.is_ascii_digit() || c == '.') {
        spelt.push('s');
    }
    match humantime::parse_duration(&spelt) {
        Ok(duration) if duration <= MAX_DURATION => Ok(duration),
        Ok(_) => Err(bad("the limit is 100 years")),
        Err(_) => Err(bad("write a number and a unit, such as 90s, 10m or 12h")),
    }
}

pub(crate) mod optional_duration {
    use super::{
        Deserialize, Deserializer, Duration, Serialize, Serializer, Written, de, parse_duration,
    };

    pub(crate) fn serialize<S: Serializer>(
        duration: &Option<Duration>,
        output: S,
    ) -> Result<S::Ok, S::Error> {
        let text = duration.map(|duration| humantime::format_duration(duration).to_string());
        text.serialize(output)
    }

    pub(crate) fn deserialize<'de, D: Deserializer<'de>>(
        input: D,
    ) -> Result<Option<Duration>, D::Error> {
        let written = Option::<Written>::deserialize(input)?;
        let parsed = written.map(|written| parse_duration(&written.into_text()));
        parsed.transpose().map_err(de::Error::custom)
    }
}
