//! Device memory: CUDA's, its pool's and NCCL's, and its registration.

use std::{cell::Cell, collections::BTreeSet, thread, time::Duration};

use crate::{
    control::Fault,
    kernels::Item,
    world::{CURRENT, OK, World, call, put, require, world},
};

const NO_MEMORY: i32 = 2;
const MOST_BYTES: usize = 1 << 30;
const LARGE_BYTES: usize = 1 << 20;

thread_local!(static LAST_ERROR: Cell<i32> = const { Cell::new(OK) });

#[derive(Clone, Copy, PartialEq, Eq)]
enum Allocator {
    Cuda,
    Pool,
    Nccl,
}

pub struct Allocation {
    pub device: i32,
    pub bytes: usize,
    /// Communicators.
    pub registered_with: BTreeSet<usize>,
    allocator: Allocator,
    _words: Vec<u64>,
}

impl World {
    fn allocate(
        &mut self,
        out: *mut usize,
        bytes: usize,
        allocator: Allocator,
    ) -> Result<i32, String> {
        let device = CURRENT.get();
        require(device >= 0, "no device was chosen")?;
        let is_large = |other: &Allocation| other.device == device && other.bytes >= LARGE_BYTES;
        let is_full =
            self.has_fault(device, Fault::LittleMemory) && self.allocations.values().any(is_large);
        if bytes > MOST_BYTES || is_full && bytes >= LARGE_BYTES {
            LAST_ERROR.set(NO_MEMORY);
            return Ok(NO_MEMORY);
        }
        let mut words = vec![0xdead_beef_dead_beef; bytes.div_ceil(8).max(1)];
        let address = words.as_mut_ptr().expose_provenance();
        let registered_with = BTreeSet::new();
        let allocation = Allocation { device, bytes, registered_with, allocator, _words: words };
        self.allocations.insert(address, allocation);
        Ok(put(out, address))
    }

    /// Work on the stream `ordered_on` goes before the free, and so may still use the memory.
    fn check_free(
        &self,
        address: usize,
        allocator: Allocator,
        ordered_on: Option<usize>,
    ) -> Result<(), String> {
        let allocation = self.allocations.get(&address).ok_or("no such memory")?;
        require(allocation.allocator == allocator, "the memory is from another allocator")?;
        require(allocation.registered_with.is_empty(), "the memory is still registered")?;
        let range = address..address + allocation.bytes;
        let others = self.streams.iter().filter(|&(&id, _)| Some(id) != ordered_on);
        let mut queued = others.flat_map(|(_, stream)| &stream.items);
        require(
            !queued.any(|item| item.touches(&range, &self.outstanding)),
            "queued work still uses the memory",
        )
    }

    fn is_device_idle(&mut self) -> bool {
        self.run_kernels();
        self.streams
            .values()
            .all(|stream| stream.device != CURRENT.get() || stream.items.is_empty())
    }
}

/// As on a GPU, it waits for everything that is queued on the device.
fn free(name: &str, address: usize, allocator: Allocator) -> i32 {
    let code = call(name, |world| {
        world.check_capture_allows()?;
        world.check_free(address, allocator, None).map(|()| OK)
    });
    if code == OK {
        while !world().is_device_idle() {
            thread::sleep(Duration::from_micros(200));
        }
        world().allocations.remove(&address);
    }
    code
}

#[unsafe(no_mangle)]
extern "C" fn cudaGetLastError() -> i32 {
    LAST_ERROR.replace(OK)
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaMalloc(out: *mut usize, bytes: usize) -> i32 {
    call("cudaMalloc", |world| world.allocate(out, bytes, Allocator::Cuda))
}

#[unsafe(no_mangle)]
pub extern "C" fn cudaFree(address: usize) -> i32 {
    free("cudaFree", address, Allocator::Cuda)
}

#[unsafe(no_mangle)]
extern "C" fn cudaMallocAsync(out: *mut usize, bytes: usize, stream: usize) -> i32 {
    call("cudaMallocAsync", |world| {
        world.stream(stream)?;
        world.allocate(out, bytes, Allocator::Pool)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudaFreeAsync(address: usize, stream: usize) -> i32 {
    call("cudaFreeAsync", |world| {
        world.check_free(address, Allocator::Pool, Some(stream))?;
        require(world.device(CURRENT.get()).capturing != Some(stream), "the stream is capturing")?;
        let stream = world.streams.get_mut(&stream).filter(|stream| !stream.destroyed);
        stream.ok_or("no such stream")?.items.push_back(Item::Free(address));
        Ok(OK)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclMemAlloc(out: *mut usize, bytes: usize) -> i32 {
    call("ncclMemAlloc", |world| {
        require(world.version() >= 21900, "2.18 lacks it")?;
        world.allocate(out, bytes, Allocator::Nccl)
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclMemFree(address: usize) -> i32 {
    free("ncclMemFree", address, Allocator::Nccl)
}

/// The handle is the allocation's address.
#[unsafe(no_mangle)]
extern "C" fn ncclCommRegister(comm: usize, address: usize, bytes: usize, out: *mut usize) -> i32 {
    call("ncclCommRegister", |world| {
        require(world.version() >= 21900, "2.18 lacks it")?;
        world.ready(comm)?;
        world.check_range(address, bytes)?;
        world.log(format!("register {bytes}"));
        let found = world.allocations.range_mut(..=address).next_back();
        let (&start, allocation) = found.ok_or("no such memory")?;
        require(allocation.registered_with.insert(comm), "registering twice is not modelled")?;
        Ok(put(out, start))
    })
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommDeregister(comm: usize, handle: usize) -> i32 {
    call("ncclCommDeregister", |world| {
        world.ready(comm)?;
        world.log("deregister".to_owned());
        let allocation = world.allocations.get_mut(&handle).ok_or("no such memory")?;
        require(allocation.registered_with.remove(&comm), "no such registration")?;
        Ok(OK)
    })
}
