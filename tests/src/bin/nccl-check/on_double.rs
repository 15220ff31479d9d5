//! The parts of the test suite that need a fresh process.
#![allow(unsafe_code, reason = "it forks")]

use std::thread;

use anyhow::{Result, ensure};
use meshplan::{MemoryStore, Nccl, OpenMesh, OpenOptions, Rank};
use meshplan_tests::{double::Devices, plan};

/// Opens one rank on whatever libraries the search finds, and prints what happened.
pub fn open_alone() -> Result<()> {
    match OpenMesh::open(
        Nccl::on_device(0),
        &plan("hosts=a"),
        Rank(0),
        MemoryStore::new(),
        &OpenOptions::new(),
    ) {
        Ok(mesh) => println!("opened NCCL {:?}", mesh.nccl_version()),
        Err(error) => println!("{error}"),
    }
    Ok(())
}

/// Two ranks of the double, opened side by side.
fn open_pair(devices: &Devices) -> Result<[OpenMesh<Nccl>; 2]> {
    let (plan, store) = (plan("hosts=a,a"), MemoryStore::new());
    let open = |rank| {
        OpenMesh::open(
            devices.backend(rank),
            &plan,
            rank,
            store.clone(),
            &OpenOptions::new().proof_bytes(64),
        )
    };
    thread::scope(|scope| {
        let second = scope.spawn(|| open(Rank(1)));
        Ok([open(Rank(0))?, second.join().expect("rank 1 panicked")?])
    })
}

/// A forked child drops a mesh, a buffer and a stream. It must neither hang nor call the library,
/// which is made to crash if it tries.
pub fn fork() -> Result<()> {
    let devices = Devices::reserve(2);
    let [first, second] = open_pair(&devices)?;
    let held = (first.allocate::<u8>(1)?, first.stream()?);
    // SAFETY: the child only drops what it inherited, as a data loader's worker would, and exits.
    let child = unsafe { libc::fork() };
    if child == 0 {
        meshplan_tests::double::exit_on_any_call();
        drop((held, first));
        // SAFETY: it ends the process, and runs none of the parent's handlers.
        unsafe { libc::_exit(0) };
    }
    let mut status = -1;
    // SAFETY: it writes one integer.
    unsafe { libc::waitpid(child, &raw mut status, 0) };
    ensure!(status == 0, "the child ended with status {status}");
    drop(held);
    first.close().and(second.close())?;
    devices.assert_clean();
    Ok(())
}
