//! The ranks of a mesh between two regroupings.

use std::{sync::Arc, time::Duration};

use mesh::{Plan, Rank};

use super::{BEGUN, DECISION, Successor};
use crate::{
    BuildError, CommError, CommErrorKind, JsonStore, Participant, Result, name_ranks,
    store::StoreHost, timing::Timing,
};

/// Every rank learns each candidate's address, so this bounds the bytes at the store.
const MAX_CANDIDATES: usize = 16;

/// One rank's membership of a mesh, which lasts until the mesh fails.
pub struct Generation {
    number: u64,
    name: String,
    plan: Plan,
    pub(crate) participant: Arc<Participant>,
    pub(crate) timing: Timing,
    /// The rank with which each process joined; `None` until ranks have been renumbered.
    process_ranks: Option<Arc<[Rank]>>,
    old_ranks: Vec<Rank>,
    pub(super) candidates: Vec<Candidate>,
}

#[derive(Clone)]
pub(super) struct Candidate {
    pub rank: Rank,
    /// Its own store, or else the store outside the job.
    pub store: JsonStore,
}

/// The ranks that can coordinate a regrouping: the first rank of each replica, or of 16 that are
/// spread evenly. There are none where the plan has no replica to spare.
pub fn candidates(plan: &Plan) -> Vec<Rank> {
    let Some(axis) = plan.replica_axis().filter(|axis| axis.size() > 1) else { return Vec::new() };
    let firsts = Vec::from_iter(axis.groups().take(1).flat_map(|group| group.iter()));
    let count = firsts.len().min(MAX_CANDIDATES);
    (0..count).map(|at| firsts[at * firsts.len() / count]).collect()
}

impl Generation {
    /// The mesh that `participant` has just agreed on under `name`. `standbys` has the store of each
    /// of the [`candidates`], and is empty if the job's store is outside the job.
    pub fn first(
        participant: &Participant,
        name: String,
        plan: Plan,
        standbys: Vec<JsonStore>,
        heartbeat_limit: Duration,
    ) -> Self {
        let stores = standbys.into_iter().chain(std::iter::repeat(participant.keys()));
        let candidates = candidates(&plan).into_iter().zip(stores);
        Self {
            number: 0,
            candidates: candidates.map(|(rank, store)| Candidate { rank, store }).collect(),
            participant: Arc::new(participant.nested(&name)),
            timing: Timing::new(participant.world, heartbeat_limit),
            process_ranks: None,
            old_ranks: Vec::new(),
            name,
            plan,
        }
    }

    /// 0 for a mesh that was opened, and one more with each regrouping.
    pub fn number(&self) -> u64 {
        self.number
    }

    /// Random hexadecimal digits, the same on all ranks.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its plan.
    pub fn plan(&self) -> &Plan {
        &self.plan
    }

    /// This rank, for exchanges among the generation's ranks.
    pub fn participant(&self) -> &Participant {
        &self.participant
    }

    /// The rank with which the process of `rank` joined the job.
    pub fn process_rank(&self, rank: Rank) -> Rank {
        self.process_ranks.as_ref().map_or(rank, |ranks| ranks[rank.0 as usize])
    }

    /// The rank that each of its ranks had in the generation before. It is empty in the first.
    pub fn old_ranks(&self) -> &[Rank] {
        &self.old_ranks
    }

    /// Whether it has a replica to spare, and so can have a successor.
    pub fn can_regroup(&self) -> bool {
        !self.candidates.is_empty() && self.replicas() > 1
    }

    pub(super) fn replicas(&self) -> u32 {
        self.plan.replica_axis().map_or(1, |axis| axis.size())
    }

    pub(super) fn replica_of(&self, rank: Rank) -> u32 {
        let index = self.plan.replica_axis().and_then(|axis| axis.index(rank).ok());
        index.map_or(0, |index| index.0)
    }

    /// Whether stores can die with nodes, so that only a majority may decide.
    pub(super) fn needs_majority(&self) -> bool {
        self.participant.keys().host() != StoreHost::Outside
    }

    /// This generation's keys at the store of the candidate that has `ballot`.
    pub(super) fn keys_at(&self, ballot: usize) -> JsonStore {
        self.candidates[ballot].store.scoped(&self.name)
    }

    /// The failure of a rank that has come to vote at a standby store. A rank that has lost the job's
    /// store has no other way to hear of it.
    pub(crate) async fn failure_at_standbys(&self) -> Option<CommError> {
        if !self.needs_majority() || !self.can_regroup() {
            return None;
        }
        for ballot in 0..self.candidates.len() {
            if let Ok(Some(failure)) = self.ballot_keys(ballot).peek(BEGUN).await {
                return Some(failure);
            }
        }
        None
    }

    /// Whether `ballot` has a voter, or its store knows the decision.
    pub(super) async fn has_begun(&self, ballot: usize) -> Result<bool> {
        Ok(self.ballot_keys(ballot).has(BEGUN).await? || self.keys_at(ballot).has(DECISION).await?)
    }

    pub(super) fn ballot_keys(&self, ballot: usize) -> JsonStore {
        self.keys_at(ballot).scoped(&format!("ballot/{ballot}"))
    }

    pub(super) fn next(&self, successor: Successor) -> Result<Self> {
        let Successor { name, dropped } = successor;
        let (plan, old_ranks) = self.plan.without_replicas(&dropped)?;
        let new_rank = |old| old_ranks.iter().position(|&it| it == old).map(|at| Rank(at as u32));
        let rank = new_rank(self.participant.rank).ok_or_else(|| self.exclusion(&dropped))?;
        let process_ranks = old_ranks.iter().map(|&old| self.process_rank(old)).collect();
        let renumber = |candidate: &Candidate| {
            let rank = new_rank(candidate.rank)?;
            let host =
                if self.needs_majority() { StoreHost::Rank(rank) } else { StoreHost::Outside };
            Some(Candidate { rank, store: candidate.store.renumbered(host, &process_ranks) })
        };
        let candidates = Vec::from_iter(self.candidates.iter().filter_map(renumber));
        // A coordinator keeps a candidate, so this fails only on what no coordinator wrote.
        let store = &candidates.first().ok_or_else(|| self.exclusion(&dropped))?.store;
        let world = plan.cluster().world();
        Ok(Self {
            number: self.number + 1,
            participant: Arc::new(self.participant.moved(store.scoped(&name), rank, world)),
            timing: Timing::new(world, self.timing.limit),
            process_ranks: Some(process_ranks),
            old_ranks,
            name,
            plan,
            candidates,
        })
    }

    fn exclusion(&self, dropped: &[u32]) -> CommError {
        let ranks = (0..self.participant.world).map(Rank);
        let out = Vec::from_iter(ranks.filter(|&rank| dropped.contains(&self.replica_of(rank))));
        let cause = format!(
            "the job goes on without {}, since rank {} or another of its replica was lost, paused or late",
            name_ranks(&out),
            self.participant.rank
        );
        CommError::new(CommErrorKind::Excluded, cause).with_fix("end this process").with_ranks(out)
    }
}
