//! Why communication failed.

use std::{collections::BTreeSet, fmt};

use mesh::{Diagnostic, Finding, MeshError, Rank, Severity};
use serde::{Deserialize, Serialize};
use util::{Message, message, text};

use crate::rank_set::RankSet;

/// A result whose error is a [`CommError`].
pub type Result<T> = std::result::Result<T, CommError>;

/// What sort of failure a [`CommError`] is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum CommErrorKind {
    /// A bad argument, refused before anything was queued. An open mesh stays usable.
    Invalid,
    /// A library, a device, memory or a thread could not be had. An open mesh stays usable.
    Unavailable,
    /// Ranks came with different plans or options.
    Disagreement,
    /// A deadline passed.
    Timeout,
    /// A rank panicked, aborted, or left while others needed it.
    RankFailed,
    /// Ranks of one group made different calls.
    Mismatch,
    /// A communicator has other members than planned, or returned wrong data.
    ProofFailed,
    /// NCCL, CUDA or MPI reported an error.
    Backend,
    /// The store could not be read or written.
    Store,
    /// The other ranks have regrouped without this one, which should exit.
    Excluded,
    /// Fewer whole replicas are left than a regrouping needs.
    TooFewReplicas,
    /// Half of the nodes or more are out of reach. They may be going on by themselves, so these
    /// ranks do not regroup.
    NoMajority,
}

/// Why communication failed. The message names the operation, the axis and, where known, the ranks.
///
/// Any [kind](CommErrorKind) but `Invalid` and `Unavailable` aborts the whole mesh. Its
/// serialised form is for ranks of one release, and may change.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct CommError(Box<Details>);

/// Ranks pass this through the store, so that all report the first cause.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
struct Details {
    kind: CommErrorKind,
    /// Its cause does not name the operation.
    diagnostic: Diagnostic,
    /// The operation and its axis.
    during: Option<(Operation, String)>,
    dead: RankSet,
    behind: RankSet,
    unknown: RankSet,
}

#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
enum Operation {
    Exchange(Phase),
    /// A collective, or a step of opening or closing.
    Named(String),
}

/// What the ranks are in an exchange for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    /// To learn where they all are.
    Join,
    /// To compare their plans and options.
    Agree,
    /// Only to wait for each other.
    Barrier,
    /// To learn that all have opened their communicators.
    Open,
}

impl Operation {
    fn name(&self) -> &str {
        match self {
            Self::Exchange(Phase::Join) => "join",
            Self::Exchange(Phase::Agree) => "agree",
            Self::Exchange(Phase::Barrier) => "barrier",
            Self::Exchange(Phase::Open) => "open",
            Self::Named(name) => name,
        }
    }
}

impl CommError {
    /// The sort of failure.
    pub fn kind(&self) -> CommErrorKind {
        self.0.kind
    }

    /// The operation that failed, such as `all_gather` or `split`.
    pub fn operation(&self) -> Option<&str> {
        self.0.during.as_ref().map(|(operation, _)| operation.name())
    }

    /// The axis, view or label of that operation.
    pub fn axis(&self) -> Option<&str> {
        self.0.during.as_ref().map(|(_, axis)| axis.as_str())
    }

    /// The ranks at fault, ascending; none where that is unknown.
    pub fn ranks(&self) -> Vec<Rank> {
        self.0.diagnostic.ranks()
    }

    /// The ranks that are known to be dead, ascending: their connection has closed, or they have
    /// been silent for the heartbeat limit. A frozen rank counts, and so does one that is cut off.
    pub fn dead_ranks(&self) -> Vec<Rank> {
        self.0.dead.to_vec()
    }

    /// The ranks that live, but have not reached a call that timed out, ascending.
    pub fn behind_ranks(&self) -> Vec<Rank> {
        self.0.behind.to_vec()
    }

    /// The ranks that gave no answer, but are not known to be dead, ascending.
    pub fn unknown_ranks(&self) -> Vec<Rank> {
        self.0.unknown.to_vec()
    }

    /// The cause, the fix, the settings that it names, and the ranks and hosts at fault.
    pub fn diagnostic(&self) -> Diagnostic {
        let diagnostic = self.0.diagnostic.clone();
        let Some((operation, axis)) = &self.0.during else { return diagnostic };
        let (operation, axis) = (operation.name(), text::shown(axis));
        diagnostic.with_cause(message!("{operation} on {axis}: {}", self.0.diagnostic.cause()))
    }

