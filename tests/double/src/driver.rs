//! The CUDA driver's calls for a device's UUID, and those that cudarc makes. A context is its
//! device plus one.

use crate::{
    cuda::*,
    memory::{cudaFree, cudaMalloc},
    world::{CURRENT, OK, put},
};

macro_rules! driver_calls {
    ($($name:ident($($parameters:tt)*) => $body:expr;)*) => {$(
        #[unsafe(no_mangle)]
        extern "C" fn $name($($parameters)*) -> i32 {
            $body
        }
    )*};
}

driver_calls! {
    cuInit(_: u32) => OK;
    cuDeviceGet(out: *mut i32, ordinal: i32) => put(out, ordinal);
    cuDeviceGetUuid(out: *mut [u8; 16], device: i32) =>
        put(out, i128::from(device).to_be_bytes());
    cuDeviceGetAttribute(out: *mut i32, _: i32, _: i32) => put(out, 0);
    cuDevicePrimaryCtxRetain(out: *mut isize, device: i32) => put(out, device as isize + 1);
    cuDevicePrimaryCtxRelease_v2(_: i32) => OK;
    cuCtxGetCurrent(out: *mut isize) => put(out, CURRENT.get() as isize + 1);
    cuCtxSetCurrent(context: isize) => cudaSetDevice(context as i32 - 1);
    cuCtxSynchronize() => OK;
    cuMemAlloc_v2(out: *mut usize, bytes: usize) => cudaMalloc(out, bytes);
    cuMemFree_v2(address: usize) => cudaFree(address);
    cuMemcpyHtoDAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) =>
        copy_with_host(to, from, bytes, stream);
    cuMemcpyDtoHAsync_v2(to: usize, from: usize, bytes: usize, stream: usize) =>
        copy_with_host(to, from, bytes, stream);
    cuStreamCreate(out: *mut usize, flags: u32) => cudaStreamCreateWithFlags(out, flags);
    cuStreamDestroy_v2(stream: usize) => cudaStreamDestroy(stream);
    cuStreamSynchronize(stream: usize) => cudaStreamSynchronize(stream);
    cuStreamWaitEvent(stream: usize, event: usize, flags: u32) =>
        cudaStreamWaitEvent(stream, event, flags);
    cuEventCreate(out: *mut usize, flags: u32) => cudaEventCreateWithFlags(out, flags);
    cuEventRecord(event: usize, stream: usize) => cudaEventRecord(event, stream);
    cuEventDestroy_v2(event: usize) => cudaEventDestroy(event);
}

/// With pageable host memory, even the asynchronous copies are done with it when they return.
fn copy_with_host(to: usize, from: usize, bytes: usize, stream: usize) -> i32 {
    cudaMemcpyAsync(to, from, bytes, 0, stream).max(cudaStreamSynchronize(stream))
}
