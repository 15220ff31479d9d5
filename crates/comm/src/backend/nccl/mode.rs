//! How the communicators are run, given NCCL's release and its variables.

use mesh::{Finding, Severity};
use nccl_sys::Version;
use rendezvous::agree::{Field, Fields};
use topo::Settings;
use util::text::shown;

use crate::{CommError, error::BuildError, error::Result};

/// Variables that choose algorithms, transports or buffer sizes, on which the two ends of a
/// connection must agree. Those that name a host's own devices or files may differ.
const SHARED_SETTINGS: &[&str] = &[
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_COLLNET_ENABLE",
    "NCCL_COMM_BLOCKING",
    "NCCL_CROSS_NIC",
    "NCCL_CUMEM_ENABLE",
    "NCCL_IB_DISABLE",
    "NCCL_IB_QPS_PER_CONNECTION",
    "NCCL_LAUNCH_ORDER_IMPLICIT",
    "NCCL_LL128_BUFFSIZE",
    "NCCL_LL_BUFFSIZE",
    "NCCL_MAX_CTAS",
    "NCCL_MAX_NCHANNELS",
    "NCCL_MIN_CTAS",
    "NCCL_MIN_NCHANNELS",
    "NCCL_MNNVL_ENABLE",
    "NCCL_NET",
    "NCCL_NTHREADS",
    "NCCL_NVLS_ENABLE",
    "NCCL_P2P_DISABLE",
    "NCCL_P2P_NET_CHUNKSIZE",
    "NCCL_PROTO",
    "NCCL_PXN_DISABLE",
    "NCCL_RUNTIME_CONNECT",
    "NCCL_SHM_DISABLE",
];

#[derive(Clone, Copy)]
pub(super) struct Mode {
    /// Whether a collective call launches on its caller's thread. From 2.23 that is ten times
    /// faster, and from 2.22 an abort can end a blocked call before it frees the communicator.
    /// Older releases launch on the caller's thread anyway, except to connect.
    pub blocking: bool,
    /// Whether the user has asked for collectives to overlap.
    pub overlap: bool,
    /// Whether NCCL starts the kernels of different communicators in the order of their calls.
    pub ordered_by_nccl: bool,
}

impl Mode {
    pub fn new(version: Version, settings: &Settings, overlap: bool) -> Self {
        // A variable overrides the config.
        let ordered_by_nccl = match switch(settings, "NCCL_LAUNCH_ORDER_IMPLICIT") {
            Some(is_on) => is_on && version >= Version::LAUNCH_ORDER,
            None => overlap && version >= Version::LAUNCH_ORDER_IN_CONFIG,
        };
        let blocking =
            version >= Version::GROUPED_ABORT && switch(settings, "NCCL_COMM_BLOCKING").is_none();
        Self { blocking, overlap, ordered_by_nccl }
    }

    /// Whether events must make each collective wait for the one before it.
    #[inline]
    pub fn chains_streams(self) -> bool {
        !self.overlap && !self.ordered_by_nccl
    }

    pub fn finding(self, version: Version) -> Option<Finding> {
        if !self.overlap || self.ordered_by_nccl {
            return None;
        }
        let message = format!(
            "collectives may overlap, and NCCL {version} does not order their kernels; as in PyTorch, \
             they can then deadlock if they do not all fit on the GPU at once"
        );
        let fix = if version >= Version::LAUNCH_ORDER {
            "set NCCL_LAUNCH_ORDER_IMPLICIT=1"
        } else {
            "use NCCL 2.31 or newer, or keep the sum of the communicators' `max_ctas` well below the GPU's multiprocessors"
        };
        Some(Finding::new(Severity::Note, "unordered-overlap", message, fix))
    }
}

/// Refuses what would defeat the deadlines of init and split.
pub(super) fn check(settings: &Settings) -> Result<()> {
    if switch(settings, "NCCL_COMM_BLOCKING") == Some(true) {
        return Err(CommError::invalid("NCCL_COMM_BLOCKING makes NCCL wait without a deadline")
            .with_fix("unset it, in nccl.conf too"));
    }
    Ok(())
}

/// The variables that must be the same on every rank.
pub(super) fn shared_settings(settings: &Settings) -> Fields {
    let field =
        |&name: &&str| Some((Field::Variable(name.to_owned()), shown(settings.get(name)?.trim())));
    SHARED_SETTINGS.iter().filter_map(field).collect()
}

fn switch(settings: &Settings, name: &str) -> Option<bool> {
    match settings.get(name)?.trim() {
        "0" => Some(false),
        "1" => Some(true),
        _ => None,
    }
}
