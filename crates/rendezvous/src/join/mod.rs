//! From a process that a launcher started to a job whose ranks know where they all are.

mod discovery;
mod guard;
mod id_table;
mod location;
mod membership;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

pub(crate) use discovery::HOSTS;
pub use discovery::Machine;
pub use guard::{MpiBootstrap, StoreGuard};
use launch::Launch;
pub use location::StoreLocation;
pub use membership::Membership;

use crate::{BuildError, Interrupt, Participant, Phase, Result, block_on, participant::HostNames};

/// How long rank 0 waits, once all ranks have come, for one that was started twice. A second
/// rank 0 needs up to 50 ms to notice the first.
const WAIT_FOR_DUPLICATES: Duration = Duration::from_millis(100);

/// Waits up to `deadline` for every rank, at `location` or where the launcher's variables say.
/// `mpi` is there in a build that can meet through MPI.
pub fn join(
    launch: Launch,
    location: Option<StoreLocation>,
    machine: Machine,
    mpi: Option<MpiBootstrap>,
    deadline: Duration,
    interrupt: &Interrupt,
) -> Result<Membership> {
    let start = Instant::now();
    let location = match location {
        Some(location) => location,
        None => StoreLocation::from_launch(&launch, mpi.is_some())?,
    };
    let (guard, store) =
        StoreGuard::connect(location, &launch, &machine.name, mpi, deadline, interrupt)
            .map_err(|error| error.during_phase(Phase::Join))?;
    let mut participant =
        Participant::new(store.until(&interrupt.0), launch.rank(), launch.world());
    participant.host = Some(machine.label().to_owned());
    participant.hosts = HostNames::Launched(Arc::new(launch.clone()));
    participant.receipts = guard.receipts();

    let mut exchange = participant.exchange(Phase::Join, deadline).after(start.elapsed());
    exchange.wait_for_duplicates = WAIT_FOR_DUPLICATES;
    let met = block_on(exchange.run(machine, |_| Ok(()), discovery::map_hosts));
    guard.release_port(if met.is_ok() { deadline } else { Duration::ZERO });
    let host_map = met.map_err(|error| guard.add_location(error))?;
    Membership::new(launch, participant, guard, host_map, deadline)
}
