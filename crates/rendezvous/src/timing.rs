//! How often ranks ask the store, and how they count another rank's silence.

use std::time::Duration;

use crate::{BuildError, CommError, Result};

/// How long a rank may be silent before it is taken for dead, unless the options say otherwise.
pub const DEFAULT_HEARTBEAT_LIMIT: Duration = Duration::from_secs(30);
/// One request to a store may take this long, so a shorter limit could not be kept.
const SHORTEST_HEARTBEAT_LIMIT: Duration = Duration::from_secs(1);

/// Refuses a heartbeat limit that living ranks could not keep.
pub fn check_heartbeat_limit(limit: Duration) -> Result<()> {
    if limit >= SHORTEST_HEARTBEAT_LIMIT {
        return Ok(());
    }
    let cause = util::message!("{} is {limit:?}", util::key("heartbeat_limit"));
    Err(CommError::invalid(cause).with_fix(format!("use at least {SHORTEST_HEARTBEAT_LIMIT:?}")))
}

/// What pauses and timeouts are multiplied by in a large world, which bounds the load on the store.
pub(crate) fn timeout_scale(world: u32) -> u32 {
    world.div_ceil(1024).clamp(1, 16)
}

/// The time between two looks at the store. It grows with the world, so that all ranks together
/// ask at a constant rate.
pub(crate) fn poll_interval(world: u32) -> Duration {
    Duration::from_millis(50) * world.div_ceil(128).clamp(1, 128)
}

/// The times that follow from a world's size and its heartbeat limit.
#[derive(Clone, Copy)]
pub(crate) struct Timing {
    pub limit: Duration,
    /// The time between two heartbeats.
    pub period: Duration,
    pub poll: Duration,
}

impl Timing {
    pub fn new(world: u32, limit: Duration) -> Self {
        let period = (5 * poll_interval(world)).min(limit / 10);
        Self { limit, period, poll: poll_interval(world).min(period) }
    }

    /// The silence after which a rank is dead. A rank that pauses for just under the limit is also
    /// silent for the periods before and after its pause.
    pub fn fatal_silence(&self) -> Duration {
        self.limit.saturating_add(4 * self.period)
    }
}

/// For how long a counter of another rank has not changed, by this rank's clock.
#[derive(Clone)]
pub(crate) struct Silence {
    count: Option<u64>,
    looked_at: Duration,
    duration: Duration,
}

impl Silence {
    pub fn starting_at(now: Duration) -> Self {
        Self { count: None, looked_at: now, duration: Duration::ZERO }
    }

    /// Notes the counter's value, if there is one. A long gap between two looks counts only in
    /// part, since whatever held this rank up may have held up the other too.
    pub fn observe(&mut self, count: Option<u64>, now: Duration, timing: &Timing) -> Duration {
        if count.is_some() && count != self.count {
            self.count = count;
            self.duration = Duration::ZERO;
        } else {
            self.duration += now.saturating_sub(self.looked_at).min(timing.limit / 4);
        }
        self.looked_at = now;
        self.duration
    }

    pub fn duration(&self) -> Duration {
        self.duration
    }
}
