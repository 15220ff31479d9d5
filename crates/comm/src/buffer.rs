//! Memory that collectives read and write.

use std::{
    fmt,
    marker::PhantomData,
    ops::{Bound, Range, RangeBounds},
    sync::Arc,
};

use crate::{
    Backend, CommError, Element, backend::Memory, call::Region, error::BuildError, error::Result,
};

/// Elements in the back end's memory, from [`OpenMesh::allocate`](crate::OpenMesh::allocate).
///
/// The host reaches them only by upload and download, so collectives take shared references, and
/// streams say who goes first. Queued work keeps the memory alive, so a buffer may be dropped at any
/// time. It outlives its mesh, and works with a later one on the same device.
pub struct Buffer<B: Backend, T: Element> {
    pub(crate) memory: Arc<Memory<B>>,
    len: usize,
    element: PhantomData<T>,
}

/// A range of a [`Buffer`]. `&Buffer` converts to the whole range.
pub struct Slice<'a, B: Backend, T: Element> {
    buffer: &'a Buffer<B, T>,
    start: usize,
    end: usize,
    /// The end of whatever it was cut from.
    limit: usize,
}

impl<B: Backend, T: Element> Buffer<B, T> {
    /// `memory` holds at least `len` elements.
    pub(crate) fn new(memory: Memory<B>, len: usize) -> Self {
        Self { memory: Arc::new(memory), len, element: PhantomData }
    }

    /// How many elements it holds.
    pub fn len(&self) -> usize {
        self.len
    }

    /// Whether it holds none.
    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// The elements in `range`. A range outside the buffer is refused by the call that gets it.
    pub fn slice(&self, range: impl RangeBounds<usize>) -> Slice<'_, B, T> {
        Slice::from(self).slice(range)
    }
}

impl<'a, B: Backend, T: Element> Slice<'a, B, T> {
    /// How many elements it covers.
    pub fn len(&self) -> usize {
        self.end.saturating_sub(self.start)
    }

    /// Whether it covers none.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Where it lies in its buffer.
    pub fn range(&self) -> Range<usize> {
        self.start..self.end
    }

    /// The elements in `range`, counted from this slice's start. A range outside this slice is
    /// refused by the call that gets it.
    #[must_use]
    pub fn slice(self, range: impl RangeBounds<usize>) -> Self {
        let start = match range.start_bound() {
            Bound::Included(&start) => start,
            Bound::Excluded(&start) => start.saturating_add(1),
            Bound::Unbounded => 0,
        };
        let end = match range.end_bound() {
            Bound::Included(&end) => end.saturating_add(1),
            Bound::Excluded(&end) => end,
            Bound::Unbounded => self.len(),
        };
        let [start, end] = [start, end].map(|position| self.start.saturating_add(position));
        Self { start, end, limit: self.limit.min(self.end), ..self }
    }

    /// The `index`th run of `len` elements.
    pub(crate) fn block(self, index: usize, len: usize) -> Self {
        let start = self.start + index * len;
        Self { start, end: start + len, ..self }
    }

    #[inline]
    pub(crate) fn region(self) -> Result<Region<'a, Memory<B>>> {
        let Self { buffer, start, end, limit } = self;
        if start > end || end > limit {
            return Err(CommError::invalid(format!(
                "the range {start}..{end} is not within a buffer of {} elements, or the slice that it was cut from",
                buffer.len
)).with_fix("check the range"));
        }
        Ok(Region {
            memory: &buffer.memory,
            start: start * size_of::<T>(),
            len: (end - start) * size_of::<T>(),
        })
    }
}

impl<'a, B: Backend, T: Element> From<&'a Buffer<B, T>> for Slice<'a, B, T> {
    fn from(buffer: &'a Buffer<B, T>) -> Self {
        Self { buffer, start: 0, end: buffer.len, limit: buffer.len }
    }
}

impl<B: Backend, T: Element> Clone for Slice<'_, B, T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<B: Backend, T: Element> Copy for Slice<'_, B, T> {}

impl<B: Backend, T: Element> fmt::Debug for Buffer<B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Buffer({} × {})", self.len, T::DTYPE)
    }
}

impl<B: Backend, T: Element> fmt::Debug for Slice<'_, B, T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}[{}..{}]", self.buffer, self.start, self.end)
    }
}
