//! The part of the CPU rig that moves data: CUDA's streams, events and memory, and a relay in front
//! of the real libnccl that tells each kernel what it stands for. `README.md` has the whole picture.
#![cfg(target_os = "linux")]
#![allow(unsafe_code, reason = "it is all FFI edge")]
#![allow(non_snake_case, reason = "the names are NCCL's and CUDA's")]

mod capture;
mod communicators;
mod cuda;
mod launch;
mod memory;
mod real;
mod streams;
mod transfer;

const OK: i32 = 0;

/// Stores a result through a pointer that a caller of the C interface gave for it.
fn put<T>(out: *mut T, value: T) -> i32 {
    // SAFETY: the C interface obliges its callers to pass a valid place.
    unsafe { out.write(value) };
    OK
}
