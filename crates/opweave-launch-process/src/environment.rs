//! What each local worker is told, on top of the environment that it inherits.

use std::cell::LazyCell;
use std::collections::HashMap;
use std::env;
use std::path::PathBuf;

use opweave_backend::{Attempt, Env, keep_out_of_gang, meeting_env};
use opweave_job::{JobSpec, Replica, Role};

use crate::join::Outer;

pub(crate) const VISIBLE_GPUS: &str = "CUDA_VISIBLE_DEVICES";
const LOOPBACK: &str = "127.0.0.1";

pub(crate) fn result_file(attempt: &Attempt, index: u32) -> PathBuf {
    attempt.dir().join(format!("result-{index}"))
}

/// What an attempt has been given.
pub(crate) struct Layout<'a> {
    pub(crate) gpus: &'a [String],
    pub(crate) cpus: LazyCell<usize>,
    /// `MASTER_PORT` and `OPWEAVE_PORT`.
    pub(crate) ports: [u16; 2],
    pub(crate) outer: Option<&'a Outer>,
}

/// The workers that see the same GPUs, and that `LOCAL_RANK` counts.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Group {
    /// Replicas of one worker, with no GPU or with one. They all see each other's, as under
    /// torchrun, so that NCCL can go from one GPU straight to the next.
    Pooled {
        gpus: u32,
    },
    Replica {
        index: u32,
    },
}

#[derive(Default)]
struct Members {
    index: usize,
    size: u32,
    placed: u32,
    gpus: Vec<String>,
}

impl Layout<'_> {
    /// Each worker's replica and variables, in rank order, without secrets or the result file.
    pub(crate) fn environments<'a>(&self, attempt: &'a Attempt) -> Vec<(Replica<'a>, Env)> {
        let (job, mut all) = (attempt.job(), Vec::new());
        let mut groups = self.groups(job);
        let group_count = groups.len() - job.services().count();
        let services = attempt.service_env(|_| LOOPBACK.to_owned());
        for replica in job.replicas() {
            let mut shared = attempt.rank_env(&replica);
            shared.extend(meeting_env(LOOPBACK, self.ports[0], self.ports[1]));
            shared.extend(services.clone());
            let group = groups.entry(self.group_of(&replica)).or_default();
            self.add_defaults(&mut shared, job, replica.role, &group.gpus);
            for (nth, rank) in (0..).zip(replica.ranks()) {
                let mut numbers = vec![
                    ("RANK", rank),
                    ("ROLE_RANK", replica.role_rank + nth),
                    ("LOCAL_RANK", group.placed),
                    ("LOCAL_WORLD_SIZE", group.size),
                    ("GROUP_RANK", group.index as u32),
                    ("NODE_RANK", group.index as u32),
                    ("GROUP_WORLD_SIZE", group_count as u32),
                ];
                group.placed += 1;
                if let Some(outer) = self.outer {
                    numbers.extend(outer.numbers(rank, job.world_size()));
                }
                numbers.retain(|(name, _)| !replica.role.env.contains_key(*name));
                let mut env = shared.clone();
                env.extend((numbers.iter()).map(|&(name, it)| (name.to_owned(), it.to_string())));
                env.retain(|name, _| self.outer.is_none() || !Outer::gives(name));
                keep_out_of_gang(replica.role, &mut env);
                all.push((replica, env));
            }
        }
        all
    }

    fn group_of(&self, replica: &Replica<'_>) -> Group {
        match (replica.role.worker_count(), replica.role.resources.gpus) {
            // Workers that join a job share their replica's GPUs.
            _ if self.outer.is_some() => Group::Pooled { gpus: 0 },
            (1, gpus @ (0 | 1)) if !replica.role.service => Group::Pooled { gpus },
            _ => Group::Replica {
                index: replica.index,
            },
        }
    }

    fn groups(&self, job: &JobSpec) -> HashMap<Group, Members> {
        let mut groups = HashMap::<_, Members>::new();
        for replica in job.replicas() {
            let index = groups.len();
            let new = || Members {
                index,
                ..Members::default()
            };
            let members = groups.entry(self.group_of(&replica)).or_insert_with(new);
            members.size += replica.role.worker_count();
        }
        // The pool comes first, so that its GPUs are next to each other.
        let (mut replicas, mut free) = (Vec::from_iter(job.replicas()), self.gpus.iter().cloned());
        replicas.sort_by_key(|replica| matches!(self.group_of(replica), Group::Replica { .. }));
        for replica in replicas {
            let own = free.by_ref().take(replica.role.resources.gpus as usize);
            let members = groups.entry(self.group_of(&replica)).or_default();
            members.gpus.extend(own);
        }
        groups
    }

    /// What the role, and for all but the GPUs also the caller, may set otherwise.
    fn add_defaults(&self, env: &mut Env, job: &JobSpec, role: &Role, gpus: &[String]) {
        let mut default = |name: &str, value| _ = env.entry(name.to_owned()).or_insert(value);
        if !self.gpus.is_empty() {
            default(VISIBLE_GPUS, gpus.join(","));
            // Then the ids are nvidia-smi's, and CUDA counts another way by default.
            if env::var_os(VISIBLE_GPUS).is_none() {
                default("CUDA_DEVICE_ORDER", "PCI_BUS_ID".to_owned());
            }
        }
        // NCCL would listen on the host's network, and admits anybody.
        if self.outer.is_none() && env::var_os("NCCL_SOCKET_IFNAME").is_none() {
            default("NCCL_SOCKET_IFNAME", "lo".to_owned());
        }
        // Otherwise each worker's maths library starts a thread for every core.
        if job.world_size() > 1 && env::var_os("OMP_NUM_THREADS").is_none() {
            let threads = match role.resources.cpus {
                Some(cpus) => cpus.ceil() as usize / role.worker_count().max(1) as usize,
                None => *self.cpus / job.world_size() as usize,
            };
            default("OMP_NUM_THREADS", threads.max(1).to_string());
        }
    }
}
