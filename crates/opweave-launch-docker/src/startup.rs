//! What a container runs: the start-up program, or the command alone where that cannot be.

use bollard::query_parameters::ContainerArchiveInfoOptions;
use opweave_backend::{Attempt, Env, Error, Result, keep_out_of_gang, shell};
use opweave_job::{JobSpec, Replica, Role};

use crate::engine::{self, Engine};

const SHELL: &str = "/bin/sh";

#[derive(Clone, Copy)]
pub(crate) enum Startup<'a> {
    /// The start-up program, in an image that sets these variables.
    Script(&'a Env),
    /// The one worker is the child of the engine's init.
    Direct,
}

impl<'a> Startup<'a> {
    /// The first choice for `role`, which holds if the image has a shell.
    pub(crate) fn of(role: &Role, image_env: &'a Env) -> Self {
        fragile_secret(role).map_or(Self::Script(image_env), |_| Self::Direct)
    }

    /// The container's command, for which `env` may be changed.
    pub(crate) fn command(
        self,
        attempt: &Attempt,
        replica: &Replica<'_>,
        env: &mut Env,
    ) -> Vec<String> {
        let Self::Script(image_env) = self else {
            keep_out_of_gang(replica.role, env);
            return replica.role.command.clone();
        };
        let fragile = || image_env.iter().filter(|(name, _)| !shell::survives(name));
        for (name, value) in fragile() {
            env.entry(name.clone()).or_insert_with(|| value.clone());
        }
        let command = shell::container_command(attempt, replica.role_index, env);
        // The command carries them now, and one such as SHELLOPTS would act on the shell.
        env.extend(fragile().map(|(name, _)| (name.clone(), String::new())));
        command
    }
}

/// A secret that a shell would drop or change. Other variables get past it on the command line.
fn fragile_secret(role: &Role) -> Option<&String> {
    role.secret_env.iter().find(|name| !shell::survives(name))
}

pub(crate) fn check(job: &JobSpec, role: &Role) -> Result<()> {
    match shell::needed_for(job, role).zip(fragile_secret(role)) {
        Some((key, name)) => Err(Error::invalid(format_args!(
            "{key} a shell, which would not pass on the secret `{name}`"
        ))
        .with_hint("give it a name of letters, digits and `_` that the shell does not use")),
        _ => Ok(()),
    }
}

pub(crate) fn advice(role: &Role) -> Option<String> {
    fragile_secret(role).map(|name| {
        format!(
            "a shell would not pass on the secret `{name}`, so role `{}` starts without one, and \
             SIGTERM will not reach the worker's children",
            role.name
        )
    })
}

/// The error for an image that has no shell, where `key` says what needs one.
pub(crate) fn needs_shell(role: &Role, key: &str) -> Error {
    let image = role.image.as_deref().unwrap_or_default();
    Error::invalid(format_args!(
        "role `{}`: {key} {SHELL}, which the image {image} lacks",
        role.name
    ))
    .with_hint("use an image with a shell, or do without that key")
}

pub(crate) async fn image_env(engine: &Engine, image: &str) -> Result<Env> {
    let what = format!("look up {image}");
    let found = engine::call(&what, engine.api.inspect_image(image)).await;
    let found = found.map_err(|fault| engine::refused(what, &fault))?;
    let entries = found.config.and_then(|it| it.env).unwrap_or_default();
    let pairs = entries.iter().filter_map(|entry| entry.split_once('='));
    Ok(pairs
        .map(|(name, value)| (name.into(), value.into()))
        .collect())
}

/// Only a container can be asked for a file, not an image.
pub(crate) async fn has_shell(engine: &Engine, container: &str) -> Result<bool> {
    let what = format!("look for a shell in {container}");
    let mut path = SHELL.to_owned();
    // The engine gives the end of a chain of links, where there may be nothing.
    for _ in 0..2 {
        let options = Some(ContainerArchiveInfoOptions { path: path.clone() });
        let stat = engine.api.get_container_archive_info(container, options);
        match engine::call(&what, stat).await {
            Ok(stat) if stat.link_target.is_empty() || stat.link_target == path => break,
            Ok(stat) => path = stat.link_target,
            Err(fault) if engine::status(&fault) == Some(404) => return Ok(false),
            Err(fault) => return Err(engine::refused(what, &fault)),
        }
    }
    Ok(true)
}
