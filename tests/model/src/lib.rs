//! What NCCL's collectives read, compute and write. The test double and the CPU rig share it.

mod arithmetic;
mod exports;

use std::{ops::Range, ptr};

pub use arithmetic::{reduce, size_of_type};

/// A collective, with NCCL's number for its reduction, and then its root or peer.
#[allow(missing_docs, reason = "the names are NCCL's")]
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    AllReduce(i32),
    Reduce(i32, i32),
    ReduceScatter(i32),
    AllGather,
    Broadcast(i32),
    Send(i32),
    Receive(i32),
}

/// The arguments of one call. Handles and addresses are plain numbers.
#[allow(missing_docs, reason = "the names are NCCL's")]
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub name: &'static str,
    pub kind: Kind,
    pub send: usize,
    pub receive: usize,
    pub count: usize,
    pub dtype: i32,
    pub comm: usize,
    pub stream: usize,
}

impl Call {
    /// The count in bytes, or `None` for an unknown type.
    pub fn bytes(&self) -> Option<usize> {
        self.count.checked_mul(size_of_type(self.dtype)?)
    }

    /// The addresses that member `rank` of `size` reads, and those that it writes.
    pub fn ranges(&self, rank: usize, size: usize) -> Option<[Range<usize>; 2]> {
        let bytes = self.bytes()?;
        let (sent, received) = match self.kind {
            Kind::AllGather => (bytes, size * bytes),
            Kind::ReduceScatter(_) => (size * bytes, bytes),
            Kind::Reduce(_, root) if root as usize != rank => (bytes, 0),
            Kind::Send(_) => (bytes, 0),
            Kind::Receive(_) => (0, bytes),
            _ => (bytes, bytes),
        };
        Some([self.send..self.send + sent, self.receive..self.receive + received])
    }
}

/// A copy of the bytes at these addresses.
///
/// # Safety
/// The addresses can be read.
#[allow(unsafe_code, reason = "device addresses are host addresses here")]
pub unsafe fn read(addresses: &Range<usize>) -> Vec<u8> {
    if addresses.is_empty() {
        return Vec::new();
    }
    let start = ptr::with_exposed_provenance(addresses.start);
    // SAFETY: the caller vouches for the addresses.
    unsafe { std::slice::from_raw_parts(start, addresses.len()) }.to_vec()
}

/// Stores `bytes` from `address` on.
///
/// # Safety
/// The addresses can be written, and are not those of `bytes`.
#[allow(unsafe_code, reason = "device addresses are host addresses here")]
pub unsafe fn write(address: usize, bytes: &[u8]) {
    if !bytes.is_empty() {
        let start = ptr::with_exposed_provenance_mut(address);
        // SAFETY: the caller vouches for the addresses.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), start, bytes.len()) };
    }
}
