//! Why there is no report.

use std::fmt;

use axes::AxesError;
use launch::LaunchError;
use mesh::{Diagnostic, MeshError, Setting};
use topo::TopoError;
use util::Message;

use crate::JobError;

/// Why there is no report. The command exits with 2 for each of these.
#[derive(thiserror::Error)]
#[non_exhaustive]
pub enum ReportError {
    /// The job cannot be read, planned or estimated.
    #[error(transparent)]
    Job(#[from] JobError),
    /// The launcher's variables are wrong.
    #[error(transparent)]
    Launch(#[from] LaunchError),
    /// A rank or a mesh is wrong.
    #[error(transparent)]
    Mesh(#[from] MeshError),
    /// A rule, a spec or a shape is wrong.
    #[error(transparent)]
    Axes(#[from] AxesError),
    /// A topology, a log or a setting of NCCL's is wrong.
    #[error(transparent)]
    Topo(#[from] TopoError),
    /// The target cannot express the plan.
    #[cfg(feature = "export")]
    #[error(transparent)]
    Export(#[from] crate::export::ExportError),
    /// The plan is too large for a page.
    #[cfg(feature = "draw")]
    #[error(transparent)]
    Draw(#[from] crate::draw::DrawError),
    /// A communicator refused an argument. The [driver](crate::driver) turns every other
    /// `CommError` into a finding.
    #[cfg(feature = "comm")]
    #[error(transparent)]
    Comm(#[from] comm::CommError),
    /// Other bad input.
    #[error(transparent)]
    Invalid(#[from] Diagnostic),
}

impl ReportError {
    pub(crate) fn invalid(cause: impl Into<Message>, fix: impl Into<Message>) -> Self {
        Self::Invalid(Diagnostic::new(cause).with_fix(fix))
    }

    /// Its cause, its fix and the settings that they name.
    pub fn diagnostic(&self) -> Diagnostic {
        match self {
            Self::Job(error) => error.diagnostic(),
            Self::Launch(error) => error.diagnostic(),
            Self::Mesh(error) => error.diagnostic(),
            Self::Axes(error) => error.diagnostic(),
            Self::Topo(error) => error.diagnostic(),
            #[cfg(feature = "export")]
            Self::Export(error) => error.diagnostic(),
            #[cfg(feature = "draw")]
            Self::Draw(error) => error.diagnostic(),
            #[cfg(feature = "comm")]
            Self::Comm(error) => Diagnostic::new(error.to_string()),
            Self::Invalid(diagnostic) => diagnostic.clone(),
        }
    }

    /// What it prints, but with settings written as in [`Report::spelt`](super::Report::spelt).
    pub fn to_text(&self, spelling: impl Fn(&Setting) -> Option<String>) -> String {
        match self {
            // It also prints its file and line.
            Self::Job(error) => error.spelt(spelling).to_string(),
            other => other.diagnostic().spelt(spelling).to_string(),
        }
    }
}

/// Readable, since `main` prints a returned error this way.
impl fmt::Debug for ReportError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
