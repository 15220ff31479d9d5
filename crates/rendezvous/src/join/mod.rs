//! From a process that a launcher started to a job whose ranks know where they all are.

mod discovery;
mod guard;
mod id_table;
mod location;
mod membership;

use std::time::{Duration, Instant};

pub use discovery::Machine;
pub use guard::{MpiBootstrap, StoreGuard};
use launch::Launch;
pub use location::StoreLocation;
pub use membership::Membership;

use crate::{BuildError, Participant, Phase, Result};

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
) -> Result<Membership> {
    let start = Instant::now();
    let location = match location {
        Some(location) => location,
        None => StoreLocation::from_launch(&launch, mpi.is_some())?,
    };
    let (guard, store) = StoreGuard::connect(location, &launch, &machine.name, mpi, deadline)
        .map_err(|error| error.during_phase(Phase::Join))?;
    let host = Some(machine.label().to_owned());
    let mut participant = Participant { store, rank: launch.rank(), world: launch.world(), host };

    let mut exchange = participant.exchange(Phase::Join, deadline);
    exchange.start = start;
    exchange.wait_for_duplicates = WAIT_FOR_DUPLICATES;
    let (_, host_map) = exchange
        .run(machine, |_| Ok(()), |check_ins| discovery::map_hosts(check_ins, &participant.store))
        .map_err(|error| guard.add_location(error))?;
    guard.seal();
    participant.store = participant.store.scoped(&host_map.prefix);
    Membership::new(launch, participant, guard, host_map, deadline)
}
