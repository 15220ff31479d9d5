//! An exchange among ranks that have met. Its keys carry its number, so a rank that is slow to read
//! one outcome can never meet the keys of the next.

use std::time::Duration;

use mesh::Rank;

use super::{
    CheckIn, Collector, DEADLINE_PASSED, Exchange, Judge, OUTCOME, Outcome, Value, collect,
};
use crate::{
    BuildError, CommError, CommErrorKind, JsonStore, Result, agree::WITHDRAW_DEADLINE, name_ranks,
};

/// Taken by the one follower that says who is missing when the leader does not.
const SUBSTITUTE: &str = "substitute";

impl Exchange<'_> {
    pub(super) async fn round<Body: Value, Rules: Judge<Body>>(
        &self,
        number: u64,
        own: &CheckIn<Body>,
        rules: &Rules,
    ) -> Result<Rules::Answer> {
        let keys = self.round_keys(number);
        keys.set(&collect::rank_key(own.rank), own).await?;
        let outcome = match self.participant.rank {
            Rank(0) => self.lead_round(&keys, rules, false).await?,
            _ => self.follow_round(&keys, rules).await?,
        };
        keys.discard(&collect::rank_key(own.rank)).await;
        self.end_round(number, keys, outcome).await
    }

    /// Ends the exchange with `problem`, without waiting for any rank. Returns `false` if the ranks
    /// have not met, so that there is nowhere to say it.
    pub(crate) async fn fail(self, problem: CommError) -> bool {
        let Some(number) = self.take_round() else { return false };
        let keys = self.round_keys(number);
        let brief = keys.retry_for(self.deadline.min(WITHDRAW_DEADLINE));
        if let Ok(outcome) = propose_failure::<serde_json::Value>(&brief, problem).await {
            let _ = self.end_round(number, keys, outcome).await;
        }
        true
    }

    fn round_keys(&self, number: u64) -> JsonStore {
        self.keys.scoped(&format!("round/{number}"))
    }

    async fn lead_round<Body: Value, Rules: Judge<Body>>(
        &self,
        keys: &JsonStore,
        rules: &Rules,
        is_substitute: bool,
    ) -> Result<Outcome<Rules::Answer>> {
        let mut collector = Collector::new(keys, self.participant.world);
        let mut death = None;
        let stop = async || {
            death = self.death().await?;
            Ok(death.is_some()
                || self.elapsed() >= self.deadline
                || keys.has(OUTCOME).await?
                || keys.has(DEADLINE_PASSED).await?)
        };
        collector.collect(Duration::ZERO, stop).await?;
        let proposal = match death {
            Some(death) => Err(death),
            None => self.verdict(&mut collector, &self.keys, rules, is_substitute).await,
        };
        if proposal.is_ok() {
            // Every rank has checked in here, and so has read those.
            let old_outcomes = std::mem::take(&mut self.participant.state.lock().old_outcomes);
            for old in old_outcomes {
                old.retry_for(self.deadline).remove(OUTCOME).await?;
            }
        }
        keys.decide(OUTCOME, Outcome::Decided(proposal)).await
    }

    async fn follow_round<Body: Value, Rules: Judge<Body>>(
        &self,
        keys: &JsonStore,
        rules: &Rules,
    ) -> Result<Outcome<Rules::Answer>> {
        let left = self.deadline.saturating_sub(self.elapsed());
        if let Some(outcome) = self.wait_for_outcome(keys, left).await? {
            return Ok(outcome);
        }
        keys.set(DEADLINE_PASSED, &()).await?;
        if let Some(outcome) = self.wait_for_outcome(keys, self.grace()).await? {
            return Ok(outcome);
        }
        if keys.set_if_absent(SUBSTITUTE, &self.participant.rank.0).await? {
            return self.lead_round(keys, rules, true).await;
        }
        match self.wait_for_outcome(keys, 3 * self.grace()).await? {
            Some(outcome) => Ok(outcome),
            None => propose_failure(keys, self.missing_leader().await).await,
        }
    }

    async fn wait_for_outcome<Answer: Value>(
        &self,
        keys: &JsonStore,
        patience: Duration,
    ) -> Result<Option<Outcome<Answer>>> {
        let start = keys.now();
        loop {
            if let Some(outcome) = keys.get(OUTCOME, self.poll_interval()).await? {
                return Ok(Some(outcome));
            }
            if let Some(death) = self.death().await? {
                return propose_failure(keys, death).await.map(Some);
            }
            if keys.since(start) >= patience {
                return Ok(None);
            }
        }
    }

    /// Why this round cannot succeed, if that is known: the mesh has failed, or a rank has gone.
    async fn death(&self) -> Result<Option<CommError>> {
        if let Some(failure) = self.keys.failure() {
            return Ok(Some(failure));
        }
        // Two ranks look, so that one is left if the other is the one that has gone.
        if ![Some(Rank(0)), self.keys.host().rank()].contains(&Some(self.participant.rank)) {
            return Ok(None);
        }
        let closed = self.keys.closed_ranks().await?;
        let closed = Vec::from_iter(closed.into_iter().filter(|it| it.0 < self.participant.world));
        if closed.is_empty() {
            return Ok(None);
        }
        let hosts = self.participant.hosts_of(&closed).await;
        let cause = format!(
            "{} of {} did not arrive{}, having died or left the job",
            name_ranks(&closed),
            self.participant.world,
            super::expected_on(&hosts)
        );
        let error = CommError::new(CommErrorKind::RankFailed, cause).with_hosts(hosts);
        Ok(Some(error.with_dead(closed.iter().copied()).with_ranks(closed)))
    }

    async fn end_round<Answer>(
        &self,
        number: u64,
        keys: JsonStore,
        outcome: Outcome<Answer>,
    ) -> Result<Answer> {
        let outcome = match outcome {
            Outcome::Decided(outcome) => outcome,
            Outcome::Abandoned => Err(self.missing_leader().await),
        };
        let old_check_in = {
            let mut state = self.participant.state.lock();
            if self.participant.rank == Rank(0) {
                state.old_outcomes.push(keys);
            }
            state.old_check_in.take_if(|_| outcome.is_ok())
        };
        if let Some(meeting) = old_check_in {
            meeting.discard(&collect::rank_key(self.participant.rank.0)).await;
        }
        self.confirm_reading(&self.keys.scoped("round"), number + 1, &outcome).await;
        outcome
    }
}

async fn propose_failure<Answer: Value>(
    keys: &JsonStore,
    error: CommError,
) -> Result<Outcome<Answer>> {
    keys.decide(OUTCOME, Outcome::Decided(Err(error))).await
}
