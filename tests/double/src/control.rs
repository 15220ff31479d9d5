//! What tests call to inject faults and to see what happened.

use std::{
    ffi::{CStr, c_char},
    sync::atomic::{AtomicBool, Ordering},
};

use crate::world::world;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fault {
    /// Above 1 KiB, all-gather moves the last block to second place, as in NCCL issue 1906.
    GatherOrder,
    /// The mirror of that in reduce-scatter.
    ScatterOrder,
    /// A split sorts by falling key.
    SplitOrder,
    /// The next kernel gives its communicator an asynchronous error.
    AsyncError,
    /// The device's kernels never start.
    DeadKernels,
    /// A collective call does not return until its communicator is aborted.
    StuckCall,
    /// The device never shows up for a split.
    AbsentFromSplit,
    /// Finalize never ends.
    StuckFinalize,
    /// An abort takes four seconds.
    SlowAbort,
    /// Launches need no order between them, as where the user has asked for overlap.
    Unordered,
    /// The device has memory for only one allocation of a MiB or more.
    LittleMemory,
}

#[unsafe(no_mangle)]
extern "C" fn double_set_version(device: i32, version: i32) {
    world().device(device).version = Some(version);
}

pub static FORBIDDEN: AtomicBool = AtomicBool::new(false);

#[unsafe(no_mangle)]
extern "C" fn double_exit_on_any_call() {
    FORBIDDEN.store(true, Ordering::Relaxed);
}

/// An unknown name clears the fault.
#[unsafe(no_mangle)]
extern "C" fn double_inject(device: i32, name: *const c_char) {
    // SAFETY: tests pass a C string.
    world().device(device).fault = match unsafe { CStr::from_ptr(name) }.to_bytes() {
        b"gather-order" => Some(Fault::GatherOrder),
        b"scatter-order" => Some(Fault::ScatterOrder),
        b"split-order" => Some(Fault::SplitOrder),
        b"async-error" => Some(Fault::AsyncError),
        b"dead-kernels" => Some(Fault::DeadKernels),
        b"stuck-call" => Some(Fault::StuckCall),
        b"absent-from-split" => Some(Fault::AbsentFromSplit),
        b"stuck-finalize" => Some(Fault::StuckFinalize),
        b"slow-abort" => Some(Fault::SlowAbort),
        b"unordered" => Some(Fault::Unordered),
        b"little-memory" => Some(Fault::LittleMemory),
        _ => None,
    };
}

/// Calls `line` with each breach (kind 0), log line (1) or resource that is still held (2).
#[unsafe(no_mangle)]
extern "C" fn double_report(
    device: i32,
    kind: i32,
    line: extern "C" fn(usize, *const u8, usize),
    context: usize,
) {
    let mut world = world();
    // What is freed in stream order goes only while someone polls.
    world.run_kernels();
    let lines = match kind {
        0 => world.device(device).breaches.clone(),
        1 => world.device(device).log.clone(),
        _ => {
            let comms =
                world.comms.values().filter(|comm| comm.device == device).map(|_| "communicator");
            let memory = world
                .allocations
                .values()
                .filter(|memory| memory.device == device)
                .map(|_| "memory");
            let streams = world
                .streams
                .values()
                .filter(|stream| stream.device == device)
                .filter(|stream| !stream.destroyed && !stream.is_per_thread)
                .map(|_| "stream");
            comms.chain(memory).chain(streams).map(str::to_owned).collect()
        }
    };
    lines.iter().for_each(|text| line(context, text.as_ptr(), text.len()));
}
