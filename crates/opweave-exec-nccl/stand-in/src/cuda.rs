//! The functions of `cuda.h` that the transport and its tests use.
//!
//! A reference stands for a pointer that must not be null, and `usize` for a handle.

use std::ffi::{c_char, c_int, c_uint};
use std::sync::Once;
use std::{env, ptr, slice};

use crate::device::{Access, CURRENT, Mark, current, device};
use crate::{Fault, broken, comm, require};

const SUCCESS: c_uint = 0;
const OUT_OF_MEMORY: c_uint = 2;
const NO_DEVICE: c_uint = 100;
const NOT_READY: c_uint = 600;
const MEMORY_POOLS_SUPPORTED: c_uint = 115;
const RELEASE_THRESHOLD: c_uint = 4;
const STREAM_NON_BLOCKING: c_uint = 1;
const FIRST_CONTEXT: usize = 0x100;
const FIRST_POOL: usize = 0x200;

static INIT: Once = Once::new();

fn gpus() -> c_int {
    env::var("STAND_IN_GPUS").map_or(1, |count| count.parse().unwrap())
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

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorName(code: c_uint, name: &mut *const c_char) -> c_uint {
    give(
        name,
        if code == NO_DEVICE {
            c"CUDA_ERROR_NO_DEVICE"
        } else {
            c"CUDA_ERROR_OUT_OF_MEMORY"
        }
        .as_ptr(),
    )
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGetErrorString(code: c_uint, text: &mut *const c_char) -> c_uint {
    give(
        text,
        if code == NO_DEVICE {
            c"no device"
        } else {
            c"out of memory"
        }
        .as_ptr(),
    )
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
    let end = end_of(stream);
    if end.is_passed() {
        wait_for(&end)
    } else {
        NOT_READY
    }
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
    let mark = recorded(event);
    let mut device = device();
    let stream = device.stream(stream);
    device.hold_back(stream, mark);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuEventSynchronize(event: usize) -> c_uint {
    wait_for(&recorded(event))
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
    if Fault::LittleMemory.is_on() && len > 1 << 20 {
        return OUT_OF_MEMORY;
    }
    let mut device = device();
    let stream = device.stream(stream);
    give(address, device.allocate(len, Some(stream)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemAlloc_v2(address: &mut u64, len: usize) -> c_uint {
    give(address, device().allocate(len, None))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFreeAsync(address: u64, stream: usize) -> c_uint {
    let mut device = device();
    let stream = device.stream(stream);
    device.free(address, Some(stream));
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemFree_v2(address: u64) -> c_uint {
    current();
    device().free(address, None);
    SUCCESS
}

#[unsafe(no_mangle)]
pub extern "C" fn cuMemsetD8Async(address: u64, byte: u8, len: usize, stream: usize) -> c_uint {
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
