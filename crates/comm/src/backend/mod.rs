//! The back ends, and what each has to do. Arguments are checked before they get here.

pub(crate) mod host;
#[cfg(feature = "mpi")]
pub(crate) mod mpi;
#[cfg(all(feature = "nccl", unix))]
pub(crate) mod nccl;
pub(crate) mod threads;

use std::{any::Any, sync::Arc, time::Duration};

use mesh::Finding;
use rendezvous::agree::Fields;
use topo::NcclVersion;

use crate::{
    call::Tag,
    call::{Call, Region},
    context::Context,
    error::Result,
};

/// What moves the data: [`Threads`](crate::Threads), `Nccl` or `Mpi`. It fixes the types behind a
/// [`Buffer`](crate::Buffer) and a [`Stream`](crate::Stream), so code that is generic over it runs
/// on any. It is sealed.
pub trait Backend: BackendImpl {}

pub(crate) type Memory<B> = <<B as BackendImpl>::Engine as Engine>::Memory;
pub(crate) type Queue<B> = <<B as BackendImpl>::Engine as Engine>::Queue;

/// What keeps borrowed memory or a borrowed stream alive.
pub(crate) type Owner = Box<dyn Any + Send + Sync>;

/// A back end before the mesh opens. It cannot be named outside this crate, which seals [`Backend`].
pub trait BackendImpl: Sized + 'static {
    type Engine: Engine;
    type Prepared: Send;
    const NAME: &'static str;
    const PROOF_BYTES: usize;

    /// The CUDA ordinal that the user chose in place of the launcher's.
    fn chosen_device(&self) -> Option<u32> {
        None
    }
    /// Does what needs no other rank, such as loading libraries.
    fn prepare(self) -> Result<(Self::Prepared, Identity)>;
    /// The same libraries and device, for the mesh that follows a regrouping.
    fn prepare_again(prepared: &Self::Prepared) -> Self::Prepared;
    /// How many ranks make a unique id. They are spread evenly over the world, from rank 0.
    fn roots(_: &Self::Prepared, _: &mesh::Plan) -> u32 {
        1
    }
    /// One root's id, which all ranks are passed once they agree.
    fn unique_id(_: &Self::Prepared, _: &mesh::Plan) -> Result<Vec<u8>> {
        Ok(Vec::new())
    }
    /// Opens the plan's communicators, and checks their ranks and sizes.
    fn open(
        prepared: Self::Prepared,
        unique_ids: &[u8],
        context: Arc<Context>,
    ) -> Result<Self::Engine>;
}

/// What a rank's back end adds to the agreement.
#[derive(Default)]
pub struct Identity {
    /// What must be the same on every rank.
    pub(crate) fields: Fields,
    /// What must differ on every rank.
    pub(crate) device: Option<String>,
}

/// One rank's open communicators. Work is numbered from 1 in the order of submission.
pub trait Engine: Send + Sync + 'static {
    type Memory: Addressed + Send + Sync + 'static;
    type Queue: Ordered + Send + Sync + 'static;

    /// Zeroed.
    fn allocate(&self, bytes: usize) -> Result<Self::Memory>;
    /// Zeroed, and freed in the order of `queue`.
    fn allocate_on(&self, bytes: usize, _queue: &Self::Queue) -> Result<Self::Memory> {
        self.allocate(bytes)
    }
    /// Zeroed, and fit for [`register`](Self::register).
    fn allocate_registrable(&self, bytes: usize) -> Result<Self::Memory> {
        self.allocate(bytes)
    }
    /// Whether the buffer is now registered with the communicator at this position in the plan.
    fn register(&self, _communicator: usize, _whole: Region<'_, Self::Memory>) -> Result<bool> {
        Ok(false)
    }
    /// # Safety
    /// As [`OpenMesh::borrow_buffer`](crate::OpenMesh::borrow_buffer).
    #[allow(unsafe_code, reason = "it hands over a buffer")]
    unsafe fn borrow(&self, pointer: *mut u8, bytes: usize, owner: Owner) -> Self::Memory;
    /// Refuses memory of another device, or that this thread has in a closure.
    fn check_reachable(&self, memory: &Self::Memory) -> Result<()>;
    fn queue(&self, priority: i32) -> Result<Self::Queue>;

    /// Queues `calls` as one group, and keeps their memory alive until they end.
    fn submit(&self, calls: &[Call<'_, Self::Memory>], queue: &Self::Queue) -> Result<u64>;
    fn is_done(&self, work: u64) -> Result<bool>;
    fn wait(&self, work: u64) -> Result<()>;
    /// Makes what is put on `queue` from now on wait for `work`.
    fn order(&self, work: u64, queue: &Self::Queue) -> Result<()>;
    fn synchronize(&self, queue: &Self::Queue) -> Result<()>;
    /// The earliest work that is running, or that a failure cut short.
    fn oldest_unfinished(&self) -> Option<Tag>;

    /// Copies at once. The caller has synchronized `queue`.
    fn write(&self, bytes: &[u8], to: Region<'_, Self::Memory>, queue: &Self::Queue) -> Result<()>;
    fn read(
        &self,
        from: Region<'_, Self::Memory>,
        bytes: &mut [u8],
        queue: &Self::Queue,
    ) -> Result<()>;

    fn nccl_version(&self) -> Option<NcclVersion> {
        None
    }
    fn findings(&self) -> Vec<Finding> {
        Vec::new()
    }

    /// Waits for all work, then frees the communicators in reverse order.
    fn close(&self) -> Result<()>;
    /// Closes an idle mesh if that is quick, so that data already sent still arrives. It fails no
    /// other rank, and [`abort`](Self::abort) must follow.
    fn try_to_close(&self) {}
    /// Frees what is left, within a bound. The mesh has already been failed, or closed.
    fn abort(&self);
    /// After an abort: whether, within `bound`, no work is left that could touch a buffer.
    fn wait_until_stopped(&self, bound: Duration) -> bool;
}

pub trait Addressed {
    /// Where the memory starts, so that overlaps can be found.
    fn address(&self) -> usize;
}

pub trait Ordered {
    /// Makes what is put on this queue from now on wait for all that `other` has now.
    fn wait_for(&self, other: &Self) -> Result<()>;
}
