//! The limit on the files that a job reads, and what to do when one cannot be read.

use std::io::{self, ErrorKind};

use mesh::{Diagnostic, Message};
use util::message;

/// The largest job file or saved plan: 64 MiB.
pub const MAX_FILE_BYTES: u64 = 64 << 20;

/// Why the file that `name` describes could not be read as text.
pub(crate) fn unreadable(name: impl Into<Message>, error: &io::Error) -> Diagnostic {
    let diagnostic = Diagnostic::new(message!("cannot read {}: {error}", name));
    match error.kind() {
        ErrorKind::InvalidData => diagnostic.with_fix("save it as plain text in UTF-8"),
        _ => diagnostic,
    }
}
