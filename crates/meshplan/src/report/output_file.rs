//! The kinds of file that reports are saved as.

use std::path::Path;

use util::file::may_replace;

use super::ReportError;
use crate::Job;

/// A kind of file that meshplan writes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum OutputFile {
    /// A job file with a fingerprint.
    SavedPlan,
    /// Any job file.
    JobFile,
    /// A plan written for another tool.
    Export,
    /// An HTML page or an SVG picture.
    Drawing,
}

impl OutputFile {
    /// Checks that writing this kind of file to `path` would destroy no file of another kind. That
    /// happens when the output's name is left out, as in `--html topo.xml job.log`.
    ///
    /// # Errors
    /// `path` holds something else.
    pub fn check_target(self, path: &Path) -> Result<(), ReportError> {
        if may_replace(path, |start| self.describes(path, start)) {
            return Ok(());
        }
        let kind = match self {
            Self::SavedPlan => "saved plan",
            Self::JobFile => "job file",
            Self::Export => "export",
            Self::Drawing => "page or picture",
        };
        Err(ReportError::invalid(
            format!("{path:?} exists and is no {kind}"),
            "choose another name, or remove it first",
        ))
    }

    fn describes(self, path: &Path, start: &[u8]) -> bool {
        match self {
            Self::SavedPlan => Job::load(path).is_ok_and(|job| job.is_saved_plan()),
            Self::JobFile => Job::load(path).is_ok(),
            // Every export says so in its first lines.
            Self::Export => String::from_utf8_lossy(start).contains("Written by meshplan"),
            Self::Drawing => {
                let extension = path.extension().unwrap_or_default();
                ["html", "htm", "svg"].iter().any(|ours| extension.eq_ignore_ascii_case(ours))
                    || start.starts_with(b"<!doc")
                    || start.starts_with(b"<svg ")
            }
        }
    }
}
