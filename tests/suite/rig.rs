//! Runs every rank of a plan, on a thread of its own unless the rig has processes.

use std::{panic, thread, time::Duration};

use meshplan::{
    Backend, CommError, MemoryStore, Nccl, OpenMesh, OpenOptions, Plan, Rank, Store, Threads,
};
use meshplan_tests::double::Devices;
pub use meshplan_tests::features::failed;
use serde::{Serialize, de::DeserializeOwned};

pub type Outcome<T = ()> = Result<T, CommError>;

/// Versions for the double to report. Communicators are non-blocking in the first, and blocking in
/// the second.
pub const OLDEST: i32 = 21801;
pub const NEWEST: i32 = 23207;

/// A deadline that a test means to run into.
pub const SHORT: Duration = Duration::from_millis(400);

/// Deadlines that a healthy test never meets, even on a busy machine.
pub fn options() -> OpenOptions {
    let long = Duration::from_secs(60);
    OpenOptions::new()
        .join_deadline(long)
        .open_deadline(long)
        .collective_deadline(long)
        .proof_bytes(4096)
}

/// What a rank can hand back, even from another process.
pub trait Portable: Send + Serialize + DeserializeOwned {}
impl<T: Send + Serialize + DeserializeOwned> Portable for T {}

/// Makes a back end for each rank.
pub trait Rig: Sync + Sized {
    type Backend: Backend;
    fn new(world: u32) -> Self;
    fn backend(&self, rank: Rank) -> Self::Backend;
    fn assert_clean(&self) {}

    /// The largest world that it can run.
    fn most_ranks() -> u32 {
        u32::MAX
    }

    /// How many random meshes a test opens, of the `wanted` number.
    fn random_meshes(wanted: u32) -> u32 {
        wanted
    }

    /// A new, empty store. Call it outside the ranks.
    fn store() -> impl Store + Clone {
        MemoryStore::new()
    }

    /// A new folder that all ranks share. Call it outside the ranks.
    fn folder() -> Box<dyn AsRef<std::path::Path>> {
        Box::new(tempfile::tempdir().unwrap())
    }

    fn each_rank<T: Portable>(world: u32, work: impl Fn(Rank) -> T + Sync) -> Vec<T> {
        each_rank(world, work)
    }
}

/// A barrier for one use that goes around the mesh. Each of the `world` ranks calls the result.
pub fn gate<R: Rig>(world: u32) -> impl Fn(Rank) + Sync {
    let store = R::store();
    move |rank| {
        store.set(&rank.to_string(), b"").unwrap();
        let came =
            |rank: u32| store.get(&rank.to_string(), Duration::from_secs(60)).unwrap().is_some();
        assert!((0..world).all(came));
    }
}

pub struct OnThreads;

impl Rig for OnThreads {
    type Backend = Threads;

    fn new(_: u32) -> Self {
        Self
    }

    fn backend(&self, _: Rank) -> Threads {
        Threads
    }
}

impl Rig for Devices {
    type Backend = Nccl;

    fn new(world: u32) -> Self {
        Self::reserve(world)
    }

    fn backend(&self, rank: Rank) -> Nccl {
        self.backend(rank)
    }

    fn assert_clean(&self) {
        self.assert_clean();
    }
}

pub struct NewestDevices(Devices);

impl Rig for NewestDevices {
    type Backend = Nccl;

    fn new(world: u32) -> Self {
        Self(Devices::reserve(world).with_version(NEWEST))
    }

    fn backend(&self, rank: Rank) -> Nccl {
        self.0.backend(rank)
    }

    fn assert_clean(&self) {
        self.0.assert_clean();
    }
}

pub fn each_rank<T: Send>(world: u32, work: impl Fn(Rank) -> T + Sync) -> Vec<T> {
    let work = &work;
    thread::scope(|scope| {
        let threads: Vec<_> =
            (0..world).map(|rank| scope.spawn(move || work(Rank(rank)))).collect();
        threads
            .into_iter()
            .map(|thread| thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)))
            .collect()
    })
}

/// Opens `plan` on `rig`, and hands each rank its mesh to close, drop or fail.
pub fn opened<R: Rig, T: Portable>(
    rig: &R,
    plan: &Plan,
    options: &OpenOptions,
    work: impl Fn(OpenMesh<R::Backend>) -> Outcome<T> + Sync,
) -> Vec<Outcome<T>> {
    let store = R::store();
    let outcomes = R::each_rank(plan.cluster().world(), |rank| {
        OpenMesh::open(rig.backend(rank), plan, rank, store.clone(), options).and_then(&work)
    });
    rig.assert_clean();
    outcomes
}

/// Runs `work` on every rank and closes the mesh, all of which must succeed.
pub fn run<R: Rig, T: Portable>(
    plan: &Plan,
    work: impl Fn(&OpenMesh<R::Backend>) -> Outcome<T> + Sync,
) -> Vec<T> {
    let rig = R::new(plan.cluster().world());
    let outcomes = opened(&rig, plan, &options(), |mesh| {
        work(&mesh).and_then(|value| mesh.close().map(|()| value))
    });
    outcomes.into_iter().map(Result::unwrap).collect()
}

/// Waits for a barrier on `axis`.
pub fn meet<B: Backend>(mesh: &OpenMesh<B>, axis: &str) -> Outcome {
    mesh.communicator(axis)?.barrier(&mesh.stream()?)?.wait()
}

/// Stays idle, as a rank that hangs would, until the failure of the mesh reaches this rank.
pub fn hang<B: Backend>(mesh: &OpenMesh<B>) -> Outcome {
    (0..30_000).try_for_each(|_| mesh.health().map(|()| thread::sleep(Duration::from_millis(2))))
}
