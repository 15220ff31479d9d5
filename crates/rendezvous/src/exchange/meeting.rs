//! A job's first exchange, at a store that may hold keys of earlier jobs.
//!
//! The leader draws a random name for the session and announces it under [`SESSION`]. All other
//! keys of the job are under that name. A follower may first find the session of a dead job, so it
//! keeps looking, and abandons one session before it follows the next.
//!
//! A follower whose deadline passes tells the leader, so that all ranks fail together and name the
//! same missing ranks. If rank 0 never comes, a follower leads as a substitute, only to say who
//! else is missing.

use std::time::Duration;

use mesh::Rank;
use serde::{Deserialize, Serialize};
use util::text::shown;

use super::{
    CheckIn, Collector, DEADLINE_PASSED, Exchange, Judge, OUTCOME, Outcome, Value, collect,
};
use crate::{BuildError, CommError, CommErrorKind, JsonStore, RELEASE, Result, on_hosts};

const SESSION: &str = "session";
/// Where a rank of another release says so, in place of its check-in.
const REFUSAL: &str = "refusal";
/// How long a substitute collects check-ins. Followers look for a new session four times as often.
const SUBSTITUTE_WINDOW: Duration = Duration::from_millis(600);

/// Every release must be able to read the name and the release. The first release wrote no other
/// of these fields, and cannot read this for lack of a `world`.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Session {
    name: String,
    release: Option<String>,
    #[serde(default)]
    ranks: u32,
    #[serde(default)]
    is_substitute: bool,
}

impl Session {
    fn is_of_this_release(&self) -> bool {
        self.release.as_deref() == Some(RELEASE)
    }

    fn error(&self) -> CommError {
        other_release(Rank(0), None, self.release.as_deref())
    }
}

/// It keeps its fields in every release.
#[derive(Serialize, Deserialize)]
struct Refusal {
    rank: u32,
    host: Option<String>,
    release: String,
}

/// A session that this rank has checked in to.
struct Attended {
    session: Session,
    keys: JsonStore,
    /// Whether its check-in is the one under its rank, which is the one that a success counts.
    holds_its_rank: bool,
    has_told_leader: bool,
}

/// How a session has ended for this rank, with its keys.
type Ended<Answer> = (JsonStore, Result<Answer>);

/// The error for a `rank` of another `release`, which is `None` for the first.
pub(crate) fn other_release(rank: Rank, host: Option<&str>, release: Option<&str>) -> CommError {
    let theirs =
        release.map_or("an older meshplan".to_owned(), |it| format!("meshplan {}", shown(it)));
    let cause = format!("rank {rank}{} runs {theirs}, but others run {RELEASE}", on_hosts(host));
    CommError::new(CommErrorKind::Disagreement, cause)
        .with_fix("install one meshplan version on every host")
        .with_ranks([rank])
        .with_hosts(host)
}

