//! The exchange: every rank sends a check-in to a leader, which sends one answer to all.
//!
//! 1. The leader, rank 0, draws a random session name, and announces it under [`SESSION`].
//! 2. Each follower writes its check-in under that name, with a nonce that it has just drawn.
//! 3. The leader collects the check-ins, and writes the answer under each nonce.
//!
//! A store may hold keys of an earlier job, and the fresh names keep those from being read as an
//! answer. A follower whose deadline passes tells the leader, so that all ranks fail together and
//! name the same missing ranks. If rank 0 never comes, a follower leads as a substitute, only to
//! say who else is missing.

mod check_in;
mod collect;

use std::time::{Duration, Instant};

pub use check_in::CheckIn;
pub(crate) use check_in::{Subset, describe_ranks, disagreement, group_by_value};
use collect::Collector;
use mesh::Rank;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use util::{key, message};

use crate::{
    BuildError, CommError, CommErrorKind, JsonStore, Phase, Result, name_ranks,
    store::timeout_scale,
};

const SESSION: &str = "session";
/// Set by a follower whose deadline has passed.
const DEADLINE_PASSED: &str = "hurry";
/// How long one read waits before deadlines and failures are looked at again.
pub(crate) const POLL_INTERVAL: Duration = Duration::from_millis(50);
/// How long the leader gets to answer once a follower's deadline has passed.
pub(crate) const GRACE: Duration = Duration::from_millis(500);
/// How long a substitute collects check-ins. Followers look for a new session four times as often.
const SUBSTITUTE_WINDOW: Duration = Duration::from_millis(600);

#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Session {
    name: String,
    world: u32,
    #[serde(rename = "stand_in")]
    is_substitute: bool,
}

/// One rank at a store.
pub struct Participant {
    /// The job's keys.
    pub store: JsonStore,
    /// This rank.
    pub rank: Rank,
    /// The world size as this rank knows it.
    pub world: u32,
    /// This rank's host name, which is known only in a joined job.
    pub host: Option<String>,
}

impl Participant {
    /// This rank's part in an exchange that starts now.
    pub fn exchange(&self, phase: Phase, deadline: Duration) -> Exchange<'_> {
        let start = Instant::now();
        Exchange { participant: self, phase, start, deadline, wait_for_duplicates: Duration::ZERO }
    }
}

/// One rank's part in an exchange.
pub struct Exchange<'a> {
    participant: &'a Participant,
    phase: Phase,
    pub(crate) start: Instant,
    deadline: Duration,
    /// How long the leader waits, once all have come, for a rank that was started twice.
    pub(crate) wait_for_duplicates: Duration,
}

