//! Starting a background thread, with a [`CommError`] where that fails.

use std::{io, thread};

use crate::{BuildError, CommError, Result};

/// Starts a named thread.
pub fn spawn<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<thread::JoinHandle<T>> {
    thread::Builder::new().name(name.to_owned()).spawn(work).map_err(no_thread)
}

/// The error for a thread that could not be started.
pub fn no_thread(error: io::Error) -> CommError {
    CommError::unavailable(format!("cannot start a thread: {error}"))
        .with_fix("raise the limit on processes, or use fewer ranks")
}
