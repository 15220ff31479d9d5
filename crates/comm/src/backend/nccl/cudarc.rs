//! cudarc's slices and streams, without `unsafe` for the caller.

use std::{mem, ptr, sync::Arc};

use cudarc::driver::{CudaContext, CudaSlice, CudaStream, DevicePtrMut};

use super::{Nccl, memory::Origin};
use crate::{
    Buffer, CommError, Element, OpenMesh, Stream, error::BuildError, error::Result, error::require,
};

impl OpenMesh<Nccl> {
    /// A stream over cudarc's, so that collectives and cudarc's kernels on it run in order.
    ///
    /// # Errors
    /// It is not of this device's primary context.
    pub fn cudarc_stream(&self, stream: &Arc<CudaStream>) -> Result<Stream<Nccl>> {
        self.check_context(stream.context())?;
        // SAFETY: it is a stream of this device, and the clone keeps it alive.
        Ok(unsafe { self.borrow_stream(stream.cu_stream().cast(), Arc::clone(stream)) })
    }

    /// Takes over `slice` without copying, and orders `stream` after cudarc's work on it. A borrow
    /// would not do: queued work must keep the memory alive whatever the caller drops or forgets.
    ///
    /// # Errors
    /// It is not of this device's primary context.
    pub fn adopt_cudarc<T: Element>(
        &self,
        mut slice: CudaSlice<T>,
        stream: &Stream<Nccl>,
    ) -> Result<Buffer<Nccl, T>> {
        let theirs = Arc::clone(slice.stream());
        let their_stream = self.cudarc_stream(&theirs)?;
        let len = slice.len();
        let (address, _) = slice.device_ptr_mut(&theirs);
        stream.wait_for(&their_stream)?;
        // SAFETY: the slice owns these elements on this device, and moves in as their owner.
        unsafe {
            self.borrow_buffer(ptr::with_exposed_provenance_mut(address as usize), len, slice)
        }
    }

    /// Waits for the work that uses `buffer`, and gives back the slice that it was
    /// [adopted](Self::adopt_cudarc) from.
    ///
    /// # Errors
    /// It was not adopted, another mesh still uses it, or this one has failed. It is then freed.
    pub fn release_cudarc<T: Element>(&self, buffer: Buffer<Nccl, T>) -> Result<CudaSlice<T>> {
        let engine = &self.shared.engine;
        engine.wait_until(|in_flight| {
            let idle_references = 1 + in_flight.registrations.references_to(&buffer.memory);
            Ok(Arc::strong_count(&buffer.memory) == idle_references
                || in_flight.oldest_running().is_none())
        })?;
        engine.deregister(|memory| Arc::ptr_eq(memory, &buffer.memory))?;

        let refusal = || {
            CommError::invalid(
                "the buffer did not come from `adopt_cudarc`, or another mesh still uses it",
            )
        };
        let mut memory = Arc::into_inner(buffer.memory).ok_or_else(refusal)?;
        let Origin::Borrowed(owner) = &mut memory.origin else { return Err(refusal()) };
        let slice = mem::replace(owner, Box::new(())).downcast().map_err(|_| refusal())?;
        Ok(*slice)
    }

    fn check_context(&self, context: &CudaContext) -> Result<()> {
        let (theirs, ours) = (context.ordinal(), self.shared.engine.device().ordinal);
        require(context.is_primary() && theirs == ours as usize, || {
            (
                format!(
                    "this rank uses the primary context of device {ours}, not a context of device {theirs}"
                ),
                format!("use `CudaContext::new({ours})`"),
            )
        })
    }
}
