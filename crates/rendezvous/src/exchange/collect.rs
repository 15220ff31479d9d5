//! Writing check-ins to the store, and the leader's collecting of them.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::Duration,
};

use mesh::{MAX_RANKS, Rank};
use serde::{Serialize, de::DeserializeOwned};

use super::CheckIn;
use crate::{JsonStore, Result, timing::timeout_scale};

/// How long the leader waits for one check-in before it looks at its deadline again.
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// Keys for check-ins that the leader would not find under their ranks: the second of a rank that
/// was started twice, or one from beyond the leader's world.
const SPARE_KEYS: u32 = 64;

/// Returns whether the check-in is the one that the leader will find under its rank.
pub(super) async fn submit(
    keys: &JsonStore,
    check_in: &CheckIn<impl Serialize>,
    leaders_world: u32,
) -> Result<bool> {
    let is_first = keys.set_if_absent(&rank_key(check_in.rank), check_in).await?;
    if is_first && check_in.rank < leaders_world {
        return Ok(true);
    }
    for spare in 0..SPARE_KEYS {
        if keys.set_if_absent(&spare_key(spare), check_in).await? {
            break;
        }
    }
    Ok(false)
}

pub(super) fn rank_key(rank: u32) -> String {
    format!("hello/{rank}")
}

fn spare_key(number: u32) -> String {
    format!("spare/{number}")
}

pub(super) struct Collector<'a, Body> {
    keys: &'a JsonStore,
    check_ins: Vec<CheckIn<Body>>,
    nonces: HashSet<String>,
    arrived: BTreeSet<u32>,
    /// How many spare keys have been read.
    spares: u32,
    /// How many check-ins state each world size. The leader's own may be the wrong one.
    votes: BTreeMap<u32, u32>,
}

impl<'a, Body: DeserializeOwned> Collector<'a, Body> {
    pub fn new(keys: &'a JsonStore, world: u32) -> Self {
        Self {
            keys,
            check_ins: Vec::new(),
            nonces: HashSet::new(),
            arrived: BTreeSet::new(),
            spares: 0,
            votes: [(world, 0)].into(),
        }
    }

    /// Collects until all have come, or until told to `stop`.
    pub async fn collect(
        &mut self,
        wait_for_duplicates: Duration,
        mut stop: impl AsyncFnMut() -> Result<bool>,
    ) -> Result<()> {
        let mut next = 0;
        loop {
            if next >= self.world() {
                let wait = if self.world() > 1 { wait_for_duplicates } else { Duration::ZERO };
                self.read_spares(wait).await?;
                if next >= self.world() {
                    // A second leader may have come meanwhile.
                    return stop().await.map(drop);
                }
            }
            if self.read_rank(next, POLL_INTERVAL).await? {
                next += 1;
                continue;
            }
            let stopped = stop().await?;
            self.read_spares(Duration::ZERO).await?;
            // Where a rank came twice, another is often missing, so the count says when all are in.
            if stopped || self.spares > 0 {
                self.read_the_rest(next).await?;
                if stopped || self.check_ins.len() >= self.world() as usize {
                    return Ok(());
                }
            }
        }
    }

    /// The check-ins in rank order, and the ranks without one.
    pub fn result(&mut self) -> (&[CheckIn<Body>], Vec<Rank>) {
        self.check_ins.sort_by_key(|check_in| check_in.rank);
        let missing = (0..self.world()).filter(|rank| !self.arrived.contains(rank));
        (&self.check_ins, missing.map(Rank).collect())
    }

    /// The size that most check-ins state, and the larger in a tie.
    fn world(&self) -> u32 {
        let most = self.votes.iter().max_by_key(|&(_, votes)| votes);
        most.map_or(1, |(&world, _)| world.min(MAX_RANKS))
    }

    async fn read_rank(&mut self, rank: u32, wait: Duration) -> Result<bool> {
        if !self.arrived.contains(&rank) {
            let Some(check_in) = self.keys.get(&rank_key(rank), wait).await? else {
                return Ok(false);
            };
            self.arrived.insert(rank);
            self.add(check_in);
        }
        Ok(true)
    }

    async fn read_the_rest(&mut self, first: u32) -> Result<()> {
        // A mistyped world of millions must not take minutes to search.
        let bound = Duration::from_secs(1) * timeout_scale(self.world());
        let start = self.keys.now();
        for rank in first..self.world() {
            if self.keys.since(start) >= bound {
                break;
            }
            self.read_rank(rank, Duration::ZERO).await?;
        }
        Ok(())
    }

    async fn read_spares(&mut self, wait: Duration) -> Result<()> {
        while let Some(check_in) = self.keys.get(&spare_key(self.spares), wait).await? {
            self.spares += 1;
            self.add(check_in);
        }
        Ok(())
    }

    fn add(&mut self, check_in: CheckIn<Body>) {
        if self.nonces.insert(check_in.nonce.clone()) {
            *self.votes.entry(check_in.world).or_default() += 1;
            self.check_ins.push(check_in);
        }
    }
}
