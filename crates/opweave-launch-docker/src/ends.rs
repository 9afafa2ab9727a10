//! How an attempt's workers ended, asked of each container only once.

use std::collections::HashMap;

use opweave_backend::calls::call_all;
use opweave_backend::{Facts, ReplicaState, Result};
use opweave_job::{MAX_REPLICAS, Size};
use parking_lot::Mutex;
use tokio::sync::OnceCell;

use crate::container::{Container, Phase};
use crate::engine::{self, AT_ONCE, Engine};
use crate::facts::{self, Seen};
use crate::{result_file, unlogged};

/// The maps are by the rank of a container's first worker.
#[derive(Debug, Default)]
pub(crate) struct Ends {
    exited: Mutex<HashMap<u32, (Container, ReplicaState)>>,
    /// When each of those ended.
    finished: Mutex<HashMap<u32, i64>>,
    /// Those that were already stopping their other workers when the first failure showed.
    failing: OnceCell<HashMap<u32, Seen>>,
}

impl Ends {
    /// What the attempt's containers say. `may_start` is as for [`facts::of`].
    pub(crate) async fn facts(
        &self,
        engine: &Engine,
        containers: &[Container],
        world_size: u32,
        may_start: bool,
    ) -> Result<Facts> {
        let replicas = self.look(engine, containers, world_size).await?;
        let ranks = Vec::from_iter(replicas.iter().map(|(rank, _)| *rank));
        let mut facts = facts::of(replicas, may_start);
        if let Some(first) = containers.first().and_then(|one| one.first_service) {
            facts::set_services_apart(&mut facts, &ranks, first, &self.finished.lock());
        }
        Ok(facts)
    }

    /// Each replica's first rank and state, given the attempt's containers.
    async fn look(
        &self,
        engine: &Engine,
        containers: &[Container],
        world_size: u32,
    ) -> Result<Vec<(u32, Seen)>> {
        let is_new = |one: &&Container| {
            one.phase == Phase::Exited && !self.exited.lock().contains_key(&one.rank)
        };
        let new = containers.iter().filter(is_new);
        call_all(AT_ONCE, new.map(|one| self.learn(engine, one)).collect()).await?;
        let has_failed = |(_, end): &(_, _)| matches!(end, ReplicaState::Failed(_));
        if self.exited.lock().values().any(has_failed) {
            let failing = || already_failing(engine, containers);
            self.failing.get_or_try_init(failing).await?;
        }

        let exited = self.exited.lock();
        let listed: HashMap<_, _> = containers.iter().map(|one| (one.rank, one)).collect();
        let (mut replicas, mut rank) = (Vec::new(), 0);
        while rank < world_size.min(MAX_REPLICAS) {
            let (workers, seen) = match (listed.get(&rank), exited.get(&rank)) {
                (Some(one), _) if one.phase == Phase::Running => {
                    let failing = self.failing.get().and_then(|all| all.get(&rank));
                    (one.workers, failing.cloned().unwrap_or(Seen::Running))
                }
                (Some(one), _) if one.phase == Phase::Created => (one.workers, Seen::Created),
                (_, Some((one, end))) => (one.workers, Seen::Ended(end.clone())),
                (_, None) => (1, Seen::Missing),
            };
            replicas.push((rank, seen));
            rank = rank.saturating_add(workers);
        }
        Ok(replicas)
    }

    async fn learn(&self, engine: &Engine, container: &Container) -> Result<()> {
        let (name, rank) = (container.name(), container.rank);
        // In this order, a container that is deleted meanwhile cannot pass for one without a result.
        let result = result_file::read(engine, &name).await?;
        let details = match engine::call(
            &format!("inspect {name}"),
            unlogged::inspect(&engine.api, &name),
        )
        .await
        {
            Ok(details) => details,
            Err(fault) if engine::status(&fault) == Some(404) => return Ok(()),
            Err(fault) => return Err(engine::failed(format_args!("inspect rank {rank}"), &fault)),
        };
        let limit = details.host_config.and_then(|config| config.memory);
        let limit = limit.filter(|&bytes| bytes > 0).map(i64::unsigned_abs);
        let state = details.state.unwrap_or_default();
        let end = facts::of_exited(rank, &state, limit.map(Size::from_bytes), &result);
        self.finished.lock().insert(rank, facts::finished(&state));
        self.exited.lock().insert(rank, (container.clone(), end));
        Ok(())
    }
}

/// The first container to end need not hold the first worker to fail.
async fn already_failing(engine: &Engine, containers: &[Container]) -> Result<HashMap<u32, Seen>> {
    let found = Mutex::new(HashMap::new());
    let ask = async |one: &Container| {
        let result = result_file::read(engine, &one.name()).await?;
        found.lock().insert(one.rank, facts::of_running(&result));
        Ok(())
    };
    let running = containers.iter().filter(|one| one.phase == Phase::Running);
    call_all(AT_ONCE, running.map(&ask).collect()).await?;
    Ok(found.into_inner())
}
