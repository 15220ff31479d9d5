//! Heartbeats. Each carries the rank's position: a value of the caller's that says how far the rank
//! has got. After a failure, one rank asks all for their present position, and falls back on the
//! last heartbeat of any that does not reply.

use std::time::{Duration, Instant};

use mesh::Rank;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{JsonStore, Participant, Result};

const LONGEST_PERIOD: Duration = Duration::from_secs(10);
/// A rank that does not reply is dead once it has missed this many beats.
const MISSED_BEATS: u32 = 3;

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
    /// It has missed several heartbeats, for this long.
    Dead(Duration),
    /// It did not reply, but its last heartbeat is only this old.
    Unknown(Duration),
    /// It has no heartbeat: it closed or dropped its mesh, or died before its first.
    Gone,
}

#[derive(Serialize, Deserialize)]
struct Beat<Position> {
    /// The time since the ranks agreed. They did that together, so no clocks need to match.
    at: Duration,
    host: Option<String>,
    position: Position,
}

/// One rank's heartbeat.
pub struct Heartbeat {
    store: JsonStore,
    rank: Rank,
    world: u32,
    host: Option<String>,
    started: Instant,
    period: Duration,
    /// When the next beat is due, and `None` once this rank has left.
    next_beat: Mutex<Option<Duration>>,
}

impl Heartbeat {
    /// Beats into `store`, so often that a dead rank has missed several beats by the time that
    /// `deadline` runs out for the others.
    pub fn new(store: JsonStore, participant: &Participant, deadline: Duration) -> Self {
        Self {
            store,
            rank: participant.rank,
            world: participant.world,
            host: participant.host.clone(),
            started: Instant::now(),
            period: (deadline / 8).clamp(poll_interval(participant.world), LONGEST_PERIOD),
            next_beat: Mutex::new(Some(Duration::ZERO)),
        }
    }

    /// How long a rank sleeps between two looks at the store.
    pub fn poll_interval(&self) -> Duration {
        poll_interval(self.world)
    }

    /// How long ranks get to [reply](Self::reply).
    pub fn reply_window(&self) -> Duration {
        2 * self.poll_interval() + Duration::from_millis(300)
    }

    /// Writes a beat if one is due. Returns `false` once this rank has [stopped](Self::stop).
    pub fn beat<Position: Serialize>(&self, position: impl FnOnce() -> Position) -> bool {
        let mut next_beat = self.next_beat.lock();
        let is_due = next_beat.is_some_and(|due| self.started.elapsed() >= due);
        if is_due && self.write(&beat_key(self.rank), position()) {
            *next_beat = Some(self.started.elapsed() + self.period);
        }
        next_beat.is_some()
    }

    /// Tells the rank that [collects](Self::collect) where this one is. Returns whether it has.
    pub fn reply(&self, position: impl Serialize) -> bool {
        self.next_beat.lock().is_some() && self.write(&reply_key(self.rank), position)
    }

    /// Removes the heartbeat, so that this rank counts as gone and not as dead.
    pub fn stop(&self) {
        if self.next_beat.lock().take().is_some() {
            self.store.remove(&beat_key(self.rank));
        }
    }

    /// The status of every rank. The others must have been asked to [reply](Self::reply).
    pub fn collect<Position: DeserializeOwned>(
        &self,
        own_position: impl Fn() -> Position,
    ) -> Result<Vec<RankStatus<Position>>> {
        let start = Instant::now();
        let status = |rank| {
            if rank == self.rank {
                let state = RankState::Alive(own_position());
                return Ok(RankStatus { host: self.host.clone(), state });
            }
            match self.wait_for_reply(rank, start)? {
                Some(Beat { host, position, .. }) => {
                    Ok(RankStatus { host, state: RankState::Alive(position) })
                }
                None => self.status_from_last_beat(rank),
            }
        };
        (0..self.world).map(Rank).map(status).collect()
    }

    fn wait_for_reply<Position: DeserializeOwned>(
        &self,
        rank: Rank,
        asked: Instant,
    ) -> Result<Option<Beat<Position>>> {
        loop {
            let left = self.reply_window().saturating_sub(asked.elapsed());
            // In short waits, so that this rank's other threads get to use the store.
            let reply = self.store.get(&reply_key(rank), left.min(self.poll_interval()))?;
            if reply.is_some() || left.is_zero() {
                return Ok(reply);
            }
        }
    }

    fn status_from_last_beat<Position: DeserializeOwned>(
        &self,
        rank: Rank,
    ) -> Result<RankStatus<Position>> {
        let Some(beat) = self.store.get::<Beat<Position>>(&beat_key(rank), Duration::ZERO)? else {
            return Ok(RankStatus { host: None, state: RankState::Gone });
        };
        let silence = self.started.elapsed().saturating_sub(beat.at);
        let is_dead = silence >= MISSED_BEATS * self.period + self.reply_window();
        let state = if is_dead { RankState::Dead(silence) } else { RankState::Unknown(silence) };
        Ok(RankStatus { host: beat.host, state })
    }

    fn write(&self, key: &str, position: impl Serialize) -> bool {
        let beat = Beat { at: self.started.elapsed(), host: self.host.clone(), position };
        self.store.set(key, &beat).is_ok()
    }
}

fn beat_key(rank: Rank) -> String {
    format!("pulse/{rank}")
}

fn reply_key(rank: Rank) -> String {
    format!("answer/{rank}")
}

/// Larger worlds look at the store less often, which bounds its load.
fn poll_interval(world: u32) -> Duration {
    Duration::from_millis(50) * world.div_ceil(128).min(128)
}
