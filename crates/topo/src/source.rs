//! Where a fact was read.

use std::{fmt, sync::Arc};

use util::text;

/// A file, and a line of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Source {
    file: Arc<str>,
    line: u64,
}

impl Source {
    /// A whole file, or another origin that has no lines.
    pub(crate) fn new(file: &str) -> Self {
        Self { file: text::printable(file).into(), line: 0 }
    }

    pub(crate) fn on_line(&self, line: u64) -> Self {
        Self { file: Arc::clone(&self.file), line }
    }

    /// The name that the file was given by.
    pub fn file(&self) -> &str {
        &self.file
    }

    /// The line, counted from 1. `None` for a fact that has none, such as one from sysfs.
    pub fn line(&self) -> Option<u64> {
        (self.line > 0).then_some(self.line)
    }
}

impl fmt::Display for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.line() {
            Some(line) => write!(f, "{}:{line}", self.file),
            None => f.write_str(&self.file),
        }
    }
}

/// A value and where it was read.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Seen<T> {
    pub value: T,
    pub at: Source,
}

/// Text from a file, cut to a length that suits a message and safe to print.
pub(crate) fn excerpt(text: &str) -> String {
    text::excerpt(text, 200)
}
