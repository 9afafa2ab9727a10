//! Streams, events and memory, and the check that all uses of memory are in order.

use std::cell::Cell;
use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, mpsc};
use std::thread;
use std::time::Duration;

use crate::{broken, require};

const POISON: u8 = 0xa5;
/// No host address has these bits set.
const FIRST_ADDRESS: u64 = 0xd0 << 48;
/// Long enough for a host that does not wait to get ahead.
const LATENCY: Duration = Duration::from_micros(200);

thread_local! {
    /// The GPU whose context is current.
    pub(crate) static CURRENT: Cell<Option<usize>> = const { Cell::new(None) };
}

pub(crate) fn current() -> usize {
    CURRENT
        .get()
        .unwrap_or_else(|| broken("a call needs a current context"))
}

pub(crate) fn device() -> MutexGuard<'static, Device> {
    static DEVICE: LazyLock<Mutex<Device>> = LazyLock::new(Mutex::default);
    DEVICE.lock().unwrap()
}

/// All the GPUs of this process.
#[derive(Default)]
pub(crate) struct Device {
    /// What the host has seen to be done.
    seen: Clock,
    streams: HashMap<usize, Stream>,
    /// Each with the point where it was recorded, if it was.
    pub(crate) events: HashMap<usize, Option<Mark>>,
    memory: BTreeMap<u64, Allocation>,
    handles: usize,
    taken: u64,
}

/// How many jobs of each stream come before some point.
#[derive(Clone, Default)]
struct Clock(HashMap<usize, u64>);

struct Stream {
    gpu: usize,
    clock: Clock,
    jobs: mpsc::Sender<Box<dyn FnOnce() + Send>>,
    done: Arc<(Mutex<u64>, Condvar)>,
    /// NCCL is about to launch on it.
    reserved: bool,
    has_nccl: bool,
}

/// A point in a stream.
#[derive(Clone)]
pub(crate) struct Mark {
    clock: Clock,
    jobs: u64,
    done: Arc<(Mutex<u64>, Condvar)>,
}

struct Allocation {
    gpu: usize,
    bytes: Arc<Mutex<Vec<u8>>>,
    len: u64,
    is_set: bool,
    written: Clock,
    used: Clock,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    Read,
    Write,
}

/// Memory that a queued job may use.
pub(crate) struct Region(Arc<Mutex<Vec<u8>>>, Range<usize>);

impl Clock {
    fn join(&mut self, other: &Self) {
        for (&stream, &jobs) in &other.0 {
            let ours = self.0.entry(stream).or_default();
            *ours = jobs.max(*ours);
        }
    }

    fn covers(&self, other: &Self) -> bool {
        other
            .0
            .iter()
            .all(|(stream, jobs)| self.0.get(stream) >= Some(jobs))
    }
}

impl Mark {
    pub(crate) fn is_passed(&self) -> bool {
        *self.done.0.lock().unwrap() >= self.jobs
    }

    /// The device must not be locked meanwhile.
    pub(crate) fn wait(&self) {
        drop(
            self.done
                .1
                .wait_while(self.done.0.lock().unwrap(), |done| *done < self.jobs),
        );
    }
}

impl Region {
    pub(crate) fn len(&self) -> usize {
        self.1.len()
    }

    pub(crate) fn read(&self) -> Vec<u8> {
        self.0.lock().unwrap()[self.1.clone()].to_vec()
    }

    pub(crate) fn write(&self, bytes: &[u8]) {
        self.0.lock().unwrap()[self.1.clone()].copy_from_slice(bytes);
    }
}

impl Device {
    /// Handles are never used twice.
    pub(crate) fn new_handle(&mut self) -> usize {
        self.handles += 1;
        0x1000 + self.handles
    }

    pub(crate) fn add_stream(&mut self, handle: usize) {
        let (jobs, queue) = mpsc::channel::<Box<dyn FnOnce() + Send>>();
        let done = Arc::new((Mutex::new(0), Condvar::new()));
        let progress = Arc::clone(&done);
        thread::spawn(move || {
            for job in queue {
                thread::sleep(LATENCY);
                job();
                *progress.0.lock().unwrap() += 1;
                progress.1.notify_all();
            }
        });
        self.streams.insert(
            handle,
            Stream {
                gpu: current(),
                clock: Clock::default(),
                jobs,
                done,
                reserved: false,
                has_nccl: false,
            },
        );
    }

    pub(crate) fn remove_stream(&mut self, handle: usize) {
        require(
            self.streams.remove(&handle).is_some(),
            "a stream is destroyed once",
        );
    }

