//! The suite on MPI. Every process that mpirun starts runs every test, in one order and on one
//! thread. Each plays its own rank, if the test has that many, and all hear every rank's result.

use std::{
    env,
    path::{Path, PathBuf},
    sync::{
        LazyLock,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use meshplan::{FolderStore, Launch, Mpi, Rank, Rendezvous, Request, Store};

use crate::rig::{Portable, Rig, options};

static LAUNCH: LazyLock<Launch> = LazyLock::new(|| {
    // MPI's init needs every process, which most tests do not use.
    let job = Rendezvous::from_env().unwrap().join(Duration::from_secs(120)).unwrap();
    let mesh = job
        .open(Mpi::new(), &Request::default().resolve(job.cluster()).unwrap(), &options())
        .unwrap();
    job.barrier().unwrap();
    // Tests leave some processes stuck in MPI, so none may wait for the others at its exit.
    mesh.abort("the suite begins");
    Launch::from_env().unwrap()
});

pub struct OnMpi;

impl Rig for OnMpi {
    type Backend = Mpi;

    fn new(world: u32) -> Self {
        assert!(world <= LAUNCH.world(), "this test needs {world} processes");
        Self
    }

    fn backend(&self, _: Rank) -> Mpi {
        Mpi::new()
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
        let (results, own) = (Self::store(), LAUNCH.rank());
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

#[test]
#[ignore = "needs mpirun around it"]
fn mpi_refuses_a_call_too_large_and_the_mesh_goes_on() {
    let refusals = crate::rig::run::<OnMpi, _>(&meshplan_tests::plan("hosts=a,a"), |mesh| {
        // Its pages are never touched.
        let (stream, data) = (mesh.stream()?, mesh.allocate::<u8>(1 << 31)?);
        let call = mesh.communicator("world")?.broadcast(&data, meshplan::GroupRank(0), &stream);
        crate::rig::meet(mesh, "world")?;
        Ok(call.is_err_and(|error| error.to_string().contains("2 GiB or more")))
    });
    assert_eq!(refusals, [true, true]);
}
