//! The keys of TorchX's `[slurm]` that stand for an option of `sbatch`.

use std::time::Duration;

use serde_json::Value;

use crate::JobSpec;
use crate::origin::Origin;

pub(super) const BACKEND: &str = "slurm";
const SBATCH: &str = "sbatch";
const TIME: &str = "time";

#[derive(Clone, Debug)]
pub(super) struct Sbatch {
    name: &'static str,
    value: String,
    /// What `time` stands for, unless it asks for no limit.
    timeout: Option<Duration>,
    origin: Origin,
}

impl Sbatch {
    /// The error says what the value must be.
    pub(super) fn new(
        name: &'static str,
        text: &str,
        origin: Origin,
    ) -> Result<Self, &'static str> {
        if text.contains(char::is_control) {
            return Err("one line of text, with no control character");
        }
        let forms = "MINUTES[:SECONDS], HOURS:MINUTES:SECONDS or DAYS-HOURS[:MINUTES[:SECONDS]]";
        let seconds = match name {
            TIME => seconds(text).ok_or(forms)?,
            _ => 0,
        };
        Ok(Self {
            name,
            value: text.to_owned(),
            timeout: (seconds > 0).then(|| Duration::from_secs(seconds)),
            origin,
        })
    }

    /// Adds this to the job's own options, unless the job already has a say on it.
    pub(super) fn apply(&self, job: &mut JobSpec) {
        let mut options = match job.settings.value(BACKEND, SBATCH) {
            None => Vec::new(),
            Some(Value::Array(options)) => options.clone(),
            // The backend refuses it.
            Some(_) => return,
        };
        let start = format!("--{}=", self.name);
        let mut texts = options.iter().filter_map(Value::as_str);
        if texts.any(|text| text.starts_with(&start)) || self.name == TIME && job.timeout.is_some()
        {
            return;
        }
        // A `timeout` would hold on the job's other backends too.
        if self.timeout.is_some() && job.backends().len() < 2 {
            job.timeout = self.timeout;
            return;
        }
        // Slurm takes the last, and the job may have shortened the option's name.
        options.insert(0, (start + &self.value).into());
        let origin = job.settings.origin(BACKEND, SBATCH).unwrap_or(&self.origin);
        let origin = Some(origin.clone());
        job.settings.insert(BACKEND, SBATCH, options.into(), origin);
    }
}

/// A time limit in one of Slurm's forms, where 0 is no limit.
fn seconds(text: &str) -> Option<u64> {
    if ["-1", "infinite", "unlimited"].contains(&text.to_ascii_lowercase().as_str()) {
        return Some(0);
    }
    let number = |digits: &str| {
        let is_plain = digits.bytes().all(|byte| byte.is_ascii_digit());
        is_plain.then(|| digits.parse::<u32>().ok().map(u64::from))?
    };
    let (days, clock) = match text.split_once('-') {
        Some((days, clock)) => (Some(number(days)?), clock),
        None => (None, text),
    };
    let clock: Vec<u64> = clock.split(':').map(number).collect::<Option<_>>()?;
    let (hours, minutes, seconds) = match (days, clock.as_slice()) {
        (None, &[minutes]) => (0, minutes, 0),
        (None, &[minutes, seconds]) => (0, minutes, seconds),
        (Some(_), &[hours]) => (hours, 0, 0),
        (Some(_), &[hours, minutes]) => (hours, minutes, 0),
        (_, &[hours, minutes, seconds]) => (hours, minutes, seconds),
        _ => return None,
    };
    Some(((days.unwrap_or(0) * 24 + hours) * 60 + minutes) * 60 + seconds)
}
