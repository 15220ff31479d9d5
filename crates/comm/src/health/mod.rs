//! Whether a mesh has failed, and how a failure reaches the other ranks.

mod hang_analysis;
mod position;

use std::{
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicU64, Ordering},
    },
    thread,
    time::{Duration, Instant},
};

use mesh::Rank;
use parking_lot::Mutex;
pub(crate) use position::Position;
use rendezvous::{Heartbeat, JsonStore, spawn};
use serde::{Deserialize, Serialize};
use util::message;

use crate::{CommError, CommErrorKind, error::BuildError, error::Result, route::Route};

/// The key that every rank watches for a failure.
const ALARM: &str = "alarm";
const DEPARTED: &str = "dropped its mesh";

#[derive(Serialize, Deserialize)]
enum Alarm {
    /// This rank saw a failure, and asks every rank for its position before it reports it.
    Analysing(u32),
    Failed(CommError),
}

pub struct Health {
    failure: OnceLock<CommError>,
    store: JsonStore,
    rank: Rank,
    routes: Arc<[Route]>,
    deadline_nanos: AtomicU64,
    /// Kept up to date by the back end's own thread, never by a caller.
    pub(crate) position: Mutex<Position>,
    heartbeat: OnceLock<Heartbeat>,
}

impl Health {
    pub(crate) fn new(store: JsonStore, rank: Rank, routes: Arc<[Route]>) -> Arc<Self> {
        Arc::new(Self {
            failure: OnceLock::new(),
            store,
            rank,
            routes,
            deadline_nanos: AtomicU64::new(u64::MAX),
            position: Mutex::default(),
            heartbeat: OnceLock::new(),
        })
    }

    /// Starts a thread that sends heartbeats, replies to a hang analysis, and adopts another rank's
    /// failure.
    pub(crate) fn listen(self: &Arc<Self>, heartbeat: Heartbeat) -> Result<()> {
        let interval = heartbeat.poll_interval();
        self.heartbeat.get_or_init(|| heartbeat).beat(|| self.current_position());
        let health = Arc::downgrade(self);
        let listener = move || {
            let mut has_replied = false;
            while Weak::upgrade(&health).is_some_and(|health| health.listen_once(&mut has_replied))
            {
                thread::sleep(interval);
            }
        };
        spawn("meshplan-listener", listener).map(drop)
    }

    /// Returns whether to go on listening.
    fn listen_once(&self, has_replied: &mut bool) -> bool {
        let Some(heartbeat) = self.heartbeat.get().filter(|_| self.check().is_ok()) else {
            return false;
        };
        match self.alarm() {
            Ok(Some(Alarm::Failed(failure))) => {
                self.stop(failure);
                false
            }
            Ok(Some(Alarm::Analysing(_))) if !*has_replied => {
                *has_replied = heartbeat.reply(self.current_position());
                true
            }
            _ => heartbeat.beat(|| self.current_position()),
        }
    }

    fn current_position(&self) -> Position {
        self.position.lock().clone()
    }

    #[inline]
    pub(crate) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Fails the mesh on every rank, and returns the first failure, which may be an earlier one.
    pub(crate) fn fail(&self, mut error: CommError) -> CommError {
        if let Err(first) = self.check() {
            return first;
        }
        // A timeout or a back end's error that names no rank is often caused by another rank.
        let needs_analysis =
            matches!(error.kind(), CommErrorKind::Timeout | CommErrorKind::Backend)
                && error.ranks().is_empty();
        if needs_analysis && let Some(heartbeat) = self.heartbeat.get() {
            error = match self.analyse(heartbeat, error) {
                Ok(explained) => explained,
                Err(first) => return self.stop(first),
            };
        }
        // Another rank may have reported the real cause by now.
        if let Ok(Some(Alarm::Failed(first))) = self.alarm() {
            return self.stop(first);
        }
        // Where the error names no rank, the others are at least told which rank saw it.
        let mut reported = error.clone();
        if error.ranks().is_empty() {
            reported = reported.with_note(&format!("seen by rank {}", self.rank));
        }
        // If the store is down too, the other ranks still have their deadlines.
        let _ = self.store.set(ALARM, &Alarm::Failed(reported));
        self.stop(error)
    }

    /// Adds to `error` where the other ranks are, or fails with another rank's report. Only the
    /// first rank to fail asks the others, which keeps the requests linear in the world.
    fn analyse(&self, heartbeat: &Heartbeat, error: CommError) -> Result<CommError> {
        let start = Instant::now();
        let mut is_first = self.store.set_if_absent(ALARM, &Alarm::Analysing(self.rank.0));
        while is_first == Ok(false) && start.elapsed() < 2 * heartbeat.reply_window() {
            self.check()?;
            match self.alarm() {
                Ok(Some(Alarm::Failed(first))) => return Err(first),
                Ok(_) => thread::sleep(heartbeat.poll_interval() / 2),
                Err(store_error) => is_first = Err(store_error),
            }
        }
        Ok(match is_first.and_then(|_| heartbeat.collect(|| self.current_position())) {
            Ok(statuses) => hang_analysis::explain(error, &statuses, self.rank, &self.routes),
            Err(store_error) => error
                .with_facts(message!(
                    "unknown: all other ranks, because {}",
                    store_error.diagnostic().cause()
                ))
                .with_ranks(store_error.ranks()),
        })
    }

    /// Fails the mesh on this rank alone.
    pub(crate) fn stop(&self, error: CommError) -> CommError {
        self.failure
            .get_or_init(|| {
                tracing::debug!(rank = self.rank.0, %error, "the mesh aborts");
                error
            })
            .clone()
    }

    /// Fails the mesh because this rank did `what`.
    pub(crate) fn quit(&self, what: &str) {
        self.fail(self.own_fault(what));
    }

    /// Leaves without failing the others, who may be finishing their last collective.
    pub(crate) fn depart(&self) {
        self.stop_beating();
        self.stop(self.own_fault(DEPARTED));
    }

    #[cfg(feature = "mpi")]
    pub(crate) fn has_departed(&self) -> bool {
        self.failure.get() == Some(&self.own_fault(DEPARTED))
    }

    pub(crate) fn stop_beating(&self) {
        if let Some(heartbeat) = self.heartbeat.get() {
            heartbeat.stop();
        }
    }

    fn own_fault(&self, what: &str) -> CommError {
        CommError::new(CommErrorKind::RankFailed, format!("rank {} {what}", self.rank))
            .with_ranks([self.rank])
    }

    fn alarm(&self) -> Result<Option<Alarm>> {
        self.store.get(ALARM, Duration::ZERO)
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
