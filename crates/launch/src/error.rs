//! Why a launcher's variables were refused.

use mesh::{MeshError, text::quoted};

use crate::Launcher;

/// Why a launcher's variables were refused. The message names the variable, its value and a fix.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message documents its variant and fields")]
pub enum LaunchError {
    #[error("{variable} is {}, but must be {expected}; correct it{}", quoted(.value), if .variable.starts_with("MESHPLAN") { "" } else { ", or name another launcher in MESHPLAN_LAUNCHER" })]
    #[non_exhaustive]
    BadValue {
        variable: &'static str,
        value: String,
        #[doc(hidden)]
        expected: String,
    },

    #[error(
        "{variable} is not set, and the {launcher} launcher needs it for {meaning}; export it on every rank, or name another launcher in MESHPLAN_LAUNCHER"
    )]
    #[non_exhaustive]
    Missing {
        launcher: Launcher,
        variable: &'static str,
        #[doc(hidden)]
        meaning: &'static str,
    },

    #[error("{variable} is {}, but {launcher} says {actual}; unset {variable}, or set MESHPLAN_LAUNCHER to {launcher} or env to choose", quoted(.value))]
    #[non_exhaustive]
    Contradiction { launcher: Launcher, variable: &'static str, value: String, actual: u32 },

    #[error(
        "SLURM_JOB_ID is set, but this is the shell of an allocation and no job step; start the ranks with srun, torchrun or mpirun, or set MESHPLAN_LAUNCHER=single to run one process"
    )]
    #[non_exhaustive]
    AllocationShell,

    #[error("PET_NPROC_PER_NODE is {}, so RANK counts pods and not processes; start the program with torchrun, or set MESHPLAN_LAUNCHER=env if RANK and WORLD_SIZE are right", quoted(.value))]
    #[non_exhaustive]
    PodWithoutTorchrun { value: String },

    #[error("unknown launcher {}; {hint}", quoted(.name))]
    #[non_exhaustive]
    UnknownLauncher {
        name: String,
        #[doc(hidden)]
        hint: String,
    },

    #[error("host list {}: {problem}; write it like a,b or gpu[08-11]*8", quoted(.list))]
    #[non_exhaustive]
    BadHostList {
        list: String,
        #[doc(hidden)]
        problem: String,
    },

    #[error("`{key}` is {stated}, but {} says {actual}; launch the job as stated, or plan for this launch", if *.launcher == Launcher::Single { "no launcher was found, which" } else { .launcher.name() })]
    #[non_exhaustive]
    StatedOtherwise { launcher: Launcher, key: &'static str, stated: u32, actual: u32 },

    #[error(
        "the ranks do not fill the nodes in even blocks ({evidence}), and one process cannot see where the others are; list each rank's host in `hosts`{other_fix}"
    )]
    #[non_exhaustive]
    NotEvenBlocks {
        #[doc(hidden)]
        evidence: String,
        #[doc(hidden)]
        other_fix: &'static str,
    },

    #[error(
        "`hosts` does not match this launch ({evidence}); list each rank's real host, in rank order"
    )]
    #[non_exhaustive]
    WrongHosts {
        #[doc(hidden)]
        evidence: String,
    },

    #[error("{problem}; {fix}")]
    #[non_exhaustive]
    NoDevice {
        #[doc(hidden)]
        problem: String,
        #[doc(hidden)]
        fix: String,
    },

    #[error(transparent)]
    Mesh(#[from] MeshError),
}
