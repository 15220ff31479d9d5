//! Buffers in host memory. Ranks that are threads hand them to each other by `Arc`, and lock them
//! for one short step at a time, never while waiting for a peer.

use std::{cmp::Ordering, ops::Range, sync::Arc};

use super::{
    storage::Storage,
    sync::{RwLock, held},
};
use crate::{
    CommError,
    backend::{Addressed, Owner},
    call::Region,
    error::BuildError,
    error::Result,
};

/// The bytes handled under one lock: few enough to stay in cache, and to let other ranks in.
pub(crate) const STEP: usize = 64 << 10;

pub struct HostMemory {
    storage: RwLock<Storage>,
    address: usize,
}

impl HostMemory {
    pub(crate) fn zeroed(bytes: usize) -> Result<Self> {
        Storage::zeroed(bytes).map(Self::new).ok_or_else(|| {
            CommError::unavailable(format!("cannot allocate {bytes} bytes of host memory"))
                .with_fix("use smaller buffers, or fewer ranks on this host")
        })
    }

    /// # Safety
    /// As [`Storage::borrowed`].
    #[allow(unsafe_code, reason = "it hands over a buffer")]
    pub(crate) unsafe fn borrowed(pointer: *mut u8, bytes: usize, owner: Owner) -> Self {
        // SAFETY: this function's own contract.
        Self::new(unsafe { Storage::borrowed(pointer, bytes, owner) })
    }

    fn new(storage: Storage) -> Self {
        Self { address: storage.bytes(0..0).as_ptr().addr(), storage: RwLock::new(storage) }
    }
}

impl Addressed for HostMemory {
    fn address(&self) -> usize {
        self.address
    }
}

/// A [`Region`] that keeps its memory alive.
#[derive(Clone)]
pub(crate) struct Span {
    memory: Arc<HostMemory>,
    start: usize,
    pub len: usize,
}

impl From<Region<'_, HostMemory>> for Span {
    fn from(region: Region<'_, HostMemory>) -> Self {
        Self { memory: Arc::clone(region.memory), start: region.start, len: region.len }
    }
}

impl Span {
    pub fn part(&self, bytes: Range<usize>) -> Self {
        Self { memory: Arc::clone(&self.memory), start: self.start + bytes.start, len: bytes.len() }
    }

    fn within_memory(&self, bytes: Range<usize>) -> Range<usize> {
        self.start + bytes.start..self.start + bytes.end
    }

    pub fn read<R>(&self, bytes: Range<usize>, read: impl FnOnce(&[u8]) -> R) -> R {
        read(held(self.memory.storage.read()).bytes(self.within_memory(bytes)))
    }

    /// Reads the same `bytes` of two spans at once.
    pub fn read_with(&self, other: &Self, bytes: Range<usize>, read: impl FnOnce(&[u8], &[u8])) {
        // In the order of `copy_from`. Members never share memory, unless a program lends its own.
        match Arc::as_ptr(&self.memory).cmp(&Arc::as_ptr(&other.memory)) {
            Ordering::Less => {
                self.read(bytes.clone(), |own| other.read(bytes, |theirs| read(own, theirs)))
            }
            Ordering::Greater => {
                other.read(bytes.clone(), |theirs| self.read(bytes, |own| read(own, theirs)))
            }
            Ordering::Equal => {
                let storage = held(self.memory.storage.read());
                let own = storage.bytes(self.within_memory(bytes.clone()));
                read(own, storage.bytes(other.within_memory(bytes)));
            }
        }
    }

    pub fn write<R>(&self, bytes: Range<usize>, write: impl FnOnce(&mut [u8]) -> R) -> R {
        write(held(self.memory.storage.write()).bytes_mut(self.within_memory(bytes)))
    }

    /// `source` has this span's length.
    pub fn copy_from(&self, source: &Self) {
        // Addresses are compared, since two borrowed buffers can cover the same bytes.
        if self.memory.address + self.start == source.memory.address + source.start {
            return;
        }
        if Arc::ptr_eq(&self.memory, &source.memory) {
            let end = self.start.max(source.start) + self.len;
            let mut storage = held(self.memory.storage.write());
            return storage
                .bytes_mut(0..end)
                .copy_within(source.within_memory(0..self.len), self.start);
        }
        // Two locks are always taken in one order, so that opposite copies cannot deadlock.
        let source_first = Arc::as_ptr(&source.memory) < Arc::as_ptr(&self.memory);
        for step in steps(0..self.len) {
            if source_first {
                source.read(step.clone(), |from| self.write(step, |to| to.copy_from_slice(from)));
            } else {
                self.write(step.clone(), |to| source.read(step, |from| to.copy_from_slice(from)));
            }
        }
    }
}

pub(crate) fn steps(bytes: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    let end = bytes.end;
    bytes.step_by(STEP).map(move |start| start..end.min(start + STEP))
}
