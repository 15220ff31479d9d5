//! Graph capture in global mode, as far as other calls can spoil it. No graph is built.

use std::cell::Cell;

use crate::world::{CURRENT, OK, World, call, put, require};

const RELAXED_MODE: i32 = 2;

thread_local!(static MODE: Cell<i32> = const { Cell::new(0) });

impl World {
    /// For a call that global mode forbids on every thread while a stream captures.
    pub fn check_capture_allows(&mut self) -> Result<(), String> {
        let is_capturing = self.device(CURRENT.get()).capturing.is_some();
        require(!is_capturing || MODE.get() == RELAXED_MODE, "it spoils a graph capture")
    }
}

#[unsafe(no_mangle)]
extern "C" fn cudaThreadExchangeStreamCaptureMode(mode: &mut i32) -> i32 {
    *mode = MODE.replace(*mode);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamBeginCapture(stream: usize, _global_mode: i32) -> i32 {
    call("cudaStreamBeginCapture", |world| {
        world.stream(stream)?;
        world.device(CURRENT.get()).capturing = Some(stream);
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamEndCapture(stream: usize, graph: *mut usize) -> i32 {
    call("cudaStreamEndCapture", |world| {
        let captured = world.device(CURRENT.get()).capturing.take();
        require(captured == Some(stream), "the stream is not capturing")?;
        Ok(put(graph, 0))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamIsCapturing(stream: usize, status: *mut i32) -> i32 {
    call("cudaStreamIsCapturing", |world| {
        Ok(put(status, i32::from(world.device(CURRENT.get()).capturing == Some(stream))))
    })
}
