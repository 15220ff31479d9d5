//! The relay's record of each communicator: which it is in other processes, and whether it lives.
//!
//! The relay makes no NCCL call on a communicator that may have a job pending. On 2.19 to 2.25 that
//! would finish the job, and so hide a caller's failure to finish it.

use std::{
    collections::BTreeMap,
    ffi::c_void,
    hash::{DefaultHasher, Hash, Hasher},
    sync::{
        Arc, Mutex, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use crate::{OK, real::real, transfer};

#[repr(C)]
#[derive(Clone, Copy, Hash)]
struct UniqueId([u8; 128]);

#[derive(Default)]
pub struct Communicator {
    /// The same for all members.
    pub id: u64,
    /// This member's rank, and the size.
    place: OnceLock<(usize, usize)>,
    pub is_aborted: AtomicBool,
    splits: AtomicU64,
    /// How many messages have been numbered on each channel.
    pub messages: Mutex<BTreeMap<transfer::Channel, u64>>,
}

static COMMUNICATORS: Mutex<BTreeMap<usize, Arc<Communicator>>> = Mutex::new(BTreeMap::new());
/// By parent: where NCCL will put the child of its pending split, and the child's id.
static SPLITS: Mutex<BTreeMap<usize, (usize, u64)>> = Mutex::new(BTreeMap::new());

/// Every process runs this same build, so they all get the same hash.
pub fn hash(value: impl Hash) -> u64 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish()
}

/// The communicator, with this member's rank and the size.
pub fn find(handle: usize) -> Option<(Arc<Communicator>, usize, usize)> {
    let found = COMMUNICATORS.lock().unwrap().get(&handle).cloned()?;
    // Only a split's child gets here, before its first collective and so with no job pending.
    let &(rank, size) = found.place.get_or_init(|| {
        let (mut rank, mut size) = (0, 0);
        assert_eq!(real!(ncclCommUserRank(handle => usize, &raw mut rank => *mut i32)), OK);
        assert_eq!(real!(ncclCommCount(handle => usize, &raw mut size => *mut i32)), OK);
        (rank as usize, size as usize)
    });
    Some((found, rank, size))
}

/// Notes the communicator whose handle NCCL has put at `out`, if there is one.
fn note(out: usize, id: u64, place: OnceLock<(usize, usize)>) {
    // SAFETY: NCCL's interface obliges the caller to keep the place until the operation has ended.
    let handle = unsafe { std::ptr::with_exposed_provenance::<usize>(out).read() };
    if handle != 0 {
        let communicator = Communicator { id, place, ..Communicator::default() };
        COMMUNICATORS.lock().unwrap().insert(handle, Arc::new(communicator));
    }
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankConfig(
    out: usize,
    size: i32,
    id: UniqueId,
    rank: i32,
    config: *mut c_void,
) -> i32 {
    let code = real!(ncclCommInitRankConfig(
        out => usize, size => i32, id => UniqueId, rank => i32, config => *mut c_void
    ));
    note(out, hash(id), OnceLock::from((rank as usize, size as usize)));
    code
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommInitRankScalable(
    out: usize,
    size: i32,
    rank: i32,
    roots: i32,
    first_id: &UniqueId,
    config: *mut c_void,
) -> i32 {
    let code = real!(ncclCommInitRankScalable(
        out => usize, size => i32, rank => i32, roots => i32, first_id => *const UniqueId,
        config => *mut c_void
    ));
    note(out, hash(first_id), OnceLock::from((rank as usize, size as usize)));
    code
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommSplit(
    parent: usize,
    colour: i32,
    key: i32,
    out: usize,
    config: *mut c_void,
) -> i32 {
    let known = COMMUNICATORS.lock().unwrap().get(&parent).cloned();
    let id =
        known.map(|known| hash((known.id, known.splits.fetch_add(1, Ordering::Relaxed), colour)));
    let code = real!(ncclCommSplit(
        parent => usize, colour => i32, key => i32, out => usize, config => *mut c_void
    ));
    if let Some(id) = id {
        // The child is noted when a poll of the parent shows that the split has ended.
        SPLITS.lock().unwrap().insert(parent, (out, id));
    }
    code
}

#[unsafe(no_mangle)]
extern "C" fn ncclCommGetAsyncError(handle: usize, state: &mut i32) -> i32 {
    let code = real!(ncclCommGetAsyncError(handle => usize, state => *mut i32));
    if (code, *state) == (OK, OK)
        && let Some((out, id)) = SPLITS.lock().unwrap().remove(&handle)
    {
        note(out, id, OnceLock::new());
    }
    code
}

fn forget(handle: usize) -> Option<Arc<Communicator>> {
    SPLITS.lock().unwrap().remove(&handle);
    COMMUNICATORS.lock().unwrap().remove(&handle)
}

/// NCCL's proxy thread ends only once peers have taken all that was sent.
#[unsafe(no_mangle)]
extern "C" fn ncclCommDestroy(handle: usize) -> i32 {
    if let Some(communicator) = forget(handle)
        && let Some(&(rank, _)) = communicator.place.get()
    {
        transfer::wait_for_delivery(communicator.id, rank);
    }
    real!(ncclCommDestroy(handle => usize))
}

/// It ends the communicator's kernels, and loses what peers have not yet taken.
#[unsafe(no_mangle)]
extern "C" fn ncclCommAbort(handle: usize) -> i32 {
    if let Some(communicator) = forget(handle) {
        communicator.is_aborted.store(true, Ordering::Release);
        if let Some(&(rank, _)) = communicator.place.get() {
            transfer::lose_undelivered(communicator.id, rank);
        }
    }
    real!(ncclCommAbort(handle => usize))
}
