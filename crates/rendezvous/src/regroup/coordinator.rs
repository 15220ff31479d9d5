//! A candidate's own ballot: it collects the votes, and makes the decision.

use std::{collections::BTreeSet, time::Duration};

use mesh::Rank;
use util::text::counted;

use super::{
    CALL, Call, DECISION, Decision, Generation, Readiness, SKIPPED, Stage, Successor, Vote,
    quorum::is_majority, vote_key, voter::Session,
};
use crate::{
    BuildError, CommError, CommErrorKind, JsonStore, Result, monitor::left_key, name_ranks,
    timing::Silence,
};

/// Once no rank votes for this long, the coordinator asks other candidates whether all is decided.
const QUIET: Duration = Duration::from_secs(1);

pub(super) struct Coordinator<'a> {
    generation: &'a Generation,
    ballot: usize,
    keys: JsonStore,
    started: Duration,
    /// By rank.
    members: Vec<Member>,
    stage: Stage,
    calls_made: u64,
    next_call: Duration,
    /// How many times it has asked another candidate.
    inquiries: usize,
    has_asked_who_left: bool,
}

struct Member {
    vote: Option<Vote>,
    silence: Silence,
    /// It closed or dropped its mesh before the failure.
    has_left: bool,
    /// It is not waited for.
    is_lost: bool,
}

impl Member {
    fn readiness(&self) -> Option<Readiness> {
        self.vote.as_ref().filter(|_| !self.is_lost).map(|vote| vote.readiness)
    }

    fn has_declined(&self) -> bool {
        self.has_left
            || self.vote.as_ref().is_some_and(|vote| vote.readiness == Readiness::Declined)
    }

    fn has_accepted(&self, ballot: usize) -> bool {
        let accepted = self.vote.as_ref().and_then(|vote| vote.accepted.as_ref());
        accepted.is_some_and(|(accepted_in, _)| *accepted_in == ballot)
    }
}

impl<'a> Coordinator<'a> {
    pub fn new(generation: &'a Generation, ballot: usize) -> Self {
        let keys = generation.ballot_keys(ballot);
        let started = keys.now();
        let member = |_| Member {
            vote: None,
            silence: Silence::starting_at(started),
            has_left: false,
            is_lost: false,
        };
        Self {
            generation,
            ballot,
            keys,
            started,
            members: (0..generation.participant.world).map(member).collect(),
            stage: Stage::Collecting,
            calls_made: 0,
            next_call: Duration::ZERO,
            inquiries: 0,
            has_asked_who_left: false,
        }
    }

    /// Reads the votes once, and acts on them. It may be called again after an error.
    pub async fn step(&mut self, session: &Session<'_>) -> Result<()> {
        self.call_if_due().await?;
        self.read_votes(&session.dead).await?;
        if session.readiness() == Readiness::Declined || self.keys.has(SKIPPED).await? {
            let declined = self.ranks_where(Member::has_declined).into_iter().collect();
            return self.enter(Stage::Resigned(declined)).await;
        }
        match self.stage.clone() {
            Stage::Collecting => self.collect().await,
            Stage::Proposed(proposal) if self.has_majority(|it| it.has_accepted(self.ballot)) => {
                self.announce(proposal).await
            }
            Stage::Proposed(_) => {
                let ballot = self.ballot;
                self.fail_unless_majority(|it| !it.is_lost || it.has_accepted(ballot)).await
            }
            Stage::Resigned(_) | Stage::Failed(_) => Ok(()),
        }
    }

    /// Once, for the ranks that are still awaited after a while. The failed mesh's store may be gone.
    async fn find_ranks_that_left(&mut self) {
        if self.has_asked_who_left || self.keys.since(self.started) < QUIET {
            return;
        }
        self.has_asked_who_left = true;
        let mesh_keys = self.generation.participant.keys();
        let host = mesh_keys.host().rank();
        if host.is_some_and(|host| self.members[host.0 as usize].readiness().is_none()) {
            return;
        }
        for rank in self.ranks_where(|member| member.vote.is_none() && !member.is_lost) {
            let Ok(has_left) = mesh_keys.has(&left_key(rank)).await else { return };
            self.members[rank.0 as usize].has_left = has_left;
        }
    }

    async fn collect(&mut self) -> Result<()> {
        self.find_ranks_that_left().await;
        let has_voted = |member: &Member| member.readiness().is_some();
        if self.generation.needs_majority() && !self.has_majority(has_voted) {
            self.ask_another_candidate().await?;
            return self.fail_unless_majority(|member| !member.is_lost).await;
        }
        // An earlier ballot may have decided it, unknown to this one.
        let accepted = self.members.iter().filter_map(|it| it.vote.as_ref()?.accepted.as_ref());
        let proposal = match accepted.max_by_key(|(ballot, _)| ballot) {
            Some((_, earlier)) => earlier.clone(),
            None => match self.choose()? {
                Some(proposal) => proposal,
                None => return Ok(()),
            },
        };
        if self.generation.needs_majority() {
            self.enter(Stage::Proposed(proposal)).await
        } else {
            self.announce(proposal).await
        }
    }

    async fn read_votes(&mut self, dead: &BTreeSet<Rank>) -> Result<()> {
        let timing = self.generation.timing;
        let closed = self.keys.closed_ranks().await?;
        for rank in (0..self.generation.participant.world).map(Rank) {
            let asked_at = self.keys.now();
            let vote = self.keys.peek::<Vote>(&vote_key(rank)).await?;
            let member = &mut self.members[rank.0 as usize];
            let silence =
                member.silence.observe(vote.as_ref().map(|it| it.count), asked_at, &timing);
            // A rank that was taken for dead, but votes, is alive.
            member.is_lost = match &vote {
                Some(vote) => vote.readiness == Readiness::Declined,
                None => dead.contains(&rank) || member.has_left,
            };
            member.is_lost |= closed.contains(&rank) || silence >= timing.fatal_silence();
            member.vote = vote;
            self.call_if_due().await?;
        }
        Ok(())
    }

