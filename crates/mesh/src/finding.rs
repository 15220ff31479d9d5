//! Something worth telling the user, as data.

use std::fmt;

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
    message: String,
    fix: String,
}

impl Finding {
    /// A finding with a kebab-case `code`.
    pub fn new(
        severity: Severity,
        code: &'static str,
        message: impl Into<String>,
        fix: impl Into<String>,
    ) -> Self {
        Self { severity, code, message: message.into(), fix: fix.into() }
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
        &self.message
    }

    /// What to do about it.
    pub fn fix(&self) -> &str {
        &self.fix
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}]: {}; fix: {}", self.severity, self.code, self.message, self.fix)
    }
}
