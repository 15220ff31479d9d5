//! The suite on MPI.

use std::{sync::LazyLock, time::Duration};

use meshplan::{Launch, Mpi, Rendezvous, Request};

use crate::{
    on_processes::{Launched, OnProcesses},
    rig::options,
};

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

pub type OnMpi = OnProcesses<Mpi>;

impl Launched for Mpi {
    fn launch() -> Launch {
        LAUNCH.clone()
    }

    fn backend() -> Self {
        Self::new()
    }
}

#[test]
#[ignore = "needs mpirun around it"]
fn mpi_uses_host_memory_in_place() {
    crate::features::host_memory_is_used_in_place::<OnMpi>();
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
