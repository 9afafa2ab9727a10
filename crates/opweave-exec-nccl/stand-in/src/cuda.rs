//! The functions of `cuda.h` that the transport and its tests use.
//!
//! A reference stands for a pointer that must not be null, and `usize` for a handle.

use std::ffi::{CStr, c_char, c_int, c_uint};
use std::sync::Once;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::{ptr, slice};

use crate::device::{Access, CURRENT, Mark, current, device};
use crate::room::ROOM;
use crate::{Fault, broken, comm, note, require, setting};

const SUCCESS: c_uint = 0;
const OUT_OF_MEMORY: c_uint = 2;
const NO_DEVICE: c_uint = 100;
const NOT_READY: c_uint = 600;
const ILLEGAL_ADDRESS: c_uint = 700;
const MEMORY_POOLS_SUPPORTED: c_uint = 115;
const RELEASE_THRESHOLD: c_uint = 4;
const STREAM_NON_BLOCKING: c_uint = 1;
const FIRST_CONTEXT: usize = 0x100;
const FIRST_POOL: usize = 0x200;

static INIT: Once = Once::new();
static KERNEL_HAS_FAILED: AtomicBool = AtomicBool::new(false);

fn gpus() -> c_int {
    setting("STAND_IN_GPUS").unwrap_or(1) as c_int
}

fn give<T>(place: &mut T, value: T) -> c_uint {
    *place = value;
    SUCCESS
}

