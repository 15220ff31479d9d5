//! The bytes behind a host buffer: our own, or another library's.
#![allow(unsafe_code, reason = "it hands over a buffer")]

use std::{ops::Range, ptr::NonNull, slice};

use crate::backend::Owner;

pub(super) struct Storage(Bytes);

enum Bytes {
    /// In words, so that every element type is aligned.
    Own(Vec<u64>),
    Borrowed {
        start: NonNull<u8>,
        len: usize,
        _owner: Owner,
    },
}

// SAFETY: borrowed bytes are plain data that only this value reaches while it is in use.
unsafe impl Send for Storage {}
// SAFETY: as above, and `&self` only reads.
unsafe impl Sync for Storage {}

impl Storage {
    pub fn zeroed(bytes: usize) -> Option<Self> {
        let words = bytemuck::allocation::try_zeroed_vec(bytes.div_ceil(8)).ok()?;
        Some(Self(Bytes::Own(words)))
    }

    /// # Safety
    /// `len` initialised bytes at `pointer` stay valid as long as `owner`, and nothing else uses a
    /// range of them while this value has lent it.
    pub unsafe fn borrowed(pointer: *mut u8, len: usize, owner: Owner) -> Self {
        // Only an empty buffer may be null.
        let start = NonNull::new(pointer).unwrap_or(NonNull::<u64>::dangling().cast());
        Self(Bytes::Borrowed { start, len, _owner: owner })
    }

    pub fn bytes(&self, range: Range<usize>) -> &[u8] {
        match &self.0 {
            Bytes::Own(words) => &bytemuck::cast_slice(words)[range],
            Bytes::Borrowed { start, len, .. } => {
                assert!(range.start <= range.end && range.end <= *len);
                // SAFETY: the range lies within the bytes that `borrowed` was promised.
                unsafe { slice::from_raw_parts(start.as_ptr().add(range.start), range.len()) }
            }
        }
    }

    pub fn bytes_mut(&mut self, range: Range<usize>) -> &mut [u8] {
        match &mut self.0 {
            Bytes::Own(words) => &mut bytemuck::cast_slice_mut(words)[range],
            Bytes::Borrowed { start, len, .. } => {
                assert!(range.start <= range.end && range.end <= *len);
                // SAFETY: as in `bytes`, and `&mut self` rules out any other use through this value.
                unsafe { slice::from_raw_parts_mut(start.as_ptr().add(range.start), range.len()) }
            }
        }
    }
}
