//! What a settings file gives to every role.

use opweave_text::Source;
use serde::Deserialize;

use crate::{JobSpec, Resources, Role};

/// Fills in what `role` leaves out. A local process is spared what only a container can have.
pub(crate) fn fill(role: &mut Role, defaults: &Role, is_local: bool) {
    let is_set =
        |role: &Role, name: &String| role.env.contains_key(name) || role.secret_env.contains(name);
    for (name, value) in &defaults.env {
        if !is_set(role, name) {
            role.env.insert(name.clone(), value.clone());
        }
    }
    for name in &defaults.secret_env {
        if !is_set(role, name) {
            role.secret_env.push(name.clone());
        }
    }
    // The team's size is a trainer's, and a service would leave those GPUs idle.
    let none = Resources::default();
    let theirs = if role.service {
        &none
    } else {
        &defaults.resources
    };
    let own = &mut role.resources;
    (own.cpus, own.memory) = (own.cpus.or(theirs.cpus), own.memory.or(theirs.memory));
    if let Some(gpus) = own.given_gpus().or(theirs.given_gpus()) {
        own.set_gpus(gpus);
    }
    if is_local {
        return;
    }
    own.instance_type = own.instance_type.take().or(theirs.instance_type.clone());
    for (name, &count) in &theirs.devices {
        own.devices.entry(name.clone()).or_insert(count);
    }
    role.image = role.image.take().or(defaults.image.clone());
    for mount in &defaults.mounts {
        let target = mount.target.trim_end_matches('/');
        if (role.mounts.iter()).all(|it| it.target.trim_end_matches('/') != target) {
            role.mounts.push(mount.clone());
        }
    }
}

/// A file as far as it says `gpus`, whose 0 cannot otherwise be told from silence.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(crate) struct GpusOnly {
    gpus: Option<u32>,
    resources: Option<Box<Self>>,
    role: Vec<Self>,
    pub(crate) profile: std::collections::BTreeMap<String, Self>,
}

impl GpusOnly {
    pub(crate) fn of(source: &Source) -> Self {
        let parsed = source
            .text()
            .contains("gpus")
            .then(|| source.parse_unquoted().ok());
        parsed.flatten().unwrap_or_default()
    }

    pub(crate) fn note_in(&self, resources: &mut Resources) {
        if let Some(gpus) = self.resources.as_ref().and_then(|it| it.gpus) {
            resources.set_gpus(gpus);
        }
    }
}

pub(crate) fn note_gpus(source: &Source, job: &mut JobSpec) {
    for (written, role) in GpusOnly::of(source).role.iter().zip(&mut job.roles) {
        written.note_in(&mut role.resources);
    }
}
