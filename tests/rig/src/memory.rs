//! Device memory, which is mapped host memory. It is unmapped when freed, so a later use crashes.

use std::{collections::BTreeMap, ptr, sync::Mutex};

use crate::{OK, put, streams};

const INVALID_VALUE: i32 = 1;
const NO_MEMORY: i32 = 2;

/// The length of each allocation, by its address.
static ALLOCATIONS: Mutex<BTreeMap<usize, usize>> = Mutex::new(BTreeMap::new());

/// The start and the length of the allocation that holds `address`. `None` is pageable memory.
pub fn allocation_at(address: usize) -> Option<(usize, usize)> {
    let allocations = ALLOCATIONS.lock().unwrap();
    let (&start, &bytes) = allocations.range(..=address).next_back()?;
    (address < start + bytes).then_some((start, bytes))
}

fn release(address: usize) -> i32 {
    let Some(bytes) = ALLOCATIONS.lock().unwrap().remove(&address) else {
        return if address == 0 { OK } else { INVALID_VALUE };
    };
    // SAFETY: `cudaMalloc` mapped exactly this range.
    unsafe { libc::munmap(ptr::with_exposed_provenance_mut(address), bytes) }
}

#[unsafe(no_mangle)]
extern "C" fn cudaMalloc(out: *mut usize, bytes: usize) -> i32 {
    let bytes = bytes.max(1);
    let access = libc::PROT_READ | libc::PROT_WRITE;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE;
    // SAFETY: a new anonymous mapping touches nothing that exists.
    let start = unsafe { libc::mmap(ptr::null_mut(), bytes, access, flags, -1, 0) };
    if start == libc::MAP_FAILED {
        return NO_MEMORY;
    }
    // New memory holds garbage on a GPU. One page of it shows a missing fill at little cost.
    // SAFETY: the bytes were just mapped.
    unsafe { start.cast::<u8>().write_bytes(0xa5, bytes.min(4096)) };
    ALLOCATIONS.lock().unwrap().insert(start.expose_provenance(), bytes);
    put(out, start.addr())
}

/// As on a GPU, it first waits for all that is queued on any stream.
#[unsafe(no_mangle)]
extern "C" fn cudaFree(address: usize) -> i32 {
    streams::wait_for_device();
    release(address)
}

#[unsafe(no_mangle)]
extern "C" fn cudaFreeAsync(address: usize, stream: usize) -> i32 {
    streams::run_on(stream, move || _ = release(address));
    OK
}

#[unsafe(no_mangle)]
extern "C" fn cudaFreeHost(address: usize) -> i32 {
    release(address)
}

/// NCCL's other way to allocate, which it needs in order to connect lazily. The reservation is the
/// memory, so the calls that create and map memory have nothing left to do.
#[unsafe(no_mangle)]
extern "C" fn cuMemAddressReserve(out: *mut usize, bytes: usize) -> i32 {
    cudaMalloc(out, bytes)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemAddressFree(address: usize) -> i32 {
    release(address)
}

#[unsafe(no_mangle)]
extern "C" fn cuMemGetAddressRange(start: *mut usize, bytes: *mut usize, address: usize) -> i32 {
    let Some(allocation) = allocation_at(address) else { return INVALID_VALUE };
    for (out, value) in [(start, allocation.0), (bytes, allocation.1)] {
        if !out.is_null() {
            put(out, value);
        }
    }
    OK
}
