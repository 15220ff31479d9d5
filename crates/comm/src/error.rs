//! Errors, which the crate `rendezvous` defines because ranks pass them through the store.

pub(crate) use rendezvous::{BuildError, Result};
pub use rendezvous::{CommError, CommErrorKind};
use util::Message;

/// Refuses a bad argument. `problem` gives the cause and the fix.
#[inline]
pub(crate) fn require<Cause: Into<Message>, Fix: Into<Message>>(
    holds: bool,
    problem: impl FnOnce() -> (Cause, Fix),
) -> Result<()> {
    if holds {
        return Ok(());
    }
    let (cause, fix) = problem();
    Err(CommError::invalid(cause).with_fix(fix))
}

#[cold]
pub(crate) fn closed() -> CommError {
    CommError::invalid("the mesh has been closed").with_fix("get a communicator from an open one")
}
