//! Whether a mesh has failed. The crate `rendezvous` has the protocol, and this runs it on threads.

mod hang_analysis;
mod position;

use std::{
    process,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
        mpsc::{self, Receiver},
    },
    time::Duration,
};

use mesh::Rank;
use parking_lot::Mutex;
pub(crate) use position::Position;
use rendezvous::{Generation, Monitor, Voter, block_on, spawn};

use crate::{CommError, CommErrorKind, error::BuildError, error::Result, route::Route};

const DEPARTED: &str = "dropped its mesh";
/// How long dropping a mesh waits to tell the others that this rank has left, or will not regroup.
const DROP_BOUND: Duration = Duration::from_secs(1);

pub struct Health {
    monitor: Monitor<Position>,
    generation: Arc<Generation>,
    deadline_nanos: AtomicU64,
}

/// The thread that watches the mesh, and votes once it has failed. Dropping this ends it.
pub(crate) struct Background {
    health: Arc<Health>,
    voter: Arc<Voter>,
    /// It gives nothing if the mesh never fails, or cannot regroup.
    successor: Mutex<Receiver<Result<Generation>>>,
    process: u32,
}

impl Health {
    pub(crate) fn new(generation: Generation, routes: Arc<[Route]>) -> Arc<Self> {
        let (rank, generation) = (generation.participant().rank, Arc::new(generation));
        let monitor = Monitor::new(&generation, move |error, statuses| {
            hang_analysis::explain(error, statuses, rank, &routes)
        });
        let deadline_nanos = AtomicU64::new(u64::MAX);
        Arc::new(Self { monitor, generation, deadline_nanos })
    }

    pub(crate) fn watch_in_background(self: &Arc<Self>) -> Result<Background> {
        let voter = Arc::new(Voter::new(Arc::clone(&self.generation)));
        let (sender, receiver) = mpsc::channel();
        let (health, its_voter) = (Arc::clone(self), Arc::clone(&voter));
        spawn("meshplan-monitor", move || {
            let Health { monitor, generation, .. } = &*health;
            block_on(monitor.watch());
            let Some(failure) = monitor.failure().filter(|_| !monitor.has_left()) else { return };
            tracing::debug!(rank = health.rank().0, error = %failure, "the mesh aborts");
            if generation.can_regroup() {
                let _ = sender.send(block_on(its_voter.vote(failure)));
            }
        })?;
        let (health, successor) = (Arc::clone(self), Mutex::new(receiver));
        Ok(Background { health, voter, successor, process: process::id() })
    }

    pub(crate) fn generation(&self) -> &Generation {
        &self.generation
    }

    /// Kept up to date by the back end's own thread, never by a caller.
    #[inline]
    pub(crate) fn position(&self) -> &Mutex<Position> {
        &self.monitor.position
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.monitor.failure().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Fails the mesh on every rank, and returns the first failure, which may be an earlier one.
    pub(crate) fn fail(&self, error: CommError) -> CommError {
        if self.monitor.has_left() {
            return self.monitor.stop(error);
        }
        block_on(self.monitor.fail(error))
    }

    /// Fails the mesh because this rank did `what`.
    pub(crate) fn quit(&self, what: &str) {
        self.fail(self.own_fault(what));
    }

    /// Ends the heartbeat without failing the others, who may be finishing their last collective.
    pub(crate) fn leave(&self, patience: Duration) {
        block_on(self.monitor.leave(patience));
    }

    /// Leaves, and fails the mesh on this rank alone.
    pub(crate) fn depart(&self) {
        self.leave(DROP_BOUND);
        self.monitor.stop(self.own_fault(DEPARTED));
    }

    #[cfg(feature = "mpi")]
    pub(crate) fn has_departed(&self) -> bool {
        self.monitor.failure() == Some(&self.own_fault(DEPARTED))
    }

    fn own_fault(&self, what: &str) -> CommError {
        CommError::new(CommErrorKind::RankFailed, format!("rank {} {what}", self.rank()))
            .with_ranks([self.rank()])
    }

    fn rank(&self) -> Rank {
        self.generation.participant().rank
    }

    /// The deadline of collectives at this moment.
    #[inline]
    pub(crate) fn deadline(&self) -> Duration {
        Duration::from_nanos(self.deadline_nanos.load(Ordering::Relaxed))
    }

    pub(crate) fn set_deadline(&self, deadline: Duration) {
        self.deadline_nanos
            .store(deadline.as_nanos().try_into().unwrap_or(u64::MAX), Ordering::Relaxed);
    }
}

impl Background {
    /// Spares the other ranks their wait for this one to regroup.
    pub fn decline(&self) {
        self.voter.decline();
    }

    /// Waits for the ranks to agree on the next generation. The mesh must have failed.
    pub fn regroup(&self, min_replicas: u32, deadline: Duration) -> Result<Generation> {
        self.voter.ask_to_regroup(min_replicas, deadline);
        self.successor.lock().recv().unwrap_or_else(|_| {
            let failure = self.health.check().err();
            let lost = failure.iter().flat_map(CommError::ranks);
            let cause = "the mesh has no replica to spare, so it cannot go on after a failure";
            Err(CommError::new(CommErrorKind::TooFewReplicas, cause)
                .with_fix("restart the job from its last checkpoint")
                .with_ranks(lost)
                .during("regroup", "world"))
        })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        if self.process != process::id() {
            return;
        }
        self.decline();
        self.health.leave(DROP_BOUND);
        if !self.health.monitor.has_left() {
            let _ = self.successor.get_mut().recv_timeout(DROP_BOUND);
        }
    }
}
