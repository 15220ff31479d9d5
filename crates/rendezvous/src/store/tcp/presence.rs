//! Which ranks are connected to our store, and which have lost their connection for good.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::{Duration, Instant},
};

use super::wire::Hello;

/// How long a rank has to connect again.
const RECONNECT_WINDOW: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(super) struct Presence {
    /// The latest connection of every client that has ever been admitted.
    connection_of: HashMap<u64, usize>,
    ranks: HashMap<u32, Connections>,
    /// When ranks lost their last connection, oldest first.
    losses: VecDeque<(Instant, u32)>,
    closed: BTreeSet<u32>,
    has_changed: bool,
}

#[derive(Default)]
struct Connections {
    open: usize,
    last_lost: Option<Instant>,
}

impl Presence {
    pub fn knows(&self, hello: &Hello) -> bool {
        self.connection_of.contains_key(&hello.client)
    }

    pub fn clients(&self) -> usize {
        self.connection_of.len()
    }

    /// Returns the client's connection before this one.
    pub fn connect(&mut self, hello: &Hello, connection: usize) -> Option<usize> {
        self.ranks.entry(hello.rank).or_default().open += 1;
        self.has_changed |= self.closed.remove(&hello.rank);
        self.connection_of.insert(hello.client, connection)
    }

    pub fn disconnect(&mut self, rank: u32, now: Instant) {
        let connections = self.ranks.entry(rank).or_default();
        connections.open -= 1;
        if connections.open == 0 {
            connections.last_lost = Some(now);
            self.losses.push_back((now, rank));
        }
    }

    /// The ranks that have stayed away, if they are not the same as at the last call.
    pub fn changed_closed_ranks(&mut self, now: Instant) -> Option<&BTreeSet<u32>> {
        while let Some(&(lost, rank)) = self.losses.front()
            && now.duration_since(lost) >= RECONNECT_WINDOW
        {
            self.losses.pop_front();
            let connections = &self.ranks[&rank];
            if connections.open == 0 && connections.last_lost == Some(lost) {
                self.has_changed |= self.closed.insert(rank);
            }
        }
        std::mem::take(&mut self.has_changed).then_some(&self.closed)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_rank_that_stays_away_for_a_second_is_closed() {
        let (mut presence, start) = (Presence::default(), Instant::now());
        let at = |millis| start + Duration::from_millis(millis);
        let hello = Hello { token: 0, rank: 3, client: 7 };
        assert_eq!(presence.connect(&hello, 10), None);
        presence.disconnect(3, at(0));
        assert_eq!(presence.connect(&hello, 11), Some(10));
        presence.disconnect(3, at(900));
        assert_eq!(presence.changed_closed_ranks(at(1800)), None);
        assert_eq!(presence.changed_closed_ranks(at(1900)), Some(&[3].into()));
        assert_eq!(presence.changed_closed_ranks(at(2000)), None);
        presence.connect(&hello, 12);
        assert_eq!(presence.changed_closed_ranks(at(2100)), Some(&[].into()));
    }
}
