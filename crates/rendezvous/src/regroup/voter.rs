//! One rank's part in a regrouping. It runs in the background from the failure on, so that a rank
//! whose program is busy still votes, and is known to be alive.

use std::{
    collections::BTreeSet,
    ops::ControlFlow::{self, Break, Continue},
    sync::Arc,
    time::Duration,
};

use mesh::Rank;
use parking_lot::Mutex;
use util::{key, message};

use super::{
    BEGUN, CALL, Call, DECISION, Decision, Generation, Readiness, SKIPPED, Stage, Vote,
    coordinator::Coordinator, vote_key,
};
use crate::{
    BuildError, CommError, CommErrorKind, JsonStore, Result, monitor::left_key, timing::Silence,
};

/// How long a candidate gets to answer if its replica has lost a rank. Its node has probably died.
const SUSPECT_PATIENCE: Duration = Duration::from_millis(500);

/// One rank's part in the regrouping of one generation.
pub struct Voter {
    generation: Arc<Generation>,
    wish: Mutex<Wish>,
}

#[derive(Clone, Copy)]
enum Wish {
    Undecided,
    Regroup { min_replicas: u32, since: Duration, deadline: Duration },
    Leave,
}

/// What a rank carries from one ballot to the next.
pub(super) struct Session<'a> {
    pub generation: &'a Generation,
    voter: &'a Voter,
    failure: &'a CommError,
    /// The ranks that are not waited for.
    pub dead: BTreeSet<Rank>,
    accepted: Option<(usize, Decision)>,
    /// The latest ballot whose store has answered.
    arrived_at: Option<usize>,
    /// The latest ballot that another rank is known to have reached.
    latest_begun: usize,

    votes_cast: u64,
    last_readiness: Readiness,
    next_vote: Duration,
    /// Ballots that this rank has skipped, but could not yet tell so.
    skipped: Vec<usize>,
    next_notice: Duration,
}

/// How a ballot has ended for this rank.
enum Ending {
    Decided(Decision),
    Stopped(CommError),
    /// The next ballot follows.
    Resigned,
}

impl Voter {
    /// For a generation that [can regroup](Generation::can_regroup).
    pub fn new(generation: Arc<Generation>) -> Self {
        Self { generation, wish: Mutex::new(Wish::Undecided) }
    }

    /// Says that this rank is ready to go on. Ranks that are not ready within `deadline` are dropped.
    pub fn ask_to_regroup(&self, min_replicas: u32, deadline: Duration) {
        let since = self.generation.participant.keys().now();
        *self.wish.lock() = Wish::Regroup { min_replicas, since, deadline };
    }

    /// Says that this rank will not go on, so that no other waits for it.
    pub fn decline(&self) {
        *self.wish.lock() = Wish::Leave;
    }

    /// Takes part until the ranks have decided, or cannot. `failure` is that of the mesh.
    pub async fn vote(&self, failure: &CommError) -> Result<Generation> {
        let generation = &*self.generation;
        let mut session = Session {
            generation,
            voter: self,
            failure,
            dead: failure.dead_ranks().into_iter().collect(),
            accepted: None,
            arrived_at: None,
            latest_begun: 0,

            votes_cast: 0,
            last_readiness: Readiness::Busy,
            next_vote: Duration::ZERO,
            skipped: Vec::new(),
            next_notice: Duration::ZERO,
        };
        let next = session.decision().await.and_then(|decision| generation.next(decision?));
        next.map_err(|error| error.during("regroup", "world"))
    }
}

