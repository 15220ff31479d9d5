//! Reading and writing host buffers where they are.

use std::cell::RefCell;

use super::{
    engine::HostEngine,
    memory::{HostMemory, Span},
};
use crate::{
    Backend, Element, OpenMesh, Slice, Stream, backend::BackendImpl, error::Result, error::require,
};

/// A back end whose buffers are host memory: [`Threads`](crate::Threads) or `Mpi`. It is sealed.
pub trait HostBackend: Backend + BackendImpl<Engine = HostEngine> {}

impl<B: HostBackend> OpenMesh<B> {
    /// Waits for `stream` and for queued work on the buffer, then lends the elements of `from` to
    /// `read`. It is [`download`](Self::download) without the copy.
    ///
    /// Inside `read` you can use other buffers, but not this one.
    ///
    /// ```
    /// # use meshplan_comm::*;
    /// # let plan = mesh::Request::default().resolve(&mesh::Cluster::from_hosts(["a", "a"])?)?;
    /// let totals = Threads::run(&plan, &OpenOptions::new(), |mesh| {
    ///     let (stream, data) = (mesh.stream()?, mesh.allocate::<f32>(3)?);
    ///     mesh.write_in_place(&data, &stream, |values| values.fill(1.5))?;
    ///     mesh.communicator("world")?.all_reduce(&data, &data, ReduceOp::Sum, &stream)?;
    ///     mesh.read_in_place(&data, &stream, |values| values.iter().sum::<f32>())
    /// })?;
    /// assert_eq!(totals, [9.0, 9.0]);
    /// # Ok::<(), CommError>(())
    /// ```
    ///
    /// # Errors
    /// The range is outside its buffer, this thread already has the buffer, or the mesh has failed.
    pub fn read_in_place<'a, T: Element, R>(
        &self,
        from: impl Into<Slice<'a, B, T>>,
        stream: &Stream<B>,
        read: impl FnOnce(&[T]) -> R,
    ) -> Result<R> {
        let (span, _loan) = self.lend(from.into(), stream)?;
        Ok(span.read(0..span.len, |bytes| read(bytemuck::cast_slice(bytes))))
    }

    /// As [`read_in_place`](Self::read_in_place), but `write` may change the elements. It is
    /// [`upload`](Self::upload) without the copy.
    ///
    /// # Errors
    /// As `read_in_place`.
    pub fn write_in_place<'a, T: Element, R>(
        &self,
        to: impl Into<Slice<'a, B, T>>,
        stream: &Stream<B>,
        write: impl FnOnce(&mut [T]) -> R,
    ) -> Result<R> {
        let (span, _loan) = self.lend(to.into(), stream)?;
        Ok(span.write(0..span.len, |bytes| write(bytemuck::cast_slice_mut(bytes))))
    }

    fn lend<T: Element>(&self, slice: Slice<'_, B, T>, stream: &Stream<B>) -> Result<(Span, Loan)> {
        let region = self.region(slice)?;
        self.synchronize(stream)?;
        // The closure holds the buffer's lock, and could otherwise wait for work that needs it.
        self.shared.engine.wait_for_users_of(region.memory)?;
        LENT.with_borrow_mut(|lent| lent.push(&raw const **region.memory));
        Ok((Span::from(region), Loan))
    }
}

thread_local! {
    /// The buffers whose locks this thread holds for a closure, the innermost last.
    static LENT: RefCell<Vec<*const HostMemory>> = const { RefCell::new(Vec::new()) };
}

/// Takes the innermost buffer off the list when it is dropped.
struct Loan;

impl Drop for Loan {
    fn drop(&mut self) {
        LENT.with_borrow_mut(Vec::pop);
    }
}

/// Refuses a call that would wait for a lock that its own thread holds.
pub(super) fn check_not_lent(memory: &HostMemory) -> Result<()> {
    let is_lent = LENT.try_with(|lent| lent.borrow().contains(&(&raw const *memory)));
    require(is_lent != Ok(true), || {
        (
            "the buffer is in use by the closure that this call is in",
            "make the call after it, or use another buffer",
        )
    })
}
