//! What a rank's background thread does while the mesh is healthy.
//!
//! Each rank watches the next one that has not left, so the store's load is linear, and a dead rank
//! always has a watcher. Only silence counts, never a rank's progress.

use std::time::Duration;

use mesh::Rank;
use util::{key, message};

use super::{
    Beat, Death, FAILURE, HOST_LEFT, Monitor, NEWS, Progress, ROLL_CALL, beat_key, left_key,
};
use crate::{BuildError, CommError, CommErrorKind, Result, timing::Silence};

/// A frozen node falls silent as a whole, so the ranks beside a late one are watched too, up to this
/// many.
const MAX_NEIGHBOURS: usize = 72;

struct Watch<Position> {
    successor: Rank,
    silence: Silence,
    /// The other ranks of the successor's node, with their counts when it became late.
    neighbours: Option<Vec<(Rank, Option<u64>)>>,
    next_look: Duration,
    has_replied: bool,
    has_host_left: bool,

    /// For how long the store has not answered, and for how long this rank has not moved meanwhile.
    outage: Option<(Silence, Silence, Position)>,
    /// The latest pause of this process that was longer than the limit, and when it ended.
    own_pause: Option<(Duration, Duration)>,
}

impl<Position: Progress> Monitor<Position> {
    /// Sends heartbeats and watches for deaths, until the mesh has failed or this rank has left.
    pub async fn watch(&self) {
        let mut last_round = self.keys.now();
        let mut watch = Watch {
            successor: self.next_after(self.rank()),
            silence: Silence::starting_at(last_round),
            neighbours: None,
            next_look: last_round,
            has_replied: false,
            has_host_left: false,

            outage: None,
            own_pause: None,
        };
        while self.is_watching() {
            let looked = self.look(&mut watch).await;
            let pause = self.keys.since(std::mem::replace(&mut last_round, self.keys.now()));
            if pause >= self.timing.limit.max(Duration::from_secs(5)) {
                watch.own_pause = Some((pause, last_round));
            }
            match looked {
                Ok(()) => watch.outage = None,
                Err(error) => {
                    let mut lost = self.loss_of_store(&mut watch, error);
                    if lost.is_none() {
                        lost = self.generation.failure_at_standbys().await;
                    }
                    if let Some(failure) = lost.filter(|_| self.is_watching()) {
                        self.stop(failure);
                    }
                }
            }
            if self.is_watching() {
                self.keys.sleep(self.timing.poll).await;
            }
        }
        self.publish_late().await;
    }

    fn is_watching(&self) -> bool {
        self.failure().is_none() && !self.has_left()
    }

    async fn look(&self, watch: &mut Watch<Position>) -> Result<()> {
        if self.keys.has(NEWS).await? {
            self.read_news(watch).await?;
        }
        if !self.is_watching() {
            return Ok(());
        }
        self.beat_if_due().await?;
        let mut dead = Vec::new();
        if self.keys.host().rank() == Some(self.rank()) {
            dead = self.disconnected().await?;
        }
        if dead.is_empty() && self.keys.now() >= watch.next_look {
            watch.next_look = self.keys.now() + self.timing.period;
            dead = self.silent(watch).await?;
        }
        if !dead.is_empty() && self.is_watching() {
            let error = self.explained(death(), dead).await;
            self.publish(error).await;
        }
        Ok(())
    }

    async fn read_news(&self, watch: &mut Watch<Position>) -> Result<()> {
        if let Some(failure) = self.keys.peek(FAILURE).await? {
            self.adopt(failure).await;
            return Ok(());
        }
        if !watch.has_replied && self.keys.has(ROLL_CALL).await? {
            self.reply().await?;
            watch.has_replied = true;
        }
        if !watch.has_host_left && self.keys.has(HOST_LEFT).await? {
            watch.has_host_left = true;
            self.participant.confirm_reading(&self.keys, 1, self.timing.limit).await;
        }
        Ok(())
    }

    /// The ranks whose connection has closed though they had not left the mesh.
    pub(super) async fn disconnected(&self) -> Result<Vec<(Rank, Death)>> {
        let mut dead = Vec::new();
        for rank in self.keys.closed_ranks().await? {
            if rank.0 < self.participant.world && !self.keys.has(&left_key(rank)).await? {
                dead.push((rank, Death::Disconnected));
            }
        }
        Ok(dead)
    }

