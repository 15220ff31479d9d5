//! Whether the ranks of an open mesh live, and how its first failure reaches them all.
//!
//! Every rank counts its heartbeats in the store, and [watches](watch) those of the next rank. The
//! first rank to see a failure asks all where they are, in a [roll call](roll_call). The failure is
//! one key, whose first value stands.

mod roll_call;
mod watch;

use std::{
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use mesh::Rank;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    BuildError, CommError, CommErrorKind, DEFAULT_HEARTBEAT_LIMIT, Generation, JsonStore,
    Participant, Result, receipts::patience_after_failure, timing::Timing,
};

/// Set before any of the next three, so that a healthy mesh needs to watch only this one.
const NEWS: &str = "news";
const FAILURE: &str = "failure";
/// The rank that holds the roll call.
const ROLL_CALL: &str = "roll-call";
/// The store's host has left the mesh, so the store may end though nothing is wrong.
const HOST_LEFT: &str = "host-left";

/// How far a rank has got, in the caller's terms.
pub trait Progress: Clone + Default + PartialEq + Serialize + DeserializeOwned {
    /// Whether it is in a call, and so may be waiting for another rank.
    fn is_in_a_call(&self) -> bool;
}

/// What is known of one rank.
pub struct RankStatus<Position> {
    /// Its host name, in a joined job.
    pub host: Option<String>,
    /// Whether it lives.
    pub state: RankState<Position>,
}

/// Whether a rank lives.
pub enum RankState<Position> {
    /// It has replied.
    Alive(Position),
    /// It is dead, frozen or cut off.
    Dead(Death),
    /// It did not reply, but has not been silent for the heartbeat limit.
    Unknown,
    /// It closed or dropped its mesh.
    Gone,
}

/// How a rank is known to be dead.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Death {
    /// Its connection to our store has closed.
    Disconnected,
    /// It has sent no heartbeat for this long.
    Silent(Duration),
}

#[derive(Serialize, Deserialize)]
struct Beat {
    count: u64,
    host: Option<String>,
}

type Explain<Position> = dyn Fn(CommError, &[RankStatus<Position>]) -> CommError + Send + Sync;

/// One rank's view of the health of its mesh.
pub struct Monitor<Position> {
    failure: Arc<OnceLock<CommError>>,
    /// The caller keeps it up to date.
    pub position: Mutex<Position>,
    participant: Arc<Participant>,
    keys: JsonStore,
    generation: Arc<Generation>,
    timing: Timing,
    explain: Box<Explain<Position>>,
    /// The count of the last heartbeat, and when the next is due.
    beats: Mutex<(u64, Duration)>,
    has_left: AtomicBool,
    /// A failure that this rank could not yet write to the store.
    unpublished: Mutex<Option<CommError>>,
}

impl<Position: Progress> Monitor<Position> {
    /// `explain` adds to an error what a roll call has found.
    pub fn new(
        generation: &Arc<Generation>,
        explain: impl Fn(CommError, &[RankStatus<Position>]) -> CommError + Send + Sync + 'static,
    ) -> Self {
        let participant = Arc::clone(&generation.participant);
        let (keys, failure) = (participant.keys(), Arc::default());
        // Exchanges end when the mesh fails.
        participant.state.lock().keys = keys.until(&failure);
        Self {
            failure,
            position: Mutex::default(),
            participant,
            keys,
            generation: Arc::clone(generation),
            timing: generation.timing,
            explain: Box::new(explain),
            beats: Mutex::default(),
            has_left: AtomicBool::new(false),
            unpublished: Mutex::new(None),
        }
    }

    /// The mesh's first failure.
    #[inline]
    pub fn failure(&self) -> Option<&CommError> {
        self.failure.get()
    }

    /// Fails the mesh on every rank, and returns the first failure, which may be an earlier one.
    pub async fn fail(&self, error: CommError) -> CommError {
        if let Some(first) = self.failure() {
            return first.clone();
        }
        // A timeout or a back end's error that names no rank is often caused by another rank.
        let needs_roll_call =
            matches!(error.kind(), CommErrorKind::Timeout | CommErrorKind::Backend)
                && error.ranks().is_empty();
        let error = if needs_roll_call { self.explained(error, Vec::new()).await } else { error };
        self.publish(error).await
    }

