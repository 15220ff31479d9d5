//! Why input was refused.

use std::io;

use mesh::text::quoted;

use crate::Source;

/// A file or setting that cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum TopoError {
    /// The file cannot be opened or read.
    #[error("cannot read {file}: {reason}")]
    #[non_exhaustive]
    Unreadable {
        /// Its name.
        file: String,
        /// The system's reason.
        reason: io::Error,
    },
    /// The file is cut, foreign, malformed or over a limit.
    #[error("{at}: {problem}")]
    #[non_exhaustive]
    Malformed {
        /// Its name and line.
        at: Source,
        /// What was found and what was expected.
        problem: String,
    },
    /// The file was read, but does not say which GPUs a node has.
    #[error(
        "{file} does not show a node's GPUs; use the file that NCCL_TOPO_DUMP_FILE=topo.xml \
         writes, or the output of `nvidia-smi topo -m`"
    )]
    #[non_exhaustive]
    NoGpus {
        /// Its name.
        file: String,
    },
    /// A variable or version has a value that NCCL would not understand.
    #[error("{name} is {}; expected {expected}", quoted(value))]
    #[non_exhaustive]
    BadSetting {
        /// The variable, or words for what else it is.
        name: String,
        /// Its value.
        value: String,
        /// What would be understood.
        expected: String,
    },
}

impl TopoError {
    pub(crate) fn malformed(at: Source, problem: impl Into<String>) -> Self {
        Self::Malformed { at, problem: problem.into() }
    }

    pub(crate) fn setting(name: &str, value: &str, expected: impl Into<String>) -> Self {
        Self::BadSetting { name: name.into(), value: value.into(), expected: expected.into() }
    }
}
