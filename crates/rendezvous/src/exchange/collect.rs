//! Writing check-ins to the store, and the leader's collecting of them.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    time::{Duration, Instant},
};

use mesh::{MAX_RANKS, Rank};
use serde::{Serialize, de::DeserializeOwned};

use super::{CheckIn, POLL_INTERVAL};
use crate::{JsonStore, Result, store::timeout_scale};

/// Keys for check-ins that the leader would not find under their ranks: the second of a rank that
/// was started twice, or one from beyond the leader's world.
const SPARE_KEYS: u32 = 64;

pub(super) fn submit(
    keys: &JsonStore,
    check_in: &CheckIn<impl Serialize>,
    leaders_world: u32,
) -> Result<()> {
    if keys.set_if_absent(&rank_key(check_in.rank), check_in)? && check_in.rank < leaders_world {
        return Ok(());
    }
    for spare in 0..SPARE_KEYS {
        if keys.set_if_absent(&spare_key(spare), check_in)? {
            break;
        }
    }
    Ok(())
}

fn rank_key(rank: u32) -> String {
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
    pub fn collect(
        &mut self,
        wait_for_duplicates: Duration,
        mut stop: impl FnMut() -> Result<bool>,
    ) -> Result<()> {
        let mut next = 0;
        loop {
            if next >= self.world() {
                self.read_spares(if self.world() > 1 {
                    wait_for_duplicates
                } else {
                    Duration::ZERO
                })?;
                if next >= self.world() {
                    // A second leader may have come meanwhile.
                    return stop().map(drop);
                }
            }
            if self.read_rank(next, POLL_INTERVAL)? {
                next += 1;
                continue;
            }
            let stopped = stop()?;
            self.read_spares(Duration::ZERO)?;
            // Where a rank came twice, another is often missing, so the count says when all are in.
            if stopped || self.spares > 0 {
                self.read_the_rest(next)?;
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

    pub fn remove_keys(&self) {
        let rank_keys = self.arrived.iter().copied().map(rank_key);
        rank_keys.chain((0..self.spares).map(spare_key)).for_each(|key| self.keys.remove(&key));
    }

    /// The size that most check-ins state, and the larger in a tie.
    fn world(&self) -> u32 {
        let most = self.votes.iter().max_by_key(|&(_, votes)| votes);
        most.map_or(1, |(&world, _)| world.min(MAX_RANKS))
    }

    fn read_rank(&mut self, rank: u32, wait: Duration) -> Result<bool> {
        if !self.arrived.contains(&rank) {
            let Some(check_in) = self.keys.get(&rank_key(rank), wait)? else { return Ok(false) };
            self.arrived.insert(rank);
            self.add(check_in);
        }
        Ok(true)
    }

    fn read_the_rest(&mut self, first: u32) -> Result<()> {
        // A mistyped world of millions must not take minutes to search.
        let bound = Duration::from_secs(1) * timeout_scale(self.world());
        let start = Instant::now();
        let mut ranks = (first..self.world()).take_while(|_| start.elapsed() < bound);
        ranks.try_for_each(|rank| self.read_rank(rank, Duration::ZERO).map(drop))
    }

    fn read_spares(&mut self, wait: Duration) -> Result<()> {
        while let Some(check_in) = self.keys.get(&spare_key(self.spares), wait)? {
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