impl Exchange<'_> {
    /// Every rank sends a `body`. All get the session's name, and the `answer` that rank 0 makes of
    /// the check-ins, which are in rank order.
    ///
    /// The leader calls `validate` even when ranks are missing, since a rank that disagrees, for
    /// example on the world size, can look like a missing one.
    pub fn run<Body: Serialize + DeserializeOwned, Answer: Serialize + DeserializeOwned>(
        &self,
        body: Body,
        validate: impl Fn(&[CheckIn<Body>]) -> Result<()>,
        mut answer: impl FnMut(&[CheckIn<Body>]) -> Result<Answer>,
    ) -> Result<(String, Answer)> {
        let Participant { store, rank, world, host } = self.participant;
        let store = store.retry_for(self.deadline.saturating_sub(self.start.elapsed()));
        let own =
            CheckIn { nonce: nonce()?, rank: rank.0, world: *world, host: host.clone(), body };
        let mut lead_or_follow = || {
            // The second round happens only if no leader answered in the first.
            for is_substitute in [false, true] {
                if is_substitute || *rank == Rank(0) {
                    let session = Session { name: nonce()?, world: *world, is_substitute };
                    if let Some(answer) =
                        self.lead(&store, &session, &own, &validate, &mut answer)?
                    {
                        return Ok((session.name, answer));
                    }
                }
                if let Some(answered) = self.follow(&store, &own)? {
                    return Ok(answered);
                }
            }
            Err(self.missing(vec![Rank(0)]))
        };
        lead_or_follow().map_err(|error| error.during_phase(self.phase))
    }

    /// `None` if another leader has taken over.
    fn lead<Body: Serialize + DeserializeOwned, Answer: Serialize>(
        &self,
        store: &JsonStore,
        session: &Session,
        own: &CheckIn<Body>,
        validate: impl Fn(&[CheckIn<Body>]) -> Result<()>,
        answer: impl FnOnce(&[CheckIn<Body>]) -> Result<Answer>,
    ) -> Result<Option<Answer>> {
        let session_keys = store.scoped(&session.name);
        let leading_since = Instant::now();
        collect::submit(&session_keys, own, session.world)?;
        store.set(SESSION, session)?;

        let mut collector = Collector::new(&session_keys, session.world);
        let mut is_replaced = false;
        collector.collect(self.wait_for_duplicates, || {
            let announced = store.get::<Session>(SESSION, Duration::ZERO)?;
            is_replaced = announced.is_some_and(|announced| announced != *session);
            if is_replaced {
                return Ok(true);
            }
            if session.is_substitute {
                return Ok(leading_since.elapsed() >= self.substitute_window());
            }
            Ok(self.start.elapsed() >= self.deadline
                || session_keys.get::<()>(DEADLINE_PASSED, Duration::ZERO)?.is_some())
        })?;
        if is_replaced {
            collector.remove_keys();
            return Ok(None);
        }
        store.remove(SESSION);

        let (check_ins, mut missing) = collector.result();
        if session.is_substitute && missing.is_empty() {
            missing.push(Rank(0));
        }
        let checked = check_in::check_ranks(check_ins, &missing).and_then(|()| validate(check_ins));
        let outcome = checked.and_then(|()| {
            if missing.is_empty() { answer(check_ins) } else { Err(self.missing(missing)) }
        });
        for follower in check_ins.iter().filter(|check_in| check_in.nonce != own.nonce) {
            session_keys.set(&answer_key(follower), &outcome)?;
        }
        collector.remove_keys();
        session_keys.remove(DEADLINE_PASSED);
        outcome.map(Some)
    }

    /// The session's name and the leader's answer, or `None` if no leader answered in time.
    fn follow<Answer: DeserializeOwned>(
        &self,
        store: &JsonStore,
        own: &CheckIn<impl Serialize>,
    ) -> Result<Option<(String, Answer)>> {
        let answer_key = answer_key(own);
        let grace = GRACE * timeout_scale(self.participant.world);
        let mut session = None::<Session>;
        // Counted from the start, like the deadline. It grows to give each leader time to answer.
        let mut limit = self.deadline;
        let mut has_told_leader = false;
        loop {
            let wait =
                (self.substitute_window() / 4).min(limit.saturating_sub(self.start.elapsed()));
            let announced = store
                .get::<Session>(SESSION, if session.is_none() { wait } else { Duration::ZERO })?;
            if let Some(new) = announced.filter(|new| Some(new) != session.as_ref()) {
                collect::submit(&store.scoped(&new.name), own, new.world)?;
                let collecting = self.substitute_window() * u32::from(new.is_substitute);
                limit = limit.max(self.start.elapsed() + collecting + grace);
                session = Some(new);
                has_told_leader = false;
            }
            if let Some(Session { name, .. }) = &session {
                let session_keys = store.scoped(name);
                if let Some(outcome) = session_keys.get::<Result<Answer>>(&answer_key, wait)? {
                    session_keys.remove(&answer_key);
                    return Ok(Some((name.clone(), outcome?)));
                }
                if self.start.elapsed() >= self.deadline && !has_told_leader {
                    session_keys.set(DEADLINE_PASSED, &())?;
                    has_told_leader = true;
                    limit = limit.max(self.start.elapsed() + grace);
                }
            }
            if self.start.elapsed() >= limit {
                return Ok(None);
            }
        }
    }

    /// It grows with the world, so that all followers together ask the store at a constant rate.
    fn substitute_window(&self) -> Duration {
        SUBSTITUTE_WINDOW * self.participant.world.div_ceil(128).min(64)
    }

    fn missing(&self, ranks: Vec<Rank>) -> CommError {
        let Participant { world, host, .. } = self.participant;
        // To the ranks that came, these causes look the same as never starting.
        let other_causes = if host.is_some() && self.phase != Phase::Join {
            ", after joining, and so died or hung"
        } else if ranks.first() == Some(&Rank(0)) {
            ", or had already given up or gone ahead without this process"
        } else {
            ""
        };
        let cause = format!(
            "{} of {world} did not arrive within {:?}{other_causes}",
            name_ranks(&ranks),
            self.deadline
        );
        let fix = message!(
            "check that every rank started once and uses the same store, or raise {}",
            key("join_deadline")
        );
        CommError::new(CommErrorKind::Timeout, cause)
            .with_fix(fix)
            .with_ranks(ranks)
            .with_size("world", *world)
    }
}

fn answer_key<Body>(check_in: &CheckIn<Body>) -> String {
    format!("verdict/{}", check_in.nonce)
}

/// A random name that no earlier job has used.
pub(crate) fn nonce() -> Result<String> {
    let number = getrandom::u64()
        .map_err(|error| CommError::unavailable(format!("no random numbers: {error}")))?;
    Ok(format!("{number:016x}"))
}
