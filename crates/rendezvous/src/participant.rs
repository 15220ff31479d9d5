//! One rank at a store.

use std::{sync::Arc, time::Duration};

use mesh::{Cluster, Rank};
use parking_lot::Mutex;

use crate::{Exchange, JsonStore, Phase, join::HOSTS, receipts::Receipts};

/// One rank at a store. All ranks must take part in its exchanges in one order.
pub struct Participant {
    /// This rank.
    pub rank: Rank,
    /// The world size as this rank knows it.
    pub world: u32,
    /// This rank's host name, which is known only in a joined job.
    pub host: Option<String>,
    pub(crate) hosts: HostNames,
    pub(crate) receipts: Arc<Receipts>,
    pub(crate) state: Mutex<State>,
}

pub(crate) struct State {
    /// Once the ranks have met, keys that no other job has used.
    pub keys: JsonStore,
    /// The number of the next round; `None` until the ranks have met.
    pub next_round: Option<u64>,
    /// Keys to remove once all ranks are known to be in a later round, with their scopes.
    pub old_outcomes: Vec<JsonStore>,
    pub old_check_in: Option<JsonStore>,
}

/// Where to learn the host of a rank that does not answer.
#[derive(Clone, Default)]
pub(crate) enum HostNames {
    #[default]
    Unknown,
    /// What the launcher says.
    Launched(Arc<launch::Launch>),
    /// The nodes' names are under [`HOSTS`] among these keys.
    Stored(Cluster, JsonStore),
}

impl Participant {
    /// At a store that may hold keys of earlier jobs.
    pub fn new(store: JsonStore, rank: Rank, world: u32) -> Self {
        let state =
            State { keys: store, next_round: None, old_outcomes: Vec::new(), old_check_in: None };
        let (hosts, receipts) = Default::default();
        Self { rank, world, host: None, hosts, receipts, state: Mutex::new(state) }
    }

    /// This rank's part in an exchange that starts now.
    pub fn exchange(&self, phase: Phase, deadline: Duration) -> Exchange<'_> {
        Exchange::new(self, phase, deadline)
    }

    /// The same process as `rank` of `world`, with `keys` that all those ranks have and no other.
    pub(crate) fn moved(&self, keys: JsonStore, rank: Rank, world: u32) -> Self {
        let moved = Self::new(keys, rank, world);
        moved.state.lock().next_round = Some(0);
        Self { host: self.host.clone(), receipts: Arc::clone(&self.receipts), ..moved }
    }

    /// The same rank, for exchanges under `name` that do not count among this participant's.
    pub(crate) fn nested(&self, name: &str) -> Self {
        let mut nested = self.moved(self.keys().scoped(name), self.rank, self.world);
        nested.hosts = self.hosts.clone();
        let (mut outer, inner) = (self.state.lock(), nested.state.get_mut());
        inner.old_outcomes = std::mem::take(&mut outer.old_outcomes);
        inner.old_check_in = outer.old_check_in.take();
        nested
    }

    pub(crate) fn keys(&self) -> JsonStore {
        self.state.lock().keys.clone()
    }

    /// The hosts of `ranks`, as far as they are known.
    pub(crate) async fn hosts_of(&self, ranks: &[Rank]) -> Vec<String> {
        match &self.hosts {
            HostNames::Unknown => Vec::new(),
            HostNames::Launched(launch) => launch.hosts_of(ranks),
            HostNames::Stored(cluster, keys) => {
                let names: Vec<String> = keys.peek(HOSTS).await.ok().flatten().unwrap_or_default();
                let name = |&rank| names.get(cluster.node_of(rank).ok()? as usize).cloned();
                ranks.iter().filter_map(name).collect()
            }
        }
    }
}
