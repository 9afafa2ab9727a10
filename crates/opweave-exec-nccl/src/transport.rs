//! The transport and its settings.

use std::path::PathBuf;
use std::sync::{Arc, OnceLock};
use std::time::Duration;
use std::{env, fmt};

use opweave_tensor::{BoxError, Error, ErrorKind, Result};
use opweave_transport::device::{Communicator, DeviceTransport};

use crate::allocator::Allocator;
use crate::communicator::NcclCommunicator;
use crate::gpu::{self, Gpu};
use crate::nccl::{Library, Places, Session, Setup};
use crate::self_test;

const RUN_AHEAD: &str = "OPWEAVE_NCCL_RUN_AHEAD";
const CLOSE_TIMEOUT: Duration = Duration::from_secs(10);

/// The transport for `nccl` edges and collectives. It loads nothing until a plan has some.
///
/// A job's runs share their communicators, which close with the job.
#[derive(Clone)]
#[must_use]
pub struct Nccl {
    gpu: Option<usize>,
    places: Places,
    close_timeout: Duration,
    run_ahead: Option<usize>,
    allocator: Option<Arc<dyn Allocator>>,
    /// Shared with the clone in each communicator.
    library: Arc<OnceLock<Library>>,
}

impl Nccl {
    /// The transport on [`Gpu::local`].
    pub fn new() -> Self {
        Self {
            gpu: None,
            places: Places::default(),
            close_timeout: CLOSE_TIMEOUT,
            run_ahead: None,
            allocator: None,
            library: Arc::default(),
        }
    }

    /// Uses the GPU with this number. What this rank sends must be there, and what it gets will be.
    pub fn gpu(mut self, index: usize) -> Self {
        self.gpu = Some(index);
        self
    }

    /// Uses this file as NCCL, and no other. By default `OPWEAVE_NCCL_LIBRARY`, or else a search.
    pub fn library(mut self, file: impl Into<PathBuf>) -> Self {
        self.places.file = Some(file.into());
        self.library = Arc::default();
        self
    }

    /// Looks for NVIDIA's wheel in these folders of Python packages, before the system's NCCL.
    pub fn search(mut self, folders: impl IntoIterator<Item = impl Into<PathBuf>>) -> Self {
        self.places
            .packages
            .extend(folders.into_iter().map(Into::into));
        self.library = Arc::default();
        self
    }

    /// How long the communicators may take to close or abort; 10 seconds by default. After
    /// that, nothing waits for them.
    pub fn close_timeout(mut self, timeout: Duration) -> Self {
        self.close_timeout = timeout;
        self
    }

    /// Lets the actor go on while this many of its transfers and collectives are unfinished. With 0
    /// it waits for each. By default `OPWEAVE_NCCL_RUN_AHEAD`, or else 0.
    pub fn run_ahead(mut self, transfers: usize) -> Self {
        self.run_ahead = Some(transfers);
        self
    }

    /// Takes the memory for received tensors from `allocator`, and not from a pool of its own.
    pub fn allocator(mut self, allocator: impl Allocator + 'static) -> Self {
        self.allocator = Some(Arc::new(allocator));
        self
    }

    /// Loads NCCL, and returns its version, such as `2.28.9`. This needs no GPU.
    pub fn version(&self) -> Result<String> {
        Ok(self.load()?.version.to_string())
    }

    /// Checks the GPU and the library within this process: it sends a tensor to itself, runs each
    /// collective, and compares the results.
    pub fn self_test(&self) -> Result<()> {
        let setup = self.find()?;
        let (library, mut session) = (setup.library, Session::new(setup, None)?);
        self_test::run(library, &mut session)
            .map_err(|cause| Error::caused_by(ErrorKind::Lost, cause))?;
        session.close();
        Ok(())
    }

    fn load(&self) -> Result<Library> {
        match self.library.get() {
            Some(&library) => Ok(library),
            None => self
                .places
                .load()
                .map(|loaded| *self.library.get_or_init(|| loaded)),
        }
    }

    /// The GPU comes first: without one, there is no point in installing NCCL.
    fn find(&self) -> Result<Setup> {
        Ok(Setup {
            gpu: self.gpu.map_or_else(Gpu::local, Gpu::new)?,
            library: self.load()?,
            run_ahead: self.run_ahead.map_or_else(run_ahead_by_default, Ok)?,
            allocator: self.allocator.clone(),
            close_timeout: self.close_timeout,
        })
    }
}

fn run_ahead_by_default() -> Result<usize> {
    let text = env::var_os(RUN_AHEAD).unwrap_or_default();
    match text.to_string_lossy().trim() {
        "" => Ok(0),
        text => text.parse().map_err(|_| {
            Error::usage(format_args!(
                "{RUN_AHEAD} is {text:?}, but must be a number of transfers, such as 0 or 4"
            ))
        }),
    }
}

impl DeviceTransport for Nccl {
    fn check(&self) -> Result<(), BoxError> {
        Ok(self.find().map(drop)?)
    }

    fn open(&self) -> Box<dyn Communicator> {
        let settings = self.clone();
        Box::new(NcclCommunicator::new(move || settings.find()))
    }

    fn is_in_use(&self) -> bool {
        gpu::is_in_use()
    }

    fn synchronize(&self) -> Result<(), BoxError> {
        Ok(gpu::synchronize()?)
    }
}

impl Default for Nccl {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Nccl {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Nccl")
            .field("gpu", &self.gpu)
            .field("places", &self.places)
            .finish_non_exhaustive()
    }
}