    /// What to propose; `None` while a rank that could go on is not ready yet.
    fn choose(&self) -> Result<Option<Decision>> {
        let wishes = self.members.iter().filter_map(|member| match member.readiness()? {
            Readiness::Ready { min_replicas, is_overdue } => Some((min_replicas, is_overdue)),
            _ => None,
        });
        let Some((least, is_overdue)) = wishes.reduce(|a, b| (a.0.max(b.0), a.1 || b.1)) else {
            return Ok(None);
        };
        let is_ready =
            |member: &Member| matches!(member.readiness(), Some(Readiness::Ready { .. }));
        let lost = self.ranks_where(|member| member.is_lost || (is_overdue && !is_ready(member)));
        let dropped = BTreeSet::from_iter(lost.iter().map(|&it| self.generation.replica_of(it)));
        let is_kept = |rank| !dropped.contains(&self.generation.replica_of(rank));

        let replicas = self.generation.replicas();
        let kept = replicas - dropped.len() as u32;
        let shortage = if kept < least {
            Some(format!("{kept} of {replicas} replicas are whole, but the least is {least}"))
        } else if !self.generation.candidates.iter().any(|candidate| is_kept(candidate.rank)) {
            Some(format!(
                "none of the {} that are whole can host the store",
                counted(kept, "replica")
            ))
        } else {
            None
        };
        if let Some(shortage) = shortage {
            let cause = format!("the mesh has lost {}; {shortage}", name_ranks(&lost));
            return Ok(Some(Err(CommError::new(CommErrorKind::TooFewReplicas, cause)
                .with_fix("restart the job from its last checkpoint")
                .with_size("replicas", kept)
                .with_size("min_replicas", least)
                .with_ranks(lost))));
        }
        if self.ranks_where(|member| !is_ready(member)).into_iter().any(is_kept) {
            return Ok(None);
        }
        Ok(Some(Ok(Successor { name: self.keys.nonce()?, dropped: Vec::from_iter(dropped) })))
    }

    /// The other candidates are told first. So if this one dies once some ranks have heard, and gone
    /// on, the rest hear it in the next ballot.
    async fn announce(&mut self, decision: Decision) -> Result<()> {
        let later = self.generation.candidates.iter().enumerate().skip(self.ballot + 1);
        for (ballot, candidate) in later.filter(|_| self.generation.needs_majority()) {
            if self.members[candidate.rank.0 as usize].readiness().is_some() {
                let _ = self.generation.keys_at(ballot).set_if_absent(DECISION, &decision).await;
                self.call_if_due().await?;
            }
        }
        self.generation.keys_at(self.ballot).set_if_absent(DECISION, &decision).await.map(drop)
    }

    /// A candidate that was frozen would otherwise wait out the limit for ranks that have gone on.
    async fn ask_another_candidate(&mut self) -> Result<()> {
        if self.keys.since(self.started) < QUIET {
            return Ok(());
        }
        self.inquiries += 1;
        let other = (self.ballot + self.inquiries) % self.generation.candidates.len();
        match self.generation.keys_at(other).peek(DECISION).await {
            Ok(Some(decision)) => self.announce(decision).await,
            _ => Ok(()),
        }
    }

    async fn fail_unless_majority(&mut self, may_count: impl Fn(&Member) -> bool) -> Result<()> {
        if self.has_majority(&may_count) {
            return Ok(());
        }
        let lost = self.ranks_where(|member| !may_count(member));
        let have_all_left = lost.iter().all(|rank| self.members[rank.0 as usize].has_declined());
        let doubt = match have_all_left {
            true => "they have dropped their meshes, and so cannot vote",
            false => "they may only be cut off, and be going on by themselves",
        };
        let cause = format!(
            "the mesh has lost {}, which make up half of its {} or more; {doubt}",
            name_ranks(&lost),
            counted(self.generation.plan().cluster().nodes(), "node"),
        );
        let fix = "restart the job from its last checkpoint; with a store outside the job, such as \
            a shared folder, no majority is needed";
        let error = CommError::new(CommErrorKind::NoMajority, cause).with_fix(fix).with_ranks(lost);
        self.enter(Stage::Failed(error)).await
    }

    async fn enter(&mut self, stage: Stage) -> Result<()> {
        (self.stage, self.next_call) = (stage, Duration::ZERO);
        self.call_if_due().await
    }

    async fn call_if_due(&mut self) -> Result<()> {
        if self.keys.now() >= self.next_call {
            self.calls_made += 1;
            self.keys
                .set(CALL, &Call { count: self.calls_made, stage: self.stage.clone() })
                .await?;
            self.next_call = self.keys.now() + self.generation.timing.period.min(QUIET / 4);
        }
        Ok(())
    }

    fn has_majority(&self, counts: impl Fn(&Member) -> bool) -> bool {
        is_majority(self.generation.plan().cluster(), self.ranks_where(counts))
    }

    fn ranks_where(&self, holds: impl Fn(&Member) -> bool) -> Vec<Rank> {
        let members = (0..).map(Rank).zip(&self.members);
        members.filter(|(_, member)| holds(member)).map(|(rank, _)| rank).collect()
    }
}
