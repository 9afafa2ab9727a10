//! Who this process is and where its job meets, as told by the launcher.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr};
use std::str::FromStr;
use std::sync::OnceLock;
use std::time::Duration;

use opweave_exec_error::{Error, Result};

use crate::torchrun::Store;

const MAX_RANKS: usize = 65_536;
const JOIN_TIMEOUT: Duration = Duration::from_secs(600);
const LINK_TIMEOUT: Duration = Duration::from_secs(10);
/// How many ports rank 0 may choose from when none is named.
const PORT_CHOICES: u32 = 8;

/// Who this process is and where its job meets.
#[derive(Clone)]
pub struct Settings {
    pub(crate) rank: usize,
    pub(crate) size: usize,
    /// Where rank 0 is.
    pub(crate) host: String,
    /// Rank 0 takes the first of these that is free.
    pub(crate) ports: Vec<u16>,
    /// The address to listen on. `None` is every address.
    pub(crate) listen: Option<IpAddr>,
    /// Tells this job from its neighbours, and from its own earlier attempts.
    pub(crate) job: String,
    pub(crate) token: String,
    /// For a job that has no token, the one that rank 0 hands out when all have met.
    pub(crate) drawn: OnceLock<String>,
    /// Where to agree on a token, for a job that was given none.
    pub(crate) store: Option<Store>,
    pub(crate) join_timeout: Duration,
    pub(crate) link_timeout: Duration,
}

impl Settings {
    /// Reads a worker's variables, as set by `opweave run` or torchrun, through `get`.
    pub fn from_vars(get: impl Fn(&str) -> Option<String>) -> Result<Self> {
        let vars = Vars(&get);
        let rank: usize = vars.required("RANK", "a rank")?;
        let size: usize = vars.required("WORLD_SIZE", "a number of ranks")?;
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::usage(format_args!(
                "WORLD_SIZE is {size}, but a job has 1 to {MAX_RANKS} ranks"
            )));
        }
        if rank >= size {
            return Err(Error::usage(format_args!(
                "RANK is {rank}, but must be below WORLD_SIZE, which is {size}"
            )));
        }
        let host: String = vars.required("MASTER_ADDR", "a host")?;
        let host = host.trim_matches(['[', ']']);
        let master_port: u16 = vars.required("MASTER_PORT", "a port")?;
        let ports = match vars.parsed::<std::num::NonZeroU16>("OPWEAVE_PORT", "a port")? {
            Some(port) => vec![port.get()],
            None => ports_for(master_port),
        };

        let token = vars.text("OPWEAVE_JOB_TOKEN").unwrap_or_default();
        let has_store = vars.text("TORCHELASTIC_USE_AGENT_STORE").as_deref() == Some("True");
        let store = (has_store && token.is_empty() && size > 1).then(|| {
            let run = vars.text("TORCHELASTIC_RUN_ID").unwrap_or_default();
            Store::new(host, master_port, &run)
        });

        // A name that merely resolves to loopback here may mean this host to other hosts.
        let all_here = vars.parsed("LOCAL_WORLD_SIZE", "a number of ranks")? == Some(size);
        let loopback = match host.parse::<IpAddr>() {
            Ok(address) if address.is_loopback() => Some(address),
            _ if all_here || host.eq_ignore_ascii_case("localhost") => {
                Some(Ipv4Addr::LOCALHOST.into())
            }
            _ => None,
        };
        let listen = vars.parsed("OPWEAVE_LISTEN", "an IP address")?;
        let host = match (listen, loopback) {
            (None, Some(address)) => address.to_string(),
            _ => host.to_owned(),
        };

        let either = |ours, torchruns| {
            vars.text(ours)
                .or_else(|| vars.text(torchruns))
                .unwrap_or_default()
        };
        let id = either("OPWEAVE_JOB_ID", "TORCHELASTIC_RUN_ID");
        let attempt = vars.text("OPWEAVE_ATTEMPT").unwrap_or_default();
        let timeout = |name, default| -> Result<Duration> {
            let given = vars.parsed::<humantime::Duration>(name, "a time such as 30s")?;
            Ok(given.map_or(default, Into::into))
        };
        Ok(Self {
            rank,
            size,
            host,
            ports,
            listen: listen.or(loopback),
            job: format!("{id} {attempt} {master_port}"),
            token,
            drawn: OnceLock::new(),
            store,
            join_timeout: timeout("OPWEAVE_JOIN_TIMEOUT", JOIN_TIMEOUT)?,
            link_timeout: timeout("OPWEAVE_LINK_TIMEOUT", LINK_TIMEOUT)?,
        })
    }

    /// Overrides `OPWEAVE_JOIN_TIMEOUT` and `OPWEAVE_LINK_TIMEOUT`, where given.
    #[must_use]
    pub fn timeouts(mut self, join: Option<Duration>, link: Option<Duration>) -> Self {
        self.join_timeout = join.unwrap_or(self.join_timeout);
        self.link_timeout = link.unwrap_or(self.link_timeout);
        self
    }

    /// Rank 0 of a job on loopback, on any free port.
    pub(crate) fn loopback(size: usize, token: String) -> Result<Self> {
        if !(1..=MAX_RANKS).contains(&size) {
            return Err(Error::usage(format_args!(
                "a job has 1 to {MAX_RANKS} ranks, not {size}"
            )));
        }
        Ok(Self {
            rank: 0,
            size,
            host: Ipv4Addr::LOCALHOST.to_string(),
            ports: vec![0],
            listen: Some(Ipv4Addr::LOCALHOST.into()),
            job: String::new(),
            token,
            drawn: OnceLock::new(),
            store: None,
            join_timeout: JOIN_TIMEOUT,
            link_timeout: LINK_TIMEOUT,
        })
    }
}

// By hand, to keep the token out of logs.
impl fmt::Debug for Settings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Settings")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .field("host", &self.host)
            .field("ports", &self.ports)
            .finish_non_exhaustive()
    }
}

/// These lie below the kernel's ephemeral ports, and below 29400, from where people count up
/// when they give a second PyTorch job its `MASTER_PORT`.
fn ports_for(master_port: u16) -> Vec<u16> {
    let first = 21_000 + u32::from(master_port) * 13 % 8_000;
    let ports = (first..first + PORT_CHOICES).filter_map(|port| u16::try_from(port).ok());
    ports.filter(|&port| port != master_port).collect()
}

struct Vars<'a>(&'a dyn Fn(&str) -> Option<String>);

impl Vars<'_> {
    fn text(&self, name: &str) -> Option<String> {
        self.0(name).filter(|value| !value.is_empty())
    }

    fn parsed<T: FromStr>(&self, name: &str, what: &str) -> Result<Option<T>> {
        let Some(text) = self.text(name) else {
            return Ok(None);
        };
        let wrong = |_| Error::usage(format_args!("{name} is {text:?}, which is not {what}"));
        text.trim().parse().map(Some).map_err(wrong)
    }

    fn required<T: FromStr>(&self, name: &str, what: &str) -> Result<T> {
        self.parsed(name, what)?.ok_or_else(|| {
            let message = format_args!("{name} is not set, so this process is not part of a job");
            Error::usage(message)
                .with_hint("start it with `opweave run -n 2 -- COMMAND`, or under torchrun")
        })
    }
}