impl Exchange<'_> {
    pub(super) async fn meet<Body: Value, Rules: Judge<Body>>(
        &self,
        own: &CheckIn<Body>,
        rules: &Rules,
    ) -> Result<Rules::Answer> {
        // The second pass happens only if no leader answered in the first.
        for is_substitute in [false, true] {
            let mut ended = None;
            if is_substitute || self.participant.rank == Rank(0) {
                ended = self.lead(own, rules, is_substitute).await?;
            }
            if ended.is_none() {
                ended = self.follow(own).await?;
            }
            if let Some((keys, outcome)) = ended {
                return self.end_meeting(keys, outcome).await;
            }
        }
        Err(self.missing_leader().await)
    }

    async fn end_meeting<T>(&self, keys: JsonStore, outcome: Result<T>) -> Result<T> {
        let outcome = Ok(outcome?);
        self.confirm_reading(&keys, 1, &outcome).await;
        let mut state = self.participant.state.lock();
        state.next_round = Some(0);
        state.keys = keys.retry_for(Duration::ZERO);
        if self.participant.rank == Rank(0) {
            state.old_outcomes.push(keys.clone());
        }
        // While the outcome is there, the check-in keeps a second process from taking this rank.
        state.old_check_in = Some(keys);
        outcome
    }

    /// `None` if another leader has taken over.
    async fn lead<Body: Value, Rules: Judge<Body>>(
        &self,
        own: &CheckIn<Body>,
        rules: &Rules,
        is_substitute: bool,
    ) -> Result<Option<Ended<Rules::Answer>>> {
        let (name, release) = (self.keys.nonce()?, Some(RELEASE.to_owned()));
        let session = Session { name, release, ranks: own.world, is_substitute };
        let keys = self.keys.scoped(&session.name);
        collect::submit(&keys, own, session.ranks).await?;
        self.keys.set(SESSION, &session).await?;

        let leading_since = keys.now();
        let mut collector = Collector::new(&keys, session.ranks);
        let (mut is_replaced, mut refusal) = (false, None::<Refusal>);
        let stop = async || {
            let announced = self.keys.peek::<Session>(SESSION).await?;
            is_replaced = announced.is_some_and(|announced| announced != session);
            refusal = keys.peek(REFUSAL).await?;
            Ok(match is_substitute {
                _ if is_replaced || refusal.is_some() || keys.failure().is_some() => true,
                true => keys.since(leading_since) >= self.substitute_window(),
                false => {
                    self.elapsed() >= self.deadline
                        || keys.has(DEADLINE_PASSED).await?
                        || matches!(
                            keys.peek(OUTCOME).await?,
                            Some(Outcome::<Rules::Answer>::Decided(_))
                        )
                }
            })
        };
        collector.collect(self.wait_for_duplicates, stop).await?;
        if is_replaced {
            return Ok(None);
        }
        self.keys.remove(SESSION).await?;
        let proposal = match (keys.failure(), refusal) {
            (Some(interrupted), _) => Err(interrupted),
            (None, Some(Refusal { rank, host, release })) => {
                Err(other_release(Rank(rank), host.as_deref(), Some(&release)))
            }
            (None, None) => self.verdict(&mut collector, &keys, rules, is_substitute).await,
        };
        Ok(match keys.decide(OUTCOME, Outcome::Decided(proposal)).await? {
            Outcome::Decided(outcome) => Some((keys, outcome)),
            Outcome::Abandoned => None,
        })
    }

    /// `None` if no leader answered in time.
    async fn follow<Answer: Value>(
        &self,
        own: &CheckIn<impl Serialize>,
    ) -> Result<Option<Ended<Answer>>> {
        let mut latest = None::<Session>;
        let mut attended = None::<Attended>;
        // Counted from the start, like the deadline. It grows to give each leader time to answer.
        let mut limit = self.deadline;
        loop {
            let wait = (self.substitute_window() / 4).min(limit.saturating_sub(self.elapsed()));
            let announced = match (&latest, &attended) {
                (None, _) => self.keys.get::<Session>(SESSION, wait).await?,
                (Some(_), None) => {
                    self.keys.sleep(wait / 4).await;
                    self.keys.peek(SESSION).await?
                }
                (Some(_), Some(_)) => self.keys.peek(SESSION).await?,
            };
            if let Some(new) = announced.filter(|new| Some(new) != latest.as_ref()) {
                if let Some(ended) = self.abandon(attended.take()).await? {
                    return Ok(Some(ended));
                }
                attended = self.attend(&new, own).await?;
                let collecting = self.substitute_window() * u32::from(new.is_substitute);
                limit = limit.max(self.elapsed() + collecting + self.grace());
                latest = Some(new);
            }
            if let Some(current) = &mut attended {
                match self.outcome_of(current, wait).await? {
                    Some(Outcome::Decided(outcome)) => {
                        return Ok(Some(current.ended(own.rank, outcome)));
                    }
                    Some(Outcome::Abandoned) => attended = None,
                    None if self.elapsed() >= self.deadline && !current.has_told_leader => {
                        current.keys.set(DEADLINE_PASSED, &()).await?;
                        current.has_told_leader = true;
                        limit = limit.max(self.elapsed() + self.grace());
                    }
                    None => {}
                }
            }
            if let Some(interrupted) = self.keys.failure() {
                if let Some(Attended { keys, .. }) = attended {
                    keys.set_if_absent(OUTCOME, &Outcome::<()>::Decided(Err(interrupted.clone())))
                        .await?;
                }
                return Err(interrupted);
            }
            if self.elapsed() >= limit {
                return match latest.filter(|session| !session.is_of_this_release()) {
                    Some(foreign) => Err(foreign.error().with_note("or did so in an earlier job")),
                    None => self.abandon(attended).await,
                };
            }
        }
    }

    /// Checks in, unless the session has ended already: then it is of an earlier job.
    async fn attend(
        &self,
        session: &Session,
        own: &CheckIn<impl Serialize>,
    ) -> Result<Option<Attended>> {
        let keys = self.keys.scoped(&session.name);
        if keys.has(OUTCOME).await? {
            return Ok(None);
        }
        let mut holds_its_rank = false;
        if session.is_of_this_release() {
            holds_its_rank = collect::submit(&keys, own, session.ranks).await?;
        } else {
            // The first release's leader looks only for check-ins. It refuses one that it cannot read.
            let key = match session.release {
                Some(_) => REFUSAL.to_owned(),
                None => collect::rank_key(own.rank),
            };
            let (host, release) = (own.host.clone(), RELEASE.to_owned());
            keys.set_if_absent(&key, &Refusal { rank: own.rank, host, release }).await?;
            // Our own store is as new as the job, so nothing in it is left over.
            if keys.host().rank().is_some() {
                return Err(session.error());
            }
        }
        Ok(Some(Attended {
            session: session.clone(),
            keys,
            holds_its_rank,
            has_told_leader: false,
        }))
    }

    async fn outcome_of<Answer: Value>(
        &self,
        attended: &Attended,
        wait: Duration,
    ) -> Result<Option<Outcome<Answer>>> {
        if attended.session.is_of_this_release() {
            return attended.keys.get(OUTCOME, wait).await;
        }
        // Whatever it says, it shows that a leader of that release is alive.
        let outcome = attended.keys.get::<serde::de::IgnoredAny>(OUTCOME, wait).await?;
        Ok(outcome.map(|_| Outcome::Decided(Err(attended.session.error()))))
    }

    /// Makes sure that the session cannot succeed without this rank. If it is too late for that,
    /// this rank takes the outcome.
    async fn abandon<Answer: Value>(
        &self,
        attended: Option<Attended>,
    ) -> Result<Option<Ended<Answer>>> {
        let Some(attended) = attended.filter(|it| it.session.is_of_this_release()) else {
            return Ok(None);
        };
        Ok(match attended.keys.decide(OUTCOME, Outcome::Abandoned).await? {
            Outcome::Decided(outcome) => Some(attended.ended(self.participant.rank.0, outcome)),
            Outcome::Abandoned => None,
        })
    }

    /// It grows with the world, so that all followers together ask the store at a constant rate.
    fn substitute_window(&self) -> Duration {
        SUBSTITUTE_WINDOW * self.participant.world.div_ceil(128).min(64)
    }
}

impl Attended {
    fn ended<Answer>(&self, rank: u32, outcome: Result<Answer>) -> Ended<Answer> {
        if outcome.is_err() || self.holds_its_rank {
            return (self.keys.clone(), outcome);
        }
        let cause = format!("the job had all its ranks before this process came as rank {rank}");
        let error = CommError::new(CommErrorKind::Disagreement, cause)
            .with_fix("give each process a rank of its own, and each job a store of its own")
            .with_ranks([Rank(rank)]);
        (self.keys.clone(), Err(error))
    }
}
