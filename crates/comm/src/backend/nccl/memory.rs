//! Device memory, and the ways to get and free it.

use std::{ffi::c_void, ptr, sync::Arc};

use super::{
    device::{Device, refused},
    library::Library,
    queue::{CudaStream, Event},
};
use crate::{
    CommError,
    backend::{Addressed, Owner},
    call::Region,
    error::BuildError,
    error::Result,
};

pub struct DeviceMemory {
    pub(super) device: Arc<Device>,
    pub(super) pointer: *mut c_void,
    pub(super) origin: Origin,
}

pub(super) enum Origin {
    /// `cudaMalloc`. Freeing it waits for the whole device.
    Cuda,
    /// `ncclMemAlloc`, which may wait likewise.
    Nccl(Arc<Library>),
    /// `cudaMallocAsync`. It exists once `stream` has reached `ready`, and is freed in that
    /// stream's order.
    Pool {
        stream: Arc<CudaStream>,
        ready: Event,
    },
    Borrowed(#[allow(dead_code, reason = "without cudarc it is only dropped")] Owner),
}

// SAFETY: the pointer is a device address, which the host never follows.
unsafe impl Send for DeviceMemory {}
// SAFETY: as above.
unsafe impl Sync for DeviceMemory {}

impl DeviceMemory {
    /// From `ncclMemAlloc` if `library` is given and has it, and else from `cudaMalloc`. It is
    /// zeroed on `stream`, which must hold no collective.
    pub(super) fn zeroed(
        stream: &CudaStream,
        bytes: usize,
        library: Option<&Arc<Library>>,
    ) -> Result<Self> {
        let device = &stream.device;
        device.bind().map_err(refused)?;
        let mut pointer = ptr::null_mut();
        let origin = match library.and_then(|library| Some((library, library.registration()?))) {
            Some((library, calls)) => {
                // SAFETY: it writes one pointer.
                let code = unsafe { calls.ncclMemAlloc(&raw mut pointer, bytes.max(1)) };
                library.check("ncclMemAlloc", code).map(|_| Origin::Nccl(Arc::clone(library)))
            }
            None => {
                // SAFETY: it writes one pointer.
                let code = unsafe { (device.calls().cudaMalloc)(&raw mut pointer, bytes.max(1)) };
                device.check("cudaMalloc", code).map(|()| Origin::Cuda)
            }
        };
        let origin = origin.map_err(|error| no_memory(device, bytes, error))?;
        let memory = Self { device: Arc::clone(device), pointer, origin };
        // SAFETY: the bytes were just allocated, and freeing them waits for the stream.
        unsafe { memory.zero(bytes, stream) }?;
        stream.block().map(|()| memory)
    }

    /// From the device's pool, and zeroed, both in the order of `stream`.
    pub(super) fn pooled(stream: &Arc<CudaStream>, bytes: usize) -> Result<Self> {
        let device = &stream.device;
        let allocate = device.calls().cudaMallocAsync.ok_or_else(|| {
            CommError::unavailable("this CUDA runtime has no memory pools")
                .with_fix("use `allocate`")
        })?;
        let origin = Origin::Pool { stream: Arc::clone(stream), ready: Event::create(device)? };
        let mut pointer = ptr::null_mut();
        // SAFETY: it writes one pointer, and the stream is live.
        let code = unsafe { allocate(&raw mut pointer, bytes.max(1), stream.raw) };
        device.check("cudaMallocAsync", code).map_err(|error| no_memory(device, bytes, error))?;
        let memory = Self { device: Arc::clone(device), pointer, origin };
        // SAFETY: the bytes are allocated before this in the stream's order, and freed after it.
        unsafe { memory.zero(bytes, stream) }?;
        if let Origin::Pool { ready, .. } = &memory.origin {
            stream.record(ready)?;
        }
        Ok(memory)
    }

    /// # Safety
    /// The first `bytes` are valid until `stream` has run this.
    unsafe fn zero(&self, bytes: usize, stream: &CudaStream) -> Result<()> {
        // SAFETY: the caller vouches for the bytes, and the stream is live.
        let code =
            unsafe { (self.device.calls().cudaMemsetAsync)(self.pointer, 0, bytes, stream.raw) };
        self.device.check("cudaMemsetAsync", code)
    }

    /// Whether it is freed in the order of `user`, so that work there need not keep it alive.
    #[inline]
    pub(super) fn is_freed_after(&self, user: &CudaStream) -> bool {
        matches!(&self.origin, Origin::Pool { stream, .. } if stream.id == user.id)
    }

    /// Makes `user` wait until the memory exists, if it is still to be allocated on another stream.
    #[inline]
    pub(super) fn prepare_for(&self, user: &CudaStream) -> Result<()> {
        match &self.origin {
            Origin::Pool { stream, ready } if stream.id != user.id => user.follow(ready),
            _ => Ok(()),
        }
    }
}

fn no_memory(device: &Device, bytes: usize, error: CommError) -> CommError {
    refused(error)
        .with_context(format!("cannot allocate {bytes} bytes on device {}", device.ordinal))
        .with_fix("free other buffers first, or shard the model further")
        .with_size("bytes", bytes as u64)
}

impl Addressed for DeviceMemory {
    fn address(&self) -> usize {
        self.pointer.addr()
    }
}

impl Region<'_, DeviceMemory> {
    #[inline]
    pub(super) fn pointer(self) -> *mut c_void {
        self.memory.pointer.wrapping_byte_add(self.start)
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        if matches!(self.origin, Origin::Borrowed(_)) || !self.device.can_free() {
            return;
        }
        let cuda = self.device.calls();
        // SAFETY: each call frees what its counterpart allocated, and queued work holds the memory
        // until that work has ended.
        unsafe {
            match &self.origin {
                Origin::Cuda => _ = (cuda.cudaFree)(self.pointer),
                Origin::Nccl(library) => {
                    _ = library.registration().map(|calls| calls.ncclMemFree(self.pointer));
                }
                Origin::Pool { stream, .. } => _ = (cuda.cudaFreeAsync)(self.pointer, stream.raw),
                Origin::Borrowed(_) => {}
            }
        }
    }
}
