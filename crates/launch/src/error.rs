//! Why a launcher's variables were refused.

use mesh::{Diagnostic, Finding, MeshError};
use util::{
    key, message,
    text::{quoted, suggest},
};

use crate::Launcher;

/// Why a launcher's variables were refused. It prints the variable, its value and a fix, which
/// [`diagnostic`](Self::diagnostic) gives apart.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{}", self.diagnostic())]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant documents its fields")]
pub enum LaunchError {
    /// A variable's value is malformed or out of range. `expected` describes a good one.
    #[non_exhaustive]
    BadValue { variable: &'static str, value: String, expected: String },

    /// The launcher needs a variable that is not set. `meaning` is what it holds, such as "the rank".
    #[non_exhaustive]
    Missing { launcher: Launcher, variable: &'static str, meaning: &'static str },

    /// `RANK` or `WORLD_SIZE` differs from the launcher's `actual` value.
    #[non_exhaustive]
    Contradiction { launcher: Launcher, variable: &'static str, value: String, actual: u32 },

    /// This is the shell of a Slurm allocation, in which no ranks have been started.
    #[non_exhaustive]
    AllocationShell,

    /// A Kubeflow pod is to run `value` processes, but torchrun did not start this one.
    #[non_exhaustive]
    PodWithoutTorchrun { value: String },

    /// No launcher has this name.
    #[non_exhaustive]
    UnknownLauncher { name: String },

    /// A host list is malformed or too long. `problem` says how.
    #[non_exhaustive]
    BadHostList { list: String, problem: String },

    /// The setting `key` differs from the launcher's `actual` value.
    #[non_exhaustive]
    StatedOtherwise { launcher: Launcher, key: &'static str, stated: u32, actual: u32 },

    /// The `evidence` shows that the ranks do not fill the nodes in order. `local_world` is the
    /// number of ranks on this node, if the launcher gives it.
    #[non_exhaustive]
    NotEvenBlocks { evidence: String, local_world: Option<u32> },

    /// The `evidence` shows that the stated hosts are not those of this launch.
    #[non_exhaustive]
    WrongHosts { evidence: String },

    /// This process has no GPU of its own, for the reason that the finding gives.
    #[non_exhaustive]
    NoDevice { finding: Finding },

    /// The cluster that the variables describe is invalid.
    #[error(transparent)]
    Mesh(#[from] MeshError),

    /// `variable` shows that this pod is one of a group, but no launcher has given it a rank.
    #[non_exhaustive]
    PodOfGroup { variable: &'static str },
}

const OR_ANOTHER_LAUNCHER: &str = ", or name another launcher in MESHPLAN_LAUNCHER";

impl LaunchError {
    /// The cause, the fix, the settings and the numbers, each apart.
    pub fn diagnostic(&self) -> Diagnostic {
        match self {
            Self::BadValue { variable, value, expected } => {
                let other = if variable.starts_with("MESHPLAN") { "" } else { OR_ANOTHER_LAUNCHER };
                Diagnostic::new(format!("{variable} is {}, but must be {expected}", quoted(value)))
                    .with_fix(format!("correct it{other}"))
            }
            Self::Missing { launcher, variable, meaning } => Diagnostic::new(format!(
                "{variable} is not set, and the {launcher} launcher needs it for {meaning}"
            ))
            .with_fix(format!("export it on every rank{OR_ANOTHER_LAUNCHER}")),
            Self::Contradiction { launcher, variable, value, actual } => Diagnostic::new(format!(
                "{variable} is {}, but {launcher} says {actual}",
                quoted(value)
            ))
            .with_fix(format!(
                "unset {variable}, or set MESHPLAN_LAUNCHER to {launcher} or env to choose"
            ))
            .with_size("actual", *actual),
            Self::AllocationShell => Diagnostic::new(
                "SLURM_JOB_ID is set, but this is the shell of an allocation and no job step",
            )
            .with_fix(
                "start the ranks with srun, torchrun or mpirun, or set MESHPLAN_LAUNCHER=single to \
                 run one process",
            ),
            Self::PodWithoutTorchrun { value } => Diagnostic::new(format!(
                "PET_NPROC_PER_NODE is {}, so RANK counts pods and not processes",
                quoted(value)
            ))
            .with_fix(
                "start the program with torchrun, or set MESHPLAN_LAUNCHER=env if RANK and \
                 WORLD_SIZE are right",
            ),
            Self::PodOfGroup { variable } => Diagnostic::new(format!(
                "{variable} is set, so this pod is one of a group, but nothing gives this process a rank"
            ))
            .with_fix(
                "start the program with torchrun, export RANK and WORLD_SIZE, or set \
                 MESHPLAN_LAUNCHER=single if each pod is to run alone",
            ),
            Self::UnknownLauncher { name } => {
                Diagnostic::new(format!("unknown launcher {}", quoted(name)))
                    .with_fix(suggest(name, Launcher::names()))
            }
            Self::BadHostList { list, problem } => {
                Diagnostic::new(format!("host list {}: {problem}", quoted(list)))
                    .with_fix("write it like a,b or gpu[08-11]*8")
                    .about("hosts")
            }
            Self::StatedOtherwise { launcher, key: name, stated, actual } => {
                let source = match launcher {
                    Launcher::Single => "no launcher was found, which",
                    _ => launcher.name(),
                };
                Diagnostic::new(message!("{} is {stated}, but {source} says {actual}", key(*name)))
                    .with_fix("launch the job as stated, or plan for this launch")
                    .with_size("stated", *stated)
                    .with_size("actual", *actual)
            }
            Self::NotEvenBlocks { evidence, local_world } => {
                let mut fix = message!("list each rank's host in {}", key("hosts"));
                if local_world.is_none() {
                    fix = message!("{}, or set {}", fix, key("ranks_per_node"));
                }
                Diagnostic::new(format!(
                    "the ranks do not fill the nodes in even blocks ({evidence}), and one process \
                     cannot see where the others are"
                ))
                .with_fix(fix)
            }
            Self::WrongHosts { evidence } => Diagnostic::new(message!(
                "{} does not match this launch ({evidence})",
                key("hosts")
            ))
            .with_fix("list each rank's real host, in rank order"),
            Self::NoDevice { finding } => finding.diagnostic().clone(),
            Self::Mesh(error) => error.diagnostic(),
        }
    }
}

impl From<LaunchError> for Diagnostic {
    fn from(error: LaunchError) -> Self {
        error.diagnostic()
    }
}