    /// The key of the stream that a caller means by `handle`.
    pub(crate) fn stream(&mut self, handle: usize) -> usize {
        let key = if handle <= 1 {
            0x10 + current()
        } else {
            handle
        };
        if handle <= 1 && !self.streams.contains_key(&key) {
            self.add_stream(key);
        }
        let stream = self
            .streams
            .get(&key)
            .unwrap_or_else(|| broken("a stream is used only while it exists"));
        require(
            stream.gpu == current(),
            "a stream is used in its own context",
        );
        require(
            !stream.reserved,
            "a stream is left alone while NCCL's call is in progress",
        );
        key
    }

    pub(crate) fn reserve(&mut self, stream: usize, reserved: bool) {
        if let Some(stream) = self.streams.get_mut(&stream) {
            (stream.reserved, stream.has_nccl) = (reserved, true);
        }
    }

    pub(crate) fn has_nccl(&self, stream: usize) -> bool {
        self.streams[&stream].has_nccl
    }

    /// The end of what is queued on `stream`.
    pub(crate) fn mark(&self, stream: usize) -> Mark {
        let Stream { clock, done, .. } = &self.streams[&stream];
        Mark {
            clock: clock.clone(),
            jobs: clock.0.get(&stream).copied().unwrap_or(0),
            done: Arc::clone(done),
        }
    }

    /// The end of each stream of the current GPU.
    pub(crate) fn marks(&self) -> Vec<Mark> {
        let here = self.streams.iter().filter(|(_, one)| one.gpu == current());
        here.map(|(&stream, _)| self.mark(stream)).collect()
    }

    /// The host has seen that `mark` is passed.
    pub(crate) fn see(&mut self, mark: &Mark) {
        self.seen.join(&mark.clock);
    }

    pub(crate) fn hold_back(&mut self, stream: usize, mark: Mark) {
        self.streams
            .get_mut(&stream)
            .unwrap()
            .clock
            .join(&mark.clock);
        self.queue(stream, &[], move |_| mark.wait());
    }

    /// Queues `job`, which gets a region for each of `uses`.
    pub(crate) fn queue(
        &mut self,
        key: usize,
        uses: &[(u64, usize, Access)],
        job: impl FnOnce(Vec<Region>) + Send + 'static,
    ) {
        let stream = self.streams.get_mut(&key).unwrap();
        stream.clock.join(&self.seen);
        *stream.clock.0.entry(key).or_default() += 1;
        let now = Clock(HashMap::from([(key, stream.clock.0[&key])]));
        let region = |&(address, len, access): &(u64, usize, Access)| {
            let found = self.memory.range_mut(..=address).next_back();
            let found = found
                .filter(|(start, allocation)| address + len as u64 <= **start + allocation.len);
            let (start, allocation) =
                found.unwrap_or_else(|| broken("only allocated memory is used"));
            require(
                allocation.gpu == stream.gpu,
                "memory is used on its own GPU",
            );
            require(
                stream.clock.covers(&allocation.written),
                "a use of memory is ordered after its last write",
            );
            if access == Access::Write {
                require(
                    stream.clock.covers(&allocation.used),
                    "a write is ordered after all reads",
                );
                (allocation.written, allocation.is_set) = (now.clone(), true);
            }
            require(allocation.is_set, "memory is written before it is read");
            allocation.used.join(&now);
            let offset = (address - start) as usize;
            Region(Arc::clone(&allocation.bytes), offset..offset + len)
        };
        let regions = uses.iter().map(region).collect();
        stream.jobs.send(Box::new(|| job(regions))).unwrap();
    }

    /// Memory that exists from this point of `stream` on, or else at once.
    pub(crate) fn allocate(&mut self, len: usize, stream: Option<usize>) -> u64 {
        require(len != 0, "no empty memory is asked for");
        let address = FIRST_ADDRESS + self.taken;
        self.taken += (len as u64 + 1).next_multiple_of(512);
        let written = stream.map_or_else(Clock::default, |stream| {
            self.queue(stream, &[], drop);
            self.mark(stream).clock
        });
        let bytes = Arc::new(Mutex::new(vec![POISON; len]));
        self.memory.insert(
            address,
            Allocation {
                gpu: current(),
                bytes,
                len: len as u64,
                is_set: false,
                used: written.clone(),
                written,
            },
        );
        address
    }

    /// Returns how long it was.
    pub(crate) fn free(&mut self, address: u64, stream: Option<usize>) -> usize {
        let allocation = self
            .memory
            .remove(&address)
            .unwrap_or_else(|| broken("memory is freed once"));
        let mut now = stream.map_or_else(Clock::default, |stream| self.mark(stream).clock);
        now.join(&self.seen);
        require(
            now.covers(&allocation.used),
            "memory is freed only after all its uses",
        );
        allocation.len as usize
    }

    pub(crate) fn is_tidy(&self) -> bool {
        self.memory.is_empty() && self.events.is_empty()
    }
}
