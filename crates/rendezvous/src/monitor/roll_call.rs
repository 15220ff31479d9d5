//! After a failure, one rank asks all others where they are. Only the first to fail does so, which
//! keeps the requests linear in the world.

use std::{collections::BTreeMap, time::Duration};

use mesh::Rank;
use serde::{Deserialize, Serialize};
use util::message;

use super::{
    Beat, Death, FAILURE, Monitor, Progress, ROLL_CALL, RankState, RankStatus, announce, beat_key,
    left_key,
};
use crate::{BuildError, CommError, Result};

/// How long our store takes to report a connection that has closed.
const CLOSING_DELAY: Duration = Duration::from_millis(1250);

#[derive(Serialize, Deserialize)]
struct Reply<Position> {
    host: Option<String>,
    position: Position,
}

impl<Position: Progress> Monitor<Position> {
    /// `error` with where the other ranks are, or else another rank's report.
    pub(super) async fn explained(&self, error: CommError, dead: Vec<(Rank, Death)>) -> CommError {
        match self.call_or_wait(&error, &dead).await {
            Ok(explained) => explained,
            Err(store_error) => {
                let dead = dead.iter().map(|&(rank, _)| rank).chain(store_error.dead_ranks());
                let dead = Vec::from_iter(dead);
                let others = (0..self.participant.world).map(Rank);
                let cause = store_error.diagnostic().cause().clone();
                error
                    .with_facts(message!("unknown: all other ranks, because {}", cause))
                    .with_ranks(if dead.is_empty() { store_error.ranks() } else { dead.clone() })
                    .with_unknown(others.filter(|it| *it != self.rank() && !dead.contains(it)))
                    .with_dead(dead)
            }
        }
    }

    pub(super) async fn reply(&self) -> Result<()> {
        let reply =
            Reply { host: self.participant.host.clone(), position: self.current_position() };
        self.keys.set(&reply_key(self.rank()), &reply).await
    }

    async fn call_or_wait(&self, error: &CommError, dead: &[(Rank, Death)]) -> Result<CommError> {
        let start = self.keys.now();
        if announce(&self.keys, ROLL_CALL, &self.rank().0).await? != self.rank().0 {
            self.reply().await?;
            while self.keys.since(start) < 2 * self.reply_window() + CLOSING_DELAY {
                self.beat_if_due().await?;
                if let Some(first) = self.keys.get(FAILURE, self.timing.poll).await? {
                    return Ok(first);
                }
            }
        }
        let statuses = self.call_roll(dead.iter().copied().collect()).await?;
        Ok((self.explain)(error.clone(), &statuses))
    }

    fn reply_window(&self) -> Duration {
        2 * self.timing.poll + Duration::from_millis(300)
    }

    async fn call_roll(
        &self,
        mut dead: BTreeMap<Rank, Death>,
    ) -> Result<Vec<RankStatus<Position>>> {
        let start = self.keys.now();
        let mut window = self.reply_window();
        if self.keys.host().rank().is_some() {
            // A back end often notices a killed rank before our store does.
            window = window.max(CLOSING_DELAY);
        }
        let mut statuses = Vec::new();
        for rank in (0..self.participant.world).map(Rank) {
            let mut wait = Duration::ZERO;
            let status = loop {
                let is_last_look = self.keys.since(start) >= window;
                if let Some(status) = self.status(rank, &dead, wait).await? {
                    break status;
                }
                if !dead.contains_key(&rank) {
                    dead.extend(self.disconnected().await?);
                }
                if is_last_look && !dead.contains_key(&rank) {
                    break self.without_reply(rank, RankState::Unknown).await?;
                }
                self.beat_if_due().await?;
                wait = self.timing.poll;
            };
            statuses.push(status);
        }
        Ok(statuses)
    }

    /// `None` if the rank may yet reply.
    async fn status(
        &self,
        rank: Rank,
        dead: &BTreeMap<Rank, Death>,
        wait: Duration,
    ) -> Result<Option<RankStatus<Position>>> {
        if rank == self.rank() {
            let state = RankState::Alive(self.current_position());
            return Ok(Some(RankStatus { host: self.participant.host.clone(), state }));
        }
        if let Some(&death) = dead.get(&rank) {
            return self.without_reply(rank, RankState::Dead(death)).await.map(Some);
        }
        if let Some(Reply { host, position }) = self.keys.get(&reply_key(rank), wait).await? {
            return Ok(Some(RankStatus { host, state: RankState::Alive(position) }));
        }
        let has_left = self.keys.has(&left_key(rank)).await?;
        Ok(has_left.then_some(RankStatus { host: None, state: RankState::Gone }))
    }

    async fn without_reply(
        &self,
        rank: Rank,
        state: RankState<Position>,
    ) -> Result<RankStatus<Position>> {
        let host = match self.keys.peek::<Beat>(&beat_key(rank)).await? {
            Some(beat) => beat.host,
            None => self.participant.hosts_of(&[rank]).await.pop(),
        };
        Ok(RankStatus { host, state })
    }
}

fn reply_key(rank: Rank) -> String {
    format!("reply/{rank}")
}
