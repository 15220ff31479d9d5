//! The suite on real processes, for MPI and for the CPU rig. Every process runs every test, in one
//! order and on one thread. Each plays its own rank, if the test has that many, and all hear every
//! rank's result.

use std::{
    env,
    marker::PhantomData,
    path::{Path, PathBuf},
    sync::atomic::{AtomicU32, Ordering},
    time::Duration,
};

use meshplan::{Backend, FolderStore, Launch, Nccl, Rank, Store};

use crate::rig::{Portable, Rig};

/// A back end whose ranks are processes.
pub trait Launched: Backend {
    /// This process's place, once the back end is ready for the first test.
    fn launch() -> Launch;
    fn backend() -> Self;
    /// How many random meshes it can open in a reasonable time.
    const MOST_RANDOM_MESHES: u32 = u32::MAX;
}

impl Launched for Nccl {
    const MOST_RANDOM_MESHES: u32 = 5;

    fn launch() -> Launch {
        Launch::from_env().unwrap()
    }

    fn backend() -> Self {
        Self::new()
    }
}

pub struct OnProcesses<B>(PhantomData<fn() -> B>);

impl<B: Launched> Rig for OnProcesses<B> {
    type Backend = B;

    fn new(world: u32) -> Self {
        assert!(world <= B::launch().world(), "this test needs {world} processes");
        Self(PhantomData)
    }

    fn most_ranks() -> u32 {
        B::launch().world()
    }

    fn random_meshes(wanted: u32) -> u32 {
        wanted.min(B::MOST_RANDOM_MESHES)
    }

    fn backend(&self, _: Rank) -> B {
        B::backend()
    }

    /// It is never dropped, since that would sweep keys that slower processes have yet to read.
    fn store() -> impl Store + Clone {
        let store = FolderStore::new((*Self::folder()).as_ref()).unwrap();
        std::mem::forget(store.clone());
        store
    }

    fn folder() -> Box<dyn AsRef<Path>> {
        static NEXT: AtomicU32 = AtomicU32::new(0);
        let shared = PathBuf::from(env::var_os("SUITE_FOLDER").expect("SUITE_FOLDER is not set"));
        Box::new(shared.join(NEXT.fetch_add(1, Ordering::Relaxed).to_string()))
    }

    fn each_rank<T: Portable>(world: u32, work: impl Fn(Rank) -> T + Sync) -> Vec<T> {
        let results = Self::store();
        let own = B::launch().rank();
        if own.0 < world {
            results.set(&own.to_string(), &serde_json::to_vec(&work(own)).unwrap()).unwrap();
        }
        let result = |rank: u32| results.get(&rank.to_string(), Duration::from_secs(120)).unwrap();
        (0..world)
            .map(|rank| {
                serde_json::from_slice(&result(rank).expect("a rank gave no result")).unwrap()
            })
            .collect()
    }
}