    /// The successor, if it is dead, and those of its node that are too.
    async fn silent(&self, watch: &mut Watch<Position>) -> Result<Vec<(Rank, Death)>> {
        let successor = watch.successor;
        if successor == self.rank() {
            return Ok(Vec::new());
        }
        let asked_at = self.keys.now();
        let silence =
            watch.silence.observe(self.count_of(successor).await?, asked_at, &self.timing);
        if silence < 2 * self.timing.period {
            watch.neighbours = None;
            return Ok(Vec::new());
        }
        if self.keys.has(&left_key(successor)).await? {
            watch.successor = self.next_after(successor);
            watch.silence = Silence::starting_at(self.keys.now());
            watch.neighbours = None;
            return Ok(Vec::new());
        }
        if silence < self.timing.fatal_silence() {
            if watch.neighbours.is_none() {
                watch.neighbours = Some(self.counts_beside(successor).await?);
            }
            return Ok(Vec::new());
        }
        let mut dead = vec![(successor, Death::Silent(silence))];
        for &(rank, count) in watch.neighbours.iter().flatten() {
            if self.count_of(rank).await? == count && !self.keys.has(&left_key(rank)).await? {
                dead.push((rank, Death::Silent(silence)));
            }
        }
        Ok(dead)
    }

    async fn counts_beside(&self, late: Rank) -> Result<Vec<(Rank, Option<u64>)>> {
        let cluster = self.generation.plan().cluster();
        let node = cluster.ranks_on(cluster.node_of(late)?);
        let mut counts = Vec::new();
        for rank in node.filter(|&rank| rank != late && rank != self.rank()).take(MAX_NEIGHBOURS) {
            counts.push((rank, self.count_of(rank).await?));
        }
        Ok(counts)
    }

    async fn count_of(&self, rank: Rank) -> Result<Option<u64>> {
        Ok(self.keys.peek::<Beat>(&beat_key(rank)).await?.map(|beat| beat.count))
    }

    fn next_after(&self, rank: Rank) -> Rank {
        Rank((rank.0 + 1) % self.participant.world)
    }

    /// The failure that a store without an answer means by now, if any.
    fn loss_of_store(&self, watch: &mut Watch<Position>, error: CommError) -> Option<CommError> {
        let (now, position) = (self.keys.now(), self.current_position());
        let fresh = || Silence::starting_at(now);
        let (outage, stuck, latest) =
            watch.outage.get_or_insert_with(|| (fresh(), fresh(), position.clone()));
        let outage = outage.observe(None, now, &self.timing);
        if !position.is_in_a_call() || position != *latest {
            (*stuck, *latest) = (fresh(), position);
        }
        let stuck = stuck.observe(None, now, &self.timing);

        let host = self.keys.host().rank();
        let is_gone = !error.dead_ranks().is_empty();
        let is_lost = match host {
            // The job is ending, and a call that hangs still has its deadline.
            Some(_) if watch.has_host_left => false,
            Some(_) => is_gone || outage >= self.timing.fatal_silence(),
            // Such a store may end before the job does, which harms only a rank that waits in vain.
            None => stuck >= self.timing.fatal_silence(),
        };
        if !is_lost {
            return None;
        }
        let cause = error.diagnostic().cause().clone();
        let others = (0..self.participant.world).map(Rank);
        let unknown = others.filter(|&rank| rank != self.rank() && Some(rank) != host);
        let failure = match (watch.own_pause, host) {
            (Some((pause, ended)), _) if self.keys.since(ended) <= self.timing.limit => {
                held_up(self.rank(), pause).with_facts(cause)
            }
            (_, Some(host)) => {
                let doubt = if is_gone { "" } else { ", or this rank is cut off" };
                let cause = message!("rank {host} is dead{doubt}: {}", cause);
                CommError::new(CommErrorKind::RankFailed, cause)
                    .with_ranks([host])
                    .with_dead([host])
            }
            (_, None) => {
                let cause =
                    message!("a call has not ended, and no rank can be asked why: {}", cause);
                CommError::new(CommErrorKind::Store, cause)
                    .with_fix("check the store's host, and this rank's link to it")
            }
        };
        Some(failure.with_unknown(unknown))
    }
}

/// The roll call adds which ranks are dead.
fn death() -> CommError {
    let fix = message!(
        "see its output and its host; raise {} if it was only paused",
        key("heartbeat_limit")
    );
    CommError::new(CommErrorKind::RankFailed, "the mesh has lost a rank").with_fix(fix)
}

fn held_up(own: Rank, pause: Duration) -> CommError {
    let seconds = pause.as_secs_f64();
    let cause =
        format!("rank {own} was held up for {seconds:.1} s, so the others took it for dead");
    let fix = message!("raise {} if it was paused on purpose", key("heartbeat_limit"));
    CommError::new(CommErrorKind::RankFailed, cause).with_fix(fix).with_ranks([own])
}