    /// The failure as a finding, with the code that `meshplan check` gives it.
    pub fn finding(&self) -> Finding {
        let is_arriving =
            matches!(self.0.during, Some((Operation::Exchange(Phase::Join | Phase::Agree), _)));
        let code = match self.kind() {
            CommErrorKind::Timeout if is_arriving => "missing-rank",
            CommErrorKind::RankFailed if is_arriving && !self.0.dead.is_empty() => "missing-rank",
            CommErrorKind::Timeout => "timeout",
            CommErrorKind::Disagreement | CommErrorKind::Mismatch => "ranks-disagree",
            CommErrorKind::RankFailed
            | CommErrorKind::Excluded
            | CommErrorKind::TooFewReplicas
            | CommErrorKind::NoMajority => "rank-failed",
            CommErrorKind::ProofFailed => "wrong-data",
            CommErrorKind::Store => "store-failed",
            _ => "backend-failed",
        };
        let mut diagnostic = self.diagnostic();
        if diagnostic.fix().is_none() {
            diagnostic = diagnostic.with_fix("see the output of the ranks named");
        }
        Finding::from_diagnostic(Severity::Error, code, diagnostic)
    }

    fn changed(mut self, change: impl FnOnce(Diagnostic) -> Diagnostic) -> Self {
        self.0.diagnostic = change(self.0.diagnostic);
        self
    }
}

/// How meshplan's crates build a [`CommError`]. It is a trait so that it can stay out of the public
/// interface, where the error itself is re-exported.
pub trait BuildError: Sized {
    /// An error that says what `diagnostic` says.
    fn from_diagnostic(kind: CommErrorKind, diagnostic: Diagnostic) -> Self;

    /// An error with a cause, and as yet no fix.
    fn new(kind: CommErrorKind, cause: impl Into<Message>) -> Self {
        Self::from_diagnostic(kind, Diagnostic::new(cause))
    }

    /// [`CommErrorKind::Invalid`].
    fn invalid(cause: impl Into<Message>) -> Self {
        Self::new(CommErrorKind::Invalid, cause)
    }

    /// [`CommErrorKind::Unavailable`].
    fn unavailable(cause: impl Into<Message>) -> Self {
        Self::new(CommErrorKind::Unavailable, cause)
    }

    /// Replaces the kind.
    fn with_kind(self, kind: CommErrorKind) -> Self;
    /// Sets the fix.
    fn with_fix(self, fix: impl Into<Message>) -> Self;
    /// Sets the ranks at fault.
    fn with_ranks(self, ranks: impl IntoIterator<Item = Rank>) -> Self;
    /// Sets [`CommError::dead_ranks`].
    fn with_dead(self, ranks: impl IntoIterator<Item = Rank>) -> Self;
    /// Sets [`CommError::behind_ranks`].
    fn with_behind(self, ranks: impl IntoIterator<Item = Rank>) -> Self;
    /// Sets [`CommError::unknown_ranks`].
    fn with_unknown(self, ranks: impl IntoIterator<Item = Rank>) -> Self;
    /// Sets the hosts at fault.
    fn with_hosts(self, hosts: impl IntoIterator<Item = impl Into<String>>) -> Self;
    /// Adds a number that the cause mentions.
    fn with_size(self, name: &'static str, size: impl Into<u64>) -> Self;
    /// Names the operation, unless the error already names the one that failed first.
    fn during(self, operation: &str, axis: &str) -> Self;
    /// As [`during`](Self::during), for an exchange.
    fn during_phase(self, phase: Phase) -> Self;
    /// Puts `context` and a colon before the cause.
    fn with_context(self, context: impl Into<Message>) -> Self;
    /// Adds `facts` to the cause, after a semicolon.
    fn with_facts(self, facts: impl Into<Message>) -> Self;
    /// Adds `note` to the cause, in brackets.
    fn with_note(self, note: &str) -> Self;
}

impl BuildError for CommError {
    fn from_diagnostic(kind: CommErrorKind, diagnostic: Diagnostic) -> Self {
        let [dead, behind, unknown] = Default::default();
        Self(Box::new(Details { kind, diagnostic, during: None, dead, behind, unknown }))
    }

