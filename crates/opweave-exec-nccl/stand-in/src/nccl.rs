//! The functions of `nccl.h` that the transport uses.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::{CStr, CString, c_char, c_int};
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};
use std::thread;

use crate::comm::{COMMS, Comm, SUCCESS, WARNING, remove, with};
use crate::device::{Mark, current, device};
use crate::kernel::{self, Call, Function};
use crate::room::ROOM;
use crate::wire::{Failure, NO_MEMORY, PEER_GONE};
use crate::{Fault, broken, note, require};

thread_local! {
    static GROUP: RefCell<Option<Group>> = const { RefCell::new(None) };
}

#[derive(Debug)]
#[repr(C)]
pub struct UniqueId(pub [u8; 128]);

/// The start of an `ncclConfig_t`.
#[derive(Debug)]
#[repr(C)]
pub struct Config {
    pub size: usize,
    pub magic: u32,
    pub version: u32,
    pub blocking: c_int,
}

#[derive(Default)]
struct Group {
    /// The communicator and the stream of `calls`.
    target: Option<(usize, usize)>,
    calls: Vec<Call>,
    aborted: Vec<Comm>,
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetVersion(version: &mut c_int) -> u32 {
    let faults = [(Fault::OldNccl, 22_605), (Fault::OtherNccl, 23_007)];
    *version = faults
        .iter()
        .find(|(fault, _)| fault.is_on())
        .map_or(22_809, |&(_, version)| version);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetErrorString(code: u32) -> *const c_char {
    if code == PEER_GONE.0 {
        c"remote error"
    } else {
        c"invalid usage"
    }
    .as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetLastError(_comm: usize) -> *const c_char {
    WARNING.lock().unwrap().as_ptr()
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGetUniqueId(id: &mut UniqueId) -> u32 {
    // The last bytes are not text, so that an id which is cut short or converted is noticed.
    let name = format!("opweave-stand-in-{:016x}", RandomState::new().hash_one(0));
    id.0 = [0xfe; _];
    id.0[..=name.len()].copy_from_slice(CString::new(name).unwrap().as_bytes_with_nul());
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommInitRankConfig(
    handle: &mut usize,
    members: c_int,
    id: UniqueId,
    me: c_int,
    config: &Config,
) -> u32 {
    require(
        config.magic == 0xcafe_beef && config.blocking == 0,
        "a communicator does not block, so that it can be aborted",
    );
    require(
        (0..members).contains(&me) && id.0[127] == 0xfe,
        "a member has a position and a whole id",
    );
    let id = CStr::from_bytes_until_nul(&id.0)
        .unwrap()
        .to_str()
        .unwrap()
        .to_owned();
    let (me, members, gpu) = (me as usize, members as usize, current());
    note(format_args!("member {me} of {members} on GPU {gpu}"));
    let mut comm = Comm {
        me,
        members,
        gpu,
        wire: Arc::default(),
        connected: BTreeSet::new(),
        pending: None,
        kernel: None,
        failed: false,
        finalized: false,
        is_grown: false,
    };
    let code = comm.start(None, move |wire| {
        take_buffers().and_then(|()| wire.connect(&id, me, members, gpu))
    });
    *handle = device().new_handle();
    COMMS
        .lock()
        .unwrap()
        .insert(*handle, Arc::new(Mutex::new(comm)));
    code
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommGetAsyncError(comm: usize, state: &mut u32) -> u32 {
    *state = with(comm, Comm::poll);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommFinalize(comm: usize) -> u32 {
    with(comm, |comm| {
        comm.require_ready();
        require(
            !comm.finalized && comm.kernel.iter().all(Mark::is_passed),
            "a communicator is finalized once, after its work",
        );
        comm.finalized = true;
        comm.start(None, |_| Ok(()))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommDestroy(comm: usize) -> u32 {
    let comm = remove(comm);
    comm.require_ready();
    require(
        comm.finalized,
        "a communicator is finalized before it is destroyed",
    );
    comm.wire.close();
    note("destroyed");
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclCommAbort(comm: usize) -> u32 {
    let comm = remove(comm);
    comm.wire.abort();
    grouped(|group| group.aborted.push(comm))
}

fn reclaim(comm: Comm) {
    while Fault::StuckAbort.is_on() {
        thread::park();
    }
    for other in COMMS
        .lock()
        .unwrap()
        .values()
        .filter_map(|other| other.try_lock().ok())
    {
        let is_stuck = other
            .kernel
            .as_ref()
            .is_some_and(|kernel| !kernel.is_passed());
        require(
            !is_stuck,
            "communicators are aborted as one group, since each waits for all kernels",
        );
    }
    if let Some((stream, _)) = comm.pending.and_then(|pending| pending.launch) {
        device().reserve(stream, false);
    }
    comm.kernel.iter().for_each(Mark::wait);
    note("aborted");
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupStart() -> u32 {
    require(
        GROUP.replace(Some(Group::default())).is_none(),
        "each group is ended",
    );
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclGroupEnd() -> u32 {
    let Group {
        target,
        calls,
        aborted,
    } = GROUP
        .take()
        .unwrap_or_else(|| broken("only a group that was started is ended"));
    aborted.into_iter().for_each(reclaim);
    let Some((comm, stream)) = target else {
        return SUCCESS;
    };
    with(comm, |comm| {
        let count = |function| {
            calls
                .iter()
                .filter(|call| call.function == function)
                .count()
        };
        require(
            count(Function::Send(comm.me)) == count(Function::Receive(comm.me)),
            "a send to oneself has its receive in the same group",
        );
        let mut fresh: Vec<_> = calls
            .iter()
            .flat_map(|call| call.lanes(comm.members))
            .collect();
        fresh.retain(|&lane| comm.connected.insert(lane));
        if !fresh.is_empty() {
            note("connecting");
        }
        device().reserve(stream, true);
        let grows = !comm.is_grown && calls.iter().any(Call::is_large_collective);
        comm.is_grown |= grows;
        comm.start(Some((stream, calls)), move |wire| {
            grows.then(take_buffers).transpose()?;
            kernel::connect(wire, &fresh).map_err(|_| PEER_GONE)
        })
    })
}

fn take_buffers() -> Result<(), Failure> {
    let fits = ROOM.lock().unwrap().take(1 << 20, false);
    fits.then_some(()).ok_or(NO_MEMORY)
}

/// Adds to the open group, or makes a group of one.
fn grouped(add: impl FnOnce(&mut Group)) -> u32 {
    let is_alone = GROUP.with_borrow(Option::is_none);
    GROUP.with_borrow_mut(|group| add(group.get_or_insert_default()));
    if is_alone { ncclGroupEnd() } else { SUCCESS }
}

fn add(call: Call, handle: usize, stream: usize) -> u32 {
    with(handle, |comm| {
        comm.require_ready();
        require(
            !comm.finalized,
            "a finalized communicator is only destroyed",
        );
        require(
            comm.gpu == current(),
            "a communicator is used on its own GPU",
        );
        if let Function::Send(peer) | Function::Receive(peer) | Function::Broadcast(peer) =
            call.function
        {
            require(peer < comm.members, "a peer is a member");
        }
    });
    let target = (handle, device().stream(stream));
    grouped(|group| {
        require(
            *group.target.get_or_insert(target) == target,
            "a group has one communicator and one stream",
        );
        group.calls.push(call);
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclSend(
    from: u64,
    count: usize,
    dtype: u32,
    peer: c_int,
    comm: usize,
    stream: usize,
) -> u32 {
    add(
        Call {
            function: Function::Send(peer as usize),
            from,
            into: 0,
            count,
            dtype,
        },
        comm,
        stream,
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclRecv(
    into: u64,
    count: usize,
    dtype: u32,
    peer: c_int,
    comm: usize,
    stream: usize,
) -> u32 {
    add(
        Call {
            function: Function::Receive(peer as usize),
            from: 0,
            into,
            count,
            dtype,
        },
        comm,
        stream,
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclAllReduce(
    from: u64,
    into: u64,
    count: usize,
    dtype: u32,
    op: u32,
    comm: usize,
    stream: usize,
) -> u32 {
    add(
        Call {
            function: Function::AllReduce(op),
            from,
            into,
            count,
            dtype,
        },
        comm,
        stream,
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclReduceScatter(
    from: u64,
    into: u64,
    count: usize,
    dtype: u32,
    op: u32,
    comm: usize,
    stream: usize,
) -> u32 {
    add(
        Call {
            function: Function::ReduceScatter(op),
            from,
            into,
            count,
            dtype,
        },
        comm,
        stream,
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclAllGather(
    from: u64,
    into: u64,
    count: usize,
    dtype: u32,
    comm: usize,
    stream: usize,
) -> u32 {
    add(
        Call {
            function: Function::AllGather,
            from,
            into,
            count,
            dtype,
        },
        comm,
        stream,
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn ncclBroadcast(
    from: u64,
    into: u64,
    count: usize,
    dtype: u32,
    root: c_int,
    comm: usize,
    stream: usize,
) -> u32 {
    add(
        Call {
            function: Function::Broadcast(root as usize),
            from,
            into,
            count,
            dtype,
        },
        comm,
        stream,
    )
}
