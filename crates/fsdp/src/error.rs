//! Why training failed.

use std::fmt;

use meshplan::{AxesError, CommError, MeshError};

pub(crate) type Result<T> = std::result::Result<T, TrainError>;

/// Why training failed. A call that all ranks make fails on all of them alike, and unless the
/// error is [`Comm`](Self::Comm), their mesh stays usable.
#[derive(Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum TrainError {
    /// A model, setting, plan or text that cannot be trained with.
    #[error("{0}")]
    Invalid(String),
    /// A checkpoint that is damaged or another model's, or that cannot be read or written.
    #[error("{0}")]
    Checkpoint(String),
    /// Memory, a device or a thread could not be had.
    #[error("{0}")]
    Unavailable(String),
    /// The loss or a gradient is infinite or NaN. The step changed nothing.
    #[error("step {step} has a loss of {loss:.4} and a gradient norm of {gradient_norm:.4}")]
    #[non_exhaustive]
    NotFinite {
        /// The step's number, from 1.
        step: u64,
        /// Its loss.
        loss: f64,
        /// The norm of its gradient.
        gradient_norm: f64,
    },
    /// Communication failed.
    #[error(transparent)]
    Comm(#[from] CommError),
}

/// Readable, since `main` prints a returned error this way.
impl fmt::Debug for TrainError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

impl From<MeshError> for TrainError {
    fn from(error: MeshError) -> Self {
        Self::Invalid(error.to_string())
    }
}

impl From<AxesError> for TrainError {
    fn from(error: AxesError) -> Self {
        Self::Invalid(error.to_string())
    }
}

pub(crate) fn require(holds: bool, problem: impl FnOnce() -> String) -> Result<()> {
    if holds { Ok(()) } else { Err(TrainError::Invalid(problem())) }
}

/// A vector of zeros, or an error where `vec!` would end the process.
pub(crate) fn zeros<T: bytemuck::Zeroable>(len: usize) -> Result<Vec<T>> {
    bytemuck::allocation::try_zeroed_vec(len).map_err(|()| {
        TrainError::Unavailable(format!(
            "there is no memory for {len} more values; use a smaller model or larger shard groups"
        ))
    })
}
