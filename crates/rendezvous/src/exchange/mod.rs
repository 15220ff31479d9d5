//! The exchange: every rank writes a check-in, rank 0 collects them, and all read one outcome.
//!
//! The outcome is one key, and the first value written to it stands. Only rank 0 proposes a success,
//! once it has every check-in. Any rank may propose a failure, and a rank that gives up does so
//! first. So whatever the delays, no two ranks leave an exchange with different outcomes.
//!
//! A job's first exchange is the [meeting], which also finds keys that no earlier job has used. The
//! later ones are numbered [rounds](round), each with keys of its own.

mod check_in;
mod collect;
mod meeting;
mod round;

use std::{collections::BTreeSet, time::Duration};

pub use check_in::CheckIn;
pub(crate) use check_in::{Subset, describe_ranks, disagreement, group_by_value};
use collect::Collector;
pub(crate) use meeting::other_release;
use mesh::Rank;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use util::{key, message, text};

use crate::{
    BuildError, CommError, CommErrorKind, DEFAULT_HEARTBEAT_LIMIT, JsonStore, Participant, Phase,
    Result, name_ranks,
    participant::HostNames,
    receipts::patience_after_failure,
    timing::{poll_interval, timeout_scale},
};

const OUTCOME: &str = "outcome";
/// Set by a follower whose deadline has passed, so that the leader says who is missing.
const DEADLINE_PASSED: &str = "deadline-passed";
/// How long the leader gets to answer once a follower's deadline has passed.
const GRACE: Duration = Duration::from_millis(500);

#[derive(Serialize, Deserialize)]
enum Outcome<Answer> {
    Decided(Result<Answer>),
    /// A rank has left this session of the meeting for another.
    Abandoned,
}

/// What goes through the store.
pub trait Value: Serialize + DeserializeOwned {}

impl<T: Serialize + DeserializeOwned> Value for T {}

/// What the leader makes of the check-ins.
struct Rules<Validate, Answer> {
    validate: Validate,
    answer: Answer,
}

trait Judge<Body> {
    type Answer: Value;
    fn validate(&self, check_ins: &[CheckIn<Body>]) -> Result<()>;
    async fn answer(&self, check_ins: &[CheckIn<Body>], keys: &JsonStore) -> Result<Self::Answer>;
}

impl<Body, T: Value, Validate, Answer> Judge<Body> for Rules<Validate, Answer>
where
    Validate: Fn(&[CheckIn<Body>]) -> Result<()>,
    Answer: AsyncFn(&[CheckIn<Body>], &JsonStore) -> Result<T>,
{
    type Answer = T;

    fn validate(&self, check_ins: &[CheckIn<Body>]) -> Result<()> {
        (self.validate)(check_ins)
    }

    async fn answer(&self, check_ins: &[CheckIn<Body>], keys: &JsonStore) -> Result<T> {
        (self.answer)(check_ins, keys).await
    }
}

/// One rank's part in an exchange.
pub struct Exchange<'a> {
    participant: &'a Participant,
    keys: JsonStore,
    phase: Phase,
    start: Duration,
    deadline: Duration,
    /// How long the leader waits, once all have come, for a rank that was started twice.
    pub(crate) wait_for_duplicates: Duration,
}

impl<'a> Exchange<'a> {
    pub(crate) fn new(participant: &'a Participant, phase: Phase, deadline: Duration) -> Self {
        let keys = participant.keys().retry_for(deadline);
        let start = keys.now();
        Self { participant, keys, phase, start, deadline, wait_for_duplicates: Duration::ZERO }
    }

    /// Counts the time that was `spent` on finding the store towards the deadline.
    pub(crate) fn after(self, spent: Duration) -> Self {
        let keys = self.keys.retry_for(self.deadline.saturating_sub(spent));
        Self { keys, start: self.start.saturating_sub(spent), ..self }
    }

    /// Every rank sends a `body`. All get the `answer` that rank 0 makes of the check-ins, which are
    /// in rank order. It is also given the keys that the ranks will have from then on.
    ///
    /// The leader calls `validate` even when ranks are missing, since a rank that disagrees, for
    /// example on the world size, can look like a missing one.
    pub async fn run<Body: Value, Answer: Value>(
        self,
        body: Body,
        validate: impl Fn(&[CheckIn<Body>]) -> Result<()>,
        answer: impl AsyncFn(&[CheckIn<Body>], &JsonStore) -> Result<Answer>,
    ) -> Result<Answer> {
        let (own, rules) = (self.check_in(body)?, Rules { validate, answer });
        let outcome = match self.take_round() {
            Some(number) => self.round(number, &own, &rules).await,
            None => self.meet(&own, &rules).await,
        };
        outcome.map_err(|error| error.during_phase(self.phase))
    }

