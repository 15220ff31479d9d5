//! Something worth telling the user, as data.

use std::fmt;

use crate::{Diagnostic, Message, Rank, Setting};

/// How much a [`Finding`] matters. There will be no others, since exit codes rest on these.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Severity {
    /// Worth knowing; often intended.
    Note,
    /// The job runs, but probably not as intended.
    Warning,
    /// The job fails or gives wrong results.
    Error,
}

impl fmt::Display for Severity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Note => "note",
            Self::Warning => "warning",
            Self::Error => "error",
        })
    }
}

/// An observation about a job, with its fix. Match on the [code](Self::code); the words may change.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Finding {
    severity: Severity,
    code: &'static str,
    diagnostic: Diagnostic,
    needs_fix: bool,
}

impl Finding {
    /// A finding with a kebab-case `code`.
    pub fn new(
        severity: Severity,
        code: &'static str,
        message: impl Into<Message>,
        fix: impl Into<Message>,
    ) -> Self {
        Self::from_diagnostic(severity, code, Diagnostic::new(message).with_fix(fix))
    }

    /// A finding with the cause, fix, ranks and hosts of an error.
    pub fn from_diagnostic(severity: Severity, code: &'static str, diagnostic: Diagnostic) -> Self {
        Self { severity, code, diagnostic, needs_fix: true }
    }

    /// Sets the ranks that it is about.
    #[must_use]
    pub fn with_ranks(self, ranks: impl IntoIterator<Item = Rank>) -> Self {
        Self { diagnostic: self.diagnostic.with_ranks(ranks), ..self }
    }

    /// Sets the hosts that it is about.
    #[must_use]
    pub fn with_hosts(self, hosts: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { diagnostic: self.diagnostic.with_hosts(hosts), ..self }
    }

    /// Marks it as information: nothing has to change, and its [fix](Self::fix) is only a hint.
    #[must_use]
    pub fn needing_no_fix(self) -> Self {
        Self { needs_fix: false, ..self }
    }

    /// How much it matters.
    pub fn severity(&self) -> Severity {
        self.severity
    }

    /// A stable name such as `uneven-nodes`.
    pub fn code(&self) -> &'static str {
        self.code
    }

    /// What was found.
    pub fn message(&self) -> &str {
        self.diagnostic.cause().as_str()
    }

    /// What to do about it.
    pub fn fix(&self) -> &str {
        self.diagnostic.fix().map_or("", Message::as_str)
    }

    /// Whether anything should change. If not, the [fix](Self::fix) is only a hint.
    pub fn needs_fix(&self) -> bool {
        self.needs_fix
    }

    /// The ranks that it is about, ascending. None if it is about the whole job, or they are unknown.
    pub fn ranks(&self) -> Vec<Rank> {
        self.diagnostic.ranks()
    }

    /// The hosts that it is about, sorted. None if it is about the whole job, or they are unknown.
    pub fn hosts(&self) -> &[String] {
        self.diagnostic.hosts()
    }

    /// The settings that its message and fix name.
    pub fn settings(&self) -> Vec<&Setting> {
        self.diagnostic.settings()
    }

    /// Its message and fix as [`Message`]s, with the rest of its data.
    pub fn diagnostic(&self) -> &Diagnostic {
        &self.diagnostic
    }

    /// The same finding with its settings written as [`Message::spelt`] writes them.
    #[must_use]
    pub fn spelt(&self, spelling: impl Fn(&Setting) -> Option<String>) -> Self {
        Self { diagnostic: self.diagnostic.spelt(spelling), ..*self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let label = if self.needs_fix { "fix" } else { "hint" };
        write!(f, "{}[{}]: {}; {label}: {}", self.severity, self.code, self.message(), self.fix())
    }
}
