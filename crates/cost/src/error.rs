//! Why a model, a set-up or a layout was refused.

use mesh::{Diagnostic, MAX_RANKS, MeshError, Message};
use util::{key, message};

/// Why a model, a set-up or a layout was refused. It prints its cause and a fix, which
/// [`diagnostic`](Self::diagnostic) gives apart.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct CostError(Diagnostic);

impl CostError {
    /// An error about the setting `key`.
    pub(crate) fn new(
        key: &'static str,
        cause: impl Into<Message>,
        fix: impl Into<Message>,
    ) -> Self {
        Self(Diagnostic::new(cause).with_fix(fix).about(key))
    }

    /// Adds a setting that may be at fault too.
    pub(crate) fn also_about(self, key: &'static str) -> Self {
        Self(self.0.about(key))
    }

    pub(crate) fn with_size(self, name: &'static str, size: impl Into<u64>) -> Self {
        Self(self.0.with_size(name, size))
    }

    /// The cause, the fix, the settings and the numbers, each apart.
    pub fn diagnostic(&self) -> Diagnostic {
        self.0.clone()
    }
}

impl From<MeshError> for CostError {
    fn from(error: MeshError) -> Self {
        Self(error.diagnostic())
    }
}

impl From<CostError> for Diagnostic {
    fn from(error: CostError) -> Self {
        error.0
    }
}

pub(crate) fn check_count(name: &'static str, value: u32) -> Result<u32, CostError> {
    if (1..=MAX_RANKS).contains(&value) {
        return Ok(value);
    }
    let fix = format!("use a number from 1 to {MAX_RANKS}");
    Err(CostError::new(name, message!("{} is {value}", key(name)), fix).with_size(name, value))
}

/// The range keeps every time finite, and catches a figure given in a far smaller unit.
pub(crate) fn check_rate(name: &'static str, value: f64) -> Result<f64, CostError> {
    if (1e-3..=1e7).contains(&value) {
        return Ok(value);
    }
    let fix = "use a number from 0.001 to 10000000";
    Err(CostError::new(name, message!("{} is {value:?}", key(name)), fix))
}