impl Session<'_> {
    async fn decision(&mut self) -> Result<Decision> {
        let mut stopped = None;
        for ballot in 0..self.generation.candidates.len() {
            match self.take_part(ballot).await {
                Ending::Decided(decision) => return Ok(decision),
                Ending::Resigned => continue,
                Ending::Stopped(error) => stopped = Some(error),
            }
            break;
        }
        // A rank that was frozen finds nobody voting, since the others have long decided.
        for ballot in 0..self.generation.candidates.len() {
            if self.readiness() == Readiness::Declined {
                break;
            }
            if let Ok(Some(decision)) = self.generation.keys_at(ballot).peek(DECISION).await {
                return Ok(decision);
            }
        }
        Err(stopped.unwrap_or_else(|| self.no_coordinator()))
    }

    async fn take_part(&mut self, ballot: usize) -> Ending {
        let generation = self.generation;
        let (keys, timing) = (generation.ballot_keys(ballot), generation.timing);
        let candidate = generation.candidates[ballot].rank;
        let is_own = candidate == generation.participant.rank;
        let mut coordinator = is_own.then(|| Coordinator::new(generation, ballot));
        let mut silence = Silence::starting_at(keys.now());
        let mut has_asked_if_left = false;
        let mut unheard =
            BTreeSet::from_iter(generation.candidates[ballot + 1..].iter().map(|it| it.rank));
        self.next_vote = Duration::ZERO;
        loop {
            let step = self.step(ballot, &keys, coordinator.as_mut()).await;
            let count = match step {
                Ok(Break(ending)) => return ending,
                Ok(Continue(count)) => count,
                Err(error) if !error.dead_ranks().is_empty() => {
                    self.dead.insert(candidate);
                    return Ending::Resigned;
                }
                Err(error) => {
                    if !generation.needs_majority() && silence.duration() >= timing.limit {
                        return Ending::Stopped(error);
                    }
                    keys.sleep(timing.poll).await;
                    None
                }
            };
            if let Some(error) = self.reason_to_stop() {
                return Ending::Stopped(error);
            }
            let silence = silence.observe(count, keys.now(), &timing);
            if silence >= timing.fatal_silence().saturating_add(SUSPECT_PATIENCE) && !is_own {
                // Those have been silent as long, so a lost rack costs one limit and not one for each node.
                self.dead.append(&mut unheard);
                self.dead.insert(candidate);
            }
            let may_skip = !is_own && silence >= SUSPECT_PATIENCE;
            if may_skip
                && !std::mem::replace(&mut has_asked_if_left, true)
                && self.has_left(candidate).await
            {
                self.dead.insert(candidate);
            }
            if may_skip
                && (self.has_lost_a_rank(candidate) || self.look_ahead(ballot, &mut unheard).await)
            {
                self.skipped.push(ballot);
                return Ending::Resigned;
            }
        }
    }

    /// Gives the count of the coordinator's call, or how the ballot has ended.
    async fn step(
        &mut self,
        ballot: usize,
        keys: &JsonStore,
        coordinator: Option<&mut Coordinator<'_>>,
    ) -> Result<ControlFlow<Ending, Option<u64>>> {
        if self.arrived_at != Some(ballot) {
            keys.set_if_absent(BEGUN, self.failure).await?;
            self.arrived_at = Some(ballot);
        }
        self.vote_if_due(keys).await?;
        if let Some(coordinator) = coordinator {
            coordinator.step(self).await?;
        }
        let call = keys.peek::<Call>(CALL).await?;
        let is_proposed = matches!(call, Some(Call { stage: Stage::Proposed(_), .. }));
        if let Some(Call { stage: Stage::Proposed(proposal), .. }) = &call
            && self.accepted.as_ref().is_none_or(|(earlier, _)| *earlier < ballot)
        {
            self.accepted = Some((ballot, proposal.clone()));
            self.next_vote = Duration::ZERO;
            self.vote_if_due(keys).await?;
        }
        let poll = self.generation.timing.poll;
        if let Some(decision) = self.generation.keys_at(ballot).get(DECISION, poll).await? {
            return Ok(Break(Ending::Decided(decision)));
        }
        if !is_proposed {
            self.tell_skipped().await;
        }
        Ok(match call {
            Some(Call { stage: Stage::Resigned(declined), .. }) => {
                self.dead.extend(declined.to_vec());
                Break(Ending::Resigned)
            }
            Some(Call { stage: Stage::Failed(error), .. }) => Break(Ending::Stopped(error)),
            call => Continue(call.map(|call| call.count)),
        })
    }

    async fn vote_if_due(&mut self, keys: &JsonStore) -> Result<()> {
        let readiness = self.readiness();
        if readiness == self.last_readiness && keys.now() < self.next_vote {
            return Ok(());
        }
        self.votes_cast += 1;
        (self.last_readiness, self.next_vote) = (readiness, Duration::ZERO);
        let vote = Vote { count: self.votes_cast, readiness, accepted: self.accepted.clone() };
        keys.set(&vote_key(self.generation.participant.rank), &vote).await?;
        self.next_vote = keys.now() + self.generation.timing.period;
        Ok(())
    }

    /// A skipped candidate may be only slow. It must resign, or it would keep some ranks from the
    /// ballot that the others have moved on to.
    async fn tell_skipped(&mut self) {
        let clock = self.generation.participant.keys();
        if self.skipped.is_empty() || clock.now() < self.next_notice {
            return;
        }
        let ballot = self.skipped.remove(0);
        let told = self.generation.ballot_keys(ballot).set(SKIPPED, &()).await;
        if told.is_err_and(|error| error.dead_ranks().is_empty()) {
            self.skipped.push(ballot);
            self.next_notice = clock.now() + self.generation.timing.period;
        }
    }

    pub fn readiness(&self) -> Readiness {
        match *self.voter.wish.lock() {
            Wish::Undecided => Readiness::Busy,
            Wish::Regroup { min_replicas, since, deadline } => {
                let is_overdue = self.generation.participant.keys().since(since) >= deadline;
                Readiness::Ready { min_replicas, is_overdue }
            }
            Wish::Leave => Readiness::Declined,
        }
    }

    fn reason_to_stop(&self) -> Option<CommError> {
        let clock = self.generation.participant.keys();
        match *self.voter.wish.lock() {
            Wish::Undecided => None,
            // One more vote has to say so, unless it has already.
            Wish::Leave if self.last_readiness != Readiness::Declined => None,
            Wish::Leave => Some(CommError::invalid("this rank has dropped its mesh")),
            Wish::Regroup { since, deadline, .. } => {
                // At the deadline, one silent coordinator and one silent rank may still be ahead.
                let bound = deadline.saturating_add(self.generation.timing.limit.saturating_mul(3));
                (clock.since(since) >= bound).then(|| {
                    let cause = format!("the ranks did not agree who goes on within {bound:?}");
                    let fix =
                        message!("restart the job, or raise the regrouping's {}", key("deadline"));
                    CommError::new(CommErrorKind::Timeout, cause).with_fix(fix)
                })
            }
        }
    }

    /// Looks at the later candidates while the one of `ballot` is silent, and takes those that live
    /// out of `unheard`. Returns whether other ranks have moved on: a rank that learnt of the failure
    /// late, or missed the decision, must catch up or it would be taken for dead itself.
    async fn look_ahead(&mut self, ballot: usize, unheard: &mut BTreeSet<Rank>) -> bool {
        let generation = self.generation;
        for (other, candidate) in generation.candidates.iter().enumerate().skip(ballot + 1) {
            if self.latest_begun > ballot {
                break;
            }
            let has_begun = generation.has_begun(other).await;
            if has_begun == Ok(true) {
                self.latest_begun = other;
            }
            let is_alive = match generation.needs_majority() {
                true => has_begun.is_ok(),
                false => {
                    generation.ballot_keys(ballot).has(&vote_key(candidate.rank)).await != Ok(false)
                }
            };
            if is_alive {
                unheard.remove(&candidate.rank);
            }
        }
        self.latest_begun > ballot
    }

    /// Whether `rank` closed or dropped its mesh before the failure, if the mesh's store can still tell.
    async fn has_left(&self, rank: Rank) -> bool {
        let keys = self.generation.participant.keys();
        let is_store_lost = keys.host().rank().is_some_and(|host| self.dead.contains(&host));
        !is_store_lost && keys.has(&left_key(rank)).await == Ok(true)
    }

    fn has_lost_a_rank(&self, member: Rank) -> bool {
        let replica = self.generation.replica_of(member);
        self.dead.iter().any(|&rank| self.generation.replica_of(rank) == replica)
    }

    fn no_coordinator(&self) -> CommError {
        let candidates = self.generation.candidates.iter().map(|candidate| candidate.rank);
        let candidates = Vec::from_iter(candidates);
        let cause = format!(
            "none of {} is left to coordinate a regrouping",
            crate::name_ranks(&candidates)
        );
        CommError::new(CommErrorKind::TooFewReplicas, cause)
            .with_fix("restart the job from its last checkpoint")
            .with_ranks(candidates)
            .with_dead(self.dead.iter().copied())
    }
}