    fn check_in<Body>(&self, body: Body) -> Result<CheckIn<Body>> {
        let Participant { rank, world, host, .. } = self.participant;
        let nonce = self.keys.nonce()?;
        let ranks_of_host = match &self.participant.hosts {
            HostNames::Launched(launch) => launch.ranks_of_agent(),
            _ => None,
        };
        Ok(CheckIn { nonce, rank: rank.0, world: *world, host: host.clone(), ranks_of_host, body })
    }

    /// The number of this round, unless the ranks have yet to meet.
    fn take_round(&self) -> Option<u64> {
        let mut state = self.participant.state.lock();
        let number = state.next_round?;
        state.next_round = Some(number + 1);
        Some(number)
    }

    /// What the collector proposes. A substitute never proposes a success.
    async fn verdict<Body: Value, Rules: Judge<Body>>(
        &self,
        collector: &mut Collector<'_, Body>,
        keys: &JsonStore,
        rules: &Rules,
        is_substitute: bool,
    ) -> Result<Rules::Answer> {
        let (check_ins, mut missing) = collector.result();
        if is_substitute && missing.is_empty() {
            missing.push(Rank(0));
        }
        check_in::check_ranks(check_ins, &missing)?;
        rules.validate(check_ins)?;
        if !missing.is_empty() {
            let hosts = check_in::hosts_by_neighbours(check_ins, &missing);
            return Err(self.missing(missing, hosts).await);
        }
        rules.answer(check_ins, keys).await
    }

    /// Lets the store's host leave, as far as this exchange goes.
    async fn confirm_reading<T>(&self, keys: &JsonStore, number: u64, outcome: &Result<T>) {
        let is_a_rank_lost = outcome.as_ref().is_err_and(|error| {
            error.kind() == CommErrorKind::Timeout || !error.dead_ranks().is_empty()
        });
        let patience = match is_a_rank_lost {
            true => patience_after_failure(self.participant.world),
            false => DEFAULT_HEARTBEAT_LIMIT.min(self.deadline),
        };
        self.participant.confirm_reading(keys, number, patience).await;
    }

    fn elapsed(&self) -> Duration {
        self.keys.since(self.start)
    }

    fn grace(&self) -> Duration {
        GRACE * timeout_scale(self.participant.world)
    }

    /// How long one read waits before deadlines and failures are looked at again. It holds up this
    /// rank's heartbeat, so it is kept short.
    fn poll_interval(&self) -> Duration {
        poll_interval(self.participant.world).min(self.grace() / 2)
    }

    async fn missing_leader(&self) -> CommError {
        self.missing(vec![Rank(0)], Vec::new()).await
    }

    /// Without `hosts`, it looks them up.
    async fn missing(&self, ranks: Vec<Rank>, mut hosts: Vec<String>) -> CommError {
        let Participant { world, host, .. } = self.participant;
        if hosts.is_empty() {
            hosts = self.participant.hosts_of(&ranks).await;
        }
        let who = format!("{} of {world}", name_ranks(&ranks));
        let place = expected_on(&hosts);
        let deadline = self.deadline;
        // To the ranks that came, these causes look the same as never starting.
        let other_causes = if host.is_some() && self.phase != Phase::Join {
            ", after joining, and so died or hung"
        } else if ranks.first() == Some(&Rank(0)) {
            ", or had already given up or gone ahead without this process"
        } else {
            ""
        };
        let (cause, fix) = if self.phase == Phase::Open {
            (
                format!("{who} did not finish opening within {deadline:?}{place}"),
                message!("see its log, or raise {}", key("open_deadline")),
            )
        } else {
            (
                format!("{who} did not arrive within {deadline:?}{place}{other_causes}"),
                message!(
                    "check that every rank started once and uses the same store, or raise {}",
                    key("join_deadline")
                ),
            )
        };
        CommError::new(CommErrorKind::Timeout, cause)
            .with_fix(fix)
            .with_unknown(ranks.iter().copied())
            .with_ranks(ranks)
            .with_hosts(hosts)
            .with_size("world", *world)
    }
}

/// ` (expected on gpu1, gpu2)`, or nothing without hosts.
fn expected_on(hosts: &[String]) -> String {
    let hosts = BTreeSet::from_iter(hosts.iter().map(|host| text::shown(host)));
    if hosts.is_empty() {
        String::new()
    } else {
        format!(" (expected on {})", text::some_of(hosts.into_iter(), 4))
    }
}