    /// Fails the mesh on this rank alone.
    pub fn stop(&self, error: CommError) -> CommError {
        self.failure.get_or_init(|| error).clone()
    }

    /// Ends the heartbeat of a healthy mesh, so that this rank counts as gone and not as dead. A
    /// store that is slow gets up to `patience` to take that.
    pub async fn leave(&self, patience: Duration) {
        if self.failure().is_some() || self.has_left.swap(true, Ordering::AcqRel) {
            return;
        }
        let limit = self.timing.limit.min(DEFAULT_HEARTBEAT_LIMIT);
        let (rank, keys) = (self.rank(), self.keys.retry_for(patience.min(limit)));
        // If the store cannot be told, it has ended or this rank is cut off. Neither can be helped.
        let _ = keys.set(&left_key(rank), &()).await;
        if keys.host().rank() == Some(rank) {
            let _ = announce(&keys, HOST_LEFT, &()).await;
        }
        self.participant.confirm_reading(&keys, 1, limit).await;
        keys.discard(&beat_key(rank)).await;
    }

    /// Whether this rank has [left](Self::leave).
    pub fn has_left(&self) -> bool {
        self.has_left.load(Ordering::Acquire)
    }

    async fn publish(&self, error: CommError) -> CommError {
        if let Some(first) = self.failure() {
            return first.clone();
        }
        // Where the error names no rank, the others are at least told which rank saw it.
        let mut reported = error.clone();
        if error.ranks().is_empty() {
            reported = reported.with_note(&format!("seen by rank {}", self.rank()));
        }
        match announce(&self.keys, FAILURE, &reported).await {
            Ok(first) => self.adopt(if first == reported { error } else { first }).await,
            Err(_) => {
                *self.unpublished.lock() = Some(reported);
                self.stop(error)
            }
        }
    }

    /// Keeps trying, or the others would take this rank for dead and never hear the cause.
    async fn publish_late(&self) {
        let Some(failure) = self.unpublished.lock().take() else { return };
        let start = self.keys.now();
        while self.keys.since(start) < self.timing.limit {
            match announce(&self.keys, FAILURE, &failure).await {
                Ok(first) => return drop(self.adopt(first).await),
                Err(error) if !error.dead_ranks().is_empty() => return,
                Err(_) if self.generation.failure_at_standbys().await.is_some() => return,
                Err(_) => self.keys.sleep(self.timing.poll).await,
            }
        }
    }

    /// The receipt comes first, since the caller may end the process as soon as the mesh has failed.
    async fn adopt(&self, failure: CommError) -> CommError {
        let patience = patience_after_failure(self.participant.world);
        self.participant.confirm_reading(&self.keys, 1, patience).await;
        self.stop(failure)
    }

    async fn beat_if_due(&self) -> Result<()> {
        let count = {
            let (count, due) = &mut *self.beats.lock();
            if self.keys.now() < *due || self.has_left() {
                return Ok(());
            }
            (*count, *due) = (*count + 1, self.keys.now() + self.timing.period);
            *count
        };
        let beat = Beat { count, host: self.participant.host.clone() };
        self.keys.set(&beat_key(self.rank()), &beat).await
    }

    fn rank(&self) -> Rank {
        self.participant.rank
    }

    fn current_position(&self) -> Position {
        self.position.lock().clone()
    }
}

/// Returns the first value that any rank announced under `name`.
async fn announce<T>(keys: &JsonStore, name: &str, value: &T) -> Result<T>
where
    T: Clone + Serialize + DeserializeOwned,
{
    keys.set(NEWS, &()).await?;
    keys.decide(name, value.clone()).await
}

fn beat_key(rank: Rank) -> String {
    format!("beat/{rank}")
}

pub(crate) fn left_key(rank: Rank) -> String {
    format!("left/{rank}")
}
