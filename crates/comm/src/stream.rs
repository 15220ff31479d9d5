//! Streams, and handles to the work queued on them.

use std::{fmt, sync::Arc};

use crate::{
    Backend, CommError,
    backend::{Engine, Ordered, Queue},
    call::Tag,
    error::BuildError,
    error::Result,
    open_mesh::Shared,
};

/// A sequence of work that runs in order, from [`OpenMesh::stream`](crate::OpenMesh::stream).
/// It belongs to the mesh that made it.
pub struct Stream<B: Backend> {
    pub(crate) queue: Queue<B>,
    mesh: u64,
}

impl<B: Backend> Stream<B> {
    pub(crate) fn new(queue: Queue<B>, mesh: &Shared<B>) -> Self {
        Self { queue, mesh: mesh.id }
    }

    /// Makes everything that is put on this stream from now on wait for all that `other` has now,
    /// your own kernels included. It does not block.
    ///
    /// # Errors
    /// The streams belong to different meshes, one is capturing a graph, or the device has failed.
    pub fn wait_for(&self, other: &Self) -> Result<()> {
        self.queue.wait_for(other.queue_of_mesh(self.mesh)?)
    }

    #[inline]
    pub(crate) fn queue_in(&self, mesh: &Shared<B>) -> Result<&Queue<B>> {
        self.queue_of_mesh(mesh.id)
    }

    #[inline]
    fn queue_of_mesh(&self, id: u64) -> Result<&Queue<B>> {
        if self.mesh != id {
            return Err(CommError::invalid("the stream belongs to another mesh or rank")
                .with_fix("get one from this mesh"));
        }
        Ok(&self.queue)
    }
}

/// A queued collective. Dropping the handle neither waits nor cancels.
pub struct Work<B: Backend> {
    pub(crate) mesh: Arc<Shared<B>>,
    pub(crate) number: u64,
    pub(crate) tag: Tag,
}

impl<B: Backend> Work<B> {
    /// Blocks until the work has ended.
    ///
    /// # Errors
    /// The mesh has failed, before or during this work. Its output is then garbage.
    pub fn wait(&self) -> Result<()> {
        self.checked(self.mesh.engine.wait(self.number))
    }

    /// Whether the work has ended, without blocking.
    ///
    /// # Errors
    /// As [`wait`](Self::wait).
    pub fn is_done(&self) -> Result<bool> {
        self.checked(self.mesh.engine.is_done(self.number))
    }

    /// Makes everything that is put on `stream` from now on wait for this work. It waits only for
    /// a call that another thread is making on the mesh.
    ///
    /// # Errors
    /// The mesh has failed, or the stream is another mesh's.
    pub fn before(&self, stream: &Stream<B>) -> Result<()> {
        self.checked(self.mesh.engine.order(self.number, stream.queue_in(&self.mesh)?))
    }

    /// An abort ends kernels early, so work that has ended counts only if the mesh is healthy.
    fn checked<T>(&self, outcome: Result<T>) -> Result<T> {
        let context = &self.mesh.context;
        context.health.check().and(outcome).map_err(|error| context.name(self.tag, error))
    }
}

impl<B: Backend> fmt::Debug for Stream<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Stream({})", B::NAME)
    }
}

impl<B: Backend> fmt::Debug for Work<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(
            f,
            "Work({} on {})",
            self.tag.kind.name(),
            self.mesh.context.routes[self.tag.route].name
        )
    }
}
