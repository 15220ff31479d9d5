//! After a failure, the survivors agree on the replicas that go on.
//!
//! A few ranks are candidates, in a fixed order. Each has one ballot, which it
//! [coordinates](coordinator) while every rank [votes](voter) in it. A rank moves on to the next
//! ballot when a candidate does not answer, and never goes back.
//!
//! With a store inside the job, every candidate keeps a store of its own, and the ballots are those
//! of Paxos. A rank's vote is its promise to accept nothing from an earlier ballot, and carries what
//! it has accepted so far. The coordinator needs the votes of a [majority](quorum), proposes what
//! was accepted last, if anything was, and announces it only once a majority has accepted it.
//!
//! With a store outside the job, all ballots share that store, and the first decision written stands.

mod coordinator;
mod generation;
mod quorum;
mod voter;

pub use generation::{Generation, candidates};
use mesh::Rank;
use serde::{Deserialize, Serialize};
pub use voter::Voter;

use crate::{CommError, Result, rank_set::RankSet};

/// Among the generation's keys, at any candidate's store.
const DECISION: &str = "decision";
/// Among a ballot's keys: the failure that brought the first rank to vote in it.
const BEGUN: &str = "begun";
/// Among a ballot's keys: its coordinator's [`Call`].
const CALL: &str = "call";
/// Among a ballot's keys: a rank has moved on without it, so it should end.
const SKIPPED: &str = "skipped";

/// The next generation, or why there is none.
type Decision = Result<Successor>;

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Successor {
    /// Random, and part of all its keys.
    name: String,
    /// Positions along `dp_replicate`, ascending.
    dropped: Vec<u32>,
}

/// What a rank tells a coordinator. It writes it anew once in every heartbeat period.
#[derive(Clone, Serialize, Deserialize)]
struct Vote {
    count: u64,
    readiness: Readiness,
    /// The latest proposal that it has accepted, with its ballot.
    accepted: Option<(usize, Decision)>,
}

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
enum Readiness {
    /// Its program has not asked to regroup yet.
    Busy,
    Ready {
        min_replicas: u32,
        is_overdue: bool,
    },
    /// Its program has dropped the mesh.
    Declined,
}

/// What a coordinator tells the ranks. It too is written once in every heartbeat period.
#[derive(Serialize, Deserialize)]
struct Call {
    count: u64,
    stage: Stage,
}

#[derive(Clone, Serialize, Deserialize)]
enum Stage {
    Collecting,
    Proposed(Decision),
    /// The ranks should try the next ballot, and need not wait there for these, which have declined.
    Resigned(RankSet),
    /// The ranks that can hear this are too few, and should stop.
    Failed(CommError),
}

fn vote_key(rank: Rank) -> String {
    format!("vote/{rank}")
}
