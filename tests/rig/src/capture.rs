//! Graph capture, as far as other threads can spoil it. No graph is built.

use std::{
    cell::Cell,
    sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed},
};

use crate::{OK, put};

const RELAXED_MODE: i32 = 2;
const UNSUPPORTED: i32 = 900;
const INVALIDATED: i32 = 901;
const NO_STREAM: usize = usize::MAX;

static CAPTURING: AtomicUsize = AtomicUsize::new(NO_STREAM);
static IS_SPOILT: AtomicBool = AtomicBool::new(false);

thread_local!(static MODE: Cell<i32> = const { Cell::new(0) });

/// The error for a call that global mode forbids while any stream captures.
pub fn forbidden() -> Option<i32> {
    if CAPTURING.load(Relaxed) == NO_STREAM || MODE.get() == RELAXED_MODE {
        return None;
    }
    IS_SPOILT.store(true, Relaxed);
    Some(UNSUPPORTED)
}

#[unsafe(no_mangle)]
extern "C" fn cudaThreadExchangeStreamCaptureMode(mode: &mut i32) -> i32 {
    *mode = MODE.replace(*mode);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamBeginCapture(stream: usize, _global_mode: i32) -> i32 {
    CAPTURING.store(stream, Relaxed);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamEndCapture(_stream: usize, graph: *mut usize) -> i32 {
    CAPTURING.store(NO_STREAM, Relaxed);
    if IS_SPOILT.swap(false, Relaxed) { INVALIDATED } else { put(graph, 0) }
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamIsCapturing(stream: usize, status: *mut i32) -> i32 {
    put(status, i32::from(CAPTURING.load(Relaxed) == stream))
}
