//! Ending a join early, from another thread.

use std::sync::{Arc, OnceLock};

use mesh::Rank;

use crate::{BuildError, CommError, CommErrorKind};

/// Ends every wait of one rank's join, and of the exchanges that follow it. Clones share their state.
#[derive(Clone, Debug, Default)]
pub struct Interrupt(pub(crate) Arc<OnceLock<CommError>>);

impl Interrupt {
    /// The ranks that wait with this one are told that `rank` was interrupted.
    pub fn trigger(&self, rank: Rank) {
        let error =
            CommError::new(CommErrorKind::RankFailed, format!("rank {rank} was interrupted"));
        let _ = self.0.set(error.with_ranks([rank]));
    }
}
