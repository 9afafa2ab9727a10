//! The `[slurm]` table, and which jobs Slurm can honour.

use std::path::PathBuf;

use opweave_backend::support::{role_fault, setting_fault};
use opweave_backend::{Error, Result};
use opweave_job::{JobSpec, Role, Settings};
use serde::Deserialize;

use crate::{BACKEND, nesting};

/// The options of `sbatch` and `srun` that opweave relies on, and what to use in their place.
const TAKEN: &[(&str, &str)] = &[
    ("array", "launch a job for each"),
    ("chdir", "set the role's `workdir`"),
    ("clusters", "set SLURM_CLUSTERS"),
    ("error", "set `job_dir`"),
    ("export", "set the role's `env`"),
    ("export-file", "set the role's `env`"),
    ("job-name", "set the job's `name`"),
    ("ntasks", "set the role's `replicas`"),
    ("open-mode", "leave it out"),
    ("output", "set `job_dir`"),
    ("partition", "set `queue`"),
    ("quiet", "leave it out"),
    ("requeue", "set the job's `requeue`"),
    ("test-only", "use --dry-run"),
    ("wait", "leave it out"),
    ("wrap", "set the role's `command`"),
];

#[derive(Clone, Debug, Default, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Options {
    /// The account to charge.
    pub(crate) account: Option<String>,
    /// The quality of service.
    pub(crate) qos: Option<String>,
    /// The features that the nodes must have.
    pub(crate) constraint: Option<String>,
    /// A list of more `sbatch` options, each `--NAME` or `--NAME=VALUE`.
    pub(crate) sbatch: Vec<String>,
    /// A list of more `srun` options.
    pub(crate) srun: Vec<String>,
    /// `apptainer` runs the `image`, and `none` ignores it. By default, an image is refused.
    pub(crate) container: Option<Container>,
    /// Where jobs' folders go. By default, the state folder.
    pub(crate) job_dir: Option<PathBuf>,
    /// Where Slurm's commands are, if not on `PATH`.
    pub(crate) bin_dir: Option<PathBuf>,
}

/// What becomes of a role's `image`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(test, derive(schemars::JsonSchema))]
#[serde(rename_all = "kebab-case")]
pub(crate) enum Container {
    Apptainer,
    /// The command runs on the node itself.
    None,
}

impl Options {
    pub(crate) fn of(settings: &Settings) -> Result<Self> {
        let options: Self = settings.get(BACKEND)?;
        let check = |key: &str, outcome: Result<()>| {
            outcome.map_err(|error| {
                setting_fault(
                    settings,
                    BACKEND,
                    key,
                    &error.context(format_args!("`{key}`")),
                )
            })
        };
        for (key, text) in [
            ("account", &options.account),
            ("qos", &options.qos),
            ("constraint", &options.constraint),
        ] {
            check(key, text.iter().try_for_each(|text| check_text(text)))?;
        }
        for (key, list) in [("sbatch", &options.sbatch), ("srun", &options.srun)] {
            check(key, list.iter().try_for_each(|option| check_option(option)))?;
        }
        for (key, path) in [("job_dir", &options.job_dir), ("bin_dir", &options.bin_dir)] {
            if path.as_ref().is_some_and(|path| path.is_relative()) {
                check(key, Err(Error::invalid("it must be an absolute path")))?;
            }
        }
        Ok(options)
    }

    /// The image that `role` runs in, if any.
    pub(crate) fn image<'a>(&self, role: &'a Role) -> Option<&'a str> {
        (role.image.as_deref()).filter(|_| self.container == Some(Container::Apptainer))
    }

    /// How the user has asked for GPUs to be bound to tasks.
    pub(crate) fn gpu_binding(&self) -> Option<&str> {
        let binding = |list| given(list, "gpu-bind").or(given(list, "tres-bind"));
        binding(&self.srun).or(binding(&self.sbatch))
    }
}

/// The value of the option `name` among `options`, which is empty if it has none.
pub(crate) fn given<'a>(options: &'a [String], name: &str) -> Option<&'a str> {
    options.iter().rev().find_map(|option| {
        let (start, value) = option.split_once('=').unwrap_or((option, ""));
        name.starts_with(start.strip_prefix("--")?).then_some(value)
    })
}

fn check_text(text: &str) -> Result<()> {
    if text.is_empty() || text.contains(char::is_control) {
        return Err(Error::invalid(format!(
            "{text:?} is empty, or holds a control character"
        )));
    }
    Ok(())
}

fn check_option(option: &str) -> Result<()> {
    check_text(option)?;
    let (name, value) = option.split_once('=').unwrap_or((option, ""));
    let is_name = |name: &&str| {
        !name.is_empty() && (name.chars()).all(|c| c.is_ascii_alphanumeric() || "-_".contains(c))
    };
    let Some(name) = name.strip_prefix("--").filter(is_name) else {
        return refuse(
            &format!("`{option}` is not one long option"),
            "write each as --NAME or --NAME=VALUE",
        );
    };
    // Slurm takes any unambiguous start of an option's name.
    if let Some((taken, hint)) = TAKEN.iter().find(|(taken, _)| taken.starts_with(name)) {
        return refuse(&format!("opweave relies on --{taken}"), hint);
    }
    let (to, signal) = value.split_once(':').unwrap_or_default();
    let signal = signal.split('@').next().unwrap_or_default().to_uppercase();
    let is_passed_on = ["USR1", "USR2", "10", "12"].contains(&signal.trim_start_matches("SIG"));
    if "signal".starts_with(name) && to.contains(['B', 'b']) && !is_passed_on {
        return refuse(
            "the batch script is opweave's, and passes on only USR1 and USR2",
            "without `B:` the workers get the signal",
        );
    }
    Ok(())
}

/// Refuses a job with a key that Slurm cannot honour.
pub(crate) fn check(job: &JobSpec) -> Result<()> {
    let options = Options::of(&job.settings)?;
    let check = |role| check_role(role, &options).map_err(|error| role_fault(role, error));
    job.roles.iter().try_for_each(check)
}

fn refuse(why: &str, hint: &str) -> Result<()> {
    Err(Error::invalid(why).with_hint(hint))
}

fn check_role(role: &Role, options: &Options) -> Result<()> {
    nesting::check_program(role)?;
    if role.image.is_some() && options.container.is_none() {
        return refuse(
            "Slurm itself does not run an `image`",
            r#"in [slurm], set `container = "apptainer"`, or "none" to run the command on the nodes themselves"#,
        );
    }
    if !role.mounts.is_empty() && options.image(role).is_none() {
        return refuse(
            "on Slurm, `mounts` need a container",
            r#"use the shared disk's own paths, or give an `image` and set `container = "apptainer"` in [slurm]"#,
        );
    }
    if role.resources.instance_type.is_some() {
        return refuse(
            "Slurm has no `instance_type`",
            "ask for a feature of the nodes with `constraint` in [slurm]",
        );
    }
    if !role.resources.devices.is_empty() {
        return refuse(
            "Slurm hands out `devices` by node, not by replica",
            r#"in [slurm], set `sbatch = ["--gres=NAME:COUNT"]`"#,
        );
    }
    Ok(())
}

#[test]
fn the_schema_is_published() {
    opweave_schemas::assert_backend_published::<Options>(BACKEND);
}
