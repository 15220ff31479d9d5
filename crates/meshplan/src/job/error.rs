//! Why a job was refused, and where in its file.

use std::fmt;

use mesh::{Diagnostic, Setting};

/// Why a job could not be read, planned or saved. It prints its file and line, where it has them,
/// and its cause and fix, which [`diagnostic`](Self::diagnostic) gives apart.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct JobError {
    diagnostic: Diagnostic,
    location: Option<Location>,
}

/// A line of a file. Its texts are safe to print.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Location {
    pub file: String,
    pub line: usize,
    pub excerpt: String,
}

impl JobError {
    pub(super) fn at(diagnostic: Diagnostic, location: Option<Location>) -> Self {
        Self { diagnostic, location }
    }

    /// The cause, the fix, the settings and the numbers, each apart.
    pub fn diagnostic(&self) -> Diagnostic {
        self.diagnostic.clone()
    }

    /// The name of the file that has the [line](Self::line) at fault.
    pub fn file(&self) -> Option<&str> {
        self.location.as_ref().map(|location| location.file.as_str())
    }

    /// The line of the file that is at fault, counted from 1.
    pub fn line(&self) -> Option<usize> {
        self.location.as_ref().map(|location| location.line)
    }

    /// The start of that line's text.
    pub fn excerpt(&self) -> Option<&str> {
        self.location.as_ref().map(|location| location.excerpt.as_str())
    }

    /// The same error with its settings written as [`Message::spelt`](mesh::Message::spelt) writes them.
    #[must_use]
    pub fn spelt(&self, spelling: impl Fn(&Setting) -> Option<String>) -> Self {
        Self::at(self.diagnostic.spelt(spelling), self.location.clone())
    }
}

/// An error with no line.
impl From<Diagnostic> for JobError {
    fn from(diagnostic: Diagnostic) -> Self {
        Self::at(diagnostic, None)
    }
}

impl fmt::Display for JobError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.location {
            Some(Location { file, line, excerpt }) => {
                write!(f, "{file}:{line}: {}\n  line {line} | {excerpt}", self.diagnostic)
            }
            None => self.diagnostic.fmt(f),
        }
    }
}

impl std::error::Error for JobError {}
