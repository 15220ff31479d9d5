//! Finds a back end that this process can use.

use launch::{Launch, Launcher};
use mesh::{Finding, Severity};
use topo::NcclVersion;
use util::{message, setting};

use super::BackendChoice;
use crate::report::ReportError;

pub(super) struct Chosen {
    /// Never `Auto`.
    pub backend: BackendChoice,
    pub nccl_version: Option<NcclVersion>,
    /// `no-data-moved`, if a back end was wanted and none is usable.
    pub no_backend: Option<Finding>,
}

/// Having no usable back end is no error, because the ranks can still join and compare their plans.
pub(super) fn choose_backend(
    wanted: BackendChoice,
    launch: &Launch,
) -> Result<Chosen, ReportError> {
    let launcher = launch.launcher();
    let world = launch.world();
    let candidates: &[BackendChoice] = match wanted {
        BackendChoice::Threads if world > 1 => {
            let cause = message!(
                "{} runs all ranks in one process, but {launcher} started {world}",
                setting("backend", wanted)
            );
            return Err(ReportError::invalid(cause, "leave out the launcher, or that setting"));
        }
        BackendChoice::Auto if launcher == Launcher::Single => &[BackendChoice::Threads],
        BackendChoice::Auto => &[BackendChoice::Nccl, BackendChoice::Mpi],
        _ => &[wanted],
    };
    let mut obstacles = Vec::new();
    for &backend in candidates {
        let probed = match backend {
            BackendChoice::Nccl => probe_nccl().map(Some),
            BackendChoice::Mpi => probe_mpi(launch).map(|()| None),
            _ => Ok(None),
        };
        match probed {
            Ok(nccl_version) => return Ok(Chosen { backend, nccl_version, no_backend: None }),
            Err(obstacle) => obstacles.push(obstacle),
        }
    }
    let finding = Finding::new(
        Severity::Error,
        "no-data-moved",
        format!("no data moved, since no back end is usable: {}", obstacles.join("\n  ")),
        "give every rank a GPU and NCCL, or start a build with MPI under mpirun; \
         `meshplan check --backend none` checks only that the ranks meet and agree",
    );
    Ok(Chosen {
        backend: BackendChoice::None,
        nccl_version: None,
        no_backend: Some(finding.with_ranks([launch.rank()])),
    })
}

#[cfg(all(feature = "nccl", unix))]
fn probe_nccl() -> Result<NcclVersion, String> {
    comm::Nccl::new().probe().map(NcclVersion::from).map_err(|error| error.to_string())
}

#[cfg(not(all(feature = "nccl", unix)))]
fn probe_nccl() -> Result<NcclVersion, String> {
    Err("this build has no NCCL (the feature `nccl`, on Linux)".to_owned())
}

fn probe_mpi(launch: &Launch) -> Result<(), String> {
    if !cfg!(feature = "mpi") {
        return Err("this build has no MPI (the feature `mpi`)".to_owned());
    }
    if !launch.contact().mpi_can_start {
        let launcher = launch.launcher();
        return Err(format!("MPI needs mpirun or srun --mpi=pmix, but the launcher is {launcher}"));
    }
    Ok(())
}
