//! Why communication failed.

use std::{collections::BTreeSet, fmt};

use mesh::{MeshError, Rank, text};
use serde::{Deserialize, Serialize};

pub(crate) type Result<T> = std::result::Result<T, CommError>;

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
    message: String,
    /// The operation and its axis.
    during: Option<(String, String)>,
    /// The field that ranks disagree on.
    disputed: Option<String>,
    /// The first and last of each run, since every rank may be sent a list of half the world.
    ranks: Vec<(u32, u32)>,
}

impl CommError {
    /// The sort of failure.
    pub fn kind(&self) -> CommErrorKind {
        self.0.kind
    }

    /// The operation that failed, such as `all_gather` or `split`.
    pub fn operation(&self) -> Option<&str> {
        self.0.during.as_ref().map(|(operation, _)| operation.as_str())
    }

    /// The axis, view or label of that operation.
    pub fn axis(&self) -> Option<&str> {
        self.0.during.as_ref().map(|(_, axis)| axis.as_str())
    }

    /// The ranks at fault, ascending; none where that is unknown.
    pub fn ranks(&self) -> Vec<Rank> {
        // They may come from the store.
        let ranks = self.0.ranks.iter().flat_map(|&(first, last)| first..=last);
        ranks.take(mesh::MAX_RANKS as usize).map(Rank).collect()
    }

    pub(crate) fn new(kind: CommErrorKind, message: impl Into<String>) -> Self {
        Self(Box::new(Details {
            kind,
            message: message.into(),
            during: None,
            disputed: None,
            ranks: Vec::new(),
        }))
    }

    /// For the `meshplan` crate.
    #[doc(hidden)]
    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(CommErrorKind::Invalid, message)
    }

    /// For the command: the field that ranks disagree on.
    #[doc(hidden)]
    pub fn disputed(&self) -> Option<&str> {
        self.0.disputed.as_deref()
    }

    /// For the command: what this prints, in two parts.
    #[doc(hidden)]
    pub fn cause_and_fix(&self) -> (String, Option<&str>) {
        let cause = self.cause();
        (self.heading() + cause, self.0.message[cause.len()..].strip_prefix("; "))
    }

    fn heading(&self) -> String {
        let heading =
            |(operation, axis): &(_, String)| format!("{operation} on {}: ", text::shown(axis));
        self.0.during.as_ref().map(heading).unwrap_or_default()
    }

    pub(crate) fn disputing(mut self, field: &str) -> Self {
        self.0.disputed = Some(field.to_owned());
        self
    }

    pub(crate) fn unavailable(message: impl Into<String>) -> Self {
        Self::new(CommErrorKind::Unavailable, message)
    }

    pub(crate) fn blaming(mut self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        let mut ranks: Vec<u32> = ranks.into_iter().map(|rank| rank.0).collect();
        ranks.sort_unstable();
        let runs = ranks.chunk_by(|a, b| b - a <= 1);
        self.0.ranks = runs.map(|run| (run[0], run[run.len() - 1])).collect();
        self
    }

    /// Names the operation, unless the error already names the one that failed first.
    pub(crate) fn during(mut self, operation: &str, axis: &str) -> Self {
        self.0.during.get_or_insert_with(|| (operation.to_owned(), axis.to_owned()));
        self
    }

    /// The message without its fix.
    pub(crate) fn cause(&self) -> &str {
        self.0.message.rsplit_once("; ").map_or(&self.0.message, |(cause, _)| cause)
    }

    /// Puts `facts` between the message's cause and its fix.
    pub(crate) fn explained(mut self, facts: &str) -> Self {
        self.0.message.insert_str(self.cause().len(), &format!("; {facts}"));
        self
    }

    pub(crate) fn noting(mut self, note: &str) -> Self {
        self.0.message = format!("{} ({note})", self.0.message);
        self
    }
}

/// `rank 3` or `ranks 1-2, 7`.
pub(crate) fn named(ranks: &[Rank]) -> String {
    let mut sorted = ranks.to_vec();
    sorted.sort_unstable();
    format!("rank{} {}", if ranks.len() == 1 { "" } else { "s" }, text::ranges(sorted))
}

/// ` (gpu1, gpu2)`, or nothing without hosts.
pub(crate) fn on_hosts<'a>(hosts: impl IntoIterator<Item = &'a str>) -> String {
    let hosts: BTreeSet<_> = hosts.into_iter().collect();
    let shown: Vec<_> = hosts.iter().take(4).map(|host| text::shown(host)).collect();
    match hosts.len() {
        0 => String::new(),
        1..=4 => format!(" ({})", shown.join(", ")),
        count => format!(" ({} and {} more)", shown.join(", "), count - 4),
    }
}

impl fmt::Display for CommError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.heading(), self.0.message)
    }
}

/// Readable, since `main` prints a returned error this way.
impl fmt::Debug for CommError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self}", self.0.kind)
    }
}

impl std::error::Error for CommError {}

impl From<MeshError> for CommError {
    fn from(error: MeshError) -> Self {
        Self::invalid(error.to_string())
    }
}

impl From<launch::LaunchError> for CommError {
    fn from(error: launch::LaunchError) -> Self {
        Self::invalid(error.to_string())
    }
}
