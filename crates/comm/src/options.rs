//! Deadlines, the proof's size, and each communicator's configuration.

use std::{collections::BTreeMap, time::Duration};

use crate::{CommError, error::BuildError, error::Result};

/// How to open a mesh. All but the three deadlines must be the same on every rank.
///
/// ```
/// # use meshplan_comm::*;
/// use std::time::Duration;
///
/// let options = OpenOptions::new()
///     .collective_deadline(Duration::from_secs(120))
///     .communicator("dp_replicate", CommunicatorOptions::new().max_ctas(4));
/// ```
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use]
pub struct OpenOptions {
    pub(crate) join_deadline: Duration,
    pub(crate) open_deadline: Duration,
    pub(crate) collective_deadline: Duration,
    pub(crate) heartbeat_limit: Duration,
    pub(crate) proof_bytes: Option<usize>,
    pub(crate) overlap: bool,
    pub(crate) communicators: BTreeMap<String, CommunicatorOptions>,
}

impl OpenOptions {
    /// The defaults.
    pub fn new() -> Self {
        Self {
            join_deadline: Duration::from_secs(600),
            open_deadline: Duration::from_secs(300),
            collective_deadline: Duration::from_secs(600),
            heartbeat_limit: rendezvous::DEFAULT_HEARTBEAT_LIMIT,
            proof_bytes: None,
            overlap: false,
            communicators: BTreeMap::new(),
        }
    }

    /// How long to wait for all ranks to arrive. The default is 10 minutes.
    pub fn join_deadline(self, deadline: Duration) -> Self {
        Self { join_deadline: deadline, ..self }
    }

    /// How long init and the splits may take together. It also bounds each step of the proof, and
    /// closing. The default is 5 minutes.
    pub fn open_deadline(self, deadline: Duration) -> Self {
        Self { open_deadline: deadline, ..self }
    }

    /// How long a collective may take once those before it have ended. The default is 10 minutes.
    pub fn collective_deadline(self, deadline: Duration) -> Self {
        Self { collective_deadline: deadline, ..self }
    }

    /// How long a rank may be silent before the mesh fails, whatever the other deadlines. A thread
    /// of its own sends the heartbeats, so only a rank that is frozen, cut off or dead is silent.
    /// The default is 30 seconds, and the least is 1. Raise it to pause a rank in a debugger.
    pub fn heartbeat_limit(self, limit: Duration) -> Self {
        Self { heartbeat_limit: limit, ..self }
    }

    /// The cap on the proof's large message; 0 moves no data, and checks only ranks and sizes.
    /// The default is 32 MiB on NCCL and 256 KiB on threads and MPI.
    pub fn proof_bytes(self, bytes: usize) -> Self {
        Self { proof_bytes: Some(bytes), ..self }
    }

    /// Lets collectives on different communicators and streams run at the same time, such as a
    /// gather, a scatter and the all-reduce across replicas. By default each waits for the one
    /// issued before it, and on threads and MPI it always does.
    ///
    /// Ranks must still issue their collectives in one order. From 2.31, NCCL is told to start
    /// them in that order. On an older release, [`findings`](crate::OpenMesh::findings) has a note.
    pub fn overlap(self, overlap: bool) -> Self {
        Self { overlap, ..self }
    }

    /// Configures the communicator that serves an axis, view or label.
    pub fn communicator(mut self, name: impl Into<String>, options: CommunicatorOptions) -> Self {
        self.communicators.insert(name.into(), options);
        self
    }
}

impl Default for OpenOptions {
    fn default() -> Self {
        Self::new()
    }
}

/// One communicator's `ncclConfig_t`. What is not set is left to NCCL. The other back ends
/// check these options and then have no use for them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[must_use]
pub struct CommunicatorOptions {
    pub(crate) min_ctas: Option<u32>,
    pub(crate) max_ctas: Option<u32>,
    pub(crate) cga_cluster_size: Option<u32>,
    pub(crate) net_name: Option<String>,
}

impl CommunicatorOptions {
    /// Nothing set.
    pub fn new() -> Self {
        Self::default()
    }

    /// The fewest thread blocks for a kernel: 1 to 64.
    pub fn min_ctas(self, count: u32) -> Self {
        Self { min_ctas: Some(count), ..self }
    }

    /// The most thread blocks for a kernel: 1 to 64. Fewer leave more of the GPU to compute.
    pub fn max_ctas(self, count: u32) -> Self {
        Self { max_ctas: Some(count), ..self }
    }

    /// The thread blocks in a cluster: 0 to 8.
    pub fn cga_cluster_size(self, size: u32) -> Self {
        Self { cga_cluster_size: Some(size), ..self }
    }

    /// The network module, such as `IB` or `Socket`.
    pub fn net_name(self, name: impl Into<String>) -> Self {
        Self { net_name: Some(name.into()), ..self }
    }

    pub(crate) fn check(&self) -> Result<()> {
        for (option, value, least, most) in [
            ("max_ctas", self.max_ctas, 1, 64),
            ("min_ctas", self.min_ctas, 1, self.max_ctas.unwrap_or(64)),
            ("cga_cluster_size", self.cga_cluster_size, 0, 8),
        ] {
            if let Some(value) = value.filter(|value| !(least..=most).contains(value)) {
                return Err(CommError::invalid(format!("{option} is {value}"))
                    .with_fix(format!("use {least} to {most}")));
            }
        }
        if self.net_name.as_ref().is_some_and(|name| name.is_empty() || name.contains('\0')) {
            return Err(CommError::invalid("net_name is empty or holds a NUL")
                .with_fix("use a name such as IB"));
        }
        Ok(())
    }
}
