//! What an attempt holds while it runs, and others may have to wait for: GPUs and a network.
//!
//! Both outlive a supervisor that is killed, as the containers do. So whoever finds them short
//! takes back those of attempts that have ended.

use std::path::Path;
use std::time::{Duration, SystemTime};

use bollard::models::NetworkCreateRequest;
use bollard::query_parameters::ListNetworksOptions;
use opweave_gpus::{Allocation, Error as GpuError, Ledger};
use opweave_launch::{Error, ErrorKind, Result};
use tokio::time::sleep;

use crate::container::{self, Container, Phase};
use crate::engine::{self, Engine};

/// How long a reservation of GPUs lasts. It is allocated at once.
const RESERVATION: Duration = Duration::from_secs(30);
/// A network that has had no container for this long is not about to get one.
const ABANDONED_AFTER: Duration = Duration::from_secs(600);
/// A container's end may show a moment before it has left its network.
const NETWORK_TRIES: u32 = 10;
const NETWORK_PAUSE: Duration = Duration::from_millis(200);

/// How an attempt's name is put in the ledger. For a first attempt, that gives the job's id.
const OWNER_PREFIX: &str = "docker://";

/// Something that is asked for, or why it has to be waited for.
pub(crate) type OrWait<T> = std::result::Result<T, String>;

pub(crate) async fn take_gpus(
    engine: &Engine,
    ledger: &Ledger,
    attempt: &str,
    count: usize,
) -> Result<OrWait<Allocation>> {
    for holder in ledger.holders().map_err(Error::other)? {
        if let Some(other) = holder.owner.strip_prefix(OWNER_PREFIX)
            && holder.orphaned
            && !(engine.containers(other).await?.iter()).any(|one| one.phase == Phase::Running)
        {
            ledger.free(&holder.owner).map_err(Error::other)?;
        }
    }
    let taken = ledger
        .reserve(&format!("{OWNER_PREFIX}{attempt}"), count, RESERVATION)
        .and_then(|reservation| ledger.allocate(reservation))
        .and_then(|allocation| ledger.pin(&allocation).map(|()| allocation));
    match taken {
        Ok(allocation) => Ok(Ok(allocation)),
        Err(busy @ GpuError::Busy { .. }) => Ok(Err(busy.to_string())),
        Err(few @ GpuError::TooFew { .. }) => Err(Error::new(ErrorKind::NoQueue, few)),
        Err(other) => Err(Error::other(other)),
    }
}

pub(crate) fn free_gpus(state_dir: &Path, attempt: &str) -> Result<()> {
    Ledger::new(state_dir, Vec::<String>::new())
        .free(&format!("{OWNER_PREFIX}{attempt}"))
        .map_err(Error::other)
}

pub(crate) async fn make_network(
    engine: &Engine,
    request: &NetworkCreateRequest,
) -> Result<OrWait<()>> {
    loop {
        let Err(fault) = engine.api.create_network(request.clone()).await else {
            return Ok(Ok(()));
        };
        let cause = engine::cause(&fault);
        // Every version of the engine has these words in its own way of saying so.
        if !cause.contains("address pool") {
            return Err(engine::refused("create the job's network", &fault));
        }
        if !remove_idle_networks(engine).await? {
            return Ok(Err(format!(
                "waiting until Docker has room for another network: {cause}"
            )));
        }
    }
}

/// Deletes the networks of attempts that are over, and says whether there were any.
async fn remove_idle_networks(engine: &Engine) -> Result<bool> {
    let filters = Some(engine::filter("label", [container::ATTEMPT.to_owned()]));
    let networks = (engine.api).list_networks(Some(ListNetworksOptions { filters }));
    let networks = (networks.await).map_err(|fault| engine::refused("list networks", &fault))?;
    let attempts = engine.labelled(container::ATTEMPT.to_owned()).await?;
    let mut removed_any = false;
    for network in networks {
        let labels = network.labels.unwrap_or_default();
        let (Some(id), Some(attempt)) = (network.id, labels.get(container::ATTEMPT)) else {
            continue;
        };
        let is_over = match attempts.get(attempt) {
            Some(containers) => containers.iter().all(has_exited),
            None => network.created.is_some_and(|at| is_old(&at.to_string())),
        };
        removed_any |= is_over && engine.api.remove_network(&id).await.is_ok();
    }
    Ok(removed_any)
}

fn has_exited(container: &Container) -> bool {
    container.phase == Phase::Exited
}

fn is_old(created: &str) -> bool {
    let created = created.parse::<jiff::Timestamp>().map(SystemTime::from);
    created.is_ok_and(|at| at.elapsed().is_ok_and(|age| age > ABANDONED_AFTER))
}

pub(crate) async fn remove_network(engine: &Engine, attempt: &str) -> Result<()> {
    let name = container::network_name(attempt);
    let mut tries = 0;
    loop {
        tries += 1;
        let Err(fault) = engine.api.remove_network(&name).await else {
            return Ok(());
        };
        match engine::status(&fault) {
            Some(404) => return Ok(()),
            Some(_) if tries < NETWORK_TRIES => sleep(NETWORK_PAUSE).await,
            _ => return Err(engine::failed(format_args!("remove {name}"), &fault)),
        }
    }
}
