//! The worker's environment, in the pieces that backends learn at different times.
//!
//! A worker needs [`Attempt::rank_env`], [`meeting_env`] and
//! [`Launch::secret_env`](crate::Launch::secret_env). A backend that learns the replica's index only
//! inside the container uses [`Attempt::role_env`] and sets `PET_NODE_RANK` there, from which the
//! [start-up program](crate::shell) works out the rest.

use std::collections::BTreeMap;

use opweave_job::{Replica, Role};

use crate::{Attempt, CODE_VAR, Restarts};

/// Environment variables by name.
pub type Env = BTreeMap<String, String>;

/// The usual `MASTER_PORT`, for a rank 0 that has an address of its own.
pub const MASTER_PORT: u16 = 29500;

/// The usual `OPWEAVE_PORT`, likewise.
pub const OPWEAVE_PORT: u16 = 29499;

/// The variable that holds the job token.
pub const TOKEN_VAR: &str = "OPWEAVE_JOB_TOKEN";

/// The variable that names a replica's result file. Set it only where the backend can read the file
/// back, for [`Failure::of_replica`](crate::Failure::of_replica).
pub const RESULT_FILE_VAR: &str = "OPWEAVE_RESULT_FILE";

/// What would make a service take itself for one of the gang. Its processes get none of these, even
/// by inheritance. Where a start-up program needs some, [`unset`](crate::shell::unset) clears them.
pub const GANG_VARS: [&str; 7] = [
    "RANK",
    "GROUP_RANK",
    "NODE_RANK",
    "PET_NODE_RANK",
    "PET_NNODES",
    "PET_MASTER_ADDR",
    "PET_MASTER_PORT",
];

/// How long a torchrun in a replica lets its own workers save, unless it is told otherwise.
const TORCHRUN_GRACE_SECONDS: f64 = 30.0;

impl Attempt {
    /// What all workers of a role share: the role's `env`, the sizes, `ROLE_NAME`, `OPWEAVE_JOB_ID`,
    /// `OPWEAVE_ATTEMPT` and the `TORCHELASTIC_` variables, with `LOCAL_RANK=0`. Also
    /// `PYTHONUNBUFFERED=1` unless the role sets it, since Python holds back what it writes to a pipe.
    pub fn role_env(&self, role_index: usize) -> Env {
        let (job, id) = (&self.job, self.id.to_string());
        let replicas = job.gang_replicas().to_string();
        let restarts = self.number.saturating_sub(1).to_string();
        let retries = Restarts::of(job).total().to_string();
        let mut env = pairs([
            ("WORLD_SIZE", &job.world_size().to_string()),
            ("GROUP_WORLD_SIZE", &replicas),
            ("PET_NNODES", &replicas),
            ("LOCAL_RANK", "0"),
            ("OPWEAVE_JOB_ID", &id),
            ("OPWEAVE_ATTEMPT", &self.number.to_string()),
            ("TORCHELASTIC_RUN_ID", self.id.slug()),
            ("TORCHELASTIC_RESTART_COUNT", &restarts),
            ("TORCHELASTIC_MAX_RESTARTS", &retries),
            // There is no agent, so rank 0 holds the store.
            ("TORCHELASTIC_USE_AGENT_STORE", "False"),
            ("PYTHONUNBUFFERED", "1"),
        ]);
        let grace = job.grace_or_default().as_secs_f64().ceil();
        if grace > TORCHRUN_GRACE_SECONDS {
            let name = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT".to_owned();
            env.insert(name, grace.to_string());
        }
        if let Some(limit) = job.stall_timeout {
            let name = "OPWEAVE_STALL_TIMEOUT".to_owned();
            env.insert(name, limit.as_secs_f64().to_string());
        }
        if let Some(copy) = self.code().and_then(|code| code.folder.as_ref()) {
            env.insert(CODE_VAR.to_owned(), copy.display().to_string());
        }
        if let Some(role) = job.roles.get(role_index) {
            let workers = role.worker_count();
            env.extend(pairs([
                ("ROLE_NAME", &role.name),
                ("ROLE_WORLD_SIZE", &role.size().to_string()),
                ("LOCAL_WORLD_SIZE", &workers.to_string()),
            ]));
            env.extend(role.env.clone());
            keep_out_of_gang(role, &mut env);
        }
        env
    }

    /// The variables that hold the replica's index: `PET_NODE_RANK`, and `GROUP_RANK` and
    /// `NODE_RANK` unless the role sets them.
    pub fn index_vars(&self, role_index: usize) -> Vec<&'static str> {
        let role = self.job.roles.get(role_index);
        let mut names = vec!["PET_NODE_RANK", "GROUP_RANK", "NODE_RANK"];
        names.retain(|&name| role.is_none_or(|role| !role.env.contains_key(name)));
        names
    }

    /// Where the services are, for every role. `address` gives that of one of their replicas.
    pub fn service_env(&self, address: impl Fn(&Replica<'_>) -> String) -> Env {
        let mut env = Env::new();
        for replica in self.job.services() {
            let ([first, all], address) = (replica.role.address_vars(), address(&replica));
            env.entry(first).or_insert_with(|| address.clone());
            let all = env.entry(all).and_modify(|all| all.push(',')).or_default();
            all.push_str(&address);
        }
        env
    }

    /// For a replica's first worker: [`Attempt::role_env`], [`Attempt::index_vars`], `RANK` and
    /// `ROLE_RANK`.
    pub fn rank_env(&self, replica: &Replica<'_>) -> Env {
        let mut env = self.role_env(replica.role_index);
        for name in self.index_vars(replica.role_index) {
            env.insert(name.to_owned(), replica.index.to_string());
        }
        env.extend(pairs([
            ("RANK", &replica.rank.to_string()),
            ("ROLE_RANK", &replica.role_rank.to_string()),
        ]));
        env
    }
}

/// Where rank 0 is: `MASTER_ADDR`, `MASTER_PORT`, their `PET_` twins, and `OPWEAVE_PORT`.
pub fn meeting_env(address: &str, master_port: u16, opweave_port: u16) -> Env {
    let master_port = master_port.to_string();
    pairs([
        ("MASTER_ADDR", address),
        ("PET_MASTER_ADDR", address),
        ("MASTER_PORT", &master_port),
        ("PET_MASTER_PORT", &master_port),
        ("OPWEAVE_PORT", &opweave_port.to_string()),
    ])
}

/// Takes the [`GANG_VARS`] out of `env` if `role` is a service.
pub fn keep_out_of_gang(role: &Role, env: &mut Env) {
    env.retain(|name, _| !hidden_from(role).any(|hidden| hidden == name));
}

/// Those of the [`GANG_VARS`] that `role` must not get.
pub(crate) fn hidden_from(role: &Role) -> impl Iterator<Item = &'static str> {
    let is_own = |name| role.env.contains_key(name) || role.secret_env.iter().any(|it| it == name);
    GANG_VARS
        .into_iter()
        .filter(move |&name| role.service && !is_own(name))
}

fn pairs<const N: usize>(pairs: [(&str, &str); N]) -> Env {
    pairs
        .into_iter()
        .map(|(name, value)| (name.to_owned(), value.to_owned()))
        .collect()
}
