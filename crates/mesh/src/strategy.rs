//! The data-parallel strategies.

use std::{fmt, str::FromStr};

use util::parse::Named;

use crate::MeshError;

/// What data-parallel ranks shard, and among whom.
///
/// It parses from its [name](Self::name) and from the names people know (`hsdp`, `fsdp`, `ddp`,
/// `HYBRID_SHARD`, …), in any letter case.
///
/// ```
/// # use meshplan_mesh::*;
/// assert_eq!("HYBRID_SHARD".parse::<Strategy>()?, Strategy::Hybrid);
/// # Ok::<(), MeshError>(())
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Strategy {
    /// Shards everything within a node or domain, and replicates across them.
    #[default]
    Hybrid,
    /// Shards parameters, gradients and optimizer state over all data ranks.
    Full,
    /// Shards gradients and optimizer state over all data ranks.
    Zero2,
    /// [`Zero2`](Self::Zero2) within a node or domain, replicated across them.
    HybridZero2,
    /// Shards optimizer state over all data ranks.
    Zero1,
    /// Shards nothing.
    Replicate,
}

impl Named for Strategy {
    const NAMES: &[(Self, &[&str])] = &[
        (Strategy::Hybrid, &["hybrid", "hsdp", "hybrid_shard", "hybrid-zero3"]),
        (Strategy::Full, &["full", "fsdp", "fsdp2", "full_shard", "zero3"]),
        (Strategy::Zero2, &["zero2", "shard_grad_op"]),
        (Strategy::HybridZero2, &["hybrid-zero2", "_hybrid_shard_zero2"]),
        (Strategy::Zero1, &["zero1"]),
        (Strategy::Replicate, &["replicate", "ddp", "no_shard", "zero0"]),
    ];
}

impl Strategy {
    /// The name used by flags and files.
    pub fn name(self) -> &'static str {
        self.main_name()
    }

    /// Whether it uses both `dp_replicate` and `dp_shard`.
    pub fn is_hybrid(self) -> bool {
        matches!(self, Self::Hybrid | Self::HybridZero2)
    }

    /// The hybrid strategy nearest to this one.
    pub(crate) fn as_hybrid(self) -> Self {
        match self {
            Self::Zero1 | Self::Zero2 | Self::HybridZero2 => Self::HybridZero2,
            _ => Self::Hybrid,
        }
    }

    /// What this strategy amounts to with one replica.
    pub(crate) fn unreplicated(self) -> Self {
        match self {
            Self::Hybrid => Self::Full,
            Self::HybridZero2 => Self::Zero2,
            other => other,
        }
    }
}

impl fmt::Display for Strategy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Strategy {
    type Err = MeshError;

    fn from_str(name: &str) -> Result<Self, MeshError> {
        Self::from_name(name).ok_or_else(|| MeshError::UnknownStrategy { name: name.to_owned() })
    }
}
