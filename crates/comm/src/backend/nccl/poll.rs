//! Waiting by polling, and giving up.

use std::{
    sync::{Arc, mpsc},
    thread,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rendezvous::spawn;

use crate::{CommError, CommErrorKind, context::Context, error::BuildError, error::Result};
use util::{key, message};

/// How long a caller waits for an abort. One takes about 0.5 s, but it can stall for 20 s if a peer
/// died while connecting, and is then left to finish on its own.
pub(super) const ABORT_BOUND: Duration = Duration::from_millis(1500);
pub(super) const TICK: Duration = Duration::from_millis(10);

/// Polls until `ready`. It yields at first and then sleeps, so that a short wait stays short and a
/// long one costs no core.
#[inline]
pub(super) fn poll(mut ready: impl FnMut() -> Result<bool>) -> Result<()> {
    let mut start = None;
    while !ready()? {
        match start.get_or_insert_with(Instant::now).elapsed() {
            waited if waited < Duration::from_micros(200) => thread::yield_now(),
            waited => thread::sleep((waited / 64).min(Duration::from_millis(1))),
        }
    }
    Ok(())
}

/// The operation and axis that a [`supervised`] job has reached.
pub(super) struct Step(Mutex<(&'static str, String)>);

impl Default for Step {
    fn default() -> Self {
        Self(Mutex::new(("init", "world".to_owned())))
    }
}

impl Step {
    pub fn begin(&self, operation: &'static str, axis: &str) {
        tracing::debug!(operation, axis);
        *self.0.lock() = (operation, axis.to_owned());
    }

    /// Fails the mesh because of this step.
    pub fn fail(&self, context: &Context, error: CommError) -> CommError {
        let (operation, axis) = self.0.lock().clone();
        context.health.fail(error.during(operation, &axis)).during(operation, &axis)
    }
}

/// Runs `job` within the open deadline, on a thread of its own: NCCL may block inside a call, and
/// up to 2.26 the thread that starts an operation must outlive it, however long an abort takes.
/// The job must stop when the mesh fails.
pub(super) fn supervised(
    context: &Context,
    job: impl FnOnce(&Step) -> Result<()> + Send + 'static,
) -> Result<()> {
    let step = Arc::new(Step::default());
    let (sender, receiver) = mpsc::channel();
    let its_step = Arc::clone(&step);
    let span = tracing::Span::current();
    spawn("meshplan-nccl", move || _ = sender.send(span.in_scope(|| job(&its_step))))?;
    let start = Instant::now();
    while start.elapsed() < context.open_deadline && context.health.check().is_ok() {
        match receiver.recv_timeout(TICK) {
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => break,
            Ok(outcome) => return outcome,
        }
    }
    let cause = format!("NCCL did not finish within {:?}", context.open_deadline);
    let fix = message!(
        "a rank may be dead, late or unreachable (NCCL_DEBUG=INFO shows the connections), or raise {}",
        key("open_deadline")
    );
    let failure = step.fail(context, CommError::new(CommErrorKind::Timeout, cause).with_fix(fix));
    let _ = receiver.recv_timeout(ABORT_BOUND);
    Err(failure)
}