extern "C" fn check_at_exit() {
    if !Fault::StuckAbort.is_on() {
        require(
            comm::is_tidy(),
            "every communicator is destroyed or aborted before exit",
        );
        require(
            device().is_tidy(),
            "all memory and events are freed before exit",
        );
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDriverGetVersion(version: &mut c_int) -> c_uint {
    give(
        version,
        if Fault::OldDriver.is_on() {
            11_040
        } else {
            13_000
        },
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn cuInit(_flags: c_uint) -> c_uint {
    // SAFETY: the handler takes no arguments, and glibc runs it before it unloads this library.
    INIT.call_once(|| _ = unsafe { libc::atexit(check_at_exit) });
    if gpus() == 0 { NO_DEVICE } else { SUCCESS }
}

fn words(code: c_uint) -> [&'static CStr; 2] {
    match code {
        NO_DEVICE => [c"CUDA_ERROR_NO_DEVICE", c"no device"],
        ILLEGAL_ADDRESS => [c"CUDA_ERROR_ILLEGAL_ADDRESS", c"an illegal memory access"],
        _ => [c"CUDA_ERROR_OUT_OF_MEMORY", c"out of memory"],
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(code: c_uint, name: &mut *const c_char) -> c_uint {
    give(name, words(code)[0].as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(code: c_uint, text: &mut *const c_char) -> c_uint {
    give(text, words(code)[1].as_ptr())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetCount(count: &mut c_int) -> c_uint {
    require(INIT.is_completed(), "cuInit comes first");
    give(count, gpus())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGet(gpu: &mut c_int, index: c_int) -> c_uint {
    require(
        INIT.is_completed() && (0..gpus()).contains(&index),
        "only a GPU that exists is asked for",
    );
    give(gpu, index)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDeviceGetAttribute(
    value: &mut c_int,
    attribute: c_uint,
    _gpu: c_int,
) -> c_uint {
    require(
        attribute == MEMORY_POOLS_SUPPORTED,
        "only known attributes are asked for",
    );
    give(value, (!Fault::NoPools.is_on()).into())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuDevicePrimaryCtxRetain(context: &mut usize, gpu: c_int) -> c_uint {
    give(context, FIRST_CONTEXT + gpu as usize)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxGetCurrent(context: &mut usize) -> c_uint {
    give(context, CURRENT.get().map_or(0, |gpu| FIRST_CONTEXT + gpu))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSetCurrent(context: usize) -> c_uint {
    CURRENT.set(context.checked_sub(FIRST_CONTEXT));
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamCreate(stream: &mut usize, flags: c_uint) -> c_uint {
    require(
        flags == STREAM_NON_BLOCKING,
        "no stream takes turns with the default one",
    );
    let mut device = device();
    *stream = device.new_handle();
    device.add_stream(*stream);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamDestroy_v2(stream: usize) -> c_uint {
    device().remove_stream(stream);
    SUCCESS
}

fn end_of(stream: usize) -> Mark {
    let mut device = device();
    let stream = device.stream(stream);
    device.mark(stream)
}

fn wait_for(mark: &Mark) -> c_uint {
    mark.wait();
    device().see(mark);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamQuery(stream: usize) -> c_uint {
    query(&end_of(stream))
}

fn query(mark: &Mark) -> c_uint {
    match mark.is_passed() {
        true => wait_for(mark),
        false => NOT_READY,
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuCtxSynchronize() -> c_uint {
    let marks = device().marks();
    marks.iter().for_each(|mark| _ = wait_for(mark));
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuLaunchHostFunc(
    stream: usize,
    call: extern "C" fn(usize),
    data: usize,
) -> c_uint {
    let mut device = device();
    let stream = device.stream(stream);
    device.queue(stream, &[], move |_| call(data));
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamSynchronize(stream: usize) -> c_uint {
    let key = device().stream(stream);
    require(
        !device().has_nccl(key),
        "a stream on which NCCL runs is polled, never synchronized",
    );
    wait_for(&end_of(stream))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventCreate(event: &mut usize, _flags: c_uint) -> c_uint {
    current();
    let mut device = device();
    *event = device.new_handle();
    device.events.insert(*event, None);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventRecord(event: usize, stream: usize) -> c_uint {
    let end = end_of(stream);
    require(
        device().events.insert(event, Some(end)).is_some(),
        "an event is used only while it exists",
    );
    SUCCESS
}

fn recorded(event: usize) -> Mark {
    let mark = device().events.get(&event).cloned().flatten();
    mark.unwrap_or_else(|| broken("only a recorded event is waited for"))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamWaitEvent(stream: usize, event: usize, _flags: c_uint) -> c_uint {
    if skips_this_wait() {
        return SUCCESS;
    }
    let mark = recorded(event);
    let mut device = device();
    let stream = device.stream(stream);
    device.hold_back(stream, mark);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: usize) -> c_uint {
    if skips_this_wait() {
        return SUCCESS;
    }
    wait_for(&recorded(event))
}

fn skips_this_wait() -> bool {
    static WAITS: AtomicUsize = AtomicUsize::new(1);
    let skips = setting("STAND_IN_SKIP_WAIT") == Some(WAITS.fetch_add(1, SeqCst));
    if skips {
        note("skipping a wait");
    }
    skips
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventQuery(event: usize) -> c_uint {
    match KERNEL_HAS_FAILED.load(SeqCst) {
        true => ILLEGAL_ADDRESS,
        false => query(&recorded(event)),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventDestroy_v2(event: usize) -> c_uint {
    require(
        device().events.remove(&event).is_some(),
        "an event is destroyed once",
    );
    SUCCESS
}

/// `properties` is a `CUmemPoolProps`.
#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolCreate(pool: &mut usize, properties: &[u32; 22]) -> c_uint {
    let pinned_on_this_gpu = [1, 0, 1, current() as u32];
    let (set, rest) = properties.split_at(4);
    require(
        !Fault::NoPools.is_on() && set == pinned_on_this_gpu && rest.iter().all(|&word| word == 0),
        "a pool is one that the GPU supports",
    );
    give(pool, FIRST_POOL + current())
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolSetAttribute(pool: usize, attribute: c_uint, _value: &u64) -> c_uint {
    require(
        pool == FIRST_POOL + current() && attribute == RELEASE_THRESHOLD,
        "only known attributes are set",
    );
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemPoolTrimTo(pool: usize, _keep: usize) -> c_uint {
    require(
        pool == FIRST_POOL + current(),
        "a pool is used on its own GPU",
    );
    ROOM.lock().unwrap().trim();
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocFromPoolAsync(
    address: &mut u64,
    len: usize,
    pool: usize,
    stream: usize,
) -> c_uint {
    require(
        pool == FIRST_POOL + current(),
        "a pool is used on its own GPU",
    );
    cuMemAllocAsync(address, len, stream)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAllocAsync(address: &mut u64, len: usize, stream: usize) -> c_uint {
    if !ROOM.lock().unwrap().take(len, true) {
        return OUT_OF_MEMORY;
    }
    let mut device = device();
    let stream = device.stream(stream);
    give(address, device.allocate(len, Some(stream)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: &mut u64, len: usize) -> c_uint {
    if !ROOM.lock().unwrap().take(len, false) {
        return OUT_OF_MEMORY;
    }
    give(address, device().allocate(len, None))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync(address: u64, stream: usize) -> c_uint {
    let mut device = device();
    let stream = device.stream(stream);
    let len = device.free(address, Some(stream));
    ROOM.lock().unwrap().give_back(len, true);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> c_uint {
    // It waits, but CUDA does not promise that: so the host has seen nothing by it.
    let marks = device().marks();
    marks.iter().for_each(Mark::wait);
    let len = device().free(address, None);
    ROOM.lock().unwrap().give_back(len, false);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(address: u64, byte: u8, len: usize, stream: usize) -> c_uint {
    KERNEL_HAS_FAILED.store(Fault::BadKernel.is_on(), SeqCst);
    let mut device = device();
    let stream = device.stream(stream);
    device.queue(stream, &[(address, len, Access::Write)], move |regions| {
        regions[0].write(&vec![byte; len])
    });
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemcpyDtoDAsync_v2(into: u64, from: u64, len: usize, stream: usize) -> c_uint {
    let mut device = device();
    let stream = device.stream(stream);
    device.queue(
        stream,
        &[(from, len, Access::Read), (into, len, Access::Write)],
        |regions| regions[1].write(&regions[0].read()),
    );
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyHtoDAsync_v2(
    into: u64,
    from: *const u8,
    len: usize,
    stream: usize,
) -> c_uint {
    let (mut device, from) = (device(), from.expose_provenance());
    let stream = device.stream(stream);
    device.queue(stream, &[(into, len, Access::Write)], move |regions| {
        // SAFETY: CUDA's rule is that the caller keeps these bytes until the stream has passed here.
        regions[0].write(unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(from), len) });
    });
    SUCCESS
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuMemcpyDtoHAsync_v2(
    into: *mut u8,
    from: u64,
    len: usize,
    stream: usize,
) -> c_uint {
    let (mut device, into) = (device(), into.expose_provenance());
    let stream = device.stream(stream);
    device.queue(stream, &[(from, len, Access::Read)], move |regions| {
        // SAFETY: CUDA's rule is that the caller leaves these bytes alone until the stream has passed here.
        unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(into), len) }
            .copy_from_slice(&regions[0].read());
    });
    SUCCESS
}
