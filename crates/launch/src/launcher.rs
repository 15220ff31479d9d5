//! The launchers, and the variables that each sets.

use std::{fmt, str::FromStr};

use crate::LaunchError;

/// What started this process, in order of precedence: an inner launcher inherits the variables of
/// the outer one, so it comes first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Launcher {
    /// `torchrun`, and accelerate, which uses it.
    Torchrun,
    /// DeepSpeed's launcher.
    DeepSpeed,
    /// IBM's `jsrun`.
    Jsrun,
    /// Open MPI's `mpirun`.
    OpenMpi,
    /// MVAPICH2's `mpirun_rsh`.
    Mvapich,
    /// HPE Cray's PALS.
    Pals,
    /// The `mpiexec` of MPICH, Intel MPI and MVAPICH 4.
    Hydra,
    /// Flux.
    Flux,
    /// Slurm's `srun`.
    Slurm,
    /// A Kubeflow pod that runs one process.
    Kubeflow,
    /// Plain `RANK` and `WORLD_SIZE`.
    Env,
    /// A SageMaker host that runs one process.
    SageMaker,
    /// No launcher: a world of one.
    Single,
}

/// The variables in which a launcher gives each fact. An empty name means that it has none.
pub(crate) struct Row {
    pub launcher: Launcher,
    name: &'static str,
    /// The launcher is present when all of these are set.
    pub markers: &'static [&'static str],
    pub rank_and_world: [&'static str; 2],
    pub local_rank_and_world: [&'static str; 2],
    pub node_rank_and_nodes: [&'static str; 2],
}

const NONE: [&str; 2] = ["", ""];
/// The variables of PyTorch's `env://`, which several launchers set.
pub(crate) const PLAIN: [&str; 2] = ["RANK", "WORLD_SIZE"];

/// One row for each [`Launcher`], in the same order.
pub(crate) const ROWS: [Row; 13] = [
    Row {
        launcher: Launcher::Torchrun,
        name: "torchrun",
        markers: &["TORCHELASTIC_RUN_ID"],
        rank_and_world: PLAIN,
        local_rank_and_world: ["LOCAL_RANK", "LOCAL_WORLD_SIZE"],
        node_rank_and_nodes: ["GROUP_RANK", "GROUP_WORLD_SIZE"],
    },
    Row {
        launcher: Launcher::DeepSpeed,
        name: "deepspeed",
        markers: &["CROSS_RANK", "LOCAL_SIZE"],
        rank_and_world: PLAIN,
        local_rank_and_world: ["LOCAL_RANK", "LOCAL_SIZE"],
        node_rank_and_nodes: ["CROSS_RANK", "CROSS_SIZE"],
    },
    Row {
        launcher: Launcher::Jsrun,
        name: "jsrun",
        markers: &["JSM_NAMESPACE_RANK"],
        rank_and_world: ["JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE"],
        local_rank_and_world: ["JSM_NAMESPACE_LOCAL_RANK", "JSM_NAMESPACE_LOCAL_SIZE"],
        node_rank_and_nodes: NONE,
    },
    Row {
        launcher: Launcher::OpenMpi,
        name: "openmpi",
        markers: &["OMPI_COMM_WORLD_RANK"],
        rank_and_world: ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"],
        local_rank_and_world: ["OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"],
        node_rank_and_nodes: ["", "OMPI_MCA_orte_num_nodes"],
    },
    Row {
        launcher: Launcher::Mvapich,
        name: "mvapich",
        markers: &["MV2_COMM_WORLD_RANK"],
        rank_and_world: ["MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"],
        local_rank_and_world: ["MV2_COMM_WORLD_LOCAL_RANK", "MV2_COMM_WORLD_LOCAL_SIZE"],
        node_rank_and_nodes: NONE,
    },
    Row {
        launcher: Launcher::Pals,
        name: "pals",
        markers: &["PALS_RANKID"],
        rank_and_world: ["PALS_RANKID", "PMI_SIZE"],
        local_rank_and_world: ["PALS_LOCAL_RANKID", "PALS_LOCAL_SIZE"],
        node_rank_and_nodes: ["PALS_NODEID", ""],
    },
    Row {
        launcher: Launcher::Hydra,
        name: "hydra",
        markers: &["PMI_RANK", "MPI_LOCALNRANKS"],
        rank_and_world: ["PMI_RANK", "PMI_SIZE"],
        local_rank_and_world: ["MPI_LOCALRANKID", "MPI_LOCALNRANKS"],
        node_rank_and_nodes: NONE,
    },
    Row {
        launcher: Launcher::Flux,
        name: "flux",
        markers: &["FLUX_TASK_RANK"],
        rank_and_world: ["FLUX_TASK_RANK", "FLUX_JOB_SIZE"],
        local_rank_and_world: ["FLUX_TASK_LOCAL_ID", ""],
        node_rank_and_nodes: ["", "FLUX_JOB_NNODES"],
    },
    Row {
        launcher: Launcher::Slurm,
        name: "slurm",
        markers: &["SLURM_STEP_ID"],
        rank_and_world: ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS"],
        local_rank_and_world: ["SLURM_LOCALID", ""],
        node_rank_and_nodes: ["SLURM_NODEID", "SLURM_STEP_NUM_NODES"],
    },
    Row {
        launcher: Launcher::Kubeflow,
        name: "kubeflow",
        markers: &["PET_NPROC_PER_NODE"],
        rank_and_world: PLAIN,
        local_rank_and_world: NONE,
        node_rank_and_nodes: ["PET_NODE_RANK", "PET_NNODES"],
    },
    Row {
        launcher: Launcher::Env,
        name: "env",
        markers: &["RANK"],
        rank_and_world: PLAIN,
        local_rank_and_world: ["LOCAL_RANK", ""],
        node_rank_and_nodes: NONE,
    },
    Row {
        launcher: Launcher::SageMaker,
        name: "sagemaker",
        markers: &["SM_HOSTS"],
        rank_and_world: NONE,
        local_rank_and_world: NONE,
        node_rank_and_nodes: NONE,
    },
    Row {
        launcher: Launcher::Single,
        name: "single",
        markers: &[],
        rank_and_world: NONE,
        local_rank_and_world: NONE,
        node_rank_and_nodes: NONE,
    },
];

impl Launcher {
    /// The name used in output and in `MESHPLAN_LAUNCHER`.
    pub fn name(self) -> &'static str {
        self.row().name
    }

    /// The name of every launcher.
    pub(crate) fn names() -> impl Iterator<Item = &'static str> {
        ROWS.iter().map(|row| row.name)
    }

    pub(crate) fn row(self) -> &'static Row {
        &ROWS[self as usize]
    }
}

impl fmt::Display for Launcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Launcher {
    type Err = LaunchError;

    fn from_str(name: &str) -> Result<Self, LaunchError> {
        let row = ROWS.iter().find(|row| row.name.eq_ignore_ascii_case(name.trim()));
        row.map(|row| row.launcher)
            .ok_or_else(|| LaunchError::UnknownLauncher { name: name.to_owned() })
    }
}
