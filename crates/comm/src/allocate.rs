//! The ways to get a buffer.

use std::ops::Deref;

use crate::{
    Backend, Buffer, CommError, Communicator, Element, OpenMesh, Stream, backend::Engine,
    error::BuildError, error::Result, error::require,
};

impl<B: Backend> OpenMesh<B> {
    /// A buffer of `len` zeros. On a GPU, this and dropping the buffer can wait for the device, so
    /// use it for memory that lasts, and [`allocate_on`](Self::allocate_on) within a step.
    ///
    /// # Errors
    /// There is not that much memory.
    pub fn allocate<T: Element>(&self, len: usize) -> Result<Buffer<B, T>> {
        Ok(Buffer::new(self.shared.engine.allocate(byte_count::<T>(len)?)?, len))
    }

    /// A buffer of `len` zeros from the device's memory pool (`cudaMallocAsync`). It is allocated,
    /// zeroed and freed in the order of `stream`, so neither this nor dropping it waits for the
    /// device. On threads and MPI it is [`allocate`](Self::allocate).
    ///
    /// The mesh's calls can use the buffer on any stream. For kernels of your own on another
    /// stream, make that stream [wait for](Stream::wait_for) `stream` before them, and `stream`
    /// wait for it before the drop.
    ///
    /// # Errors
    /// There is not that much memory, the device has no pool, or `stream` is the per-thread stream.
    pub fn allocate_on<T: Element>(&self, len: usize, stream: &Stream<B>) -> Result<Buffer<B, T>> {
        let queue = stream.queue_in(&self.shared)?;
        Ok(Buffer::new(self.shared.engine.allocate_on(byte_count::<T>(len)?, queue)?, len))
    }

    /// A buffer of `len` zeros from `ncclMemAlloc`, which gains the most from being
    /// [registered](Communicator::register). Its memory comes in pieces of 2 MiB or more. On NCCL
    /// 2.18, threads and MPI it is [`allocate`](Self::allocate).
    ///
    /// # Errors
    /// There is not that much memory.
    pub fn allocate_registrable<T: Element>(&self, len: usize) -> Result<Buffer<B, T>> {
        Ok(Buffer::new(self.shared.engine.allocate_registrable(byte_count::<T>(len)?)?, len))
    }

    /// A buffer over memory that another library allocated: device memory on NCCL, and host memory
    /// on threads and MPI. `owner`, such as the tensor, is dropped once the buffer is gone and no
    /// queued work uses it. On NCCL that happens in a later call on the mesh, on that call's thread,
    /// so an owner whose drop waits for the device makes that call wait.
    ///
    /// # Safety
    /// `pointer` must address `len` elements of such memory for as long as `owner` lives. On NCCL
    /// they must be on this mesh's device, no Rust reference may cover them, and streams must order
    /// the other library's work on them. On the host they must be initialised, and nothing else may
    /// use them while a call on the buffer runs, or until its queued work has ended without an error.
    ///
    /// # Errors
    /// A pointer that is null or not aligned for `T`, or a length that overflows.
    #[allow(unsafe_code, reason = "it hands over a buffer")]
    pub unsafe fn borrow_buffer<T: Element>(
        &self,
        pointer: *mut T,
        len: usize,
        owner: impl Send + Sync + 'static,
    ) -> Result<Buffer<B, T>> {
        let bytes = byte_count::<T>(len)?;
        let fits = pointer.addr().checked_add(bytes).is_some();
        require(fits && pointer.is_aligned() && (len == 0 || !pointer.is_null()), || {
            let memory = if B::NAME == "nccl" { "device" } else { "host" };
            (
                format!("{pointer:p} cannot address {len} × {}", T::DTYPE),
                format!("pass an aligned {memory} pointer"),
            )
        })?;
        // SAFETY: this function's own contract.
        let memory = unsafe { self.shared.engine.borrow(pointer.cast(), bytes, Box::new(owner)) };
        Ok(Buffer::new(memory, len))
    }
}

impl<B: Backend, M: Deref<Target = OpenMesh<B>>> Communicator<'_, B, M> {
    /// Registers `buffer` with this communicator (`ncclCommRegister`), so that NVLS and the network
    /// can use it without a copy. In any one collective, either every member passes registered
    /// buffers, at the same offsets, or none does.
    ///
    /// It returns whether the buffer is registered. That is `false`, and harmless, on NCCL 2.18,
    /// threads and MPI, on an axis of size 1, and where NCCL sees no use in it. Once dropped, a
    /// registered buffer is freed by the next `register`, when memory runs short, or on closing.
    ///
    /// # Errors
    /// NCCL refuses the memory, it is from [`allocate_on`](OpenMesh::allocate_on), or the mesh has
    /// failed.
    pub fn register<T: Element>(&self, buffer: &Buffer<B, T>) -> Result<bool> {
        let mesh = self.mesh();
        mesh.health()?;
        let whole = mesh.region(buffer.into())?;
        match self.route().communicator {
            Some(communicator) if !buffer.is_empty() => {
                let registered = mesh.shared.engine.register(communicator, whole);
                registered.map_err(|error| error.during("register", &self.route().name))
            }
            _ => Ok(false),
        }
    }
}

fn byte_count<T: Element>(len: usize) -> Result<usize> {
    let bytes = len.checked_mul(size_of::<T>()).filter(|&bytes| isize::try_from(bytes).is_ok());
    bytes.ok_or_else(|| {
        CommError::invalid(format!("{len} × {} is more than any memory holds", T::DTYPE))
            .with_fix("check the length")
    })
}
