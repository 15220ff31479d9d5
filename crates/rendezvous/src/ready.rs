//! The last step of opening: no rank starts work on a mesh that another could not open.

use std::time::{Duration, Instant};

use mesh::Rank;
use util::{key, message};

use crate::{
    BuildError, CommError, CommErrorKind, JsonStore, Result,
    exchange::{GRACE, POLL_INTERVAL},
    store::timeout_scale,
};

/// Returns once every rank has called it, or as soon as `health` gives an error. A timeout blames
/// no rank, since only the heartbeats can tell a dead rank from a slow one.
pub fn wait_until_all_ready(
    store: &JsonStore,
    rank: Rank,
    world: u32,
    deadline: Duration,
    health: impl Fn() -> Result<()>,
) -> Result<()> {
    let start = Instant::now();
    let store = store.retry_for(deadline);
    let wait_for = |sender: u32, name: &str, limit: Duration| loop {
        // Looked at before the key: a failure that follows rank 0's signal belongs to the open mesh.
        let healthy = health();
        if store.get::<()>(name, POLL_INTERVAL * timeout_scale(world))?.is_some() {
            store.remove(name);
            return Ok(());
        }
        healthy?;
        if start.elapsed() >= limit {
            let cause = format!("rank {sender} did not finish opening within {deadline:?}");
            let fix = message!("see its log, or raise {}", key("open_deadline"));
            return Err(CommError::new(CommErrorKind::Timeout, cause).with_fix(fix));
        }
    };
    if rank != Rank(0) {
        store.set(&format!("ready/{rank}"), &())?;
        return wait_for(0, &format!("go/{rank}"), deadline.saturating_add(GRACE));
    }
    for other in 1..world {
        wait_for(other, &format!("ready/{other}"), deadline)?;
    }
    health()?;
    (1..world).try_for_each(|other| store.set(&format!("go/{other}"), &()))
}
