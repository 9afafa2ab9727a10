//! Services: roles that run beside the gang, and how the others find them.

use std::collections::BTreeMap;

use opweave_text::Fault;

use crate::{JobSpec, Replica, Role};

/// The most processes of all a job's services together. One variable lists a role's addresses.
const MAX_SERVICES: u32 = 256;

impl Role {
    /// For a service, the variables that hold the address of its first replica, and those of all.
    pub fn address_vars(&self) -> [String; 2] {
        let name =
            (self.name.to_ascii_uppercase()).replace(|c: char| !c.is_ascii_alphanumeric(), "_");
        ["ADDR", "ADDRS"].map(|ending| format!("OPWEAVE_ROLE_{name}_{ending}"))
    }
}

impl JobSpec {
    /// The roles that are not services.
    pub fn gang(&self) -> impl Iterator<Item = &Role> {
        self.roles.iter().filter(|role| !role.service)
    }

    /// How many replicas the gang has. They come before the services'.
    pub fn gang_replicas(&self) -> u32 {
        self.gang()
            .fold(0, |sum, role| sum.saturating_add(role.replicas))
    }

    /// Whether any role is a service.
    pub fn has_services(&self) -> bool {
        self.roles.iter().any(|role| role.service)
    }

    /// Every replica of a service, in rank order.
    pub fn services(&self) -> impl Iterator<Item = Replica<'_>> {
        self.replicas().filter(|replica| replica.role.service)
    }

    /// The role of each process of a service, by its rank.
    pub fn service_names(&self) -> BTreeMap<u32, String> {
        let names = self.services().flat_map(|replica| {
            replica
                .ranks()
                .map(move |rank| (rank, replica.role.name.clone()))
        });
        names.collect()
    }
}

pub(crate) fn check(roles: &[Role]) -> Result<(), Fault> {
    let (mut owners, mut size) = (BTreeMap::new(), 0u32);
    for (index, role) in roles.iter().enumerate().filter(|(_, role)| role.service) {
        let fault =
            |key, message: String| Err(Fault::new(message).under(key).in_item("role", index));
        size = size.saturating_add(role.replicas.max(role.size()));
        if size > MAX_SERVICES {
            let message =
                format!("the services have more processes than the limit of {MAX_SERVICES}");
            return fault("service", message);
        }
        for name in role.address_vars() {
            let sets_it = |it: &Role| it.env.contains_key(&name) || it.secret_env.contains(&name);
            if roles.iter().any(sets_it) {
                let message =
                    format!("`{name}` is set by opweave, and cannot be in `env` or `secret_env`");
                return fault("name", message);
            }
            if let Some(other) = owners.insert(name.clone(), &role.name) {
                let own = &role.name;
                return fault(
                    "name",
                    format!("the services `{other}` and `{own}` would share `{name}`; rename one"),
                );
            }
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn service(name: &str) -> Role {
        Role::new(["serve"]).named(name).service()
    }

    #[test]
    fn a_service_is_numbered_after_the_gang_wherever_it_stands() {
        let job = JobSpec::new(service("ps").replicas(2))
            .role(Role::new(["train"]).replicas(2).workers(2))
            .role(service("board"))
            .role(Role::new(["judge"]).named("judge"));
        let places = job
            .replicas()
            .map(|it| (it.role_index, it.index, it.ranks()));
        assert_eq!(
            Vec::from_iter(places),
            [
                (1, 0, 0..2),
                (1, 1, 2..4),
                (3, 2, 4..5),
                (0, 3, 5..6),
                (0, 4, 6..7),
                (2, 5, 7..8)
            ]
        );
        assert_eq!((job.world_size(), job.rank_count()), (5, 8));
        assert_eq!((job.gang_replicas(), job.replica_count()), (3, 6));
        assert_eq!(job.name_or_default(), "train");
    }

    #[test]
    fn services_that_cannot_work_are_refused() {
        let gang = || JobSpec::new(Role::new(["train"]));
        let taken = service("ps").env("OPWEAVE_ROLE_PS_ADDR", "here");
        for (job, words) in [
            (JobSpec::new(service("ps")), "every role is a `service`"),
            (
                gang().role(service("a-b")).role(service("A b")),
                "would share `OPWEAVE_ROLE_A_B_ADDR`",
            ),
            (
                gang().role(taken),
                "`OPWEAVE_ROLE_PS_ADDR` is set by opweave",
            ),
            (gang().role(service("ps").replicas(257)), "the limit of 256"),
        ] {
            let error = job.validate().unwrap_err().to_string();
            assert!(error.contains(words), "{error}");
        }
        gang().role(service("ps").replicas(256)).validate().unwrap();
    }
}
