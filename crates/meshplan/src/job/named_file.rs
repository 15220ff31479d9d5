//! Another file that a key of the job names.

use std::path::PathBuf;

use mesh::Diagnostic;
use util::{file::load_text, key, message, text::excerpt};

use crate::{MAX_FILE_BYTES, io::unreadable};

pub(super) struct NamedFile {
    pub key: &'static str,
    pub path: PathBuf,
}

impl NamedFile {
    pub fn read(&self) -> Result<String, Diagnostic> {
        let text = load_text(&self.path, MAX_FILE_BYTES)
            .map_err(|error| self.blame(unreadable("it", &error)))?;
        if text.trim().is_empty() {
            return Err(self.blame(Diagnostic::new("the file is empty").with_fix("copy it again")));
        }
        Ok(text)
    }

    /// `diagnostic`, said of this file.
    pub fn blame(&self, diagnostic: Diagnostic) -> Diagnostic {
        let name = excerpt(&self.path.to_string_lossy(), 400);
        let cause = message!("{} names {name}: {}", key(self.key), diagnostic.cause());
        diagnostic.with_cause(cause).about(self.key)
    }
}
