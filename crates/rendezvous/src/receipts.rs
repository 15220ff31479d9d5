//! A store inside the job ends with its host, so that rank may leave only when the others have read
//! what they need. Each says so with a receipt: a number under its rank, which only grows.

use std::time::Duration;

use mesh::Rank;
use parking_lot::Mutex;

use crate::{JsonStore, Participant, Result, timing::timeout_scale};

const POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The receipts that this process waits for before it ends its stores.
#[derive(Default)]
pub(crate) struct Receipts(Mutex<Vec<Expected>>);

struct Expected {
    keys: JsonStore,
    own: Rank,
    world: u32,
    number: u64,
    until: Duration,
}

/// How long the host waits after a failure, when some receipts may never come.
pub(crate) fn patience_after_failure(world: u32) -> Duration {
    Duration::from_secs(1) * timeout_scale(world)
}

impl Participant {
    /// Says that this rank has read `keys` up to `number`. If it is the host, it will instead wait
    /// for the others to say so, at most until `patience` from now has passed.
    pub(crate) async fn confirm_reading(&self, keys: &JsonStore, number: u64, patience: Duration) {
        match keys.host().last_to_leave() {
            Some(host) if host == self.rank => {
                let until = keys.now().saturating_add(patience);
                let keys = keys.retry_for(patience);
                let mut all = self.receipts.0.lock();
                all.retain(|other| {
                    other.keys.prefix() != keys.prefix() && other.until > keys.now()
                });
                all.push(Expected { keys, own: self.rank, world: self.world, number, until });
            }
            // Without it, the host only waits longer.
            Some(_) => _ = keys.retry_for(Duration::ZERO).set(&key(self.rank), &number).await,
            None => {}
        }
    }
}

impl Receipts {
    pub async fn wait(&self) {
        let all = std::mem::take(&mut *self.0.lock());
        for expected in all {
            let _ = expected.wait().await;
        }
    }
}

impl Expected {
    async fn wait(&self) -> Result<()> {
        for rank in (0..self.world).map(Rank).filter(|&rank| rank != self.own) {
            while self.keys.now() < self.until
                && self.keys.peek::<u64>(&key(rank)).await? < Some(self.number)
                && !self.keys.closed_ranks().await?.contains(&rank)
            {
                self.keys.sleep(POLL_INTERVAL).await;
            }
        }
        Ok(())
    }
}

fn key(rank: Rank) -> String {
    format!("receipt/{rank}")
}
