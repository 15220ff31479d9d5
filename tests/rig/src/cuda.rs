//! CUDA's calls on streams and events.

use std::ptr;

use nccl_model::{read, write};

use crate::{
    OK, capture,
    memory::allocation_at,
    put,
    streams::{self, Item},
};

const NOT_READY: i32 = 600;

/// Streams, events and memory pools are all just distinct numbers.
#[unsafe(no_mangle)]
extern "C" fn cudaStreamCreate(out: *mut usize) -> i32 {
    put(out, streams::new_handle())
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamQuery(stream: usize) -> i32 {
    if streams::is_idle(stream) { OK } else { NOT_READY }
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamSynchronize(stream: usize) -> i32 {
    streams::wait_for_stream(stream);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaDeviceSynchronize() -> i32 {
    streams::wait_for_device();
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaStreamWaitEvent(stream: usize, event: usize) -> i32 {
    if let Some(position) = streams::unreached(event) {
        streams::enqueue(stream, Item::Wait(position));
    }
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventRecord(event: usize, stream: usize) -> i32 {
    streams::record(event, stream);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventQuery(event: usize) -> i32 {
    capture::forbidden().unwrap_or_else(|| streams::unreached(event).map_or(OK, |_| NOT_READY))
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventSynchronize(event: usize) -> i32 {
    if let Some(position) = streams::unreached(event) {
        streams::wait_for(position);
    }
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaEventDestroy(event: usize) -> i32 {
    streams::forget_event(event);
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaLaunchHostFunc(stream: usize, call: extern "C" fn(usize), data: usize) -> i32 {
    streams::run_on(stream, move || call(data));
    OK
}

/// As in CUDA, it is done with pageable host memory when it returns.
#[unsafe(no_mangle)]
extern "C" fn cudaMemcpyAsync(to: usize, from: usize, bytes: usize, _: i32, stream: usize) -> i32 {
    // SAFETY: the caller keeps device memory valid until the stream has run the copy.
    let source = move || unsafe { read(&(from..from + bytes)) };
    let staged = allocation_at(from).is_none().then(source);
    // SAFETY: as above, and pageable memory is waited for below.
    streams::run_on(stream, move || unsafe { write(to, &staged.unwrap_or_else(source)) });
    if allocation_at(to).is_none() {
        streams::wait_for_stream(stream);
    }
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaMemsetAsync(to: usize, value: i32, bytes: usize, stream: usize) -> i32 {
    // SAFETY: the caller keeps the memory valid until the stream has run the fill.
    streams::run_on(stream, move || unsafe {
        ptr::with_exposed_provenance_mut::<u8>(to).write_bytes(value as u8, bytes);
    });
    OK
}