    fn with_kind(mut self, kind: CommErrorKind) -> Self {
        self.0.kind = kind;
        self
    }

    fn with_fix(self, fix: impl Into<Message>) -> Self {
        self.changed(|diagnostic| diagnostic.with_fix(fix))
    }

    fn with_ranks(self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        self.changed(|diagnostic| diagnostic.with_ranks(ranks))
    }

    fn with_dead(mut self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        self.0.dead = ranks.into_iter().collect();
        self
    }

    fn with_behind(mut self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        self.0.behind = ranks.into_iter().collect();
        self
    }

    fn with_unknown(mut self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        self.0.unknown = ranks.into_iter().collect();
        self
    }

    fn with_hosts(self, hosts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.changed(|diagnostic| diagnostic.with_hosts(hosts))
    }

    fn with_size(self, name: &'static str, size: impl Into<u64>) -> Self {
        self.changed(|diagnostic| diagnostic.with_size(name, size))
    }

    fn during(mut self, operation: &str, axis: &str) -> Self {
        self.0.during.get_or_insert_with(|| (Operation::Named(operation.into()), axis.into()));
        self
    }

    fn during_phase(mut self, phase: Phase) -> Self {
        self.0.during.get_or_insert_with(|| (Operation::Exchange(phase), "world".into()));
        self
    }

    fn with_context(self, context: impl Into<Message>) -> Self {
        let cause = message!("{}: {}", context, self.0.diagnostic.cause());
        self.changed(|diagnostic| diagnostic.with_cause(cause))
    }

    fn with_facts(self, facts: impl Into<Message>) -> Self {
        let cause = message!("{}; {}", self.0.diagnostic.cause(), facts);
        self.changed(|diagnostic| diagnostic.with_cause(cause))
    }

    fn with_note(self, note: &str) -> Self {
        let cause = message!("{} ({note})", self.0.diagnostic.cause());
        self.changed(|diagnostic| diagnostic.with_cause(cause))
    }
}

/// `rank 3` or `ranks 1-2, 7`.
pub fn name_ranks(ranks: &[Rank]) -> String {
    text::numbered("rank", ranks.iter().copied())
}

/// ` (gpu1, gpu2)`, or nothing without hosts.
pub fn on_hosts<'a>(hosts: impl IntoIterator<Item = &'a str>) -> String {
    let hosts: BTreeSet<_> = hosts.into_iter().collect();
    if hosts.is_empty() {
        return String::new();
    }
    format!(" ({})", text::some_of(hosts.into_iter().map(text::shown), 4))
}

impl fmt::Display for CommError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.diagnostic().fmt(f)
    }
}

/// Readable, since `main` prints a returned error this way.
impl fmt::Debug for CommError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for CommError {}

/// A refusal, of the kind [`Invalid`](CommErrorKind::Invalid).
impl From<Diagnostic> for CommError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::from_diagnostic(CommErrorKind::Invalid, diagnostic)
    }
}

impl From<MeshError> for CommError {
    fn from(error: MeshError) -> Self {
        error.diagnostic().into()
    }
}

impl From<launch::LaunchError> for CommError {
    fn from(error: launch::LaunchError) -> Self {
        error.diagnostic().into()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn facts_and_notes_never_become_the_fix() {
        let error = CommError::new(CommErrorKind::Backend, "CUDA error 700")
            .with_facts("dead: rank 3")
            .with_note("seen by rank 1")
            .with_ranks([Rank(3)])
            .during("all_reduce", "tp");
        let finding = error.finding();
        assert_eq!(
            finding.message(),
            "all_reduce on tp: CUDA error 700; dead: rank 3 (seen by rank 1)"
        );
        assert_eq!(finding.fix(), "see the output of the ranks named");
        assert_eq!(finding.ranks(), [Rank(3)]);
        assert_eq!(error.with_fix("reboot; then retry").finding().fix(), "reboot; then retry");
    }

    #[test]
    fn only_a_timeout_on_arriving_is_a_missing_rank() {
        let timeout = || CommError::new(CommErrorKind::Timeout, "late");
        assert_eq!(timeout().during_phase(Phase::Join).finding().code(), "missing-rank");
        assert_eq!(timeout().during_phase(Phase::Agree).finding().code(), "missing-rank");
        assert_eq!(timeout().during_phase(Phase::Barrier).finding().code(), "timeout");
    }
}
