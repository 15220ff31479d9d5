//! All state, behind one lock. Handles and addresses are plain numbers.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::{LazyLock, Mutex, MutexGuard},
};

use crate::{communicators::Comm, control::Fault, kernels::Item, memory::Allocation};

pub const OK: i32 = 0;
pub const INTERNAL: i32 = 3;
pub const BREACH: i32 = 5;
pub const REMOTE: i32 = 6;
pub const IN_PROGRESS: i32 = 7;
/// `cudaStreamPerThread`.
pub const PER_THREAD: usize = 2;
const OLDEST_VERSION: i32 = 21801;

thread_local! {
    static OWN_STREAM: Cell<usize> = const { Cell::new(0) };
    /// Not 0 as in CUDA, so that a thread that never chose a device stands out.
    pub static CURRENT: Cell<i32> = const { Cell::new(-1) };
}

#[derive(Default)]
pub struct World {
    last_id: usize,
    pub devices: BTreeMap<i32, Device>,
    /// By address.
    pub allocations: BTreeMap<usize, Allocation>,
    pub streams: BTreeMap<usize, Stream>,
    pub events: BTreeMap<usize, Event>,
    pub comms: BTreeMap<usize, Comm>,
    /// How many ranks have come to each init.
    pub joined: BTreeMap<usize, usize>,
    /// Ids of the event records and the operations that have not happened yet.
    pub outstanding: BTreeSet<usize>,
}

#[derive(Default)]
pub struct Device {
    pub breaches: Vec<String>,
    pub fault: Option<Fault>,
    /// A line for each init, split, finalize, destroy and abort.
    pub log: Vec<String>,
    /// The id of the latest kernel.
    pub latest_launch: usize,
    /// What `ncclGetVersion` gives, where a test has chosen it.
    pub version: Option<i32>,
    /// The stream that captures a graph.
    pub capturing: Option<usize>,
}

#[derive(Default)]
pub struct Stream {
    pub device: i32,
    pub items: VecDeque<Item>,
    /// The latest kernel that new work here is sure to follow.
    pub follows: usize,
    /// NCCL has yet to put a launch here, and the stream must be left alone.
    pub launching: bool,
    pub destroyed: bool,
    pub is_per_thread: bool,
}

#[derive(Clone, Copy, Default)]
pub struct Event {
    pub record: usize,
    pub follows: usize,
}

pub fn world() -> MutexGuard<'static, World> {
    static WORLD: LazyLock<Mutex<World>> = LazyLock::new(Mutex::default);
    if crate::control::FORBIDDEN.load(std::sync::atomic::Ordering::Relaxed) {
        std::process::exit(9);
    }
    WORLD.lock().unwrap()
}

/// Runs one call of the interface. An `Err` is a breach, and says which.
pub fn call(name: &str, body: impl FnOnce(&mut World) -> Result<i32, String>) -> i32 {
    let mut world = world();
    body(&mut world).unwrap_or_else(|breach| {
        world.device(CURRENT.get()).breaches.push(format!("{name}: {breach}"));
        BREACH
    })
}

pub fn require(holds: bool, breach: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(breach.to_owned()) }
}

/// Stores a result through a pointer that a caller of the interface gave for it.
pub fn put<T>(out: *mut T, value: T) -> i32 {
    // SAFETY: the C interface obliges its callers to pass a valid place, and this module is private.
    unsafe { out.write(value) };
    OK
}

impl World {
    pub fn new_id(&mut self) -> usize {
        self.last_id += 16;
        self.last_id
    }

    pub fn device(&mut self, device: i32) -> &mut Device {
        self.devices.entry(device).or_default()
    }

    pub fn has_fault(&self, device: i32, fault: Fault) -> bool {
        self.devices.get(&device).is_some_and(|device| device.fault == Some(fault))
    }

    /// The version of NCCL on the current device.
    pub fn version(&mut self) -> i32 {
        self.device(CURRENT.get()).version.unwrap_or(OLDEST_VERSION)
    }

    pub fn log(&mut self, line: String) {
        self.device(CURRENT.get()).log.push(line);
    }

    pub fn new_stream(&mut self) -> usize {
        let id = self.new_id();
        self.streams.insert(id, Stream { device: CURRENT.get(), ..Stream::default() });
        id
    }

    /// The stream that `handle` means on this thread.
    pub fn resolve(&mut self, handle: usize) -> usize {
        if handle != PER_THREAD {
            return handle;
        }
        if OWN_STREAM.get() == 0 {
            let id = self.new_stream();
            self.streams.entry(id).and_modify(|stream| stream.is_per_thread = true);
            OWN_STREAM.set(id);
        }
        OWN_STREAM.get()
    }

    /// A stream that may be given work.
    pub fn stream(&mut self, handle: usize) -> Result<&mut Stream, String> {
        let id = self.resolve(handle);
        require(self.device(CURRENT.get()).capturing != Some(id), "the stream is capturing")?;
        let stream =
            self.streams.get_mut(&id).filter(|stream| !stream.destroyed).ok_or("no such stream")?;
        require(stream.device == CURRENT.get(), "the stream is not of the current device")?;
        require(!stream.launching, "the stream is used before NCCL has finished its launch")?;
        Ok(stream)
    }

    pub fn check_range(&self, address: usize, bytes: usize) -> Result<(), String> {
        let within = |(start, allocation): (&usize, &Allocation)| {
            allocation.device == CURRENT.get() && address + bytes <= start + allocation.bytes
        };
        require(
            bytes == 0 || self.allocations.range(..=address).next_back().is_some_and(within),
            "a buffer is not all in this device's memory",
        )
    }
}
